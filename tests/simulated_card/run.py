"""Runs a command in which every Python process that imports torch has simulated cards.

    python tests/simulated_card/run.py torchrun --standalone --nproc-per-node 2 train.py

SIMULATED_CARDS sets their number, which is otherwise 4.
"""

import os
import sys

import build


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    try:
        variables = build.environment()
    except RuntimeError as error:
        sys.exit(f"Cannot run this: {error}")
    # So that `python` and `torchrun` are those of the torch that the card was built for.
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
    try:
        os.execvpe(sys.argv[1], sys.argv[1:], {**os.environ, **variables, "PATH": path})
    except OSError as error:
        sys.exit(f"Cannot run {sys.argv[1]}: {error.strerror}")


if __name__ == "__main__":
    main()
