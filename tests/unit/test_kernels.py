"""Every launcher of the pack and unpack kernels against plain torch operations, bit for bit."""

import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pytest
import torch

from bucketred import _C

Mode, Launcher = _C.Mode, _C.Launcher

REAL = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
HALF_MAX = 65504.0

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
every_mode = pytest.mark.parametrize(
    "mode", [Mode.pack, Mode.unpack, Mode.add], ids=lambda mode: mode.name
)


class Piece(NamedTuple):
    tensor: torch.Tensor | None
    offset: int
    numel: int
    order: Sequence[int]


class Job(NamedTuple):
    pieces: list[Piece]
    bucket: torch.Tensor


class Target(NamedTuple):
    launcher: Launcher
    device: str


CPU = Target(Launcher.automatic, "cpu")
TILES = Target(Launcher.tiles_on_cpu, "cpu")
ON_CUDA = [
    pytest.param(Target(Launcher.automatic, "cuda"), id="cuda", marks=needs_cuda),
    pytest.param(Target(Launcher.foreach, "cuda"), id="cuda_foreach", marks=needs_cuda),
]


@pytest.fixture(
    params=[
        pytest.param(CPU, id="cpu"),
        pytest.param(TILES, id="tiles_on_cpu"),
        pytest.param(Target(Launcher.foreach, "cpu"), id="foreach"),
        *ON_CUDA,
    ]
)
def target(request: pytest.FixtureRequest) -> Target:
    return request.param


@pytest.fixture(autouse=True)
def seeded_on_one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield
    torch.set_num_threads(threads)


def name_of(value: object) -> str:
    return str(value).removeprefix("torch.")


def noise(*shape: int, dtype: torch.dtype = torch.float32, shift: int = 0) -> torch.Tensor:
    """Random values, `shift` elements past an aligned address, with more of them on both sides."""
    numel, margin = math.prod(shape), 16
    wide = torch.complex128 if dtype.is_complex else torch.float64
    memory = torch.randn(numel + shift + 2 * margin, dtype=wide).to(dtype)
    return memory[margin + shift :][:numel].view(shape)


def lay_out(
    items: Sequence[torch.Tensor | int | tuple[torch.Tensor, Sequence[int]]],
    dtype: torch.dtype = torch.float32,
    shift: int = 0,
) -> Job:
    """Places tensors, (tensor, order) pairs and counts of zeros in a bucket, with gaps between."""
    pieces, end = [], 0
    for item in items:
        offset = (end // 8 + 1) * 8 + shift
        if isinstance(item, int):
            pieces.append(Piece(None, offset, item, []))
        else:
            tensor, order = item if isinstance(item, tuple) else (item, range(item.dim()))
            pieces.append(Piece(tensor, offset, tensor.numel(), list(order)))
        end = offset + pieces[-1].numel
    return Job(pieces, noise(end, dtype=dtype))


def copy_of(job: Job, device: str) -> tuple[Job, list[torch.Tensor]]:
    """The same views of new memory, and all of that memory."""
    memories: dict[int, torch.Tensor] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in memories:
            whole = torch.empty(0, dtype=tensor.dtype).set_(storage)
            memories[storage.data_ptr()] = whole.to(device, copy=True)
        memory = memories[storage.data_ptr()]
        view = memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        view = torch._neg_view(view) if tensor.is_neg() else view
        return view.conj() if tensor.is_conj() else view

    pieces = [p if p.tensor is None else p._replace(tensor=copy(p.tensor)) for p in job.pieces]
    return Job(pieces, copy(job.bucket)), list(memories.values())


def parts_of(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.resolve_conj()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def reference(mode: Mode, job: Job, scale: float) -> list[torch.Tensor]:
    """All memory after the move: one product and one sum, in fp32 unless a side is fp64."""
    job, memories = copy_of(job, "cpu")
    for tensor, offset, numel, order in job.pieces:
        place = job.bucket[offset : offset + numel]
        if tensor is None:
            place.zero_()
            continue
        tensor = tensor.permute(list(order))
        place = place.view(tensor.shape)
        source, result = (tensor, place) if mode == Mode.pack else (place, tensor)
        is_double = torch.float64 in (parts_of(source).dtype, parts_of(result).dtype)
        wide = torch.float64 if is_double else torch.float32
        value = parts_of(source).to(wide) * torch.tensor(scale, dtype=wide)
        if mode == Mode.add:
            value = value + parts_of(result).to(wide)
        if result.dtype in (torch.float16, torch.bfloat16):
            value = value.float()  # The kernels round fp64 twice, as torch's older releases do.
        result.copy_(torch.view_as_complex(value.contiguous()) if result.is_complex() else value)
    return memories


def outcome(target: Target, mode: Mode, job: Job, scale: float) -> list[torch.Tensor]:
    if target == Target(Launcher.automatic, "cuda"):
        assert _C.is_fused(torch.device("cuda", torch.cuda.current_device()))
    job, memories = copy_of(job, target.device)
    _C.move(mode, job.pieces, job.bucket, scale, target.launcher)
    return memories


def assert_same_bits(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> None:
    """One NaN is as good as another, but the zeros are told apart."""
    for number, pair in enumerate(zip(actual, expected, strict=True)):
        got, wanted = (parts_of(tensor.cpu()).double().flatten() for tensor in pair)
        same = (got.view(torch.int64) == wanted.view(torch.int64)) | (got.isnan() & wanted.isnan())
        if not same.all():
            at = (~same).nonzero().flatten()[:5]
            pytest.fail(f"Memory {number} has {got[at]} at {at.tolist()}, not {wanted[at]}.")


def check(target: Target, mode: Mode, job: Job, scale: float = 1 / 3) -> None:
    """Compares whole allocations, so a write outside a piece, or to the source, is caught too."""
    assert_same_bits(outcome(target, mode, job, scale), reference(mode, job, scale))


def moved(
    target: Target, mode: Mode, source: torch.Tensor, result: torch.Tensor, scale: float
) -> torch.Tensor:
    """What becomes of `result` in a move between two flat tensors."""
    source, result = source.to(target.device), result.to(target.device, copy=True)
    tensor, bucket = (source, result) if mode == Mode.pack else (result, source)
    _C.move(mode, [(tensor, 0, tensor.numel(), [0])], bucket, scale, target.launcher)
    return result.cpu()


def random_job(seed: int, mode: Mode) -> Job:
    chance = random.Random(seed)
    items: list = []
    for _ in range(chance.randrange(1, 25)):
        shape = [chance.choice([1, 2, 3, 5, 8, 17]) for _ in range(chance.randrange(4))]
        shape = [chance.randrange(20_000)] if chance.random() < 0.1 else shape
        if mode == Mode.pack and chance.random() < 0.15:
            items.append(math.prod(shape))
            continue
        tensor = noise(*shape, dtype=chance.choice(REAL), shift=chance.choice([0, 0, 1, 4]))
        tensor = tensor[tuple(slice(None, None, chance.choice([1, 1, 1, 2])) for _ in shape)]
        items.append((tensor, chance.sample(range(len(shape)), len(shape))))
    return lay_out(items, chance.choice(REAL), shift=chance.choice([0, 0, 3]))


def test_a_bucket_holds_scaled_elements_in_the_given_order(target):
    tensor = torch.tensor([[2.0, 4, 6], [8, 10, 12]], device=target.device)
    bucket = torch.full([10], -1.0, device=target.device)
    _C.move(Mode.pack, [(tensor, 1, 6, [1, 0]), (None, 8, 1, [])], bucket, 0.5, target.launcher)
    assert bucket.tolist() == [-1, 1, 4, 2, 5, 3, 6, -1, 0, -1]
    _C.move(Mode.add, [(tensor, 1, 6, [0, 1])], bucket, 10, target.launcher)
    assert tensor.tolist() == [[12, 44, 26], [58, 40, 72]]


@every_mode
@pytest.mark.parametrize("wire", REAL, ids=name_of)
def test_every_pair_of_types_is_right_around_each_vector_block_and_tile_edge(target, mode, wire):
    edges = [2, 4, 8, 64, 256, 512, 1024, 2048, 4096, 8192, 16384]
    sizes = [edge + step for edge in edges for step in (-1, 0, 1)]
    for dtype in REAL:
        check(target, mode, lay_out([noise(size, dtype=dtype) for size in sizes], wire))


@every_mode
def test_one_move_takes_tensors_of_all_types_at_any_scale(target, mode):
    for wire in REAL:
        job = lay_out([noise(131, dtype=dtype) for dtype in REAL * 2], wire)
        for scale in (1, 2**-10, 1.024):
            check(target, mode, job, scale)


@every_mode
def test_neither_side_needs_an_aligned_start(target, mode):
    for wire in REAL:
        tensors = [noise(77, dtype=dtype, shift=shift) for dtype in REAL for shift in (0, 1, 2, 4)]
        tensors.append(noise(8200, dtype=wire, shift=1))
        for shift in (0, 1, 4):
            check(target, mode, lay_out(tensors, wire, shift))


@pytest.mark.parametrize("wire", REAL + COMPLEX, ids=name_of)
def test_a_missing_tensor_packs_as_zeros_even_over_nan(target, wire):
    for shift in (0, 1):
        job = lay_out([1, noise(5, dtype=wire), 0, 7, 64, noise(9, dtype=wire), 8193], wire, shift)
        job.bucket.fill_(math.nan)
        check(target, Mode.pack, job)


@every_mode
def test_a_tensor_may_be_its_own_place_in_the_bucket(target, mode):
    for dtype in REAL + COMPLEX:
        bucket = noise(9000, dtype=dtype)
        pieces = [
            Piece(bucket[:8200], 0, 8200, [0]),
            Piece(bucket[8201:8300], 8201, 99, [0]),
            Piece(bucket[8400:8600].view(10, 20).t(), 8400, 200, [1, 0]),
        ]
        for scale in (1, 1 / 3):
            check(target, mode, Job(pieces, bucket), scale)


@every_mode
def test_empty_and_zero_dimensional_tensors_are_moved(target, mode):
    tensors = [noise(0), noise(), noise(3, 0, 2), noise(1, 1), noise(4, 4)[:0].t(), noise(0)]
    check(target, mode, lay_out(tensors))
    check(target, mode, lay_out([]))
    check(target, mode, lay_out([noise(0)]))


@every_mode
def test_any_strides_are_converted_to_the_buckets_element_order(target, mode):
    for dtype, wire in [*zip(REAL, REAL, strict=True), (torch.float16, torch.float32)]:
        items = [
            noise(700, dtype=dtype)[1::3],
            noise(97, 101, dtype=dtype).t(),
            (noise(97, 101, dtype=dtype), [1, 0]),
            (noise(13, 7, dtype=dtype).t(), [1, 0]),
            noise(70, 150, dtype=dtype)[:, 3:134],
            noise(4, 5, 6, 7, dtype=dtype)[::2, :, :, ::2],
            (noise(3, 4, 5, dtype=dtype).permute(2, 0, 1), [2, 0, 1]),
            noise(9, 9, dtype=dtype).diagonal(),
            noise(40, dtype=dtype).as_strided([1, 6, 1], [1000, 2, 0]),
        ]
        check(target, mode, lay_out(items, wire))


@every_mode
def test_channels_last_and_contiguous_tensors_share_either_order(target, mode):
    items = [
        (noise(4, 6, 3, 5).clone(memory_format=memory_format), order)
        for memory_format in (torch.contiguous_format, torch.channels_last)
        for order in ([0, 1, 2, 3], [0, 2, 3, 1])
    ]
    check(target, mode, lay_out(items))


def test_expanded_and_overlapping_tensors_are_packed_in_full(target):
    tensors = [
        noise().expand(70, 130),
        noise(70).expand(5, 70),
        noise(5, 1).expand(5, 70),
        noise(3, 1, 4).expand(2, 3, 5, 4),
        noise(30).unfold(0, 5, 2),
    ]
    for wire in (torch.float32, torch.float16):
        check(target, Mode.pack, lay_out(tensors, wire))


@every_mode
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=name_of)
def test_a_tensor_may_have_any_number_of_dimensions_that_do_not_merge(target, mode, dtype):
    items = [(noise(*[2] * dims, dtype=dtype), range(dims)[::-1]) for dims in (7, 8, 9, 12)]
    items.append((noise(*[2] * 12, dtype=dtype)[..., 0], range(11)))
    check(target, mode, lay_out(items, dtype))


@every_mode
def test_more_segments_and_layouts_than_one_launch_holds_are_all_moved(target, mode):
    def strided(number: int) -> torch.Tensor:
        return noise(2 + number % 5, 3 + number % 7).t()

    for count in (108, 109, 217):
        check(target, mode, lay_out([noise(n if n % 54 else 5000) for n in range(count)]))
    for count in (4, 5, 9):
        check(target, mode, lay_out([strided(n) for n in range(count)]))
        check(target, mode, lay_out([strided(n % count) for n in range(3 * count)]))
    check(target, mode, lay_out([noise(n + 1) if n % 36 else strided(n) for n in range(260)]))


@every_mode
@pytest.mark.parametrize("wire", COMPLEX, ids=name_of)
def test_complex_tensors_and_their_conjugate_views_are_moved_by_value(target, mode, wire):
    for dtype in COMPLEX:
        tensors = [
            noise(dtype=dtype),
            noise(2100, dtype=dtype, shift=1),
            noise(9, 11, dtype=dtype).t(),
            noise(9, 11, dtype=dtype)[:, 2:7],
            noise(33, dtype=dtype).conj(),
            noise(9, 11, dtype=dtype).mH,
        ]
        check(target, mode, lay_out(tensors, wire))


@every_mode
def test_a_negated_view_is_moved_by_value(target, mode):
    tensor = noise(20, dtype=torch.complex64).conj().imag
    assert tensor.is_neg()
    check(target, mode, lay_out([tensor, noise(20)]))


def test_fp8_tensors_travel_in_a_wider_bucket(target):
    job = lay_out([noise(70, dtype=torch.float8_e4m3fn), noise(5)])
    check(target, Mode.pack, job)
    check(target, Mode.unpack, job)


def test_a_tensor_that_requires_grad_is_moved_without_a_graph(target):
    tensor = torch.ones(4, device=target.device, requires_grad=True)
    bucket = torch.zeros(4, device=target.device)
    for mode in (Mode.pack, Mode.add):
        _C.move(mode, [(tensor, 0, 4, [0])], bucket, 0.5, target.launcher)
    assert tensor.tolist() == [1.25] * 4
    assert not bucket.requires_grad


@every_mode
def test_nan_infinities_signed_zeros_and_subnormals_come_through(target, mode):
    special = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, 2e-7, -1e-39, 1e-310, 1e38, -1e300]
    values = torch.tensor(special, dtype=torch.float64)
    for dtype in REAL:
        for wire in REAL:
            # Each value meets every other, in the vectors and in the tail.
            job = lay_out([values.repeat(len(special)).to(dtype)], wire)
            job.bucket[job.pieces[0].offset :] = values.repeat_interleave(len(special))
            check(target, mode, job, 0.5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=name_of)
def test_every_16_bit_value_rounds_to_nearest_even(target, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    for wire in (dtype, torch.float32):
        check(target, Mode.pack, lay_out([values], wire), 0.75)


@pytest.mark.parametrize("wire", REAL, ids=name_of)
def test_runs_long_enough_to_bypass_the_cache_are_packed_from_any_start(wire):
    numel = (128 << 10) // wire.itemsize
    for shift, extra in enumerate([0, -1, 1, 255, 300]):
        items = [noise(numel + extra, dtype=dtype, shift=shift % 2) for dtype in REAL]
        rows = noise(2, numel + 400, dtype=wire)[:, : numel + extra]
        check(CPU, Mode.pack, lay_out([*items, numel + extra, rows], wire, shift))
    bucket = noise(2 * numel + 3, dtype=wire, shift=1)
    check(CPU, Mode.pack, Job([Piece(bucket, 0, len(bucket), [0])], bucket))


@every_mode
@pytest.mark.parametrize("threads", [2, 3, 5])
def test_threads_may_split_the_work_inside_any_segment(mode, threads):
    items: list = [
        noise(150_001, dtype=torch.float16),
        noise(3, dtype=torch.float16),
        noise(401, 499, dtype=torch.float16).t(),
        noise(700, 300, dtype=torch.float16)[:, :293],
        140_000 if mode == Mode.pack else noise(140_000, dtype=torch.float16),
    ]
    job = lay_out(items, torch.float16)
    expected = reference(mode, job, 1 / 3)
    torch.set_num_threads(threads)
    assert_same_bits(outcome(CPU, mode, job, 1 / 3), expected)


@every_mode
def test_random_buckets_match_the_reference(target, mode):
    for seed in range(20):
        check(target, mode, random_job(seed, mode))


@every_mode
@pytest.mark.parametrize("other", [pytest.param(TILES, id="tiles_on_cpu"), *ON_CUDA])
def test_the_gpu_path_gives_the_same_bits_as_the_cpu_launcher(other, mode):
    for seed in range(100, 120):
        job = random_job(seed, mode)
        # Results that are large enough to meet the end of fp16's range.
        scale = 30_000.0 if seed % 2 else 1 / 7
        assert_same_bits(outcome(other, mode, job, scale), outcome(CPU, mode, job, scale))


def test_a_piece_outside_the_bucket_is_refused():
    for offset in (-1, 5):
        with pytest.raises(RuntimeError, match="outside the bucket"):
            _C.move(Mode.pack, [(None, offset, 4, [])], torch.ones(8), 1, Launcher.automatic)


# See [Note: fp16 means].


def sum_in_a_tree(term: torch.Tensor, ranks: int) -> torch.Tensor:
    if ranks == 1:
        return term
    pair = sum_in_a_tree(term, ranks // 2) * 2
    return pair + term if ranks % 2 else pair


def test_the_fp16_mean_of_the_largest_value_is_finite_for_2_to_1000_ranks(target):
    # Long enough for both a vectorised block and a tail.
    gradient = torch.tensor([HALF_MAX, -HALF_MAX], dtype=torch.float16).repeat(35)
    for power in range(1, 11):
        divisor = 2**power
        term = moved(target, Mode.pack, gradient, gradient, 1 / divisor)
        assert torch.equal(term.double() * divisor, gradient.double())
        in_a_ring = sum([term] * (divisor // 2), torch.zeros_like(term))
        for ranks in range(divisor // 2 + 1, min(divisor, 1000) + 1):
            in_a_ring += term
            for total in (in_a_ring, sum_in_a_tree(term, ranks)):
                mean = moved(target, Mode.unpack, total, total, divisor / ranks)
                assert (mean.double() / gradient - 1).abs().max() < 2e-3, f"{ranks} ranks"


@pytest.mark.parametrize("mode", [Mode.unpack, Mode.add], ids=lambda mode: mode.name)
@pytest.mark.parametrize("wire", [torch.float16, torch.float32, torch.float64], ids=name_of)
def test_an_fp16_mean_is_forgiven_its_rounding_but_not_a_true_overflow(target, mode, wire):
    sums = [32752, 32768, 33248, 33280, HALF_MAX, math.inf, math.nan]
    means = [HALF_MAX, HALF_MAX, HALF_MAX, math.inf, math.inf, math.inf, math.nan]
    for sign in (1, -1):
        total = sign * torch.tensor(sums, dtype=wire).repeat(11)
        expected = sign * torch.tensor(means, dtype=torch.float16).repeat(11)
        assert_same_bits([moved(target, mode, total, torch.zeros_like(expected), 2)], [expected])


def test_packing_a_value_beyond_fp16_gives_infinity(target):
    bucket = moved(target, Mode.pack, torch.full([70], 65536.0), torch.zeros(70).half(), 1)
    assert bucket.isinf().all()


def test_the_cpu_always_has_fused_kernels():
    assert _C.is_fused(torch.device("cpu"))
    assert not _C.is_fused(torch.device("meta"))


@needs_cuda
def test_every_gpu_has_fused_kernels_that_run_whichever_is_current():
    job = random_job(0, Mode.pack)
    current = torch.cuda.current_device()
    for index in range(torch.cuda.device_count()):
        assert _C.is_fused(torch.device("cuda", index))
        check(Target(Launcher.automatic, f"cuda:{index}"), Mode.pack, job)
        assert torch.cuda.current_device() == current


@every_mode
@pytest.mark.parametrize("on_cuda", ON_CUDA)
def test_a_move_takes_its_turn_on_the_current_side_stream(on_cuda, mode):
    job = lay_out([noise(100_000), noise(50, 60).t(), noise(999, dtype=torch.float16)])
    outcome(on_cuda, mode, job, 1 / 3)  # Loading a kernel may make the device wait for all streams.
    twin, memories = copy_of(job, "cuda")
    inputs = [memory.clone() for memory in memories]
    for memory in memories:
        memory.zero_()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        # A kernel on any other stream would run during this pause, before its inputs are there.
        torch.cuda._sleep(100_000_000)
        for memory, values in zip(memories, inputs, strict=True):
            memory.copy_(values)
        _C.move(mode, twin.pieces, twin.bucket, 1 / 3, on_cuda.launcher)
    side.synchronize()
    assert_same_bits(memories, outcome(CPU, mode, job, 1 / 3))


@pytest.mark.parametrize("on_cuda", ON_CUDA)
def test_a_cpu_tensor_moves_to_and_from_a_bucket_on_the_gpu(on_cuda):
    tensor, bucket = torch.arange(6.0), torch.zeros(6, device="cuda")
    for mode in (Mode.pack, Mode.add):
        _C.move(mode, [(tensor, 0, 6, [0])], bucket, 2, on_cuda.launcher)
    assert tensor.tolist() == [0, 5, 10, 15, 20, 25]


def flagged(target: Target, job: Job) -> set[int]:
    """The pieces that packing flags. It must pack as it does without flags."""
    copy, memories = copy_of(job, target.device)
    flags, numbers = _C.pack_with_flags(copy.pieces, copy.bucket, 0.5, target.launcher)
    assert_same_bits(memories, outcome(target, Mode.pack, job, 0.5))
    return {number for number, flag in zip(numbers, flags.tolist(), strict=False) if flag}


@pytest.mark.parametrize("dtype", [*REAL, torch.complex64], ids=name_of)
def test_packing_flags_exactly_the_pieces_that_are_not_finite(target, dtype):
    rng = random.Random(0)
    tensors = [noise(rng.choice([1, 7, 64]), dtype=dtype, shift=n % 2) for n in range(230)]
    tensors += [noise(40, 30, dtype=dtype).t(), *(noise(20_003, dtype=dtype) for _ in range(4))]
    tensors[5] = tensors[5].to(torch.complex128 if dtype.is_complex else torch.float64)
    tensors[6].fill_(torch.finfo(dtype).max)
    job = lay_out([*tensors, 9, noise(0, dtype=dtype)], dtype)
    assert flagged(target, job) == set()
    places = {0: 0, 5: 0, 107: -1, 108: 0, 229: -1, 230: (3, 4), 231: 0, 232: 9_000, 234: -1}
    for number, place in places.items():
        tensors[number][place] = rng.choice([math.nan, math.inf, -math.inf])
    assert flagged(target, job) == set(places)
