"""Gives a stock wrapper our reducer."""

from typing import TypeVar

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from bucketred import _compat
from bucketred._ddp import comm_hooks, copies, stock_hook, stock_shards
from bucketred._ddp.wrapper import DDP
from bucketred._errors import Error
from bucketred._reducer.group import ReducerGroup

M = TypeVar("M", bound=nn.Module)


def attach(ddp: M) -> M:
    """Turns a stock `DistributedDataParallel` into a `bucketred.DDP`, in place, and returns it.

    It keeps its options, its comm hook, its weights and its gradients, and a subclass keeps its
    overrides. Call it on every rank, between steps. If it raises, the wrapper is as it was.
    """
    stock = _compat.uncompiled(ddp)
    if isinstance(stock, DDP):
        return ddp
    if not isinstance(stock, DistributedDataParallel):
        raise TypeError(
            f"bucketred.attach takes a DistributedDataParallel, not a {type(stock).__name__}. "
            "Wrap a plain module with bucketred.DDP(module)."
        )
    if _compat.has_join_context(stock):
        raise Error(
            "A join() context of this wrapper exists, and is made for stock's reducer. Call attach "
            "before join(), or once that context has been left and dropped."
        )
    if _compat.awaits_finalization(stock):
        raise Error(
            "This wrapper has begun a step that finalize_backward() has yet to end. Call attach "
            "after that."
        )
    if _compat.zero_knows_the_buckets(stock):
        raise Error(
            "ZeroRedundancyOptimizer's comm hook has noted stock's buckets, and cannot follow "
            "others. Call attach before the first step."
        )
    if _compat.delays_outside_its_module(stock):
        raise Error(
            "delay_all_reduce_named_params or param_to_hook_all_reduce has a parameter that is not "
            "the module's. Wrap a module that contains it."
        )

    # All that can fail happens on a scratch object, whose attributes the wrapper then takes.
    scratch = object.__new__(DDP)
    vars(scratch).update(copies.from_stock(vars(stock)))
    if name := _compat.builtin_comm_hook_of(stock):
        state, hook = comm_hooks.builtin(name, stock.process_group)
        _compat.comm_hooks_of(scratch).append((hook, state))
    for _, state in _compat.comm_hooks_of(scratch):
        scratch._transport = stock_hook.transport_of(state)
    stock_shards.check_intact(stock.module, stock.process_group, scratch.parameters_to_ignore)
    _compat.leave_low_precision(stock)
    reducer = scratch._make_reducer(is_from_stock=True)
    reducer.connect(ReducerGroup.of(stock.process_group, stock.device), sync_shards=True)

    _compat.retire_reducer(stock)
    for _, state in _compat.comm_hooks_of(stock):
        stock_hook.disconnect(state)
    vars(stock).clear()
    vars(stock).update(vars(scratch))
    theirs = type(stock)
    stock.__class__ = DDP if theirs is DistributedDataParallel else copies.combined(theirs, DDP)
    DDP._install(stock, reducer)  # type: ignore[arg-type]
    return ddp


attach.__module__ = "bucketred"
