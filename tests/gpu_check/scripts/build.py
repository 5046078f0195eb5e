"""Imports bucketred, which compiles it if need be, and writes where its binary is to a file."""

import json
import sys
from pathlib import Path

import torch

from bucketred import _C
from bucketred._build import loader

for index in range(torch.cuda.device_count()):
    if not _C.is_fused(card := torch.device("cuda", index)):
        sys.exit(f"This build has no fused kernels for {card}. {loader.why_no_kernels(card)}")
facts = {"extension": _C.__file__, "cache": str(loader.cache_folder())}
Path(sys.argv[1]).write_text(json.dumps(facts))
