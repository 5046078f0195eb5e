"""`make gpu-check`: all that only a GPU can check, offline, on one card or many.

It installs nothing. It needs a CUDA build of torch, nvcc, g++, cmake, ninja and pytest.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# These files have no use for a GPU, and some need the network.
NOT_ON_A_GPU = [
    "test_accelerate.py",
    "test_bench.py",
    "test_chaos.py",
    "test_checkpoints_export.py",
    "test_collectives.py",
    "test_core.py",
    "test_deepspeed_config.py",
    "test_deepspeed_itself.py",
    "test_docs.py",
    "test_examples.py",
    "test_extras.py",
    "test_five_failures.py",
    "test_install.py",
    "test_kernels.py",
    "test_launcher.py",
    "test_lightning.py",
    "test_patch.py",
    "test_patch_deepspeed.py",
    "test_protocol.py",
    "test_replacements.py",
    "test_restart.py",
    "test_soak.py",
    "test_sum_kernel.py",
    "test_threads.py",
    "test_trainer.py",
    "test_trainer_deepspeed.py",
    "test_transformers4.py",
]

HAS_KERNELS = """
import bucketred, torch
assert bucketred._C.is_fused(torch.device("cuda", 0)), "the CUDA kernels are not in this build"
"""


def count_cards():
    try:
        import torch
    except ImportError:
        sys.exit(f"gpu-check: {sys.executable} has no torch, so no GPU can be used. Set PYTHON=...")
    if not torch.cuda.is_available():
        sys.exit(f"gpu-check: torch {torch.__version__} finds no GPU, so nothing was checked.")
    cards = torch.cuda.device_count()
    print(f"gpu-check: torch {torch.__version__}, {cards} x {torch.cuda.get_device_name()}")
    return cards


def stages(cards):
    pytest = ["-m", "pytest", "-q"]
    on_cuda = [*pytest, "--device", "cuda", *(f"--ignore=tests/{name}" for name in NOT_ON_A_GPU)]
    bench = ["-m", "bucketred.bench", "--device", "cuda"]
    one_card = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    return [
        ("the doctor", ["-m", "bucketred", "doctor"], {}),
        ("kernels against the CPU's", [*pytest, "tests/test_kernels.py"], {}),
        ("two ranks on one card, over Gloo", [*on_cuda, "--ranks", "2"], one_card),
        ("over NCCL", [*on_cuda, "--backend", "nccl", "--ranks", str(max(cards, 2))], {}),
        ("benchmarks", bench, {}),
    ]


def passes(name, arguments, variables):
    print(f"\ngpu-check: {name}", flush=True)
    path = os.pathsep.join(filter(None, [str(ROOT / "python"), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, **variables}
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment).returncode == 0


def main():
    cards = count_cards()
    if not passes("build", ["-c", HAS_KERNELS], {}):
        sys.exit("gpu-check: the CUDA build failed. It needs nvcc of torch's CUDA major version.")
    results = {stage[0]: passes(*stage) for stage in stages(cards)}
    print()
    for name, passed in results.items():
        print(f"gpu-check: {'passed' if passed else 'FAILED'}  {name}")
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
