"""Builds the C++ tests of `core` under ASan and UBSan, and runs each as a case of its own."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

# Read from the sources, so that collecting tests compiles nothing.
NAMES = sorted(
    name
    for source in (ROOT / "tests" / "core").glob("*.cpp")
    for name in re.findall(r"^TEST\(\s*(\w+)\)", source.read_text(), re.MULTILINE)
)


def find_tool(name: str) -> str:
    folders = [str(Path(sys.executable).parent), *os.get_exec_path()]
    tool = shutil.which(name, path=os.pathsep.join(folders))
    if tool is None:
        pytest.fail(f"{name} is neither beside {sys.executable} nor on PATH.", pytrace=False)
    return tool


def run(*command: str | Path, deadline: float) -> str:
    done = subprocess.run(
        command, capture_output=True, text=True, errors="replace", timeout=deadline
    )
    if done.returncode != 0:
        pytest.fail(f"Exit status {done.returncode}\n{done.stdout}{done.stderr}", pytrace=False)
    return done.stdout


@pytest.fixture(scope="module")
def core_tests() -> Path:
    """The objects stay in the checkout, so that a later run compiles only what has changed."""
    cmake, folder = find_tool("cmake"), ROOT / "build" / "core-tests"
    cache = folder / "CMakeCache.txt"
    if cache.exists() and f"CMAKE_HOME_DIRECTORY:INTERNAL={ROOT}\n" not in cache.read_text():
        shutil.rmtree(folder)  # The checkout has moved, which CMake does not accept.
    options = [
        "-GNinja",
        f"-DCMAKE_MAKE_PROGRAM={find_tool('ninja')}",
        "-DBUCKETRED_CORE_TESTS=ON",
        "-DBUCKETRED_WERROR=ON",
    ]
    run(cmake, "-S", ROOT, "-B", folder, *options, deadline=120)
    run(cmake, "--build", folder, deadline=900)
    return folder / "core_tests"


def test_every_test_in_the_binary_is_collected(core_tests: Path) -> None:
    assert NAMES
    assert run(core_tests, "--list", deadline=60).split() == NAMES


@pytest.mark.parametrize("name", NAMES)
def test_core(core_tests: Path, name: str) -> None:
    assert run(core_tests, name, deadline=300).split() == [name]
