"""Every kind of parameter and gradient gets its mean."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import bucketred
from support import card, world
from support.models import (
    SMALL_BUCKETS,
    WIDTH,
    Bag,
    Chain,
    along,
    batch,
    loss_of,
    randn,
    reentrant,
    weigh_all,
)
from support.oracle import Twins, assert_mean, assert_same_on_all_ranks, gradients

pytestmark = [pytest.mark.ranks(2, 3, transports=("auto", "c10d")), pytest.mark.also_on_card]

DTYPES = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]


def rows(count=3):
    return torch.randint(10, (count,), device=world.device())


def test_all_dtypes_may_share_one_module():
    twins = Twins(Bag(**{f"in_{name}": randn(37, dtype=getattr(torch, name)) for name in DTYPES}))
    for set_to_none in [True, True, False]:
        twins.step(weigh_all, set_to_none)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_late_and_missing_gradients_work_in_every_precision(dtype):
    twins = Twins(Chain().to(getattr(torch, dtype)), bucket_cap_mb=SMALL_BUCKETS / 2)
    twins.steps(3)
    twins.step(along(reentrant(3), reentrant(3), 1, 2, 3) if world.is_last() else along(0, 3))


def test_parameters_may_be_empty_scalar_transposed_or_full_of_gaps():
    bag = Bag(
        empty=randn(0, 3),
        scalar=randn(),
        transposed=randn(3, 5).t(),
        gaps=randn(4, 6)[:, ::2],
        expanded=randn(1, 3).expand(4, 3),
        large=randn(300, 301),
    )
    twins = Twins(bag)
    twins.steps(3, lambda model: model(weighted_sum).backward())
    assert bag.empty.grad.shape == (0, 3)


def weighted_sum(bag):
    return sum((p * randn(*p.shape, dtype=p.dtype)).sum() for p in bag.parameters())


def test_an_integer_parameter_takes_rank_zeros_value_and_has_no_gradient():
    module = Chain(1)
    codes = torch.full((3,), world.rank() + 7, dtype=torch.int8)
    module.codes = nn.Parameter(codes, requires_grad=False)
    Twins(module).steps(2)
    assert module.codes.tolist() == [7, 7, 7]


def test_a_conjugate_view_may_arrive_as_a_gradient():
    def loss(bag):
        return (bag.z.conj() * randn(5, dtype=torch.complex64)).real.sum()

    Twins(Bag(z=randn(5, dtype=torch.complex64))).steps(3, lambda model: model(loss).backward())


def test_a_parameter_may_ask_for_gradients_of_another_dtype():
    twins = Twins(Bag(narrow=randn(9, dtype=torch.bfloat16), other=randn(9, dtype=torch.bfloat16)))
    twins.step(weigh_all)
    twins.zero_grad()
    twins.change(lambda bag: setattr(bag.narrow, "grad_dtype", torch.float32))
    twins.steps(2, weigh_all)
    twins.step(weigh_all if world.is_last() else lambda model: model.reduce())
    assert twins.module.narrow.grad.dtype == torch.float32


def test_an_fp16_mean_of_finite_gradients_is_finite_and_infinity_stays():
    model = bucketred.DDP(Bag(w=randn(5, dtype=torch.float16)))
    overflow = torch.inf if world.is_last() else 1
    gradient = torch.tensor([65504, -65504, overflow, torch.nan, 3], dtype=torch.float16)
    for _ in range(3):
        model.zero_grad()
        model(lambda bag: bag.w * 1).backward(gradient.to(world.device()))
        largest, least, infinite, nan, small = model.module.w.grad.tolist()
        assert largest == -least == pytest.approx(65504, rel=2e-3)
        assert infinite == torch.inf and nan != nan and small == pytest.approx(3, rel=2e-3)


def test_tied_weights_are_reduced_once():
    module = Chain()
    module.layers[3].weight = module.layers[0].weight
    module.layers[2] = module.layers[1]
    assert Twins(module, bucket_cap_mb=SMALL_BUCKETS).steps(3)["arrivals"] == 5


def test_a_weight_may_be_tied_across_two_wrappers():
    both = nn.ModuleList([Chain(2), Chain(2)])
    both[1].layers[0].weight = both[0].layers[1].weight
    plain = copy.deepcopy(both)
    wrapped = [bucketred.DDP(module, bucket_cap_mb=SMALL_BUCKETS) for module in both]
    torch.manual_seed(world.rank())
    for used in [[0, 1], [0, 1], [1], [0], [world.rank() % 2], [1, 0]]:
        start = batch()
        for models, module in [(plain, plain), (wrapped, both)]:
            module.zero_grad()
            x = start
            for number in used:
                x = models[number](x)
            loss_of(x).backward()
        assert_mean(gradients(both), gradients(plain))


@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_sparse_embedding_keeps_a_sparse_gradient(set_to_none):
    def program(model, count=3):
        model(rows(count)).square().sum().backward()

    twins = Twins(nn.Sequential(nn.Embedding(10, WIDTH, sparse=True), Chain(1)))
    for step in range(4):
        twins.step(functools.partial(program, count=(step + world.rank()) % 3), set_to_none)
        assert twins.module[0].weight.grad.is_sparse
    twins.step(program if world.is_last() else lambda model: model.reduce())
    assert twins.module[0].weight.grad.is_sparse


def look_up(sparse):
    def loss(bag):
        return loss_of(functional.embedding(rows(), bag.table, sparse=sparse))

    return lambda model: model(loss).backward()


def test_a_gradient_may_turn_sparse_and_dense_again():
    twins = Twins(Bag(table=randn(10, 4)))
    for sparse in [False, False, True, True, False, True]:
        twins.step(look_up(sparse))
        assert twins.module.table.grad.is_sparse == sparse


def test_a_gradient_that_is_sparse_on_some_ranks_only_ends_dense_on_all():
    twins = Twins(Bag(table=randn(10, 4)))
    twins.steps(3, look_up(sparse=not world.is_last()))
    assert not twins.module.table.grad.is_sparse


@pytest.mark.parametrize("layout", ["sparse_coo", "sparse_csr"])
def test_a_sparse_parameter_is_synchronised_and_reduced(layout):
    if layout == "sparse_csr":
        card.needs_a_real_one("compressed sparse tensors")

    def make(value):
        mask = torch.eye(WIDTH, device=world.device())
        return Bag(matrix=(mask * value).to_sparse(layout=getattr(torch, layout)))

    module, plain = make(1 + world.rank()), make(1)
    model = bucketred.DDP(module)
    assert_same_on_all_ranks(dict(module.named_parameters()))
    torch.manual_seed(world.rank())
    for _ in range(3):
        x = randn(WIDTH, 3)
        for twin in (plain, model):
            twin.zero_grad()
            twin(lambda bag, x=x: loss_of(torch.sparse.mm(bag.matrix, x))).backward()
        assert_mean(gradients(module), gradients(plain))
        assert module.matrix.grad.layout == plain.matrix.grad.layout
