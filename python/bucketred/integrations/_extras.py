"""Says what to install when a framework is missing."""

import importlib.util


def require(*packages: str, extra: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(
                f"This integration needs {package}, which is not installed. Install it, or "
                f"bucketred's extra: pip install 'bucketred[{extra}]'",
                name=package,
            )
