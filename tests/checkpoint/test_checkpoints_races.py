"""Saves to one path, with their file operations interleaved in many orders."""

import io
import itertools
import os
import random
import shutil
import threading

import pytest

import bucketred
from bucketred._checkpoint import folder

_FILES = (folder.INDEX, "__0_0.distcp")
_OPERATIONS = ("stat", "listdir", "scandir", "open", "mkdir", "unlink", "rmdir", "replace")


class _Job(threading.Thread):
    """It stops before each file operation, so a job that is not resumed has been killed there."""

    def __init__(self, action):
        super().__init__(daemon=True)
        self._action, self._left = action, 0
        self._may_run, self._has_paused = threading.Semaphore(0), threading.Semaphore(0)
        self.is_done, self.error = False, None
        self.start()

    def run(self):
        self._may_run.acquire()
        try:
            self._action()
        except Exception as error:
            self.error = error
        self.is_done = True
        self._has_paused.release()

    def before_operation(self):
        if self._left == 0:
            self._has_paused.release()
            self._may_run.acquire()
        self._left -= 1

    def advance(self, operations=10**6):
        if operations and not self.is_done:
            self._left = operations
            self._may_run.release()
            assert self._has_paused.acquire(timeout=60)


@pytest.fixture(autouse=True)
def pausing(monkeypatch):
    def wrap(operation):
        def paused(*arguments, **options):
            if isinstance(job := threading.current_thread(), _Job):
                job.before_operation()
            return operation(*arguments, **options)

        return paused

    for owner, name in [(io, "open"), *((os, name) for name in _OPERATIONS)]:
        monkeypatch.setattr(owner, name, wrap(getattr(owner, name)))
    monkeypatch.setattr(folder, "sync", lambda path: None)
    monkeypatch.setattr(folder, "_contested", set())


def save(root, text):
    with folder.new_generation(root) as data, folder.explaining_cancellation(data):
        for name in _FILES:
            (data / name).write_text(text)
        folder.commit(data, {name: folder.measure(data / name) for name in _FILES})


def stored(root):
    if folder.why_absent(root):
        return None
    (manifest := folder.read_manifest(root)).verify()
    return (manifest.data / folder.INDEX).read_text()


def race(root, first, turns, names="ab"):
    """Returns whether each job was done before it had used up its turns."""
    shutil.rmtree(root, ignore_errors=True)
    folder._contested.clear()
    if first:
        save(root, first)
    jobs = {name: _Job(lambda name=name: save(root, name)) for name in names}
    seen = [first]

    def advance(name, *operations):
        jobs[name].advance(*operations)
        if (now := stored(root)) != seen[-1]:
            assert now == name, turns
            seen.append(now)

    for name, operations in turns:
        advance(name, operations)
    were_done = [job.is_done for job in jobs.values()]
    for name, job in jobs.items():
        advance(name)
        assert (name in seen) == (job.error is None), (turns, job.error)
        assert job.error is None or "Another save began" in str(job.error), (turns, job.error)
    assert len(seen) > 1 and len(list(root.iterdir())) == 2, turns
    return were_done


@pytest.mark.parametrize("first", [None, "old"])
def test_two_saves_leave_a_whole_checkpoint_at_every_moment_and_one_succeeds(tmp_path, first):
    for before in itertools.count():
        for between in itertools.count(1 + before % 4, 4):
            done = race(tmp_path / "last", first, [("a", before), ("b", between)])
            if done[1]:
                break
        if done[0]:
            break
    assert before > 20


def test_three_saves_in_random_orders_do_too(tmp_path):
    for seed in range(int(os.environ.get("BUCKETRED_TEST_SEEDS", 4)) * 25):
        draw = random.Random(seed)
        turns = [(draw.choice("abc"), draw.choice([1, 1, 2, 3, 8])) for _ in range(40)]
        race(tmp_path / "last", draw.choice([None, "old"]), turns, "abc")


def test_a_save_frees_the_room_of_a_killed_one_before_it_writes(tmp_path):
    root = tmp_path / "last"
    for operations in itertools.count(1):
        save(root, "old")
        (killed := _Job(lambda: save(root, "killed"))).advance(operations)
        with folder.new_generation(root):
            assert len(list(root.iterdir())) == 4, "the manifest, a draft and their generations"
        if killed.is_done:
            break
        killed.advance()
        folder._contested.clear()
    assert operations > 20


def test_a_job_whose_save_was_cancelled_lets_its_rival_finish(tmp_path):
    rival = folder.new_generation(tmp_path)
    with pytest.raises(bucketred.Error), folder.new_generation(tmp_path) as mine:
        theirs = rival.__enter__()
        with folder.explaining_cancellation(mine):
            (mine / folder.INDEX).write_text("mine")
    save(tmp_path, "mine")
    (theirs / folder.INDEX).write_text("theirs")
    folder.commit(theirs, {folder.INDEX: folder.measure(theirs / folder.INDEX)})
    rival.__exit__(None, None, None)
    assert stored(tmp_path) == "theirs" and len(list(tmp_path.iterdir())) == 2


def test_two_writers_of_one_file_both_succeed_and_an_old_draft_is_cleared(tmp_path):
    file, abandoned = tmp_path / "latest", tmp_path / ".latest.0123abcd"
    abandoned.touch()
    os.utime(abandoned, (0, 0))
    for operations in range(1, 12):
        slow = _Job(lambda: folder.write_atomically(file, lambda draft: draft.write_text("slow")))
        slow.advance(operations)
        folder.write_atomically(file, lambda draft: draft.write_text("quick"))
        slow.advance()
        assert slow.error is None and file.read_text() in ("slow", "quick")
    assert list(tmp_path.iterdir()) == [file]
