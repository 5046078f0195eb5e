"""The state of torch's c10d rendezvous as JSON. Torch would unpickle it from an open port.

The rendezvous has no parameter for that, so this module takes the place of its `pickle`.
"""

import dataclasses
import json
from datetime import datetime
from pickle import PickleError
from typing import Any

from torch.distributed.elastic.rendezvous.dynamic_rendezvous import _NodeDesc, _RendezvousState


def dumps(state: _RendezvousState) -> bytes:
    return json.dumps({name: _flatten(each) for name, each in vars(state).items()}).encode()


def loads(text: bytes) -> _RendezvousState:
    state = _RendezvousState()
    try:
        fields = json.loads(text)
        vars(state).update({name: _rebuild(fields[name]) for name in vars(state)})
    except (ValueError, KeyError, TypeError) as error:
        raise PickleError("Start every host with `bucketred run`, none with torchrun.") from error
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
