"""The optimizer that `shard` returns."""

import copy
import functools
import math
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import nn, optim

from bucketred import _compat
from bucketred._comm.agreement import Problem
from bucketred._compat import optimizers as compat
from bucketred._compat import other_optimizers
from bucketred._errors import Error, MismatchError
from bucketred._reducer.listener import Listener
from bucketred._reducer.reducer import Reducer
from bucketred._shard import norms, offloading, settling, state_dicts
from bucketred._shard.agreement import StepReport, compare_step, compare_uses
from bucketred._shard.extras import Extras
from bucketred._shard.local_optimizer import LocalOptimizer, refuse_use
from bucketred._shard.members import Members
from bucketred._shard.optimizer_list import members_of
from bucketred._shard.owned_param import OwnedParam, OwnedState, ParamTable
from bucketred._shard.progress import Progress
from bucketred._shard.savable import ShardedSaveCheck
from bucketred._shard.scaled_backward import ScaleGroup
from bucketred._shard.scaler import Scaler
from bucketred._shard.state import ShardState
from bucketred._shard.traits import MODES, Traits
from bucketred._shard.updater import Updater


class ShardedOptimizer(optim.Optimizer, compat.StepsForGradScaler):
    """Each rank keeps the state of a part of the model, and steps that part: a slice of every
    parameter, or some whole ones if the user's optimizer needs that.

    `param_groups` holds the module's own parameters, and `state` this rank's part. `step`,
    `clip_grad_norm_` and `load_state_dict` are collective, and so are a schedule-free optimizer's
    `train` and `eval` when they change its mode. Call them from one thread.
    """

    __module__ = "bucketred"
    step_was_skipped = False  # Whether the last `step` found an overflow.

    def __init__(
        self,
        originals: Sequence[optim.Optimizer],
        traits: Sequence[Traits],
        reducer: Reducer,
        offloads: bool,
        loss_scale: float,
    ) -> None:
        super().__init__([{"params": []}], {})
        self._originals, self._reducer = list(originals), reducer
        self._local = local = Members(originals, traits)
        # The same objects, for a scheduler that was made for an original.
        self.param_groups, self.defaults = originals[0].param_groups, originals[0].defaults
        if len(originals) == 1:
            compat.share_step_hooks(originals[0], self)
        else:
            self.param_groups = [group for each in originals for group in each.param_groups]
            common = set.intersection(*(set(each.defaults) for each in originals))
            self.defaults = {key: value for key, value in self.defaults.items() if key in common}
            self.register_step_pre_hook(local.run_pre_hooks)
            self.register_step_post_hook(local.run_post_hooks)
        self._table = ParamTable(reducer, local.needs_whole_tensors, offloads)
        self._updater = Updater(self._table, local)
        self._sharding = reducer.listener(ShardState)
        self._scale_group = ScaleGroup(reducer, Scaler(loss_scale))
        self._sharding.norms.scale_group = weakref.ref(self._scale_group)
        self._progress = Progress(reducer)
        self._activities: list[int] = []  # By rank, as of the last step or clip.
        self._warned: set[str] = set()
        self._stored = threading.Event()  # Set once a `state_dict()` has been pickled.
        self._mode: str | None = None  # The last of `train` and `eval` to be called.
        self._take_state()
        for member in local.members:
            self._claim(member)
        self._extras = Extras(local.members)
        self._save_check = ShardedSaveCheck(self._table, local, self._extras)

    def _take_state(self) -> None:
        """Collective."""
        owned = self._refresh()
        states = {p: each.state[p] for each in self._originals for p in owned if p in each.state}
        self._give_homes([owned[p] for p, state in states.items() if state], "bucketred.shard(...)")
        for parameter, state in states.items():
            if owned[parameter].region.numel:
                states[parameter] = owned[parameter].cast_state(state, parameter.dtype)
        self._load_states(state_dicts.cut_whole(states, self._table))

    def _claim(self, member: LocalOptimizer) -> None:
        """What the user still calls on an original is refused, or comes here."""
        member.claim()
        original, reference = member.original, weakref.ref(self)

        def forward(method: Callable[..., None], *bound: Any) -> Callable[..., None]:
            return lambda *args, **more: method(reference() or refuse_use(), *bound, *args, **more)

        for mode in (mode for mode in MODES if callable(getattr(type(original), mode, None))):
            vars(self)[mode] = vars(original)[mode] = forward(ShardedOptimizer._set_mode, mode)
        if len(self._originals) > 1:
            number = self._local.members.index(member)
            vars(original)["add_param_group"] = forward(ShardedOptimizer._add_group, number)
        elif other_optimizers.is_adafactor(original):
            other_optimizers.lend_schedule(original, self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Of several optimizers, the group goes to the last that suits its parameters and knows
        the most of its options. To choose one, call that one's `add_param_group`."""
        if "_local" in vars(self):
            self._local.add_group(param_group, self.param_groups, None)
        else:  # Torch's constructor calls it.
            super().add_param_group(param_group)

    def _add_group(self, member: int, param_group: dict[str, Any]) -> None:
        self._local.add_group(param_group, self.param_groups, self._local.members[member])

    def __getstate__(self) -> NoReturn:
        raise Error(
            "A sharded optimizer is one rank's part of a whole, and cannot be pickled or copied. "
            "Call bucketred.save(path, model, optimizer) on every rank."
        )

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._reducer.await_abort()
        if not self._sharding.has_engine:  # An engine may keep its gradients.
            self._scale_group.checks.clear()
        super().zero_grad(set_to_none)

    # Loss scaling.

    @_compat.not_compiled
    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss to call `backward()` on, so that small gradients survive in fp16."""
        return self._scale_group.scale_loss(loss)

    @property
    def _scaler(self) -> Scaler:
        return self._scale_group.scaler

    @property
    def loss_scale(self) -> float:
        """What `scale_loss` multiplies by now."""
        return self._scaler.scale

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
        owned, norm = self._prepare("clip_grad_norm_()", settings, order, problem)
        if error_if_nonfinite and not math.isfinite(norm):
            raise Error(
                f"The gradients' norm is {norm}, so they cannot be clipped. Skip this step, or "
                "leave out error_if_nonfinite."
            )
        if limit != math.inf and not (factor := limit / (norm + 1e-6)) >= 1:
            for each in owned:
                each.shard.scale(factor)
        is_wide = any(each.parameter.dtype in (torch.float64, torch.complex128) for each in owned)
        device = owned[0].parameter.device if owned else None
        return torch.tensor(norm, dtype=torch.float64 if is_wide else torch.float32, device=device)

    @_compat.not_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Reduces what is not reduced yet, steps, and gives every rank the new weights."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for original in self._originals:
            compat.note_step_for_schedulers(original)
        found_inf, grad_scale = self._grad_scalers_findings()
        settings = {"GradScaler's scale": grad_scale, "GradScaler's overflow": found_inf or 0}
        problem = self._problem_with_writing("step()")
        problem = problem or self._save_check.problem_with(self.param_groups)
        try:
            self._local.begin("step", self.param_groups)
        except Exception as error:  # As a schedule-free optimizer raises outside `train()`.
            problem = error
        try:
            owned, norm = self._prepare("step()", settings, None, problem)
        finally:
            del problem  # Its traceback holds this frame.
        self._reducer.emit(Listener.on_sharded_step)

        scaler, has_overflowed = self._scaler, not math.isfinite(norm)
        self.step_was_skipped = has_overflowed or bool(found_inf)
        if found_inf is None and self._sharding.may_overflow:
            self._warn_of_scale(owned, has_overflowed)
        if not self.step_was_skipped:
            for each in owned if grad_scale != 1 else ():
                each.shard.scale(1 / grad_scale)
            if any(each.is_whole and not each.is_settled for each in owned):
                self._give_homes(owned, "step()")
            with self._save_check.watching(owned, self.param_groups, self.state):
                self._updater.run(owned, self.state, "step()", scaler.unscale)
        can_recover = (scaler.is_in_use and scaler.can_fall) or found_inf is not None
        if (change := scaler.end_step(has_overflowed)) != 1:
            for each in owned:  # The user may go on accumulating.
                each.shard.scale(change)
        self._scale_group.end_step()
        if self.step_was_skipped:
            self._progress.end_overflow(can_recover)
        elif owned:
            self._progress.end_update()
        else:
            self._progress.end_empty_step(self._activities)
        return loss

    def _problem_with_writing(self, call: str) -> Problem:
        if self._sharding.unsharder and self._sharding.gatherings:
            return f"{call} is inside model.gathered(). Leave that context first."
        return None

    @_compat.not_compiled
    def _set_mode(self, mode: str) -> None:
        """`train()` or `eval()`. Trainers call them for each batch, of which ranks may have
        different numbers, so they are collective only when the mode changes."""
        members = self._local.begin(mode, self.param_groups)
        is_unsure = self._mode != mode and any(each.traits.is_vouched for each in members)
        if not (is_unsure or any(each.counters.rehearsed for each in members)):
            return
        offloading.reload(self._reducer)
        call, groups = f"optimizer.{mode}()", self.param_groups
        owned = list(self._assemble().values())
        owned = [each for each in owned if self._local.member_of(groups[each.group]) in members]
        mine = sum(1 << each.index for each in owned if self.state.get(each.parameter))
        for unshard_cache in self._updater.caches_of(owned):
            unshard_cache.begin_writing()
        problem = self._problem_with_writing(call) or self._table.find_problem(owned)
        masks = set(self._reducer.agree(call, hex(mine), problem))
        stepped = functools.reduce(int.__or__, (int(mask, 16) for mask in masks))
        owned, was_half_done = [e for e in owned if stepped >> e.index & 1], self._is_half_stepped
        self._updater.run(owned, self.state, call, None)
        self._mode, self._updater.is_half_done = mode, was_half_done

    def _warn_of_scale(self, owned: list[OwnedParam], has_overflowed: bool) -> None:
        if self._scaler.is_in_use:
            if has_overflowed and self._scaler.scale <= 1:
                self._warn_once(
                    "The gradients overflow at the lowest loss scale, so steps are being skipped. "
                    "Look for a loss that is not finite, or train in bf16."
                )
        elif has_overflowed or any(each.parameter.dtype == torch.float16 for each in owned):
            self._warn_once(
                "Gradients pass through fp16 and the loss is not scaled, so small ones round to "
                "zero, and a step that overflows is skipped. Call "
                "optimizer.scale_loss(loss).backward()."
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=3)

    def _refresh(self) -> dict[nn.Parameter, OwnedParam]:
        if self._table.refresh(self.param_groups):
            self._sharding.may_overflow |= self._sharding.has_fp16()
        return self._table.owned

    def _assemble(self) -> dict[nn.Parameter, OwnedParam]:
        self._sharding.norms.check_gradients()
        self._reducer.connected().assemble()
        return self._refresh()

    def _prepare(
        self, call: str, settings: dict[str, float], order: float | None, problem: Problem
    ) -> tuple[list[OwnedParam], float]:
        """Collective. Returns the parameters that have gradients, and their norm. A step gives no
        `order`, and has the norm measured only if it may have overflowed."""
        self._assemble()
        table, scaler, scale_group = self._table, self._scaler, self._scale_group
        owned = [each for each in table.owned.values() if each.shard.is_in_grad()]
        problem = problem or table.find_problem(owned)
        term = None
        if not problem and (order or self._sharding.may_overflow):
            try:
                term = norms.term_of([each.shard for each in owned], order or 2)
            except torch.OutOfMemoryError as error:
                problem = error
        if order is None:
            for unshard_cache in self._updater.caches_of(owned):
                unshard_cache.begin_writing()
        mine = StepReport(
            settings,
            scaler.has_scaled,
            scale_group.has_unscaled,
            scale_group.has_overflowed_elsewhere(),
            self._progress.activity(),
            self._sharding.gradient_factors,
            self._stored.is_set(),
            term,
        )
        reports = compare_step(table, self.param_groups, call, owned, mine, problem)
        terms = [report.term for report in reports if report.term is not None]
        if 0 < len(terms) < len(reports):  # A rank without a batch has not seen a scaled loss yet.
            self._sharding.may_overflow = True
            return self._prepare(call, settings, order, None)

        self._sharding.gradient_factors = 0.0
        self._stored.clear()
        norm = norms.total_of(terms, order or 2)
        has_scaled = any(report.has_scaled for report in reports)
        if scaler.is_in_use and not has_scaled and norm != 0:
            raise Error(
                "Earlier losses went through optimizer.scale_loss(), and this step's did not. Call "
                "zero_grad(), and pass every loss through it."
            )
        if has_scaled and len({report.has_unscaled for report in reports}) > 1:
            scale_group.end_step()
            scaler.is_in_use = True
            raise MismatchError(
                "In the first step with a loss scale, only some ranks have also run a backward "
                "without it. Call zero_grad(), and pass every loss through optimizer.scale_loss()."
            )
        compare_uses(reports)
        scaler.is_in_use |= has_scaled
        self._activities = [report.activity for report in reports]
        if any(report.has_overflowed_elsewhere for report in reports):
            norm = math.inf  # Only this optimizer can lower the scale that has caused it.
        return owned, norm * scaler.unscale

    def _give_homes(self, owned: Iterable[OwnedParam], call: str, settles: bool = True) -> None:
        """Collective, ahead of state for whole tensors, or only of masters if not `settles`."""
        if self._local.has_whole:
            groups = self.param_groups
            settling.give_homes(self._table, self._local, groups, self.state, owned, call, settles)

    @property
    def _is_half_stepped(self) -> bool:
        return self._updater.is_half_done

    # State.

    def state_dict(self) -> dict[str, Any]:
        """This rank's part, for this rank of the same model. `bucketred.save` stores all."""
        if self._is_half_stepped:
            raise Error(
                "The optimizer's latest step stopped halfway, so only a part of its state has "
                "taken it. Keep the last checkpoint, and load that one."
            )
        self._refresh()
        if self._reducer.process_group.size() > 1:
            self._warn_once(
                "A sharded optimizer's state_dict() holds only this rank's slices. Keep one for "
                "every rank, or call bucketred.save(path, model, optimizer) on every rank."
            )
        info = state_dicts.shard_info(self.param_groups, self._table, self._scaler.state_dict())
        whole = super().state_dict()
        if self._extras.exist:
            extras = self._extras.describe()
            whole = {**extras["custom"], **whole, "state": extras["loose"] | whole["state"]}
            info["attributes"] = extras["attributes"]
        return {**whole, state_dicts.KEY: state_dicts.WatchedDict(info, self._stored)}

    @torch.inference_mode(False)
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what `state_dict` gave on this rank, or the state of an ordinary optimizer."""
        self._assemble()
        self._stored.clear()  # If it has only one rank's, this call says so.
        state_dict, problem = compat.before_loading(self, state_dict), None
        try:
            parsed = state_dicts.Parsed(state_dict, self.param_groups, self._table)
            load_extras = self._extras.prepare(parsed.extras)
        except ValueError as error:
            problem = str(error)
        problem = problem or self._table.find_problem(self._table.owned.values())
        homes = None if problem else [len(parsed.homeless), *parsed.homes.values()]
        if any(each != homes for each in self._reducer.agree(state_dicts.CALL, homes, problem)):
            raise MismatchError(
                "The ranks' state dicts are of different runs or steps. Load on each rank the one "
                "that it saved, or the same ordinary one on all."
            )
        self._give_homes(parsed.homeless, state_dicts.CALL)
        states = parsed.states()
        for each, home in parsed.homes.items():
            each.move_home(home)
        load_extras()
        # In place, because the original optimizer's schedulers hold the same groups.
        for group, options in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update(copy.deepcopy({key: options[key] for key in options if key != "params"}))
        if state_dicts.KEY in state_dict:
            self._scaler.load_state_dict(state_dict[state_dicts.KEY]["scaler"])
        self._load_states(states)
        compat.after_loading(self)

    def _prepare_checkpoint(self) -> dict[nn.Parameter, OwnedParam]:
        """Collective."""
        owned = self._assemble()
        self._reducer.agree("a checkpoint", problem=self._table.find_problem(owned.values()))
        self._updater.note_edits("a checkpoint")
        return owned

    def _load_states(self, states: dict[nn.Parameter, OwnedState]) -> None:
        """In place of all state and masters. It may keep the tensors that it is given."""
        self.state.clear()
        for parameter, each in self._table.owned.items():
            master, state = states.get(parameter, (None, {}))
            each.load_master(master)
            each.has_state = bool(state) or each.master is not None
            if state and each.region.numel:
                group = self.param_groups[each.group]
                counts_on_device = bool(group.get("fused") or group.get("capturable"))
                is_vouched = self._local.member_of(group).traits.is_vouched
                self.state[parameter] = each.place_state(state, counts_on_device, is_vouched)
        self._updater.is_half_done, self._mode = False, None


def originals_of(optimizer: optim.Optimizer) -> list[optim.Optimizer]:
    """The user's own."""
    if isinstance(optimizer, ShardedOptimizer):
        return optimizer._originals
    return members_of(optimizer)


def kind_of(optimizer: optim.Optimizer) -> str:
    """The name of the user's class, or of several."""
    return "+".join(type(each).__name__ for each in originals_of(optimizer))


def _as_number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan
