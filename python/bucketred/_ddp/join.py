"""A wrapper's part in torch's `Join`, the context for uneven inputs. See [Note: join sync]."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.algorithms.join import Join, JoinHook
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from bucketred import _C, _compat
from bucketred._diagnostics.drift import DriftCheck
from bucketred._elastic.catch_up import transfer
from bucketred._errors import Error, PeerLost, StepAborted
from bucketred._reducer import optimizer_steps
from bucketred._reducer.join_sync import JoinContext
from bucketred._reducer.reducer import Reducer, reducers_of


class WrapperJoinHook(JoinHook):
    """One round covers all wrappers, so the first hook of a context, its leader, runs the rounds
    of a joined rank for all. The user's thread calls it."""

    def __init__(
        self, wrapper: DistributedDataParallel, reducer: Reducer, divides_by_all: bool
    ) -> None:
        self._wrapper, self._reducer, self._divides_by_all = wrapper, reducer, divides_by_all
        self._is_inside = False
        self._our_hooks: list[WrapperJoinHook] = []  # For the leader, which is one of them.
        self._is_leader = self._was_void = self._steps_when_joined = False
        self._writes = 0  # The sum of the weights' versions, as the context began.
        self._saved_gradients: list[tuple[torch.Tensor, torch.Tensor | None]] | None = None
        context: Any = _compat.join_under_construction()
        if context is not None and not isinstance(context, _ReportingJoin):
            context.__class__ = _reporting(context.__class__)

    @contextlib.contextmanager
    def inside(self, hooks: list[JoinHook]) -> Iterator[None]:
        """Spans one use of the context that has these hooks."""
        config = _compat.join_config(self._wrapper)
        ours = [hook for hook in hooks if isinstance(hook, WrapperJoinHook)]
        with contextlib.ExitStack() as stack:
            if config.enable:
                reducer, self._is_inside = self._reducer.connected(), True
                stack.callback(self._leave)
                self._writes, self._is_leader = self._count_writes(), self is ours[0]
            if config.enable and self._is_leader:
                self._our_hooks, zeros = ours, list(filter(_compat.is_zero_join_hook, hooks))
                act_once_a_round = len(ours) + len(zeros) == len(hooks)
                context = JoinContext(
                    functools.partial(Join.notify_join_context, self._wrapper),
                    self._divides_by_all,
                    config.throw_on_early_termination,
                    None if act_once_a_round else reducer.number,
                )
                reducer.group.join_sync.open(context, self._wrapper.process_group.size())
                stack.callback(reducer.group.join_sync.close)
                for hook in zeros:
                    self._steps_when_joined = True
                    vars(hook)["main_hook"] = functools.partial(self._unless_void, hook.main_hook)
                    stack.callback(vars(hook).pop, "main_hook")
            yield

    def _unless_void(self, step: Callable[[], None]) -> None:
        """The other ranks do not step their optimizer after a void round."""
        if not self._was_void:
            step()

    def main_hook(self) -> None:
        group, self._was_void = self._entered().group, False
        if self._is_leader and (join_status := group.join_sync.answer_as_joined()):
            if self._saved_gradients is None:
                parameters = {p: None for r in reducers_of(group) for p in r.module.parameters()}
                self._saved_gradients = [(p, _copied_out_of_bucket(p.grad)) for p in parameters]
            try:
                group.native.serve(join_status)
            except StepAborted:  # Only the ranks that are still training raise it.
                self._was_void = True

    def post_hook(self, is_last_joiner: bool) -> None:
        reducer = self._entered()
        source = (newest := reducer.group.join_sync.last_joiners())[0]
        _compat.note_authoritative_rank(self._wrapper, source)
        # A compiled step runs no hooks. The search for optimizers is too slow to make in vain.
        has_stepped = _compat.has_compiled() and self._writes != self._count_writes()
        reducer.sync_values(source, slice_sources=newest)
        if not self._is_leader:
            return
        has_stepped |= any(steps.finished for steps in optimizer_steps.all_steps())
        has_served = self._saved_gradients is not None
        answers = reducer.agree("the end of join()", [has_served, has_stepped])
        behind = [rank for rank, (is_behind, _) in enumerate(answers) if is_behind]
        for hook in self._our_hooks:
            hook._reducer.listener(DriftCheck).has_left_ranks_behind |= bool(behind)
        if behind and answers[source][1] and not self._steps_when_joined:
            self._catch_up(reducer, source, behind)

    def _count_writes(self) -> int:
        named = self._entered().tensors.replicated
        return sum(_compat.version_of(each) for each in named.values() if not is_lazy(each))

    def _catch_up(self, reducer: Reducer, source: int, behind: list[int]) -> None:
        """With the same weights but an older momentum or schedule, a rank would drift off."""
        reducers = [hook._entered() for hook in self._our_hooks]
        if any(each.tensors.has_slices for each in reducers):  # Their state is each rank's own.
            return
        try:
            transfer(reducer.group, source, behind, reducers, with_modules=False)
        except PeerLost:
            raise
        except Error:  # The optimizers do not match. The drift check says whether that matters.
            pass

    def _entered(self) -> Reducer:
        if not self._is_inside:
            raise Error("This hook works only inside `with model.join():` or `with Join([...]):`.")
        return self._reducer

    def _leave(self) -> None:
        """Restores a joined rank's gradients: the means since were only for ZeRO's join hook."""
        for parameter, gradient in self._saved_gradients or []:
            parameter.grad = gradient
        self._is_inside, self._saved_gradients, self._our_hooks = False, None, []


def _copied_out_of_bucket(gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is not None and _C.is_bucket_view(gradient):
        gradient.data = gradient.detach().clone()
    return gradient


class _ReportingJoin(Join):
    """Torch's context tells its hooks neither that it begins, nor that it has ended in an error,
    so stock DDP goes on with its collectives in forward for ever. This one tells ours."""

    def __enter__(self) -> Any:
        hooks = _compat.join_hooks_of(self)
        with contextlib.ExitStack() as stack:
            for hook in hooks:
                if isinstance(hook, WrapperJoinHook):
                    stack.enter_context(hook.inside(hooks))
            entered = super().__enter__()
            self._inside = stack.pop_all()
        return entered

    def __exit__(self, *error: Any) -> Any:
        with self._inside:
            return super().__exit__(*error)


@functools.cache
def _reporting(base: Any) -> Any:
    return _ReportingJoin if base is Join else type(base.__name__, (_ReportingJoin, base), {})
