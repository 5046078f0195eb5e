"""The launcher's uses of private torch names, each with its reason."""

import dataclasses
import json
import pickle
from collections.abc import Callable, Mapping
from datetime import datetime
from subprocess import Popen
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch.distributed import run as torchrun
from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import SubprocessContext
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler
from torch.distributed.elastic.rendezvous import RendezvousParameters, dynamic_rendezvous, utils
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import _NodeDesc, _RendezvousState
from torch.distributed.launcher import api as launcher


def run_with(make_agent: Callable[..., LocalElasticAgent], arguments: Any) -> None:
    """torchrun has no parameter for the agent, and passes it more in each release."""
    vars(launcher)["LocalElasticAgent"] = make_agent
    codec = SimpleNamespace(dumps=dumps, loads=loads, PickleError=pickle.PickleError)
    vars(dynamic_rendezvous)["pickle"] = codec
    try:
        torchrun.run(arguments)
    finally:
        vars(launcher)["LocalElasticAgent"] = LocalElasticAgent
        vars(dynamic_rendezvous)["pickle"] = pickle


def rendezvous_store(spec: WorkerSpec) -> dist.Store | None:
    """The public way to it is to join the rendezvous, which would restart the running workers."""
    handler: Any = spec.rdzv_handler
    return handler._store if handler.get_backend() == "c10d" else None


def would_host_rendezvous(arguments: Any) -> bool:
    """Whether torch would try to open the c10d rendezvous' store in this process."""
    options = utils._parse_rendezvous_config(arguments.rdzv_conf)
    if options.get("store_type", "tcp").strip().lower() != "tcp":
        return False
    is_host = RendezvousParameters("c10d", "", "", 1, 1, None, **options).get_as_bool("is_host")
    host = utils.parse_rendezvous_endpoint(arguments.rdzv_endpoint, -1)[0]
    return utils._matches_machine_hostname(host) if is_host is None else is_host


def open_workers_store_with(spec: WorkerSpec, open_store: Callable[[str, int], dist.Store]) -> None:
    """A rendezvous that is not static opens one for the workers, on every interface."""
    vars(spec.rdzv_handler)["_create_tcp_store_server"] = open_store


def delete_process_groups_keys(store: dist.Store) -> None:
    """`init_process_group` puts all of them under one prefix, the same after each restart."""
    for key in store.list_keys():
        if key.lstrip("/").startswith("default_pg/"):
            store.delete_key(key)


def forbid_restarts(agent: LocalElasticAgent) -> None:
    """`max_restarts` is read only by the constructor."""
    agent._remaining_restarts = 0


def processes_of(agent: LocalElasticAgent) -> SubprocessContext:
    """In public, an agent shows only the ids of its workers."""
    assert isinstance(agent._pcontext, SubprocessContext)
    return agent._pcontext


def start_again(processes: SubprocessContext, local_rank: int, extra: Mapping[str, str]) -> None:
    """torch starts all workers or none. This one is listed with the rest, so signals reach it."""
    out, err = processes.stdouts[local_rank], processes.stderrs[local_rank]

    class Appending(SubprocessHandler):
        """Its base would truncate the logs, which tell why the last one died."""

        def _popen(self, args: tuple[Any, ...], env: dict[str, str]) -> Popen[Any]:
            self._stdout = open(out, "a") if out else None  # noqa: SIM115
            self._stderr = open(err, "a") if err else None  # noqa: SIM115
            return super()._popen(args, env)

    assert isinstance(processes.entrypoint, str)
    processes.subprocess_handlers[local_rank] = Appending(
        entrypoint=processes.entrypoint,
        args=processes.args[local_rank],
        env={**processes.envs[local_rank], **extra},
        stdout=None,
        stderr=None,
        local_rank_id=local_rank,
        numa_options=processes._numa_options,
    )


def dumps(state: _RendezvousState) -> bytes:
    """As JSON. The c10d rendezvous would unpickle it from an open port, and has no parameter for
    that, so `run_with` replaces its `pickle`."""
    return json.dumps({name: _flatten(each) for name, each in vars(state).items()}).encode()


def loads(text: bytes) -> _RendezvousState:
    state = _RendezvousState()
    try:
        fields = json.loads(text)
        vars(state).update({name: _rebuild(fields[name]) for name in vars(state)})
    except (ValueError, KeyError, TypeError) as error:
        advice = "Start every host with `bucketred run`, none with torchrun."
        raise pickle.PickleError(advice) from error
    return state


def _flatten(value: Any) -> Any:
    if isinstance(value, dict):
        return ["dict", [[_flatten(key), _flatten(each)] for key, each in value.items()]]
    if isinstance(value, set):
        return ["set", list(map(_flatten, value))]
    if isinstance(value, datetime):
        return ["time", value.isoformat()]
    return ["node", dataclasses.astuple(value)] if isinstance(value, _NodeDesc) else value


def _rebuild(flat: Any) -> Any:
    match flat:
        case ["dict", items]:
            return {_rebuild(key): _rebuild(value) for key, value in items}
        case ["set", items]:
            return set(map(_rebuild, items))
        case ["time", text]:
            return datetime.fromisoformat(text)
        case ["node", fields]:
            return _NodeDesc(*fields)
    return flat
