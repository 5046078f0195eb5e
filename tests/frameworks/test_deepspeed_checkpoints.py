"""Checkpoints that the real DeepSpeed writes in the test, resumed by bucketred."""

import functools
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import bucketred
from bucketred import export
from bucketred._checkpoint.deepspeed import layout
from bucketred._checkpoint.deepspeed.pickles import StoredTensor
from bucketred.integrations.deepspeed.package import zero_to_fp32
from support import migrating
from support.migrating import SAVED_AT, STEPS, Job, Model
from support.trainers import Launcher, assert_trained_alike

BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 2}}
FIXED_SCALE = {"fp16": {"enabled": True, "loss_scale": 256}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
FUSED, MUON = ("AdamW", {}), ("Muon", {"torch_adam": True, "eps": 1e-3})
# A job that loses its optimizer's state is off by 0.4 to 4.5 of the way that it has moved.
IN_FP16 = {"settings": FP16, "tolerance": 0.03}
IN_BF16 = {"settings": BF16, "tolerance": 0.15}
JOBS = {
    "stage 0": Job(0, has_torchs_scheduler=True),
    "stage 1": Job(1, zero={"parameter_alignment": True}, optimizer=FUSED),
    "stage 2": Job(2, zero={"round_robin_gradients": True}, has_torchs_scheduler=True),
    "stage 3": Job(3, zero={"sub_group_size": 100}, optimizer=FUSED),
    "stage 0 in bf16": Job(0, **IN_BF16),
    "stage 0 in bf16, flat": Job(0, optimizer=FUSED, **IN_BF16),
    "bf16, fp32 sums": Job(1, {**BF16, "data_types": {"grad_accum_dtype": "fp32"}}, tolerance=0.15),
    "stage 2 in bf16": Job(2, omits_frozen=True, **IN_BF16),
    "stage 3 in bf16": Job(3, omits_frozen=True, **IN_BF16),
    "stage 2 in fp16": Job(2, overflows=(3, 4), **IN_FP16),
    "stage 3 in fp16": Job(3, overflows=(1, 2, 5), **IN_FP16),
    "elastic, older files": Job(
        2, {"checkpoint": {"checkpoint_serialization": False}}, {"elastic_checkpoint": True}, FUSED
    ),
    "SGD": Job(3, zero=OFFLOAD, optimizer=("SGD", {"momentum": 0.9})),
    "Adagrad": Job(2, zero=OFFLOAD, optimizer=("Adagrad", {})),
    "Lion": Job(1, optimizer=("Lion", {}), tolerance=0.02),
    "Muon at stage 0": Job(0, optimizer=MUON, tolerance=0.05),
    "Muon at stage 2": Job(2, FIXED_SCALE, optimizer=MUON, tolerance=0.1),
    "Muon at stage 3": Job(3, zero={"reduce_scatter": False}, optimizer=MUON, tolerance=0.05),
    "Muon, offloaded": Job(2, zero=OFFLOAD, optimizer=MUON, tolerance=0.05),
}
ON_THREE = ["stage 2", "stage 3"]  # These are written on three ranks, and the others on two.


@pytest.fixture(scope="module")
def launcher():
    imports = ["bucketred", "torch.distributed.checkpoint", "deepspeed.ops.adagrad", __name__]
    imports += ["transformers.trainer", "transformers.models.llama.modeling_llama", "peft"]
    imports += ["deepspeed.runtime.zero.muon.muon_optimizer", "bucketred._checkpoint.storage"]
    imports += ["bucketred.integrations.deepspeed.package.activation", "support.fine_tuning"]
    imports += ["lightning.pytorch"]
    with Launcher(["peers"], imports, patched=False) as launcher:
        yield launcher


@pytest.fixture(scope="module")
def written(launcher, tmp_path_factory):
    """The folder of all jobs' folders, and what DeepSpeed's rank 0 had in each."""
    root, results = tmp_path_factory.mktemp("deepspeed"), {}
    for ranks in (2, 3):
        jobs = {name: job for name, job in JOBS.items() if (name in ON_THREE) == (ranks == 3)}
        results |= launcher.run(migrating.write, root, jobs, ranks=ranks).results[0]
    return root, results


def files_in(root):
    return {file: file.read_bytes() for file in Path(root).rglob("*") if file.is_file()}


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_job_goes_on_to_deepspeeds_weights_at_any_stage_and_size(launcher, written, ranks):
    root, theirs = written
    before = files_in(root)
    # On two ranks each keeps its stage. Otherwise it takes another, and on one rank two take each.
    runs = [
        (name, job, job.stage if ranks == 2 else (job.stage + step) % 4)
        for name, job in JOBS.items()
        for step in (range(4) if ranks == 1 and name in ON_THREE else [ranks])
    ]
    for rank, ours in enumerate(launcher.run(migrating.resume, root, runs, ranks=ranks).results):
        for (name, job, stage), found in zip(runs, ours, strict=True):
            expected, where = theirs[name], f"{name}, resumed at stage {stage}"
            torch.testing.assert_close(found["saved"], expected["saved"], rtol=0, atol=0)
            has_own = job.stage == 3 and rank < (3 if name in ON_THREE else 2)
            assert found["client"] == {"epoch": 3, "rank": rank if has_own else 0}, where
            assert found["counters"] == expected["counters"], where
            assert found["scales"] == expected["scales"], where
            try:
                assert_trained_alike(found["end"], expected["end"], found["saved"], job.tolerance)
            except AssertionError as error:
                pytest.fail(f"{where}: {error}")
    assert theirs["stage 2 in fp16"]["scales"] == [256, 256, 256, 512]
    assert files_in(root) == before


@pytest.mark.parametrize(("has_lora", "theirs", "ours", "ranks"), [(0, 2, 3, 2), (1, 3, 2, 1)])
def test_a_trainer_resumes(launcher, tmp_path, has_lora, theirs, ours, ranks):
    start, expected = launcher.run(migrating.fine_tune, tmp_path, theirs, has_lora, True).results[0]
    assert list(tmp_path.glob("checkpoint-2/global_step2/*_optim_states.pt"))
    if has_lora:  # DeepSpeed has dropped a group, which we keep.
        assert len(torch.load(tmp_path / "checkpoint-2/scheduler.pt")["base_lrs"]) == 1
    run = launcher.run(migrating.fine_tune, tmp_path, ours, has_lora, False, ranks=ranks)
    assert_trained_alike(run.results[0][1], expected, start)
    assert (tmp_path / "checkpoint-4/global_step4/bucketred.json").exists()


def test_accelerate_loads_its_state_and_saves_over_it(launcher, tmp_path):
    start, expected = launcher.run(migrating.accelerate_loop, tmp_path, 3, True).results[0]
    before = files_in(tmp_path / "pytorch_model")
    found = launcher.run(migrating.accelerate_loop, tmp_path, 1, False, ranks=1).results[0][1]
    assert_trained_alike(found, expected, start)
    (aside,) = tmp_path.glob("pytorch_model/deepspeed-*")
    assert files_in(aside) == {aside / file.name: data for file, data in before.items()}


def test_lightning_resumes_converts_and_saves_over_it(launcher, tmp_path):
    start, expected = launcher.run(migrating.lightning_fit, tmp_path, 3, True).results[0]
    found = launcher.run(migrating.lightning_fit, tmp_path, 2, False, ranks=1).results[0][1]
    assert_trained_alike(found, expected, start)
    whole = torch.load(tmp_path / "whole", weights_only=False)["state_dict"]
    assert torch.equal(whole["net.up.weight"], expected["net.up.weight"])
    saved = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(tmp_path / "epoch=0.ckpt")
    assert torch.equal(saved["net.up.weight"], found["net.up.weight"])


def test_weights_are_exported_with_no_process_group(written, tmp_path):
    root, theirs = written
    for name in ("stage 0 in bf16", "stage 3", "stage 2 in fp16", "stage 3 in fp16"):
        for key, flags in ("saved", []), ("masters", ["--masters"]):
            assert export.main([str(root / name), str(tmp_path / "out"), *flags]) == 0
            found = load_file(tmp_path / "out")
            torch.testing.assert_close(found, theirs[name][key], rtol=0, atol=0)
    assert export.main([str(root / "stage 3 in bf16"), str(tmp_path / "out")]) == 0
    lacking = theirs["stage 3 in bf16"]["saved"].keys() - load_file(tmp_path / "out").keys()
    assert lacking == {"frozen.weight", "frozen.bias"}
    convert = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint
    for name in ("stage 2 in fp16", "stage 3 in fp16"):
        expected = {k: v for k, v in theirs[name]["masters"].items() if "frozen" not in k}
        found = convert(root / name, exclude_frozen_parameters=True)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    own = root / "stage 1/global_step4/mp_rank_00_model_states.pt"
    assert export.main([str(root / "stage 1"), str(own)]) == 1


def copied(source, target, change=lambda tag: None):
    """Collective."""
    if dist.get_rank() == 0:
        shutil.copytree(source, target)
        change(target / f"global_step{SAVED_AT}")
    dist.barrier()
    return target


def _use_the_flags(root, scratch, theirs):
    def load(name, stage, folder=None, module=None, **flags):
        engine = JOBS[name].start(bucketred.initialize, module or Model(seed=1), stage)
        client = engine.load_checkpoint(folder or root / name, **flags)[1]
        found = dict(bucketred.full_state_dict(engine))
        torch.testing.assert_close(found, theirs[name]["saved"], rtol=0, atol=0)
        return engine, client

    def masters_of(engine):
        engine.save_checkpoint(scratch / "masters", "tag")
        return export._read(scratch / "masters/tag", masters=True)

    name = "stage 2 in fp16"
    with mock.patch.object(layout, "flat_groups", wraps=layout.flat_groups) as lay_out:
        engine, _ = load(name, 3, load_optimizer_states=False)
    assert lay_out.call_count == 1  # Not once for each parameter.
    assert not engine.optimizer.state and engine.optimizer.cur_scale == 4
    assert engine.global_steps == SAVED_AT and engine.lr_scheduler.last_batch_iteration == 2
    torch.testing.assert_close(masters_of(engine), theirs[name]["masters"], rtol=0, atol=0)
    engine, _ = load(name, 1, load_lr_scheduler_states=False)
    assert engine.optimizer.cur_scale == 512 and engine.lr_scheduler.last_batch_iteration == -1

    def delete_the_optimizer(tag):
        for file in tag.glob("*_optim_states.pt"):
            file.unlink()

    slim = copied(root / name, scratch / "slim", delete_the_optimizer)
    engine, client = load(name, 2, slim, load_module_only=True)
    assert engine.global_steps == 0 and not engine.optimizer.state and client["epoch"] == 3

    # A save of the same step leaves DeepSpeed's files where they are, and wins over them.
    before = files_in(folder := copied(root / "stage 3", scratch / "same"))
    load("stage 3", 2, folder)[0].save_checkpoint(folder, client_state={"epoch": 4})
    assert all(file.read_bytes() == before[file] for file in folder.glob("*/*.pt"))
    assert len(list(folder.glob("*/*.pt"))) == 6
    engine, client = load("stage 3", 3, folder)
    JOBS["stage 3"].train(engine, STEPS)
    found, expected = dict(bucketred.full_state_dict(engine)), theirs["stage 3"]
    assert_trained_alike(found, expected["end"], expected["saved"])
    assert client == {"epoch": 4}

    # A job that went back to DeepSpeed has saved there again.
    if dist.get_rank() == 0:
        for file in (root / "SGD").glob("*/*.pt"):
            shutil.copy(file, folder / file.parent.name)
    dist.barrier()
    assert load("SGD", 2, folder)[1]["epoch"] == 3

    # Of the weights, the masters and the two moments, a rank reads only its share.
    engine, counts = JOBS[name].start(bucketred.initialize, Model(), 3), []
    with mock.patch.object(StoredTensor, "_read", autospec=True) as read:
        read.side_effect = lambda tensor, at, n: counts.append(n) or _READ(tensor, at, n)
        engine.load_checkpoint(root / name)
    return sum(counts) / sum(p.numel() for p in Model().parameters())


_READ = StoredTensor._read


def test_the_flags_the_next_save_and_what_a_rank_reads(launcher, written, tmp_path):
    shares = launcher.run(_use_the_flags, written[0], tmp_path, written[1]).results
    assert max(shares) < 2.1 and sum(shares) > 4  # Both have the small weights.


def _refuse(root, scratch):
    def refused(words, folder, job=JOBS["stage 3"], module=None, **flags):
        engine = job.start(bucketred.initialize, module or Model(seed=1), 3)
        before, lr = bucketred.full_state_dict(engine), engine.get_lr()
        with pytest.raises(bucketred.Error, match=words):
            engine.load_checkpoint(folder, **flags)
        torch.testing.assert_close(bucketred.full_state_dict(engine), before, rtol=0, atol=0)
        assert engine.global_steps == 0 and engine.get_lr() == lr
        job.train(engine, 1)

    def halve(file):
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])

    def edit(file, change):
        change(state := torch.load(file, weights_only=False))
        torch.save(state, file)

    def step_on(state):
        for each in state["optimizer_state_dict"]["optimizer_state_dict"]["state"].values():
            each["step"] += 1

    def add_scales(state):
        state["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["absmax"] = torch.ones(3)

    def add_code(state):
        state["lr_scheduler"]["after"] = functools.partial(print)

    optim = "zero_pp_rank_{}_mp_rank_00_optim_states.pt".format
    model = "zero_pp_rank_{}_mp_rank_00_model_states.pt".format
    whole = "mp_rank_00_model_states.pt"
    flaws = [
        ("stage 3", f"lacks DeepSpeed's {optim(2)}", optim(2), Path.unlink),
        ("stage 3", f"lacks DeepSpeed's {model(0)}", model(0), Path.unlink),
        ("stage 2", f"lacks DeepSpeed's {optim(1)}", optim(1), Path.unlink),
        ("stage 2", f"{optim(2)} is truncated", optim(2), halve),
        ("stage 3", f"{model(2)} is truncated", model(2), halve),
        ("elastic, older files", f"{optim(1)} is truncated", optim(1), halve),
        ("stage 3", f"{optim(1)} is of another save", optim(1), lambda f: edit(f, step_on)),
        ("stage 1", "absmax cannot be divided", optim(0), lambda f: edit(f, add_scales)),
        ("stage 1", "schedule holds a builtins.print", whole, lambda f: edit(f, add_code)),
        ("stage 1", "model or pipeline", "mp_rank_01_model_states.pt", Path.touch),
        ("stage 1", "model or pipeline", "layer_00-model_states.pt", Path.touch),
        ("stage 1", "expert para", "layer_0_expert_0_mp_rank_00_model_states.pt", Path.touch),
        ("stage 1", "universal checkpoint", "zero", Path.mkdir),
        ("stage 3", "NVMe", "offloaded_tensors", Path.mkdir),
    ]
    for number, (name, words, file, spoil) in enumerate(flaws):
        folder = copied(root / name, scratch / str(number), lambda tag: spoil(tag / file))  # noqa: B023
        refused(words, folder, JOBS[name])
    refused(r"embed.weight has shape \[7, 5\]", root / "stage 3", module=Model(width=9))
    refused("is one checkpoint, not a folder of them", root / "stage 3/global_step4")
    refused("frozen.weight and 1 more, which the checkpoint lacks", root / "stage 2 in bf16")
    refused("not that of a LambdaLR", root / "stage 3", JOBS["stage 2"])
    refused("not that of a WarmupDecayLR", root / "stage 2")
    refused("has the option betas", root / "SGD")
    refused(r"has \['exp_avg', 'step'\] for embed.weight, and this AdamW", root / "Lion")
    refused("this Lion keeps", root / "stage 3", JOBS["Lion"])
    refused("has 2 parameter groups that are not empty", root / "SGD", JOBS["Muon at stage 0"])


def test_what_cannot_be_resumed_is_one_error_on_all_ranks_and_changes_nothing(
    launcher, written, tmp_path
):
    launcher.run(_refuse, written[0], tmp_path)
