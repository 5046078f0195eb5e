"""Runs jobs of a real trainer, each on fresh ranks, for the price of one import.

    @pytest.fixture(scope="module")
    def launcher():
        with Launcher(["trl", "datasets"], imports=["trl.trainer.sft_trainer"]) as launcher:
            yield launcher

A job is a function at the top of a module. It imports the trainer itself, since pytest's process
has no side folder on its path, and returns plain data or tensors on the CPU. The ranks have the
variables that torchrun sets, and no process group yet.
"""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import simulated_card
from simulated_card import build

DEADLINE_SECONDS = 240
_IMPORT_SECONDS = 240


def side_folder(name):
    """Where `make test-long` installs requirements/NAME.txt. Without it, the test is skipped."""
    if not (folder := Path(sys.prefix) / name).exists():
        pytest.skip(f"make test-long installs requirements/{name}.txt")
    return folder


def environment(folders, on_card=False):
    """The variables for a process that has these side folders, and reaches no other host."""
    card = build.environment() if on_card else {}
    inherited = card.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
    paths = [*map(side_folder, folders), inherited, build.TESTS]
    return {
        **card,
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "CUDA_VISIBLE_DEVICES": "0,1,2,3" if on_card else "",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "DS_ACCELERATOR": "cuda" if on_card else "cpu",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }


@dataclasses.dataclass(frozen=True)
class Finished:
    """What each rank has returned, and what it has printed."""

    results: list
    outputs: list[str]


class Launcher:
    """A process under `python -m bucketred.patch` that has imported `imports`.

    Args:
        folders: The side folders on its path. With "peers", DeepSpeed is installed.
        on_card: Its ranks have the simulated card. The test needs the marker `card`.
        patched: If false it runs without bucketred, and so with "peers" on the real DeepSpeed.
        variables: More for its environment.
    """

    def __init__(self, folders=(), imports=(), on_card=False, patched=True, **variables):
        variables = {**os.environ, **environment(folders, on_card), **variables}
        self._has_real_deepspeed = "peers" in folders and not patched
        self._folder = tempfile.TemporaryDirectory(prefix="bucketred-trainers-")
        self._log = Path(self._folder.name) / "imports.log"
        self._connection, theirs = multiprocessing.Pipe()
        command = [sys.executable, *["-m", "bucketred.patch"] * patched]
        command += ["-m", "support.trainer_server", str(theirs.fileno()), "torch", __name__]
        with theirs, open(self._log, "w") as log:
            self._process = subprocess.Popen(
                [*command, *["deepspeed"] * self._has_real_deepspeed, *imports],
                # So that caches of data sets, and the patch's own files, go with the folder.
                env={**variables, "HF_HOME": self._folder.name, "TMPDIR": self._folder.name},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()
        self._folder.cleanup()

    def run(self, job, *arguments, ranks=2, seconds=DEADLINE_SECONDS, **options):
        """Fails the test unless `job(*arguments, **options)` returns on every rank."""
        listener = socket.create_server(("127.0.0.1", 0))
        host, port = listener.getsockname()
        store = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        common = {
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"), str(ranks)),
            "GROUP_RANK": "0",
            "MASTER_ADDR": host,
            "MASTER_PORT": str(store.port),
            "TORCHELASTIC_RUN_ID": "test",
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }
        environments = [{**common, "RANK": str(n), "LOCAL_RANK": str(n)} for n in range(ranks)]
        call = functools.partial(job, *arguments, **options)
        return self._run(call, environments, self._has_real_deepspeed, seconds)

    def alone(self, job, *arguments, **options):
        """What the job returns in one process that no launcher has started: the oracle."""
        call = functools.partial(job, *arguments, **options)
        return self._run(call, [{}], False, DEADLINE_SECONDS).results[0]

    def _run(self, call, environments, starts_deepspeed, seconds):
        folder = Path(tempfile.mkdtemp(dir=self._folder.name))
        logs = [folder / f"rank{rank}.log" for rank in range(len(environments))]
        for log in logs:
            log.touch()
        call = pickle.dumps(functools.partial(_on_rank, call, starts_deepspeed))
        try:
            self._connection.send((call, environments, folder, logs, seconds))
            if not self._connection.poll(seconds + _IMPORT_SECONDS):
                raise TimeoutError
            results = self._connection.recv()
        except (EOFError, OSError) as error:
            pytest.fail(f"The launcher failed with {error!r}:\n{self._log.read_text()}", False)
        outputs = [log.read_text(errors="replace") for log in logs]
        if None in results:
            reports = [
                f"--- rank {rank} {'returned' if result else 'did not return'} ---\n{output}"
                for rank, (result, output) in enumerate(zip(results, outputs, strict=True))
            ]
            pytest.fail("\n".join(reports), pytrace=False)
        return Finished(list(map(pickle.loads, results)), outputs)


def _on_rank(call, starts_deepspeed):
    if starts_deepspeed:
        import deepspeed

        # It would compile an all-reduce of its own.
        with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
            deepspeed.init_distributed("gloo")
    torch.manual_seed(0)
    result = call()
    if simulated_card.is_active():
        from support import card

        card.assert_no_reports()
    return result


def lines_from_us(output):
    """Our notices, and the warnings that our files raise."""
    ours = r"\bbucketred[.a-z]*: .*|/bucketred/\S*\.py:\d+: \w*Warning.*"
    return re.findall(ours, output)


def assert_trained_alike(found, expected, start, tolerance=1e-3):
    """Each tensor is off by at most this share of the way that the oracle has moved it."""
    assert found.keys() == expected.keys(), sorted(found.keys() ^ expected.keys())
    ways = {name: (expected[name].double() - start[name].double()).norm() for name in expected}
    assert any(ways.values()), "The oracle has not trained"
    for name, way in ways.items():
        assert found[name].shape == expected[name].shape, name
        off = (found[name].double() - expected[name].double()).norm()
        assert off <= tolerance * way, f"{name} is off by {off:.2e}, and has moved by {way:.2e}"
