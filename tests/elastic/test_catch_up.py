"""`abort_step()` after a finished backward: that rank catches up with those that have stepped."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim.lr_scheduler import StepLR

import bucketred
from bucketred._elastic.transfer.state import TrainingState
from support import world
from support.checkpoints import shared_path
from support.losses import die
from support.models import WIDTH, Boom, Chain, loss_of

pytestmark = pytest.mark.ranks(2, 3, least=2, transports=("auto", "c10d"))

STEPS = 7


def inputs(step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(4, WIDTH, generator=generator).to(world.device())


class Breakable(torch.optim.SGD):
    """It can stop between its two groups."""

    def __init__(self, module, reach):
        parameters = list(module.parameters())
        super().__init__([{"params": parameters[:2]}, {"params": parameters[2:]}], 0.05, 0.9)
        self.reach = reach

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                velocity = self.state[p].setdefault("velocity", torch.zeros_like(p))
                p.sub_(velocity.mul_(0.9).add_(p.grad), alpha=group["lr"])
            self.reach("in the optimizer")


class Job:
    """`failures` are this rank's: the place, by step."""

    def __init__(self, failures=(), **options):
        torch.manual_seed(0)
        self.module = Chain(2)
        self.plain = copy.deepcopy(self.module)
        self.model = bucketred.DDP(self.module, **options)
        self.failures, self.number, self.caught = dict(failures), None, []
        self.update = self.updater(self.module, self.reach)

    def updater(self, module, reach):
        optimizer = Breakable(module, reach)
        schedule = StepLR(optimizer, 3, 0.5)
        self.optimizer = getattr(self, "optimizer", optimizer)

        def update():
            optimizer.step()
            reach("before the scheduler")
            schedule.step()
            optimizer.zero_grad()

        return update

    def reach(self, place):
        if self.failures.get(self.number) == place:
            raise Boom

    def backward(self, model, rank):
        loss_of(model(inputs(self.number, rank))).backward()

    def step(self, number):
        self.number = number
        try:
            self.reach("before forward")
            self.backward(self.model, world.rank())
            self.reach("after backward")
            self.update()
            self.reach("after the step")
        except (Boom, bucketred.StepAborted) as error:
            self.model.abort_step()
            self.model.abort_step()
            self.caught.append((number, type(error)))

    def run(self, steps=range(STEPS)):
        for number in steps:
            self.step(number)
        return self

    def assert_equals_one_process(self, void=(), steps=STEPS, ranks=lambda _: range(world.size())):
        update = self.updater(self.plain, lambda place: None)
        for self.number in (number for number in range(steps) if number not in void):
            for rank in ranks(self.number):
                self.backward(self.plain, rank)
            for parameter in self.plain.parameters():
                parameter.grad /= len(ranks(self.number))
            update()
        torch.testing.assert_close(self.module.state_dict(), self.plain.state_dict())


def on_last(**places):
    return {int(step[1:]): place for step, place in places.items() if world.is_last()}


LATE = ["after backward", "in the optimizer", "before the scheduler", "after the step"]


@pytest.mark.also_on_card
@pytest.mark.parametrize("place", LATE)
@pytest.mark.parametrize("step", [0, 3])
def test_the_step_stands_and_all_ranks_skip_the_next(place, step):
    fails = world.rank() == step % world.size()
    job = Job({step: place} if fails else {}).run()
    assert job.caught == [(step, Boom)] * fails + [(step + 1, bucketred.StepAborted)]
    job.assert_equals_one_process(void=[step + 1])


def test_a_failure_before_forward_still_voids_its_own_step():
    job = Job(on_last(s2="before forward", s3="before forward")).run()
    assert [step for step, _ in job.caught] == [2, 3]
    job.assert_equals_one_process(void=[2, 3])


def test_a_failure_between_two_steps_inside_one_try_voids_only_the_second():
    job = Job(on_last(s2="after the step"))
    for first in range(0, 8, 2):
        try:
            for job.number in (first, first + 1):
                job.backward(job.model, world.rank())
                job.update()
                job.reach("after the step")
        except (Boom, bucketred.StepAborted):
            job.model.abort_step()
    job.assert_equals_one_process(void=[3], steps=8)


def test_a_step_that_all_ranks_abort_after_backward_is_the_only_one_lost():
    job = Job({2: "after backward"}).run()
    assert job.caught == [(2, Boom)]
    job.assert_equals_one_process(void=[2])


def test_the_rank_that_is_behind_may_fail_again_in_its_next_step():
    job = Job(on_last(s2="after backward", s3="before forward")).run()
    job.assert_equals_one_process(void=[3])


def test_ranks_whose_optimizers_have_all_stopped_end_up_alike():
    job = Job({2: "in the optimizer" if world.rank() else "after backward"}).run()
    job.assert_equals_one_process(void=[2])


class Accumulating(Job):
    def backward(self, model, rank):
        with getattr(model, "no_sync", contextlib.nullcontext)():
            super().backward(model, rank + 10)
        super().backward(model, rank)


class ByHand(Job):
    def updater(self, module, reach):
        def update():
            for parameter in module.parameters():
                parameter.data -= 0.05 * parameter.grad
            module.zero_grad()

        return update


class ScheduledAfterTheHandler(Job):
    def updater(self, module, reach):
        optimizer = torch.optim.Adam(module.parameters())
        self.schedule = StepLR(optimizer, 1, 0.5)
        return lambda: (optimizer.step(), optimizer.zero_grad())


@pytest.mark.parametrize("kind", [Accumulating, ByHand])
def test_other_loops(kind):
    kind(on_last(s2="after backward")).run().assert_equals_one_process(void=[3])


class Scaled(Job):
    """Its scale changes at each step."""

    def backward(self, model, rank):
        loss = loss_of(model(inputs(self.number, rank)))
        self.scaler.scale(loss).backward()

    def updater(self, module, reach):
        optimizer = Breakable(module, reach)
        scaler = self.scaler = torch.amp.GradScaler(world.device().type, growth_interval=1)
        return lambda: (scaler.step(optimizer), scaler.update(), optimizer.zero_grad())


def test_a_gradient_scaler_forgets_the_step_that_stopped():
    Scaled(on_last(s2="in the optimizer")).run().assert_equals_one_process(void=[3])


def test_a_scheduler_that_steps_after_the_handler_stays_level():
    job = ScheduledAfterTheHandler(on_last(s2="after backward"))
    for number in range(STEPS):
        job.step(number)
        job.schedule.step()
    assert job.schedule.last_epoch == STEPS
    assert len({str(each) for each in world.gather(job.module.layers[0].weight.tolist())}) == 1


@pytest.mark.parametrize("failing", [0, 1], ids=["first", "second"])
def test_two_models_that_step_in_turn_stay_level(failing):
    jobs = [Job(on_last(s2="after backward") if n == failing else {}) for n in range(2)]
    for number in range(STEPS):
        try:
            for job in jobs:
                job.number = number
                job.backward(job.model, world.rank())
                job.reach("after backward")
                job.update()
        except (Boom, bucketred.StepAborted):
            jobs[0].model.abort_step()
    jobs[0].assert_equals_one_process(void=[3] * failing)
    jobs[1].assert_equals_one_process(void=[2 + failing])


@pytest.mark.parametrize("place", LATE)
def test_a_save_after_the_last_step_holds_that_step(place):
    with shared_path() as path:
        job = Job(on_last(s6=place)).run()
        bucketred.save(path, job.model, job.optimizer)
        again = Job()
        bucketred.load(path, again.model, again.optimizer)
    job.assert_equals_one_process()
    again.assert_equals_one_process()


@pytest.mark.also_on_card
def test_inside_steps_no_step_is_lost():
    job = Job(on_last(s2="in the optimizer"), min_ranks=1)
    job.run(job.model.steps(STEPS)).assert_equals_one_process()
    assert job.caught == [(2, Boom)] * world.is_last()


@pytest.mark.ranks(3, exact=True, transports=("auto",), dying=(0,))
def test_another_rank_gives_its_state_if_the_source_dies(monkeypatch):
    job = Job(on_last(s2="after backward"), min_ranks=1)
    if world.rank() == 0:
        monkeypatch.setattr(TrainingState, "send", lambda *_: die())
    job.run(job.model.steps(STEPS))
    job.assert_equals_one_process(ranks=lambda step: range(step > 2, 3))


def test_inside_join_it_catches_up_at_once():
    job = Job(on_last(s1="after backward"))
    with job.model.join():
        job.run(range(4 if world.is_last() else 5))
    assert len({str(each) for each in world.gather(job.optimizer.param_groups[0]["lr"])}) == 1
    velocity = job.optimizer.state[job.module.layers[0].weight]["velocity"]
    assert len({str(each) for each in world.gather(velocity.tolist())}) == 1


def test_what_is_a_ranks_own_stays():
    job = Job(on_last(s2="after backward"))
    job.module.register_buffer("own", torch.tensor(world.rank()), persistent=False)
    probe = torch.zeros((), requires_grad=True)
    probe.grad = torch.tensor(float(world.rank()))
    job.optimizer.param_groups[1]["params"].append(probe)
    job.optimizer.zero_grad = job.module.zero_grad
    job.run(range(4))
    assert job.module.own == world.rank()
    if world.is_last():
        assert job.optimizer.state[probe]["velocity"] == pytest.approx(1.9 * world.rank())
        assert probe.item() == pytest.approx(-0.05 * 2.9 * world.rank())
    job.assert_equals_one_process(void=[3], steps=4)


def test_slices_of_an_inner_fsdp_cannot_be_taken_so_all_raise():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    model, optimizer = bucketred.DDP(module), torch.optim.SGD(module[0].parameters())
    fully_shard(module[1], mesh=init_device_mesh("cpu", (world.size(),)))
    loss_of(model(inputs(0, world.rank()))).backward()
    with pytest.raises(bucketred.Error, match="each rank has its own slices"):
        model.abort_step() if world.is_last() else optimizer.step()
        model.reduce()
