"""Tells from two ranks' call stacks whether one is already in the loop's next iteration.

When a step is complete, its logging and the next step's loading leave the same state behind. But if
this rank has failed at a later line of the loop's body than another is at, that one has moved on.
"""

import ast
import linecache
import sys
import threading
import traceback
from types import FrameType

CallStack = list[tuple[str, int]]  # Functions and their lines, from the outermost.


def script_stack() -> CallStack:
    """On a GPU, autograd's thread calls it, while the script's thread waits in `backward()`."""
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = [*traceback.walk_stack(sys._getframe()), *traceback.walk_stack(main)]
    return [(_name_of(frame), line) for frame, line in reversed(frames)]


def has_moved_on(other: CallStack, error: BaseException) -> bool:
    """False where it cannot tell: without the source, or with a loop inside the `try`."""
    failed = list(traceback.walk_tb(error.__traceback__))
    names = [name for name, _ in other]
    if not failed or _name_of(failed[0][0]) not in names:
        return False
    theirs = other[names.index(_name_of(failed[0][0])) :]
    for (frame, line), (name, their_line) in zip(failed, theirs, strict=False):
        if name != _name_of(frame) or _may_loop(frame, [line, their_line]):
            return False
        if line != their_line:
            return line > their_line
    return False


def _name_of(frame: FrameType) -> str:
    """Another host may keep the file in another folder."""
    return f"{frame.f_code.co_name}:{frame.f_code.co_firstlineno}"


def _may_loop(frame: FrameType, lines: list[int]) -> bool:
    """Whether a loop around these lines is closer to them than any `try` or function."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except (SyntaxError, ValueError):  # It has been edited since.
        return True
    around = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.For | ast.While | ast.Try | ast.FunctionDef)
        if all(node.lineno <= line <= (node.end_lineno or 0) for line in lines)
    ]
    return not around or isinstance(around[-1], ast.For | ast.While)
