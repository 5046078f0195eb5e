"""Ships the C++ sources, and compiles them now if torch is importable.

In pip's isolated build it is not, and the first import compiles them instead: see
python/bucketred/_loader.py. The metadata is in pyproject.toml.
"""

import importlib.util
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent


def load_builder() -> Any:
    spec = importlib.util.spec_from_file_location("builder", ROOT / "python/bucketred/_build.py")
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


builder = load_builder()
torch = builder.Torch.find()


class BuildWithSources(build_py):
    def run(self) -> None:
        if self.editable_mode:
            return  # The package finds the checkout's sources, and rebuilds when they change.
        package = Path(self.build_lib) / "bucketred"
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        for source in builder.source_files(ROOT):
            target = package / "_sources" / source.relative_to(ROOT)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)
        if torch is not None:
            self.compile_into(package / "_binaries")

    def compile_into(self, folder: Path) -> None:
        nvcc = builder.find_nvcc(torch)
        with tempfile.TemporaryDirectory() as scratch:
            try:
                binary = builder.compile_extension(torch, nvcc, Path(scratch))
            except builder.MissingTool as error:
                # pip installs cmake and ninja only after this build.
                self.warn(f"{error}\nThe first import will compile instead.")
                return
            folder.mkdir()
            shutil.copy(
                binary, folder / builder.binary_name(builder.binary_stem(torch), bool(nvcc))
            )


class MaybeBinary(Distribution):
    def has_ext_modules(self) -> bool:
        return torch is not None


setup(cmdclass={"build_py": BuildWithSources}, distclass=MaybeBinary)
