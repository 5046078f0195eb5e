"""The events that a reducer gives to its listeners."""

import gc
import weakref

import pytest
import torch
from torch.optim import SGD

import bucketred
from bucketred._reducer.listener import EVENTS, Listener
from support.models import Boom, Chain, bomb, train

pytestmark = pytest.mark.ranks(2)


def recorder(calls):
    def noting(name):
        return lambda self, reducer, *details: calls.append(name.removeprefix("on_"))

    return type("Recorder", (Listener,), {e.__name__: noting(e.__name__) for e in EVENTS})()


def test_a_listener_hears_each_part_of_a_step_in_order():
    model, calls = bucketred.DDP(Chain()), []
    model._reducer.subscribe(recorder(calls))
    with model.no_sync():
        train(model)
    model.module.extra = torch.nn.Parameter(torch.zeros_like(model.module.layers[0].bias))
    train(model)
    SGD(model.parameters()).step()
    forward = ["forward_begin", "forward_end"]
    local = ["no_sync_change", *forward, "no_sync_change"]
    backward = ["scan", "scan", "roster_change", "round_end"]
    assert calls == [*local, *forward, *backward, "step_begin", "step_end"]

    calls.clear()
    with pytest.raises(Boom):
        train(model, [0, bomb, 1])
    assert calls[-2:] == ["gradients_cleared", "round_end"]


def test_listeners_keep_nothing_alive_until_a_collection():
    gc.disable()
    try:
        model = bucketred.DDP(Chain(), check_replicas_every=1)
        train(model)
        SGD(model.parameters()).step()
        gone = [weakref.ref(each) for each in (model._reducer, *model._reducer.listeners.values())]
        del model
        assert not any(reference() for reference in gone)
    finally:
        gc.enable()
