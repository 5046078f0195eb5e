"""The rank tests that a real card gets: those that CI runs on the simulated one.

So a failure is no mistake of the test's, but for the few that the simulated card has to skip.
"""

# Most informative first.
CORE = [
    "device/test_cuda.py",
    "reducer/test_rounds.py",
    "reducer/test_arrivals.py",
    "reducer/test_failures.py",
    "shard/test_sharded_steps.py",
    "shard/test_stage3.py",
    "shard/test_stage3_alone.py",
    "device/test_launch_order.py",
    "device/test_device_syncs.py",
    "device/test_foreign_collectives.py",
]

# Most of these tests kill a rank, so that the next must start CUDA and NCCL anew.
SLOW = ["elastic/test_lost_ranks.py"]


def is_rehearsed(item):
    """For a pytest item under `--device cuda`. See tests/conftest.py."""
    if (marker := item.get_closest_marker("ranks")) is None:
        return False
    device, transports = marker.kwargs.get("device"), marker.kwargs.get("transports") or [None]
    size, transport = item.callspec.params["_world_size"], item.callspec.params["_transport"]
    if transport == "card":  # It is for the simulated card alone.
        return False
    if device is not None:
        return device == "cuda"
    if "card" in transports:
        return transport == transports[0]
    is_asked = item.get_closest_marker("also_on_card") and "backend" not in marker.kwargs
    return bool(is_asked) and (size, transport) == (marker.args[0], transports[0])
