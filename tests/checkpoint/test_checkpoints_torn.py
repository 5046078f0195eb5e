"""A save after a step or a load that did not finish."""

import contextlib
import signal

import pytest
import torch
from torch import nn

import bucketred
from support import world
from support.checkpoints import Run, assert_same, shared_path
from support.pool import Pool


class _Layers(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(48, 8), nn.Linear(8, 8))

    def forward(self, x):
        return super().forward(x.flatten()).square().mean()


class _Faulty(torch.optim.SGD):
    """Raises once it has updated as many tensors as `fuse` holds."""

    def __init__(self, module, through_data=False):
        super().__init__(module.parameters(), lr=0.01)
        self.fuse, self._through_data = [], through_data

    @torch.no_grad()
    def step(self, closure=None):
        if closure:
            with torch.enable_grad():
                closure()
        for parameter in self.param_groups[0]["params"]:
            if self.fuse:
                self.fuse[0] -= 1
                if self.fuse[0] < 0:
                    self.fuse.clear()
                    raise torch.OutOfMemoryError("no room")
            (parameter.data if self._through_data else parameter).sub_(parameter.grad, alpha=0.01)


def _run(stage=0, optimizer=_Faulty):
    options = {"elementwise": True} if stage else {}
    return Run(stage, build=_Layers, optimizer=optimizer, **options)


def _backward(run):
    run.optimizer.zero_grad()
    loss = run.model(torch.full([48], 1.0 + world.rank(), device=world.device()))
    getattr(run.optimizer, "scale_loss", lambda loss: loss)(loss).backward()


def _fail(run, after, everywhere=False):
    _backward(run)
    if everywhere or world.is_last():
        getattr(run.optimizer, "_originals", [run.optimizer])[0].fuse.append(after)
    try:
        run.optimizer.step()
    except (torch.OutOfMemoryError, bucketred.Error) as error:
        assert "no room" in str(error)
        return
    assert not world.is_last()


def _assert_refused(run, path, match, *optimizer):
    before = (path / "bucketred.json").read_text()
    with pytest.raises(bucketred.Error, match=f"{match}.*last checkpoint is as it was"):
        bucketred.save(path, run.model, *optimizer)
    assert (path / "bucketred.json").read_text() == before


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 1, 3])
def test_no_rank_saves_after_a_step_that_failed_halfway_on_one_until_a_load(stage):
    with shared_path() as path:
        run = _run(stage).train([0]).save(path, "good")
        good = bucketred.full_state_dict(run.model)
        _fail(run, after=1)
        _assert_refused(run, path, "step of _Faulty stopped halfway", run.optimizer)
        _assert_refused(run, path, "stopped halfway")
        if stage:
            with pytest.raises(bucketred.Error, match="stopped halfway"):
                run.optimizer.state_dict()
        with pytest.raises(ZeroDivisionError):
            run.optimizer.step(lambda: 1 / 0)
        _assert_refused(run, path, "stopped halfway", run.optimizer)
        bucketred.load(path, run.model)
        bucketred.save(path.with_name("weights"), run.model)
        _assert_refused(run, path, "stopped halfway", run.optimizer)
        assert run.load(path) == "good"
        run.save(path)
        assert_same(bucketred.full_state_dict(run.model), good)


def _save_first_in_a_signal_handler(path):
    run = _run().train([0])
    _fail(run, after=1, everywhere=True)
    signal.signal(signal.SIGUSR2, lambda *_: run.save(path, "saved"))
    with pytest.raises(bucketred.Error, match="step of _Faulty stopped halfway"):
        signal.raise_signal(signal.SIGUSR2)
    run.train([1])
    signal.raise_signal(signal.SIGUSR2)
    assert run.load(path) == "saved"


def test_a_first_save_may_be_in_a_signal_handler_and_knows_of_earlier_steps(tmp_path):
    """New processes, since the code of checkpoints is imported on first use."""
    with contextlib.closing(Pool(world.World(2))) as pool:
        pool.run(_save_first_in_a_signal_handler, {"path": tmp_path / "checkpoint"}, "auto")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["a step", "another optimizer", "load_state_dict"])
def test_a_run_that_goes_on_after_a_failed_step_can_be_saved(how):
    with shared_path() as path:
        run = _run().train([0])
        weights, state = run.state()
        _fail(run, after=1, everywhere=True)
        failed = run.optimizer
        if how == "load_state_dict":
            run.module.load_state_dict(weights)
            failed.load_state_dict(state)
        else:
            run.optimizer = failed if how == "a step" else _Faulty(run.module)
            run.train([1])
        assert run.save(path, how).load(path) == how


@pytest.mark.ranks(2)
def test_a_half_step_is_seen_also_in_state_alone_and_through_data():
    def adam(module):
        return torch.optim.Adam(module.parameters(), foreach=True)

    with shared_path() as path, pytest.MonkeyPatch.context() as patch:
        run = _run(optimizer=lambda module: _Faulty(module, through_data=True))
        _fail(run.train([0]).save(path), after=1, everywhere=True)
        _assert_refused(run, path, "stopped halfway", run.optimizer)
        run = _run(optimizer=lambda module: _Faulty(module, through_data=True))
        run.load(path)
        _fail(run, after=1, everywhere=True)
        _assert_refused(run, path, "stopped halfway", run.optimizer)
        run = _run(optimizer=adam).train([0])
        patch.setattr(torch, "_foreach_sqrt", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run.train([1])
        _assert_refused(run, path, "step of Adam stopped halfway", run.optimizer)


class _Twice(_Faulty):
    """Takes its base class's step twice, and may raise in between."""

    stops = False

    def step(self, closure=None):
        super().step(closure)
        if self.stops:
            raise KeyboardInterrupt
        super().step()


@pytest.mark.ranks(2)
def test_a_step_has_not_finished_when_that_of_its_base_class_has():
    _Faulty(nn.Linear(1, 1))  # Torch hooks the step of each class that has had an instance.
    with shared_path() as path:
        run = _run(optimizer=_Twice).train([0]).save(path)
        run.optimizer.stops = True
        with pytest.raises(KeyboardInterrupt):
            run.train([1])
        _assert_refused(run, path, "step of _Twice stopped halfway", run.optimizer)
        run.optimizer.stops = False
        run.train([1]).save(path)


_OPTIMIZERS = {
    "own": _Faulty,
    "fused": lambda module: torch.optim.AdamW(module.parameters(), fused=True),
    "fused SGD": lambda module: torch.optim.SGD(module.parameters(), fused=True),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage, name", [*((0, name) for name in _OPTIMIZERS), (2, "fused")])
def test_a_step_that_failed_before_it_changed_anything_is_no_obstacle(stage, name):
    def closure():
        _backward(run)
        raise KeyboardInterrupt

    with shared_path() as path:
        run = _run(stage, _OPTIMIZERS[name])
        if name == "own":  # Only a step that has finished shows that it moves versions.
            run.train([0])
        for step in range(2):
            with pytest.raises(KeyboardInterrupt):
                run.optimizer.step(closure)
            run.save(path).train([step])
        if name == "own":
            _fail(run, after=0, everywhere=True)
            run.save(path)


@pytest.mark.ranks(2)
def test_a_steps_own_hooks_may_save():
    with shared_path() as path:
        run = _run(optimizer=lambda module: torch.optim.SGD(module.parameters()))
        hooks = run.optimizer.register_step_pre_hook, run.optimizer.register_step_post_hook
        with (
            hooks[0](lambda *_: run.save(path, 0) and None),
            hooks[1](lambda *_: run.save(path, 1)),
        ):
            run.train(range(2))
        assert run.load(path) == 1


@pytest.mark.ranks(2)
def test_a_compiled_step_is_not_taken_for_an_unfinished_one():
    with shared_path() as path:
        run = _run(optimizer=lambda module: torch.optim.SGD(module.parameters()))
        _backward(run)
        torch.compile(run.optimizer.step, backend="eager")()
        assert run.save(path, 1).load(path) == 1


@pytest.mark.ranks(2, least=2)
def test_no_rank_saves_after_one_has_left_out_the_step():
    with shared_path() as path:
        run = _run().train([0]).save(path)
        _backward(run)
        if not world.is_last():
            run.optimizer.step()
        behind = f"rank {world.size() - 1} took 1 optimizer steps where another took 2"
        _assert_refused(run, path, behind, run.optimizer)
        run.load(path)
        run.train([1]).save(path)


@pytest.mark.ranks(2, least=2)
def test_under_local_sgd_a_rank_may_have_skipped_a_step():
    with shared_path() as path:
        run = _run().train([0])
        with pytest.warns(UserWarning, match="no round has seen"):
            for step in range(3):
                with run.model.no_sync():
                    _backward(run)
                if step or not world.is_last():
                    run.optimizer.step()
        again = _run()
        run.save(path)
        again.load(path)
        assert_same(again.module.state_dict(), run.module.state_dict())


@pytest.mark.ranks(2)
def test_a_failure_of_the_second_optimizer_leaves_half_a_step_and_one_of_the_first_does_not():
    with shared_path() as path:
        run = _run()
        first, second = (_Faulty(layer) for layer in run.module)
        for _ in range(2):
            _backward(run)
            first.step()
            bucketred.save(path, run.model, first)
            second.step()
        first.fuse.append(0)
        with pytest.raises(torch.OutOfMemoryError):
            first.step()
        bucketred.save(path, run.model, first)
        _backward(run)
        first.step()
        second.fuse.append(0)
        with pytest.raises(torch.OutOfMemoryError):
            second.step()
        _assert_refused(run, path, "has stepped a part of the model", first)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("part", ["model", "optimizer"])
def test_a_load_that_a_hook_cuts_short_says_so_and_is_not_saved(part):
    def hook(*_):
        if world.is_last():
            raise ValueError("not for me")

    with shared_path() as path:
        run = _run().save(path).train([0])
        owner = run.module[1] if part == "model" else run.optimizer
        with (
            owner.register_load_state_dict_pre_hook(hook),
            pytest.raises(bucketred.Error, match="not for me.*A part of the checkpoint has been"),
        ):
            run.load(path)
        _assert_refused(run, path, f"load stopped halfway through the {part}", run.optimizer)
        run.load(path)
        run.save(path)


@pytest.mark.ranks(2)
def test_an_engine_keeps_its_latest_tag_after_a_step_that_failed_halfway():
    module = _Layers().to(world.device())
    optimizer, config = _Faulty(module), {"train_micro_batch_size_per_gpu": 1}
    engine = bucketred.initialize(model=module, optimizer=optimizer, config=config)[0]
    with shared_path() as path:
        engine.save_checkpoint(path, "good")
        engine.backward(engine(torch.ones(48, device=world.device())))
        optimizer.fuse.append(1)
        with pytest.raises(torch.OutOfMemoryError):
            engine.step()
        with pytest.raises(bucketred.Error, match="stopped halfway"):
            engine.save_checkpoint(path, "torn")
        with pytest.raises(bucketred.Error, match="stopped halfway"):
            engine.save_16bit_model(path)
        assert engine.load_checkpoint(path)[0] == str(path / "good")
        engine.save_checkpoint(path, "again")
