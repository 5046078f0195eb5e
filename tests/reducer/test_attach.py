"""`bucketred.attach` gives a stock DDP the contract, and takes nothing from it."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.ddp_comm_hooks.ddp_zero_hook import hook_with_zero_step
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import bucketred
from support import world
from support.hooks import averaging, power_sgd
from support.models import (
    LAYER_BYTES,
    SMALL_BUCKETS,
    Chain,
    batch,
    linear,
    loss_of,
    marked_by_rank,
    marks,
    train,
    unruly,
)
from support.oracle import (
    Twins,
    assert_mean,
    assert_rounded_mean,
    assert_same_on_all_ranks,
    gradients,
)

pytestmark = pytest.mark.ranks(2, backend="gloo")


def stock_twins(module=None, wrap=DistributedDataParallel, **options):
    return Twins(module or Chain(), wrap, **options)


@pytest.mark.ranks(2, 3, backend="gloo")
@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize(
    "option", ["dim", "find_unused_parameters", "static_graph", "gradient_as_bucket_view"]
)
def test_the_same_object_goes_on_to_reduce_what_stock_cannot(option, steps_before):
    twins = stock_twins(bucket_cap_mb=SMALL_BUCKETS, **{option: 1})
    for _ in range(steps_before):
        train(twins.model)
    reducer = weakref.ref(twins.model.reducer)
    assert bucketred.attach(twins.model) is twins.model is bucketred.attach(twins.model)
    assert isinstance(twins.model, bucketred.DDP) and getattr(twins.model, option) == 1
    twins.step(unruly, set_to_none=True)
    assert twins.steps(3)["early_launches"] > 0
    twins.step(unruly, set_to_none=False)
    assert twins.model.stats()["bucket_bytes"] == 4 * LAYER_BYTES
    gc.collect()
    assert reducer() is None


def test_it_keeps_local_gradients_no_sync_and_a_pending_forward():
    twins = stock_twins(find_unused_parameters=True)

    def program(model):
        with model.no_sync():
            train(model)
        pending = loss_of(model(batch()))
        with model.no_sync():
            if model is twins.model:
                bucketred.attach(model)
            train(model)
        pending.backward()

    twins.run(program)
    twins.check()
    assert twins.model.stats()["rounds"] == 1


def test_it_keeps_weights_ignored_names_and_the_buffer_setting():
    module = marked_by_rank()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["mark", ".mark"])
    model = bucketred.attach(
        DistributedDataParallel(module, init_sync=False, broadcast_buffers=False)
    )
    model(batch(), [0, lambda module, x: x.sum() + module.mark.square().sum()]).backward()
    assert marks(module) == [world.rank()] * 4
    assert module.mark.grad.tolist() == [2 * world.rank()] * 3


def test_it_keeps_a_comm_hook_and_its_state():
    twins, calls = stock_twins(), []
    twins.model.register_comm_hook(calls, averaging)
    bucketred.attach(twins.model)
    twins.steps(2, unruly)
    assert len(calls) == 2


@pytest.mark.parametrize("kind", ["builtin", "ours"])
def test_it_keeps_a_hook_that_compresses(kind):
    twins = stock_twins()
    if kind == "builtin":
        twins.model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    else:
        state = bucketred.HookState(None, torch.float16)
        twins.model.register_comm_hook(state, bucketred.allreduce_hook)
    bucketred.attach(twins.model)
    twins.run()
    assert_rounded_mean(twins, torch.float16)


def test_power_sgd_begins_anew_if_it_had_begun_on_stocks_buckets():
    model = DistributedDataParallel(Chain())
    model.register_comm_hook(power_sgd(), powerSGD_hook.powerSGD_hook)
    for _ in range(4):
        train(model)
    with pytest.warns(UserWarning, match="PowerSGD"):
        unruly(bucketred.attach(model))
    assert_same_on_all_ranks(gradients(model))


@pytest.mark.ranks(2, device="cpu", backend="gloo")
@pytest.mark.parametrize("layers", [1, 4], ids=["some", "all"])
def test_delayed_parameters_are_reduced_once_like_the_others(layers):
    module = Chain()
    named = list(module.named_parameters())[: 2 * layers]
    module.frozen = torch.nn.Parameter(torch.ones(1), requires_grad=False)  # Stock needs one left.
    delay = {"delay_all_reduce_named_params": named, "param_to_hook_all_reduce": named[0][1]}
    model = bucketred.attach(DistributedDataParallel(module, **delay))
    assert not named[0][1]._backward_hooks
    Twins(module, lambda _: model).steps(3, unruly)


class Delegating(DistributedDataParallel):
    """As users write them."""

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.module, name)

    def forward(self, *args):
        self.calls = vars(self).get("calls", 0) + 1
        return super().forward(*args)


def test_a_subclass_keeps_its_overrides_also_through_pickle():
    twins = stock_twins(wrap=Delegating)
    bucketred.attach(twins.model)
    twins.steps(2, unruly)
    for model in (twins.model, pickle.loads(pickle.dumps(twins.model)), copy.deepcopy(twins.model)):
        assert isinstance(model, Delegating) and isinstance(model, bucketred.DDP)
        assert model.calls == 2 and len(model.layers) == 4


def test_references_from_before_lead_to_the_new_reducer():
    twins = stock_twins()
    forward, compiled = twins.model.forward, torch.compile(twins.model, backend="eager")
    assert bucketred.attach(compiled) is compiled
    twins.step(lambda model: unruly(forward if model is twins.model else model))


def test_a_refused_attach_leaves_the_stock_wrapper_working():
    twins = stock_twins(bucket_cap_mb=1 + world.rank())
    with pytest.raises(bucketred.MismatchError, match="bucket_cap_mb"):
        bucketred.attach(twins.model)
    assert type(twins.model) is DistributedDataParallel
    twins.run()
    twins.check()
    with pytest.raises(TypeError, match=r"bucketred.DDP\(module\)"):
        bucketred.attach(twins.module)


@pytest.mark.ranks(2, exact=True, device="cpu", backend="gloo")
@pytest.mark.parametrize("steps_before", [0, 2])
def test_it_reduces_the_slices_of_stocks_recipe_for_tensor_parallelism(steps_before):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    plain = torch.nn.Sequential(linear(), linear(), linear())
    module = copy.deepcopy(plain)
    parallelize_module(module, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    stock = DistributedDataParallel(module, device_mesh=mesh["dp"])
    held = dict(module.named_parameters())  # As by an optimizer. Forward unregisters most of them.
    for step in range(steps_before + 3):
        if step == steps_before:
            bucketred.attach(stock)
        for parameter in (*held.values(), *plain.parameters()):
            parameter.grad = None
        x = batch().detach() * (1 + world.rank())
        for model in (stock, plain):
            loss_of(model(x)).backward()
        assert_mean({name: each.grad for name, each in held.items()}, gradients(plain))


def test_it_is_refused_while_a_join_context_of_stocks_exists():
    stock = DistributedDataParallel(Chain())
    with stock.join():
        train(stock)
        with pytest.raises(bucketred.Error, match=r"attach before join\(\)"):
            bucketred.attach(stock)
    Twins(stock.module, lambda _: bucketred.attach(stock)).steps(2, unruly)


def test_it_is_refused_once_an_overlapping_zero_has_noted_stocks_buckets():
    def overlapped():
        stock = DistributedDataParallel(Chain())
        zero = ZeroRedundancyOptimizer(
            stock.parameters(), torch.optim.SGD, lr=0.1, overlap_with_ddp=True
        )
        with mock.patch.object(dist, "get_backend", return_value="nccl"):  # It runs on Gloo too.
            hook = hook_with_zero_step(default_hooks.allreduce_hook, stock, zero)
        stock.register_comm_hook(None, hook)
        return stock

    early, late = bucketred.attach(overlapped()), overlapped()
    before = early.module.layers[0].weight.clone()
    for _ in range(4):
        train(early), train(late)
    assert not torch.equal(early.module.layers[0].weight, before)
    assert_same_on_all_ranks(early.state_dict())
    with pytest.raises(bucketred.Error, match="before the first step"):
        bucketred.attach(late)


@pytest.mark.parametrize("outside", ["delayed", "trigger"])
def test_it_is_refused_if_the_delay_involves_a_parameter_outside_the_module(outside):
    module, other = Chain(), linear()
    delayed = [("bias", other.bias)] if outside == "delayed" else [*module.named_parameters()][:1]
    trigger = other.bias if outside == "trigger" else module.layers[0].bias
    stock = DistributedDataParallel(
        module, delay_all_reduce_named_params=delayed, param_to_hook_all_reduce=trigger
    )
    with pytest.raises(bucketred.Error, match="not the module's"):
        bucketred.attach(stock)


def test_it_closes_the_communicators_of_our_own_hook():
    twins, state = Twins(Chain(), DistributedDataParallel), bucketred.HookState()
    twins.model.register_comm_hook(state, bucketred.allreduce_hook)
    twins.run()
    native = weakref.ref(state._native[0])
    bucketred.attach(twins.model)
    assert native() is None
    twins.steps(2, unruly)
