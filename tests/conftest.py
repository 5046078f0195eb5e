"""Runs a test that is marked `ranks` on every rank of a real process group.

    @pytest.mark.ranks(2, 3, least=2)
    def test_something(): ...

The numbers are the world sizes to try, which `--ranks` replaces. Such a test takes parameters, but
no fixtures. The marker's options are those of `_Ranks`.

A test that runs on the simulated card gets the marker `card`, so `-m card` selects them all. A rank
test runs there if it is for "cuda", has "card" among its transports, or is marked `also_on_card`.
"""

import dataclasses
import gc
import inspect
import os
from pathlib import Path

import pytest
import torch

from support import card
from support.pool import DEADLINE_SECONDS, Pool
from support.world import World

_STARTUP = str(Path(__file__).parent / "support" / "startup")


@dataclasses.dataclass(frozen=True)
class _Ranks:
    least: int = 1  # It makes no sense on fewer ranks.
    exact: bool = False  # It is written for these world sizes, whatever `--ranks` says.
    device: str | None = None  # It is for this device only. Without a GPU, "cuda" is simulated.
    backend: str | None = None  # It needs this back end, whatever `--backend` says.
    # It runs on each of these, whatever `--transport` says. "card" is the simulated card and NCCL.
    transports: tuple[str, ...] = ()
    dying: tuple[int, ...] = ()  # These ranks end their own process.


def pytest_addoption(parser):
    group = parser.getgroup("bucketred")
    group.addoption(
        "--device", choices=["cpu", "cuda", "simulated"], default="cpu", help="where models live"
    )
    group.addoption(
        "--backend",
        choices=["gloo", "nccl"],
        help="default: nccl on the simulated card, or gloo",
    )
    group.addoption(
        "--transport", choices=["auto", "c10d"], default="auto", help="where a test names none"
    )
    group.addoption("--ranks", type=int, help="the world size, in place of each test's own")
    group.addoption(
        "--deadline", type=float, default=DEADLINE_SECONDS, help="in seconds, of each rank test"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes, **options): run on every rank of a group")
    config.addinivalue_line("markers", "also_on_card: run a rank test on the simulated card too")
    config.addinivalue_line("markers", "card: needs the simulated card")
    paths = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), _STARTUP]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, paths)))
    device, backend = config.getoption("device"), config.getoption("backend")
    if device == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device cuda needs a GPU, and torch finds none.")
    if (device, backend) == ("cpu", "nccl"):
        raise pytest.UsageError(f"--backend {backend} does not work with --device {device}.")


def pytest_generate_tests(metafunc):
    if (marker := metafunc.definition.get_closest_marker("ranks")) is None:
        return
    needs, chosen = _Ranks(**marker.kwargs), metafunc.config.getoption("ranks")
    sizes = [chosen] if chosen and not needs.exact else marker.args
    cases = [(size, transport) for transport in needs.transports or [None] for size in sizes]
    is_wanted_on_card = metafunc.definition.get_closest_marker("also_on_card")
    if is_wanted_on_card and not (needs.device or needs.backend or "card" in needs.transports):
        cases.append((sizes[0], "card"))
    if metafunc.config.getoption("device") != "cpu":  # The other cases are on a card then.
        cases = [case for case in cases if case[1] != "card"] or cases
    names = [f"{size}ranks" + f"-{transport}" * bool(transport) for size, transport in cases]
    metafunc.parametrize(("_world_size", "_transport"), cases, ids=names, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("ranks") and _world_of(item).device_type == "simulated":
            item.add_marker("card")


def pytest_collection_finish():
    gc.freeze()  # The imports and the tests stay to the end, so no collection need visit them.


def pytest_runtest_setup(item):
    if item.get_closest_marker("card"):
        card.require()


@pytest.fixture(autouse=True)
def _world_size(request):
    return getattr(request, "param", None)


@pytest.fixture(autouse=True)
def _transport(request):
    return getattr(request, "param", None)


@pytest.fixture(scope="module", autouse=True)
def _pools():
    pools = {}
    yield pools
    for pool in pools.values():
        pool.close()


def _world_of(item):
    needs, case = _Ranks(**item.get_closest_marker("ranks").kwargs), item.callspec.params
    size, device = case["_world_size"], item.config.getoption("device")
    if case["_transport"] == "card" or (needs.device, device) == ("cuda", "cpu"):
        return World(size, needs.backend or "nccl", "simulated")
    usual = "nccl" if device == "simulated" else "gloo"
    return World(size, needs.backend or item.config.getoption("backend") or usual, device)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    needs, values, test = _Ranks(**marker.kwargs), pyfuncitem.funcargs, pyfuncitem.obj
    world, pools, option = _world_of(pyfuncitem), values["_pools"], pyfuncitem.config.getoption
    if needs.device == "cpu" and world.device_type != "cpu":
        pytest.skip("needs --device cpu")
    if values["_transport"] == "card" and option("device") == "cuda":
        pytest.skip("is for the simulated card alone")
    if world.size < needs.least:
        pytest.skip(f"needs {needs.least} ranks")
    if world not in pools or not pools[world].is_open:
        pools[world] = Pool(world)
    arguments = {name: values[name] for name in inspect.signature(test).parameters}
    transport = values["_transport"] if values["_transport"] != "card" else None
    pools[world].run(
        test, arguments, transport or option("transport"), needs.dying, option("deadline")
    )
    return True


@pytest.fixture
def search_only_new_objects(monkeypatch):
    """The search for optimizers then finds no other test's scalers, and is quick."""
    gc.freeze()
    monkeypatch.setattr(gc, "get_freeze_count", lambda: 0)
    yield
    gc.unfreeze()
