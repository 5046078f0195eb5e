"""Whole fp32 masters on every rank, for any optimizer over 16-bit weights.

[Note: swapped masters]
An optimizer may know its parameters by identity, read their attributes, couple them, or wrap other
optimizers. So it keeps the module's own parameters, and for the time of a call their `.data` is
the master. See [Note: no accumulator is held] for why the reducer does not mind.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from bucketred._errors import Error
from bucketred._reducer.optimizer_steps import parameters_of
from bucketred._reducer.reducer import Reducer
from bucketred._shard import offloading, state_dicts
from bucketred._shard.optimizer_list import OptimizerList, members_of
from bucketred._shard.scaler import Scaler

KEY = "bucketred_masters"  # In a state dict, which is otherwise an ordinary optimizer's.
Masters = dict[torch.Tensor, torch.Tensor]  # By parameter.


def is_narrow(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


class MasterOptimizer(OptimizerList):
    """Runs an optimizer, or a list, on masters. One thread uses it. See [Note: swapped masters]."""

    def __init__(
        self, optimizer: Optimizer, reducer: Reducer, scaler: Scaler, former: Masters
    ) -> None:
        """`former` has the parameters' memory from before a cast. That of fp32 becomes the master,
        since an optimizer may have taken views of it."""
        super().__init__([optimizer])
        self.optimizer, self._reducer, self._scaler = optimizer, reducer, scaler
        self._masters = {
            p: data.copy_(p.detach())
            for p, data in former.items()
            if is_narrow(p) and data.dtype == torch.float32
            if (data.shape, data.device) == (p.shape, p.device)
        }
        self._is_swapped = False
        for member in members_of(optimizer):
            for parameter in filter(is_narrow, parameters_of(member)):
                state = member.state.get(parameter, {})  # Some constructors make it.
                for key, value in state.items():
                    if isinstance(value, torch.Tensor) and value.dtype == parameter.dtype:
                        state[key] = value.float()
            for name in ("train", "eval"):  # Scripts call these on their own optimizer too.
                if callable(getattr(type(member), name, None)):
                    vars(member)[name] = functools.partial(_switch, weakref.ref(self), member, name)

    def __getstate__(self) -> NoReturn:
        raise Error("An engine's optimizer cannot be pickled or copied. Use its state_dict().")

    def master_with_edits(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """For a checkpoint. The live one stays: the user may put the old weights back."""
        if (master := self._masters.get(parameter)) is None or not is_narrow(parameter):
            return None
        merged = _merge_edits(master.clone(), parameter.detach())
        return master if merged.device == master.device and merged.equal(master) else merged

    def load_masters(self, masters: Masters) -> None:
        """A parameter that has none there gets its weights."""
        for parameter in self._masters.keys() | masters.keys():
            self._master_of(parameter).copy_(masters.get(parameter, parameter).detach())

    def _master_of(self, parameter: torch.Tensor) -> torch.Tensor:
        master, weights = self._masters.get(parameter), parameter.detach()
        master = weights.float() if master is None else _merge_edits(master, weights)
        self._masters[parameter] = master
        return master

    @contextlib.contextmanager
    def swapped(self) -> Iterator[None]:
        """Inside, the parameters are their masters. The weights follow unless it raises."""
        if self._is_swapped:
            yield
            return
        offloading.reload(self._reducer)
        narrow: Masters = {}
        self._is_swapped = True
        try:
            for parameter in filter(is_narrow, parameters_of(self)):
                if parameter.requires_grad or self.state.get(parameter):
                    narrow[parameter], parameter.data = parameter.data, self._master_of(parameter)
            yield
            for parameter, weights in narrow.items():
                weights.copy_(parameter.data)
        finally:
            self._is_swapped = False
            for parameter, weights in narrow.items():
                self._masters[parameter], parameter.data = parameter.data, weights

    def step(  # type: ignore[override]
        self, *, factor: float, check: Callable[[], None]
    ) -> None:
        """Uses the gradients up, times `factor`. If `check` raises afterwards, the weights stay."""
        gradients = {p: p.grad for p in parameters_of(self) if p.grad is not None}
        stepped = list(gradients)
        try:
            with self.swapped():
                for parameter in stepped:
                    parameter.grad = gradients.pop(parameter).to(parameter.dtype).mul_(factor)
                self.optimizer.step()
                check()
        finally:
            for parameter in stepped:
                parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        masters = {
            n: self._masters[p] for n, p in enumerate(parameters_of(self)) if p in self._masters
        }
        return {
            **super().state_dict(),
            KEY: {"masters": masters, "scaler": self._scaler.state_dict()},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes that, an ordinary optimizer's state, or on all ranks a sharded one's."""
        ordinary = dict(state_dict)
        own, parameters = ordinary.pop(KEY, None), list(parameters_of(self))
        if info := ordinary.pop(state_dicts.KEY, None):
            own = {"masters": {}, "scaler": info["scaler"]}
            ordinary["state"] = self._join(info, ordinary["state"], own["masters"])
        with self.swapped():  # Torch casts the state to the parameters' type.
            super().load_state_dict(ordinary)
        self.load_masters(
            {parameters[n]: each for n, each in own["masters"].items()} if own else {}
        )
        if own:
            self._scaler.load_state_dict(own["scaler"])

    def _join(self, info: Any, states: dict[Any, Any], masters: dict[int, Any]) -> dict[Any, Any]:
        problem, states = None, dict(states)
        try:
            state_dicts.check_place(info, self._reducer)
        except ValueError as error:
            problem = str(error)
        self._reducer.agree(state_dicts.CALL, problem=problem)
        for n, p in enumerate(parameters_of(self)):
            master, states[n] = state_dicts.join_slices(
                self._reducer, info, n, p, states.get(n, {})
            )
            masters |= {n: master} if master is not None and is_narrow(p) else {}
        return {key: state for key, state in states.items() if state != {}}


def _merge_edits(master: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Whatever the user has written to the weights since the last step wins over the master."""
    if master.shape != weights.shape:
        return weights.float()
    master = master.to(weights.device)
    return torch.where(master.to(weights.dtype) == weights, master, weights.float(), out=master)


def _switch(owner: "weakref.ref[MasterOptimizer]", member: Optimizer, name: str) -> None:
    """A `Trainer` calls `train` before every micro-batch, which must cost nothing."""
    masters = owner()
    is_set = all(group.get("train_mode") is (name == "train") for group in member.param_groups)
    with contextlib.nullcontext() if is_set or masters is None else masters.swapped():
        getattr(type(member), name)(member)
