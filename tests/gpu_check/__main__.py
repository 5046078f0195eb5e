import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])  # So that `python tests/gpu_check` works.

from gpu_check.command import main  # noqa: E402

sys.exit(main(sys.argv[1:]))
