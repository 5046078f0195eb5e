"""Carries the compiled extension and its kernels from one machine to the next."""

import shutil
import zipfile

NAME = "binary.zip"


class UnusableBinary(Exception):
    pass


def _kernels_in(cache):
    return sorted(path for path in cache.glob("kernels-*/*") if path.suffix in (".cubin", ".ptx"))


def pack(extension, cache, folder):
    with zipfile.ZipFile(folder / NAME, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(extension, extension.name)
        for path in _kernels_in(cache):
            archive.write(path, path.relative_to(cache))


def unpack(source, scratch):
    """Returns a new BUCKETRED_CACHE. A file's name says which torch and which sources it is for,
    so an import passes over one that does not fit, and compiles."""
    cache = scratch / "cache"
    try:
        if source.is_dir():
            for path in [*source.glob("*.so"), *_kernels_in(source)]:
                copy = cache / path.relative_to(source)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, copy)
        else:
            with zipfile.ZipFile(source) as archive:
                archive.extractall(cache)
        problem = "" if any(cache.glob("*.so")) else "it holds no extension"
    except (OSError, zipfile.BadZipFile) as error:
        problem = str(error)
    if problem:
        raise UnusableBinary(
            f"Cannot take a binary from {source}: {problem}. Give the {NAME} of an earlier run, or "
            "a folder that was BUCKETRED_CACHE during an `import bucketred`."
        )
    return cache
