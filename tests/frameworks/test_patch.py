"""`python -m bucketred.patch`, on scripts that never name bucketred."""

import venv

import pytest

from support.commands import path_with, python

PATCH = ["-m", "bucketred.patch"]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
IN_USE = "bucketred: this run uses bucketred.DDP"
UNUSED = "bucketred: the script built no DistributedDataParallel"

# Stock DDP raises "marked as ready twice" in `train`.
TRAIN = """
import pickle
import sys
import torch
import torch.distributed as dist
import torch.nn.parallel.distributed as defining
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

class Twice(torch.nn.Linear):
    def forward(self, x):
        return sum(checkpoint(super(Twice, self).forward, x, use_reentrant=True) for _ in "12")

class Subclass(DDP):
    def __init__(self, module):
        DDP.__init__(self, module)

def train(wrap=DDP):
    model = wrap(Twice(1, 1))
    assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
    assert wrap is Subclass or type(model) is DistributedDataParallel
    assert wrap is Subclass or type(model).__name__ == "DistributedDataParallel"
    assert type(pickle.loads(pickle.dumps(model))) is type(model)
    model(torch.tensor([[1.0 + dist.get_rank()]], requires_grad=True)).sum().backward()
    sys.stdout.write(f"gradient {model.module.weight.grad.item()}\\n")
"""

EVERY_SPELLING = """
dist.init_process_group("gloo")
for wrap in (
    torch.nn.parallel.DistributedDataParallel,
    defining.DistributedDataParallel,
    DistributedDataParallel,
    DDP,
    Subclass,
):
    train(wrap)

class Three(torch.nn.Sequential):
    def forward(self, x):  # The compiler skips torch's own.
        return self[2](self[1](self[0](x)))

graphs = []
model = DDP(Three(*(torch.nn.Linear(600, 600) for _ in range(3))), bucket_cap_mb=1)
backend = lambda graph, inputs: graphs.append(graph) or graph
torch.compile(model, backend=backend)(torch.ones(1, 600)).sum().backward()
sys.stdout.write(f"{len(graphs)} graphs\\n")
"""

SPAWN = """
def main(rank, store):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    train()

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[1],), nprocs=2)
"""

LIGHTNING = """
import lightning

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.twice = Twice(1, 1)

    def training_step(self, batch):
        return self.twice(batch.requires_grad_()).sum()

    def on_after_backward(self):
        sys.stdout.write(f"gradient {self.twice.weight.grad.item()}\\n")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

trainer = lightning.Trainer(accelerator="cpu", devices=2, max_steps=1, barebones=True)
trainer.fit(Module(), torch.utils.data.DataLoader(torch.tensor([[1.0], [2.0]])))
"""

EVALUATES_FIRST = """
import sys, accelerate, lightning, torch, torch.distributed as dist, transformers
import bucketred.integrations.transformers as ours

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)
        torch.nn.init.zeros_(self.layer.weight)

    def forward(self, x, labels):
        return {"loss": (self.layer(x)[:, 0] - labels).square().mean()}

    def training_step(self, batch):
        return self(**batch)["loss"]

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def check(model):
    dist.all_gather_object(both := [0, 0], model.layer.weight.tolist())
    assert both[0] == both[1] and model.layer.weight.any(), both
    sys.stdout.write("together\\n")

def trainer(kind, model, **options):
    arguments = transformers.TrainingArguments(
        "out", use_cpu=True, ddp_backend="gloo", max_steps=2, learning_rate=0.1, report_to=[],
        save_strategy="no", disable_tqdm=True, **options
    )
    return kind(model, arguments, train_dataset=data, eval_dataset=data[:8])

torch.manual_seed(0)
torch.compiler.set_stance("force_eager")
data = [{"x": torch.randn(8), "labels": torch.randn(())} for _ in range(32)]
for kind in (transformers.Trainer, ours.Trainer):
    first = trainer(kind, model := Model())
    first.predict(data)
    first.train(), check(model)
    first.evaluate(), first.train(), check(model)
    trainer(kind, model).train(), first.train(), check(model)

for frozen, again in ((False, True), (False, False), (True, False)):
    accelerator, model = accelerate.Accelerator(cpu=True), Model().requires_grad_(not frozen)
    accelerator.prepare_model(model, evaluation_mode=True)
    optimizer = accelerator.prepare(model.requires_grad_().configure_optimizers())
    outer = accelerator.prepare(model) if again else model
    for batch in accelerator.prepare(torch.utils.data.DataLoader(data, 8)):
        accelerator.backward(outer(**batch)["loss"])
        optimizer.step()
    check(model)

fitter = lightning.Trainer(accelerator="cpu", devices=2, max_steps=2, barebones=True)
fitter.validate(model := Model(), loader := torch.utils.data.DataLoader(data, 8))
fitter.fit(model, loader), check(model)

for kind in (transformers.Trainer, ours.Trainer):
    accelerate.state.AcceleratorState._reset_state()
    first = trainer(kind, model := Model(), torch_compile_backend="eager")
    first.evaluate(), first.train(), check(model)
    assert hasattr(first.model_wrapped, "_orig_mod")
"""

DESCRIBE = """
import sys
print(sys.argv, sys.path, sys.flags, sys.warnoptions, "torch" in sys.modules)
print(__name__, __file__, __spec__ and __spec__.name, sys.modules["sitecustomize"].OWN)
"""


def write(folder, text, name="train.py"):
    (folder / name).write_text(text)
    return folder / name


def assert_trained(result, gradients=2):
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("gradient 3.0\n") == gradients, result.stdout
    assert result.stderr.count(IN_USE) == result.stderr.count("bucketred: ") == 1, result.stderr


def test_under_torchrun_every_spelling_is_ours_and_compiled_graphs_split_at_buckets(tmp_path):
    result = python(*TORCHRUN, *PATCH, write(tmp_path, TRAIN + EVERY_SPELLING))
    assert_trained(result, gradients=10)
    assert result.stdout.count("3 graphs") == 2


def test_spawned_children_are_patched(tmp_path):
    script = write(tmp_path, TRAIN + SPAWN)
    assert_trained(python(*PATCH, script, (tmp_path / "store").as_uri()))


def test_the_ranks_that_lightning_launches_are_patched(tmp_path):
    pytest.importorskip("lightning")
    assert_trained(python(*PATCH, write(tmp_path, TRAIN + LIGHTNING), cwd=tmp_path))


@pytest.mark.parametrize(
    ("target", "ending", "status"),
    [(["folder/job.py"], "raise KeyError('mine')", 1), (["-m", "folder.job"], "sys.exit(7)", 7)],
    ids=["script", "module"],
)
def test_a_script_sees_and_leaves_what_plain_python_would(target, ending, status, tmp_path):
    for name in ("folder", "site", "temporary"):
        (tmp_path / name).mkdir()
    write(tmp_path / "folder", DESCRIBE + ending, "job.py")
    write(tmp_path / "site", "OWN = 'the hidden sitecustomize ran'", "sitecustomize.py")
    path = path_with(tmp_path / "site")
    options = {"cwd": tmp_path, "PYTHONPATH": path, "TMPDIR": str(tmp_path / "temporary")}
    flags, arguments = ["-s", "-W", "ignore"], [*target, "--help", "two words", "-m"]

    plain = python(*flags, *arguments, **options)
    patched = python(*flags, *PATCH, *arguments, **options)
    assert patched.returncode == plain.returncode == status
    assert patched.stdout == plain.stdout and "sitecustomize ran" in plain.stdout
    if status == 1:
        assert patched.stderr == plain.stderr and "KeyError" in plain.stderr
    else:
        assert patched.stderr.startswith(UNUSED)
    assert not list((tmp_path / "temporary").iterdir())


def test_a_child_that_is_another_python_without_bucketred_keeps_its_torch_and_says_so(tmp_path):
    venv.create(tmp_path / "other")
    write(tmp_path / "other", "OWN = 'its own torch'", "torch.py")
    script = """
import os, subprocess
startup = os.environ["PYTHONPATH"].split(os.pathsep)[0]
command = [os.path.abspath("other/bin/python"), "-c", "import torch; print(torch.OWN)"]
subprocess.run(command, cwd="other", env={**os.environ, "PYTHONPATH": startup}, check=True)
"""
    result = python(*PATCH, write(tmp_path, script), cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "its own torch\n"), result.stderr
    assert result.stderr.count("has no bucketred, so it keeps torch's") == 1


def test_training_on_several_ranks_without_a_wrapper_is_reported_at_the_first_step(tmp_path):
    script = """
import sys, bucketred, torch
from torch.testing._internal.distributed.fake_pg import FakeStore
assert torch.nn.parallel.DistributedDataParallel is bucketred.DDP is not bucketred.DDP.__base__
assert sys.argv[1:] == ["--local-rank=0", "x"]
torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
for _ in range(2):
    optimizer.step()
    print("stepped", file=sys.stderr)
"""
    # As torch.distributed.launch would call it.
    result = python(*PATCH, "--local-rank=0", write(tmp_path, script), "x")
    assert result.returncode == 0, result.stderr
    notice, rest = result.stderr.split("stepped", 1)
    assert "FSDP is not taken over" in notice
    assert "FSDP" not in rest and UNUSED in rest


@pytest.mark.parametrize("summed", ["loss.detach()", "module.weight.grad"])
def test_ranks_without_a_wrapper_fail_unless_they_average_by_hand(summed, tmp_path):
    script = f"""
import torch, torch.distributed as dist
dist.init_process_group("gloo")
optimizer = torch.optim.SGD((module := torch.nn.Linear(4, 1, bias=False)).parameters())
for _ in range(2):
    (loss := module(torch.randn(4)).sum()).backward()
    dist.all_reduce({summed})
    optimizer.step()
dist.barrier()
dist.destroy_process_group()
"""
    result = python(*TORCHRUN, *PATCH, write(tmp_path, script))
    fails = "grad" not in summed
    assert bool(result.returncode) == ("nothing averaged its" in result.stderr) == fails


def test_a_model_is_wrapped_whatever_the_frameworks_have_done_with_it_before(tmp_path):
    for name in ("transformers", "accelerate", "lightning"):
        pytest.importorskip(name)
    result = python(*TORCHRUN, *PATCH, write(tmp_path, EVALUATES_FIRST), cwd=tmp_path, deadline=400)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("together\n") == 2 * 12, result.stdout


@pytest.mark.parametrize(
    ("command", "status", "text"),
    [
        ([*PATCH, "--help"], 0, "usage: python -m bucketred.patch script.py"),
        (PATCH, 2, "Name a script"),
        ([*PATCH, "missing.py"], 2, "There is no script"),
        (["-E", *PATCH, __file__], 2, "would keep the patch from loading"),
    ],
    ids=["help", "nothing", "missing", "no environment"],
)
def test_a_command_that_runs_nothing_says_why(command, status, text):
    result = python(*command)
    assert result.returncode == status
    assert text in (result.stderr if status else result.stdout)
