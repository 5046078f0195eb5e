"""The Trainer's and Accelerate's tests again, on the older releases of `make test-long`."""

import sys
from pathlib import Path

import pytest

from support.commands import path_with, python

ROOT = Path(__file__).resolve().parents[2]
OLDER = Path(sys.prefix) / "transformers4"

RUN = """
import sys, pytest, transformers
assert transformers.__version__.startswith("4."), transformers.__version__
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.skipif(not OLDER.exists(), reason="make test-long installs transformers 4")
def test_the_tests_pass_on_transformers_4():
    files = [
        "tests/frameworks/test_trainer.py",
        "tests/frameworks/test_accelerate.py",
        "tests/frameworks/test_trainer_deepspeed.py",
    ]
    path = path_with(OLDER)
    # The newer huggingface_hub announces a pytest plugin that the older one does not have.
    variables = {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    options = ["-q", "-x", "-p", "no:cacheprovider", "-m", "not card"]
    result = python("-c", RUN, *options, *files, cwd=ROOT, deadline=600, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
