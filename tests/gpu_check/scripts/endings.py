"""How a job at stage 3 ends. Run it under the patch, with no launcher.

It forks two ranks for each ending, and checks their exit codes. In the first three, a `Trainer`
ends as MiniCPM-V's script does, with `save_model` on rank 0 alone.
"""

import argparse
import atexit
import functools
import importlib
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from known import SMALL_BUCKETS, Known
from ranks import flat, require, require_trained_as

import bucketred

DEADLINE_SECONDS = 170
LATE_SECONDS = 6  # Longer than any patience of a rank that serves.
LOST = 7  # The exit code of a rank that has got PeerLost.


def wait_for(file):
    while not file.exists():
        time.sleep(0.01)


def save_model(rank, folder, peers):
    from safetensors.torch import load_file
    from trainer import train

    trainer, plain, start, _ = train(folder, stage=3)
    if rank == 1 and peers == "exit":  # It drops its model on the way.
        return atexit.register((folder / "ready").touch)
    if rank == 1 and peers == "destroyed":
        dist.destroy_process_group()
    if rank == 1:
        (folder / "ready").touch()
        return dist.barrier() if peers == "barrier" else wait_for(folder / "saved")

    if peers == "destroyed" and not is_simulated():
        time.sleep(LATE_SECONDS)  # NCCL may keep rank 1 in that call until all have made it.
    else:
        wait_for(folder / "ready")
    if peers == "exit":
        time.sleep(LATE_SECONDS)
    trainer.save_state()
    trainer.save_model(folder / "model")
    (folder / "saved").touch()
    saved = load_file(folder / "model" / "model.safetensors")
    weights = flat(saved[name] for name, _ in plain.named_parameters())
    require_trained_as(weights, flat(plain.parameters()), start, 0.1)
    require(trainer.model_wrapped.stats()["lone_gathers"] > 0, f"it saved alone ({peers})")
    if peers == "barrier":
        dist.barrier()
    if peers != "exit":
        dist.destroy_process_group()


def sharded():
    """It returns the model after one step, and a function for another."""
    module = Known().cuda()
    optimizer = torch.optim.SGD(module.parameters(), lr=1)
    model, optimizer = bucketred.shard(module, optimizer, stage=3, bucket_cap_mb=SMALL_BUCKETS)

    def step():
        model().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return model, step


def second_reads_late(rank, folder):
    global alive  # This model lasts to the end of the process.
    if rank == 0:  # This runs after the handlers that sharding adds.
        atexit.register((folder / "ready").touch)
    alive = model, _ = sharded()
    if rank == 0:  # On its way out it aborts NCCL, which may take any time.
        return is_simulated() and sys.modules["_simulated_card"].hold_aborts(True)
    wait_for(folder / "ready")
    time.sleep(LATE_SECONDS)
    weights = flat(model.state_dict().values())
    require(bool(weights.eq(-1.5).all()), "rank 1 has read the weights after rank 0's last line")


def first_dies(rank, folder):
    _ = sharded()
    if rank == 1:
        return atexit.register((folder / "ready").touch)
    wait_for(folder / "ready")
    time.sleep(2)
    os.kill(os.getpid(), signal.SIGKILL)


def second_ends(rank, folder, how, first_is_in):
    global alive
    alive = model, step = sharded()
    if rank == 1:
        (folder / "ready").touch()
        if how == "raise":
            raise RuntimeError("This rank is meant to fail.")
        sys.exit(how)
    wait_for(folder / "ready")
    try:
        if first_is_in == "step":
            step()
        # As in a collective of its own, which only the launcher would end once rank 1 has gone.
        wait_for(folder / "ended1")
        model.state_dict()
    except bucketred.PeerLost as error:
        require("Rank 1" in str(error), f"it has got PeerLost: {error}")
        sys.exit(LOST)


def second_misses_a_barrier(rank, folder):
    global alive
    alive = sharded()
    if rank == 0:
        try:
            dist.barrier()
        except RuntimeError:
            sys.exit(LOST)


# With the exit codes of the two ranks.
ENDINGS = {
    **{
        peers: (functools.partial(save_model, peers=peers), [0, 0])
        for peers in ("barrier", "destroyed", "exit")
    },
    "second-reads-late": (second_reads_late, [0, 0]),
    "first-dies": (first_dies, [-signal.SIGKILL, 0]),
    "second-raises": (functools.partial(second_ends, how="raise", first_is_in="wait"), [LOST, 1]),
    "second-fails": (functools.partial(second_ends, how=3, first_is_in="wait"), [LOST, 3]),
    "second-stops-early": (functools.partial(second_ends, how=0, first_is_in="step"), [LOST, 0]),
    "gloo-second-reads-late": (second_reads_late, [0, 0]),
    "gloo-first-dies": (first_dies, [-signal.SIGKILL, 0]),
    "gloo-second-misses-a-barrier": (second_misses_a_barrier, [LOST, 0]),
}


def is_simulated():
    return "_simulated_card" in sys.modules


def run_rank(name, rank, folder, cards):
    own = {"LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": 2}
    if cards == 1:  # NCCL refuses two ranks on one card, unless it takes them for two hosts.
        own = {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "NCCL_HOSTID": f"rank{rank}"}
    os.environ.update({key: str(each) for key, each in {**own, "RANK": rank}.items()})
    os.environ["WORLD_SIZE"] = "2"
    signal.alarm(DEADLINE_SECONDS)
    torch.cuda.set_device(own["LOCAL_RANK"])
    backend = "gloo" if name.startswith("gloo") else "nccl"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=2)
    ENDINGS[name][0](rank, folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(ENDINGS))
    parser.add_argument("--cards", type=int, default=2)
    args = parser.parse_args()
    if is_simulated() and "barrier" in args.names:  # On a real card this might start CUDA.
        for name in ("transformers.trainer", "transformers.models.llama.modeling_llama"):
            importlib.import_module(name)
    ranks, codes = {}, {name: [None, None] for name in args.names}
    for name in args.names:
        (folder := args.folder.absolute() / name).mkdir(parents=True)
        for rank in range(2):
            if (child := os.fork()) == 0:
                return run_rank(name, rank, folder, args.cards)
            ranks[child] = name, rank
    while ranks:
        child, status = os.wait()
        name, rank = ranks.pop(child)
        codes[name][rank] = os.waitstatus_to_exitcode(status)
        (args.folder / name / f"ended{rank}").touch()
    if wrong := {name: found for name, found in codes.items() if found != ENDINGS[name][1]}:
        sys.exit(f"WRONG: the exit codes are {wrong}")
    print(f"All {len(codes)} endings are right.")


if __name__ == "__main__":
    main()
