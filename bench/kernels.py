"""Times packing a 25 MiB bucket, beside ATen's foreach operations and a plain copy, interleaved.

    python bench/kernels.py [--device cuda]

GB/s counts bytes read and written. Every call gets the next of several buckets, so that it does not
find its memory in a cache. The times include the Python call that lists the tensors.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from bucketred import _C

BUCKET_BYTES = 25 << 20
BUCKETS = 8
REPETITIONS = 15


def seconds_per_call(calls: list[Callable[[], object]], device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    start = time.perf_counter()
    for call in calls:
        call()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / len(calls)


def measure(dtype: torch.dtype, count: int, device: torch.device) -> dict[str, float]:
    numel = BUCKET_BYTES // dtype.itemsize // count
    calls: dict[str, list[Callable[[], object]]] = {"fused": [], "foreach": [], "plain copy": []}
    for _ in range(BUCKETS):
        source = torch.randn(count * numel, device=device).to(dtype)
        bucket = torch.empty_like(source)
        pieces = [(part, i * numel, numel, [0]) for i, part in enumerate(source.split(numel))]
        pack = partial(_C.move, _C.Mode.pack, pieces, bucket, 0.5)
        pack(_C.Launcher.automatic)
        if not bucket.equal(source * 0.5):
            raise SystemExit(f"The fused kernel packs {dtype} wrongly.")
        calls["fused"].append(partial(pack, _C.Launcher.automatic))
        calls["foreach"].append(partial(pack, _C.Launcher.foreach))
        calls["plain copy"].append(partial(bucket.copy_, source))
    rounds = [
        {name: seconds_per_call(each, device) for name, each in calls.items()}
        for _ in range(REPETITIONS)
    ]
    return {
        name: 2 * BUCKET_BYTES / statistics.median(times[name] for times in rounds) / 1e9
        for name in calls
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = torch.empty(0, device=parser.parse_args().device).device
    torch.set_num_threads(1)
    print(f"{'GB/s on ' + str(device):26}{'fused':>12}{'foreach':>12}{'plain copy':>12}")
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        for count in (8, 400):
            rates = "".join(f"{rate:12.1f}" for rate in measure(dtype, count, device).values())
            print(
                f"{str(dtype).removeprefix('torch.'):10}{count:>4} tensors    {rates}", flush=True
            )


if __name__ == "__main__":
    main()
