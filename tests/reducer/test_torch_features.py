"""The parts of torch that are made to work with its wrapper work with ours."""

import copy
import inspect
import shutil
import tempfile
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer, _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel

import bucketred
from support import world
from support.models import (
    WIDTH,
    Chain,
    batch,
    linear,
    loss_of,
    marked_by_rank,
    marks,
    randn,
    train,
    unruly,
)
from support.oracle import Twins, assert_mean, assert_same_on_all_ranks, chain, gradients

pytestmark = pytest.mark.ranks(2)


def test_it_takes_torchs_arguments_in_torchs_order_with_torchs_defaults():
    theirs, ours = (
        inspect.signature(c).parameters for c in (DistributedDataParallel, bucketred.DDP)
    )
    assert list(ours)[: len(theirs)] == list(theirs)
    differing = {name for name in theirs if ours[name].default != theirs[name].default}
    assert differing <= {"broadcast_buffers"}  # True up to torch 2.12, which is what None means.


def test_each_public_method_of_torchs_wrapper_is_ours_or_known_to_need_no_reducer():
    """A release that adds one fails here, until someone has read what it does."""
    inherited = {
        *("forward", "no_sync", "train", "scatter", "gather", "to_kwargs"),
        *("join", "join_device", "join_process_group", "will_sync_module_buffers"),
    }
    theirs = {name for name in vars(DistributedDataParallel) if not name.startswith("_")}
    assert theirs - set(vars(bucketred.DDP)) == inherited


@pytest.mark.ranks(2, backend="gloo")
def test_it_has_the_public_attributes_of_torchs_wrapper():
    options = {"bucket_cap_mb": 3, "dim": 1, "static_graph": True, "gradient_as_bucket_view": True}
    stock = DistributedDataParallel(marked_by_rank(), **options)
    ours = bucketred.DDP(copy.deepcopy(stock.module), **options)
    for name, value in vars(stock).items():
        if isinstance(value, int | str | set | None) and not name.startswith("_"):
            assert getattr(ours, name) == value, name
        elif not name.startswith("_"):
            assert hasattr(ours, name), name
    assert list(ours.named_module_buffers) == list(stock.named_module_buffers)
    theirs, data = stock._get_ddp_logging_data(), ours._get_ddp_logging_data()
    assert len(data) > 10 and all(data[key] == theirs[key] for key in data if key != "iteration")


@pytest.mark.ranks(2, backend="gloo")
@pytest.mark.parametrize("argument", ["broadcast_buffers", "check_reduction"])
def test_it_warns_of_the_arguments_that_torch_warns_of(argument):
    def warns(wrap):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            wrap(Chain(1), **{argument: True})
        return [each.category for each in caught if argument in str(each.message)]

    assert warns(bucketred.DDP) == warns(DistributedDataParallel)


def test_delayed_parameters_are_reduced_like_the_others():
    module = Chain()
    named = list(module.named_parameters())[:2]
    with pytest.raises(ValueError, match="together"):
        bucketred.DDP(module, delay_all_reduce_named_params=named)
    delay = {"delay_all_reduce_named_params": named, "param_to_hook_all_reduce": named[0][1]}
    with pytest.raises(ValueError, match="layers.0.weight, which is not a parameter of the module"):
        bucketred.DDP(Chain(), **delay)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, [named[0][0]])
    Twins(module, **delay).steps(2, unruly)


def test_a_root_parameter_may_be_ignored_in_torchs_spelling():
    module = Chain(1)
    module.later = nn.Parameter(torch.empty(3, device="meta"))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, [".later"])
    Twins(module.layers[0], lambda _: bucketred.DDP(module))


def test_buffer_synchronisation_can_be_switched_after_construction():
    twins = Twins(marked_by_rank())
    for value in (False, True):
        twins.model.broadcast_buffers = value
        twins.module.state.fill_(world.rank())
        twins.step()
        assert marks(twins.module)[2] == (0 if value else world.rank())


def test_a_buffer_comm_hook_replaces_the_broadcast_and_its_futures_are_awaited():
    twins = Twins(marked_by_rank())
    twins.module.state.fill_(1 + world.rank())
    twins.model._register_buffer_comm_hook(
        None, lambda _, named: [dist.all_reduce(named["state"], async_op=True).get_future()]
    )
    twins.step()
    assert marks(twins.module)[2] == sum(range(1, world.size() + 1))


def test_prepare_for_backward_makes_the_backward_of_a_local_forward_a_round():
    """As torch's pipeline stages do with their last micro-batch."""
    twins = chain()

    def program(model):
        with model.no_sync():
            losses = [loss_of(model(batch())) for _ in range(3)]
        losses[0].backward()
        if model is twins.model:
            model.reducer.prepare_for_backward([losses[1]])
        losses[1].backward()
        model.pending = losses[2]

    assert twins.step(program)["rounds"] == 1
    twins.run(lambda model: model.pending.backward())
    twins.check_local()


def test_the_used_map_counts_the_ranks_on_which_each_parameter_arrived():
    twins = chain()
    twins.step()
    twins.run(unruly)
    by_layer = [world.size(), world.size(), 1, 0]
    assert twins.model.reducer._get_local_used_map().tolist()[::2] == by_layer


def test_it_can_move_to_another_process_group():
    twins, group = chain(), dist.new_group()
    twins.step()
    twins.model._update_process_group(group)
    assert twins.model.process_group is group
    twins.steps(2, unruly)


@pytest.mark.ranks(2, device="cuda")
def test_device_ids_moves_nested_inputs():
    model = bucketred.DDP(Chain(), device_ids=[world.device()])
    output = model({"x": [torch.ones(2, WIDTH)]}, route=[lambda _, inputs: inputs["x"][0], 0])
    assert output.device == world.device()


@pytest.mark.ranks(2, device="cuda")
def test_sync_batch_norm_gives_the_gradients_of_one_large_batch():
    plain = nn.Sequential(linear(bias=False), nn.BatchNorm1d(WIDTH).to(world.device()), linear())
    model = bucketred.DDP(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)))
    for _ in range(3):
        x = randn(world.size(), 4, WIDTH)
        loss_of(plain(x.flatten(0, 1))).backward()
        loss_of(model(x[world.rank()])).backward()
        torch.testing.assert_close(gradients(model.module), gradients(plain))


def test_under_autocast_an_overflow_on_one_rank_makes_the_scaler_skip_on_all():
    twins, kind = chain(), world.device().type
    optimizer = torch.optim.SGD(twins.model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(kind, init_scale=64)

    def program(model, factor=1):
        with torch.autocast(kind, torch.float16):
            loss = loss_of(model(batch(), [0, 1, 0, *([2] if world.is_last() else [])]))
        scaler.scale(loss * factor).backward()

    twins.step(program)
    before = copy.deepcopy(twins.model.state_dict())
    for overflows in (True, False):
        optimizer.zero_grad()
        program(twins.model, 1e9 if overflows and world.is_last() else 1)
        scaler.step(optimizer)
        scaler.update()
        assert (
            all(map(torch.equal, before.values(), twins.model.state_dict().values())) == overflows
        )
        assert scaler.get_scale() == 32
    assert_same_on_all_ranks(twins.model.state_dict())


def train_both(twins, optimizer, steps=3):
    """The plain twin has Adam, and is given the mean."""
    plain = torch.optim.Adam(twins.plain.parameters(), lr=0.01)
    for _ in range(steps):
        twins.step(unruly)
        optimizer.step()
        plain.step()
    torch.testing.assert_close(twins.model.state_dict(), twins.plain.state_dict())


@pytest.mark.parametrize("views", [False, True])
def test_zero_redundancy_optimizer_steps_as_a_whole_one_does(views):
    twins = chain()
    optimizer = ZeroRedundancyOptimizer(
        twins.model.parameters(), torch.optim.Adam, parameters_as_bucket_view=views, lr=0.01
    )
    train_both(twins, optimizer)


@pytest.mark.parametrize("how", ["before wrapping", "after wrapping", "fused"])
def test_an_optimizer_in_backward_steps_once_on_the_mean(how):
    module = Chain()
    plain = copy.deepcopy(module)
    if how == "before wrapping":
        _apply_optimizer_in_backward(torch.optim.SGD, module.parameters(), {"lr": 0.1})
    model = bucketred.DDP(module)
    if how == "after wrapping":
        _apply_optimizer_in_backward(torch.optim.SGD, module.parameters(), {"lr": 0.1})
    if how == "fused":
        model._register_fused_optim(torch.optim.SGD, 0.1)
    for step in range(3):
        for twin in (plain, model):
            torch.manual_seed(10 * step + world.rank())
            unruly(twin)
        for parameter in plain.parameters():
            mean = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            dist.all_reduce(mean)
            parameter.data -= 0.1 * mean / world.size()
        torch.testing.assert_close(module.state_dict(), plain.state_dict())
        assert how == "fused" or all(p.grad is None for p in module.parameters())
        model.zero_grad()
        plain.zero_grad()


@pytest.mark.ranks(2, backend="gloo")
def test_a_distributed_checkpoint_has_the_modules_names_and_resumes_bit_for_bit():
    def fresh():
        model = bucketred.DDP(Chain())
        return model, torch.optim.Adam(model.parameters(), lr=0.01)

    def step(model, optimizer):
        torch.manual_seed(world.rank())
        train(model)
        optimizer.step()
        optimizer.zero_grad()

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    first, second = fresh(), fresh()
    step(*first)
    folder = world.gather(tempfile.mkdtemp() if world.rank() == 0 else None)[0]
    dcp.save(state_of(*first), checkpoint_id=folder)
    state = state_of(*second)
    dcp.load(state, checkpoint_id=folder)
    world.gather(None)
    shutil.rmtree(folder, ignore_errors=True)
    assert list(state["model"]) == list(first[0].module.state_dict())
    set_state_dict(*second, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    step(*first)
    step(*second)
    torch.testing.assert_close(first[0].state_dict(), second[0].state_dict(), rtol=0, atol=0)


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(linear(600, 600) for _ in range(4)))  # 1.4 MiB each.

    def forward(self, x):
        return self.layers(x)


@pytest.mark.parametrize("where", ["inside", "outside", "attached"])
def test_a_compiled_model_is_split_at_buckets_and_keeps_its_overlap(where):
    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    graphs, plain = [], Wide()
    module = copy.deepcopy(plain)
    torch.compiler.reset()
    if where == "attached":
        model = bucketred.attach(DistributedDataParallel(module, bucket_cap_mb=1))
    else:
        inner = torch.compile(module, backend=backend) if where == "inside" else module
        model = bucketred.DDP(inner, bucket_cap_mb=1)
    called = model if where == "inside" else torch.compile(model, backend=backend)

    launched = []
    first, *_, last = module.layers
    first.weight.register_hook(lambda _: launched.append(last.weight.grad is None))
    for step in range(4):
        torch.manual_seed(10 * step + world.rank())
        x = randn(2, 600)
        for twin in (plain, called):
            twin.zero_grad()
            loss_of(twin(x)).backward()
        assert_mean(gradients(module), gradients(plain))
    assert len(graphs) == 4 and model.stats()["recent"][-1]["early_launches"] >= 3
    assert launched[-1], "the last layer's bucket had not taken its gradient by the first layer"
