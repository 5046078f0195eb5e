"""A pytest plugin that divides the suite: `--tier=quick` for `make test`, and `--tier=long`.

A test is quick unless `LONG` has it. Files that the command line names are run in full, whatever
the tier. `ARGS=--durations=50` shows what to move when the quick tier nears 8 minutes.
"""

import functools
import re

import pytest

# An entry is the start of a test's id, and may hold `*`.
LONG = [
    # Sanitizers, chaos, soak and the GPU check's rehearsal.
    "unit/test_core.py",
    "unit/test_threads.py",
    "elastic/test_chaos.py",
    "unit/test_protocol.py",
    "system/test_soak.py",
    "system/test_gpu_check_rehearsal.py",
    # Installing and compiling, and the releases of frameworks that only `make test-long` installs.
    "system/test_install.py",
    "system/test_cuda_build.py",
    "frameworks/test_transformers4.py",
    "frameworks/test_deepspeed_itself.py",
    "frameworks/test_deepspeed_checkpoints.py",
    "frameworks/test_low_bit_state.py",
    "frameworks/test_patch_deepspeed.py",
    "frameworks/test_launch_lines.py",
    "shard/test_other_optimizers.py",
    "shard/test_stage3_quantised.py",
    "trainers/",
    # Whole programs, each of which imports torch anew.
    "system/test_bench.py",
    "checkpoint/test_checkpoints_export.py",
    "system/test_doctor.py",
    "system/test_examples.py",
    "frameworks/test_extras.py",
    "frameworks/test_five_failures.py",
    "system/test_gpu_check.py",
    "system/test_launcher.py",
    "system/test_light_import.py",
    "comm/test_loopback.py",
    "unit/test_cache.py::test_the_real_tools",
    "comm/test_nccl_lifetime.py::test_a_script",
    "frameworks/test_patch.py",
    "system/test_processes.py",
    "system/test_tiers.py",
    "device/test_simulated_card.py::test_the_kernels_tests",
    # Tests that wait for timeouts, or start new ranks after each kill.
    "checkpoint/test_checkpoints_faults.py",
    "checkpoint/test_checkpoints_races.py",
    "checkpoint/test_checkpoints_resuming.py::test_survivors",
    "unit/test_cache.py::test_ranks_wait",
    "elastic/test_catch_up.py::*dies",
    "comm/test_job_ids.py",
    "system/test_data_loaders.py",
    "diagnostics/test_interrupts.py",
    "elastic/test_peer_lost.py",
    "elastic/test_replacements.py",
    "elastic/test_restart.py",
    "comm/test_simulated_aborts.py",
    "diagnostics/test_stalls.py",
    "elastic/test_lost_ranks.py::*[3ranks-card",
    "elastic/test_lost_ranks.py::*frozen_rank",
    "elastic/test_lost_ranks.py::*slow_rank",
    # More ranks than there are cores. Three in shared memory are quick, but for these files.
    "*[3ranks-c10d",
    "*[4ranks",
    "*[5ranks",
    "elastic/test_catch_up.py::*[3ranks",
    "checkpoint/test_checkpoints_resuming.py::*[3ranks",
    "device/test_device_syncs.py::*[3ranks",
    "comm/test_different_calls.py::*[3ranks",
    "diagnostics/test_drift.py::*[3ranks",
    "device/test_foreign_collectives.py::*[3ranks",
    "device/test_host_and_card.py::*[3ranks",
    "reducer/test_stock_hook.py::*[3ranks",
    # On the simulated card, these go beyond the core of the contract and of sharding.
    "elastic/test_catch_up.py::*-card",
    "reducer/test_changes.py::*-card",
    "checkpoint/test_checkpoints.py::*-card",
    "reducer/test_comm_hooks.py::*-card",
    "frameworks/test_engine_steps.py::*-card",
    "frameworks/test_engine_optimizers.py::*-card",
    "checkpoint/test_optimizer_state.py::*-card",
    "frameworks/test_initialize.py::*-card",
    "reducer/test_join.py::*-card",
    "reducer/test_mismatches.py::*-card",
    "shard/test_sharded_errors.py::*-card",
    "reducer/test_sharded_inside.py::*-card",
    "shard/test_sharded_loss_scales.py::*-card",
    "shard/test_sharded_precision.py::*-card",
    "shard/test_stage3_edits.py::*-card",
    "reducer/test_stock_hook.py::*-card",
    "reducer/test_unusual_loops.py::*-card",
    "reducer/test_wrapper.py::*-card",
    # The costliest of the rest.
    "reducer/test_arrivals.py::*-125]",
    "reducer/test_arrivals.py::test_a_backward_that_the_engine_moves*[3ranks",
    "elastic/test_catch_up.py::*-c10d",
    "checkpoint/test_checkpoints_torn.py::*compiled",
    "comm/test_different_calls.py::test_a_ledger_longer",
    "comm/test_different_calls.py::test_wrapping",
    "diagnostics/test_drift.py::*-card",
    "diagnostics/test_drift.py::*compiled",
    "diagnostics/test_drift.py::test_a_fault_late",
    "diagnostics/test_drift.py::test_a_loss_and",
    "diagnostics/test_drift.py::test_rounding_that_adam",
    "diagnostics/test_drift.py::test_samples_thin",
    "diagnostics/test_drift.py::test_stochastic",
    "frameworks/test_engine_steps.py::test_gradients_count_as_in_deepspeed",
    "frameworks/test_lightning.py",
    "shard/test_sharded_memory.py",
    "shard/test_stage3_alone.py::test_a_job_ends",
    "shard/test_stage3_compile.py",
    "shard/test_stage3_files.py::test_what_one_rank_saves",
    "reducer/test_random_programs.py::*-c10d",
    "reducer/test_random_programs.py::*[3ranks",
    "reducer/test_random_programs.py::*every_route",
    "reducer/test_random_programs.py::*sharded",
    "reducer/test_random_programs.py::*stage_3",
    "reducer/test_torch_features.py::*compiled",
    "frameworks/test_trainer.py::*compiled",
    "frameworks/test_trainer.py::test_gpt2",
    "frameworks/test_trainer.py::test_t5",
]

# These start first, so that no worker is left alone with one of them at the end.
LONGEST_FIRST = [
    "system/test_gpu_check_rehearsal.py",
    "reducer/test_random_programs.py",
    "system/test_install.py",
    "frameworks/test_transformers4.py",
    "unit/test_core.py",
    "system/test_examples.py",
    "system/test_launcher.py",
    "frameworks/test_patch_deepspeed.py",
    "frameworks/test_patch.py",
    "trainers/",
    "system/test_bench.py",
    "system/test_cuda_build.py",
    "elastic/test_restart.py",
    "diagnostics/test_stalls.py",
    "elastic/test_lost_ranks.py",
    "frameworks/test_five_failures.py",
    "elastic/test_chaos.py",
    "system/test_soak.py",
    "checkpoint/test_checkpoints.py",
    "reducer/test_stock_hook.py",
    "shard/test_sharded_steps.py",
    "shard/test_stage3.py",
    "frameworks/test_trainer_deepspeed.py",
    "frameworks/test_trainer.py",
]


@functools.cache
def _pattern_of(entry):
    return re.compile(".*".join(map(re.escape, entry.split("*"))))


def matches(entry, test):
    return _pattern_of(entry).match(test.removeprefix("tests/"))


def _name_of(path):
    return f"{path.parent.name}/{path.name}"


def _place_of(name):
    places = (place for place, entry in enumerate(LONGEST_FIRST) if name.startswith(entry))
    return next(places, len(LONGEST_FIRST))


def pytest_addoption(parser):
    parser.addoption("--tier", choices=["quick", "long"], help="default: both")


def _chosen_tier(config):
    names_files = config.args_source == pytest.Config.ArgsSource.ARGS
    return None if names_files else config.getoption("tier")


def pytest_ignore_collect(collection_path, config):
    """The quick tier does not even import a file that is long as a whole."""
    is_long = _name_of(collection_path) in LONG or f"{collection_path.name}/" in LONG
    return (_chosen_tier(config) == "quick" and is_long) or None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if tier := _chosen_tier(config):
        tiers = {"quick": [], "long": []}
        for item in items:
            is_long = any(matches(entry, item.nodeid) for entry in LONG)
            tiers["long" if is_long else "quick"].append(item)
        items[:] = tiers.pop(tier)
        config.hook.pytest_deselected(items=tiers.popitem()[1])
    items.sort(key=lambda item: _place_of(_name_of(item.path)))
