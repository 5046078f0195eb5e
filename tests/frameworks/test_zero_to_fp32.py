"""`deepspeed.utils.zero_to_fp32`, and objects in the client state, against plain torch."""

import collections
import dataclasses
import datetime
import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import bucketred
from bucketred.integrations.deepspeed.package import zero_to_fp32
from support import stored_formats, world
from support.checkpoints import shared_folder
from support.engines import Net, batch, config, run_steps

on_two = pytest.mark.ranks(2, exact=True)
DATA = Path(__file__).parents[1] / "data"
Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Settings:
    origin: Point
    layer: type
    counts: dict


class MakesFolder:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.makedirs, (self.folder, 0o700, True)


def varied():
    module = Net()
    module.first.bias.requires_grad = False
    module.alias = nn.Module()
    module.alias.weight = module.last.weight
    module.register_buffer("count", torch.tensor(7))
    return module


def trained(stage, **more):
    engine = bucketred.initialize(model=varied(), config=config(stage, **more))[0]
    run_steps(engine, 1)
    return engine


def trained_alone():
    module = varied()
    optimizer = torch.optim.AdamW(module.parameters(), lr=0.01, eps=1e-3, weight_decay=0.1)
    sum(module(batch(number, rank)) / 4 for number in range(2) for rank in range(2)).backward()
    nn.utils.clip_grad_norm_(module.parameters(), 0.5)
    optimizer.step()
    return module.state_dict()


@on_two
@pytest.mark.parametrize("stage", [2, 3])
def test_weights_are_read_whole_lazily_or_without_the_frozen_ones(stage):
    read, expected = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint, trained_alone()
    with shared_folder() as folder:
        trained(stage).save_checkpoint(folder, "mine")
        found, lazy = read(folder), read(folder, "mine", lazy_mode=True)
        torch.testing.assert_close(found, expected)
        assert found["alias.weight"] is found["last.weight"]
        assert not any(map(torch.is_tensor, lazy.values()))
        assert all(lazy[name].shape == expected[name].shape for name in expected)
        torch.testing.assert_close({name: lazy[name].contiguous() for name in lazy}, found)
        assert found.keys() - read(folder, exclude_frozen_parameters=True).keys() == {"first.bias"}
        module = zero_to_fp32.load_state_dict_from_zero_checkpoint(varied(), folder)
        torch.testing.assert_close(module.state_dict(), expected)
        world.gather("read")


@on_two
def test_a_conversion_writes_shards_with_an_index_and_replaces_an_earlier_one():
    expected = trained_alone()
    with shared_folder() as folder:
        trained(3).save_checkpoint(folder)
        (output := folder / f"output{world.rank()}").mkdir()
        (output / "config.json").touch()
        zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(folder, output)
        torch.testing.assert_close(torch.load(output / "pytorch_model.bin"), expected)

        zero_to_fp32.convert_zero_checkpoint_to_state_dict(folder, output, "fp16", "40KB", True)
        places = json.loads((output / "model.safetensors.index.json").read_text())["weight_map"]
        shards = {f"model-0000{number}-of-00002.safetensors" for number in (1, 2)}
        assert set(os.listdir(output)) == {"config.json", "model.safetensors.index.json", *shards}
        found = {name: load_file(output / file)[name] for name, file in places.items()}
        halved = {name: t.half() if t.is_floating_point() else t for name, t in expected.items()}
        torch.testing.assert_close(found, halved)
        # Checkpoints keep this line, so the module may not move.
        line = "from bucketred.integrations.deepspeed.package.zero_to_fp32 import *"
        assert line in (folder / "zero_to_fp32.py").read_text()
        world.gather("read")


@pytest.mark.parametrize("commit", ["694e0e5", "fbe5212"])
def test_an_earlier_releases_checkpoint_has_what_lightning_reads(commit):
    root = DATA / commit / "engine"
    weights = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(root)
    assert weights.keys() == stored_formats.Model().state_dict().keys()
    file = zero_to_fp32.get_optim_files(root / "global_step2")[0]
    stage = torch.load(file)["optimizer_state_dict"]["zero_stage"]
    file = zero_to_fp32.get_model_state_file(root / "global_step2", stage)
    state = torch.load(file, weights_only=False)
    assert state["global_steps"] == 2 and state.items() >= stored_formats.CLIENT_STATE.items()


@on_two
def test_a_client_states_objects_come_back_and_no_load_runs_a_pickle():
    engine = trained(2)
    settings = Settings(Point(1, world.rank()), nn.GELU, collections.defaultdict(int, a=2))
    plain = {"settings": [settings], "keys": {datetime.date(2020, 1, 2): Path("a")}, "step": 3}
    with shared_folder() as folder:
        state = {**plain, "code": MakesFolder(str(made := folder / f"made{world.rank()}"))}
        for _ in range(2):  # What was not loaded is saved as it was.
            engine.save_checkpoint(folder, client_state=state)
            state = engine.load_checkpoint(folder)[1]
            assert {key: state[key] for key in plain} == plain
        with pytest.raises(bucketred.Error, match="os.makedirs, which only running its code"):
            _ = state["code"].folder
        assert not made.exists()
        state["code"].unpickle()
        assert made.exists()
        with pytest.raises(bucketred.Error, match="a function, which cannot be pickled"):
            engine.save_checkpoint(folder, client_state={"f": world.rank() and (lambda: 0)})
