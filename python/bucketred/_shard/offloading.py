"""Keeps a wrapper's tensors in host memory for a while, so that another job can have the device.

A tensor stays the same object, and only its `.data` moves. So its holders need not know, and
whatever only reads or overwrites it, as a checkpoint does, works where it is. A step reloads it.
"""

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch.utils.weak import WeakIdKeyDictionary

from bucketred import _compat
from bucketred._reducer.listener import Listener
from bucketred._reducer.reducer import Reducer
from bucketred._shard.state import ShardState
from bucketred._shard.unshard import writes


class Offloader(Listener):
    """The user's thread calls it. Each table has the devices to which its tensors go back."""

    def __init__(self) -> None:
        self.are_gradients_away = False  # Asking a shard for its slice would bring that back.
        self._state: Any = WeakIdKeyDictionary()  # A load replaces these.
        self._weights: dict[torch.Tensor, torch.device] = {}
        self._shares: dict[torch.Tensor, torch.device] = {}
        self._are_shares_on_host: bool | None = None  # Until they move.

    @staticmethod
    def of(reducer: Reducer) -> "Offloader":
        if Offloader not in reducer.listeners:
            reducer.subscribe(Offloader())
        return reducer.listener(Offloader)

    def offload_state(self, tensors: Iterable[torch.Tensor], pins: bool) -> None:
        parts = (part for each in tensors for part in _compat.inner_tensors(each) or [each])
        _offload(parts, self._state, pins)

    def are_shares_on_host(self, reducer: Reducer) -> bool:
        """At stage 3. Scripts ask for each parameter, and to find out takes time for each unit."""
        if self._are_shares_on_host is None:
            shares = weights_of(reducer)
            self._are_shares_on_host = bool(shares) and all(each.is_cpu for each in shares)
        return self._are_shares_on_host

    def offload_weights(self, reducer: Reducer, pins: bool) -> None:
        """At stage 3 it is collective, since other ranks may be reading this one's slices."""
        if not (unsharder := reducer.listener(ShardState).unsharder):
            _offload(weights_of(reducer), self._weights, pins)
        elif any(not each.is_cpu for each in weights_of(reducer)):
            with writes.writing(reducer, {unsharder.cache}, "offload_states()"):
                self._are_shares_on_host = None
                _offload(weights_of(reducer), self._shares, pins)

    def reload_whole_weights(self) -> None:
        _reload(self._weights)

    def on_forward_begin(self, reducer: Reducer) -> None:
        self.reload_whole_weights()

    on_scan = on_forward_begin  # Or the ranks would agree that the model has moved.

    def on_round_end(self, reducer: Reducer, is_void: bool) -> None:
        self.are_gradients_away = False

    def reload(self, reducer: Reducer) -> None:
        self.are_gradients_away = False
        _reload(self._state)
        self.reload_weights(reducer)

    def reload_weights(self, reducer: Reducer) -> None:
        _reload(self._weights)
        if self._shares and (unsharder := reducer.listener(ShardState).unsharder):
            with writes.writing(reducer, {unsharder.cache}, "reload_states()"):
                self._are_shares_on_host = None
                _reload(self._shares)


def reload(reducer: Reducer) -> None:
    """Collective if the weights of stage 3 have been offloaded."""
    if offloader := reducer.listeners.get(Offloader):
        cast(Offloader, offloader).reload(reducer)


def weights_of(reducer: Reducer) -> list[torch.Tensor]:
    """Those that can move. At stage 3, the few whole ones stay, and so the model can still run."""
    if unsharder := reducer.listener(ShardState).unsharder:
        return unsharder.cache.shares()
    return [each for each in reducer.parameters().values() if type(each) is torch.nn.Parameter]


@torch.inference_mode(False)
def _offload(tensors: Iterable[torch.Tensor], devices: Any, pins: bool) -> None:
    try:
        for tensor in tensors:
            if not tensor.is_cpu and tensor.layout == torch.strided:
                copy = torch.empty_like(tensor.data, device="cpu", pin_memory=pins)
                copy.copy_(tensor.data, non_blocking=True)
                devices[tensor], tensor.data = tensor.device, copy
    finally:
        for device in set(devices.values()):
            torch.accelerator.current_stream(device).synchronize()


@torch.inference_mode(False)
def _reload(devices: Any) -> None:
    for tensor, device in list(devices.items()):
        tensor.data = tensor.data.to(device, non_blocking=True)
        del devices[tensor]
