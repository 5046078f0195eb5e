"""Plain torch, without bucketred. If this fails, NCCL does not work on this machine."""

import torch
import torch.distributed as dist
from ranks import join, require

device, size = join(), dist.get_world_size()
for count in (1, 1 << 20):  # NCCL chooses its protocol by size.
    values = torch.arange(1, count + 1, dtype=torch.float32, device=device)
    total = values * (dist.get_rank() + 1)
    dist.all_reduce(total)
    require(total.equal(values * (size * (size + 1) // 2)), f"the sum of {count} floats")
dist.destroy_process_group()
