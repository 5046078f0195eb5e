"""torchrun's agent, which leaves the other workers running when one dies.

[Note: forgiving]
Until the workers wrap a module with `min_ranks`, the store names no job, and torch's rules hold.
From then on the workers decide who is in the job, and the agent only reads their generations.

1. A worker that failed is *forgiven* once a generation that goes on lacks it. It is then started
   again as a replacement, if the job takes any.
2. No worker is ended for another's failure, since it may be saving. One that the others have
   evicted is killed, since it may be frozen.
3. The job is over when no host has a worker left, replacements that have not joined aside. Every
   agent waits for that, so the one that holds the store outlives its own workers.
4. The run has succeeded if each failure here was forgiven and some worker, anywhere, finished.
"""

import socket
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server import api
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerState
from torch.distributed.elastic.multiprocessing import ProcessFailure

from bucketred import _environment
from bucketred._elastic.directory import REPLACEMENT_VARIABLE, connect, split_address
from bucketred._errors import Error
from bucketred._launch import compat, vacancy
from bucketred._launch.hosts import Host, Job, Place, Reporter, Roll, Sighting, Status, View, say
from bucketred._launch.workers import State, Worker

# Without min_ranks, the time that survivors get to raise a PeerLost that names the rank.
_LAST_WORDS_SECONDS = 2.0

_STORE_START_SECONDS = 20.0  # One job script may start both.
_STORE_TIMEOUT = timedelta(seconds=30)


@dataclass(frozen=True)
class Options:
    store: str | None  # host:port
    max_replacements: int
    node_rank: int


class Agent(compat.OpenAgent):
    def __init__(self, options: Options, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._options, self._spec = options, self.get_worker_group().spec
        self._workers: list[Worker] = []
        self._reporter: Reporter | None = None
        if options.store:
            _wait_for_store(options.store)
        self._address = options.store or self._address_of_running_job()
        # Here, since an agent that fails later closes the rendezvous for all.
        self._claimed = self._claim_vacancy()

    # Starting

    def meet(self, group: WorkerGroup) -> None:
        if self._claimed:
            self._move_in(group, self._claimed.place)
            return
        if group.state is WorkerState.STOPPED:
            self._forget_process_groups(group)
        super().meet(group)
        if not self._options.store and self._spec.rdzv_handler.use_agent_store:
            self._address = f"{group.master_addr}:{group.master_port}"
            if (store := compat.rendezvous_store(self._spec)) and group.group_rank == 0:
                store.set(self._signpost(), self._address)

    def start(self, group: WorkerGroup) -> dict[int, Any]:
        self._reporter = None
        if self._address is None:
            say("The store is in rank 0's process, so no worker is replaced. Use --store.")
            return super().start(group)
        roll = Roll(connect(self._address, _STORE_TIMEOUT))
        claimed, self._claimed = self._claimed, None
        # No job of these workers can exist yet, since each takes part in founding it.
        job = Job.read(roll.store)
        host = claimed or Host(self._place_of(group), after=job.name if job else "")
        roll.write(host)
        # For these workers, and not for those of a later restart.
        with _environment.variables(self._replacement_variables() if claimed else {}):
            ids = super().start(group)
        self._workers = [Worker(self.processes, w.local_rank, w.global_rank) for w in group.workers]
        if claimed and job:
            say(f"The job is running. Started replacements for ranks {host.place.ranks}.")
            for worker in self._workers:
                worker.await_admission(job.generation)
        self._reporter = Reporter(roll, host, self._address, job if claimed else None)
        return ids

    def _forget_process_groups(self, group: WorkerGroup) -> None:
        """Restarted workers that find the last ones' addresses in the store fail to connect."""
        handler, address = self._spec.rdzv_handler, f"{group.master_addr}:{group.master_port}"
        # A static rendezvous waits for nobody the second time, so some keys may be new already.
        is_safe = group.group_world_size == 1 or handler.get_backend() != "static"
        if is_safe and handler.use_agent_store and _is_listening(address):
            compat.delete_process_groups_keys(connect(address, _STORE_TIMEOUT))

    def _signpost(self) -> str:
        """The c10d rendezvous has a store of its own. This key there leads to the workers'."""
        return f"bucketred/store/{self._spec.rdzv_handler.get_run_id()}"

    def _address_of_running_job(self) -> str | None:
        if store := compat.rendezvous_store(self._spec):
            address = (
                store.get(self._signpost()).decode() if store.check([self._signpost()]) else ""
            )
        else:
            address = f"{self._spec.master_addr}:{self._spec.master_port}"
            if not (self._spec.master_addr and self._options.node_rank):
                return None
        return address if address and _is_listening(address) else None

    def _claim_vacancy(self) -> Host | None:
        handler = self._spec.rdzv_handler
        if self._address is None or not handler.use_agent_store:
            return None
        node = self._options.node_rank if handler.get_backend() == "static" else None
        roll, workers = Roll(connect(self._address, _STORE_TIMEOUT)), self._spec.local_world_size
        return vacancy.claim(roll, self._address, handler.get_run_id(), node, workers)

    def _place_of(self, group: WorkerGroup) -> Place:
        assert group.group_rank is not None and group.group_world_size is not None
        return Place(
            run_id=self._spec.rdzv_handler.get_run_id(),
            node=group.group_rank,
            nodes=group.group_world_size,
            ranks=[worker.global_rank for worker in group.workers],
            world_size=group.workers[0].world_size,
            role_ranks=[worker.role_rank for worker in group.workers],
            role_size=group.workers[0].role_world_size,
        )

    def _move_in(self, group: Any, place: Place) -> None:
        """What a rendezvous would have filled in."""
        assert self._address is not None
        group.store = dist.HashStore()  # Only torch's exit barrier would use it.
        group.group_rank, group.group_world_size = place.node, place.nodes
        group.master_addr, group.master_port = split_address(self._address)
        group.workers = [
            api.Worker(local_rank, rank, role_rank, place.world_size, place.role_size)
            for local_rank, (rank, role_rank) in enumerate(
                zip(place.ranks, place.role_ranks, strict=True)
            )
        ]

    def _replacement_variables(self) -> dict[str, str]:
        """With these `init_process_group` needs no other rank, and no host but the store's."""
        assert self._address is not None
        host, port = split_address(self._address)
        return {
            REPLACEMENT_VARIABLE: "1",
            "TORCH_GLOO_LAZY_INIT": "1",
            "TORCH_DIST_INIT_BARRIER": "0",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "MASTER_ADDR": host,
            "MASTER_PORT": str(port),
        }

    # Watching

    def monitor(self, group: WorkerGroup) -> RunResult:
        if (reporter := self._reporter) is None:
            return super().monitor(group)
        self._poll(reporter)
        if reporter.view.job:
            return self._see_through(reporter)
        if self._is_too_early_to_end(reporter):
            return RunResult(WorkerState.HEALTHY)
        first = self._failures(self._workers)
        result = super().monitor(group)
        result.failures = first | {r: f for r, f in result.failures.items() if r not in first}
        return result

    def _poll(self, reporter: Reporter) -> None:
        for worker in self._workers:
            worker.poll()
        if any(worker.state in (State.EXITED, State.FAILED) for worker in self._workers):
            reporter.hurry()

    def _is_too_early_to_end(self, reporter: Reporter) -> bool:
        """torch would end them all at the first failure, even if a job has just been founded."""
        exits = [worker.exited_at for worker in self._workers if not worker.is_running]
        crashes = [worker.exited_at for worker in self._workers if worker.has_crashed]
        if crashes and time.monotonic() - min(crashes) > _LAST_WORDS_SECONDS:
            return False
        if len(exits) < len(self._workers):
            return bool(crashes)
        return reporter.view.began < max(exits) and not reporter.is_blind

    def _see_through(self, reporter: Reporter) -> RunResult:
        """Returns at the job's end. Between two calls torch would restart all for a new host."""
        while True:
            self._poll(reporter)
            is_blind, view = reporter.is_blind, reporter.view
            assert view.job is not None
            for worker in self._workers:
                worker.judge(view.job.generation, time.monotonic() if is_blind else view.began)
            status = self._status()
            reporter.report(status, view.job.generation.number)
            if status is not Status.WORKING:
                if is_blind or _is_over(view):
                    return self._conclude(reporter, view.job, view.others or [])
                reporter.hurry()
            if not is_blind:
                self._replace_forgiven(view.job)
            time.sleep(self._spec.monitor_interval)

    def _status(self) -> Status:
        states = {worker.state for worker in self._workers}
        if states & {State.WORKING, State.EXITED}:
            return Status.WORKING
        if State.FAILED in states:
            return Status.FAILED
        return Status.FINISHED if State.FINISHED in states else Status.IDLE

    def _replace_forgiven(self, job: Job) -> None:
        generation = job.generation
        is_ending = any(w.rank in generation.ranks for w in self._workers_in(State.FINISHED))
        if job.invites_replacements and generation.goes_on and not is_ending:
            for worker in self._workers_in(State.FORGIVEN):
                worker.replace(
                    generation, self._replacement_variables(), self._options.max_replacements
                )

    # Ending

    def _conclude(self, reporter: Reporter, job: Job, others: list[Sighting]) -> RunResult:
        for worker in self._workers:
            worker.dismiss()
        if self.get_worker_group().group_rank == 0 and not self._options.store:
            self._keep_store_up(reporter, job)
        status, elsewhere = self._status(), {each.host.status for each in others}
        if Status.FINISHED in elsewhere:
            self.forbid_restarts()  # That host would not come to the rendezvous.
        if status is Status.FAILED:
            failures = self._failures(self._workers_in(State.FAILED))
            return RunResult(WorkerState.FAILED, failures=failures)
        has_fallen_short = not job.generation.goes_on and bool(elsewhere - {Status.FINISHED})
        has_finished = status is Status.FINISHED or (
            Status.FINISHED in elsewhere and Status.FAILED not in elsewhere
        )
        if has_finished and not has_fallen_short:
            ranks = [worker.rank for worker in self._workers]
            return RunResult(WorkerState.SUCCEEDED, return_values=dict.fromkeys(ranks))
        if failures := self._failures(self._workers):
            return RunResult(WorkerState.FAILED, failures=failures)
        raise Error(
            f"The job was not seen to finish. Its last ranks were {job.generation.ranks}, with "
            f"min_ranks={job.generation.min_ranks}. The other hosts' output may say why."
        )

    def _keep_store_up(self, reporter: Reporter, job: Job) -> None:
        """Until the other agents have read how the job ended."""
        while not reporter.is_blind and any(each.is_in(job) for each in reporter.view.others or []):
            reporter.hurry()
            time.sleep(self._spec.monitor_interval)

    def wait_for_other_agents(self) -> None:
        """A job's end has been waited for, and torch would wait 300 s more for a lost host."""
        if not (self._reporter and self._reporter.view.job):
            super().wait_for_other_agents()

    def after_stopping(self) -> None:
        if self._reporter:
            self._reporter.leave()

    def _workers_in(self, state: State) -> list[Worker]:
        return [worker for worker in self._workers if worker.state is state]

    @staticmethod
    def _failures(workers: list[Worker]) -> dict[int, ProcessFailure]:
        """In order, since torch names the first of those in one second as the root cause."""
        workers = sorted(workers, key=lambda worker: worker.exited_at)
        return {worker.rank: worker.failure for worker in workers if worker.failure}


def _is_over(view: View) -> bool:
    assert view.job is not None
    return view.others is not None and not any(o.may_be_working(view.job) for o in view.others)


def _wait_for_store(address: str) -> None:
    deadline = time.monotonic() + _STORE_START_SECONDS
    while not _is_listening(address):
        if time.monotonic() > deadline:
            raise Error(
                f"No store has answered at {address} for {_STORE_START_SECONDS:.0f} s. Start "
                f"`bucketred store --port {split_address(address)[1]}` on that host."
            )
        time.sleep(0.2)


def _is_listening(address: str) -> bool:
    """torch's client would try again until its timeout."""
    try:
        socket.create_connection(split_address(address), timeout=5).close()
    except OSError:
        return False
    return True
