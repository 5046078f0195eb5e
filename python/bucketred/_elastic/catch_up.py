"""Brings a rank up to date that has called `abort_step()` after its backward had finished.

[Note: catching up]
By the time that call's void round reaches the others, they have stepped, which cannot be undone.
1. The caller sets a word in the ledger, so all ranks compare how far each has come since the last
   round.
2. If the others are in their next step, they void one more round. It pairs with the next step of
   the rank that is behind, so all skip the same step, and their loops stay in sync. If the others
   are in a checkpoint or between two steps of `steps()`, they retry that call, and no step is lost.
3. All are then at the same line of the script. The rank that is behind takes the weights, and the
   state of optimizers and schedulers, from one that has stepped.
"""

import ast
import contextlib
import gc
import linecache
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple, TypeVar

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from bucketred import _C, _compat
from bucketred._comm.agreement import agree
from bucketred._diagnostics.digests import digests_of
from bucketred._errors import Error, MismatchError, PeerLost, StepAborted
from bucketred._reducer import optimizer_steps
from bucketred._reducer.group import ReducerGroup
from bucketred._reducer.optimizer_steps import Steps, parameters_of
from bucketred._reducer.reducer import Reducer, reducers_of

T = TypeVar("T")
_CallStack = list[tuple[str, int]]  # Functions and their lines, from the outermost.

_CALL = "the recovery from abort_step()"
_HAS_SLICES = "Under an inner FSDP, or with DTensors, each rank has its own slices."
_ABORT_WORD = 3  # The word of the payload that says that a rank is in `abort_step()`.
_by_group: "weakref.WeakKeyDictionary[ReducerGroup, CatchUp]" = weakref.WeakKeyDictionary()


class _RankReport(NamedTuple):
    """What a rank has done since the ranks were last in sync."""

    has_aborted: bool
    is_outside_step: bool  # It is in a checkpoint, or between two steps of `steps()`.
    is_after_round: bool  # It has aborted, with no forward since the last round.
    is_in_next_step: bool
    is_half_stepped: bool  # An optimizer has raised halfway.
    progress: list[int]  # The steps that optimizers have taken, and where their schedulers are.
    unapplied: list[str]  # The parameters of no optimizer for which it still had gradients.


class CatchUp:
    """For all wrappers of a group. The user's thread and autograd's call it, never at once."""

    def __init__(self) -> None:
        self._round = -1
        self._counts: list[tuple[Steps, int]] | None = None  # When the ranks were last in sync.
        self._forward: object = None  # The latest forward by then.
        self._unapplied: list[str] | None = None  # While this rank is in `abort_step()`.
        self._is_outside_step = self._must_retry = False
        # The sources of a transfer, the ranks behind, and whether the source is half stepped.
        self._pending: tuple[list[int], list[int], bool] | None = None

    @staticmethod
    def of(group: ReducerGroup) -> "CatchUp":
        return _by_group.setdefault(group, CatchUp())

    def abort_step(self, reducer: Reducer) -> None:
        has_run_forward = reducer.group.latest_forward is not self._forward
        parameters = {} if has_run_forward else _parameters(reducer.group)
        related = _steps_of_optimizers(reducer.group)
        held = {id(parameter) for each in related for parameter in parameters_of(each.optimizer())}
        self._unapplied = [
            name for name, p in parameters.items() if p.grad is not None and id(p) not in held
        ]
        try:
            reducer.set_payload([1], _ABORT_WORD)
            reducer.group.abort_step(reducer.number)
        finally:
            self._unapplied = None
            if reducer.is_open:
                reducer.set_payload([0], _ABORT_WORD)

    def run_outside_step(self, group: ReducerGroup, call: Callable[[], T]) -> T:
        """Makes a collective call between two steps, again if a late `abort_step()` met it."""
        while True:
            self._is_outside_step, self._must_retry = True, False
            try:
                result = call()
            except (MismatchError, StepAborted):
                if self._must_retry:
                    continue
                raise
            finally:
                self._is_outside_step = False
            if not self._must_retry:
                self._transfer_if_pending(group)
                self._note_in_sync(group)
                return result

    def after_round(self, reducer: Reducer, is_void: bool) -> None:
        """Collective. Each of a round's wrappers calls it, and the first call does the work."""
        group = reducer.group
        if (number := group.native.rounds_run()) == self._round:
            return
        self._round, counts, self._counts = number, self._counts, None
        if not is_void:
            self._note_in_sync(group)
        if self._pending:
            self._transfer_if_pending(group)
        elif is_void and any(each.payload()[_ABORT_WORD] for each in reducers_of(group)):
            self._compare(reducer, counts)

    def _note_in_sync(self, group: ReducerGroup) -> None:
        self._counts = [(each, each.finished) for each in optimizer_steps.all_steps()]
        self._forward = group.latest_forward

    def _report(self, group: ReducerGroup, counts: list[tuple[Steps, int]] | None) -> _RankReport:
        has_aborted = self._unapplied is not None
        is_after_round = has_aborted and group.latest_forward is self._forward
        if counts is None:  # A step after a void round changes nothing, and any rank may take it.
            return _RankReport(has_aborted, self._is_outside_step, False, False, False, [0, 0], [])
        before = {id(each): count for each, count in counts}
        related = _steps_of_optimizers(group)
        taken = [each.finished - before.get(id(each), 0) for each in related]
        stepped = [each for each, count in zip(related, taken, strict=True) if count]
        return _RankReport(
            has_aborted,
            self._is_outside_step,
            is_after_round,
            # Of several optimizers, as a GAN has, the one that began last ends the loop's body.
            is_in_next_step=not is_after_round and (not stepped or taken[-1] > 0),
            is_half_stepped=is_after_round and any(each.is_unfinished for each in related),
            progress=[sum(taken), _last_scheduler_epoch(stepped)],
            unapplied=self._unapplied or [],
        )

    def _compare(self, reducer: Reducer, counts: list[tuple[Steps, int]] | None) -> None:
        group = reducer.group
        is_in_join = group.join_sync.is_open
        mine = None if is_in_join and _compat.has_joined() else self._report(group, counts)
        answers = agree(group.native, _CALL, mine)
        reports = {rank: _RankReport(*each) for rank, each in answers.items() if each}
        others = [each for each in reports.values() if not each.has_aborted]
        self._must_retry = bool(others) and all(each.is_outside_step for each in others)
        sources, behind = self._choose_sources(group, reports)
        late = [] if self._must_retry or is_in_join else _late_after_a_whole_step(group, reports)
        sources, behind = [rank for rank in sources if rank not in late], sorted({*behind, *late})
        if not behind:
            return
        self._pending = sources, behind, reports[sources[0]].is_half_stepped
        if self._must_retry:
            return
        if is_in_join or not (late or any(reports[rank].is_in_next_step for rank in sources)):
            self._transfer_if_pending(group)
        elif _rank_in(group) not in behind:
            group.native.abort_step(reducer.number, _C.Cause.waiting)

    def _choose_sources(
        self, group: ReducerGroup, reports: dict[int, _RankReport]
    ) -> tuple[list[int], list[int]]:
        """The ranks that have the newest state, and those that are to take it."""
        aborted = [rank for rank, each in reports.items() if each.has_aborted]
        ranking = {rank: (it.progress, not it.is_half_stepped) for rank, it in reports.items()}
        best = max(ranking.values())
        sources = [rank for rank in reports if ranking[rank] == best]
        sources = sources if best[1] else sources[:1]  # No two half steps are alike.
        if behind := [rank for rank in aborted if rank not in sources]:
            return sources, behind

        # Where the script updates weights by hand, only the weights can tell who has stepped.
        names = {name for each in reports.values() for name in each.unapplied}
        sources = [rank for rank in reports if rank not in aborted]
        if not (names and sources):
            return sources, []
        parameters = _parameters(group)
        mine = digests_of({name: parameters[name] for name in names & parameters.keys()})
        digests = agree(group.native, _CALL, mine)
        theirs = next((digests[rank] for rank in sources if rank in digests), None)
        return sources, [rank for rank in aborted if digests.get(rank, theirs) != theirs]

    def _transfer_if_pending(self, group: ReducerGroup) -> None:
        """Collective. With `min_ranks`, it starts again after a loss."""
        if self._pending is None:
            return
        (sources, behind, is_half_stepped), self._pending = self._pending, None
        # The collector may have freed a dropped wrapper on some ranks only.
        own = _unsharded(group)
        present = agree(group.native, _CALL, list(own))
        reducers = [own[n] for n in sorted(own) if all(n in each for each in present.values())]
        while behind := [each for each in behind if each in present]:
            source = next((each for each in sources if each in present), None)
            if source is None:  # Those that had stepped are lost.
                sources = [source := behind.pop(0)]
            is_done, problem = False, None
            try:
                if any(reducer.tensors.has_slices for reducer in reducers):
                    raise Error(_HAS_SLICES)
                transfer(group, source, behind, reducers)
                for each in _steps_of_optimizers(group) if _rank_in(group) in behind else ():
                    each.is_unfinished &= is_half_stepped
                is_done = True
            except PeerLost:
                if not group.membership.survives_loss:
                    raise
            except Exception as error:
                problem = Error(
                    f"{_C.name_ranks(behind).capitalize()} called abort_step() after a finished "
                    "backward, and cannot take the state of those that have stepped since, so the "
                    f"weights differ. Load a checkpoint on every rank. {error}"
                )
            present = agree(group.native, _CALL, is_done, problem=problem)
            behind = [each for each in behind if not present.get(each)]


def _unsharded(group: ReducerGroup) -> dict[int, Reducer]:
    return {each.number: each for each in reducers_of(group) if not each.settings.stage}


def _parameters(group: ReducerGroup) -> dict[str, Tensor]:
    reducers = _unsharded(group).items()
    return {f"{n}.{name}": p for n, r in reducers for name, p in r.tensors.replicated.items()}


def _late_after_a_whole_step(group: ReducerGroup, reports: dict[int, _RankReport]) -> list[int]:
    """The ranks whose error came at the end of the step before the one that the others are in."""
    others = [rank for rank, each in reports.items() if not each.has_aborted]
    if not (others and reports[others[0]].progress[0]):
        return []
    progress = reports[others[0]].progress
    unsure = [r for r, each in reports.items() if each.is_after_round and each.progress == progress]
    if not unsure:
        return []
    rank, error = _rank_in(group), sys.exc_info()[1]
    stack = _script_stack() if rank == others[0] else None
    theirs = agree(group.native, _CALL, stack).get(others[0])
    is_late = rank in unsure and theirs and error and _has_moved_on(theirs, error)
    return [rank for rank, each in agree(group.native, _CALL, bool(is_late)).items() if each]


def _script_stack() -> _CallStack:
    """On a GPU, autograd's thread calls it, while the script's thread waits in `backward()`."""
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = [*traceback.walk_stack(sys._getframe()), *traceback.walk_stack(main)]
    return [(_name_of(frame), line) for frame, line in reversed(frames)]


def _has_moved_on(other: _CallStack, error: BaseException) -> bool:
    """Whether the rank with that stack is already in the loop's next iteration.

    When a step is complete, its logging and the next step's loading leave the same state behind.
    But if this rank has failed at a later line of the loop's body, the other has moved on. False
    where it cannot tell: without the source, or with a loop inside the `try`.
    """
    failed = list(traceback.walk_tb(error.__traceback__))
    names = [name for name, _ in other]
    if not failed or _name_of(failed[0][0]) not in names:
        return False
    theirs = other[names.index(_name_of(failed[0][0])) :]
    for (frame, line), (name, their_line) in zip(failed, theirs, strict=False):
        if name != _name_of(frame) or _may_loop(frame, [line, their_line]):
            return False
        if line != their_line:
            return line > their_line
    return False


def _name_of(frame: FrameType) -> str:
    """Another host may keep the file in another folder."""
    return f"{frame.f_code.co_name}:{frame.f_code.co_firstlineno}"


def _may_loop(frame: FrameType, lines: list[int]) -> bool:
    """Whether a loop around these lines is closer to them than any `try` or function."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except (SyntaxError, ValueError):  # It has been edited since.
        return True
    around = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.For | ast.While | ast.Try | ast.FunctionDef)
        if all(node.lineno <= line <= (node.end_lineno or 0) for line in lines)
    ]
    return not around or isinstance(around[-1], ast.For | ast.While)


def transfer(
    group: ReducerGroup,
    source: int,
    behind: list[int],
    reducers: list[Reducer],
    with_modules: bool = True,
) -> None:
    """All ranks call it. It waits only on those that it names, and only those behind can fail."""
    rank, ranks = _rank_in(group), [source, *behind]
    if not behind or rank not in ranks:
        return
    from bucketred._elastic.transfer.state import HostChannel, TrainingState  # On first use.

    communicators, peers = group.membership.connect_among("catch-up", ranks)
    with contextlib.ExitStack() as stack:
        for reducer in reducers:
            stack.enter_context(reducer.uncast())
        state = TrainingState([reducer.tensors for reducer in reducers], with_modules=with_modules)
        channel = HostChannel(communicators)
        state.send(channel, peers[1:]) if rank == source else state.receive(channel, peers[0])


def _rank_in(group: ReducerGroup) -> int:
    """This rank, as `agree` names it."""
    return group.membership.label_of(group.mesh.global_rank)


def _steps_of_optimizers(group: ReducerGroup) -> list[Steps]:
    """Of those that hold a wrapper's parameters. Any other may be this rank's own."""
    ours = {id(p) for reducer in reducers_of(group) for p in reducer.module.parameters()}
    everyone = optimizer_steps.all_steps()
    return [s for s in everyone if not ours.isdisjoint(map(id, parameters_of(s.optimizer())))]


def _last_scheduler_epoch(stepped: list[Steps]) -> int:
    """It searches the heap: an optimizer has no reference to its scheduler, and torch has no hook
    for a scheduler's steps."""
    optimizers = [each for steps in stepped if (each := steps.optimizer())]
    driven = {id(each) for each in optimizers if "initial_lr" in each.param_groups[0]}
    live = gc.get_objects() if driven else []
    schedulers = (vars(each) for each in live if issubclass(type(each), LRScheduler))
    ours = (each for each in schedulers if id(each.get("optimizer")) in driven)
    return int(max((each.get("last_epoch", 0) for each in ours), default=0))
