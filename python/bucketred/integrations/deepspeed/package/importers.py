"""Tells whether the code that is looking for `deepspeed` cannot do without it.

Code that can must find none, as it would without the patch: it might take another path, or use
parts that bucketred lacks.
"""

import ast
import inspect
import linecache
import os
import sys
from pathlib import Path

_OURS = str(Path(__file__).parents[3])
_STANDARD = os.path.dirname(os.__file__)


def is_needed_by_script() -> bool:
    """True if the script itself, and not a library, is importing it with no fallback. If the
    script's arguments mention DeepSpeed, any search by the script counts."""
    is_mentioned = any("deepspeed" in argument.lower() for argument in sys.argv[1:])
    for frame in inspect.stack(0):
        file = frame.filename
        if file.startswith(_OURS):
            continue
        if {"site-packages", "dist-packages"} & set(Path(file).parts):
            return False
        if not file.startswith(("<frozen", _STANDARD)):
            return is_mentioned or not _has_fallback(file, frame.lineno)
        is_import = "_bootstrap" in file or frame.function == "import_module"
        if not (is_import or is_mentioned):
            return False
    return False


def _has_fallback(file: str, line: int) -> bool:
    """Whether the line is in a `try` with a handler that goes on."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return False
    return any(
        not any(map(_gives_up, ast.walk(handler)))
        for node in ast.walk(tree)
        if isinstance(node, ast.Try) and node.lineno <= line <= (node.body[-1].end_lineno or 0)
        for handler in node.handlers
    )


def _gives_up(node: ast.AST) -> bool:
    is_exit = isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("exit", "quit"))
    return is_exit or isinstance(node, ast.Raise)
