"""What the scripts share. It needs only torch."""

import os
import sys

import torch
import torch.distributed as dist


def join():
    """Returns this rank's card."""
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    return device


def say(text):
    print(f"[rank {os.environ['RANK']}] {text}", flush=True)


def require(is_right, what):
    """Ends this rank with exit code 1 unless it holds."""
    if not is_right:
        sys.exit(f"[rank {os.environ['RANK']}] WRONG: {what}")
    say(f"right: {what}")


def flat(tensors):
    return torch.cat([tensor.detach().float().cpu().flatten() for tensor in tensors])


def require_same_on_all_ranks(values, device, group=None):
    everyone = [torch.empty_like(values, device=device) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, values.to(device), group=group)
    require(all(each.equal(everyone[0]) for each in everyone), "all ranks have the same weights")


def require_trained_as(weights, plain, start, tolerance):
    """Adam magnifies the rounding of a gradient near zero, so this goes by the whole way moved."""
    share = float((weights - plain).norm() / (plain - start).norm())
    what = (
        f"the weights are off plain training's by {share:.2%} of its way (at most {tolerance:.0%})"
    )
    require(share <= tolerance, what)
