"""Compiles the CUDA build with warnings as errors, into the folder given. It needs no GPU."""

import sys
from pathlib import Path

from . import extension, images

torch = extension.Torch.find()
if len(sys.argv) != 2 or torch is None or torch.cuda is None:
    sys.exit("This needs a CUDA build of torch on Python's path, and a folder to build in.")
folder = Path(sys.argv[1]).resolve()
try:
    kernels = images.obtain(torch.cuda, folder, cards=[], werror=True)
    if kernels.missing:
        sys.exit("\n".join(kernels.missing.values()))
    binary = extension.compile_extension(torch, folder, werror=True)
except extension.BuildError as error:
    sys.exit(str(error))
print(f"Compiled {binary} against torch {torch.version}")
print(f"Compiled the kernels for {', '.join(map(str, kernels.files))}")
