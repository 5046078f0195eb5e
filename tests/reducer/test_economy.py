"""Work and memory that a round does without, on every transport."""

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.profiler import ProfilerActivity, profile

from support import world
from support.models import SMALL_BUCKETS, Bag, Chain, along, randn, train, unruly
from support.oracle import Twins, assert_rounded_mean, chain, exact, gradients

pytestmark = pytest.mark.ranks(2, transports=("auto", "c10d"))

NUMEL, COUNT = 50_000, 16
ONE, ALL = 4 * NUMEL, 4 * NUMEL * COUNT  # Bytes of gradient.


def bag():
    return Twins(Bag(**{f"w{i}": randn(NUMEL) for i in range(COUNT)}), bucket_cap_mb=0.5)


def scale_all(model):
    """Each gradient is a new tensor, and nothing else is as large."""
    model(lambda bag: sum((p * randn()).sum() for p in bag.parameters())).backward()


def memory_of(action):
    """How many bytes of tensors it adds: in the end, and at most."""
    if world.device().type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        action()
        return torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        action()
    events = sorted(recording.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [0, *(event.nbytes() for event in events if event.name() == "[memory]")]
    totals = torch.tensor(changes).cumsum(0)
    return totals[-1].item(), totals.max().item()


def test_a_step_holds_no_gradient_beside_the_buckets():
    twins = bag()
    twins.steps(3, scale_all)
    twins.zero_grad()
    assert memory_of(lambda: scale_all(twins.plain))[0] >= ALL
    held, peak = memory_of(lambda: scale_all(twins.model))
    assert held < ONE and peak < 4 * ONE
    assert twins.model.stats()["bucket_bytes"] < ALL + ONE


def test_gradients_are_in_the_same_memory_in_every_step():
    twins = bag()
    twins.steps(3, scale_all)
    addresses = [gradient.data_ptr() for gradient in gradients(twins.module).values()]
    twins.step(scale_all)
    assert addresses == [gradient.data_ptr() for gradient in gradients(twins.module).values()]


def test_a_gradient_that_was_kept_once_costs_a_copy_only_until_it_has_gone():
    def added_by_a_step():
        twins.zero_grad()
        return memory_of(lambda: scale_all(twins.model))[0]

    twins = bag()
    twins.steps(2, scale_all)
    kept = twins.module.w3.grad
    twins.steps(12, scale_all)
    assert ONE <= added_by_a_step() < 2 * ONE
    del kept
    twins.steps(12, scale_all)
    assert added_by_a_step() < ONE


def accumulate(model):
    with model.no_sync():
        for _ in range(3):
            scale_all(model)
    scale_all(model)


def test_accumulation_needs_no_memory_beside_the_buckets():
    twins = bag()
    twins.steps(3, accumulate)
    twins.zero_grad()
    held, peak = memory_of(lambda: accumulate(twins.model))
    assert held < ONE and peak < 4 * ONE


@pytest.mark.parametrize("as_view", [False, True])
def test_a_local_gradient_that_the_user_keeps_is_not_overwritten(as_view):
    twins, kept = chain(gradient_as_bucket_view=as_view), []
    twins.steps(2)
    for _ in range(3):
        twins.zero_grad()
        with twins.model.no_sync():
            twins.run()
        twins.check_local()
        kept += [(each, exact(each)) for each in gradients(twins.module).values()]
    twins.steps(2)
    assert all((exact(gradient) == before).all() for gradient, before in kept)


@pytest.mark.parametrize("is_local_first", [False, True])
@pytest.mark.parametrize("to_none", [False, True])
def test_nor_is_an_accumulating_one_that_a_hook_keeps_and_replaces(to_none, is_local_first):
    def hook(parameter):
        kept.append((parameter.grad, exact(parameter.grad)))
        parameter.grad = None if to_none else parameter.grad / 2

    twins, kept = bag(), []
    twins.steps(2, scale_all)
    twins.zero_grad(set_to_none=is_local_first)
    if is_local_first:
        with twins.model.no_sync():
            twins.run(scale_all)
    for twin in (twins.plain, twins.model):
        for name in ("w3", "w4", "w5"):  # One of them is not the first of its bucket.
            twin.module.get_parameter(name).register_post_accumulate_grad_hook(hook)
    twins.run(scale_all)
    twins.check()
    twins.steps(2, scale_all)
    assert all((exact(gradient) == before).all() for gradient, before in kept)


def test_parameters_that_no_rank_uses_cost_no_bytes():
    twins = chain()
    whole = twins.step()["bytes_sent"]
    assert twins.steps(20, along(0))["bytes_sent"] == whole // 4


@pytest.mark.ranks(2, 3, transports=("auto", "c10d"))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_gradients_travel_in_the_reduce_dtype(dtype):
    twins = chain(reduce_dtype=dtype)
    for _ in range(3):
        twins.zero_grad()
        twins.run()
        assert_rounded_mean(twins, dtype)
    assert twins.model.stats()["bucket_bytes"] < chain().model.stats()["bucket_bytes"]


@pytest.mark.parametrize("program", [train, unruly])
def test_sixteen_bit_gradients_may_travel_in_fp32(program):
    twins = Twins(Chain().bfloat16(), bucket_cap_mb=SMALL_BUCKETS, reduce_dtype=torch.float32)
    narrow = Twins(Chain().bfloat16(), bucket_cap_mb=SMALL_BUCKETS)
    twins.steps(3, program)
    assert twins.model.stats()["bucket_bytes"] > narrow.model.stats()["bucket_bytes"]


@pytest.mark.parametrize(
    "hook, words",
    [(default_hooks.fp16_compress_hook, "sends torch.float16"), (noop_hook, "cast in the hook")],
)
def test_a_comm_hook_that_would_not_use_the_reduce_dtype_is_refused(hook, words):
    twins = chain(reduce_dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=words):
        twins.model.register_comm_hook(None, hook)
    twins.model.register_comm_hook(None, default_hooks.allreduce_hook)
    twins.run()
    assert_rounded_mean(twins, torch.bfloat16)


def test_a_mean_that_fits_the_reduce_dtype_is_finite_though_one_ranks_gradient_does_not_fit():
    twins = Twins(Bag(w=randn(3)), reduce_dtype=torch.float16)
    gradient = torch.full_like(twins.module.w, 100_000 * (world.rank() == 0))
    twins.model(lambda bag: bag.w * 1).backward(gradient)
    assert world.size() == 1 or twins.module.w.grad.isfinite().all()
