"""The frameworks are optional."""

from support.commands import python

SCRIPT = """
import importlib, sys
import bucketred, bucketred.integrations, bucketred.patch
packages = ["accelerate", "transformers", "lightning", "pytorch_lightning"]
assert not set(packages) & set(sys.modules)
for package in packages:
    sys.modules[package] = None  # As if it were not installed.
    try:
        importlib.import_module(f"bucketred.integrations.{package}")
    except ImportError as error:
        print(error.name, str(error).split()[-1])
"""


def test_no_framework_is_imported_unasked_and_a_missing_one_names_its_extra():
    result = python("-c", SCRIPT)
    assert result.stdout.splitlines() == [
        "accelerate 'bucketred[accelerate]'",
        "transformers 'bucketred[transformers]'",
        "lightning 'bucketred[lightning]'",
        "pytorch_lightning 'bucketred[lightning]'",
    ], result.stderr
