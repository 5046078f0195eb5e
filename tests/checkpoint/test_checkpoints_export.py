"""`python -m bucketred.export`."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from bucketred import export
from support import commands, world
from support.checkpoints import Awkward, Run, assert_same, data_of, shared_path

FORMAT_1 = Path(__file__).parents[1] / "data" / "checkpoint-format-1"


def test_the_command_needs_one_process_and_can_take_the_masters(tmp_path):
    output = tmp_path / "new" / "model.safetensors"
    done = commands.python("-m", "bucketred.export", FORMAT_1, output, "--masters")
    assert done.returncode == 0, done.stderr
    assert "lacks frozen.weight" in done.stderr
    weight = torch.arange(9.0).view(3, 3) - 2 * 2**-12
    expected = {"a.weight": weight, "tied.weight": weight, "count": torch.tensor(7)}
    assert_same(load_file(output), expected)
    assert os.listdir(output.parent) == [output.name]


@pytest.mark.ranks(2)
def test_the_exported_file_loads_strictly_into_the_plain_module():
    with shared_path() as path:
        run = Run(2, torch.bfloat16).train(range(2)).save(path)
        output = path.with_name(f"{world.rank()}.safetensors")
        assert export.main([str(path), str(output)]) == 0
        assert_same(load_file(output), run.module.state_dict())
        Awkward().load_state_dict(load_file(output))


def test_a_failed_export_says_why_and_leaves_the_old_output(tmp_path, capsys):
    path, output = shutil.copytree(FORMAT_1, tmp_path / "copy"), tmp_path / "model.safetensors"
    assert export.main([str(path), str(path / "bucketred.json")]) == 1
    assert "part of the checkpoint" in capsys.readouterr().err
    output.write_text("old")
    os.truncate(data_of(path) / "__1_0.distcp", 100)
    assert export.main([str(path), str(output)]) == 1
    assert "__1_0.distcp is truncated" in capsys.readouterr().err
    assert output.read_text() == "old"
