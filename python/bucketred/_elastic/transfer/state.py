"""All that training has changed, and its way from one rank to others.

The source sends a manifest, and then each tensor. A receiver takes all of them before it checks or
changes anything, so its refusal never leaves the source waiting.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from bucketred import _C, _compat
from bucketred._comm.communicators import Communicators
from bucketred._elastic.transfer import optimizers, search
from bucketred._elastic.transfer.in_place import InPlaceLoader, laid_out_like
from bucketred._elastic.transfer.script import ScriptBaseline, ScriptState
from bucketred._elastic.transfer.search import Packed, Pairs, StateHolder
from bucketred._errors import Error, MismatchError
from bucketred._reducer.tensors import ModuleTensors
from bucketred._util import serialize

_PLAIN = "Keep to tensors, NumPy arrays, numbers, strings, lists, tuples, sets and dicts."
_SAME_SCRIPT = "Start it as the others were started, with the model as it is by now."


class HostChannel:
    """Moves contiguous CPU tensors that are not empty between ranks of these communicators, by
    their ranks there. Each call returns when it is done."""

    _TAG = 1  # The control channel has 0.

    def __init__(self, communicators: Communicators) -> None:
        self._peers = _C.PointToPoint(communicators)

    def send(self, tensor: Tensor, targets: Sequence[int]) -> None:
        for work in [self._peers.send(tensor, target, self._TAG) for target in targets]:
            work.wait()

    def receive(self, tensor: Tensor, source: int) -> None:
        self._peers.receive(tensor, source, self._TAG).wait()


class TrainingState:
    """The wrappers' modules, the objects that move their weights, and what the user has given.

    Make one for each transfer, outside the native group's lock: that runs the search.

    Args:
        wrappers: Their tensors, in an order that all processes share.
        given: By name, dicts and objects with `state_dict` and `load_state_dict`.
        setup: By description, values that a receiver must have too.
        retired: Optimizers of this process that a receiver may lack.
        for_newcomer: Whether the receiver has never trained. It then takes what might be each
            rank's own too: gradients, buffers, and other tensors that an optimizer updates.
        with_modules: If false, the modules' own tensors and extra state stay as they are.
        among: The objects to search, in place of all live ones.
        baseline: From the start of the loop. With it, the script's own state travels too.
    """

    def __init__(
        self,
        wrappers: Sequence[ModuleTensors],
        given: Mapping[str, Any] | None = None,
        setup: Mapping[str, object] | None = None,
        *,
        retired: Sequence[object] = (),
        for_newcomer: bool = False,
        with_modules: bool = True,
        among: Iterable[Any] | None = None,
        baseline: ScriptBaseline | None = None,
    ) -> None:
        self._wrappers, self._setup, self._for_newcomer = wrappers, dict(setup or {}), for_newcomer
        self._sent_wrappers = wrappers if with_modules else ()
        self._holders = search.search(wrappers, given or {}, among)
        self._baseline, self._script = baseline, baseline and ScriptState(wrappers, baseline)
        self._ids = {id(each.value) for each in self._holders}
        self._given = {n: each for n, each in (given or {}).items() if id(each) not in self._ids}
        self._retired = set(map(id, retired))
        self._parameters = search.parameters_by_name(wrappers)
        self._names = {id(parameter): name for name, parameter in self._parameters.items()}
        self._here = "this replacement" if for_newcomer else "this rank"

    def check(self) -> None:
        """Raises a TypeError for what could not be sent."""
        try:
            problems = [packed["problem"] for packed in self._pack([])["holders"]]
        except TypeError as error:
            problems = [str(error)]
        if problem := next(filter(None, problems), None):
            raise TypeError(f"{problem}, which cannot be sent to a replacement. {_PLAIN}")

    def send(self, channel: HostChannel, targets: Sequence[int], extra: Any = None) -> None:
        """If the state cannot be read, it is the receivers that raise."""
        tensors: list[Tensor] = []
        try:
            manifest = self._pack(tensors) | {"extra": extra}
        except Exception as error:
            return send_problem(channel, targets, error)
        _send(channel, targets, manifest, tensors)

    def receive(self, channel: HostChannel, source: int) -> Any:
        """Returns the source's `extra`. A `MismatchError` comes before anything has changed."""

        def take(dtype: torch.dtype, shape: list[int]) -> Tensor:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
            if tensor.numel():
                channel.receive(tensor, source)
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

    def _pack(self, tensors: list[Tensor]) -> dict[str, Any]:
        return {
            "setup": {name: _as_text(value) for name, value in self._setup.items()},
            "signatures": [_signatures_of(wrapper) for wrapper in self._wrappers],
            "modules": [
                serialize.pack(_read_module(wrapper, self._for_newcomer), tensors, "The module")
                for wrapper in self._sent_wrappers
            ],
            "given": {
                name: serialize.pack(_state_of(each), tensors, name)
                for name, each in self._given.items()
            },
            "replaced": self._baseline.given.replaced_in(self._given) if self._baseline else [],
            "holders": [self._pack_holder(h, tensors) for h in self._holders if h.is_related],
            "script": self._script
            and serialize.pack(self._script.read(), tensors, "The script's state"),
        }

    def _pack_holder(self, holder: StateHolder, tensors: list[Tensor]) -> Packed:
        value, optimizer_ids = holder.value, set(map(id, holder.optimizers))
        state, problem, count = None, None, len(tensors)
        try:
            state = serialize.pack(self._own_state(holder), tensors, "its state")
        except Exception as error:
            problem = f"In {holder.title}, {str(error).rstrip('.')}"
            del tensors[count:]
        return {
            "key": holder.key,
            "tiebreak": holder.tiebreak,
            "title": holder.title,
            "state": state,
            "problem": problem,
            "has_masters": holder.has_masters,
            "is_required": holder.is_required or holder.has_masters,
            "is_stateless": holder.is_optimizer and not any(getattr(value, "state", {}).values()),
            "is_retired": bool(optimizer_ids) and optimizer_ids <= self._retired,
        }

    def _check_fit(self, manifest: dict[str, Any]) -> Pairs:
        if problem := manifest.get("problem"):
            raise Error(f"The job could not give {self._here} its state: {problem}. {_PLAIN}")
        for name, value in self._setup.items():
            self._check_same(name, _as_text(value), manifest["setup"].get(name))
        for wrapper, theirs in zip(self._wrappers, manifest["signatures"], strict=True):
            ours = _signatures_of(wrapper)
            for name in sorted((ours.keys() | theirs.keys()) - wrapper.ignored):
                signatures = ours.get(name, "absent"), theirs.get(name, "absent")
                if "absent" in signatures or None not in signatures:
                    self._check_same(name, *signatures)
        pairs = search.match(self._holders, manifest["holders"], self._here)
        for _, packed in pairs:
            if packed["problem"]:
                raise Error(
                    f"The job could not give {self._here} its state. {packed['problem']}. Give "
                    f"that class a state_dict() and a load_state_dict() for plain data. {_PLAIN}"
                )
        return pairs

    def _check_same(self, name: str, ours: object, theirs: object) -> None:
        if ours != theirs:
            raise MismatchError(
                f"{name} is {ours} on {self._here} and {theirs} in the job. {_SAME_SCRIPT}"
            )

    def _unpack(self, manifest: dict[str, Any], pairs: Pairs, tensors: list[Any]) -> None:
        def unpack(data: bytes, place: str, own: Any) -> Any:
            try:
                return serialize.unpack(data, tensors, place)
            except TypeError:  # Only now, since an object that was never used may have no state.
                return serialize.unpack(data, tensors, place, like=own())

        for wrapper, data in zip(self._sent_wrappers, manifest["modules"], strict=True):
            with self._loading("the module"):
                own = partial(_read_module, wrapper, for_newcomer=True)
                _write_module(wrapper, unpack(data, "The module", own))
        weights = [t for wrapper in self._wrappers for t in _tensors_of(wrapper).values()]
        for name, each in self._given.items():
            with self._loading(name):
                state = unpack(manifest["given"][name], name, partial(_state_of, each))
                if isinstance(each, dict):
                    loader = InPlaceLoader(weights)
                    loader.protect({name: each}, set(manifest["replaced"]))
                    loader.load_dict(each, each, state)
                else:
                    each.load_state_dict(state)
        local = self._local_tensors(pairs)
        # Loading a wrapper loads what is inside it by torch's rules, so that is written afterwards.
        for holder, packed in sorted(pairs, key=lambda pair: -self._depth_of(pair[0].value)):
            with self._loading(holder.title):
                state = unpack(packed["state"], "its state", partial(self._own_state, holder))
                writer = optimizers.StateWriter(holder, self._parameters, weights, local)
                writer.write(state, self._for_newcomer)

    def _own_state(self, holder: StateHolder) -> dict[str, Any]:
        return optimizers.read(holder, self._names, self._ids)

    def _depth_of(self, value: Any, limit: int = 4) -> int:
        """The levels of optimizers and schedulers inside it."""
        inner = [each for each in search.attributes_of(value).values() if id(each) in self._ids]
        return max((1 + self._depth_of(each, limit - 1) for each in inner if limit), default=0)

    def _local_tensors(self, pairs: Pairs) -> set[int]:
        """The ids of those that are this rank's own."""
        local = {
            id(parameter)
            for wrapper in self._wrappers
            for name, parameter in wrapper.module.named_parameters()
            if name in wrapper.ignored
        }
        for holder, packed in pairs:
            if not (self._for_newcomer or packed["has_masters"]):
                local.update(map(id, holder.outside.values()))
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


def send_problem(channel: HostChannel, targets: Sequence[int], error: Exception) -> None:
    """Sends an error in place of a state, for the receivers to raise."""
    _send(channel, targets, {"problem": f"{type(error).__name__}: {error}"}, [])


def _send(
    channel: HostChannel, targets: Sequence[int], manifest: dict[str, Any], tensors: list[Tensor]
) -> None:
    # A wrapper of an optimizer shows the tensors of the one inside it. Each travels once.
    identities = [
        (t.device, t.data_ptr(), t.dtype, t.shape, t.stride(), t.is_conj(), t.is_neg())
        for t in tensors
    ]
    distinct = dict(zip(identities, tensors, strict=True))
    numbers = {identity: number for number, identity in enumerate(distinct)}
    manifest["numbers"] = [numbers[identity] for identity in identities]
    manifest["tensors"] = [(each.dtype, list(each.shape)) for each in distinct.values()]
    text = bytearray(serialize.pack(manifest, [], "The manifest"))
    header = torch.tensor([len(text)], device="cpu"), torch.frombuffer(text, dtype=torch.uint8)
    for tensor in (*header, *distinct.values()):
        if tensor.numel():
            channel.send(tensor.cpu().resolve_conj().resolve_neg().contiguous(), targets)


def _state_of(given: Any) -> Any:
    return given if isinstance(given, dict) else given.state_dict()


def _as_text(value: object) -> str:
    return str(list(value) if isinstance(value, tuple) else value)


def _signatures_of(wrapper: ModuleTensors) -> dict[str, str | None]:
    """The dtype, shape and device of each parameter, as text. None for a lazy one."""
    named = wrapper.module.named_parameters()
    return {name: _signature_of(each) for name, each in named if name not in wrapper.ignored}


def _read_module(wrapper: ModuleTensors, for_newcomer: bool) -> dict[str, Any]:
    """Its parameters, gradients, buffers and extra state. A rank that has trained needs only the
    parameters' values."""
    parameters = {n: p for n, p in wrapper.module.named_parameters() if n not in wrapper.ignored}
    tensors = _tensors_of(wrapper) if for_newcomer else parameters
    with_extra_state = _with_extra_state(wrapper) if for_newcomer else {}
    return {
        "values": {name: each.detach() for name, each in tensors.items() if not is_lazy(each)},
        "trainable": {name: each.requires_grad for name, each in parameters.items()},
        "gradients": {name: each.grad for name, each in parameters.items() if for_newcomer},
        "extra": {name: each.get_extra_state() for name, each in with_extra_state.items()},
    }


def _write_module(wrapper: ModuleTensors, state: dict[str, Any]) -> None:
    own = _tensors_of(wrapper)
    for name, value in state["values"].items():
        tensor = own.get(name)
        if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
            tensor.materialize(value.shape)
        if tensor is not None and _signature_of(tensor) == _signature_of(value):
            tensor.detach().copy_(value)
        else:
            _replace_buffer(wrapper.module, name, value)
        if name in state["trainable"]:
            own[name].requires_grad_(state["trainable"][name])
        if name in state["gradients"]:
            own[name].grad = laid_out_like(own[name], state["gradients"][name])
    for name, module in _with_extra_state(wrapper).items():
        if name in state["extra"]:
            module.set_extra_state(state["extra"][name])


def _tensors_of(wrapper: ModuleTensors) -> dict[str, Tensor]:
    named = [*wrapper.module.named_parameters(), *wrapper.module.named_buffers()]
    return {name: tensor for name, tensor in named if name not in wrapper.ignored}


def _with_extra_state(wrapper: ModuleTensors) -> dict[str, nn.Module]:
    modules, default = wrapper.module.named_modules(), nn.Module.get_extra_state
    return {name: each for name, each in modules if type(each).get_extra_state is not default}


def _signature_of(tensor: Tensor) -> str | None:
    if is_lazy(tensor):
        return None
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device.type}"


def _replace_buffer(root: nn.Module, name: str, value: Tensor) -> None:
    """One that is not persistent, and has another shape here, is a cache."""
    path, _, key = name.rpartition(".")
    module = dict(root.named_modules()).get(path)
    if module is None or key not in _compat.own_buffers(module):
        return
    if _compat.is_persistent(module, key):
        setattr(module, key, value)
