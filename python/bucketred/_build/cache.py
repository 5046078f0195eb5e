"""Files in the build cache, which may be shared by hosts that die, and may lie on a full disk.

Nothing is trusted because it exists. A file is checked before each use, and a damaged one is made
again. The lock only saves work: each file is written under a private name, and then renamed.
"""

import contextlib
import errno
import os
import re
import secrets
import socket
import struct
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

SILENCE_SECONDS = 20.0  # A lock's holder counts as dead once it has been silent for this long.
_POLL_SECONDS = 0.2


def is_whole(path: Path) -> bool:
    """Whether a binary, an object or a kernel image is undamaged. A truncated one is a SIGBUS."""
    try:
        data = path.read_bytes()
    except OSError:
        return False
    with contextlib.suppress(OSError):  # One that was copied here may have no checksum.
        if re.fullmatch(b"[0-9a-f]{8}", stored := _checksum_file(path).read_bytes()):
            return stored == _checksum(data)
    return data.rstrip().endswith(b"}") if path.suffix == ".ptx" else _is_whole_elf(data)


def _is_whole_elf(data: bytes) -> bool:
    """For 64-bit ELF. The tables come last, so they are what a short or zero-filled file lacks."""
    if data[:5] != b"\x7fELF\x02" or len(data) < 64:
        return False
    order = "<" if data[5] == 1 else ">"
    segments_at, sections_at = struct.unpack_from(f"{order}QQ", data, 32)
    segment_size, segments, size, count = struct.unpack_from(f"{order}4H", data, 54)
    if segments_at + segment_size * segments > len(data) or sections_at + 64 > len(data):
        return False
    count = count or struct.unpack_from(f"{order}Q", data, sections_at + 32)[0]  # From 65,280 on.
    if size != 64 or not count or sections_at + size * count > len(data):
        return False
    (last_kind,) = struct.unpack_from(f"{order}I", data, sections_at + size * (count - 1) + 4)
    return bool(last_kind)


def publish(source: Path, target: Path) -> None:
    """Readers see the whole file or none, also after a loss of power."""
    data = source.read_bytes()
    partial = target.with_name(f"{target.name}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # Not every file system has modes.
            partial.chmod(source.stat().st_mode)
        _checksum_file(target).unlink(missing_ok=True)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        _checksum_file(target).write_bytes(_checksum(data))


def _checksum_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.crc32")


def _checksum(data: bytes) -> bytes:
    return b"%08x" % zlib.crc32(data)


@contextlib.contextmanager
def claim(lock: Path, is_done: Callable[[], bool], say: Callable[[str], None]) -> Iterator[bool]:
    """Waits until the work is done or the lock is free. Yields whether this process is to do it.

    The lock is a file that its holder keeps rewriting. It needs no `flock`, which some file systems
    lack and others keep for a dead host, and no clocks that agree.
    """
    me = f"{socket.gethostname()} {os.getpid()} {_pid_space()} {secrets.token_hex(8)}"
    is_over = threading.Event()
    try:
        if is_held := _acquire(lock, me, is_done, say):
            threading.Thread(target=_keep_alive, args=(lock, me, is_over), daemon=True).start()
        yield is_held and not is_done()
    finally:
        is_over.set()
        with contextlib.suppress(OSError):
            if (_read(lock) or "").startswith(me):
                lock.unlink()


def _acquire(lock: Path, me: str, is_done: Callable[[], bool], say: Callable[[str], None]) -> bool:
    seen, since, named = None, time.monotonic(), None
    while True:
        if (text := _read(lock)) is None:
            if is_done():
                return False
            _create(lock, me)
            time.sleep(_POLL_SECONDS)  # Another waiter may still be removing a dead holder's file.
            continue
        if text.startswith(me):
            return True
        if text != seen:
            seen, since = text, time.monotonic()
        host, pid, space, *_ = *text.split(), "", "", ""
        holder = f"process {pid} on {host}" if pid else "another process"
        if space == _pid_space() and pid.isdecimal() and _has_ended(int(pid)):
            lock.unlink(missing_ok=True)
        elif time.monotonic() - since > SILENCE_SECONDS:
            say(f"{holder} has given no sign of life, so its lock is taken over.")
            lock.unlink(missing_ok=True)
        else:
            if holder != named and time.monotonic() - since > _POLL_SECONDS / 2:
                say(
                    f"waiting for {holder}, which is compiling and holds {lock}. If it gives no "
                    f"sign of life for {SILENCE_SECONDS:g} s, this process compiles instead."
                )
                named = holder
            time.sleep(_POLL_SECONDS)


def _read(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace")
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):  # On NFS, another host has just removed it.
            return None
        raise


def _create(path: Path, me: str) -> None:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:
        return
    try:
        with open(descriptor, "w") as file:
            with contextlib.suppress(OSError):  # Other users of the cache must read it.
                os.fchmod(descriptor, 0o644)
            file.write(me)
    except OSError:
        path.unlink(missing_ok=True)
        raise


def _keep_alive(path: Path, me: str, is_over: threading.Event) -> None:
    while not is_over.wait(SILENCE_SECONDS / 10):
        with contextlib.suppress(OSError), open(path, "r+", errors="replace") as file:
            if file.read().startswith(me):
                file.seek(0)
                file.write(f"{me} {secrets.token_hex(4)}")


def _pid_space() -> str:
    """The same for processes that can see each other's ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return secrets.token_hex(8)


def _has_ended(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (OSError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)
    return False
