"""The build cache repairs itself, and needs no `flock`. A stand-in takes the compiler's place."""

import ctypes
import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from bucketred import _C
from bucketred._build import cache as _cache
from bucketred._build import extension, loader

SMALL_BINARY = Path(torch._C.__file__)
DAMAGE = {
    "empty": lambda data: b"",
    "half": lambda data: data[: len(data) // 2],
    "a byte short": lambda data: data[:-1],
    "zeros": lambda data: bytes(len(data)),
    "a tail of zeros": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
}

HOLD = """
import sys
from pathlib import Path
sys.path.append(sys.argv[1])
from _build import cache as _cache
with _cache.claim(Path(sys.argv[2]), lambda: False, print):
    print("held", flush=True)
    sys.stdin.read()
"""


class Cache:
    def __init__(self, folder):
        self.target, self.builds = extension.Torch.find(), []
        self.binary = folder / extension.binary_name(self.target)
        self.lock = folder / f"{extension.target_name(self.target)}.compiling"
        self.objects = folder / "objects"
        self.before_linking = lambda: None

    def compile(self, target, folder):
        self.builds.append(sorted(path.name for path in folder.glob("*")))
        self.before_linking()
        folder.mkdir(exist_ok=True)
        return Path(shutil.copy(SMALL_BINARY, folder / "_C.so"))

    def obtain(self):
        found = loader.find_binary(self.target) or loader._compile_once(self.target)
        assert found.read_bytes() == SMALL_BINARY.read_bytes()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    def no_locks(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    made = Cache(tmp_path)
    monkeypatch.setenv("BUCKETRED_CACHE", str(tmp_path))
    monkeypatch.setattr(extension, "compile_extension", made.compile)
    monkeypatch.setattr(loader, "_SHIPPED", tmp_path / "shipped")
    monkeypatch.setattr(loader, "_work_folder", lambda *_: made.objects)
    monkeypatch.setattr(_cache, "_POLL_SECONDS", 0.01)
    for name in ("flock", "lockf"):
        monkeypatch.setattr(fcntl, name, no_locks)
    return made


@pytest.fixture
def holder(cache):
    command = [sys.executable, "-S", "-c", HOLD, extension.PACKAGE, cache.lock]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"held\n"
        yield process
        process.kill()


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_binary_that_was_copied_without_its_checksum_is_judged_by_its_structure(damage, tmp_path):
    copy = Path(shutil.copy(_C.__file__, tmp_path))
    assert _cache.is_whole(copy)
    copy.write_bytes(DAMAGE[damage](copy.read_bytes()))
    assert not _cache.is_whole(copy)


@pytest.mark.parametrize("damage", [*DAMAGE.values(), lambda d: d[:999] + b"hole" + d[1003:]])
def test_a_damaged_binary_is_compiled_again_once(cache, damage, capsys):
    cache.obtain()
    cache.binary.write_bytes(damage(cache.binary.read_bytes()))
    cache.obtain(), cache.obtain()
    assert len(cache.builds) == 2 and not cache.lock.exists()
    assert f"{cache.binary} is damaged" in capsys.readouterr().err


def test_a_damaged_binary_of_the_wheel_gives_way_to_one_in_the_cache(cache):
    loader._SHIPPED.mkdir()
    (loader._SHIPPED / cache.binary.name).write_bytes(SMALL_BINARY.read_bytes()[:5000])
    cache.obtain(), cache.obtain()
    assert len(cache.builds) == 1


def test_ranks_wait_for_one_that_compiles_slowly_and_say_so(cache, monkeypatch):
    said, all_wait = [], threading.Event()

    def say(message):
        said.append(message)
        if sum(f"waiting for process {os.getpid()} on " in each for each in said) == 7:
            threading.Timer(1.5 * _cache.SILENCE_SECONDS, all_wait.set).start()

    monkeypatch.setattr(_cache, "SILENCE_SECONDS", 2.0)
    monkeypatch.setattr(extension, "say", say)
    cache.before_linking = lambda: all_wait.wait(60)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: cache.obtain(), range(8)))
    assert all_wait.is_set() and len(cache.builds) == 1, said


def test_the_lock_of_a_killed_process_is_taken_without_a_wait(cache, holder, capsys):
    holder.kill(), holder.wait()
    cache.obtain()
    assert "waiting" not in capsys.readouterr().err


@pytest.mark.parametrize("text", [None, "", "far 1 another-boot 0123"])
def test_the_lock_of_a_frozen_process_or_a_dead_host_is_taken_over(
    cache, holder, text, monkeypatch, capsys
):
    monkeypatch.setattr(_cache, "SILENCE_SECONDS", 0.2)
    holder.send_signal(signal.SIGSTOP)
    if text is not None:
        cache.lock.write_text(text)
    cache.obtain()
    assert "has given no sign of life, so its lock is taken over" in capsys.readouterr().err


def test_only_whole_objects_are_used_again(cache):
    cache.objects.mkdir()
    shutil.copy(SMALL_BINARY, cache.objects / "whole.o")
    for name in ("torn.o", "libcore.a", "_C.so"):
        (cache.objects / name).write_bytes(SMALL_BINARY.read_bytes()[:100])
    cache.obtain()
    assert cache.builds == [["unfinished", "whole.o"]]


def test_a_build_that_fails_starts_afresh_only_if_the_last_was_cut_short(cache):
    def fail_on_what_is_left():
        if (cache.objects / "build.ninja").exists():
            raise extension.BuildError("planted")

    cache.objects.mkdir()
    (cache.objects / "build.ninja").touch()
    cache.before_linking = fail_on_what_is_left
    for _ in range(2):
        with pytest.raises(ImportError, match="planted"):
            cache.obtain()
    (cache.objects / "unfinished").touch()
    cache.obtain()


TINY_PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(tiny LANGUAGES CXX)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_library(core STATIC core.cpp)
add_library(_C MODULE answer.cpp)
set_target_properties(_C PROPERTIES PREFIX "")
target_link_libraries(_C core)
"""


def test_the_real_tools_get_over_a_cache_in_which_every_file_is_truncated(tmp_path, monkeypatch):
    (root := tmp_path / "root").mkdir()
    (root / "setup.py").touch()
    (root / "CMakeLists.txt").write_text(TINY_PROJECT)
    (root / "core.cpp").write_text("int half() { return 21; }")
    (root / "answer.cpp").write_text('int half(); extern "C" int answer() { return 2 * half(); }')
    monkeypatch.setenv("BUCKETRED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(extension, "source_root", lambda: root)
    target = extension.Torch.find()
    loader._compile_once(target)
    for path in filter(Path.is_file, (tmp_path / "cache").rglob("*")):
        os.truncate(path, path.stat().st_size // 2)
    assert loader.find_binary(target) is None
    assert ctypes.CDLL(loader._compile_once(target)).answer() == 42


def test_a_full_disk_leaves_nothing_that_the_next_import_trips_over(cache, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(ImportError, match="No space.*Set BUCKET"):
        patch.setattr(os, "fsync", full)
        cache.obtain()
    assert list(cache.binary.parent.iterdir()) == [cache.objects]
    cache.obtain()
