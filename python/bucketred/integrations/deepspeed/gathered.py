"""Gathers parameters of any number of sharded modules, by DeepSpeed's rules."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

from torch import nn

from bucketred._errors import Error
from bucketred._shard.state import stage3_reducers
from bucketred._shard.unshard import gathering, selection

_contexts: collections.Counter[int] = collections.Counter()  # The open ones, by a parameter's id.


def is_gathered(parameter: nn.Parameter) -> bool:
    return id(parameter) in _contexts


def check_change(changed: gathering.GatheredParam) -> None:
    """DeepSpeed drops any change. That is right for what remains of a change that was taken back,
    as by merging an adapter and unmerging it."""
    if not changed.is_only_rounded():
        raise Error(
            f"{changed.name} was changed inside GatheredParameters without a modifier_rank, and "
            "the change is dropped. To keep it, pass modifier_rank=0, on every rank. Otherwise "
            "change a .clone(), or put the old values back before you leave."
        )


@contextlib.contextmanager
def gathered(
    parameters: Iterable[nn.Parameter],
    source: int | None,
    on_change: Callable[[gathering.GatheredParam], None] = check_change,
) -> Iterator[None]:
    """As `gathering.gather`. Parameters of other modules are left as they are."""
    left = dict.fromkeys(parameters)
    with contextlib.ExitStack() as stack:
        for reducer in stage3_reducers():
            name_of = reducer.tensors.name_of
            named = dict(sorted((name, p) for p in left if (name := name_of(p))))
            if named:
                find = functools.partial(_now_named, reducer.module, named)
                call = "GatheredParameters"
                held = find() if source is None and on_change is check_change else {}
                judge = functools.partial(_keep_if_unloaded, reducer.module, held, on_change)
                stack.enter_context(gathering.gather(reducer, named, find, source, call, judge))
            for parameter in named.values():
                del left[parameter]
                _contexts[id(parameter)] += 1
            stack.callback(_leave, list(named.values()))
        yield


def _keep_if_unloaded(
    module: nn.Module,
    held: gathering.Named,
    otherwise: Callable[[gathering.GatheredParam], None],
    changed: gathering.GatheredParam,
) -> None:
    """Scripts merge an adapter, unload it and save, all without a modifier_rank. The merged values
    are then all that is left of the adapter, so they stay, whole on each rank that has them."""
    if held.get(changed.name) is changed.parameter and not _now_named(module, [changed.name]):
        changed.stays_whole = True
    else:
        otherwise(changed)


def _leave(parameters: list[nn.Parameter]) -> None:
    for key in map(id, parameters):
        _contexts[key] -= 1
        if not _contexts[key]:
            del _contexts[key]


def _now_named(module: nn.Module, names: Iterable[str]) -> gathering.Named:
    found = {name: selection.find(module, name) for name in names}
    return {name: each for name, each in found.items() if isinstance(each, nn.Parameter)}
