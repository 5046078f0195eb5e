"""`bucketred run` and `bucketred store`, as processes. Agents on loopback stand for hosts."""

import contextlib
import json
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import time
from datetime import datetime, timezone

import pytest
from torch.distributed.elastic.rendezvous import dynamic_rendezvous

import bucketred
from bucketred._cli import command
from bucketred._cli.launch.admission import JobIdentity
from bucketred._cli.launch.store import is_listening
from bucketred._compat import launcher as codec
from bucketred._elastic.directory import connect
from support.pool import DEADLINE_SECONDS

# It trains until the file "stop" exists. The ranks agree on that through a gradient.
TRAINING = """
import json, os, pathlib, sys, time

here, rank = pathlib.Path(__file__).parent, os.environ["RANK"]
(here / f"pid-{os.getpid()}").touch()
if os.environ.get("BUCKETRED_REPLACEMENT") and "--slow-replacements" in sys.argv:
    print(f"replacement {os.getpid()} is loading")
    time.sleep(600)

import torch
import bucketred

torch.distributed.init_process_group("gloo")
module = torch.nn.Linear(2, 1, bias=False)
model = bucketred.DDP(module, min_ranks=1, peer_timeout=3)
optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
told = None
for step in model.steps(10**9, optimizer=optimizer):
    if (order := here / f"do-{rank}").exists():
        code = order.read_text()
        order.unlink()
        exec(code)
    optimizer.zero_grad()
    model(torch.tensor([1.0 + int(rank), (here / "stop").exists()])).sum().backward()
    optimizer.step()
    if module.weight.grad[0, 1] > 0:
        break
    if told != model.ranks:
        told = list(model.ranks)
        sys.stdout.write(f"rank {rank} pid {os.getpid()} trains with {told}\\n")
    time.sleep(0.02)
if "--fail-to-save" in sys.argv:
    if rank == "1":
        sys.exit("the disk is full")
    time.sleep(3)
(here / f"saved-{rank}").write_text(json.dumps([step, module.weight.tolist()]))
"""


class Command:
    def __init__(self, log, arguments):
        self._log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "bucketred", *map(str, arguments)],
                env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    @property
    def output(self):
        return self._log.read_text()

    def expect(self, pattern, count=1):
        """Waits until the output has matched that often, and returns that match."""
        deadline = time.monotonic() + DEADLINE_SECONDS
        while True:
            has_ended = self.process.poll() is not None
            if len(matches := re.findall(pattern, self.output)) >= count:
                return matches[count - 1]
            assert not has_ended and time.monotonic() < deadline, f"No {pattern}:\n{self.output}"
            time.sleep(0.02)

    def trainer(self, rank, ranks, count=1):
        return int(
            self.expect(rf"rank {rank} pid (\d+) trains with {re.escape(str(ranks))}", count)
        )

    def code(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.process.wait(DEADLINE_SECONDS)
        pytest.fail(f"It has not ended:\n{self.output}")


class Cluster:
    def __init__(self, folder):
        self.folder, self.script, self.commands = folder, folder / "train.py", []
        self.script.write_text(TRAINING)

    def start(self, *arguments):
        self.commands.append(Command(self.folder / f"log-{len(self.commands)}", arguments))
        return self.commands[-1]

    def stop_training(self):
        (self.folder / "stop").touch()

    def order(self, rank, code):
        """That rank runs it once, at its next step."""
        (self.folder / "order").write_text(code)
        (self.folder / "order").rename(self.folder / f"do-{rank}")

    def saved(self):
        files = self.folder.glob("saved-*")
        return {int(file.name[6:]): json.loads(file.read_text()) for file in files}

    def workers_alive(self):
        alive = []
        for pid in (int(file.name[4:]) for file in self.folder.glob("pid-*")):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline") as words:
                alive += [pid] * (str(self.script) in words.read())
        return alive


@pytest.fixture
def cluster(tmp_path):
    yield (cluster := Cluster(tmp_path))
    for each in cluster.commands:
        each.process.kill()
        each.process.wait()
    for pid in cluster.workers_alive():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for_port(port):
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not is_listening(f"127.0.0.1:{port}"):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def static(port, node):
    return "--nnodes=2", f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"


def one_host(workers):
    return "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={workers}"


def lose(host, *workers):
    host.process.kill()
    for pid in workers:
        os.kill(pid, signal.SIGKILL)


def test_a_killed_worker_and_a_frozen_one_are_replaced_within_the_limit(cluster):
    logs = cluster.folder / "logs"
    options = "--max-replacements=1", "--tee=3", f"--log-dir={logs}"
    run = cluster.start("run", *one_host(2), *options, cluster.script)
    first, second = run.trainer(0, [0, 1]), run.trainer(1, [0, 1])

    os.kill(first, signal.SIGKILL)
    replacement = run.trainer(0, [0, 1], count=2)
    assert run.trainer(1, [0, 1], count=2) == second

    os.kill(second, signal.SIGSTOP)
    run.expect("Killing rank 1")
    run.trainer(1, [0, 1], count=3)

    os.kill(replacement, signal.SIGKILL)
    run.expect("Rank 0 stays out, since --max-replacements is 1")
    cluster.stop_training()
    assert run.code() == 0, run.output
    assert list(cluster.saved()) == [1] and not cluster.workers_alive()
    (log,) = logs.glob("*/attempt_0/0/stdout.log")
    assert f"pid {first} " in log.read_text() and f"pid {replacement} " in log.read_text()


def test_a_crash_after_the_last_round_fails_the_run_once_the_others_have_saved(cluster):
    cluster.stop_training()
    run = cluster.start("run", *one_host(2), cluster.script, "--fail-to-save")
    assert run.code() == 1
    assert re.search(r"Root Cause.*rank +: 1 ", run.output, re.DOTALL), run.output
    assert list(cluster.saved()) == [0] and "Started replacement" not in run.output


def test_all_are_restarted_when_all_die_and_a_signal_ends_replacements_too(cluster):
    script = cluster.script, "--slow-replacements"
    run = cluster.start("run", *one_host(2), "--max-restarts=1", *script)
    pids = [run.trainer(rank, [0, 1]) for rank in range(2)]
    for ending in (signal.SIGSTOP, signal.SIGKILL):  # Neither may see the other die.
        for pid in pids:
            os.kill(pid, ending)
    os.kill(run.trainer(1, [0, 1], count=2), signal.SIGKILL)
    run.expect("is loading")
    run.process.send_signal(signal.SIGINT)
    assert run.code() != 0
    assert not cluster.workers_alive()


def test_the_stores_agent_outlives_its_workers_and_ends_a_replacement_that_is_too_late(cluster):
    port, script = free_port(), (cluster.script, "--slow-replacements")
    first, second = (cluster.start("run", *static(port, node), *script) for node in range(2))
    os.kill(first.trainer(0, [0, 1]), signal.SIGKILL)
    first.expect("is loading")
    second.trainer(1, [1])
    assert first.process.poll() is None
    cluster.stop_training()
    assert (first.code(), second.code()) == (0, 0), first.output + second.output
    assert list(cluster.saved()) == [1] and not cluster.workers_alive()
    assert "has finished without ranks [0]" in first.output
    assert "Traceback" not in first.output and "is lost" not in second.output


def test_with_a_store_elsewhere_the_first_host_is_lost_and_comes_back(cluster):
    store_port, port = free_port(), free_port()
    store = cluster.start("store", "--host=127.0.0.1", f"--port={store_port}")
    run = "run", f"--store=127.0.0.1:{store_port}"
    first, second = (cluster.start(*run, *static(port, node), cluster.script) for node in range(2))
    lose(first, first.trainer(0, [0, 1]))
    second.trainer(1, [1])

    stranger = cluster.start(*run, *static(port, 0), cluster.script, "--lr=3")
    assert stranger.code() == 1 and "belongs to another job" in stranger.output
    again, twice = (cluster.start(*run, *static(port, node), cluster.script) for node in range(2))
    assert twice.code() == 1 and "has no place for this host" in twice.output
    again.trainer(0, [0, 1])
    keys = connect(f"127.0.0.1:{store_port}").list_keys()
    assert keys and all(key.lstrip("/").startswith("bucketred/") for key in keys), keys
    cluster.stop_training()
    assert (again.code(), second.code()) == (0, 0), again.output + second.output
    assert cluster.saved()[0] == cluster.saved()[1]

    # That job's keys are still in the store. Workers without min_ranks are all ended and restarted.
    shell = (
        'echo "attempt $TORCHELASTIC_RESTART_COUNT rank $RANK $BUCKETRED_REPLACEMENT."; '
        "[ $TORCHELASTIC_RESTART_COUNT = 1 ] && exit 0; [ $RANK = 1 ] && exit 3; "
        "sleep 0.5; echo last words; sleep 600"
    )
    plain = cluster.start(*run, *one_host(2), "--max-restarts=1", "--no-python", "sh", "-c", shell)
    assert plain.code() == 0, plain.output
    attempts = sorted(re.findall(r"attempt (\d) rank (\d) \.", plain.output))
    assert attempts == [("0", "0"), ("0", "1"), ("1", "0"), ("1", "1")]
    assert "last words" in plain.output

    store.process.terminate()
    assert store.code() == 0


ECC = "raise RuntimeError('CUDA error: uncorrectable ECC error encountered')"


def test_an_exception_is_made_good_by_a_replacement_that_finishes(cluster):
    run = cluster.start("run", *one_host(2), cluster.script)
    for count, (rank, code) in enumerate([(0, "raise OSError('no data')"), (0, ECC), (1, ECC)], 1):
        run.trainer(0, [0, 1], count)
        cluster.order(rank, code)
    run.trainer(0, [0, 1], 4)
    cluster.stop_training()
    assert run.code() == 0, run.output
    assert cluster.saved()[0] == cluster.saved()[1]


OWN_HOOK = "sys.excepthook = lambda *_: None; "
RECORDED = "from torch.distributed.elastic.multiprocessing.errors import record; "


@pytest.mark.parametrize(
    ("code", "report"),
    [
        (OWN_HOOK + "open('/absent/final.pt')", "train.py.*FileNotFoundError"),
        (RECORDED + "record(lambda: 1 / 0)()", "ZeroDivisionError"),
        ("sys.exit(3)", "exitcode +: 3 "),
        ("import atexit; atexit.register(os.abort); 1 / 0", "ZeroDivisionError"),
        (OWN_HOOK + "raise ValueError from bucketred.PeerLost()", None),
        ("raise KeyboardInterrupt", None),
        (ECC, None),
    ],
)
def test_without_such_a_replacement_the_scripts_own_error_fails_the_run(cluster, code, report):
    cluster.order(0, f"import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); {code}")
    run = cluster.start("run", *one_host(2), cluster.script, "--slow-replacements")
    run.expect("is loading")
    cluster.stop_training()
    assert run.code() == (1 if report else 0), run.output
    assert list(cluster.saved()) == [1] and not cluster.workers_alive()
    assert not report or re.search(f"Root Cause.*rank +: 0 .*{report}", run.output, re.DOTALL)


def test_an_error_fails_the_other_hosts_too_though_its_own_host_is_lost(cluster):
    port, script = free_port(), (cluster.script, "--slow-replacements")
    cluster.order(1, "raise OSError('no data')")
    first, second = (cluster.start("run", *static(port, node), *script) for node in range(2))
    lose(second, int(second.expect(r"replacement (\d+) is loading")))
    cluster.stop_training()
    assert first.code() == 1 and re.search("Rank 1 ended .* OSError: no data", first.output)


def test_the_same_exception_twice_ends_the_job_on_every_host(cluster):
    port, options = free_port(), ("--max-restarts=1", cluster.script)
    hosts = [cluster.start("run", *static(port, node), *options) for node in range(2)]
    for count, rank in enumerate([0, 1], 1):
        hosts[0].trainer(0, [0, 1], count)
        cluster.order(rank, "open(f'/absent/{step}.pt')")
    for host in hosts:
        assert host.code() == 1 and "the same error: FileNotFoundError" in host.output, host.output
    assert "Started replacement" not in hosts[1].output and not cluster.workers_alive()


def test_a_devices_error_twice_on_one_rank_ends_the_job(cluster):
    run = cluster.start("run", *one_host(2), cluster.script)
    for count in (1, 2):
        run.trainer(1, [0, 1], count)
        cluster.order(1, ECC)
    assert run.code() == 1 and "the same error: RuntimeError: CUDA" in run.output, run.output
    assert not cluster.workers_alive()


def test_replacements_that_are_refused_twice_leave_the_others_to_finish(cluster):
    run = cluster.start("run", *one_host(2), cluster.script)
    pid = run.trainer(1, [0, 1])
    cluster.script.write_text(TRAINING.replace("Linear(2, 1", "Linear(3, 1"))
    os.kill(pid, signal.SIGKILL)
    run.expect("Rank 1 stays out, since two replacements were refused")
    cluster.stop_training()
    assert run.code() == 1 and "MismatchError" in run.output and list(cluster.saved()) == [0]


def test_a_replacements_barrier_that_fails_twice_does_not_end_the_job(cluster):
    run = cluster.start("run", *one_host(2), cluster.script)
    pid = run.trainer(1, [0, 1])
    barrier = '"gloo", timeout=datetime.timedelta(seconds=5)); torch.distributed.barrier('
    cluster.script.write_text("import datetime" + TRAINING.replace('"gloo"', barrier))
    os.kill(pid, signal.SIGKILL)
    run.expect("Rank 1 stays out, since two replacements were refused")
    cluster.stop_training()
    assert run.code() == 1 and "in barrier" in run.output and list(cluster.saved()) == [0]


def c10d(port, _):
    return "--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"


@pytest.mark.parametrize("rendezvous", [static, c10d])
def test_a_host_of_another_job_is_refused_before_and_after_training_begins(cluster, rendezvous):
    port = free_port()

    def start(node, *words):
        return cluster.start("run", "--local-addr=127.0.0.1", *rendezvous(port, node), *words)

    def refused():
        stranger = start(1, cluster.script, "--lr=3")
        assert stranger.code() == 1 and "belongs to another job" in stranger.output
        return stranger.expect(r"--job-id (\w+)")

    first = start(0, cluster.script)
    wait_for_port(port)
    refused()
    second = start(1, cluster.script)
    rank, pid = map(int, second.expect(r"rank (\d) pid (\d+) trains"))
    if rank == 0:  # The c10d rendezvous has put the workers' store there, so that host must stay.
        assert rendezvous is c10d
        refused()
        again = second
    else:
        lose(second, pid)
        first.trainer(0, [0])
        again = start(1, f"--job-id={refused()}", cluster.script, "--lr=3")
        again.trainer(1, [0, 1])
    cluster.stop_training()
    assert (first.code(), again.code()) == (0, 0), first.output + again.output
    assert cluster.saved()[0] == cluster.saved()[1]


def test_jobs_share_a_store_unless_they_have_one_id(cluster):
    port = free_port()
    cluster.start("store", "--host=127.0.0.1", f"--port={port}")

    def start(*options):
        words = f"--store=127.0.0.1:{port}", f"--master-port={free_port()}", *options
        return cluster.start("run", *words, cluster.script)

    jobs = [start("--standalone"), start("--standalone"), start()]
    for job in jobs:
        job.trainer(0, [0])
    twin = start()
    assert twin.code() == 1 and re.search("Another job with the id .* --job-id", twin.output)
    jobs.append(start("--job-id=twin"))
    jobs[-1].trainer(0, [0])
    cluster.stop_training()
    assert [job.code() for job in jobs] == [0, 0, 0, 0]
    assert start().code() == 0


def test_a_script_of_one_name_must_have_the_same_path_or_the_same_text(tmp_path, monkeypatch):
    def credentials(folder, text):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "train.py").write_text(text)
        monkeypatch.chdir(tmp_path / folder)
        return JobIdentity.of(command._parser_of_run().parse_args(["train.py"]))

    first = credentials("a", "one")
    assert first.matches(credentials("a", "edited")) and first.matches(credentials("b", "one"))
    with pytest.raises(bucketred.Error, match=f"is another script.*--job-id {first.job_id}"):
        credentials("c", "another").check(first, "first:29500")


def test_without_min_ranks_the_first_worker_to_fail_is_the_root_cause(cluster):
    shell = "[ $RANK = 1 ] && exit 3; sleep 0.5; exit 4"
    run = cluster.start("run", *one_host(2), "--no-python", "sh", "-c", shell)
    assert run.code() == 1
    assert re.search(r"exitcode +: 4 .*Root Cause.*exitcode +: 3 ", run.output, re.DOTALL)


def test_the_rendezvous_reads_its_state_back_and_takes_no_pickle():
    state, node = dynamic_rendezvous._RendezvousState(), dynamic_rendezvous._NodeDesc("a", 1, 2)
    state.participants, state.wait_list = {node: 0}, {node}
    state.last_heartbeats = {node: datetime.now(timezone.utc)}
    assert vars(codec.loads(codec.dumps(state))) == vars(state)
    with pytest.raises(pickle.PickleError, match="none with torchrun"):
        codec.loads(pickle.dumps(state))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run --run-path train.py", "--run-path gives a worker no command"),
        ("run --store nowhere train.py", "--store is 'nowhere'"),
        ("run --max-replacements -1 train.py", "--max-replacements is -1"),
        ("run --nproc-per-node 0 train.py", "--nproc-per-node is 0"),
        ("run --nnodes two train.py", "--nnodes is 'two'"),
        ("run --nnodes 2 --node-rank 2 train.py", "Give one from 0 to 1"),
        ("run --monitor-interval 0 train.py", "--monitor-interval is 0"),
        ("run --job-id= train.py", "--job-id is empty"),
        ("store --port 70000", "--port is 70000"),
        ("walk", "invalid choice"),
    ],
)
def test_a_bad_flag_is_named(words, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["bucketred", *words.split()])
    with pytest.raises(SystemExit, match="2"):
        command.main()
    assert message in capsys.readouterr().err
