"""Two ranks train a model whose gradients come twice, late, sparse, on one rank or never."""

import contextlib
import copy
import faulthandler
import hashlib
import json
import math
import multiprocessing
import os
import signal
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import bucketred
from bucketred import _C, _compat
from bucketred._build import loader
from bucketred._cli.doctor.runner import MARK, Case, describe_exit

_RANKS, _STEPS, _WIDTH = 2, 4, 32
_SLOW = "If this host is only slow or busy, pass a longer --timeout."
_WRONG = (
    "Do not train here. Delete the binary, so that it is compiled again. If that changes nothing "
    "and the hardware is sound, report this output as a bug."
)


class WrongMean(Exception):
    """Its text follows "Rank N"."""


def run(cases: list[list[Any]], folder: str, timeout: float) -> None:
    """Reports the kernels, and then each case. The ranks are forks, so it must not start CUDA."""
    kernels = loader.cuda_kernels()
    _say(kernels=[str(target) for target in kernels.files] if kernels else [])
    _compat.not_compiled(lambda: None)()  # Imports the compiler once for all ranks.
    for number, case in enumerate(cases):
        failure, fix = _run_case(Case(*case), Path(folder, str(number)), timeout)
        reasons = {path.read_text() for path in Path(folder, str(number)).glob("*.unfused")}
        _say(failure=failure, fix=fix, unfused=" ".join(sorted(reasons)))


def _say(**facts: object) -> None:
    print(f"\n{MARK}{json.dumps(facts)}", flush=True)


def _run_case(case: Case, folder: Path, timeout: float) -> tuple[str, str]:
    """Returns what has failed, if anything, and the fix if it is not the case's own."""
    folder.mkdir()
    context, deadline = multiprocessing.get_context("fork"), time.monotonic() + timeout
    waiting: dict[Any, int] = {}
    processes, digests = [], set()
    try:
        for rank in range(_RANKS):
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=_serve, args=(case, rank, folder, timeout, theirs))
            processes.append(process)
            process.start()
            theirs.close()
            waiting[ours] = rank
        while waiting:
            left = deadline - time.monotonic()
            if left <= 0 or not (ready := wait(list(waiting), left)):
                late = sorted(waiting.values())
                failure = f"After {timeout:g} s, {_C.name_ranks(late)} had not finished."
                return failure + _output_of(folder, late[0]), f"{_SLOW} {case.fix}"
            rank = waiting.pop(ready[0])
            try:
                kind, text = cast(Connection, ready[0]).recv()
            except EOFError:
                processes[rank].join(5)
                kind, text = "died", describe_exit(processes[rank].exitcode)
            if kind != "passed":
                return f"Rank {rank} {text}{_output_of(folder, rank)}", _WRONG * (kind == "wrong")
            digests.add(text)
    finally:
        for process in processes:
            process.kill()
            process.join(5)
    return ("", "") if len(digests) == 1 else ("The ranks' gradients differ in their bits.", _WRONG)


def _output_of(folder: Path, rank: int) -> str:
    with contextlib.suppress(OSError):
        if output := (folder / f"{rank}.log").read_text(errors="replace")[-1500:].strip():
            return f"\nThe end of rank {rank}'s output:\n{output}"
    return ""


def _serve(case: Case, rank: int, folder: Path, timeout: float, pipe: Connection) -> None:
    """Runs one rank, and then waits to be killed: the other would take its exit for the cause."""
    signal.alarm(math.ceil(timeout) + 10)  # In case the parent has died.
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(log, all_threads=False)
    try:
        device = torch.device(case.devices[rank])
        torch.set_num_threads(1)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not _C.is_fused(device):
            (folder / f"{rank}.unfused").write_text(loader.why_no_kernels(device))
        dist.init_process_group(
            case.backend,
            store=dist.FileStore(str(folder / "store"), _RANKS),
            rank=rank,
            world_size=_RANKS,
            timeout=timedelta(seconds=timeout + 10),
        )
        torch.default_generator.manual_seed(0)
        module = _IrregularModel().to(device, torch.float64)
        plain = copy.deepcopy(module)
        model = bucketred.DDP(module, bucket_cap_mb=0.01, transport=case.transport)
        pipe.send(("passed", _train(model, plain, rank)))
    except WrongMean as error:
        pipe.send(("wrong", str(error)))
    except Exception as error:
        pipe.send(("raised", f"raised {traceback.format_exception_only(error)[0].strip()[:2000]}"))
    signal.pause()


class _IrregularModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(16, _WIDTH, sparse=True)
        self.repeated, self.idle = nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.experts = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in range(3))
        self.head = nn.Linear(_WIDTH, 4096)

    def forward(self, rank: int, batch: int) -> torch.Tensor:
        words = (torch.arange(4, device=self.head.weight.device) * (rank + 2) + batch) % 16
        x = self.table(words)
        for _ in range(1 + (rank + batch) % 3):
            x = checkpoint(self.repeated, x, use_reentrant=True).tanh()
        x = self.experts[(rank + batch) % 3](x)
        return cast(torch.Tensor, self.head(x).square().mean())


def _train(model: bucketred.DDP, plain: nn.Module, rank: int) -> str:
    """Returns a digest of all means. The unwrapped copy runs the batches of both ranks."""
    digest = hashlib.sha256()
    for step in range(_STEPS):
        model.zero_grad()
        plain.zero_grad()
        batches = [step, step + _STEPS][: 1 + step % 2]
        for batch in batches:
            with contextlib.nullcontext() if batch == batches[-1] else model.no_sync():
                model(rank, batch).backward()
            for each in range(_RANKS):
                (plain(each, batch) / _RANKS).backward()
        pairs = zip(plain.named_parameters(), model.parameters(), strict=True)
        for (name, reference), ours in pairs:
            if ours.grad is None and reference.grad is None:
                continue
            if ours.grad is None or reference.grad is None:
                which = "no" if ours.grad is None else "a"
                raise WrongMean(f"has {which} gradient for {name} in step {step}, unlike autograd.")
            mean, expected = ours.grad.cpu().to_dense(), reference.grad.cpu().to_dense()
            if not torch.allclose(mean, expected, rtol=1e-9, atol=1e-12):
                error = float((mean - expected).abs().max())
                raise WrongMean(f"has a mean for {name} in step {step} that is off by {error:.3g}.")
            digest.update(mean.numpy().tobytes())
    return digest.hexdigest()
