"""Slices that an inner wrapper keeps are averaged over their replicas, and over no other rank."""

import copy
import functools
import itertools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel, distributed

import bucketred
import simulated_card
from support import world
from support.models import WIDTH, Boom, batch, bomb, linear, loss_of, randn
from support.oracle import assert_close, assert_same_on_all_ranks, exact

pytestmark = pytest.mark.also_on_card

KINDS = ["fairscale", "torch_fsdp", "fsdp2"]


@functools.cache
def mesh_of(*shape):
    from torch.distributed.device_mesh import init_device_mesh

    needed = "nccl" if world.device().type == "cuda" else "gloo"
    if dist.get_backend() != needed:
        pytest.skip(f"sharding on this device needs --backend {needed}")
    names = ("copies", "slices")[-len(shape) :]
    return init_device_mesh(world.device().type, shape, mesh_dim_names=names)


def shard(kind, module, mesh):
    if kind == "fairscale":
        return fairscale_fsdp(module, mesh.get_group())
    if kind == "torch_fsdp":
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(module, mesh.get_group(), device_id=world.device())
    from torch.distributed.fsdp import fully_shard

    return fully_shard(module, mesh=mesh)


class _TorchWithIdleStreams:
    """FairScale orders its work on CUDA streams even where the tensors are on the CPU."""

    cuda = mock.MagicMock()
    cuda.Stream = cuda.current_stream

    def __getattr__(self, name):
        return getattr(torch, name)


def fairscale_fsdp(module, group):
    # These ranks end with this file, and the patches with them.
    os.environ["ENABLE_NCCL_BASE_COLLECTIVES"] = "0"  # Gloo refuses the shapes that those use.
    fsdp = pytest.importorskip("fairscale.nn.data_parallel.fully_sharded_data_parallel")
    if world.device().type == "cpu":
        fsdp.torch = _TorchWithIdleStreams()
        torch.Tensor.record_stream = lambda tensor, stream: None
    return fsdp.FullyShardedDataParallel(
        module, group, process_group_reduce_scatter=group, compute_device=world.device()
    )


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def model_around(inner):
    torch.manual_seed(1)
    return nn.Sequential(linear(), nn.Tanh(), inner, nn.Tanh(), linear())


def train_beside_a_plain_twin(make_inner, group=None, replicated_over=None, wrap=bucketred.DDP):
    """Trains on SGD, so that a slice averaged with the wrong ranks shows in the next output.

    The twin averages the inner layer over all ranks, and the outer ones over `replicated_over`.
    """
    torch.manual_seed(0)
    inner = linear()
    plain = model_around(copy.deepcopy(inner))
    module = model_around(make_inner(inner))
    model = wrap(module, process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    torch.manual_seed(world.rank())
    for _ in range(4):
        x = batch()
        output, expected = model(x), plain(x)
        assert_close("the output", output, [exact(expected)])
        loss_of(output).backward()
        loss_of(expected).backward()
        optimizer.step()
        optimizer.zero_grad()
        by_rank = world.gather({name: exact(p.grad) for name, p in plain.named_parameters()})
        for name, parameter in plain.named_parameters():
            is_outer = replicated_over and not name.startswith("2.")
            ranks = replicated_over if is_outer else range(world.size())
            mean = sum(by_rank[rank][name] for rank in ranks) / len(ranks)
            parameter.data -= 0.5 * torch.from_numpy(mean).to(parameter)
            parameter.grad = None
    return model


@pytest.mark.ranks(2, 3, least=2)
@pytest.mark.parametrize("kind", KINDS)
def test_slices_over_the_whole_group_are_never_averaged(kind):
    model = train_beside_a_plain_twin(lambda inner: shard(kind, inner, mesh_of(world.size())))
    assert model.stats()["bytes_resent"] == 0


@pytest.mark.ranks(4, exact=True)
@pytest.mark.parametrize("kind", KINDS)
def test_slices_over_pairs_are_averaged_with_their_replicas_under_a_wrapper_on_the_world(kind):
    train_beside_a_plain_twin(lambda inner: shard(kind, inner, mesh_of(2, 2)["slices"]))


@pytest.mark.ranks(4, exact=True)
@pytest.mark.parametrize("kind", KINDS)
def test_slices_over_pairs_are_averaged_under_a_wrapper_across_the_pairs(kind):
    across = mesh_of(2, 2).get_group("copies")
    train_beside_a_plain_twin(
        lambda inner: shard(kind, inner, mesh_of(2, 2)["slices"]),
        across,
        dist.get_process_group_ranks(across),
    )


@pytest.mark.ranks(4, exact=True)
def test_slices_that_fsdp2_replicates_itself_stay_right():
    train_beside_a_plain_twin(lambda inner: shard("fsdp2", inner, mesh_of(2, 2)))


def attached(module, **options):
    with pytest.warns(UserWarning, match=r"another slice of 2\..*attach"):
        return bucketred.attach(DistributedDataParallel(module, **options))


@pytest.mark.ranks(2, 4, exact=True)
@pytest.mark.parametrize("kind", KINDS)
def test_slices_survive_stocks_constructor_and_are_right_after_attach(kind):
    mesh = mesh_of(2) if world.size() == 2 else mesh_of(2, 2)["slices"]
    train_beside_a_plain_twin(lambda inner: shard(kind, inner, mesh), wrap=attached)


@pytest.mark.ranks(2, exact=True)
def test_the_comm_hook_refuses_to_average_slices():
    """Over flat slices, stock's reducer fails before the hook."""

    def hooked(module, **options):
        with pytest.warns(UserWarning, match="another slice"):
            stock = DistributedDataParallel(module, **options, find_unused_parameters=True)
        stock.register_comm_hook(bucketred.HookState(), bucketred.allreduce_hook)
        return stock

    with pytest.raises(bucketred.Error, match="a comm hook would average them. Call bucketred.att"):
        train_beside_a_plain_twin(lambda inner: shard("fsdp2", inner, mesh_of(2)), wrap=hooked)


@pytest.mark.ranks(2, exact=True)
def test_attach_refuses_slices_that_stock_overwrote_before_the_import():
    module = model_around(shard("fairscale", linear(), mesh_of(2)))
    unprotected = distributed._sync_module_states.__wrapped__
    with mock.patch.object(distributed, "_sync_module_states", unprotected):
        stock = DistributedDataParallel(module)
    with pytest.raises(bucketred.Error, match="overwritten.*Import bucketred before"):
        bucketred.attach(stock)


@pytest.mark.ranks(4, exact=True)
def test_stock_ddp_still_broadcasts_slices_that_are_replicas_in_its_group():
    across = mesh_of(2, 2).get_group("copies")
    torch.manual_seed(world.rank())
    module = nn.Sequential(shard("fairscale", linear(), mesh_of(2, 2)["slices"]))
    DistributedDataParallel(module, process_group=across)
    held = world.gather(exact(next(module.parameters())).tolist())
    assert held[0] == held[2] != held[1] == held[3]


class Sliced(nn.Module):
    """A bare DTensor whose slice is this rank's number, beside a plain parameter."""

    def __init__(self, mesh):
        from torch.distributed.tensor import DTensor, Shard

        super().__init__()
        mine = torch.full((WIDTH,), float(world.rank()), device=world.device())
        self.slices = nn.Parameter(DTensor.from_local(mine, mesh, [Shard(0)]))
        self.plain = nn.Parameter(randn(WIDTH))

    def forward(self, x, with_slices=True):
        return ((self.slices.to_local() if with_slices else 0) * x + self.plain * x).sum()


def check_dtensor(mesh, replicas, group=None):
    model = bucketred.DDP(Sliced(mesh), process_group=group)
    slices = model.module.slices
    assert (local(slices) == replicas[0]).all()
    torch.manual_seed(world.rank())
    for users in [range(world.size()), range(world.size()), [world.size() - 1], []]:
        model.zero_grad()
        x, is_user = randn(WIDTH), world.rank() in users
        model(x, is_user).backward()
        by_rank = world.gather(exact(x) if is_user else None)
        assert_close("slices", local(slices.grad), [by_rank[rank] for rank in replicas])
        if group is None:
            assert_same_on_all_ranks({"plain": model.module.plain.grad})


@pytest.mark.ranks(4, exact=True)
def test_a_dtensor_of_the_root_that_is_ignored_in_torchs_spelling_keeps_its_value():
    module = Sliced(mesh_of(2, 2)["slices"])
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, [".slices"])
    bucketred.DDP(module)
    assert (local(module.slices) == world.rank()).all()


@pytest.mark.ranks(2, 3, least=2)
def test_a_dtensor_over_the_whole_group_keeps_its_values_and_gradients():
    check_dtensor(mesh_of(world.size()), [world.rank()])


@pytest.mark.ranks(4, exact=True)
@pytest.mark.parametrize("wrapper_on", ["world", "copies"])
def test_a_dtensor_over_pairs_is_averaged_with_its_replicas(wrapper_on):
    across = mesh_of(2, 2).get_group("copies")
    replicas = dist.get_process_group_ranks(across)
    check_dtensor(mesh_of(2, 2)["slices"], replicas, across if wrapper_on == "copies" else None)


def over_pairs(**options):
    """Ranks 0 and 2 hold one slice, and ranks 1 and 3 the other."""
    torch.manual_seed(world.rank())
    return bucketred.DDP(Sliced(mesh_of(2, 2)["slices"]), **options)


def check_a_step(model):
    model.zero_grad()
    model(x := randn(WIDTH)).backward()
    by_rank = world.gather(exact(x))
    assert_close("slices", local(model.module.slices.grad), by_rank[world.rank() % 2 :: 2])


def slices_of(mine):
    from torch.distributed.tensor import DTensor, Shard

    return nn.Parameter(DTensor.from_local(mine, mesh_of(2, 2)["slices"], [Shard(0)]))


@pytest.mark.ranks(4, exact=True)
def test_without_init_sync_replicas_of_a_slice_keep_their_values():
    model = over_pairs(init_sync=False)
    check_a_step(model)
    assert (local(model.module.slices) == world.rank()).all()


@pytest.mark.ranks(4, exact=True)
def test_a_new_slice_takes_its_lowest_replicas_value_and_one_of_another_shape_raises_on_all_ranks():
    model = over_pairs()
    check_a_step(model)
    model.module.extra = slices_of(randn(3 + world.is_last()))
    with pytest.raises(bucketred.MismatchError, match=r"extra .* \[3\] on rank 1 and \[4\] on r"):
        model(randn(WIDTH)).backward()
    model.module.extra = slices_of(torch.full((3,), float(world.rank()), device=world.device()))
    check_a_step(model)
    assert (local(model.module.extra) == world.rank() % 2).all()
    assert model.module.extra.grad is None


@pytest.mark.ranks(4, exact=True)
def test_a_backward_that_raises_on_one_rank_clears_the_slices_of_all():
    model = over_pairs()
    check_a_step(model)
    x = randn(WIDTH).requires_grad_()
    with pytest.raises(Boom if world.is_last() else bucketred.StepAborted):
        model(bomb(None, x) if world.is_last() else x).backward()
    assert model.module.slices.grad is None
    check_a_step(model)


@pytest.mark.ranks(4, exact=True)
def test_replicas_that_have_joined_give_zeros_for_their_slices():
    model, x = over_pairs(), torch.ones(WIDTH, device=world.device())
    with model.join():
        for step in range(2 if world.rank() < 2 else 1):
            model.zero_grad()
            model(x).backward()
            assert (local(model.module.slices.grad) == (0.5 if step else 1)).all()


@pytest.mark.ranks(4, exact=True)
@pytest.mark.parametrize("last_pair", [0, 1])
def test_after_join_each_slice_has_the_value_of_its_replica_that_joined_last(last_pair):
    model, x = over_pairs(), torch.ones(WIDTH, device=world.device())
    optimizer = torch.optim.SGD(model.parameters(), lr=1, foreach=False)
    with model.join():
        for _ in range(2 if world.rank() // 2 == last_pair else 1):
            model.zero_grad()
            model(x).backward()
            optimizer.step()
    assert (local(model.module.slices) == world.rank() % 2 - 1 - 0.5).all()


@pytest.mark.ranks(4, exact=True)
def test_slices_along_different_axes_whose_gradients_are_partial_are_averaged():
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh, device = mesh_of(2, 2), world.device()
    module = nn.ParameterDict({"plain": nn.Parameter(randn(WIDTH))})
    for name, placements in {"a": [Shard(0), Replicate()], "b": [Replicate(), Shard(0)]}.items():
        module[name] = nn.Parameter(DTensor.from_local(randn(2), mesh, placements))
    model = bucketred.DDP(module)
    mine = torch.full((4,), float(world.rank()), device=device)
    module["a"].grad = DTensor.from_local(mine, mesh, [Partial(), Replicate()])
    module["b"].grad = DTensor.from_local(mine[:2].clone(), mesh, [Replicate(), Shard(0)])
    model.reduce()
    assert (local(module["a"].grad) == ((0 + 2) + (1 + 3)) / 2).all()
    assert (local(module["b"].grad) == world.rank() % 2 + 1).all()


@pytest.mark.ranks(4, exact=True)
def test_replicas_of_many_slices_of_several_types_and_layouts_are_averaged():
    module, rank = Sliced(mesh_of(2, 2)["slices"]), float(world.rank())
    values = [randn(0), randn(5).double(), randn(7, 3).t(), *(randn(300) for _ in range(5))]
    module.more = nn.ParameterList(map(slices_of, values))
    model = bucketred.DDP(module, bucket_cap_mb=0.001)
    # The gradient of a sum is expanded, so no mean can be written to it.
    (model(randn(WIDTH)) + sum(each.to_local().sum() * rank for each in module.more)).backward()
    for each in module.more:
        assert (local(each.grad) == world.rank() % 2 + 1).all()


@pytest.mark.ranks(4, exact=True, transports=("card",))
def test_a_lack_of_memory_for_a_slices_mean_voids_the_step_on_all_ranks():
    model = over_pairs()
    check_a_step(model)
    for number in itertools.count(1):
        model.zero_grad()
        loss, error = model(randn(WIDTH), with_slices=not world.is_last()), None
        simulated_card.fail_allocation(number * world.is_last())
        try:
            loss.backward()
        except (torch.OutOfMemoryError, bucketred.StepAborted) as raised:
            error = type(raised)
            model.abort_step()
        if world.gather(simulated_card.fail_allocation(0) > 0)[-1]:
            break
        assert all(world.gather(error)) and model.module.slices.grad is None
    assert number > 3
    check_a_step(model)
