"""Sharded training beside its oracle: plain autograd, a float64 mean and an ordinary optimizer."""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch

import bucketred
from bucketred._shard.layout import Region
from support import world
from support.models import SMALL_BUCKETS, Bag, Chain, randn, train
from support.oracle import Plain, assert_same_on_all_ranks, exact

both_stages = pytest.mark.parametrize("stage", [1, 2], ids=["stage1", "stage2"])
all_stages = pytest.mark.parametrize("stage", [1, 2, 3], ids=["stage1", "stage2", "stage3"])


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.1)


def adamw(parameters, **options):
    """Its eps keeps it from magnifying the rounding of a gradient near zero."""
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-4, weight_decay=0.1, **options)


def muon_and_adamw(parameters, is_matrix=lambda parameter: parameter.dim() == 2):
    """Muon rounds to bf16, and magnifies a flipped bit. So its gradients must be exact, or fp64."""
    matrices = [each for each in parameters if is_matrix(each) and each.numel()]
    others = [each for each in parameters if not (is_matrix(each) and each.numel())]
    return [torch.optim.Muon(matrices, lr=0.01, weight_decay=0.5), adamw(others)]


def adafactor(parameters):
    return torch.optim.Adafactor([p for p in parameters if p.numel()], lr=0.02, eps=(1e-2, 1e-3))


class Several:
    """The oracle's list of optimizers."""

    def __init__(self, members):
        self.members = members

    @property
    def param_groups(self):
        return [group for each in self.members for group in each.param_groups]

    def add_param_group(self, group):
        self.members[0 if "ns_steps" in group else -1].add_param_group(group)

    def step(self):
        for parameter in (p for group in self.param_groups for p in group["params"]):
            if parameter.grad is not None:  # The strides decide how a product in bf16 rounds.
                parameter.grad = parameter.grad.contiguous()
        for each in self.members:
            each.step()


def assorted(dtype=torch.float32):
    """Parameters that are cut for all ranks, for some and for one, evenly and not."""
    shapes = {"wide": (67, 45), "pair": (700,), "small": (3, 5), "scalar": (), "empty": (0, 4)}
    return Bag(**{name: randn(*shape, dtype=dtype) for name, shape in shapes.items()})


def owned_states(optimizer):
    """Collective. For each parameter, the region, master and state that a checkpoint would get."""
    owned = optimizer._prepare_checkpoint()
    empty = SimpleNamespace(region=Region(), master=None, state={})
    states = dict.fromkeys(optimizer._table.unsharded, empty)
    for parameter, each in owned.items():
        master, state = each.master_with_edits(), optimizer.state.get(parameter, {})
        states[parameter] = SimpleNamespace(region=each.region, master=master, state=state)
    return states


class Oracle:
    """A plain module and its optimizer, which steps fp32 masters of 16-bit weights."""

    def __init__(self, module, make_optimizer, dtype=None):
        self.model = Plain(module)
        self._masters = {}
        for parameter in module.parameters():
            original = parameter.detach()
            if dtype and parameter.is_floating_point():
                parameter.data = original.to(dtype)
            if parameter.is_floating_point() and parameter.element_size() == 2:
                self._masters[parameter] = original.to(torch.float32, copy=True)
        self.optimizer = make_optimizer([self.master_of(each) for each in module.parameters()])
        if isinstance(self.optimizer, list):
            self.optimizer = Several(self.optimizer)

    def master_of(self, parameter):
        return self._masters.get(parameter, parameter)

    def average(self, unscale=1):
        parameters = list(self.model.parameters())
        by_rank = world.gather([exact(each.grad) for each in parameters])
        for parameter, *terms in zip(parameters, *by_rank, strict=True):
            master, present = self.master_of(parameter), [t for t in terms if t is not None]
            master.grad = None
            if present:
                mean = torch.tensor(sum(present) / len(terms))
                parameter.grad = torch.empty_like(parameter).copy_(mean)
                master.grad = torch.empty_like(master).copy_(mean * unscale)

    def step(self):
        self.optimizer.step()
        for parameter, master in self._masters.items():
            parameter.data.copy_(master)


class ShardedTwins:
    def __init__(self, module, stage, make_optimizer=sgd, **options):
        self.module, self.stage = module.to(world.device()), stage
        for tensor, first in zip(module.parameters(), _first_ranks(module), strict=True):
            tensor.data.copy_(first)
        self.oracle = Oracle(copy.deepcopy(module), make_optimizer, options.get("dtype"))
        self.plain = self.oracle.model
        self.original = make_optimizer(list(module.parameters()))
        options.setdefault("bucket_cap_mb", SMALL_BUCKETS)
        self.model, self.optimizer = bucketred.shard(module, self.original, stage, **options)
        self._runs = 0

    def run(self, program=train):
        """Calls `program` with each twin, on the same random numbers: this rank's, for this run."""
        self._runs += 1
        for twin in (self.plain, self.model):
            torch.manual_seed(1000 * self._runs + world.rank())
            program(twin)

    def change(self, action, seed=1):
        """Calls `action` with each twin's module and optimizer, on numbers that all ranks share."""
        for twin, optimizer in [(self.plain, self.oracle.optimizer), (self.model, self.optimizer)]:
            torch.manual_seed(seed)
            action(twin.module, optimizer)

    def update(self):
        self.optimizer.step()
        self.oracle.average()
        self.oracle.step()
        return self.check()

    def zero_grad(self, set_to_none=True):
        self.optimizer.zero_grad(set_to_none)
        self.plain.zero_grad(set_to_none)

    def steps(self, count, program=train, set_to_none=True):
        for _ in range(count):
            self.run(program)
            self.update()
            self.zero_grad(set_to_none)

    def check(self):
        expected = dict(self.plain.module.named_parameters())
        weights = weights_of(self.module)
        for name, parameter in weights.items():
            tolerance = {torch.bfloat16: 8e-3, torch.float16: 1e-3}.get(parameter.dtype, 2e-6)
            torch.testing.assert_close(
                parameter,
                expected[name],
                rtol=tolerance,
                atol=tolerance,
                msg=functools.partial("{}: {}".format, name),
            )
        assert_same_on_all_ranks(weights)
        return weights

    def whole(self, name, key):
        """The optimizer's state of this key for the parameter, or its "master", from all ranks."""
        part = owned_states(self.optimizer)[self.module.get_parameter(name)]
        mine = part.master if key == "master" else part.state.get(key)
        by_rank = world.gather(
            (part.region.start, part.region.stop, mine if mine is None else mine.cpu())
        )
        held = sorted((each for each in by_rank if each[0] < each[1]), key=lambda each: each[0])
        if all(value is None for _, _, value in held):
            return None
        if held[0][2].dim() == 0:
            assert all(value == held[0][2] for _, _, value in held)
            return held[0][2]
        return torch.cat([value for _, _, value in held]).view(
            self.module.get_parameter(name).shape
        )


def _first_ranks(module):
    return world.gather([each.detach().cpu() for each in module.parameters()])[0]


def sharded_chain(stage, make_optimizer=sgd, depth=4, **options):
    return ShardedTwins(Chain(depth), stage, make_optimizer, **options)


def state_bytes(state):
    """Of one parameter's entry, with what lies inside quantised tensors."""
    if isinstance(state, dict):
        return sum(map(state_bytes, state.values()))
    if hasattr(state, "__tensor_flatten__"):
        return sum(state_bytes(getattr(state, name)) for name in state.__tensor_flatten__()[0])
    return state.nbytes if isinstance(state, torch.Tensor) else 0


def assert_balanced(twins):
    """No rank's state exceeds its share of one process's by more than one tensor's."""
    plain = twins.oracle.optimizer
    states = [each.state for each in getattr(plain, "members", [plain])]
    sizes = [state_bytes(entry) for state in states for entry in state.values()]
    by_rank = world.gather(state_bytes(twins.optimizer.state))
    assert sum(by_rank) >= sum(sizes) > 0
    assert max(by_rank) <= sum(sizes) / world.size() + max(sizes), (by_rank, max(sizes))


def weights_of(module):
    return {name: parameter.detach().clone() for name, parameter in module.named_parameters()}


def assert_unchanged(module, before):
    torch.testing.assert_close(weights_of(module), before, rtol=0, atol=0)
