"""Inside its module a sharded parameter is an ordinary one, and nothing reads it once it is not."""

import copy
import ctypes
import gc
import os
import pickle
import sys
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import bucketred
from support import world
from support.checkpoints import shared_folder
from support.models import (
    WIDTH,
    Boom,
    Chain,
    along,
    batch,
    bomb,
    in_backward,
    linear,
    loss_of,
    randn,
    recomputed,
    reentrant,
    train,
)
from support.sharded import ShardedTwins, adamw, assert_unchanged, sgd, weights_of
from support.stage3 import counted, on_every_gather_backend, shard, sharded_names

pytestmark = [pytest.mark.also_on_card, pytest.mark.ranks(2)]


def by_address(tensor):
    """As C++ reads it, with no regard for its Python class."""
    address = torch.Tensor.data_ptr(tensor)
    assert address
    if not tensor.is_cpu:
        return tensor.detach().clone()
    values = torch.empty_like(tensor)
    ctypes.memmove(values.data_ptr(), address, values.nbytes)
    return values


def by_method(tensor):
    """As Triton reads it."""
    tensor.data_ptr()
    return by_address(tensor)


def by_dlpack(tensor):
    return torch.from_dlpack(tensor.detach()).clone() if tensor.is_cpu else by_address(tensor)


class Kernel(torch.autograd.Function):
    """`x @ weight`, with a backward that can be differentiated."""

    @staticmethod
    def forward(ctx, x, weight, read=by_address):
        ctx.save_for_backward(x, weight)
        ctx.read = read
        return x @ read(weight)

    @staticmethod
    def backward(ctx, slope):
        x, weight = ctx.saved_tensors
        return Kernel.apply(slope, weight.t(), ctx.read), x.t() @ slope, None


class Custom(nn.Linear):
    """Its forward is the function that it is given."""

    def __init__(self, function):
        super().__init__(WIDTH, WIDTH, device=world.device())
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def chain_of(make, depth=4):
    module = Chain(0)
    module.layers.extend(make() for _ in range(depth))
    return module


def kernel(layer, x):
    return Kernel.apply(x, layer.weight.t()) + layer.bias


def with_hook(layer, x):
    (output := kernel(layer, x)).register_hook(lambda slope: slope * by_method(layer.weight).max())
    return output


def has_memory(tensor):
    try:
        return torch.Tensor.data_ptr(tensor) != 0
    except RuntimeError:
        return False


def assert_all_sharded(module):
    names = sharded_names(module)
    assert len(names) >= len(module.layers)
    assert not any(has_memory(module.get_parameter(name)) for name in names)


@on_every_gather_backend
def test_kernels_read_their_weights_by_address_while_ranks_differ():
    functions = [
        kernel,
        lambda layer, x: Kernel.apply(x, layer.weight, by_dlpack),
        lambda layer, x: checkpoint(kernel, layer, x.sin(), use_reentrant=False).cos(),
        lambda layer, x: checkpoint(kernel, layer, x, use_reentrant=True),
        with_hook,
    ]
    twins = ShardedTwins(chain_of(lambda: Custom(functions.pop()), 5), 3, adamw)
    for step in range(3):
        tower = [(reentrant, recomputed)[step % 2](1, 3, 4)] * ((step + world.rank()) % 3)
        twins.steps(1, along(0, 1 + world.rank(), 2, *tower))
        assert_all_sharded(twins.module)


@on_every_gather_backend
@pytest.mark.parametrize("product", [Kernel.apply, torch.matmul], ids=["kernel", "torch"])
def test_backward_may_reach_a_saved_weight_by_any_path(product):
    def forward(layer, x):
        layer.inner = product(x, layer.weight.t()).tanh()
        layer.aux = loss_of(product(x, layer.weight))
        return product(layer.inner, layer.weight)

    def program(model):
        x, layers = batch(), model.module.layers
        output = model(x, [0, 1, 2, 3])
        (slope,) = torch.autograd.grad(layers[1].inner.sum(), x, create_graph=True)
        loss = loss_of(slope) + layers[2].aux
        (loss + loss_of(output) if world.is_last() else loss).backward()

    twins = ShardedTwins(chain_of(lambda: Custom(forward)), 3, adamw)
    twins.steps(2, program)
    assert_all_sharded(twins.module)


def test_a_unit_has_memory_in_all_of_its_module_and_other_weights_when_triton_asks():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = linear(), linear()
            self.experts = nn.ParameterList(randn(WIDTH, WIDTH) for _ in range(2))

        def forward(self, x):
            x = Kernel.apply(Kernel.apply(x, self.up.weight).tanh(), self.down.weight)
            expert = self.experts[world.rank() % 2]
            return Kernel.apply(Kernel.apply(x, expert, by_method), expert.t(), by_method)

    module = chain_of(Block, 2)
    twins = ShardedTwins(module, 3, units=[Block, nn.ParameterList])
    twins.steps(2)
    assert_all_sharded(module)


def test_only_what_is_called_or_needed_is_gathered():
    module = nn.ModuleDict({"table": nn.Embedding(64, WIDTH), "chain": Chain(8)}).to(world.device())
    model, _ = shard(module, adamw(module.parameters()))
    before = model.stats()["gathered_bytes"]
    loss_of(
        module["chain"](module["table"](torch.arange(4, device=world.device())), [2])
    ).backward()
    # The layer is still there for backward, and an embedding's backward needs no weight.
    assert model.stats()["gathered_bytes"] - before == 4 * (64 + WIDTH) * WIDTH


@on_every_gather_backend
def test_what_outlives_its_module_is_never_read_freed():
    def forward(layer, x):
        if not hasattr(layer, "view"):
            layer.view, layer.hidden = layer.weight.detach().t(), layer.weight.data[2:]
            if x.is_cpu:
                layer.copies = layer.weight.detach().numpy(), torch.from_dlpack(layer.view.t())
                layer.copies += (torch.from_dlpack(torch.utils.dlpack.to_dlpack(layer.weight)),)
        return x @ layer.view

    twins = ShardedTwins(chain_of(lambda: Custom(forward), 8), 3)
    before = weights_of(twins.module)
    twins.run()
    assert world.device().type != "cpu" or not twins.module.layers[0].copies[0].flags.writeable
    for number, layer in enumerate(twins.module.layers):
        for each in getattr(layer, "copies", ()):
            assert each.tolist() == before[f"layers.{number}.weight"].tolist()

    def program(model):
        layers = model.module.layers
        loss_of(layers[0](model(batch())) @ layers[1].weight @ layers[2].hidden.t()).backward()

    twins.steps(2, program)
    layer = twins.module.layers[1]
    assert layer.view.t().tolist() == layer.weight.tolist() != before["layers.1.weight"].tolist()
    assert_all_sharded(twins.module)


def test_a_write_inside_the_module_raises_and_changes_nothing():
    writes = [
        lambda weight: weight.data.mul_(2),
        lambda weight: weight.detach()[0].zero_(),
        lambda weight: setattr(weight, "data", randn(WIDTH, WIDTH)),
        lambda weight: torch.distributed.broadcast(weight.data, 0),
    ]
    module = chain_of(lambda: Custom(lambda layer, x: (write(layer.weight), x)[1]), 2)
    model, _ = shard(module)
    before = weights_of(module)
    for write in writes:  # noqa: B007  The layers call it.
        with pytest.raises(bucketred.Error, match=r"layers\.0\.weight .*keep_whole"):
            model(batch())
        assert_all_sharded(module)
        assert_unchanged(module, before)
    layer = module.layers[1]
    layer.function = lambda layer, x: in_backward(lambda: writes[2](layer.weight))(None, x)
    with pytest.raises(bucketred.Error, match=r"layers\.1\.weight .*keep_whole"):
        torch.autograd.grad(layer(x := batch()).sum(), x)
    assert_unchanged(module, before)


def test_kernels_see_an_edit_and_a_step_that_are_made_in_forward():
    def edit(layer, x):
        with twins.model.gathered(twins.module.layers[0], edit=True):
            layer.weight.data.mul_(0.5)
        return kernel(layer, x)

    twins = ShardedTwins(chain_of(lambda: Custom(edit), 1), 3)
    twins.steps(2)

    def step(layer, x):
        before = by_address(layer.weight)
        kernel(layer, x).sum().backward()
        optimizer.step()
        assert not torch.equal(by_address(layer.weight), before)
        return by_address(layer.weight)

    _, optimizer = shard(layer := Custom(step), sgd(layer.parameters()))
    assert torch.equal(layer(batch()), layer.weight)


def test_casts_for_mixed_precision_have_memory_in_the_backward_of_each_forward():
    from torch.nn.parallel.distributed import _MixedPrecision

    module = chain_of(lambda: Custom(kernel))
    precision = _MixedPrecision(torch.bfloat16, torch.float32)
    plain = bucketred.DDP(copy.deepcopy(module), mixed_precision=precision)
    model, _ = shard(module, mixed_precision=precision)
    x = batch(torch.bfloat16)
    slopes = [torch.autograd.grad((each(x) + each(x / 2)).sum(), x) for each in (plain, model)]
    torch.testing.assert_close(*slopes)


def test_a_module_gathers_only_what_it_holds_now_and_an_outer_ones_weight_once_a_pass():
    module = chain_of(lambda: Custom(kernel), 8)
    module.table = nn.Parameter(randn(512, WIDTH))
    model, _ = shard(module, sgd(module.parameters()))
    route = [
        lambda chain, x, at=at: checkpoint(chain.layers[at], x, use_reentrant=False)
        for at in range(8)
    ]
    assert counted(model, lambda: train(model, route))["gathered_bytes"] < 3 * module.table.nbytes
    others = {name: torch.ones_like(each) for name, each in module.named_parameters()}
    if world.rank() == 0:  # On NCCL, it would wait for the other.
        assert (
            counted(model, lambda: torch.func.functional_call(module, others, batch()))["gathers"]
            == 0
        )


@on_every_gather_backend
def test_a_module_may_copy_to_all_of_its_weight_as_a_codebook_does():
    def forward(layer, x):
        layer.weight.data.copy_(layer.weight.detach().t() * 0.9)
        return kernel(layer, x)

    ShardedTwins(chain_of(lambda: Custom(forward), 2), 3).steps(2)


@pytest.mark.ranks(2, exact=True, transports=("c10d",), dying=(1,), backend="gloo")
def test_a_kernel_whose_weight_is_on_a_dead_rank_raises_peer_lost():
    module = chain_of(lambda: Custom(lambda layer, x: Kernel.apply(x, layer.weight)), 8)
    for layer in module.layers:  # Large enough for both ranks to have a slice.
        layer.weight = nn.Parameter(randn(64, 64) / 8)
    shard(module)
    output = module(x := randn(4, 64).requires_grad_())
    torch.distributed.barrier()
    if world.rank() == 1:
        os._exit(1)
    with pytest.raises(bucketred.PeerLost):
        while True:  # Until that rank has gone.
            torch.autograd.grad(output.sum(), x, retain_graph=True)


@on_every_gather_backend
def test_after_an_error_in_forward_or_backward_no_weight_keeps_its_memory():
    def fail(layer, x):
        raise Boom

    twins = ShardedTwins(chain_of(lambda: Custom(kernel)), 3)
    layer = twins.module.layers[1]
    for function in (fail, lambda layer, x: kernel(layer, bomb(None, x))):
        layer.function = function
        with pytest.raises((Boom, bucketred.StepAborted)):
            train(twins.model)
        gc.collect()
        assert_all_sharded(twins.module)
    layer.function = kernel
    twins.steps(1)


def test_no_python_runs_for_an_operation_on_a_weight():
    def forward(layer, x):
        for _ in range(count):
            x = functional.linear(x, layer.weight).tanh() @ layer.weight
        return x

    module = chain_of(lambda: Custom(forward), 2)
    module.head = linear()
    model, optimizer = shard(module, adamw(module.parameters()))
    calls = []

    def note(frame, event, _):
        if event == "call" and "unshard" in frame.f_code.co_filename:
            calls[-1].append(frame.f_code.co_name)

    def read_from_outside(chain, x):
        return functional.linear(x, chain.head.weight)

    for count in (1, 9):
        calls.append([])
        sys.setprofile(note)
        try:
            model(batch(), [0, 1, *[read_from_outside] * count]).sum().backward()
        finally:
            sys.setprofile(None)
        optimizer.zero_grad()
    # On a card, each gather in forward asks whether a graph is being captured.
    once, many = ([n for n in each if n != "refuse_if_capturing"] for each in calls)
    assert once == many and "__torch_dispatch__" not in many


def test_selective_checkpoints_transforms_and_sparse_tensors_read_weights():
    def selective(layer, x):
        contexts = lambda: create_selective_checkpoint_contexts([torch.ops.aten.mm.default])  # noqa: E731
        function = lambda x: (x @ layer.weight.t()).sin() @ layer.weight  # noqa: E731
        return checkpoint(function, x, use_reentrant=False, context_fn=contexts)

    def sparse(layer, x):
        if not x.is_cpu:
            return x
        places = torch.arange(WIDTH).expand(2, -1)
        matrix = torch.sparse_coo_tensor(places, layer.weight[0], check_invariants=True)
        return torch.sparse.mm(matrix, x.t()).t()

    functions = [selective, sparse, lambda layer, x: torch.vmap(lambda row: layer.weight @ row)(x)]
    ShardedTwins(chain_of(lambda: Custom(functions.pop()), 3), 3).steps(2)


@pytest.mark.ranks(2, device="cpu", backend="gloo")
def test_another_thread_reads_a_weight_while_its_module_comes_and_goes():
    module = Chain(2)
    model, _ = shard(module)
    weight, stop, results = module.layers[0].weight, threading.Event(), []
    expected = weight.detach().clone()

    def read():
        while not stop.is_set():
            results.append(torch.equal(weight.detach().t().clone().t(), expected))
        results.append("ended")

    (thread := threading.Thread(target=read)).start()
    with torch.no_grad():
        for _ in range(300):
            model(batch())
    stop.set()
    thread.join()
    assert set(results) == {True, "ended"}


@on_every_gather_backend
def test_channels_last_is_kept_through_training_edits_and_checkpoints():
    def build():
        layers = nn.Conv2d(4, 6, 3), nn.Tanh(), nn.Conv2d(6, 8, 1), nn.Conv2d(8, 4, 2)
        return nn.Sequential(*layers).to(world.device(), memory_format=torch.channels_last)

    def program(model):
        output = model(randn(2, 4, 6, 6))
        assert output.is_contiguous(memory_format=torch.channels_last) or not output.is_cpu
        loss_of(output).backward()

    twins = ShardedTwins(build(), 3, adamw)
    assert {"0.weight", "2.weight"} <= set(sharded_names(twins.module))
    twins.steps(2, program)
    twins.change(lambda module, _: module.state_dict()["0.weight"][:, 1].mul_(2))
    with twins.model.gathered(edit=True):
        twins.change(lambda module, _: module[3].weight.data[:, 2].add_(1))
    twins.steps(1, program)

    expected = twins.plain.module.state_dict()
    loaded, assigned = shard(build())[0], shard(build())[0]
    with shared_folder() as folder:
        bucketred.save(folder / "saved", twins.model)
        bucketred.load(folder / "saved", loaded)
    assigned.module.load_state_dict(expected)
    for module in (twins.module, loaded.module, assigned.module, copy.deepcopy(twins.module)):
        assert [p.stride() for p in module.parameters()] == [p.stride() for p in expected.values()]
        torch.testing.assert_close(module.state_dict(), expected, check_device=False)


def test_a_copy_of_a_module_calls_itself_and_not_the_original():
    module = Chain(2)
    shard(module)
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        for parameter in other.parameters():
            parameter.data.zero_()
        assert torch.equal(other(x := batch()), x)
    replica = module.layers[0]._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros_like(module.layers[0].weight), None
    assert not replica(batch()).any()
