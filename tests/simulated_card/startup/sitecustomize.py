"""Python runs this as it starts. It installs the cards at the end of `import torch`, if that comes,
and makes `simulated_card` importable without the rest of tests/."""

import importlib.util
import os
import sys
from importlib.machinery import PathFinder

_STARTUP = os.path.dirname(os.path.abspath(__file__))
_TESTS = os.path.dirname(os.path.dirname(_STARTUP))


class _Finder:
    """It stands right before Python's own, so the cards are there before any other hook on torch
    runs. That of `bucketred.patch` loads the extension, which looks for the card's launcher."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "simulated_card":
            return PathFinder.find_spec(name, [_TESTS])
        if name != "torch" or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        import_torch = spec.loader.exec_module

        def import_torch_with_cards(module):
            import_torch(module)
            importlib.import_module("simulated_card.install").install()

        spec.loader.exec_module = import_torch_with_cards
        return spec


def _run_the_next_sitecustomize():
    sys.path[:] = [each for each in sys.path if each != _STARTUP]
    if spec := PathFinder.find_spec("sitecustomize"):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if os.environ.get("SIMULATED_CARD"):
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
_run_the_next_sitecustomize()
