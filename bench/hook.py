"""Times a step of stock DDP with its built-in all-reduce, and with `bucketred.allreduce_hook`.

    torchrun --standalone --nproc-per-node 2 bench/hook.py [small transformer moe tower]

The method is that of step.py. Each pair of wrappers differs in the hook alone.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import bucketred
from models import WORKLOADS
from step import WARM_UP_STEPS, build, check_gradients, spread, start, step, time_steps


def report(name: str, views: bool, repetitions: int, device: torch.device) -> None:
    workload = WORKLOADS[name]
    built_in, hooked = (
        DistributedDataParallel(
            build(workload, device), gradient_as_bucket_view=views, **workload.stock_needs
        )
        for _ in range(2)
    )
    hooked.register_comm_hook(bucketred.HookState(None), bucketred.allreduce_hook)
    models: dict[str, nn.Module] = {"built-in": built_in, "hook": hooked}
    for number in range(WARM_UP_STEPS):
        for model in models.values():
            step(model, number, device)
    times = time_steps(models, repetitions, device)
    bare = build(workload, device)
    step(bare, WARM_UP_STEPS + repetitions - 1, device)
    check_gradients(bare, hooked)
    if dist.get_rank() == 0:
        print(f"\n{name}, {'with' if views else 'without'} bucket views")
        for label, values in times.items():
            print(f"  {label:18}{spread(values, 1)} ms")
        ratios = [a / b for a, b in zip(times["hook"], times["built-in"], strict=True)]
        print(f"  hook / built-in   {spread(ratios, 2)}", flush=True)


def main() -> None:
    args, device = start(__doc__)
    for name in args.workloads or WORKLOADS:
        for views in (False, True):
            report(name, views, args.repetitions or WORKLOADS[name].repetitions, device)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
