"""The checks of layers that import-linter cannot make. `make lint` runs both.

A folder of csrc/ uses only those before it in `CPP_LAYERS`. The order of the Python package's parts
is the contract in pyproject.toml.
"""

import ast
import re
import sys
from collections import defaultdict
from pathlib import Path

# Folders of one layer do not use each other.
CPP_LAYERS = [
    ["core"],
    ["autograd"],
    ["kernels"],
    ["monitor"],
    ["comm"],
    ["reducer"],
    ["replicate", "shard"],
    ["diagnostics"],
    ["bindings"],
]
WITHOUT_TORCH = ["core", "monitor"]  # The sanitizers and fuzzers build these alone.
MOST_PARTS = 20

_LEVELS = {folder: level for level, layer in enumerate(CPP_LAYERS) for folder in layer}
_INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)[>"]', re.MULTILINE)
_DEFINITION = re.compile(r"^(?:class|struct) (\w+)[^;{]*\{", re.MULTILINE)
_DECLARATION = re.compile(r"^\s*(?:friend )?(?:class|struct) (\w+);", re.MULTILINE)
_NAMESPACE = re.compile(r"^namespace (\w+)", re.MULTILINE)
_TORCH_FOLDERS = {"ATen", "c10", "torch", "pybind11"}
_ABOVE_PUBLIC_NAMES = {"integrations", "bench", "_cli", "patch", "__main__", "__init__"}


def _may_use(user, used):
    return user == used or _LEVELS[used] < _LEVELS[user]


def cpp_problems(csrc):
    paths = sorted(path for path in csrc.rglob("*") if path.suffix in (".h", ".cpp", ".cu"))
    texts = {path.relative_to(csrc): path.read_text() for path in paths}
    if unknown := sorted({path.parts[0] for path in texts} - set(_LEVELS)):
        return [f"csrc/{name} is in no layer. Add it to CPP_LAYERS." for name in unknown]
    definers = defaultdict(set)
    for path, text in texts.items():
        for name in _DEFINITION.findall(text):
            definers[name].add(path.parts[0])
    return [
        f"csrc/{path} {problem}"
        for path, text in texts.items()
        for problem in _upward_uses(path.parts[0], text, definers)
    ]


def _upward_uses(folder, text, definers):
    for header in _INCLUDE.findall(text):
        top, *rest = header.split("/")
        if ".." in (top, *rest):
            yield f"includes {header}. Give its path from csrc/."
        elif top in _LEVELS and not _may_use(folder, top):
            yield f"includes {header}, and {top}/ is not below {folder}/."
        elif folder in WITHOUT_TORCH and (top in _TORCH_FOLDERS or top in ("autograd", "kernels")):
            yield f"includes {header}, and {folder}/ must compile without torch."
    for found in _DECLARATION.finditer(text):
        is_ours = _NAMESPACE.findall(text, 0, found.start())[-1:] == ["bucketred"]
        homes = definers[found[1]]
        if is_ours and homes and not any(_may_use(folder, home) for home in homes):
            yield f"declares {found[1]}, and {min(homes)}/ is not below {folder}/."


def python_problems(package):
    sources = {path.relative_to(package): path for path in sorted(package.rglob("*.py"))}
    parts = {path.parts[0].removesuffix(".py") for path in sources} - {"__init__", "__main__"}
    parts.add("_C")
    problems = []
    if len(parts) > MOST_PARTS:
        problems.append(f"The package has {len(parts)} top-level parts. Keep to {MOST_PARTS}.")
    for name, path in sources.items():
        is_below = name.parts[0].removesuffix(".py") not in _ABOVE_PUBLIC_NAMES
        if is_below and _imports_public_names(path.read_text(), parts):
            problems.append(f"{name} imports from the package's root. Name the defining module.")
    return problems


def _imports_public_names(source, parts):
    """That would lead to any layer. To import-linter it looks like `from bucketred import _C`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = {alias.name for alias in node.names}
            is_from_root = getattr(node, "module", None) == "bucketred"
            if "bucketred" in names or (is_from_root and names - parts):
                return True
    return False


if __name__ == "__main__":
    root = Path(__file__).resolve().parents[2]
    problems = [*cpp_problems(root / "csrc"), *python_problems(root / "python/bucketred")]
    sys.exit("\n".join(problems) or None)
