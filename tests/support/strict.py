"""A CPU back end that behaves as NCCL may, and so shows the mistakes that Gloo forgives.

- A process runs one collective at a time, in launch order, across all of its communicators. Where
  NCCL would wait for ever because the ranks launched in different orders, this fails as "deadlock".
- A collective completes as late as allowed: only `wait()` publishes its result. Until then its
  buffers hold poison, so a read gives NaN, and `wait()` reports a write.

Every communicator spans all ranks.
"""

import itertools
import queue
import random
import threading
import time
from concurrent.futures import Future

import torch
import torch.distributed as dist

from bucketred._communicators import _starting_batch_threads

_OPERATIONS = ["allreduce", "broadcast", "allgather", "reduce_scatter"]
_POISON = 0xFF  # NaN in every floating-point type.

_stream = None


def install(store, rank, size, timeout):
    global _stream
    with _starting_batch_threads():
        wire = dist.ProcessGroupGloo(dist.PrefixStore("strict", store), rank, size, timeout)
    _stream = _Stream(wire)
    numbers = itertools.count()

    def create(_store, rank, size, _timeout):
        assert size == wire.size(), "The strict back end has no subgroups."
        return _Communicator(rank, size, next(numbers))

    dist.Backend.register_backend("strict", create, devices=["cpu"])


def seed(value):
    """Chooses the delays. Does nothing on another back end."""
    if _stream:
        _stream.delays.seed(f"{value}/{dist.get_rank()}")


class _Stream:
    """The process's one queue, and the thread that serves it."""

    def __init__(self, wire):
        self.wire = wire
        self.delays = random.Random(wire.rank())
        self._queue = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="strict", daemon=True).start()

    def submit(self, header, collective):
        future = Future()
        self._queue.put((header, collective, future))
        return future

    def allgather(self, tensor):
        rows = [torch.empty_like(tensor) for _ in range(self.wire.size())]
        self.wire.allgather([rows], [tensor]).wait()
        return rows

    def _serve(self):
        while True:
            header, collective, future = self._queue.get()
            if self.delays.random() < 0.1:
                time.sleep(self.delays.uniform(0, 0.003))
            try:
                self._meet(header)
                future.set_result(collective())
            except RuntimeError as error:
                future.set_exception(error)

    def _meet(self, header):
        headers = [row.tolist() for row in self.allgather(torch.tensor(header))]
        if any(other != header for other in headers):
            places = (
                f"rank {rank} is at {_OPERATIONS[operation]}({size} bytes) on group {number}"
                for rank, (number, operation, size) in enumerate(headers)
            )
            raise RuntimeError(f"deadlock: {', '.join(places)}")


def _bytes_of(tensor):
    assert tensor.is_contiguous(), "NCCL takes only contiguous tensors."
    return tensor.data.view(-1).view(torch.uint8)


class _Work(dist.Work):
    def __init__(self, future, inputs, outputs):
        super().__init__()
        self._future, self._outputs = future, outputs
        for tensor in outputs:
            _bytes_of(tensor).fill_(_POISON)
        self._guarded = [(_bytes_of(each), _bytes_of(each).clone()) for each in inputs + outputs]

    def wait(self, timeout=None):
        results = self._future.result()
        if not all(torch.equal(now, before) for now, before in self._guarded):
            raise RuntimeError("a buffer was written while its collective was in flight")
        for tensor, result in zip(self._outputs, results, strict=False):
            tensor.data.copy_(result)
        self._guarded, self._outputs = [], []
        return True


class _Communicator(dist.ProcessGroup):
    def __init__(self, rank, size, number):
        super().__init__(rank, size)
        self._number, self._launched = number, 0

    def getBackendName(self):
        return "strict"

    def _get_sequence_number_for_group(self):
        return self._launched

    def allreduce(self, tensors, opts=None):
        return self._in_place("allreduce", tensors[0], opts or dist.AllreduceOptions())

    def broadcast(self, tensors, opts=None):
        return self._in_place("broadcast", tensors[0], opts or dist.BroadcastOptions())

    def allgather(self, outputs, inputs, opts=None):
        snapshot = inputs[0].detach().clone()
        future = self._launch("allgather", snapshot, lambda: _stream.allgather(snapshot))
        return _Work(future, list(inputs), list(outputs[0]))

    def reduce_scatter(self, outputs, inputs, opts=None):
        snapshot = torch.stack(inputs[0])

        def collective():
            _stream.wire.allreduce([snapshot]).wait()
            return [snapshot[self.rank()]]

        future = self._launch("reduce_scatter", snapshot, collective)
        return _Work(future, list(inputs[0]), list(outputs))

    def _in_place(self, operation, tensor, options):
        snapshot = tensor.detach().clone()

        def collective():
            getattr(_stream.wire, operation)([snapshot], options).wait()
            return [snapshot]

        return _Work(self._launch(operation, snapshot, collective), [], [tensor])

    def _launch(self, operation, tensor, collective):
        self._launched += 1
        header = [self._number, _OPERATIONS.index(operation), tensor.nbytes]
        return _stream.submit(header, collective)
