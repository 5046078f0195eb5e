"""State that is not one element for each weight resumes anywhere, or the first step refuses it."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import bucketred
from bucketred._checkpoint.reader import Reader
from support import world
from support.checkpoints import assert_same, shared_path
from support.resuming import assert_resumes, assert_state_dicts_resume, muon_and_adamw, start, train

pytestmark = pytest.mark.filterwarnings("ignore:A sharded optimizer's state_dict")
on_three = pytest.mark.ranks(3, exact=True)
BF16 = torch.bfloat16
LEGS = [(3, 1, None), (2, 2, BF16), (3, 3, BF16), (2, 0, None), (2, 3, None), (3, 2, None)]
LEGS += [(2, 1, BF16), (3, 0, None)]


def adafactor(module):
    return torch.optim.Adafactor(module.parameters(), lr=0.1)


class Momentum(torch.optim.Optimizer):
    """Its state has a name that torch uses for a counter, and a narrower type than the weights."""

    def __init__(self, module):
        super().__init__(module.parameters(), {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                if not (state := self.state[p]):
                    state.update(mu=torch.zeros_like(p, dtype=torch.float16), **self.more(p))
                p -= group["lr"] * self.update(state["mu"].mul_(0.5).add_(p.grad).float(), state)

    def more(self, p):
        return {}

    def update(self, moment, state):
        return moment


class WithTable(Momentum):
    """On two ranks, a slice of `vector` is as long as the table, and `one` as long as the count."""

    def more(self, p):
        return {"count": p.new_zeros(1), "table": torch.linspace(1, 2, 256, device=p.device)}

    def update(self, moment, state):
        assert state["table"].shape == (256,) and state["mu"].dtype == torch.float16
        return moment * state["table"][state["count"].add_(1).long()].squeeze()


class Counting(Momentum):
    """It counts in three places, and its `state_dict` knows two of them."""

    def __init__(self, module):
        super().__init__(module)
        self.steps, self.state["seen"] = 0, 0

    def step(self, closure=None):
        self.steps += 1
        self.state["seen"] += 2
        super().step()

    def more(self, p):
        return {"norms": [p.new_ones(2), p.new_ones(())]}

    def update(self, moment, state):
        state["norms"][0] += moment.abs().max()
        return moment / state["norms"][0][0] / (self.steps + self.state["seen"])

    def state_dict(self):
        return {**super().state_dict(), "steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]
        super().load_state_dict(state)
        for each in filter(lambda each: isinstance(each, dict), self.state.values()):
            each["mu"] = each["mu"].half()


@on_three
@pytest.mark.parametrize("make", [muon_and_adamw, adafactor])
def test_it_matches_one_process_across_ranks_stages_and_types(make):
    assert_resumes(make, LEGS)
    assert_state_dicts_resume(make)


@pytest.mark.ranks(2, exact=True, transports=("card",))
def test_whole_tensors_resume_on_a_card_and_offloaded():
    legs = [(2, 3, BF16), (2, 0, None), (2, 2, None)]
    assert_resumes(muon_and_adamw, legs)
    assert_resumes(adafactor, legs, offload_optimizer=True)


@on_three
def test_a_vouched_optimizer_keeps_its_types_tables_and_counters():
    assert_resumes(WithTable, [(2, 2, None), (3, 3, BF16), (2, 1, None)], elementwise=True)
    assert_resumes(Counting, LEGS[:5], per_tensor=True)


class WithClock(Momentum):
    """It counts inside an object, and all of a matrix's state goes into its record."""

    def __init__(self, module):
        super().__init__(module)
        self.clock = SimpleNamespace(now=0)

    def step(self, closure=None):
        self.clock.now += 1
        super().step()

    def more(self, p):
        return {"blocks": [p.new_zeros(2000 * (p.dim() == 2))]}

    def update(self, moment, state):
        return moment / self.clock.now


@on_three
def test_a_count_in_an_object_resumes_and_only_homes_read_large_records():
    assert_resumes(WithClock, LEGS[:3], per_tensor=True)
    train(*(run := start(WithClock, 2, per_tensor=True)), range(3))
    model, optimizer = start(WithClock, 2, per_tensor=True)
    with shared_path() as path:
        bucketred.save(path, *run)
        with mock.patch.object(Reader, "value", autospec=True, side_effect=Reader.value) as value:
            bucketred.load(path, model, optimizer)
    keys = [key for each in world.gather([c.args[1] for c in value.mock_calls]) for key in each]
    assert [keys.count(f"optimizer.{name}") for name in ("wide", "tall", "late")] == [1, 1, 1]


@on_three
def test_state_moves_between_slices_and_whole_tensors():
    place = world.rank(), world.size()
    sliced, optimizer = start(WithTable, 2, dtype=BF16, elementwise=True)
    train(sliced, optimizer, range(3), *place)
    runs = [start(WithTable, stage, dtype=BF16, per_tensor=True) for stage in (3, 1)]
    runs.append(start(Momentum, 1, per_tensor=True))
    with shared_path() as path:
        bucketred.save(path, sliced, optimizer)
        bucketred.load(path, *runs[0])
        runs[1][0].module.load_state_dict(sliced.module.state_dict())
        runs[1][1].load_state_dict(optimizer.state_dict())
        for run in [(sliced, optimizer), *runs]:
            train(*run, [3], *place)
        for model, _ in runs[:2]:
            assert_same(bucketred.full_state_dict(model), bucketred.full_state_dict(sliced))

        bucketred.save(path, *runs[2])
        bucketred.load(path, *(back := start(Momentum, 2, seed=1, elementwise=True)))
    for run in (back, runs[2]):
        train(*run, [4], *place)
    assert_same(bucketred.full_state_dict(back[0]), bucketred.full_state_dict(runs[2][0]))


class Projector:
    pass


class WithObject(Momentum):
    def more(self, p):
        return {"projector": Projector()} if p.numel() > 1 else {}


class WithBlocks(Momentum):
    def more(self, p):
        return {"scales": p.new_ones(-(-p.numel() // 64))}


class WithHistory(Momentum):
    def more(self, p):
        return {"history": [p.grad.clone()]}


class WithOwnTable(Momentum):
    def __init__(self, module):
        super().__init__(module)
        self.moments = {p: torch.zeros_like(p) for p in module.parameters()}

    def more(self, p):
        self.moments[p] += p.grad
        return {}


class WithoutStateDict(Momentum):
    def state_dict(self):
        raise NotImplementedError


class WithLateObject(Momentum):
    def update(self, moment, state):
        state["steps"] = state.get("steps", 0) + 1
        state["projector"] = Projector() if state["steps"] == 5 else None
        return moment


@on_three
def test_state_that_appears_later_is_refused_in_that_step():
    model, optimizer = start(WithLateObject, 1, per_tensor=True)
    train(model, optimizer, range(4))
    with pytest.raises(bucketred.Error, match="No checkpoint can hold.*Projector"):
        train(model, optimizer, [4])


def with_a_function(module):
    return torch.optim.AdamW([{"params": module.parameters(), "schedule": lambda step: 1}])


@on_three
@pytest.mark.parametrize(
    ("make", "stage", "options", "words"),
    [
        (with_a_function, 2, {}, "'schedule' of its group 0"),
        (WithObject, 3, {"per_tensor": True, "dtype": BF16}, "Projector.*add_safe_globals"),
        (WithBlocks, 1, {"elementwise": True}, "'scales'.*per_tensor=True"),
        (WithHistory, 3, {"elementwise": True}, "'history'.*per_tensor=True"),
        (WithOwnTable, 2, {"per_tensor": True}, "self.moments"),
        (WithoutStateDict, 3, {"per_tensor": True}, "NotImplementedError"),
    ],
)
def test_what_cannot_be_saved_is_refused_at_the_first_step(make, stage, options, words):
    model, optimizer = start(make, stage, **options)
    before = bucketred.full_state_dict(model)
    for _ in range(2):
        with pytest.raises(bucketred.Error, match=f"No checkpoint can hold.*{words}"):
            train(model, optimizer, [0], world.rank(), world.size())
        assert_same(bucketred.full_state_dict(model), before)
        assert not optimizer.state
        optimizer.zero_grad()
