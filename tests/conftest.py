"""Runs a test that is marked `ranks` on every rank of a real process group.

    @pytest.mark.ranks(2, 3, least=2)
    def test_something(): ...

The numbers are the world sizes to try, which `--ranks` replaces. Such a test takes parameters, but
no fixtures. The marker's options are those of `_Ranks`.
"""

import dataclasses
import inspect

import pytest
import torch

from support.pool import DEADLINE_SECONDS, Pool
from support.world import World


@dataclasses.dataclass(frozen=True)
class _Ranks:
    least: int = 1  # It makes no sense on fewer ranks.
    exact: bool = False  # It is written for these world sizes, whatever `--ranks` says.
    device: str | None = None  # It is for this type of device only.
    backend: str | None = None  # It needs this back end, whatever `--backend` says.
    # It runs on each of these, whatever `--transport` says. "strict" is c10d on that back end.
    transports: tuple[str, ...] = ()
    dying: tuple[int, ...] = ()  # These ranks end their own process.


def pytest_addoption(parser):
    group = parser.getgroup("bucketred")
    group.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="where models live")
    group.addoption(
        "--backend", choices=["gloo", "nccl", "strict"], default="gloo", help="of the groups"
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
    device, backend = config.getoption("device"), config.getoption("backend")
    if device == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device cuda needs a GPU, and torch finds none.")
    if (device, backend) in [("cpu", "nccl"), ("cuda", "strict")]:
        raise pytest.UsageError(f"--backend {backend} does not work with --device {device}.")


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        chosen = metafunc.config.getoption("ranks")
        sizes = [chosen] if chosen and not _Ranks(**marker.kwargs).exact else marker.args
        metafunc.parametrize("_world_size", sizes, ids=lambda size: f"{size}ranks", indirect=True)
        if transports := _Ranks(**marker.kwargs).transports:
            metafunc.parametrize("_transport", transports, indirect=True)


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


def _choose_world(config, needs, size):
    world = World(size, needs.backend or config.getoption("backend"), config.getoption("device"))
    device = "cpu" if world.backend == "strict" else needs.device
    if device not in (None, world.device_type):
        pytest.skip(f"needs --device {device}")
    if size < needs.least:
        pytest.skip(f"needs {needs.least} ranks")
    return world


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    needs, values, test = _Ranks(**marker.kwargs), pyfuncitem.funcargs, pyfuncitem.obj
    transport = values["_transport"]
    if transport == "strict":
        needs, transport = dataclasses.replace(needs, backend="strict"), None
    world, pools = _choose_world(pyfuncitem.config, needs, values["_world_size"]), values["_pools"]
    if world not in pools or not pools[world].is_open:
        pools[world] = Pool(world)
    arguments = {name: values[name] for name in inspect.signature(test).parameters}
    # Shared memory would pass the strict back end by.
    default = "c10d" if world.backend == "strict" else pyfuncitem.config.getoption("transport")
    deadline = pyfuncitem.config.getoption("deadline")
    pools[world].run(test, arguments, transport or default, needs.dying, deadline)
    return True
