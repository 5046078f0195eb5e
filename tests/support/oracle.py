"""The contract as a check: plain autograd on a twin of the module, averaged in float64 by name."""

import contextlib
import copy
import functools
import hashlib
import warnings

import numpy as np
import torch
from torch import nn

import bucketred
from support import world
from support.models import SMALL_BUCKETS, Chain, train

# Relative to the largest gradient element on any rank.
_TOLERANCES = {
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
    torch.float32: 2e-5,
    torch.complex64: 2e-5,
    torch.float64: 1e-12,
    torch.complex128: 1e-12,
}


def exact(tensor):
    """A dense copy on the host that loses no bit."""
    if tensor is None:
        return None
    dense = tensor.detach().cpu().to_dense()
    wide = torch.complex128 if dense.is_complex() else torch.float64
    return dense.to(wide).resolve_conj().numpy().copy()


def gradients(module):
    return {name: p.grad for name, p in module.named_parameters()}


def assert_close(name, actual, terms):
    """`actual` is the mean of `terms`, in which None counts as zero unless all are None."""
    present = [term for term in terms if term is not None]
    if not present:
        assert actual is None, f"{name} has a gradient, though no rank computed one"
        return
    assert actual is not None, f"{name} has no gradient"
    value, mean = exact(actual), sum(present) / len(terms)
    assert value.shape == mean.shape, f"{name} has shape {value.shape}, not {mean.shape}"
    error = np.abs(value - mean).max(initial=0)
    scale = max(np.abs(term).max(initial=0) for term in present)
    assert error <= _TOLERANCES[actual.dtype] * scale, f"{name} is off by {error}, of {scale}"


def _bits(tensors):
    """As digests, since they travel to every rank."""
    arrays = {name: exact(tensor) for name, tensor in tensors.items()}
    return {name: a if a is None else hashlib.sha256(a).digest() for name, a in arrays.items()}


def _assert_same_bits(by_rank):
    for rank, bits in enumerate(by_rank):
        assert bits.keys() == by_rank[0].keys(), f"Ranks 0 and {rank} have different names"
        for name in bits:
            assert bits[name] == by_rank[0][name], f"{name} differs between ranks 0 and {rank}"


def assert_same_on_all_ranks(tensors, group=None):
    _assert_same_bits(world.gather(_bits(tensors), group))


def assert_mean(actual, local, group=None):
    """Both map names to gradients: those that a round left, and those of plain autograd."""
    assert actual.keys() == local.keys()
    mine = {name: exact(gradient) for name, gradient in local.items()}
    locals_, bits = zip(*world.gather((mine, _bits(actual)), group), strict=True)
    for name, gradient in actual.items():
        assert_close(name, gradient, [each[name] for each in locals_])
        if local[name] is not None:
            assert gradient.dtype == local[name].dtype, f"{name} has a {gradient.dtype} gradient"
    _assert_same_bits(bits)


class Plain(nn.Module):
    """Has the wrapper's methods and reduces nothing, so one program runs on both."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *args, **kwargs):
        return self.module(*args, **kwargs)

    def no_sync(self):
        return contextlib.nullcontext()

    def reduce(self):
        pass


class Twins:
    """A wrapped module, and a plain copy of it that goes through the same programs."""

    def __init__(self, module, wrap=bucketred.DDP, **options):
        self.module = module.to(world.device())
        self.model = wrap(module, **options)
        self.plain = Plain(copy.deepcopy(module))
        self._group = options.get("process_group")
        self._runs = 0

    def run(self, program=train):
        """Calls `program` with each twin, on the same random numbers: this rank's, for this run."""
        self._runs += 1
        self._each(program, 1000 * self._runs + world.rank())

    def change(self, action, seed=1):
        """Calls `action` with each twin's module, on random numbers that all ranks share."""
        self._each(lambda twin: action(twin.module), seed)

    def step(self, program=train, set_to_none=True):
        """Clears the gradients, runs and checks. Returns how far each counter has moved."""
        self.zero_grad(set_to_none)
        before = self.model.stats()
        self.run(program)
        self.check()
        after = self.model.stats()
        return {key: after[key] - before[key] for key in after if isinstance(after[key], int)}

    def steps(self, count, program=train):
        return [self.step(program) for _ in range(count)][-1]

    def zero_grad(self, set_to_none=True):
        self.plain.zero_grad(set_to_none)
        self.model.zero_grad(set_to_none)

    def check(self):
        """Checks the mean, and gives it to the plain twin, which may go on accumulating."""
        assert_mean(gradients(self.module), gradients(self.plain.module), self._group)
        for ours, theirs in zip(self.module.parameters(), self.plain.parameters(), strict=True):
            theirs.grad = None if ours.grad is None else ours.grad.detach().clone()

    def check_local(self):
        local = gradients(self.plain.module)
        for name, gradient in gradients(self.module).items():
            assert_close(name, gradient, [exact(local[name])])

    def _each(self, program, seed):
        for twin in (self.plain, self.model):
            torch.manual_seed(seed)
            program(twin)


def chain(depth=4, **options):
    """The twins of a `Chain`, with about one layer to a bucket."""
    return Twins(Chain(depth), bucket_cap_mb=SMALL_BUCKETS, **options)


def assert_rounded_mean(twins, dtype):
    """The gradients are the mean to within `dtype`, and are values of it: they travelled in it."""
    local = {name: exact(each) for name, each in gradients(twins.plain.module).items()}
    by_rank = world.gather(local)
    for name, gradient in gradients(twins.module).items():
        assert gradient.dtype == twins.module.get_parameter(name).dtype
        assert_close(name, gradient.to(dtype), [each[name] for each in by_rank])
        assert world.size() & (world.size() - 1) or torch.equal(
            gradient, gradient.to(dtype).float()
        )
    assert_same_on_all_ranks(gradients(twins.module))


def run_together(all_twins, program, seed=0):
    """`Twins.run` for a program that takes several models."""
    for side in ("plain", "model"):
        torch.manual_seed(1000 * seed + world.rank())
        program(*(getattr(twins, side) for twins in all_twins))


@contextlib.contextmanager
def warnings_with(part):
    """Yields a list, which holds the texts of those that have this part once the block ends."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(each.message) for each in caught if part in str(each.message)]


new_parameter_warnings = functools.partial(warnings_with, "new parameter")
