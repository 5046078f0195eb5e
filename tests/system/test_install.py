"""Installing, and compiling at first import, outside the checkout."""

import filecmp
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]

TRAIN = """
import sys, torch, torch.distributed as dist, bucketred
rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
model = bucketred.DDP(torch.nn.Linear(1, 1))
model(torch.tensor([[1.0 + rank]])).sum().backward()
print(model.module.weight.grad.item(), bucketred.__file__)
dist.barrier()
"""

# Builds as in pip's isolated environment, which has no torch.
BUILD_WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from setuptools import build_meta
getattr(build_meta, sys.argv[1])(sys.argv[2])
"""


# Compiling all again would take minutes. So where the checkout's build has the object, this only
# preprocesses, which still needs every source and header to be in the wheel.
QUICK_COMPILER = """#!/bin/sh
for word; do [ "$last" = -o ] && output=$word; last=$word; done
case $output in
*.o | *.gch) [ -f "{objects}/$output" ] && {cxx} "$@" -E && exec cp "{objects}/$output" "$output" ;;
esac
exec {cxx} "$@" -O0
"""


def own_objects():
    """The folder in which the binary that these tests use was built, if it is still there."""
    from bucketred import _C
    from bucketred._build import loader

    binary = Path(_C.__file__)
    folder = loader._work_folder(binary, os.devnull)
    is_current = (folder / "_C.so").exists() and filecmp.cmp(folder / "_C.so", binary, False)
    return folder if is_current else os.devnull


def build(kind, source, folder):
    command = [sys.executable, "-c", BUILD_WITHOUT_TORCH, kind, str(folder)]
    subprocess.run(command, cwd=source, check=True, capture_output=True, timeout=120)
    (made,) = folder.iterdir()
    return made


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    """The contents of the source distribution."""
    work = tmp_path_factory.mktemp("install")
    skipped = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, work / "source", ignore=skipped)
    shutil.unpack_archive(build("build_sdist", source, work / "sdist"), work / "unpacked")
    (unpacked,) = (work / "unpacked").iterdir()
    return unpacked


@pytest.fixture(scope="module")
def site(sdist, tmp_path_factory):
    """The contents of a wheel that was built from it."""
    work = tmp_path_factory.mktemp("wheel")
    zipfile.ZipFile(build("build_wheel", sdist, work / "wheel")).extractall(work / "site")
    return work / "site"


def start(site, cache, *arguments, **variables):
    environment = {**os.environ, "PYTHONPATH": str(site), "BUCKETRED_CACHE": str(cache)}
    environment["TORCH_CUDA_ARCH_LIST"] = "9.0"  # Beside a CUDA build, one image is quicker.
    return subprocess.Popen(
        [sys.executable, "-c", *arguments],
        cwd=site.parent,
        env={**environment, "GLOO_SOCKET_IFNAME": "lo", **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def outputs(*processes):
    try:
        return [process.communicate(timeout=900)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_ranks_that_import_together_compile_once_and_train(site, tmp_path):
    cache, store = tmp_path / "cache", (tmp_path / "store").as_uri()
    quick = tmp_path / "compiler"
    quick.write_text(QUICK_COMPILER.format(cxx=os.environ.get("CXX", "c++"), objects=own_objects()))
    quick.chmod(0o755)
    ranks = (start(site, cache, TRAIN, str(rank), store, CXX=str(quick)) for rank in range(2))
    both = outputs(*ranks)
    assert all(f"1.5 {site}" in output for output in both), both
    assert "".join(both).count("bucketred: compiling for torch") == 1

    (again,) = outputs(start(site, cache, "import bucketred; print('ok')", CXX="no-such-compiler"))
    assert again.endswith("ok\n")
    assert "compiling" not in again


def test_without_a_compiler_the_import_says_what_to_install(site, tmp_path):
    (output,) = outputs(start(site, tmp_path, "import bucketred", PATH=str(tmp_path), CXX=""))
    assert "needs a C++20 compiler" in output
    assert "apt install g++" in output


def test_a_cache_that_cannot_be_written_names_the_setting(site, tmp_path):
    (tmp_path / "file").touch()
    (output,) = outputs(start(site, tmp_path / "file" / "cache", "import bucketred"))
    assert "Set BUCKETRED_CACHE" in output


def test_a_binary_is_not_used_with_another_torch():
    from bucketred._build import extension

    ours = extension.Torch.find()
    others = [replace(ours, version="2.12.0+cu126"), replace(ours, commit="0" * 40)]
    assert len({extension.binary_name(each) for each in [ours, *others]}) == 3


def test_no_package_of_nvidias_is_required_outside_the_tests(site):
    (metadata,) = site.glob("*.dist-info/METADATA")
    lines = re.findall(r"Requires-Dist: (?:nvidia|cuda).*", metadata.read_text())
    assert all(re.fullmatch(r'Requires-Dist: [\w-]+; extra == "test"', line) for line in lines)


def write_torch_metadata(version, write):
    folder = f"torch-{version}.dist-info"
    write(f"{folder}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n")
    write(f"{folder}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    write(f"{folder}/RECORD", "")


@pytest.mark.parametrize(
    ("version", "stays"),
    [("2.11.0", True), ("2.11.0.dev20260101+cu128", True), ("2.11.0a0+eb65b36.nv26.02", True)]
    + [("2.13.0+rocm7.1", True), ("2.16.0+cu132", True), ("2.17.0.dev20261201+cu132", True)]
    + [("3.0.0", True), ("2.10.0", False)],
)
def test_pip_replaces_no_torch_from_2_11_on(site, version, stays, tmp_path):
    """With all extras that use torch, and with another torch on offer."""
    (tmp_path / f"torch-{version}.dist-info").mkdir()
    write_torch_metadata(version, lambda name, text: (tmp_path / name).write_text(text))
    with zipfile.ZipFile(tmp_path / "torch-2.14.1-py3-none-any.whl", "w") as offered:
        write_torch_metadata("2.14.1", offered.writestr)
    (wheel,) = site.parent.glob("wheel/*.whl")
    command = [sys.executable, "-m", "pip", "--isolated", "install", "--dry-run", "--quiet"]
    command += ["--report=-", "--no-index", f"--find-links={tmp_path}", f"{wheel}[test]"]
    variables = {**os.environ, "PYTHONPATH": str(tmp_path), "PIP_CONFIG_FILE": os.devnull}
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    names = {each["metadata"]["name"] for each in json.loads(result.stdout)["install"]}
    assert names - {"bucketred"} == (set() if stays else {"torch"})


# Makes the installed torch pass for another release, which has this binary in the cache.
IMPORT_AS = """
import dataclasses, importlib.util, shutil, sys
from pathlib import Path
import torch.distributed
version, binary, change = sys.argv[1:]
spec = importlib.util.find_spec("bucketred")
sys.modules["bucketred"] = package = importlib.util.module_from_spec(spec)
from bucketred._build import extension, loader
other = dataclasses.replace(extension.Torch.find(), version=version, cuda=None)
extension.Torch.find = lambda: other
if binary:
    shutil.copy(binary, loader.cache_folder() / extension.binary_name(other))
exec(change)
try:
    spec.loader.exec_module(package)
    print("imported", package.DDP.__name__, package.initialize.__name__)
except Exception as error:
    print(f"raised {type(error).__name__}: {error}")
"""
NEWER = (
    "torch 2.99.0. That is newer than the releases that it was tested with, 2.11 to 2.16. Update "
    'bucketred, or go back to one of those: pip install "torch>=2.11,<2.17"'
)
MOVED = "del torch.nn.parallel.DistributedDataParallel"
GONE = "del torch.utils.data.DistributedSampler"  # Only `initialize` needs it, at its first use.


@pytest.mark.parametrize(
    ("version", "binary", "change", "words"),
    [
        ("2.99.0", "good", "", "imported DDP"),
        ("2.99.0", "none", "", f"BuildError: bucketred did not compile against {NEWER}"),
        ("2.99.0", "bad", "", f"BuildError: bucketred did not load with {NEWER}"),
        ("2.99.0", "good", MOVED, f"{NEWER}\nThe error was: ImportError: cannot import name"),
        ("2.99.0", "good", GONE, f"{NEWER}\nThe error was: ImportError: cannot import name"),
        ("2.16.1", "none", "", "did not compile against torch 2.16.1. It needs g++ 11"),
        ("2.16.1", "bad", "", "did not load with torch 2.16.1. Delete"),
        ("2.16.1", "good", MOVED, "raised ImportError: cannot import name"),
        ("2.10.0", "good", "", "torch 2.10.0, which is too old. Run: pip install"),
    ],
)
def test_a_newer_torch_is_tried_and_is_named_as_the_cause_if_it_fails(
    site, version, binary, change, words, tmp_path
):
    from bucketred import _C

    another_library = str(Path(torch.__file__).with_name("lib") / "libc10.so")
    path = {"good": _C.__file__, "bad": another_library, "none": ""}[binary]
    (output,) = outputs(start(site, tmp_path, IMPORT_AS, version, path, change, CXX="false"))
    assert words in output, output


def test_ci_compiles_against_the_newest_tested_torch():
    from bucketred._build import extension

    pin = re.search(
        r"^torch==(\d+)\.(\d+)", (ROOT / "requirements/newest-torch.txt").read_text(), re.M
    )
    assert tuple(map(int, pin.groups())) == extension.NEWEST_TESTED_TORCH


def test_the_wheel_has_every_module(site):
    def modules_in(folder):
        return {path.relative_to(folder) for path in (folder / "bucketred").rglob("*.py")}

    assert modules_in(site) == modules_in(ROOT / "python")


def test_the_wheel_has_the_patchs_commands_as_executable_files(site):
    own = ROOT / "python/bucketred/_cli/commands"
    with zipfile.ZipFile(*site.parent.glob("wheel/*.whl")) as wheel:
        for path in (own / "deepspeed", *(own / "shell").iterdir()):
            entry = wheel.getinfo(str(path.relative_to(ROOT / "python")))
            assert wheel.read(entry) == path.read_bytes() and entry.external_attr >> 16 & 0o100


def test_the_sdist_and_the_wheel_carry_the_licence(sdist, site):
    (info,) = site.glob("*.dist-info")
    assert "License-Expression: MIT" in (info / "METADATA").read_text().splitlines()
    for copy in (sdist / "LICENSE", info / "licenses" / "LICENSE"):
        assert copy.read_text() == (ROOT / "LICENSE").read_text()
