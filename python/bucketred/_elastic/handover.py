"""Gives replacements all that training has changed, from the lowest rank that has it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from bucketred import _C, _compat
from bucketred._elastic import state
from bucketred._elastic.connections import Connections
from bucketred._elastic.records import Generation
from bucketred._errors import Error, MismatchError
from bucketred._owner import Owner

_PLAIN = "Keep to tensors, NumPy arrays, numbers, strings, lists, tuples, sets and dicts."
_SAME_SCRIPT = "Start a replacement as the others were started, with the model as it is by now."


@dataclass
class Cargo:
    owners: list[Owner]  # Of all wrappers of the link.
    carried: Mapping[str, Any]
    setup: dict[str, object]  # A replacement must have the same.
    step: int

    def check(self) -> None:
        """Raises now what a replacement would otherwise meet later."""
        try:
            self.pack([])
        except TypeError as error:
            raise TypeError(f"{error}, which cannot be sent to a replacement. {_PLAIN}") from None

    def pack(self, tensors: list[torch.Tensor]) -> dict[str, Any]:
        carried = {
            name: state.flatten(
                each if isinstance(each, dict) else each.state_dict(), tensors, name
            )
            for name, each in self.carried.items()
        }
        modules = [_pack_module(owner, tensors) for owner in self.owners]
        return {"setup": self.setup, "step": self.step, "carried": carried, "modules": modules}

    def hand_over(self, connections: Connections, generation: Generation) -> None:
        """A replacement that does not fit raises, and the others go on without it."""
        newcomers = [generation.members.index(member) for member in generation.newcomers]
        source = min(set(range(len(generation.members))) - set(newcomers))
        post = _Post(connections)
        if connections.site.rank == source:
            self._send(post, newcomers)
        elif connections.site.rank in newcomers:
            self._receive(post, source)

    def _send(self, post: "_Post", targets: list[int]) -> None:
        tensors: list[torch.Tensor] = []
        try:
            manifest = self.pack(tensors)
        except Exception as error:
            manifest, tensors = {"problem": f"{type(error).__name__}: {error}"}, []
        manifest["tensors"] = [[str(each.dtype), list(each.shape)] for each in tensors]
        text = torch.frombuffer(bytearray(json.dumps(manifest).encode()), dtype=torch.uint8)
        for tensor in (torch.tensor([len(text)], device="cpu"), text, *tensors):
            post.send(tensor, targets)

    def _receive(self, post: "_Post", source: int) -> None:
        length = int(post.receive(torch.int64, [1], source))
        manifest = json.loads(bytes(post.receive(torch.uint8, [length], source).tolist()))
        if problem := manifest.get("problem"):
            raise Error(f"The job could not give this replacement its state: {problem}. {_PLAIN}")
        for name, mine in json.loads(json.dumps(self.setup)).items():
            if (theirs := manifest["setup"].get(name)) != mine:
                raise MismatchError(
                    f"{name} is {mine} on this replacement and {theirs} in the job. {_SAME_SCRIPT}"
                )
        modules = list(zip(self.owners, manifest["modules"], strict=True))
        for owner, packed in modules:
            _check_module(owner, packed)
        tensors = [
            post.receive(state.named(dtype, torch.dtype), shape, source)
            for dtype, shape in manifest["tensors"]
        ]
        for owner, packed in modules:
            _unpack_module(owner, packed, tensors)
        for name, each in self.carried.items():
            value = state.rebuild(manifest["carried"][name], tensors)
            if isinstance(each, dict):
                each.clear()
                each.update(value)
            else:
                each.load_state_dict(value)
        self.step = manifest["step"]


class _Post:
    """Tensors between two ranks, as bytes, through the host."""

    _TAG = 1  # The channel has 0.

    def __init__(self, connections: Connections) -> None:
        self._mail = _C.Mail(connections)

    def send(self, tensor: torch.Tensor, targets: list[int]) -> None:
        if tensor.numel():
            values = tensor.cpu().resolve_conj().resolve_neg().contiguous()
            for flight in [self._mail.send(values, target, self._TAG) for target in targets]:
                flight.wait()

    def receive(self, dtype: torch.dtype, shape: list[int], source: int) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        if tensor.numel():
            self._mail.receive(tensor, source, self._TAG).wait()
        return tensor


def _tensors_of(owner: Owner) -> Iterator[tuple[str, torch.Tensor]]:
    named = [*owner.module.named_parameters(), *owner.module.named_buffers()]
    return ((name, tensor) for name, tensor in named if name not in owner.ignored)


def _with_extra_state(owner: Owner) -> dict[str, nn.Module]:
    modules, default = owner.module.named_modules(), nn.Module.get_extra_state
    return {name: each for name, each in modules if type(each).get_extra_state is not default}


def _form_of(tensor: torch.Tensor) -> str | None:
    return (
        None if is_lazy(tensor) else f"{tensor.dtype} {list(tensor.shape)} on {tensor.device.type}"
    )


def _pack_module(owner: Owner, tensors: list[torch.Tensor]) -> dict[str, Any]:
    extra = {name: each.get_extra_state() for name, each in _with_extra_state(owner).items()}
    return {
        "forms": {name: _form_of(tensor) for name, tensor in _tensors_of(owner)},
        "trainable": {name: p.requires_grad for name, p in owner.module.named_parameters()},
        "values": {
            name: state.flatten(tensor, tensors, name)
            for name, tensor in _tensors_of(owner)
            if not is_lazy(tensor)
        },
        "gradients": {
            name: state.flatten(p.grad, tensors, f"{name}.grad")
            for name, p in owner.module.named_parameters()
            if name not in owner.ignored
        },
        "extra": state.flatten(extra, tensors, "The extra state"),
    }


def _check_module(owner: Owner, packed: dict[str, Any]) -> None:
    mine = {name: _form_of(p) for name, p in owner.module.named_parameters()}
    for name in sorted((mine.keys() | packed["trainable"].keys()) - owner.ignored):
        ours, theirs = mine.get(name, "absent"), packed["forms"].get(name, "absent")
        if ours != theirs and ("absent" in (ours, theirs) or None not in (ours, theirs)):
            raise MismatchError(
                f"{name} is {ours} on this replacement and {theirs} in the job. {_SAME_SCRIPT}"
            )


def _unpack_module(owner: Owner, packed: dict[str, Any], tensors: list[torch.Tensor]) -> None:
    own = dict(_tensors_of(owner))
    for name, flat in packed["values"].items():
        tensor, value = own.get(name), state.rebuild(flat, tensors)
        if isinstance(tensor, nn.UninitializedParameter | nn.UninitializedBuffer):
            tensor.materialize(value.shape)
        if tensor is not None and _form_of(tensor) == packed["forms"][name]:
            tensor.copy_(value)
        else:
            _replace_buffer(owner.module, name, value)
    for name, flat in packed["gradients"].items():
        if name in packed["values"]:
            own[name].requires_grad_(packed["trainable"][name])
            own[name].grad = _laid_out_like(own[name], state.rebuild(flat, tensors))
    extra = state.rebuild(packed["extra"], tensors)
    for name, module in _with_extra_state(owner).items():
        if name in extra:
            module.set_extra_state(extra[name])


def _replace_buffer(root: nn.Module, name: str, value: torch.Tensor) -> None:
    """One that is not persistent, and has another shape here, is a cache."""
    path, _, key = name.rpartition(".")
    module = dict(root.named_modules()).get(path)
    if (
        module is not None
        and key in _compat.own_buffers(module)
        and _compat.is_persistent(module, key)
    ):
        setattr(module, key, value)


def _laid_out_like(parameter: torch.Tensor, gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is None or torch.strided != gradient.layout or torch.strided != parameter.layout:
        return gradient
    return torch.empty_like(parameter, dtype=gradient.dtype).copy_(gradient)
