"""Ships the C++ sources, and compiles them now if torch is importable.

In pip's isolated build it is not, and the first import compiles them instead: see
python/bucketred/_build/loader.py. The metadata is in pyproject.toml.
"""

import importlib
import shutil
import sys
import tempfile
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent


# Importing the package would import torch, and compile.
sys.path.append(str(ROOT / "python/bucketred"))
builder = importlib.import_module("_build.extension")
images = importlib.import_module("_build.images")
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
        with tempfile.TemporaryDirectory() as scratch:
            try:
                binary = builder.compile_extension(torch, Path(scratch))
            except builder.MissingTool as error:
                # pip installs cmake and ninja only after this build.
                self.warn(f"{error}\nThe first import will compile instead.")
                return
            folder.mkdir()
            shutil.copy(binary, folder / builder.binary_name(torch))
        if torch.cuda:
            # A wheel may go to any host, so this one's cards do not count.
            for why in images.obtain(torch.cuda, folder, cards=[]).missing.values():
                self.warn(why)


class MaybeBinary(Distribution):
    def has_ext_modules(self) -> bool:
        return torch is not None


setup(cmdclass={"build_py": BuildWithSources}, distclass=MaybeBinary)
