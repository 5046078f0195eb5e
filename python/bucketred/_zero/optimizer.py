"""The optimizer that `shard` returns."""

import math
import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any, NoReturn

import torch
from torch import nn, optim

from bucketred import _C, _compat
from bucketred._errors import Error
from bucketred._runtime import Runtime
from bucketred._zero import compat, norms, state_dicts
from bucketred._zero.agreement import Report, agree
from bucketred._zero.engine import Engine
from bucketred._zero.lineup import Lineup
from bucketred._zero.meeting import meet
from bucketred._zero.part import Part
from bucketred._zero.scaler import Scaler
from bucketred._zero.slices import Slice


class ShardedOptimizer(optim.Optimizer, compat.StepsForGradScaler):
    """Each rank keeps the state of its slice of every parameter, and steps that slice.

    `param_groups` holds the module's own parameters, and `state` this rank's slices. `step`,
    `clip_grad_norm_` and `load_state_dict` are collective.
    """

    __module__ = "bucketred"

    def __init__(
        self, original: optim.Optimizer, runtime: Runtime, offloads: bool, loss_scale: float
    ) -> None:
        super().__init__([{"params": []}], {})
        # The same objects, for a scheduler that was made for the original.
        self.param_groups, self.defaults = original.param_groups, original.defaults
        compat.share_step_hooks(original, self)
        self.step_was_skipped = False
        self._original, self._kind = original, type(original)
        self._runtime, self._lineup = runtime, Lineup(runtime, offloads)
        self._scaler = Scaler(loss_scale)
        self._warned: set[str] = set()
        self._refresh()
        self._adopt(state_dicts.cut_whole(original.state, self._lineup))
        self._engine = Engine(original)

    def __getstate__(self) -> NoReturn:
        raise Error(
            "A sharded optimizer is one rank's part of a whole, and cannot be pickled or copied. "
            "Call bucketred.save(path, model, optimizer) on every rank."
        )

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._runtime.handle.await_abort()
        super().zero_grad(set_to_none)

    # Loss scaling.

    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss to call `backward()` on. It is unchanged unless some parameter is in fp16."""
        self._refresh()
        return self._scaler.apply(loss) if self._runtime.scales_loss else loss

    @property
    def loss_scale(self) -> float:
        """What `scale_loss` multiplies by now."""
        return self._scaler.scale if self._runtime.scales_loss else 1.0

    # A step.

    @_compat.not_compiled
    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> torch.Tensor:
        """Clips the gradients of this optimizer's parameters, as torch's function does.

        Returns their norm over all ranks, without the loss scale. Pass `math.inf` only to get it.
        """
        limit, order, problem = _as_number(max_norm), _as_number(norm_type), None
        if not (limit >= 0 and order > 0):
            problem = (
                f"max_norm is {max_norm!r} and norm_type is {norm_type!r}. Pass numbers, the first "
                "not negative and the second positive."
            )
        settings = {"max_norm": limit, "norm_type": order}
        slices, norm = self._gather("clip_grad_norm_()", settings, order, problem)
        if error_if_nonfinite and not math.isfinite(norm):
            raise Error(
                f"The gradients' norm is {norm}, so they cannot be clipped. Skip this step, or "
                "leave out error_if_nonfinite."
            )
        if limit != math.inf and not (factor := limit / (norm + 1e-6)) >= 1:
            for each in slices:
                each.shard.scale(factor)
        is_wide = any(each.parameter.dtype in (torch.float64, torch.complex128) for each in slices)
        device = slices[0].parameter.device if slices else None
        return torch.tensor(norm, dtype=torch.float64 if is_wide else torch.float32, device=device)

    @_compat.not_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Reduces what is not reduced yet, steps, and gives every rank the new weights."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        compat.note_step_for_schedulers(self._original)
        found_inf, grad_scale = self._grad_scalers_findings()
        settings = {"GradScaler's scale": grad_scale, "GradScaler's overflow": found_inf or 0}
        for number, group in enumerate(self.param_groups):
            if isinstance(group.get("lr"), Real):
                settings[f"The learning rate of group {number}"] = float(group["lr"])
        slices, norm = self._gather("step()", settings)

        scaler, has_overflowed = self._scaler, not math.isfinite(norm)
        self.step_was_skipped = has_overflowed or bool(found_inf)
        if found_inf is None and slices and self._runtime.scales_loss:
            self._warn_of_scale(has_overflowed)
        if not self.step_was_skipped:
            for each in slices if grad_scale != 1 else ():
                each.shard.scale(1 / grad_scale)
            self._update(slices)
        if (change := scaler.end_step(has_overflowed)) != 1:
            for each in slices:  # The user may go on accumulating.
                each.shard.scale(change)
        return loss

    def _warn_of_scale(self, has_overflowed: bool) -> None:
        message = None
        if not self._scaler.is_in_use:
            message = (
                "Some parameters are in fp16 and the loss is not scaled, so small gradients round "
                "to zero. Call optimizer.scale_loss(loss).backward()."
            )
        elif has_overflowed and self._scaler.scale <= 1:
            message = (
                "The gradients overflow at the lowest loss scale, so steps are being skipped. Look "
                "for a loss that is not finite, or train in bf16."
            )
        if message and message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=5)

    def _refresh(self) -> None:
        self._lineup.refresh(self.param_groups)
        self._runtime.scales_loss |= any(each.requires_grad for each in self._lineup.fp16)

    def _assemble(self) -> None:
        self._runtime.connected().assemble()
        self._refresh()

    def _gather(
        self,
        call: str,
        settings: dict[str, float],
        order: float | None = None,
        problem: str | None = None,
    ) -> tuple[list[Slice], float]:
        """Meets the other ranks. Returns the slices that have gradients, and their norm. Without an
        `order`, that is only measured if it may have overflowed."""
        self._assemble()
        lineup, scaler = self._lineup, self._scaler
        slices = lineup.with_gradients()
        problem = problem or lineup.find_problem(slices)
        term = 0.0
        if not problem and (order or self._runtime.scales_loss):
            term = norms.term_of([each.shard for each in slices], order or 2)
        reports = agree(lineup, call, slices, Report(settings, scaler.has_scaled, term), problem)

        norm = norms.total_of([report.term for report in reports], order or 2)
        has_scaled = any(report.has_scaled for report in reports)
        if scaler.is_in_use and not has_scaled and norm != 0:
            raise Error(
                "Earlier losses went through optimizer.scale_loss(), and this step's did not. Call "
                "zero_grad(), and pass every loss through it."
            )
        scaler.is_in_use |= has_scaled
        return slices, norm * scaler.unscale

    def _update(self, slices: list[Slice]) -> None:
        handle, unscale = self._runtime.handle, self._scaler.unscale
        errors: list[BaseException] = []

        def step_some(begin: int, end: int) -> None:
            own = [each for each in slices[begin:end] if each.start < each.stop]
            try:
                if own and not errors:
                    self._engine.step(own, self.param_groups, self.state, unscale)
            except BaseException as error:  # The others are gathering, and this rank must too.
                errors.append(error)

        for each in slices:
            each.is_settled = True
        handle.update([each.shard for each in slices], step_some)
        self._engine.end_step()
        failures = meet(handle, "step()", repr(errors[0])[:400] if errors else None)
        if errors:
            raise errors.pop()
        if failed := [rank for rank, failure in enumerate(failures) if failure]:
            raise Error(
                f"The optimizer raised on {_C.name_ranks(failed)} ({failures[failed[0]]}). All "
                "ranks have the same weights, but only some slices have taken this step. Remove "
                "the cause, and load a checkpoint if the run must be exact."
            )

    # State.

    def state_dict(self) -> dict[str, Any]:
        """This rank's part, for this rank of the same model. `bucketred.save` stores all."""
        self._refresh()
        marks = state_dicts.marks_of(self.param_groups, self._lineup, self._scaler)
        return {**super().state_dict(), state_dicts.KEY: marks}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what `state_dict` gave on this rank, or the state of an ordinary optimizer."""
        self._assemble()
        state_dict, problem = compat.before_loading(self, state_dict), None
        try:
            parts = state_dicts.parts_of(state_dict, self.param_groups, self._lineup)
        except ValueError as error:
            problem = str(error)
        problem = problem or self._lineup.find_problem(self._lineup.slices.values())
        meet(self._runtime.handle, "load_state_dict()", problem=problem)
        state_dicts.load_options(state_dict, self.param_groups, self._scaler)
        self._adopt(parts)
        compat.after_loading(self)

    def _parts(self) -> dict[nn.Parameter, Part]:
        """Collective. The tensors are the live ones."""
        self._assemble()
        slices = self._lineup.slices
        problem = self._lineup.find_problem(slices.values())
        meet(self._runtime.handle, "a checkpoint", problem=problem)
        parts = {stray: Part(0, 0, None, {}) for stray in self._lineup.strays}
        for parameter, each in slices.items():
            each.follow_weights()
            master = each.master if each.is_narrow else None
            parts[parameter] = Part(each.start, each.stop, master, self.state.get(parameter, {}))
        return parts

    def _adopt(self, parts: dict[nn.Parameter, Part]) -> None:
        """In place of all state and masters. It may keep the tensors that it is given."""
        self.state.clear()
        for parameter, each in self._lineup.slices.items():
            part = parts.get(parameter) or Part(0, 0, None, {})
            group = self.param_groups[each.group]
            each.adopt_master(part.master)
            each.is_settled = bool(part.state) or each.master is not None
            if part.state and each.start < each.stop:
                counts_there = bool(group.get("fused") or group.get("capturable"))
                self.state[parameter] = each.state_at_home(part.state, counts_there)


def _as_number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan
