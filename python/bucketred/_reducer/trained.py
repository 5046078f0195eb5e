"""Remembers which parameters a wrapper has trained, so that `omit_frozen` loses none of them."""

from torch import nn

from bucketred._reducer.listener import Listener
from bucketred._reducer.reducer import Reducer


class Trained(Listener):
    """A parameter counts from its first gradient on, whatever optimizer steps it."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._names: set[str] = set()
        self._waiting: dict[str, nn.Parameter] | None = None

    def on_roster_change(self, reducer: Reducer) -> None:
        self._waiting = None

    def on_round_end(self, reducer: Reducer, is_void: bool) -> None:
        if self._waiting is None:
            named = self._module.named_parameters()
            self._waiting = {name: p for name, p in named if name not in self._names}
        for name in [name for name, p in self._waiting.items() if p.grad is not None]:
            self._names.add(name)
            del self._waiting[name]

    def add(self, parameters: list[nn.Parameter]) -> None:
        ids = set(map(id, parameters))
        self._names.update(name for name, p in self._module.named_parameters() if id(p) in ids)

    def parameters(self) -> list[nn.Parameter]:
        return [p for name, p in self._module.named_parameters() if name in self._names]
