"""What each stage runs. On the simulated card the steps are the same, at small sizes."""

import math
import sys

from gpu_check import selection
from gpu_check.machine import Machine
from gpu_check.steps import Benchmark, Build, Command, Tests

BUILD, ALL_REDUCE = "core/build", "core/all-reduce"

_SCRIPTS = "tests/gpu_check/scripts"
_TORCHRUN = ("-m", "torch.distributed.run")
_BUCKETRED_RUN = ("-m", "bucketred", "run", "--max-replacements=1")
_ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
_FOR_TESTS = ("pytest", "numpy")
_RANK_TESTS = ("--rehearsed", "--device=cuda")


def plan(machine):
    """Maps "stage/step" to each step, in the order in which they start."""
    stages = {"core": _core, "scripts": _scripts, "speed": _speed, "rest": _rest}
    return {
        f"{stage}/{name}": step
        for stage, steps_of in stages.items()
        for name, step in steps_of(machine).items()
    }


def choose(words):
    """The steps that these names of stages and steps stand for. No name means all."""
    known = list(plan(Machine(cards=["any"])))
    stages = list(dict.fromkeys(name.partition("/")[0] for name in known))
    for word in words:
        if word not in known + stages:
            raise LookupError(f"{word} is none of {', '.join(stages)}, nor a step of --list")
    return [name for name in known if not words or {name, name.partition("/")[0]} & set(words)]


def _core(machine):
    all_reduce = _two_ranks(machine, f"{_SCRIPTS}/all_reduce.py")
    kernels = ["tests/unit/test_kernels.py", "-k", "cuda or every_gpu", *_sample(machine)]
    return {
        "build": Build([f"{_SCRIPTS}/build.py", "{folder}/build.json"], seconds=math.inf),
        "all-reduce": Command(all_reduce, seconds=90, variables={"NCCL_DEBUG": "INFO"}),
        "kernels": Tests(kernels, 240, (BUILD,), _FOR_TESTS),
        **_over_nccl(machine, selection.CORE),
    }


def _scripts(machine):
    def job(*arguments, launcher=_TORCHRUN, **options):
        command = _two_ranks(machine, *arguments, launcher=launcher)
        return Command(command, 180, (BUILD, ALL_REDUCE), **options)

    steps, accuracy = (30, 25) if machine.is_simulated else (300, 85)  # Chance is 10%.
    demo = ["examples/digits.py", f"--steps={steps}", f"--min-accuracy={accuracy}"]
    trainer = ["-m", "bucketred.patch", f"{_SCRIPTS}/trainer.py", "{folder}"]
    frameworks, kill = ("transformers", "accelerate"), f"{_SCRIPTS}/kill.py"
    endings = ["-m", "bucketred.patch", f"{_SCRIPTS}/endings.py", "{folder}"]
    sample = ["second-reads-late"] if machine.is_simulated else []  # CI runs all of them anyway.
    endings += [*sample, f"--cards={len(machine.cards)}"]
    return {
        "demo": job(*demo, packages=("sklearn",), says="2 ranks, cuda, nccl"),
        "stage2": job(f"{_SCRIPTS}/sharded.py", "2", "{folder}"),
        "stage3": job(f"{_SCRIPTS}/sharded.py", "3", "{folder}"),
        "trainer": job(*trainer, packages=frameworks),
        "trainer-stage3": job(*trainer, "--stage=3", packages=frameworks, says="ZeRO stage 3"),
        "kill": job(kill, "--min-ranks=1", launcher=_BUCKETRED_RUN, says="Rank 1 is back"),
        "kill-ends-the-job": job(kill, launcher=_BUCKETRED_RUN, exit_code=1, says="Got PeerLost"),
        "exit": job(f"{_SCRIPTS}/exit.py", "--destroy"),
        "exit-without-destroy": job(f"{_SCRIPTS}/exit.py"),
        "endings": Command(endings, 180, (BUILD, ALL_REDUCE), packages=frameworks),
    }


def _speed(machine):
    def bench(*names):
        sizes = ["--small", "--repetitions=2"] if machine.is_simulated else ["--repetitions=20"]
        command = ["-m", "bucketred.bench", *names, "--device=cuda", "--out={folder}", *sizes]
        return Benchmark(command, 180, (BUILD,), variables=_ONE_RANK)

    return {
        "kernels": bench("kernels"),
        "beside-ddp": bench("steps", "gpt2", "transformer", "small"),
        "beside-fsdp2": bench("zero3", "gpt2", "transformer"),
    }


def _rest(machine):
    over_gloo = [
        "tests/device/test_cuda.py",
        "tests/reducer/test_rounds.py",
        *_RANK_TESTS,
        "--backend=gloo",
    ]
    return {
        "doctor": Command(["-m", "bucketred", "doctor"], needs=(BUILD,)),
        "gloo": Tests(over_gloo, 240, (BUILD,), _FOR_TESTS),
        **_over_nccl(machine, selection.SLOW),
        **_other_files(machine),
    }


def _two_ranks(machine, *arguments, launcher=_TORCHRUN):
    """NCCL refuses two ranks on one card, unless it takes them for two hosts. So there, each is
    the only rank of a host of its own. The launcher fills in `${local_rank}`."""
    own_host = ["NCCL_HOSTID=rank${local_rank}", "LOCAL_RANK=0", "LOCAL_WORLD_SIZE=1"]
    variables = own_host if len(machine.cards) == 1 else []
    # Without --local-addr, ranks look this host's name up, which may not work offline.
    flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--no-python", "--"]
    return [*launcher, *flags, "env", *variables, sys.executable, *arguments]


def _over_nccl(machine, files):
    """A step for each file. CI runs them in full anyway, so a rehearsal samples the first."""
    options = [*_RANK_TESTS, "--backend=nccl", *_sample(machine)]
    return {
        file.partition("/test_")[2].removesuffix(".py"): Tests(
            [f"tests/{file}", *options], 240, (BUILD, ALL_REDUCE), _FOR_TESTS
        )
        for file in (files[:1] if machine.is_simulated else files)
    }


def _other_files(machine):
    """All that selection.py does not name, in parts that can run side by side."""
    named = [f"--ignore=tests/{file}" for file in selection.CORE + selection.SLOW]
    arguments = ["tests", *named, *_RANK_TESTS, "--backend=nccl", *_sample(machine)]
    parts = 1 if machine.is_simulated else 3
    return {
        f"others-{part}": Tests(
            [*arguments, f"--part={part}/{parts}"], math.inf, (BUILD, ALL_REDUCE), _FOR_TESTS
        )
        for part in range(1, parts + 1)
    }


def _sample(machine):
    return ["--at-most=5"] if machine.is_simulated else []
