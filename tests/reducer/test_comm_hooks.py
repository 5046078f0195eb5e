"""`register_comm_hook` on `bucketred.DDP`."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import (
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
)
from torch.nn.parallel import DistributedDataParallel

import bucketred
from support import world
from support.hooks import averaging, done, power_sgd
from support.models import (
    WIDTH,
    Bag,
    Boom,
    Chain,
    along,
    bomb,
    linear,
    loss_of,
    randn,
    reentrant,
    train,
    unruly,
    weigh_all,
)
from support.oracle import (
    Twins,
    assert_close,
    assert_rounded_mean,
    assert_same_on_all_ranks,
    chain,
    exact,
    gradients,
)

pytestmark = [pytest.mark.ranks(2), pytest.mark.also_on_card]


def hooked(twins, state, hook):
    twins.model.register_comm_hook(state, hook)
    return twins


def late_step(number):
    """Layer 1 arrives more often than it ever has, so after a bucket of the plan had left."""
    return along(*[reentrant(1)] * (number % 3), 0, 2, reentrant(1), 3)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("spelling", ["torch", "builtin", "ours"])
def test_a_plain_all_reduce_hook_becomes_part_of_the_round(spelling):
    twins = chain()
    if spelling == "builtin":
        twins.model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    elif spelling == "ours":
        hooked(twins, bucketred.HookState(None), bucketred.allreduce_hook)
    else:
        hooked(twins, None, default_hooks.allreduce_hook)
    assert twins.steps(3)["early_launches"] > 0
    twins.steps(2, unruly)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_compressing_hooks_halve_the_bytes_and_keep_overlap(dtype):
    hook = default_hooks.fp16_compress_hook
    hook = hook if dtype == torch.float16 else default_hooks.bf16_compress_hook
    twins = chain()
    whole = twins.steps(2)["bytes_sent"]
    hooked(twins, dist.group.WORLD, hook)
    for _ in range(4):
        twins.zero_grad()
        twins.run()
        assert_rounded_mean(twins, dtype)
    last = twins.model.stats()["recent"][-1]
    assert last["bytes_sent"] == whole / 2 and last["early_launches"] > 0


def test_a_compressed_mean_includes_late_gradients():
    twins = hooked(chain(), None, default_hooks.fp16_compress_hook)
    for number in [0, 0, 0, 1, 2]:
        twins.zero_grad()
        twins.run(late_step(number))
        for name, gradient in gradients(twins.module).items():
            local = exact(twins.plain.module.get_parameter(name).grad)
            assert_close(name, gradient.half(), world.gather(local))
    assert twins.model.stats()["late_gradients"] > 0


def test_compression_leaves_sparse_and_complex_gradients_exact():
    module = nn.ModuleDict({"table": nn.Embedding(9, 3, sparse=True)})
    module.phase = nn.Parameter(randn(3, dtype=torch.complex64))
    twins = hooked(Twins(module), None, default_hooks.bf16_compress_hook)

    def program(model):
        rows = model.module.table(torch.randint(9, (4,), device=world.device()))
        loss_of(rows * model.module.phase).backward()

    twins.steps(2, program)
    assert twins.module.table.weight.grad.is_sparse


@pytest.mark.ranks(2, 3)
def test_any_other_hook_runs_once_a_bucket_on_whole_gradients_and_the_layout_holds_still():
    calls = []
    twins = hooked(chain(), calls, averaging)
    twins.step()
    layout = calls.copy()
    assert len(layout) == 4 == twins.model.stats()["buckets"]
    for number in range(24):  # Long enough for a plan to drop a parameter, or move one.
        calls.clear()
        twins.step(unruly if number < 12 else late_step(number))
        assert calls == layout


def test_the_hook_gets_real_buckets_with_undivided_gradients():
    weight = randn(2, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    twins = Twins(Bag(odd=randn(3), weight=weight, scalar=randn(), idle=randn(2)))
    buckets = []
    hooked(twins, buckets, lambda kept, bucket: kept.append(bucket) or done(bucket.buffer()))
    twins.module.idle.requires_grad_(False)
    twins.plain.module.idle.requires_grad_(False)
    twins.run(weigh_all)
    twins.check_local()

    (bucket,) = buckets
    assert isinstance(bucket, dist.GradBucket) and bucket.index() == 0 and bucket.is_last()
    assert torch.equal(bucket.buffer(), torch.cat([g.flatten() for g in bucket.gradients()]))
    assert len(bucket.parameters()) == 3
    for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
        assert torch.equal(gradient, parameter.grad)


def test_a_hook_does_not_run_inside_no_sync_or_in_a_void_step():
    calls = []
    twins = hooked(chain(), calls, averaging)
    with twins.model.no_sync():
        train(twins.model)
    with pytest.raises(Boom if world.is_last() else bucketred.StepAborted):
        train(twins.model, [0, bomb, 1] if world.is_last() else None)
    assert not calls
    twins.step()


def test_a_buckets_future_may_wait_for_later_buckets():
    def all_at_once(waiting, bucket):
        waiting.append((torch.futures.Future(), bucket))
        future = waiting[-1][0]
        while bucket.is_last() and waiting:
            pending, each = waiting.pop(0)
            pending.set_result(averaging([], each).value())
        return future

    hooked(chain(), [], all_at_once).steps(2, unruly)


@pytest.mark.ranks(2, device="cpu", backend="gloo")
def test_a_sparse_gradient_is_a_sparse_bucket_unless_a_rank_has_it_dense():
    def noting(layouts, bucket):
        layouts.append(bucket.buffer().layout)
        return default_hooks.allreduce_hook(None, bucket)

    def program(model, tied=False):
        if world.rank() == 0:
            loss_of(model(torch.randint(9, (4,)))).backward()
        elif tied:
            loss_of(model.module.weight).backward()
        else:
            model.reduce()

    layouts = []
    twins = hooked(Twins(nn.Embedding(9, 3, sparse=True)), layouts, noting)
    twins.step(program)
    assert twins.module.weight.grad.is_sparse
    twins.step(lambda model: program(model, tied=True))
    assert layouts == [torch.sparse_coo, torch.strided]


def test_power_sgd_gives_what_it_gives_on_stock_ddp():
    module = linear(16, 16, bias=False)
    models = [DistributedDataParallel(copy.deepcopy(module)), bucketred.DDP(module)]
    for model in models:
        model.register_comm_hook(power_sgd(), powerSGD_hook.powerSGD_hook)
    torch.manual_seed(world.rank())
    for _ in range(6):
        x = randn(8, 16)
        for model in models:
            model.zero_grad()
            loss_of(model(x)).backward()
        torch.testing.assert_close(*(model.module.weight.grad for model in models))
    assert torch.linalg.matrix_rank(module.weight.grad, rtol=1e-4) == 1


@pytest.mark.ranks(2, 3)
def test_power_sgd_loses_nothing_of_late_or_missing_gradients():
    """Error feedback carries what compression dropped: sent + still owed = computed."""
    state = power_sgd()
    twins = hooked(chain(), state, powerSGD_hook.powerSGD_hook)
    sent = computed = 0
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*PowerSGD")
        for number in range(14):
            twins.zero_grad()
            twins.run(unruly if number % 2 else late_step(number))
            assert_same_on_all_ranks(gradients(twins.module))
            sent += exact(twins.module.layers[1].weight.grad)
            computed += exact(twins.plain.module.layers[1].weight.grad)
    owed = exact(state.error_dict[2][WIDTH:]).reshape(WIDTH, WIDTH)  # Layer 1, behind its bias.
    assert abs(owed).max() > 1e-2 and state.iter == 14
    assert sent == pytest.approx(sum(world.gather(computed - owed)) / world.size(), abs=1e-4)


@pytest.mark.parametrize("change", ["unfreeze", "resize"])
def test_a_forced_change_of_layout_resets_power_sgd_with_one_warning(change):
    module = Bag(a=randn(WIDTH, WIDTH), b=randn(WIDTH, WIDTH))
    module.a.requires_grad_(change != "unfreeze")
    model = bucketred.DDP(module)
    model.register_comm_hook(power_sgd(matrix_approximation_rank=2), powerSGD_hook.powerSGD_hook)
    for _ in range(4):
        weigh_all(model)
    model.zero_grad()
    module.a.requires_grad_(True)
    if change == "resize":
        module.a.data = torch.ones(WIDTH + 2, WIDTH, device=world.device())
    with pytest.warns(UserWarning, match="PowerSGD") as caught:
        for _ in range(3):
            weigh_all(model)
    assert sum("PowerSGD" in str(each.message) for each in caught) == 1
    assert module.a.grad.isfinite().all()
    assert_same_on_all_ranks(gradients(module))


def test_post_local_sgd_averages_until_its_start_and_then_stays_local():
    state = post_localSGD_hook.PostLocalSGDState(None, None, 3, post_local_gradient_allreduce=False)
    twins = hooked(chain(), state, post_localSGD_hook.post_localSGD_hook)
    for number in range(3):
        twins.step(late_step(number))
    twins.zero_grad()
    twins.run(late_step(2))
    twins.check_local()


@pytest.mark.ranks(3, exact=True, backend="gloo")
def test_an_all_reduce_hook_on_a_smaller_group_averages_over_that_group():
    group, _ = dist.new_subgroups_by_enumeration([[0, 1], [2]])
    twins = hooked(chain(), group, default_hooks.allreduce_hook)
    twins._group = group
    twins.steps(2)


def test_a_compressing_wrapper_around_a_hook_works():
    twins = hooked(chain(), None, default_hooks.bf16_compress_wrapper(default_hooks.allreduce_hook))
    twins.run()
    assert_rounded_mean(twins, torch.bfloat16)


def test_a_hook_on_some_ranks_only_is_a_mismatch_that_can_be_mended():
    twins = chain()
    if world.is_last():
        hooked(twins, [], averaging)
    with pytest.raises(bucketred.MismatchError, match="comm hook on rank 1.*same comm hook"):
        train(twins.model)
    if not world.is_last():
        hooked(twins, [], averaging)
    twins.steps(2)


def fail(bucket):
    raise Boom("in the hook")


@pytest.mark.parametrize(
    "fault, error, words",
    [
        ("raises", Boom, "in the hook"),
        ("no future", TypeError, "returned a Tensor"),
        ("no tensor", TypeError, "holds a int"),
        ("wrong size", ValueError, "holds 1 elements"),
    ],
)
def test_a_faulty_hook_raises_from_backward_and_the_wrapper_goes_on(fault, error, words):
    faults = {
        "raises": fail,
        "no future": lambda bucket: bucket.buffer(),
        "no tensor": lambda bucket: done(1),
        "wrong size": lambda bucket: done(torch.ones(1)),
    }
    behaviours = [faults[fault]]
    twins = hooked(chain(), behaviours, lambda state, bucket: state[-1](bucket))
    with pytest.raises(error, match=words):
        train(twins.model)
    twins.model.abort_step()
    behaviours.append(lambda bucket: averaging([], bucket))
    twins.steps(2)


def test_a_bad_or_second_registration_is_refused():
    model = bucketred.DDP(Chain())
    with pytest.raises(TypeError, match="callable"):
        model.register_comm_hook(None, "allreduce")
    with pytest.raises(TypeError, match=r"HookState\(group\)"):
        model.register_comm_hook(None, bucketred.allreduce_hook)
    model.register_comm_hook([], averaging)
    with pytest.raises(bucketred.Error, match="once"):
        model.register_comm_hook([], averaging)
    assert model._get_ddp_logging_data()["comm_hook"] == "averaging"
