"""NVRTC, which every CUDA build of torch brings. Run as a script, this file compiles one image."""

import contextlib
import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path


class CompileError(Exception):
    """Its text is what the compiler printed."""


class Nvrtc:
    def __init__(self, path: str) -> None:
        self.path = path
        if os.path.isabs(path):  # NVRTC opens its builtins by name, not always in its own folder.
            for builtins in Path(path).parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
        self._library = ctypes.CDLL(path)
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p

    @staticmethod
    def find(cuda: str) -> "Nvrtc | None":
        """One of that CUDA's major version: pip's, the system's, or a toolkit's."""
        major = cuda.partition(".")[0]
        name = f"libnvrtc.so.{major}"
        in_pip = [folder / "lib" / name for folder in pip_folders(cuda, "cuda_nvrtc")]
        others = [folder / lib / name for folder in toolkit_folders() for lib in ("lib64", "lib")]
        for path in (*filter(os.path.exists, in_pip), name, *filter(os.path.exists, others)):
            with contextlib.suppress(OSError):
                return Nvrtc(str(path))
        return None

    @property
    def version(self) -> str:
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("Version", ctypes.byref(major), ctypes.byref(minor))
        return f"{major.value}.{minor.value}"

    def capabilities(self) -> list[int]:
        count = ctypes.c_int()
        self._call("GetNumSupportedArchs", ctypes.byref(count))
        known = (ctypes.c_int * count.value)()
        self._call("GetSupportedArchs", known)
        return list(known)

    def compile(self, source: Path, output: Path, options: list[str], *, werror: bool) -> None:
        """In another process, so that a crash of the compiler is an error like any other."""
        if tuple(map(int, self.version.split("."))) >= (12, 9):
            options = [*options, "--no-cache"]  # It would start CUDA to reach the driver's cache.
        command = [sys.executable, "-I", "-S", __file__, self.path, str(source), str(output)]
        for _ in range(2):  # One that was killed, as for lack of memory, may succeed now.
            result = subprocess.run(
                [*command, *options], capture_output=True, text=True, errors="replace"
            )
            if result.returncode >= 0:
                break
        if result.returncode != 0 or (werror and result.stderr.strip()):
            raise CompileError(result.stderr.strip() or f"It exited with {result.returncode}.")

    def _compile_here(self, source: Path, output: Path, options: list[str]) -> None:
        program = ctypes.c_void_p()
        text, name = source.read_bytes(), source.name.encode()
        self._call("CreateProgram", ctypes.byref(program), text, name, 0, None, None)
        words = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
        try:
            self._call("CompileProgram", program, len(options), words)
        finally:
            sys.stderr.buffer.write(self._fetch("ProgramLog", program).rstrip(b"\0"))
        if output.suffix == ".ptx":
            output.write_bytes(self._fetch("PTX", program).rstrip(b"\0"))
        else:
            output.write_bytes(self._fetch("CUBIN", program))

    def _fetch(self, what: str, program: ctypes.c_void_p) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"Get{what}", program, buffer)
        return buffer.raw

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, f"nvrtc{name}")(*arguments):
            raise CompileError(self._library.nvrtcGetErrorString(status).decode())


def pip_folders(cuda: str, component: str) -> Iterator[Path]:
    """From CUDA 13 all of NVIDIA's packages share a folder. Before, each had its own."""
    for entry in sys.path:
        for name in (f"cu{cuda.partition('.')[0]}", component):
            yield Path(entry, "nvidia", name).absolute()


def toolkit_folders() -> list[Path]:
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), sys.prefix)
    return [Path(home).absolute() for home in (*homes, "/usr/local/cuda") if home]


if __name__ == "__main__":
    try:
        Nvrtc(sys.argv[1])._compile_here(Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:])
    except (CompileError, OSError) as failure:
        sys.exit(str(failure))
