"""Ends as jobs do, with its wrappers alive. The process must exit soon, and with 0.

With `--destroy` it has `min_ranks`, uses `member_group`, and destroys the process groups. Without,
it has stage 3, and ends right after a step that the card may still be working on.
"""

import sys

import torch
import torch.distributed as dist
from known import SMALL_BUCKETS, Known
from ranks import flat, join, require, require_same_on_all_ranks

import bucketred

device = join()
module = Known().to(device)
if "--destroy" in sys.argv:
    model = bucketred.DDP(module, bucket_cap_mb=SMALL_BUCKETS, min_ranks=1)
    for step in model.steps(3):
        module.zero_grad()
        model().backward()
        require(module.has_mean_of([0, 1]), f"step {step} has the mean")
    require_same_on_all_ranks(flat(module.weights), device, model.member_group)
    dist.destroy_process_group()
else:
    optimizer = torch.optim.SGD(module.parameters(), lr=1)
    model, optimizer = bucketred.shard(module, optimizer, stage=3, bucket_cap_mb=SMALL_BUCKETS)
    for step in range(3):
        weights = flat(bucketred.full_state_dict(model).values())
        require(bool(weights.eq(-1.5 * step).all()), f"the weights before step {step}")
        model().backward()
        optimizer.step()
        optimizer.zero_grad()
