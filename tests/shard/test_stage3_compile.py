"""At stage 3 a compiled block is one graph and one unit, and a compiled model is not gathered."""

import copy
import functools

import pytest
import torch
from torch import nn

import bucketred
from support import world
from support.models import Chain, along, batch, linear, randn, recomputed, train
from support.sharded import ShardedTwins, adamw, assert_unchanged, weights_of
from support.stage3 import shard, sharded_names

pytestmark = pytest.mark.ranks(2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = linear(), nn.Sequential(nn.Tanh(), linear(), linear())

    def forward(self, x):
        return self.down(self.up(x))


def with_hook():
    block = Block()
    block.up.register_forward_hook(lambda layer, inputs, output: 2 * output)
    return block


def sequential():
    return nn.Sequential(linear(), nn.Tanh(), linear(), linear())


def blocks(make=Block):
    module = Chain(0)
    module.layers.extend(make() for _ in range(3))
    return module


class Backend:
    """Counts the linear layers of each graph, and notes what has memory while one runs."""

    def __init__(self, module=None):
        torch.compiler.reset()
        self.module, self.graphs, self.real = module, [], set()

    def __call__(self, graph, inputs):
        self.graphs.append(
            sum(
                "linear" in str(node.target)
                for node in graph.graph.nodes
                if node.op == "call_function"
            )
        )
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def run(*args):
            if self.module is not None:
                weights = [p for p in self.module.parameters() if p.dim() == 2]
                self.real.add(len(weights) - len(sharded_names(self.module)))
            return compiled(*args)

        return run


def wrapped(module, **options):
    for number, block in enumerate(module.layers):
        module.layers[number] = torch.compile(block, **options)


def in_new_modules(module, **options):
    for number, block in enumerate(module.layers):
        module.layers[number] = torch.compile(nn.Sequential(block), **options)


def in_place(module, **options):
    for block in module.layers:
        block.compile(**options)


def by_forward(module, **options):
    for block in module.layers:
        block.forward = torch.compile(block.forward, **options)


def train_beside_plain(module, compile_blocks, is_before):
    plain = bucketred.DDP(copy.deepcopy(module))
    pairs = [(plain, adamw(plain.parameters()))]
    if is_before:
        compile_blocks(module)
    pairs.append(shard(module, adamw(module.parameters())))
    if not is_before:
        compile_blocks(module)
    for step in range(2):
        for model, optimizer in pairs:
            torch.manual_seed(10 * step + world.rank())
            train(model, [0, recomputed(1), *[2] * world.rank()])
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(*(list(weights_of(model).values()) for model, _ in pairs))
    return pairs[1][0]


@pytest.mark.ranks(2, transports=("auto", "card"))
@pytest.mark.parametrize("is_before", [True, False], ids=["before", "after"])
def test_a_block_is_compiled_whole_before_or_after_sharding(is_before):
    for how, make in [
        (wrapped, Block),
        (wrapped, sequential),
        (in_new_modules, Block),
        (in_place, with_hook),
        (by_forward, Block),
    ]:
        backend = Backend(module := blocks(make))
        compile_blocks = functools.partial(how, backend=backend, fullgraph=True)
        model = train_beside_plain(module, compile_blocks, is_before)
        assert set(backend.graphs) == backend.real == {3}, how
        assert model.stats()["units"] == (3 if is_before else 9)


def test_a_model_that_is_compiled_as_one_gathers_and_compiles_a_block_at_a_time():
    twins = ShardedTwins(blocks(), 3)
    backend = Backend(twins.module)
    compiled = torch.compile(twins.model, backend=backend)
    twins.steps(2, lambda model: along(0, 1, 2)(compiled if model is twins.model else model))
    assert set(backend.graphs) - {0} == backend.real - {0} == {3}


def test_inductors_kernels_read_the_weights_and_their_writes_are_refused():
    class Gain(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.decays = nn.Parameter(randn(8, 8)), False

        def forward(self, x):
            if self.decays:
                with torch.no_grad():
                    self.weight.mul_(0.5)
            return (x[:, None] * self.weight.t()).sin().sum(2)

    torch.compiler.reset()
    module = blocks(Gain)
    model = train_beside_plain(module, lambda it: in_place(it, fullgraph=True), False)
    before, module.layers[0].decays = weights_of(module), True
    with pytest.raises(bucketred.Error, match=r"layers\.0\.weight .*keep_whole"), torch.no_grad():
        model(batch())
    assert_unchanged(module, before)


def test_the_compiler_still_traces_numpy_whose_method_is_wrapped():
    shard(blocks())
    double = torch.compile(
        lambda x: torch.from_numpy(x.numpy() * 2), backend="eager", fullgraph=True
    )
    assert double(torch.ones(2)).tolist() == [2, 2]
