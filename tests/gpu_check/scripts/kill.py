"""Rank 1 gets SIGKILL inside a backward, with buckets in flight. Start it with `bucketred run`.

With `--min-ranks`, rank 0 must finish that backward, and a replacement must join and take its
weights. Without, rank 0 must raise `PeerLost`, and the job must fail.
"""

import argparse
import os
import signal
import time

import torch
import torch.distributed as dist
from known import SMALL_BUCKETS, Known
from ranks import flat, join, require, require_same_on_all_ranks, say

import bucketred

FATAL_STEP = 4


def train(model, module):
    """Until a replacement has taken three steps. Returns the ranks of each step."""
    carried = {"history": []}
    for step in model.steps(carried=carried):
        if step == FATAL_STEP and dist.get_rank() == 1:
            last = module.weights[0]  # Backward comes to it after all others.
            last.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
        module.zero_grad()
        model().backward()
        require(module.has_mean_of(model.ranks), f"step {step} has the mean of {model.ranks}")
        for weight in module.weights:
            weight.data.sub_(weight.grad)
        carried["history"] = history = [*carried["history"], model.ranks]
        if step > FATAL_STEP and history[-3:] == [[0, 1]] * 3:
            return history
        if model.ranks == [0]:
            time.sleep(0.5)  # The replacement is starting.
    raise AssertionError("steps() has ended.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--min-ranks", type=int)
    args, device = parser.parse_args(), join()
    module = Known().to(device)
    model = bucketred.DDP(module, bucket_cap_mb=SMALL_BUCKETS, min_ranks=args.min_ranks)
    try:
        history = train(model, module)
    except bucketred.PeerLost as error:
        require("rank 1" in str(error).lower(), f"the error names the lost rank: {error}")
        say("Got PeerLost")
        raise
    require(history[FATAL_STEP] == [0], "rank 0 finished the fatal step alone")
    require(
        all(0 in ranks for ranks in history), "the launcher had no failure of rank 0 to forgive"
    )
    weights, way = flat(module.weights), sum(1.5 if len(ranks) == 2 else 1 for ranks in history)
    require(weights.equal(torch.full_like(weights, -way)), "no step was lost or taken twice")
    require_same_on_all_ranks(weights, device, model.member_group)
    dist.destroy_process_group()
    if os.environ.get("BUCKETRED_REPLACEMENT"):
        say("Rank 1 is back")


if __name__ == "__main__":
    main()
