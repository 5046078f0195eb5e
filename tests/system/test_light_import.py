"""What a user of plain DDP does not need loads on first use. Each test has a fresh process."""

import ast
import pickle
import pickletools
from pathlib import Path

import torch

import bucketred
from bucketred.integrations.deepspeed.schedules import WarmupLR
from support.commands import python

ON_FIRST_USE = [
    *("_checkpoint", "_cli", "bench", "export", "integrations", "patch"),
    *("_ddp.sharding", "_shard.optimizer", "_shard.unshard.gathering"),
    *("_elastic.directory", "_elastic.membership", "_elastic.steps", "_elastic.transfer"),
    *["_build.images", "_build.nvrtc"] * (torch.version.cuda is None),
]

TRAIN = """
import sys, torch, torch.distributed as dist, bucketred
def show():
    print(*(m.__name__ for name, m in list(sys.modules.items()) if name.startswith("bucketred.")))
show()
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = bucketred.DDP(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters())
model(torch.ones(2)).sum().backward()
optimizer.step()
show()
"""

# The first use of a name may come as late as this, and must know of what happened before.
AT_EXIT = """
import atexit
def save():
    bucketred.save(sys.argv[1], model, optimizer)
    print("saved")
def tear():
    with torch.no_grad():
        model.module.weight += 1
    raise KeyError
if sys.argv[2] == "torn":
    try:
        optimizer.step(tear)
    except KeyError:
        pass
atexit.register(save)
"""


def test_the_import_and_a_plain_step_load_no_other_part():
    result = python("-c", TRAIN)
    assert result.returncode == 0, result.stderr
    for line in result.stdout.splitlines():
        loaded = [name.removeprefix("bucketred.") for name in line.split()]
        assert "_ddp.wrapper" in loaded and not set(ON_FIRST_USE) & set(loaded), line


def test_a_first_save_at_exit_works_and_knows_of_a_step_that_failed_before(tmp_path):
    whole, torn = (python("-c", TRAIN + AT_EXIT, tmp_path / how, how) for how in ("whole", "torn"))
    assert whole.stdout.endswith("saved\n"), whole.stderr
    assert "stopped halfway" in torn.stderr and not torn.stdout.endswith("saved\n")


def test_every_public_name_is_listed_before_its_use_and_is_imported_by_a_star():
    script = """
import pickle, bucketred
assert set(bucketred.__all__) <= set(dir(bucketred)) and not hasattr(bucketred, "sav")
assert pickle.loads(b"cbucketred\\nShardedOptimizer\\n.").__name__ == "ShardedOptimizer"
from bucketred import *
for name in bucketred.__all__:
    assert pickle.loads(pickle.dumps(globals()[name])) is getattr(bucketred, name)
"""
    result = python("-c", script)
    assert result.returncode == 0, result.stderr


def test_type_checkers_see_each_name_where_it_is_loaded_from():
    nodes = ast.walk(ast.parse(Path(bucketred.__file__).read_text()))
    imports = (node for node in nodes if isinstance(node, ast.ImportFrom))
    seen = {alias.name: node.module for node in imports for alias in node.names}
    for name in set(bucketred.__all__) & set(bucketred._LAZY):
        assert seen[name] == f"bucketred.{bucketred._LAZY[name]}"


def test_a_pickled_schedule_names_no_private_module_and_loads_from_its_older_path():
    assert pickletools.optimize(pickle.dumps(WarmupLR, 0)) == b"cbucketred\nWarmupLR\n."
    older = b"cbucketred._deepspeed.schedules\nWarmupLR\n."
    result = python("-c", f"import pickle; print(pickle.loads({older!r}).__name__)")
    assert result.stdout == "WarmupLR\n", result.stderr
