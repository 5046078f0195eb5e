"""Files that earlier commits wrote go on loading, and new ones name nothing that may move."""

import pickletools
import re
import zipfile
from io import BytesIO
from pathlib import Path

import pytest
import torch

import bucketred
from support import stored_formats as stored
from support import world
from support.checkpoints import shared_folder

DATA = Path(__file__).parents[1] / "data"
LATER_STEPS = range(stored.SAVED_STEPS, 5)

on_two_ranks = pytest.mark.ranks(2, exact=True)
each_commit = pytest.mark.parametrize("commit", ["694e0e5", "fbe5212"])


def _other_model():
    return stored.Model(seed=5).to(world.device())


def _assert_masters(model, optimizer, rates):
    """An fp32 model gets its weights from the masters of a checkpoint."""
    module = stored.Model().to(world.device())
    with shared_folder() as folder:
        bucketred.save(folder, model, optimizer)
        bucketred.load(folder, bucketred.DDP(module))
    torch.testing.assert_close(module.cpu().state_dict(), stored.oracle(rates), atol=1e-6, rtol=0)


def _without_factories(value):
    return re.sub(r"<(function|bucketred)\W.*? at 0x\w+>", "factory", repr(value))


@on_two_ranks
@each_commit
@pytest.mark.parametrize("stage", [1, 3])
def test_a_stage_3_checkpoint_resumes_with_every_container_in_its_extra(commit, stage):
    model, optimizer = stored.sharded(_other_model(), stage, lr=1)
    extra = bucketred.load(DATA / commit / "stage3", model, optimizer)
    has_factories = commit != "694e0e5"
    assert _without_factories(extra) == _without_factories(stored.extra(has_factories))
    if has_factories:
        extra[-1]["new"]["c"].append(2)
        assert extra[-1] == {"a": {"b": [1]}, "new": {"c": [2]}} and extra[-1]["newer"] == {}
    stored.train(model, optimizer, LATER_STEPS)
    _assert_masters(model, optimizer, [0.01] * 5)


@on_two_ranks
@each_commit
def test_a_sharded_optimizers_state_dict_resumes(commit):
    state = torch.load(DATA / commit / f"state-dicts-rank{world.rank()}.pt", weights_only=True)
    model, optimizer = stored.sharded(_other_model(), 2, lr=1)
    model.module.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    stored.train(model, optimizer, LATER_STEPS)
    _assert_masters(model, optimizer, [0.01] * 5)


def _whole_engine():
    optimizer = torch.optim.AdamW((module := _other_model()).parameters(), lr=1)
    config = {**stored.ENGINE_CONFIG, "zero_optimization": {"stage": 0}}
    return bucketred.initialize(model=module, optimizer=optimizer, config=config)[0]


@on_two_ranks
@each_commit
def test_a_state_dict_of_slices_resumes_on_whole_masters(commit):
    state = torch.load(DATA / commit / f"state-dicts-rank{world.rank()}.pt", weights_only=True)
    config = {"train_batch_size": 2, "bf16": {"enabled": True}, "gradient_clipping": 0}
    optimizer = torch.optim.AdamW((module := _other_model()).parameters(), lr=1)
    engine = bucketred.initialize(model=module, optimizer=optimizer, config=config)[0]
    module.load_state_dict(state["model"])
    engine.optimizer.load_state_dict(state["optimizer"])
    stored.train_engine(engine, LATER_STEPS)
    _assert_masters(engine, engine.optimizer, [0.01] * 5)


@on_two_ranks
@each_commit
@pytest.mark.parametrize("is_whole", [False, True], ids=["stage 2", "stage 0"])
def test_an_engines_checkpoint_resumes_with_its_counters_schedule_and_scale(commit, is_whole):
    engine = _whole_engine() if is_whole else stored.engine_for(_other_model())
    path, client_state = engine.load_checkpoint(DATA / commit / "engine")
    assert Path(path).name == "global_step2" and client_state == stored.CLIENT_STATE
    assert (engine.global_steps, engine.global_samples, engine.skipped_steps) == (2, 4, 0)
    assert engine.optimizer.loss_scaler.state_dict() == {
        "scale": 8,
        "good_steps": 2,
        "hysteresis": 3,
    }
    stored.train_engine(engine, LATER_STEPS)
    _assert_masters(engine, engine.optimizer, [0.01, 0.01, 0.02, 0.03, 0.04])


def _globals_in(file):
    """Of each archive that `torch.save` has written into the file, or of the index."""
    data = file.read_bytes()
    if file.name == ".metadata":  # Its protocol has names as plain strings.
        return {each for _, each, _ in pickletools.genops(data) if isinstance(each, str)}
    names, start = set(), 0
    for end in re.finditer(rb"PK\x05\x06\0\0\0\0.{14}", data, re.DOTALL):
        archive, start = zipfile.ZipFile(BytesIO(data[start : end.end()])), end.end()
        (member,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        codes = pickletools.genops(archive.read(member))
        names |= {name for code, name, _ in codes if code.name == "GLOBAL"}
    return names


@on_two_ranks
@pytest.mark.filterwarnings("ignore:A sharded optimizer's state_dict")
def test_new_files_name_no_private_module_of_ours():
    if world.is_on_card():
        pytest.skip("the files are written from the CPU")
    with shared_folder() as folder:
        stored.write(folder, has_factories=True)
        world.gather(None)
        files = [file for file in folder.rglob("*") if file.is_file()]
        names = set().union(*map(_globals_in, files))
    assert {"collections deque", "argparse Namespace", "Metadata"} <= names
    assert {name for name in names if "bucketred" in name} == {"bucketred ConstantFactory"}
