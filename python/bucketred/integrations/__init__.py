"""Frameworks' own classes, under their own names, that train with `bucketred.DDP`.

There is one module for each framework, and importing it imports the framework.
"""

import importlib.util


def _require(*packages: str, extra: str) -> None:
    """Says what to install when a framework is missing."""
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(
                f"This integration needs {package}, which is not installed. Install it, or "
                f"bucketred's extra: pip install 'bucketred[{extra}]'",
                name=package,
            )
