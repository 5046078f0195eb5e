import functools

import pytest

from support.trainers import Launcher


@pytest.fixture(scope="session")
def reloaded():
    """Gives the weights that transformers loads from a folder, in a process without bucketred."""
    from support.tiny_models import load_without_bucketred

    with Launcher(imports=["transformers.models.llama.modeling_llama"], patched=False) as plain:
        yield functools.partial(plain.alone, load_without_bucketred)
