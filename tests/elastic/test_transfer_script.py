"""A replacement takes the averages, momenta and counters that a script keeps by itself."""

import collections
import copy
import gc
import types
import weakref

import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import bucketred
from bucketred._elastic.transfer.script import ScriptBaseline
from bucketred._elastic.transfer.state import TrainingState
from bucketred._reducer.tensors import ModuleTensors
from support.transfers import Queue, network, train

# Each program returns its step, which returns the tensors that must come out the same.


def following(module, pairs):
    optimizer = SGD(module.parameters(), 0.1)

    @torch.no_grad()
    def step():
        optimizer.step()
        for average, weight in pairs():
            average.data.lerp_(weight, 0.1)
        return [average for average, _ in pairs()]

    return step


def torchs_averages(module, rank):
    optimizer = SGD(module.parameters(), 0.1)
    averages = [
        AveragedModel(module),
        AveragedModel(module, multi_avg_fn=get_ema_multi_avg_fn(0.9)),
    ]

    def step():
        optimizer.step()
        for each in averages:
            each.update_parameters(module)
        return [p for each in averages for p in each.parameters()]

    return step


def teacher_made_apart(module, rank):
    teacher = network(7 + rank)
    return following(module, lambda: zip(teacher.parameters(), module.parameters(), strict=True))


def dict_of_averages(module, rank):
    kept = copy.deepcopy(module.state_dict())
    return following(module, lambda: [(kept[n], p) for n, p in module.named_parameters()])


def flat_average(module, rank):
    flat = nn.utils.parameters_to_vector(module.parameters()).detach()
    return following(module, lambda: [(flat, nn.utils.parameters_to_vector(module.parameters()))])


def teacher_made_in_inference_mode(module, rank):
    with torch.inference_mode():
        return torch.inference_mode()(teacher_made_apart(module, rank))


def beside_things_that_cannot_be_read(module, rank):
    class Unhashable(type):
        __hash__ = None

    packed = [torch.empty(p.shape, dtype=torch.bits8) for p in module.parameters()]
    others, step = [Unhashable("Odd", (), {})(), packed], dict_of_averages(module, rank)
    return lambda: others and step()


def anchor_that_never_changes(module, rank):
    anchor, optimizer = copy.deepcopy(module).bfloat16(), SGD(module.parameters(), 0.1)
    return lambda: optimizer.step() or list(anchor.parameters())


class Average:
    __slots__ = ("module", "shadow", "updates")

    def __init__(self, module):
        self.module, self.shadow, self.updates = module, None, 0

    def update(self):
        self.updates += 1
        now = [p.detach().clone() for p in self.module.parameters()]
        pairs = zip(self.shadow or now, now, strict=True)
        self.shadow = [old.lerp(new, 1 / self.updates) for old, new in pairs]
        return self.shadow


def average_in_an_object(module, rank):
    average, optimizer = Average(module), SGD(module.parameters(), 0.1)
    return lambda: optimizer.step() or average.update()


def momentum_by_hand(module, rank):
    state, count = collections.defaultdict(lambda: {"sum": torch.zeros(())}), 0
    squares = [torch.zeros_like(p) for p in module.parameters()]

    @torch.no_grad()
    def step():
        nonlocal count
        count += 1
        for p, square in zip(module.parameters(), squares, strict=True):
            state[p]["sum"] = state[p]["sum"] + p.grad
            p -= 0.01 * state[p]["sum"] / count / square.add_(p.grad**2).add(1e-3).sqrt()
        return []

    return step


def moments_in_a_dict(module, rank):
    state = {"count": 0, "means": {n: torch.zeros_like(p) for n, p in module.named_parameters()}}

    def step():
        state["count"] += 1
        for name, p in module.named_parameters():
            p.data -= 0.1 * state["means"][name].lerp_(p.grad, 0.1) / (1 - 0.9 ** state["count"])
        return []

    return step


class System(nn.Module):
    def __init__(self, module, rank):
        super().__init__()
        self.student, self.teacher = module, copy.deepcopy(module)
        self.optimizers = [SGD(module.parameters(), momentum=0.9)]
        self.global_step, self.seen = 0, torch.tensor(0)

    def advance(self):
        self.global_step += 1
        self.seen += 3
        self.optimizers[0].param_groups[0]["lr"] = 1 / (self.global_step + self.seen.item())
        self.optimizers[0].step()
        for average, p in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            average.data.lerp_(p.data, 0.1)
        return list(self.teacher.parameters())


def trainer_with_a_schedule_of_its_own(module, rank):
    return System(module, rank).advance


def process(program, rank, wire):
    """Rank 0 trains and sends, and rank 1 receives. Both then train on."""
    step, last = program(module := network(rank), rank), collections.deque(maxlen=1)
    wrappers = [ModuleTensors(module, set())]
    baseline = ScriptBaseline(wrappers)
    if rank == 0:
        train(module, step, range(7))
        TrainingState(wrappers, for_newcomer=True, baseline=baseline).send(wire, [1])
    else:
        TrainingState(wrappers, for_newcomer=True, baseline=baseline).receive(wire, 0)
    train(module, lambda: last.append(step()), range(7, 13))
    return [tensor.tolist() for tensor in (*module.parameters(), *last[0])]


pytestmark = pytest.mark.usefixtures("search_only_new_objects")


def both(program):
    wire = Queue()
    return process(program, 0, wire), process(program, 1, wire)


@pytest.mark.parametrize(
    "program",
    [
        *(torchs_averages, teacher_made_apart, dict_of_averages, flat_average),
        *(anchor_that_never_changes, average_in_an_object, momentum_by_hand),
        *(moments_in_a_dict, trainer_with_a_schedule_of_its_own),
        *(teacher_made_in_inference_mode, beside_things_that_cannot_be_read),
    ],
)
def test_a_newcomer_goes_on_as_the_job_does(program):
    job, newcomer = both(program)
    assert newcomer == job


def test_what_is_a_ranks_own_stays_its_own():
    def program(module, rank):
        labeller, optimizer = network(7 + rank), SGD(module.parameters(), 0.1)
        reader = types.SimpleNamespace(optimizer=optimizer, offset=rank)

        def step():
            optimizer.step()
            reader.offset += 2
            return [labeller[0].weight, torch.tensor(reader.offset)]

        return step

    assert both(program)[1][-2:] == [network(8)[0].weight.tolist(), 13]


def test_a_variable_that_names_the_model_until_it_names_a_copy_spoils_no_weight():
    def program(module, rank):
        optimizer, best = SGD(module.parameters(), 0.1), module

        def step():
            nonlocal best
            best = copy.deepcopy(module)
            return optimizer.step() or []

        return step

    job, newcomer = both(program)
    assert newcomer == job


def test_an_average_that_only_the_lost_rank_had_is_refused():
    def on_rank(only):
        def program(module, rank):
            return (torchs_averages if rank == only else anchor_that_never_changes)(module, rank)

        return program

    both(on_rank(0))
    with pytest.raises(bucketred.MismatchError, match="lacks the AveragedModel .* on every rank"):
        both(on_rank(1))


def test_a_given_dict_spoils_nothing_that_the_loop_has_put_aside():
    def run(rank, wire):
        wrappers, data, defaults = (
            [ModuleTensors(network(rank), set())],
            torch.zeros(2, 3),
            ["start"],
        )
        mean, count = torch.zeros(3), torch.zeros(())
        state = {"last": data[0], "names": defaults, "mean": mean, "count": count}
        baseline = ScriptBaseline(wrappers, {"state": state})
        if rank == 0:
            count += 2
            mean = mean + 3
            state.update(last=torch.ones(3), names=["later"], mean=mean)
        transfer = TrainingState(wrappers, {"state": state}, baseline=baseline)
        transfer.receive(wire, 0) if rank else transfer.send(wire, [1])
        return repr([state, data, defaults, mean, count])

    wire = Queue()
    assert run(0, wire) == run(1, wire)


def test_long_data_inside_a_short_container_is_not_read():
    class Tokens(list):
        def __iter__(self):
            reads.append(self)
            return super().__iter__()

    reads, _splits = [], {"train": Tokens(range(1000))}
    ScriptBaseline([ModuleTensors(network(0), set())])
    assert not reads


def test_a_dict_from_locals_keeps_its_values():
    rate = 0.1
    config = locals()
    ScriptBaseline([ModuleTensors(network(0), set())])
    assert config["rate"] == rate


def test_the_notes_keep_nothing_alive():
    module = network(0)
    spare = copy.deepcopy(module)
    baseline, watch = ScriptBaseline([ModuleTensors(module, set())]), weakref.ref(spare)
    gc.disable()
    try:
        del spare
        assert baseline.ids and watch() is None
    finally:
        gc.enable()
