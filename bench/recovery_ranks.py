"""One training loop under bucketred, torchft and stock DDP. As a script, it is torchrun's worker.

Each tells "began" before a forward, and "ended" with the time at which its backward returned.
"""

import itertools
import os
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import bucketred
from bucketred.bench._models import Transformer
from recovery_job import LOOPBACK, Job, Seat, host_store, now

RANKS = 3
HEALTHY_STEPS = range(3, 6)  # After those that warm up.
FATAL_STEP = HEALTHY_STEPS.stop

# A replica that has died leaves the quorum when its heartbeat times out. One that is alive is
# waited for, or a straggler on a busy machine would be dropped from healthy steps.
TORCHFT_HEARTBEAT_MS = 20
TORCHFT_LIGHTHOUSE = {"heartbeat_timeout_ms": 100, "quorum_tick_ms": 10, "join_timeout_ms": 10_000}
TORCHFT_TIMEOUT = timedelta(seconds=1)  # Of a collective. Gloo does not always fail before it.


def _build() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    module = Transformer()
    return module, torch.optim.SGD(module.parameters(), lr=0.01)


def _forward_and_backward(seat: Seat, model: nn.Module, step: int) -> float:
    seat.tell("began", step=step)
    model(seat.generator(step)).backward()
    return now()


def _tell_end(
    seat: Seat, module: nn.Module, step: int, at: float, is_used: bool, is_mended: bool
) -> None:
    """After the optimizer's step. It `is_mended` if the dead process had no part in the mean."""
    weights = sum(each.detach().view(-1)[::997].double().sum() for each in module.parameters())
    seat.tell("ended", at, step=step, is_used=is_used, is_mended=is_mended, weights=float(weights))


def _announce_last_gradient(seat: Seat, module: nn.Module, stalls: bool) -> None:
    """In the next backward."""
    parameters, arrivals = list(module.parameters()), itertools.count(1)

    def arrive(_: torch.Tensor) -> None:
        if next(arrivals) == len(parameters):
            seat.tell("at the end")
            if stalls:
                seat.wait_for_the_end()

    for parameter in parameters:
        parameter.register_hook(arrive)


def _bucketred_rank(seat: Seat, transport: str, stalling: int | None) -> None:
    seat.join()
    module, optimizer = _build()
    model = bucketred.DDP(module, min_ranks=RANKS - 1, transport=transport)
    for step in model.steps(None, optimizer=optimizer):
        if step == FATAL_STEP and stalling is not None:
            _announce_last_gradient(seat, module, seat.rank == stalling)
        optimizer.zero_grad()
        ended = _forward_and_backward(seat, model, step)
        optimizer.step()
        _tell_end(seat, module, step, ended, True, len(model.ranks) < RANKS)


def start_bucketred(job: Job, stalling: int | None, transport: str) -> None:
    """The `stalling` rank holds its last gradient of the fatal step back."""
    job.start_all(_bucketred_rank, transport, stalling)


def _reduced_by(manager: Any, module: nn.Module) -> nn.Module:
    """In place of torchft 0.2.0's own DDP, whose hook fails an assertion on every survivor when a
    Gloo collective breaks. That one also waits for each bucket in turn, and this one overlaps."""
    alone = dist.new_subgroups(1)[0]
    model = DistributedDataParallel(module, process_group=alone, gradient_as_bucket_view=True)

    def reduce(pending: list[Any], bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        pending.append(manager.allreduce(bucket.buffer()))
        while bucket.is_last() and pending:
            pending.pop(0).wait()  # A failure is noted by the manager, which then drops the step.
        in_place: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        in_place.set_result(bucket.buffer())
        return in_place

    model.register_comm_hook([], reduce)
    return model


def _torchft_rank(seat: Seat, lighthouse: str, ports: list[int]) -> None:
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport

    # Its manager would listen on every interface, and has no option for that.
    server = torchft.manager.ManagerServer
    torchft.manager.ManagerServer = lambda **given: server(**{**given, "bind": f"{LOOPBACK}:0"})

    module, plain_optimizer = _build()
    group = torchft.ProcessGroupGloo(TORCHFT_TIMEOUT)
    manager = torchft.Manager(
        group,
        module.load_state_dict,
        module.state_dict,
        min_replica_size=RANKS - 1,
        rank=0,
        world_size=1,
        store_addr=LOOPBACK,
        store_port=ports[seat.rank],
        lighthouse_addr=lighthouse,
        replica_id=f"replica{seat.rank}",
        hostname=LOOPBACK,
        heartbeat_interval=timedelta(milliseconds=TORCHFT_HEARTBEAT_MS),
        checkpoint_transport=PGTransport(group, TORCHFT_TIMEOUT, torch.device("cpu")),
        init_sync=False,
    )
    seat.join()  # After the managers are up, so that all are in the first quorum.
    model = _reduced_by(manager, module)
    optimizer = torchft.Optimizer(manager, plain_optimizer)
    while True:
        step = manager.current_step()
        optimizer.zero_grad()
        ended = _forward_and_backward(seat, model, step)
        optimizer.step()
        is_used = manager.current_step() > step
        _tell_end(seat, module, step, ended, is_used, manager.num_participants() < RANKS)


def start_torchft(job: Job, _: int | None) -> None:
    """Each rank is a replica group, with a store of its own."""
    from torchft.coordination import LighthouseServer

    lighthouse = LighthouseServer(f"{LOOPBACK}:0", RANKS - 1, **TORCHFT_LIGHTHOUSE)
    job.callback(lighthouse.shutdown)
    stores = [host_store() for _ in range(RANKS)]
    job.callback(stores.clear)
    address = f"http://{LOOPBACK}:{lighthouse.address().rpartition(':')[2]}"
    job.start_all(_torchft_rank, address, [store.port for store in stores])


def _torchrun_rank(folder: Path, port: int) -> None:
    seat = Seat(folder, port, int(os.environ["RANK"]), RANKS)
    restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    # Under a prefix, or a restarted rank may read the address of one that is gone.
    store = dist.PrefixStore(f"start{restarts}", dist.TCPStore(LOOPBACK, port))
    dist.init_process_group("gloo", store=store, rank=seat.rank, world_size=RANKS)
    module, optimizer = _build()
    checkpoint, first = folder / "checkpoint.pt", 0
    if restarts:
        saved: dict[str, Any] = torch.load(checkpoint, mmap=True)
        module.load_state_dict(saved["module"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["step"]
    model = DistributedDataParallel(module, init_sync=False, gradient_as_bucket_view=True)
    for step in itertools.count(first):
        if step == FATAL_STEP and not restarts:  # The best case: no finished step is lost.
            if seat.rank == 0:
                state = {"module": module.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save({**state, "step": step}, checkpoint)
            dist.barrier()
        optimizer.zero_grad()
        ended = _forward_and_backward(seat, model, step)
        optimizer.step()
        _tell_end(seat, module, step, ended, restarts > 0 or step < FATAL_STEP, restarts > 0)


def start_torchrun(job: Job, _: int | None) -> None:
    options = ["--standalone", f"--local-addr={LOOPBACK}", "--max-restarts=1"]
    options += [f"--nproc-per-node={RANKS}", "--monitor-interval=0.02", f"--log-dir={job.folder}"]
    job.launch("-m", "torch.distributed.run", *options, __file__, job.folder, job.store.port)


if __name__ == "__main__":
    _torchrun_rank(Path(sys.argv[1]), int(sys.argv[2]))
