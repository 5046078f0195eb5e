"""Torch's `mixed_precision` argument, against a module that was cast by hand."""

import copy
from unittest import mock

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _MixedPrecision
from torch.utils.checkpoint import checkpoint

import bucketred
from support import world
from support.models import SMALL_BUCKETS, Boom, Chain, batch, bomb, loss_of, randn, train
from support.oracle import assert_close, assert_same_on_all_ranks, exact, gradients

pytestmark = [pytest.mark.ranks(2), pytest.mark.also_on_card]

LOW = torch.bfloat16


def mixed(module=None, **dtypes):
    config = _MixedPrecision(**(dtypes or {"param_dtype": LOW}))
    return bucketred.DDP(module or Chain(), bucket_cap_mb=SMALL_BUCKETS, mixed_precision=config)


def bare_weight(chain, x):
    assert x.dtype == chain.layers[2].weight.dtype == LOW
    return x @ chain.layers[2].weight


def check_step(model, route):
    low = copy.deepcopy(model.module).to(LOW)
    x = batch() * (1 + world.rank())
    model.zero_grad()
    loss_of(low(x.detach().to(LOW).requires_grad_(), route)).backward()
    loss_of(model(x, route)).backward()
    for name, gradient in gradients(model.module).items():
        assert gradient is None or gradient.dtype == torch.float32
        local = world.gather(exact(low.get_parameter(name).grad))
        assert_close(name, None if gradient is None else gradient.to(LOW), local)
    assert_same_on_all_ranks(gradients(model))


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_it_computes_in_low_precision_and_leaves_full_precision_behind(reentrant):
    def repeated(chain, x):
        return checkpoint(bare_weight, chain, x, use_reentrant=reentrant)

    model = mixed()
    before = dict(model.named_parameters())
    stop = bare_weight if reentrant is None else repeated
    for _ in range(3):
        check_step(model, [0, stop, 1, *[stop] * world.rank()])
        assert all(p is before[name] for name, p in model.named_parameters())
        assert {p.dtype for p in model.parameters()} == {torch.float32}


def test_it_keeps_overlap_and_sends_in_the_reduction_type():
    for reduce_dtype, size in [(None, 2), (torch.float32, 4)]:
        model = mixed(param_dtype=LOW, reduce_dtype=reduce_dtype)
        for _ in range(3):
            check_step(model, None)
        last = model.stats()["recent"][-1]
        assert last["bytes_sent"] == size * sum(p.numel() for p in model.parameters())
        assert last["early_launches"] > 0 and model.stats()["plans"] <= 2


def test_no_cast_is_left_behind_by_an_evaluation_or_an_error():
    model = mixed()
    with torch.no_grad():
        assert model(batch()).dtype == LOW
    with pytest.raises(Boom):
        train(model, [0, bomb, 1])
    with pytest.raises(ZeroDivisionError):
        model(batch(), [lambda chain, x: 1 / 0])
    assert {p.dtype for p in model.parameters()} == {torch.float32}
    check_step(copy.deepcopy(model), [bare_weight])


def test_buffers_are_cast_and_ignored_tensors_are_not():
    module = Chain(2)
    module.register_buffer("scale", randn(2))
    module.register_buffer("count", torch.tensor(257, device=world.device()))
    module.register_buffer("mine", randn(2))
    ignored = ["mine", "layers.1.weight", "layers.1.bias"]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ignored)
    model = mixed(module, param_dtype=LOW, buffer_dtype=torch.float16)
    inside = model(batch(), [lambda chain, x: [p.dtype for p in chain.parameters()]])
    assert inside == [LOW, LOW, torch.float32, torch.float32]
    assert [b.dtype for b in module.buffers()] == [torch.float16, torch.int64, torch.float32]
    assert model.state_dict()["module.scale"].dtype == torch.float32


@pytest.mark.ranks(2, backend="gloo")
def test_attach_takes_it_over_from_stock():
    config = _MixedPrecision(LOW, LOW, LOW)
    # Stock makes a stream on the default accelerator, which a CUDA build assumes to be there.
    with mock.patch.object(torch, "Stream", return_value=torch.Stream(world.device())):
        stock = DistributedDataParallel(Chain(), mixed_precision=config)
    model = bucketred.attach(stock)
    assert not any(each._forward_pre_hooks for each in model.modules())
    for _ in range(2):
        check_step(model, [0, bare_weight])


def test_a_config_that_is_wrong_on_one_rank_raises_on_all():
    with pytest.raises((ValueError, bucketred.Error), match="mixed_precision is 'bf16'"):
        bucketred.DDP(Chain(), mixed_precision="bf16" if world.is_last() else None)
    with pytest.raises(bucketred.MismatchError, match="mixed_precision"):
        mixed(param_dtype=LOW if world.is_last() else torch.float16)


def test_a_sparse_embedding_gets_a_sparse_mean_in_full_precision():
    model = mixed(torch.nn.Embedding(world.size(), 2, sparse=True, device=world.device()))
    output = model(torch.tensor([world.rank()], device=world.device()))
    output.sum().backward()
    gradient = model.module.weight.grad
    assert output.dtype == LOW and gradient.is_sparse and gradient.dtype == torch.float32
    assert (gradient.to_dense() == 1 / world.size()).all()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_module_is_cast_too():
    model = mixed(torch.jit.script(torch.nn.Linear(2, 1, device=world.device())))
    for _ in range(2):
        model.zero_grad()
        output = model(torch.full((1, 2), 2.0 * world.rank(), device=world.device()))
        output.sum().backward()
        assert output.dtype == LOW and model.module.weight.dtype == torch.float32
        assert (model.module.weight.grad == world.size() - 1).all()
