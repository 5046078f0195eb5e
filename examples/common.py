"""What the examples share: their flags, the process group, the wrapper and the final report."""

import argparse
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import bucketred

STOCK_SETTINGS = ("find_unused_parameters", "static_graph")

# Stock DDP can leave ranks waiting in different collectives. This turns the wait into an error.
STOCK_TIMEOUT = timedelta(seconds=20)


def argument_parser(description: str, steps: int, stock_setting: str) -> argparse.ArgumentParser:
    """The common flags. A bare `--stock` picks `stock_setting`."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--steps", type=positive_int, default=steps, help="training steps (default: %(default)s)"
    )
    parser.add_argument(
        "--stock",
        nargs="?",
        const=stock_setting,
        choices=STOCK_SETTINGS,
        help="use torch's DistributedDataParallel, with this option on (default: %(const)s)",
    )
    return parser


def positive_int(text: str) -> int:
    value = int(text)
    if value < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {value}")
    return value


@contextmanager
def process_group(stock: str | None) -> Iterator[torch.device]:
    """Join the other ranks and yield this rank's device: a GPU if every local rank can have one."""
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("Start this script with: torchrun --standalone --nproc-per-node 2 SCRIPT")
    timeout = STOCK_TIMEOUT if stock else None
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", timeout=timeout)
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo", timeout=timeout)
    yield device
    # Not in a `finally`: after an error, a collective that is still open could block the teardown.
    dist.destroy_process_group()


def wrap(
    module: nn.Module, device: torch.device, stock: str | None, bucket_cap_mb: int
) -> nn.Module:
    """Make `module` data-parallel. The training loops do not know which wrapper they have."""
    device_ids = [device.index] if device.type == "cuda" else None
    wrapper = f"torch's DistributedDataParallel({stock}=True)" if stock else "bucketred.DDP"
    trained = sum(p.numel() for p in module.parameters() if p.requires_grad)
    say(
        f"Training {trained:,} weights with {wrapper}: "
        f"{dist.get_world_size()} ranks, {device.type}, {dist.get_backend()}"
    )
    if stock:
        return DistributedDataParallel(
            module,
            device_ids=device_ids,
            bucket_cap_mb=bucket_cap_mb,
            find_unused_parameters=stock == "find_unused_parameters",
            static_graph=stock == "static_graph",
        )
    return bucketred.DDP(module, device_ids=device_ids, bucket_cap_mb=bucket_cap_mb)


def say(text: str, group: dist.ProcessGroup | None = None) -> None:
    """Print on the group's first rank only."""
    if dist.get_rank(group) == 0:
        print(text, flush=True)


def is_report_step(step: int, steps: int) -> bool:
    """True for about ten evenly spaced steps out of 1 to `steps`, the last among them."""
    return step == steps or step % max(1, steps // 10) == 0


def sum_over_ranks(values: list[float], device: torch.device) -> list[float]:
    totals = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(totals)
    return totals.tolist()


def check_weights_match(
    module: nn.Module, device: torch.device, group: dist.ProcessGroup | None = None
) -> None:
    """Exit with an error, on every rank, unless all ranks hold the same bits."""
    digest = hashlib.sha256()
    for parameter in module.parameters():
        digest.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy().tobytes())
    mine = torch.tensor(list(digest.digest()), device=device)
    digests = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(digests, mine, group=group)
    differing = [rank for rank, other in enumerate(digests) if not other.equal(digests[0])]
    if differing:
        raise SystemExit(f"The weights on ranks {differing} differ from those on rank 0.")
    say(f"\nWeights are bit-identical on all {len(digests)} ranks.", group)


def report_reducer(model: nn.Module, device: torch.device) -> None:
    """Put the reducer's counters in words. Stock DDP has none."""
    if not isinstance(model, bucketred.DDP):
        return
    stats = model.stats()
    summed = {
        "arrivals": "gradients arrived",
        "repeated_arrivals": "had arrived before in the same backward",
        "late_gradients": "came after their bucket had left, and were settled",
        "missing_gradients": "were missing on a rank while another had one, and counted as zero",
        "early_launches": "buckets were sent while backward still ran",
    }
    *counts, sent, resent = sum_over_ranks(
        [stats[name] for name in (*summed, "bytes_sent", "bytes_resent")], device
    )
    say(f"\nWhat the reducer absorbed in {stats['rounds']:,} rounds, over all ranks:")
    for count, meaning in zip(counts, summed.values(), strict=True):
        say(f"{count:>10,.0f} {meaning}")
    # Every rank counts the same unused gradients, so a sum would only multiply them.
    say(f"{stats['unused_gradients']:>10,} times no rank used a parameter, so .grad stayed None")
    say(f"{sent / 1e6:>10,.1f} MB were sent; resends came to {resent / 1e6:,.1f} MB")
