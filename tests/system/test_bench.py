"""The benchmark command, at its shortest. No test here says anything about speed."""

import copy
import json
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch

import bucketred
from bucketred._shard.local_optimizer import LocalOptimizer
from bucketred.bench import _command, _host, _kernels, _muon, _report, _training, _zero
from bucketred.bench._models import WORKLOADS, SmallTensors, Workload
from bucketred.bench._report import Spread, Table
from bucketred.bench._run import Run
from support import commands, world
from support.models import Chain, train

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]


def bench(folder, *arguments):
    done = commands.python(*arguments, "--repetitions=2", cwd=folder, deadline=300)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((folder / "bucketred-bench" / "results.json").read_text())
    return results, done.stdout


def rows_of(results, title, key):
    [table] = [each for each in results["tables"] if each["title"].startswith(title)]
    return {row[key]: row for row in table["rows"]}


def test_it_starts_its_own_ranks_and_writes_a_table_json_and_a_chart(tmp_path):
    results, output = bench(tmp_path, "-m", "bucketred.bench", "collectives", "--ranks=3")
    assert results["format"] == 1
    assert results["machine"]["ranks"] == 3 and results["machine"]["torch"] == torch.__version__
    factors = {"All-reduce": 4 / 3, "Reduce-scatter": 2 / 3, "All-gather": 2 / 3, "Broadcast": 1}
    for title, factor in factors.items():
        rows = rows_of(results, title, "By")  # Those of the last size, 25 MiB.
        assert {"bucketred", "c10d"} <= rows.keys()
        for row in rows.values():
            rate = 25 * 2**20 / row["µs"]["median"] / 1e3
            assert row["Algorithm GB/s"] == pytest.approx(rate, rel=1e-4)
            assert row["Bus GB/s"] == pytest.approx(rate * factor, rel=1e-4)
    assert "floor" in rows_of(results, "All-reduce", "By")
    assert (tmp_path / "bucketred-bench" / "results.md").read_text() in output
    chart = ElementTree.parse(tmp_path / "bucketred-bench" / "results.svg")
    assert "25 MiB: bucketred" in [element.text for element in chart.iter()]


def test_under_torchrun_it_says_where_stock_fails_and_finds_one_copy_of_the_gradients(tmp_path):
    command = ["-m", "--", "bucketred.bench", "steps", "memory", "tower", "--device=cpu"]
    results, output = bench(tmp_path, *TORCHRUN, *command)
    steps, memory = (rows_of(results, title, "Wrapper") for title in ("Tower", "Memory"))
    assert steps["stock"]["Step, ms"] == "fails" and "ready only once" in output
    for ours in ("bucketred", "bucketred, c10d"):
        assert steps[ours]["MiB sent twice"] == 0
        assert steps[ours]["Times as fast as stock"]["median"] > 0
        assert memory[ours]["Held"] == pytest.approx(memory["bare"]["Held"], abs=0.1)
        assert memory[ours]["Peak"] <= memory["stock, views, static"]["Peak"] + 0.1


@pytest.mark.ranks(2, device="cpu", backend="gloo")
def test_the_sharded_step_is_timed_beside_torchs_and_a_wrong_one_ends_the_run():
    run, workload = Run(world.device(), [], 2, False), Workload("Tiny", lambda: SmallTensors(8))
    rows = {row["Trainer"]: row for row in _zero._table(run, workload, (1, 2), is_fused=True).rows}
    assert rows["bucketred 2, c10d"]["Times as fast as torch's"].median > 0
    table = _zero._table(run, workload, (3,), is_fused=True)
    assert table.rows[-1]["Times as fast as FSDP2"].median > 0 and not table.note
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="wrong result"):
        patch.setattr(LocalOptimizer, "step", lambda *_: None)
        _zero._table(run, workload, (1, 2), is_fused=False)


@pytest.mark.ranks(2, device="cpu", backend="gloo")
def test_the_muon_step_is_timed_beside_ddps_and_a_wrong_one_ends_the_run():
    run = Run(world.device(), [], 2, False, is_small=True)
    [table] = _muon.measure(run)
    assert table.rows[-1]["Times as fast as stock DDP"].median > 0 and not table.note
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="wrong result"):
        patch.setattr(LocalOptimizer, "step", lambda *_: None)
        next(_muon.measure(run))


@pytest.mark.ranks(2, device="cpu", backend="gloo")
def test_stage_3s_host_time_is_measured_without_gathers():
    with mock.patch.object(bucketred, "shard", side_effect=shard_and_keep(models := [])):
        [table] = _host.measure(Run(world.device(), [], 2, False))
    assert [row["Plain, µs"].median > 0 for row in table.rows] == [True, True]
    assert models[0].stats()["gathers"] == models[0].stats()["units"] == 96


def shard_and_keep(models, shard=bucketred.shard):
    return lambda *args, **options: models.append(shard(*args, **options)[0]) or (models[-1], None)


@pytest.mark.ranks(2, least=2, backend="gloo")
def test_its_check_finds_a_wrapper_whose_gradients_are_not_the_mean():
    module = Chain()
    models = {_training.BARE: module, "local": copy.deepcopy(module)}
    models["right"] = bucketred.DDP(copy.deepcopy(module))
    for model in models.values():
        torch.manual_seed(world.rank())
        train(model)
    assert _training.wrong_ones(models) == {"local"}


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["gpt5"], "gpt5 is none of kernels"),
        (["--repetitions=1"], "at least 2"),
        (["--ranks=0"], "at least 1"),
        (["--device=cpu", "--backend=nccl"], "needs --device cuda"),
    ],
)
def test_a_bad_argument_is_named(arguments, words, capsys):
    with pytest.raises(SystemExit):
        _command.main(arguments)
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    "name, least, most",
    [
        ("transformer", 28, 29),
        ("moe", 25, 26),
        ("gpt2", 124, 125),
        ("resnet", 25.5, 25.6),
        ("gpt-1b", 1000, 1500),
    ],
)
def test_the_models_have_their_sizes(name, least, most):
    with torch.device("meta"):
        module = WORKLOADS[name].build()
    assert least <= sum(map(torch.numel, module.parameters())) / 1e6 <= most


@pytest.mark.parametrize(
    "card, peak",
    [
        ("NVIDIA A100-SXM4-40GB", 1555),
        ("NVIDIA A100 80GB PCIe", 1935),
        ("NVIDIA A100-SXM4-80GB", 2039),
        ("NVIDIA H100 80GB HBM3", 3350),
        ("NVIDIA H200", 4800),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_cards_peak_follows_from_its_name(card, peak):
    assert _kernels.peak_bandwidth(card) == peak


def test_text_stays_text_in_the_chart_and_the_table():
    name = "<b>a|b</b> & c"
    table = Table(name, [{"Name": name, "ms": Spread(2, 1, 3)}], charted=["ms"])
    assert name in [each.text for each in ElementTree.fromstring(_report.draw(name, [table]))]
    assert r"a\|b" in _report.markdown(table)
