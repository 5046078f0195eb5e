"""Every Python process that a test starts runs this first, by way of PYTHONPATH.

Importing torch and the frameworks makes up to a million objects and almost no garbage. Looking for
it takes a third of a short process's time, during the imports and again at exit.
"""

import atexit
import gc
import importlib.util
import os
import sys
from importlib.machinery import PathFinder


def _leave_a_launchers_objects():
    """Any other process tears everything down, since that is a part of what is tested."""
    is_launcher = "torch.distributed.launcher" in sys.modules and "RANK" not in os.environ
    if is_launcher and "bucketred" not in sys.modules:
        gc.freeze()


gc.set_threshold(100_000)
atexit.register(_leave_a_launchers_objects)

# Runs the sitecustomize that this one hides.
sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]
if spec := PathFinder.find_spec("sitecustomize"):
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
