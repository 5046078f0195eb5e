"""The bindings that `torch.cuda` calls, which a CPU build of torch leaves out."""

import functools
import time
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

_DEVICE_TYPE = 1  # c10::DeviceType::CUDA
_NCCL_VERSION = 2 << 32 | 28 << 16


class Stream(torch.Stream):
    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> "Stream":
        if identity:
            return super().__new__(cls, **identity)
        card = torch.device("cuda", torch.cuda._get_device_index(device, optional=True))
        return super().__new__(cls, card, priority=priority)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    def wait_event(self, event: torch.Event) -> None:
        event.wait(self)

    def record_event(self, event: torch.Event | None = None) -> torch.Event:
        event = Event() if event is None else event
        event.record(self)
        return event


class Event(torch.Event):
    def __new__(cls, enable_timing: bool = False, blocking: bool = False, **_: bool) -> "Event":
        return super().__new__(cls, "cuda", enable_timing=enable_timing, blocking=blocking)

    def record(self, stream: torch.Stream | None = None) -> None:
        super().record(torch.cuda.current_stream() if stream is None else stream)
        self._time = time.perf_counter()  # Kernels run as they are launched.

    def elapsed_time(self, end: "Event") -> float:
        """The base class's refuses a subclass."""
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (end._time - self._time) * 1000


def install(native: ModuleType, cards: int) -> None:
    def start() -> None:
        native.note_use()
        torch.cuda.default_generators = tuple(map(native.default_generator, range(cards)))

    def exchange_device(card: int) -> int:
        previous = native.current_card()
        native.set_current_card(card)
        return previous if card >= 0 else -1

    def set_stream(stream_id: int, device_index: int, device_type: int) -> None:
        native.set_current_card(device_index)
        native.set_current_stream(device_index, stream_id)

    def current_stream(card: int) -> tuple[int, int, int]:
        return native.current_stream(card), card, _DEVICE_TYPE

    bindings = {
        "init": start,
        "getDeviceCount": lambda: cards,
        "getDevice": native.current_card,
        "setDevice": native.set_current_card,
        "exchangeDevice": exchange_device,
        "maybeExchangeDevice": lambda card: exchange_device(card),  # Dynamo tells the two apart.
        "getCurrentStream": current_stream,
        "getCurrentRawStream": native.current_stream,
        "getDefaultStream": lambda card: (0, card, _DEVICE_TYPE),
        "setStream": set_stream,
        "synchronize": lambda: torch._C._accelerator_synchronizeDevice(native.current_card()),
        "sleep": native.sleep,
        "set_sync_debug_mode": native.set_sync_debug_mode,
        "get_sync_debug_mode": native.sync_debug_mode,
        "isCurrentStreamCapturing": lambda: False,
        "hasPrimaryContext": lambda card: True,
        "canDeviceAccessPeer": lambda card, other: True,
        "getArchFlags": lambda: "sm_80",
        "getAllocatorBackend": lambda: "native",
        "emptyCache": torch._C._accelerator_emptyCache,
        "memoryStats": torch._C._accelerator_getDeviceStats,
        "resetPeakMemoryStats": torch._C._accelerator_resetPeakStats,
        "resetAccumulatedMemoryStats": torch._C._accelerator_resetAccumulatedStats,
    }
    for name, function in bindings.items():
        setattr(torch._C, f"_cuda_{name}", function)
    torch._C._nccl_version, torch._C._nccl_version_suffix = lambda: _NCCL_VERSION, lambda: b""

    # These were looked up while torch was imported, or would ask NVIDIA's libraries.
    torch.cuda._is_in_bad_fork = native.is_in_bad_fork
    torch.cuda._exchange_device = bindings["exchangeDevice"]
    torch.cuda._maybe_exchange_device = bindings["maybeExchangeDevice"]
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = bindings["isCurrentStreamCapturing"]
    torch.cuda._cudart = SimpleNamespace(cudaMemGetInfo=torch._C._accelerator_getMemoryInfo)
    torch.cuda._device_count_nvml = lambda: -1
    torch.cuda._get_device_properties = _properties
    torch.cuda.Stream = torch.cuda.streams.Stream = Stream
    torch.cuda.Event = torch.cuda.streams.Event = Event
    _install_storages(native)


@functools.cache
def _properties(card: int) -> SimpleNamespace:
    return SimpleNamespace(
        name="Simulated card",
        major=8,
        minor=0,
        total_memory=torch._C._accelerator_getMemoryInfo(card)[1],
        multi_processor_count=1,
        max_threads_per_multi_processor=2048,
        warp_size=32,
        L2_cache_size=1 << 20,
        uuid=f"simulated-{card}",
    )


def _install_storages(native: ModuleType) -> None:
    """Torch's own constructor and `resize_` have a branch for each device, and none for CUDA."""
    base = torch._C.StorageBase

    def new(cls: type, *arguments: Any, **options: Any) -> torch.UntypedStorage:
        if torch.device(options.get("device") or "cpu").type != "cuda":
            return base.__new__(cls, *arguments, **options)
        size = arguments[0] if arguments else 0
        with torch._C._DisableTorchDispatch():
            return torch.empty(size, dtype=torch.uint8, device=options["device"]).untyped_storage()

    def resize(self: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        if self.device.type != "cuda":
            return base.resize_(self, size)
        native.resize_storage(self, size)
        return self

    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = staticmethod(new), resize
