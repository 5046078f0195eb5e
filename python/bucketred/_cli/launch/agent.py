"""torchrun's agent, which leaves the other workers running when one dies.

[Note: failures of workers]
Until the workers wrap a module with `min_ranks`, the store names no job, and torch's rules hold.
From then on the workers decide who is in the job, and the agent only reads their generations.

1. A worker that failed is *dropped* once a generation that goes on lacks it. It is then started
   again as a replacement, if the job takes any.
2. No worker is ended for another's failure, since it may be saving. One that the others have
   evicted is killed, since it may be frozen.
3. The job is over when no host has a worker left, replacements that have not joined aside. Every
   agent waits for that, so the one that holds the store outlives its own workers.
4. The run has succeeded if each worker that failed here was dropped, and some worker, anywhere,
   finished. But a rank that ended by an error of the script's own may have left its work undone,
   such as a save. That fails the run on every host, unless a replacement of that rank has finished.
5. Once the job has gone on without two workers that had the same error, none is replaced, and the
   others are ended as soon as they are seen to train on.
"""

import argparse
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server import api
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import ProcessFailure
from torch.distributed.run import get_rdzv_endpoint

from bucketred import _C
from bucketred._cli.launch import admission, store
from bucketred._cli.launch.admission import AddressRegistry, JobIdentity
from bucketred._cli.launch.hosts import HostRanks, HostRecord, HostTable, Job, Reporter, Status, say
from bucketred._cli.launch.workers import Phase, Worker
from bucketred._comm import identity
from bucketred._comm.identity import REPLACEMENT_VARIABLE, digest_of, split_address
from bucketred._comm.mesh import LOOPBACK_ADDRESS
from bucketred._compat import environment
from bucketred._compat import launcher as compat
from bucketred._elastic.directory import connect
from bucketred._errors import Error

# Without min_ranks, the time that survivors get to raise a PeerLost that names the rank.
_PEER_LOST_GRACE_SECONDS = 2.0

_STORE_TIMEOUT = timedelta(seconds=30)


class Agent(LocalElasticAgent):
    """It overrides the methods with underscores through which torch's agents are extended.

    Only the main thread touches it. The store is read by the thread of its `Reporter`.
    """

    def __init__(
        self, flags: argparse.Namespace, job: JobIdentity, is_alone: bool, folder: Path, **rest: Any
    ) -> None:
        """`is_alone` if the job has one host. Workers record their crashes in `folder`."""
        super().__init__(**rest)
        self._flags, self._identity, self._crash_folder = flags, job, folder
        self._spec, endpoint = self.get_worker_group().spec, get_rdzv_endpoint(flags)
        self._workers: list[Worker] = []
        self._reporter: Reporter | None = None
        self._registry: AddressRegistry | None = None
        self._held_store: dist.Store | None = None
        self._private_store: dist.TCPStore | None = None
        self._is_node_0_ours = True  # torchrun may have started the first host.
        self._rounds: dict[int, int] = {}  # Each rank's count, when an error was seen to repeat.
        if is_alone:
            compat.open_workers_store_with(self._spec, lambda _, port: store.open_store(port))
        # Refuse a wrong host here: an agent that fails later closes the rendezvous for all.
        self._address: str | None = flags.store
        self._claimed: HostRecord | None = None
        if flags.store:
            store.wait_for(flags.store)
        if flags.store and not is_alone:
            shared = connect(flags.store, _STORE_TIMEOUT)
            self._registry = AddressRegistry(shared, job, self._spec, endpoint)
            self._registry.check()
            self._claimed = self._claim_lost_host()
        if not self._claimed:
            self._check_job_identity(endpoint, is_alone)
        if not (flags.store or is_alone):
            self._address = self._address_of_running_job()
            self._claimed = self._claim_lost_host()

    # Starting

    def _check_job_identity(self, endpoint: str, is_alone: bool) -> None:
        handler: Any = self._spec.rdzv_handler
        if shared := compat.rendezvous_store(self._spec):
            self._identity.check_or_name_job(shared, endpoint, handler.get_run_id())
        elif handler.get_backend() != "static":
            return  # There is no store yet. The workers compare their ids when they wrap a module.
        elif self._flags.node_rank:
            fix = "Start node 0, or give the --master-addr and --master-port that it has."
            store.wait_for(endpoint, handler.timeout.total_seconds(), fix)
            self._is_node_0_ours = self._identity.check_against_node_0(connect(endpoint), endpoint)
        elif is_alone:
            self._identity.check_or_name_job(connect(endpoint), endpoint)
        else:
            host, port = split_address(endpoint, "--rdzv-endpoint")
            self._held_store = store.open_store(port, None, host)
            self._identity.check_or_name_job(self._held_store, endpoint)

    def _rendezvous(self, group: WorkerGroup) -> None:
        if self._claimed:
            self._fill_in_group(group, self._claimed.place)
            return
        if group.state is WorkerState.STOPPED:
            self._forget_process_groups(group)
        super()._rendezvous(group)
        if not self._flags.store and self._spec.rdzv_handler.use_agent_store:
            self._address = f"{group.master_addr}:{group.master_port}"
            if (shared := compat.rendezvous_store(self._spec)) and group.group_rank == 0:
                shared.set(self._workers_store_key(), self._address)

    def _start_workers(self, group: WorkerGroup) -> dict[int, Any]:
        self._reporter = None
        if self._address is None:
            say("The store is in rank 0's process, so no worker is replaced. Use --store.")
            return super()._start_workers(group)
        table = self._connect()
        claimed, self._claimed = self._claimed, None
        # No job of these workers can exist yet, since each takes part in founding it.
        job = table.job()
        host = claimed or HostRecord(self._ranks_of(group), after=job.name if job else "")
        if self._flags.store and self._is_node_0_ours and not claimed:
            self._reserve_job_id(table, host, group)
        table.write(host)
        if self._registry:
            self._registry.enter()
        # The variables are for these workers, and not for those of a later restart.
        with environment.variables(self._replacement_variables() if claimed else {}):
            ids = super()._start_workers(group)
        processes, folder = compat.processes_of(self), self._crash_folder
        self._workers = [
            Worker(processes, w.local_rank, w.global_rank, folder) for w in group.workers
        ]
        if claimed and job:
            say(f"The job is running. Started replacements for ranks {host.place.ranks}.")
            for worker in self._workers:
                worker.await_admission(job.generation)
                worker.error = host.errors.get(str(worker.rank))
        self._reporter = Reporter(table, host, self._address, job if claimed else None)
        return ids

    def _connect(self) -> HostTable:
        assert self._address is not None
        return HostTable(connect(self._address, _STORE_TIMEOUT), self._identity.job_id)

    def _reserve_job_id(self, table: HostTable, host: HostRecord, group: WorkerGroup) -> None:
        """Reserves the job's id in a store that jobs share. The first host does it for all."""
        assert group.store is not None
        key = "bucketred/has the id"
        if group.group_rank == 0:
            is_restart = bool(self._workers)
            group.store.set(key, "yes" if is_restart or table.begin(host) else "no")
        if group.store.get(key) != b"yes":
            group.store.set(f"{key}/{group.group_rank}", "read")
            if group.group_rank == 0:  # The store may end with it.
                group.store.wait([f"{key}/{node}" for node in range(host.place.nodes)])
            raise Error(identity.second_job(table.job_id))

    def _forget_process_groups(self, group: WorkerGroup) -> None:
        """Restarted workers that find the last ones' addresses in the store fail to connect."""
        handler, address = self._spec.rdzv_handler, f"{group.master_addr}:{group.master_port}"
        # A static rendezvous waits for nobody the second time, so some keys may be new already.
        is_safe = group.group_world_size == 1 or handler.get_backend() != "static"
        if is_safe and handler.use_agent_store and store.is_listening(address):
            compat.delete_process_groups_keys(connect(address, _STORE_TIMEOUT))

    def _workers_store_key(self) -> str:
        """The c10d rendezvous has a store of its own. This key there leads to the workers'."""
        return f"bucketred/store/{self._spec.rdzv_handler.get_run_id()}"

    def _address_of_running_job(self) -> str | None:
        if shared := compat.rendezvous_store(self._spec):
            key = self._workers_store_key()
            address = shared.get(key).decode() if shared.check([key]) else ""
        else:
            address = f"{self._spec.master_addr}:{self._spec.master_port}"
            if not (self._spec.master_addr and self._flags.node_rank):
                return None
        return address if address and store.is_listening(address) else None

    def _claim_lost_host(self) -> HostRecord | None:
        handler = self._spec.rdzv_handler
        if self._address is None or not handler.use_agent_store:
            return None
        node = self._flags.node_rank if handler.get_backend() == "static" else None
        return admission.claim(self._connect(), self._address, node, self._spec.local_world_size)

    def _ranks_of(self, group: WorkerGroup) -> HostRanks:
        assert group.group_rank is not None and group.group_world_size is not None
        return HostRanks(
            node=group.group_rank,
            nodes=group.group_world_size,
            ranks=[worker.global_rank for worker in group.workers],
            world_size=group.workers[0].world_size,
            role_ranks=[worker.role_rank for worker in group.workers],
            role_size=group.workers[0].role_world_size,
        )

    def _fill_in_group(self, group: Any, place: HostRanks) -> None:
        """What a rendezvous would have filled in."""
        group.store = dist.HashStore()  # Only torch's exit barrier would use it.
        group.group_rank, group.group_world_size = place.node, place.nodes
        group.master_addr, group.master_port = self._master_of_replacements()
        group.workers = [
            api.Worker(local, rank, place.role_ranks[local], place.world_size, place.role_size)
            for local, rank in enumerate(place.ranks)
        ]

    def _master_of_replacements(self) -> tuple[str, int]:
        """Torch's keys name no job, so in a shared store two jobs' default groups would meet."""
        assert self._address is not None
        if not self._flags.store:
            return split_address(self._address)
        if self._private_store is None:
            self._private_store = store.open_store(0)
        return LOOPBACK_ADDRESS, self._private_store.port

    def _replacement_variables(self) -> dict[str, str]:
        """With these `init_process_group` needs no other rank, and no host but the store's."""
        host, port = self._master_of_replacements()
        return {
            REPLACEMENT_VARIABLE: "1",
            "TORCH_GLOO_LAZY_INIT": "1",
            "TORCH_DIST_INIT_BARRIER": "0",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "MASTER_ADDR": host,
            "MASTER_PORT": str(port),
        }

    # Watching

    def _monitor_workers(self, group: WorkerGroup) -> RunResult:
        if (reporter := self._reporter) is None:
            return super()._monitor_workers(group)
        self._poll(reporter)
        if reporter.view.job:
            return self._monitor_until_end(reporter)
        if self._is_too_early_to_end(reporter):
            return RunResult(WorkerState.HEALTHY)
        first = self._failures(self._workers)
        result = super()._monitor_workers(group)
        result.failures = first | {r: f for r, f in result.failures.items() if r not in first}
        return result

    def _poll(self, reporter: Reporter) -> None:
        for worker in self._workers:
            worker.poll()
        if any(worker.phase in (Phase.EXITED, Phase.FAILED) for worker in self._workers):
            reporter.wake()

    def _is_too_early_to_end(self, reporter: Reporter) -> bool:
        """torch would end them all at the first failure, even if a job has just been founded."""
        exits = [worker.exited_at for worker in self._workers if not worker.is_running]
        crashes = [worker.exited_at for worker in self._workers if worker.has_crashed]
        if crashes and time.monotonic() - min(crashes) > _PEER_LOST_GRACE_SECONDS:
            return False
        if len(exits) < len(self._workers):
            return bool(crashes)
        return reporter.view.began < max(exits) and not reporter.has_lost_store

    def _monitor_until_end(self, reporter: Reporter) -> RunResult:
        """Returns at the job's end. Between two calls torch would restart all for a new host."""
        while True:
            self._poll(reporter)
            has_lost_store, view = reporter.has_lost_store, reporter.view
            assert view.job is not None
            read_at = time.monotonic() if has_lost_store else view.began
            for worker in self._workers:
                worker.update(view.job.generation, read_at)
                if crash := worker.take_error_to_count():
                    reporter.count_error(crash.fingerprint, crash.headline)
            if view.repeated:
                self._end_training(view.job, view.repeated)
            status = self._status()
            reporter.report(status, view.job.generation.number, self._errors())
            if status is not Status.WORKING:
                if has_lost_store or view.is_over:
                    return self._conclude(reporter, view.job, [o.host for o in view.others or []])
                reporter.wake()
            if not (has_lost_store or view.repeated) and reporter.has_counted_all(view):
                self._replace_dropped(view.job)
            time.sleep(self._spec.monitor_interval)

    def _errors(self) -> dict[str, str]:
        return {str(worker.rank): worker.error for worker in self._workers if worker.error}

    def _end_training(self, job: Job, repeated: str) -> None:
        """Workers that run no more rounds are left to end by themselves: they may be saving."""
        for worker in self._workers:
            worker.cancel_replacement()
        ranks = {worker.rank for worker in self._workers_in(Phase.WORKING)}
        addresses = {m.rank: m.address for m in job.generation.members if m.rank in ranks}
        for rank, answer in _C.query_status(addresses, digest_of(job.name)).items():
            if not isinstance(answer, _C.StatusSnapshot):
                continue
            # One more round proves nothing: it may be the job's last, in which the rank was lost.
            if answer.rounds > self._rounds.setdefault(rank, answer.rounds) + 1:
                say(f"Ending the job, since two workers have had the same error: {repeated}")
                compat.processes_of(self).close()
                for worker in self._workers:
                    worker.retire()
                return

    def _status(self) -> Status:
        phases = {worker.phase for worker in self._workers}
        if phases & {Phase.WORKING, Phase.EXITED}:
            return Status.WORKING
        if Phase.FAILED in phases:
            return Status.FAILED
        return Status.FINISHED if Phase.FINISHED in phases else Status.IDLE

    def _replace_dropped(self, job: Job) -> None:
        generation, limit = job.generation, self._flags.max_replacements
        is_ending = any(w.rank in generation.ranks for w in self._workers_in(Phase.FINISHED))
        if job.takes_replacements and not is_ending:
            for worker in self._workers_in(Phase.DROPPED):
                worker.replace(generation, self._replacement_variables(), limit)

    # Ending

    def _conclude(self, reporter: Reporter, job: Job, others: list[HostRecord]) -> RunResult:
        for worker in self._workers:
            worker.cancel_replacement()
        if self.get_worker_group().group_rank == 0 and not self._flags.store:
            self._keep_store_up(reporter, job)
        status, elsewhere = self._status(), {host.status for host in others}
        if Status.FINISHED in elsewhere:
            compat.forbid_restarts(self)  # That host would not come to the rendezvous.
        errors = {r: text for host in others for r, text in host.errors.items()}
        errors |= self._errors()
        by_error = {w.rank: w.failure_by_error for w in self._workers if w.failure_by_error}
        if repeated := reporter.view.repeated:
            reason = f"The job has failed, since two workers have had the same error: {repeated}"
            return self._fail(reason, by_error)
        if status is Status.FAILED:
            failures = self._failures(self._workers_in(Phase.FAILED)) | by_error
            return RunResult(WorkerState.FAILED, failures=failures)
        has_fallen_short = not job.generation.goes_on and bool(elsewhere - {Status.FINISHED})
        is_done_elsewhere = Status.FINISHED in elsewhere and Status.FAILED not in elsewhere
        has_finished = (status is Status.FINISHED or is_done_elsewhere) and not has_fallen_short
        if has_finished and errors:
            rank = min(errors, key=int)
            return self._fail(
                f"The job has failed, though some ranks have finished. Rank {rank} ended with an "
                "error, and no replacement has finished in its place, so its work may be undone. "
                f"Fix that error: {errors[rank]}",
                by_error,
            )
        if has_finished:
            if absent := [w.rank for w in self._workers if w.phase is not Phase.FINISHED]:
                say(f"The job has finished without ranks {absent}. What only they do is undone.")
            ranks = [worker.rank for worker in self._workers]
            return RunResult(WorkerState.SUCCEEDED, return_values=dict.fromkeys(ranks))
        if failures := self._failures(self._workers) | by_error:
            return RunResult(WorkerState.FAILED, failures=failures)
        raise Error(
            f"The job was not seen to finish. Its last ranks were {job.generation.ranks}, with "
            f"min_ranks={job.generation.min_ranks}. The other hosts' output may say why."
        )

    def _fail(self, reason: str, failures: dict[int, ProcessFailure]) -> RunResult:
        """Fails without a restart. The failures and their tracebacks may be another host's."""
        if not failures:
            raise Error(reason)
        say(reason)
        compat.forbid_restarts(self)
        return RunResult(WorkerState.FAILED, failures=failures)

    def _keep_store_up(self, reporter: Reporter, job: Job) -> None:
        """Until the other agents have read how the job ended."""
        while not reporter.has_lost_store and any(o.is_in(job) for o in reporter.view.others or []):
            reporter.wake()
            time.sleep(self._spec.monitor_interval)

    def _exit_barrier(self) -> None:
        """A job's end has been waited for, and torch would wait 300 s more for a lost host."""
        if not (self._reporter and self._reporter.view.job):
            super()._exit_barrier()

    def _shutdown(self, *arguments: Any, **options: Any) -> None:  # 2.11 has no `timeout`.
        """torch calls it at the end, and also before a restart."""
        super()._shutdown(*arguments, **options)
        if self._reporter:
            self._reporter.leave()

    def _workers_in(self, phase: Phase) -> list[Worker]:
        return [worker for worker in self._workers if worker.phase is phase]

    @staticmethod
    def _failures(workers: list[Worker]) -> dict[int, ProcessFailure]:
        """In order, since torch names the first of those in one second as the root cause."""
        workers = sorted(workers, key=lambda worker: worker.exited_at)
        return {worker.rank: worker.failure for worker in workers if worker.failure}
