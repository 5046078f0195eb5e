"""A pytest plugin that divides the suite: `--tier=quick` for `make test`, and `--tier=long`.

A test is quick unless `LONG` has it. Files that the command line names are run in full, whatever
the tier. `ARGS=--durations=50` shows what to move when the quick tier nears 8 minutes.
"""

import re

import pytest

# An entry is the start of a test's id, and may hold `*`.
LONG = [
    # Sanitizers, chaos, soak and the GPU check's rehearsal.
    "test_core.py",
    "test_threads.py",
    "test_chaos.py",
    "test_protocol.py",
    "test_soak.py",
    "test_gpu_check_rehearsal.py",
    # Installing and compiling, and the releases of frameworks that only `make test-long` installs.
    "test_install.py",
    "test_cuda_build.py",
    "test_transformers4.py",
    "test_deepspeed_itself.py",
    "test_patch_deepspeed.py",
    # Whole programs, each of which imports torch anew.
    "test_bench.py",
    "test_checkpoints_export.py",
    "test_doctor.py",
    "test_examples.py",
    "test_extras.py",
    "test_five_failures.py",
    "test_gpu_check.py",
    "test_launcher.py",
    "test_loopback.py",
    "test_cache.py::test_the_real_tools",
    "test_nccl_lifetime.py::test_a_script",
    "test_patch.py",
    "test_processes.py",
    "test_tiers.py",
    "test_simulated_card.py::test_the_kernels_tests",
    # Tests that wait for timeouts, or start new ranks after each kill.
    "test_checkpoints_faults.py",
    "test_checkpoints_races.py",
    "test_checkpoints_resuming.py::test_survivors",
    "test_cache.py::test_ranks_wait",
    "test_catch_up.py::*dies",
    "test_job_ids.py",
    "test_data_loaders.py",
    "test_interrupts.py",
    "test_peer_lost.py",
    "test_replacements.py",
    "test_restart.py",
    "test_simulated_aborts.py",
    "test_stalls.py",
    "test_lost_ranks.py::*[3ranks-card",
    "test_lost_ranks.py::*frozen_rank",
    "test_lost_ranks.py::*slow_rank",
    # More ranks than there are cores. Three in shared memory are quick, but for these files.
    "*[3ranks-c10d",
    "*[4ranks",
    "*[5ranks",
    "test_catch_up.py::*[3ranks",
    "test_checkpoints_resuming.py::*[3ranks",
    "test_device_syncs.py::*[3ranks",
    "test_different_calls.py::*[3ranks",
    "test_drift.py::*[3ranks",
    "test_foreign_collectives.py::*[3ranks",
    "test_host_and_card.py::*[3ranks",
    "test_stock_hook.py::*[3ranks",
    # On the simulated card, these go beyond the core of the contract and of sharding.
    "test_catch_up.py::*-card",
    "test_changes.py::*-card",
    "test_checkpoints.py::*-card",
    "test_comm_hooks.py::*-card",
    "test_engine_steps.py::*-card",
    "test_initialize.py::*-card",
    "test_join.py::*-card",
    "test_mismatches.py::*-card",
    "test_sharded_errors.py::*-card",
    "test_sharded_inside.py::*-card",
    "test_sharded_loss_scales.py::*-card",
    "test_sharded_precision.py::*-card",
    "test_stage3_edits.py::*-card",
    "test_stock_hook.py::*-card",
    "test_unusual_loops.py::*-card",
    "test_wrapper.py::*-card",
    # The costliest of the rest.
    "test_arrivals.py::*-125]",
    "test_arrivals.py::test_a_backward_that_the_engine_moves*[3ranks",
    "test_catch_up.py::*-c10d",
    "test_checkpoints_torn.py::*compiled",
    "test_different_calls.py::test_a_ledger_longer",
    "test_different_calls.py::test_wrapping",
    "test_drift.py::*-card",
    "test_drift.py::*compiled",
    "test_drift.py::test_a_fault_late",
    "test_drift.py::test_a_loss_and",
    "test_drift.py::test_rounding_that_adam",
    "test_drift.py::test_samples_thin",
    "test_drift.py::test_stochastic",
    "test_engine_steps.py::test_gradients_count_as_in_deepspeed",
    "test_lightning.py",
    "test_sharded_memory.py",
    "test_stage3_files.py::test_what_one_rank_saves",
    "test_random_programs.py::*-c10d",
    "test_random_programs.py::*[3ranks",
    "test_random_programs.py::*every_route",
    "test_random_programs.py::*sharded",
    "test_random_programs.py::*stage_3",
    "test_torch_features.py::*compiled",
    "test_trainer.py::*compiled",
    "test_trainer.py::test_gpt2",
    "test_trainer.py::test_t5",
]

# These start first, so that neither worker is left alone with one of them at the end.
LONGEST_FIRST = [
    "test_gpu_check_rehearsal.py",
    "test_random_programs.py",
    "test_install.py",
    "test_transformers4.py",
    "test_core.py",
    "test_examples.py",
    "test_launcher.py",
    "test_patch_deepspeed.py",
    "test_patch.py",
    "test_cuda_build.py",
    "test_restart.py",
    "test_stalls.py",
    "test_lost_ranks.py",
    "test_five_failures.py",
    "test_chaos.py",
    "test_soak.py",
    "test_checkpoints.py",
    "test_stock_hook.py",
    "test_sharded_steps.py",
    "test_stage3.py",
    "test_trainer_deepspeed.py",
    "test_trainer.py",
]


def matches(entry, test):
    return re.match(".*".join(map(re.escape, entry.split("*"))), test.removeprefix("tests/"))


def pytest_addoption(parser):
    parser.addoption("--tier", choices=["quick", "long"], help="default: both")


def _chosen_tier(config):
    names_files = config.args_source == pytest.Config.ArgsSource.ARGS
    return None if names_files else config.getoption("tier")


def pytest_ignore_collect(collection_path, config):
    """The quick tier does not even import a file that is long as a whole."""
    return (_chosen_tier(config) == "quick" and collection_path.name in LONG) or None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if tier := _chosen_tier(config):
        tiers = {"quick": [], "long": []}
        for item in items:
            is_long = any(matches(entry, item.nodeid) for entry in LONG)
            tiers["long" if is_long else "quick"].append(item)
        items[:] = tiers.pop(tier)
        config.hook.pytest_deselected(items=tiers.popitem()[1])
    places = {name: place for place, name in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))
