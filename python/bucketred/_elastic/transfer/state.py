"""All that training has changed, and its way from one rank to others.

The source sends a manifest, and then each tensor. A receiver takes all of them before it checks or
changes anything, so its refusal never leaves the source waiting.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch

from bucketred import _C
from bucketred._comm.communicators import Communicators
from bucketred._elastic.transfer import modules, optimizers, search
from bucketred._elastic.transfer.filling import Filler
from bucketred._elastic.transfer.matching import Entry, match
from bucketred._elastic.transfer.script import Notes, ScriptState
from bucketred._elastic.transfer.search import Found
from bucketred._errors import Error, MismatchError
from bucketred._reducer.tensors import ModuleTensors
from bucketred._util import serialize

PLAIN = "Keep to tensors, NumPy arrays, numbers, strings, lists, tuples, sets and dicts."
_SAME_SCRIPT = "Start it as the others were started, with the model as it is by now."


class Wire(Protocol):
    """Moves contiguous CPU tensors that are not empty. Each call returns when it is done."""

    def send(self, tensor: torch.Tensor, targets: Sequence[int]) -> None: ...
    def receive(self, tensor: torch.Tensor, source: int) -> None: ...


class MailWire:
    """Between ranks of these communicators, by their ranks there, through the host."""

    _TAG = 1  # The channel has 0.

    def __init__(self, communicators: Communicators) -> None:
        self._mail = _C.Mail(communicators)

    def send(self, tensor: torch.Tensor, targets: Sequence[int]) -> None:
        for work in [self._mail.send(tensor, target, self._TAG) for target in targets]:
            work.wait()

    def receive(self, tensor: torch.Tensor, source: int) -> None:
        self._mail.receive(tensor, source, self._TAG).wait()


class TrainingState:
    """The wrappers' modules, the objects that move their weights, and what the user has given.

    Make one for each transfer, outside the native group's lock: that runs the search.

    Args:
        owners: Of the wrappers, in an order that all processes share.
        given: By name, dicts and objects with `state_dict` and `load_state_dict`.
        setup: By description, values that a receiver must have too.
        retired: Optimizers of this process that a receiver may lack.
        for_newcomer: Whether the receiver has never trained. It then takes what might be each
            rank's own too: gradients, buffers, and other tensors that an optimizer updates.
        with_modules: If false, the modules' own tensors and extra state stay as they are.
        found: In place of the search's result.
        notes: From the start of the loop. With them, the script's own state travels too.
    """

    def __init__(
        self,
        owners: Sequence[ModuleTensors],
        given: Mapping[str, Any] | None = None,
        setup: Mapping[str, object] | None = None,
        *,
        retired: Sequence[object] = (),
        for_newcomer: bool = False,
        with_modules: bool = True,
        found: list[Found] | None = None,
        notes: Notes | None = None,
    ) -> None:
        self._owners, self._setup, self._for_newcomer = owners, dict(setup or {}), for_newcomer
        self._carried_owners = owners if with_modules else ()
        self._found = search.search(owners, given or {}) if found is None else found
        self._notes, self._script = notes, notes and ScriptState(owners, notes)
        self._ids = {id(each.value) for each in self._found}
        self._given = {n: each for n, each in (given or {}).items() if id(each) not in self._ids}
        self._retired = set(map(id, retired))
        self._parameters = search.parameters_by_name(owners)
        self._names = {id(parameter): name for name, parameter in self._parameters.items()}
        self._here = "this replacement" if for_newcomer else "this rank"

    def check(self) -> None:
        """Raises a TypeError for what could not be sent."""
        for entry in self._pack([])["found"]:
            if entry["problem"]:
                raise TypeError(entry["problem"])

    def send(self, wire: Wire, targets: Sequence[int], extra: Any = None) -> None:
        """If the state cannot be read, it is the receivers that raise."""
        tensors: list[torch.Tensor] = []
        try:
            manifest = self._pack(tensors) | {"extra": extra}
        except Exception as error:
            return send_problem(wire, targets, error)
        _send(wire, targets, manifest, tensors)

    def receive(self, wire: Wire, source: int) -> Any:
        """Returns the source's `extra`. A `MismatchError` comes before anything has changed."""

        def take(dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
            if tensor.numel():
                wire.receive(tensor, source)
            return tensor

        text = take(torch.uint8, [int(take(torch.int64, [1]))])
        manifest = serialize.unpack(bytes(text.tolist()), [], "The manifest")
        distinct = [take(dtype, shape) for dtype, shape in manifest["tensors"]]
        pairs = self._check_fit(manifest)
        tensors = [distinct[number] for number in manifest["numbers"]]
        if self._script:
            of_script = serialize.unpack(manifest["script"], tensors, "The script's state")
            self._script.check_fit(of_script)
            with self._loading("the script's variables"):
                self._script.write(of_script)
        self._unpack(manifest, pairs, tensors)
        return manifest["extra"]

    def _pack(self, tensors: list[torch.Tensor]) -> dict[str, Any]:
        return {
            "setup": {name: _shown(value) for name, value in self._setup.items()},
            "forms": [modules.forms_of(owner) for owner in self._owners],
            "modules": [
                serialize.pack(modules.read(owner, self._for_newcomer), tensors, "The module")
                for owner in self._carried_owners
            ],
            "given": {
                name: serialize.pack(_state_of(each), tensors, name)
                for name, each in self._given.items()
            },
            "displaced": self._notes.given.displaced_in(self._given) if self._notes else [],
            "found": [self._entry(each, tensors) for each in self._found if each.is_related],
            "script": self._script
            and serialize.pack(self._script.read(), tensors, "The script's state"),
        }

    def _entry(self, found: Found, tensors: list[torch.Tensor]) -> Entry:
        state, problem, count = None, None, len(tensors)
        try:
            state = serialize.pack(self._own_state(found), tensors, "its state")
        except Exception as error:
            problem = f"In {found.title}, {str(error).rstrip('.')}"
            del tensors[count:]
        return {
            "key": found.key,
            "marks": found.marks,
            "title": found.title,
            "state": state,
            "problem": problem,
            "has_masters": found.has_masters,
            "is_required": found.is_required or found.has_masters,
            "is_stateless": optimizers.is_stateless(found),
            "is_retired": bool(found.optimizers)
            and self._retired >= set(map(id, found.optimizers)),
        }

    def _check_fit(self, manifest: dict[str, Any]) -> list[tuple[Found, Entry]]:
        if problem := manifest.get("problem"):
            raise Error(f"The job could not give {self._here} its state: {problem}. {PLAIN}")
        for name, value in self._setup.items():
            self._check_same(name, _shown(value), manifest["setup"].get(name))
        for owner, theirs in zip(self._owners, manifest["forms"], strict=True):
            ours = modules.forms_of(owner)
            for name in sorted((ours.keys() | theirs.keys()) - owner.ignored):
                forms = ours.get(name, "absent"), theirs.get(name, "absent")
                if "absent" in forms or None not in forms:
                    self._check_same(name, *forms)
        pairs = match(self._found, manifest["found"], self._here)
        for _, entry in pairs:
            if entry["problem"]:
                raise Error(
                    f"The job could not give {self._here} its state. {entry['problem']}. Give that "
                    f"class a state_dict() and a load_state_dict() for plain data. {PLAIN}"
                )
        return pairs

    def _check_same(self, name: str, ours: object, theirs: object) -> None:
        if ours != theirs:
            raise MismatchError(
                f"{name} is {ours} on {self._here} and {theirs} in the job. {_SAME_SCRIPT}"
            )

    def _unpack(
        self, manifest: dict[str, Any], pairs: list[tuple[Found, Entry]], tensors: list[Any]
    ) -> None:
        def unpack(data: bytes, place: str, own: Any) -> Any:
            try:
                return serialize.unpack(data, tensors, place)
            except TypeError:  # Only now, since an object that was never used may have no state.
                return serialize.unpack(data, tensors, place, like=own())

        for owner, data in zip(self._carried_owners, manifest["modules"], strict=True):
            with self._loading("the module"):
                own = partial(modules.read, owner, for_newcomer=True)
                modules.write(owner, unpack(data, "The module", own))
        weights = [tensor for owner in self._owners for _, tensor in modules.tensors_of(owner)]
        for name, each in self._given.items():
            with self._loading(name):
                state = unpack(manifest["given"][name], name, partial(_state_of, each))
                if isinstance(each, dict):
                    filler = Filler(weights)
                    filler.spare({name: each}, set(manifest["displaced"]))
                    filler.refill(each, each, state)
                else:
                    each.load_state_dict(state)
        local = self._local_tensors(pairs)
        # Loading a wrapper loads what is inside it by torch's rules, so that is written afterwards.
        for found, entry in sorted(pairs, key=lambda pair: -self._depth_of(pair[0].value)):
            with self._loading(found.title):
                state = unpack(entry["state"], "its state", partial(self._own_state, found))
                writer = optimizers.Writer(found, self._parameters, weights, local)
                writer.write(state, self._for_newcomer)

    def _own_state(self, found: Found) -> dict[str, Any]:
        return optimizers.read(found, self._names, self._ids)

    def _depth_of(self, value: Any, limit: int = 4) -> int:
        inner = [each for each in search.attributes_of(value).values() if id(each) in self._ids]
        return max((1 + self._depth_of(each, limit - 1) for each in inner if limit), default=0)

    def _local_tensors(self, pairs: list[tuple[Found, Entry]]) -> set[int]:
        local = {
            id(parameter)
            for owner in self._owners
            for name, parameter in owner.module.named_parameters()
            if name in owner.ignored
        }
        for found, entry in pairs:
            if not (self._for_newcomer or entry["has_masters"]):
                local.update(map(id, found.outside.values()))
        return local

    @contextlib.contextmanager
    def _loading(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise Error(
                f"The job's state of {what} cannot be loaded on {self._here}. Its "
                "load_state_dict() must take what its state_dict() returns in another process. "
                f"{type(error).__name__}: {error}"
            ) from error


def send_problem(wire: Wire, targets: Sequence[int], error: Exception) -> None:
    """In place of a state. The receivers raise."""
    _send(wire, targets, {"problem": f"{type(error).__name__}: {error}"}, [])


def _send(
    wire: Wire, targets: Sequence[int], manifest: dict[str, Any], tensors: list[torch.Tensor]
) -> None:
    # A wrapper of an optimizer shows the tensors of the one inside it. Each travels once.
    distinct = {_identity(each): each for each in tensors}
    numbers = {identity: number for number, identity in enumerate(distinct)}
    manifest["numbers"] = [numbers[_identity(each)] for each in tensors]
    manifest["tensors"] = [(each.dtype, list(each.shape)) for each in distinct.values()]
    text = bytearray(serialize.pack(manifest, [], "The manifest"))
    header = torch.tensor([len(text)], device="cpu"), torch.frombuffer(text, dtype=torch.uint8)
    for tensor in (*header, *distinct.values()):
        if tensor.numel():
            wire.send(tensor.cpu().resolve_conj().resolve_neg().contiguous(), targets)


def _state_of(given: Any) -> Any:
    return given if isinstance(given, dict) else given.state_dict()


def _shown(value: object) -> str:
    return str(list(value) if isinstance(value, tuple) else value)


def _identity(tensor: torch.Tensor) -> object:
    form = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), form
