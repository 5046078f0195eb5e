"""The state of torch's c10d rendezvous as JSON. Torch would unpickle it from an open port."""

import dataclasses
import json
from datetime import datetime
from pickle import PickleError
from typing import Any


class Codec:
    """Has what the rendezvous uses of the `pickle` module."""

    PickleError = PickleError

    def __init__(self, state: Any, node: Any) -> None:
        self._state, self._node = state, node

    def dumps(self, state: object) -> bytes:
        return json.dumps(
            {name: self._flatten(each) for name, each in vars(state).items()}
        ).encode()

    def loads(self, text: bytes) -> object:
        state = self._state()
        try:
            fields = json.loads(text)
            vars(state).update({name: self._rebuild(fields[name]) for name in vars(state)})
        except (ValueError, KeyError, TypeError) as error:
            raise PickleError(
                "Start every host with `bucketred run`, none with torchrun."
            ) from error
        return state

    def _flatten(self, value: Any) -> Any:
        if isinstance(value, dict):
            return ["dict", [[self._flatten(k), self._flatten(v)] for k, v in value.items()]]
        if isinstance(value, set):
            return ["set", list(map(self._flatten, value))]
        if isinstance(value, datetime):
            return ["time", value.isoformat()]
        return ["node", dataclasses.astuple(value)] if isinstance(value, self._node) else value

    def _rebuild(self, flat: Any) -> Any:
        match flat:
            case ["dict", items]:
                return {self._rebuild(key): self._rebuild(value) for key, value in items}
            case ["set", items]:
                return set(map(self._rebuild, items))
            case ["time", text]:
                return datetime.fromisoformat(text)
            case ["node", fields]:
                return self._node(*fields)
        return flat
