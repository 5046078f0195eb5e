"""Wrappers that release 694e0e5 has pickled, and the names that a new pickle depends on."""

import io
import pickle
from pathlib import Path

import pytest
import torch

import bucketred
from support import pickles, world
from support.commands import python
from support.models import loss_of
from support.oracle import assert_close, exact, gradients

FOLDER = Path(__file__).parents[1] / "data" / "wrappers-694e0e5"

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 wrote the files")
each_kind = pytest.mark.parametrize("kind", pickles.KINDS)


def load(file):
    if file.suffix == ".pt":
        return torch.load(file, weights_only=False)
    return pickle.loads(file.read_bytes())


@pytest.mark.ranks(2, backend="gloo", device="cpu")
@pytest.mark.parametrize("suffix", [".pickle", ".pt"])
@each_kind
def test_an_old_wrapper_loads_and_trains_to_the_mean(kind, suffix):
    model, plain = load(FOLDER / f"{kind}{suffix}"), pickles.network()
    assert isinstance(model, bucketred.DDP)
    assert isinstance(model, pickles.Subclass) == (kind == "attached-subclass")
    torch.testing.assert_close(model.module.state_dict()["0.weight"], plain[0].weight)
    assert model.state_dict()["module.level"].dtype == torch.float32
    dtype = pickles.LOW if kind == "mixed-precision" else torch.float32
    plain.to(dtype)
    torch.manual_seed(world.rank())
    for _ in range(3):
        x = torch.randn(4, 8)
        for each, inputs in [(model, x), (plain, x.to(dtype))]:
            each.zero_grad()
            loss_of(each(inputs)).backward()
        for name, gradient in gradients(model.module).items():
            local = world.gather(exact(plain.get_parameter(name).grad))
            assert_close(name, gradient.to(dtype), local)


def test_the_old_names_are_found_in_a_process_that_has_not_imported_bucketred():
    names = b"(cbucketred._precision\n_widen_buffers\ncbucketred._copies\nnew_combined\nt."
    result = python("-c", f"import pickle; pickle.loads({names!r})")
    assert result.returncode == 0, result.stderr


@pytest.mark.ranks(2, backend="gloo", device="cpu")
@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
@each_kind
def test_a_new_pickle_names_only_what_the_package_exports(kind, protocol):
    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("bucketred"):
                found.add((module, name.partition(".")[0]))
            return super().find_class(module, name)

    found = set()
    model = Recorder(io.BytesIO(pickle.dumps(pickles.KINDS[kind](), protocol))).load()
    assert found and found <= {("bucketred", name) for name in bucketred.__all__}
    assert model.state_dict()["module.level"].dtype == torch.float32
