"""Saves that are cut short, and checkpoints that must not load."""

import contextlib
import errno
import functools
import itertools
import json
import os
import pickle
import re
import resource
import shutil
import signal
import sys
import zlib

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import bucketred
from bucketred import export
from bucketred._checkpoint import folder
from support import world
from support.checkpoints import Awkward, Run, assert_same, data_of, on_first, shared_path
from support.pool import Pool

_FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}


@contextlib.contextmanager
def _before_file_operations(path, action):
    """Calls `action` with the name of each operation that this process begins under `path`."""
    is_armed = True

    def hook(event, arguments):
        nonlocal is_armed
        if is_armed and event in _FILE_EVENTS and str(arguments[0]).startswith(str(path)):
            is_armed = False
            try:
                action(event)
            finally:
                is_armed = True

    sys.addaudithook(hook)
    try:
        yield
    finally:
        is_armed = False


@contextlib.contextmanager
def _files_end_at(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


class _Small(nn.Linear):
    def __init__(self):
        super().__init__(48, 9)

    def forward(self, x):
        return super().forward(x.flatten()).square().mean()


def _trained(steps):
    return Run(1, build=_Small).train(range(steps))


@functools.cache
def _weights_after(steps):
    return _trained(steps).module.state_dict()


def _step_of_whole_checkpoint(path):
    """Its weights and its optimizer's state are those of the step that its extra names."""
    run = Run(1, seed=1, build=_Small)
    step = run.load(path)
    assert_same(run.train([step]).module.state_dict(), _weights_after(step + 1))
    return step


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _be_killed_in_a_save(path, victim, moment):
    """A moment is a count of bytes in a file, or an operation and how many of them go before."""
    run = _trained(1).save(path, 1).train([1])
    if world.rank() != victim:
        with pytest.raises(bucketred.PeerLost):
            run.save(path, 2)
    elif isinstance(moment, int):
        signal.signal(signal.SIGXFSZ, lambda *_: _die())
        with _files_end_at(moment):
            run.save(path, 2)
    else:
        count = itertools.count()
        with _before_file_operations(
            path, lambda e: e == moment[0] and next(count) == moment[1] and _die()
        ):
            run.save(path, 2)


def _recover(steps):
    for path, step in steps.items():
        assert _step_of_whole_checkpoint(path) == step, path
        _trained(3).save(path, 3)
        assert len(list(path.iterdir())) == 2, "the next save leaves nothing behind"


def test_a_rank_killed_in_a_save_leaves_a_whole_checkpoint(tmp_path):
    kills = [(0, 3000, 1), (1, 3000, 1), (0, ("os.rename", 1), 1), (0, ("os.rmdir", 0), 2)]
    steps = {}
    for number, (victim, moment, step) in enumerate(kills):
        arguments = {"path": tmp_path / str(number), "victim": victim, "moment": moment}
        Pool(world.World(2)).run(_be_killed_in_a_save, arguments, "auto", dying=(victim,))
        steps[arguments["path"]] = step
    with contextlib.closing(Pool(world.World(2))) as pool:
        pool.run(_recover, {"steps": steps}, "auto")


@pytest.mark.ranks(2)
def test_the_folder_holds_a_whole_checkpoint_between_any_two_file_operations():
    copies = []

    def copy(_):
        if world.rank() == 0:
            copies.append(shutil.copytree(path, path.with_name(f"copy{len(copies)}")))

    with shared_path() as path:
        run = _trained(1).save(path, 1).train([1])
        with _before_file_operations(path, copy):
            run.save(path, 2)
        steps = [_step_of_whole_checkpoint(each) for each in world.gather(copies)[0]]
    assert len(steps) > 15 and steps == sorted(steps) and set(steps) == {1, 2}


@pytest.mark.ranks(2, least=2)
@pytest.mark.parametrize("victim", [0, 1])
def test_a_disk_that_fills_at_any_byte_is_an_error_on_all_ranks_and_harms_nothing(victim):
    with shared_path() as path:
        run = _trained(1).save(path, 1).train([1])
        before = sorted(path.rglob("*"))
        size = (data_of(path) / f"__{victim}_0.distcp").stat().st_size
        for limit in [*range(0, size, size // 8), size - 1]:
            with (
                _files_end_at(limit) if world.rank() == victim else contextlib.nullcontext(),
                pytest.raises(bucketred.Error, match=f"on rank {victim}: .*Make room"),
            ):
                run.save(path, 2)
            assert on_first(lambda: sorted(path.rglob("*"))) == before
        assert _step_of_whole_checkpoint(path) == 1
        run.train([2]).save(path, 3)
        assert _step_of_whole_checkpoint(path) == 3


@pytest.mark.ranks(2)
def test_a_disk_that_fills_at_any_operation_leaves_a_whole_checkpoint():
    left = 0

    def fail(_):
        nonlocal left
        left -= 1
        if left < 0 and world.rank() == 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with shared_path() as path:
        old, new = _trained(1), _trained(2)
        for moment in itertools.count():
            old.save(path, 1)
            left = moment
            try:
                with _before_file_operations(path, fail):
                    new.save(path, 2)
                break
            except bucketred.Error as error:
                assert "No space left" in str(error)
            assert _step_of_whole_checkpoint(path) in (1, 2)
        assert moment > 15 and _step_of_whole_checkpoint(path) == 2


def _assert_refused(run, path, match):
    before = run.state()
    with pytest.raises(bucketred.Error, match=match):
        run.load(path)
    assert_same(run.state(), before)


def _edit_manifest(path, edit):
    file = path / "bucketred.json"
    fields = json.loads(file.read_text())
    edit(fields)
    file.write_text(json.dumps(fields))


def _flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


_DAMAGE = {
    "emptied": lambda file: os.truncate(file, 0),
    "shortened": lambda file: os.truncate(file, file.stat().st_size - 1),
    "flipped": _flip_a_bit,
    "removed": os.remove,
}


@pytest.mark.ranks(2, least=2)
@pytest.mark.parametrize("damage", _DAMAGE)
def test_damage_to_any_file_is_an_error_that_changes_nothing(damage):
    with shared_path() as path:
        saved, run = Run(2).train([0]), Run(seed=1).train([1])
        for name in ["bucketred.json", ".metadata", "__0_0.distcp", "__1_0.distcp"]:
            saved.save(path)
            on_first(lambda name=name: _DAMAGE[damage](next(path.rglob(name))))
            _assert_refused(run, path, "damaged|never finished")
        run.train([2])


@pytest.mark.ranks(2)
def test_a_newer_checkpoint_is_neither_loaded_nor_overwritten():
    with shared_path() as path:
        Run().save(path)
        on_first(lambda: _edit_manifest(path, lambda fields: fields.update(format_version=2)))
        run = Run(seed=1)
        _assert_refused(run, path, "version 2, which is newer.*Upgrade")
        with pytest.raises(bucketred.Error, match="Upgrade"):
            run.save(path)


@pytest.mark.ranks(2, backend="gloo")
def test_what_is_not_a_checkpoint_is_neither_loaded_nor_overwritten():
    import torch.distributed.checkpoint as dcp

    with shared_path() as path:
        run = Run()
        _assert_refused(run, path, "does not exist")
        world.gather(None)
        dcp.save(run.module.state_dict(), checkpoint_id=path)
        on_first(lambda: torch.save(run.module.state_dict(), path.with_suffix(".pt")))
        before = sorted(path.parent.rglob("*"))
        for foreign in (path, path.with_suffix(".pt"), path.parent):
            _assert_refused(run, foreign, "not a bucketred checkpoint")
            with pytest.raises(bucketred.Error, match="new or empty folder|is a file"):
                run.save(foreign)
        assert sorted(path.parent.rglob("*")) == before


@pytest.mark.ranks(2)
def test_a_save_removes_no_file_of_the_users():
    with shared_path() as path:
        run = Run().save(path)
        notes = [path / "config.json", data_of(path) / "notes.txt"]
        on_first(lambda: [note.write_text("mine") for note in notes])
        run.save(path, 2)
        assert all(note.exists() for note in notes) and run.load(path) == 2
        assert len(list(path.rglob(".metadata"))) == 1


def _save_as_another_job(path, step):
    """In this process, with a copy of a generation that holds that step."""
    source = path.with_name(f"step{step}")
    with folder.new_generation(path) as data:
        shutil.copytree(data_of(source), data, dirs_exist_ok=True)
        folder.commit(data, folder.read_manifest(source).files)


@contextlib.contextmanager
def _another_job_saves_before(moment, path, step):
    """Yields a list that is empty if this rank had no file operation of that number."""
    count, saves = itertools.count(), []

    def save(_):
        if next(count) == moment:
            saves.append(_save_as_another_job(path, step))

    with _before_file_operations(f"{path}{os.sep}", save):
        yield saves


@pytest.mark.ranks(2)
def test_a_save_that_another_job_overtakes_is_an_error_on_all_ranks_and_harms_nothing():
    with shared_path() as path:
        _trained(1).save(path.with_name("step1"), 1)
        run, outcomes = _trained(2), set()
        for moment in itertools.count(0, 2):
            with _another_job_saves_before(moment if world.rank() == 0 else -1, path, 1) as saves:
                try:
                    outcome = run.save(path, 2) and "saved"
                except bucketred.Error as error:
                    assert re.search("Another save began|no other job may save", str(error))
                    outcome = "cancelled"
            assert world.gather(outcome) == [outcome] * world.size()
            outcomes.add((outcome, _step_of_whole_checkpoint(path)))
            assert on_first(lambda: len(list(path.iterdir()))) == 2
            if not any(world.gather(saves)):
                break
    assert outcomes == {("saved", 2), ("cancelled", 1), ("saved", 1)}


@pytest.mark.ranks(2)
def test_a_load_that_another_jobs_save_overtakes_gives_all_ranks_one_whole_checkpoint():
    with shared_path() as path:
        for step in (1, 2):
            _trained(step).save(path.with_name(f"step{step}"), step)
        for moment in (0, 1, 2, 3, 5, 9):
            on_first(lambda: _save_as_another_job(path, 1))
            with _another_job_saves_before(moment if world.is_last() else -1, path, 2) as saves:
                assert _step_of_whole_checkpoint(path) == 2
            assert any(world.gather(saves))
        exported = _weights_after(2)
        world.gather(None)
        if world.is_last():
            _save_as_another_job(path, 1)
            with _another_job_saves_before(4, path, 2) as saves:
                assert export.main([str(path), str(file := path.with_name("weights"))]) == 0
            assert saves
            assert_same(load_file(file), dict(exported))


@pytest.mark.ranks(2)
def test_an_index_that_holds_another_class_is_not_unpickled():
    def replace_index():
        data = pickle.dumps(_Small)
        (data_of(path) / ".metadata").write_bytes(data)
        sealed = {".metadata": {"bytes": len(data), "crc32": zlib.crc32(data)}}
        _edit_manifest(path, lambda fields: fields["files"].update(sealed))

    with shared_path() as path:
        run = Run().save(path)
        on_first(replace_index)
        _assert_refused(run, path, "refers to .*_Small")


def _with(**parts):
    def build():
        module = Awkward()
        for name, part in parts.items():
            setattr(module, name, part)
        return module

    return {"build": build}


@pytest.mark.ranks(2)
def test_a_checkpoint_of_another_model_or_optimizer_is_an_error_that_changes_nothing():
    def swapped(module):
        parameters = list(module.parameters())
        return torch.optim.AdamW([{"params": parameters[:2]}, {"params": parameters[2:]}])

    def tied():
        module = Awkward()
        module.idle.bias = module.first.bias
        return module

    others = {
        r"idle.weight has shape \[5, 5\] in the checkpoint and \[6, 5\]": _with(
            idle=nn.Linear(5, 6)
        ),
        "checkpoint has idle.weight and 1 more, which the model lacks": _with(idle=None),
        "model has head.weight and 1 more": _with(head=nn.Linear(1, 1)),
        "size mismatch for calls": _with(calls=torch.zeros(2)),
        "idle.bias is tied to first.bias": {"build": tied},
        "is AdamW, and this one is SGD": {"optimizer": lambda m: torch.optim.SGD(m.parameters())},
        "2 parameter groups": {"optimizer": lambda m: torch.optim.AdamW(m.parameters())},
        "group 0 has conv.bias": {"optimizer": swapped},
    }
    with shared_path() as path:
        saved = Run(1).train([0]).save(path)
        for message, options in others.items():
            _assert_refused(Run(seed=1, **options), path, message)
        bucketred.save(path, saved.model)
        _assert_refused(Run(seed=1), path, "without an optimizer")


class _Picky(Awkward):
    def get_extra_state(self):
        return self.calls.item()

    def set_extra_state(self, state):
        if state and world.is_last():
            raise ValueError("not for me")


@pytest.mark.ranks(2, least=2)
def test_a_module_that_refuses_its_extra_state_on_one_rank_is_put_back_on_all():
    with shared_path() as path:
        Run(build=_Picky).train([0]).save(path)
        _assert_refused(Run(seed=1, build=_Picky), path, "on rank .*not for me")


@pytest.mark.ranks(2, least=2)
def test_a_bad_argument_on_one_rank_is_an_error_on_all():
    with shared_path() as path:
        run = Run(1).save(path)
        good = {"path": path, "model": run.model, "optimizer": run.optimizer}
        for message, bad in {
            "same path": {"path": path.with_name("elsewhere")},
            "The path is None": {"path": None},
            "The optimizer is a sharded AdamW on .* and None on": {"optimizer": None},
            "The optimizer is a dict": {"optimizer": {"step": 1}},
            "none of the model's": {"optimizer": Run(None).optimizer},
            "bucketred.shard returned": {"optimizer": torch.optim.AdamW(run.module.parameters())},
            "omit_frozen is False on": {"omit_frozen": True},
        }.items():
            with pytest.raises(bucketred.Error, match=message):
                bucketred.save(**(good | bad if world.is_last() else good))
        with pytest.raises(bucketred.MismatchError, match="bucketred.save on .* bucketred.load"):
            (bucketred.load if world.is_last() else bucketred.save)(**good)
        with pytest.raises(bucketred.MismatchError, match="different calls"):
            run.train([0]) if world.is_last() else run.save(path)
        with pytest.raises(bucketred.Error, match="The model is a Awkward"):
            bucketred.save(path, run.module)
        run.train([0]).save(path)


@pytest.mark.ranks(2, backend="gloo")
def test_state_that_is_sharded_by_others_is_refused():
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    with shared_path() as path:
        run = Run(optimizer=lambda m: ZeroRedundancyOptimizer(m.parameters(), torch.optim.Adam))
        with pytest.raises(bucketred.Error, match="bucketred.shard"):
            run.save(path)
        mesh = DeviceMesh.from_group(dist.group.WORLD, world.device().type)
        run.module.idle.bias = nn.Parameter(distribute_tensor(torch.ones(4), mesh, [Shard(0)]))
        with pytest.raises(bucketred.Error, match="idle is sharded"):
            bucketred.save(path, run.model)


@pytest.mark.ranks(2, least=2, transports=("auto", "c10d"))
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_saving_on_rank_0_alone_is_a_mismatch_on_all_and_training_goes_on(stage):
    run = Run(stage).train(range(2))
    with shared_path() as path:
        with pytest.raises(bucketred.MismatchError, match="save.*on every rank"):
            run.save(path) if world.rank() == 0 else run.train([2])
        assert not path.exists()
        run.train([3]).save(path)
