"""The sum of shared memory, on every set of instructions that this processor has, bit for bit."""

import pytest
import torch

from bucketred import _C
from support.sums import REAL, ordered_sum, values

pytestmark = pytest.mark.parametrize(
    "instructions",
    [
        pytest.param(each, id=name)
        for name, each in _C.Instructions.__members__.items()
        if each.value <= _C.best_instructions().value
    ],
)


@pytest.mark.parametrize("dtype", REAL, ids=str)
@pytest.mark.parametrize("count", [1, 2, 3, 9])
def test_it_scales_adds_in_order_and_writes_every_target(instructions, dtype, count):
    for numel in (1, 63, 64, 65, 5003):
        # Unaligned, and between two guards.
        whole = [values(seed, numel + 2, dtype) for seed in range(count + 1)]
        before = [each.clone() for each in whole]
        *addends, apart = (each[1:-1] for each in whole)
        expected = ordered_sum(addends, 1 / 3)
        _C.sum([(each, 1 / 3) for each in addends], [*addends, apart], instructions)
        for now, then in zip(whole, before, strict=True):
            assert torch.equal(now, torch.cat([then[:1], expected, then[-1:]]))


@pytest.mark.parametrize("dtype, large", [(torch.float16, 2048), (torch.bfloat16, 256)], ids=str)
def test_sixteen_bit_types_add_in_fp32(instructions, dtype, large):
    addends = [torch.full((100,), value, dtype=dtype) for value in (large, 1, 1)]
    assert sum(addends)[0] == large
    _C.sum([(each, 1) for each in addends], addends[:1], instructions)
    assert (addends[0] == large + 2).all()


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_extremes_come_out_as_in_torch(instructions, dtype):
    limits, inf = torch.finfo(dtype), float("inf")
    extremes = [limits.max, -limits.max, limits.tiny, limits.tiny / 8, 0, inf, -inf, float("nan")]
    pairs = torch.cartesian_prod(*[torch.tensor(extremes, dtype=dtype)] * 2).repeat(2, 1)[:-1]
    addends, result = list(pairs.t().contiguous()), torch.empty(len(pairs), dtype=dtype)
    _C.sum([(each, 0.5) for each in addends], [result], instructions)
    torch.testing.assert_close(result, ordered_sum(addends, 0.5), rtol=0, atol=0, equal_nan=True)
