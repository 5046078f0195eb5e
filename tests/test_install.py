"""Installing, and compiling at first import, outside the checkout."""

import filecmp
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]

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
    from bucketred import _C, _loader

    binary = Path(_C.__file__)
    folder = _loader._work_folder(binary, os.devnull)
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
    from dataclasses import replace

    from bucketred import _build

    ours = _build.Torch.find()
    others = [replace(ours, version="2.12.0+cu126"), replace(ours, commit="0" * 40)]
    assert len({_build.binary_stem(torch) for torch in [ours, *others]}) == 3


def test_nccl_is_an_extra_and_never_a_requirement(site):
    (metadata,) = site.glob("*.dist-info/METADATA")
    lines = [line for line in metadata.read_text().splitlines() if "Requires-Dist: nvidia" in line]
    assert lines == ['Requires-Dist: nvidia-nccl-cu12; extra == "cu12"']


def test_the_wheel_has_every_module(site):
    def modules_in(folder):
        return {path.relative_to(folder) for path in (folder / "bucketred").rglob("*.py")}

    assert modules_in(site) == modules_in(ROOT / "python")


def test_the_sdist_and_the_wheel_carry_the_licence(sdist, site):
    (info,) = site.glob("*.dist-info")
    assert "License-Expression: MIT" in (info / "METADATA").read_text().splitlines()
    for copy in (sdist / "LICENSE", info / "licenses" / "LICENSE"):
        assert copy.read_text() == (ROOT / "LICENSE").read_text()
