"""Carry a step's figures to the host in one non-blocking copy for each device.

Only the training thread touches the device. It polls each copy's event at pending step boundaries, and hands a
snapshot on once all that it needs has landed.
"""

import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hooklog.stats.readings import PendingCopy
from hooklog.stats.records import Snapshot
from hooklog.stats.summary import Array

# Elsewhere the backend chooses the destination of a non-blocking copy.
PINNING_DEVICES = {"cuda", "xpu"}
_SPARE_BUFFERS = 4
# A device that hangs, as in a collective that another rank has left, must not hang `close` too.
WAIT_SECONDS = 30.0
# numpy has no bfloat16, so its bits travel as uint16.
_HOST_DTYPES: dict[torch.dtype, type] = {
    torch.float64: np.float64,
    torch.float32: np.float32,
    torch.float16: np.float16,
    torch.bfloat16: np.uint16,
}


@dataclass
class _Copy:
    pending_copies: list[tuple[PendingCopy, int, type]]
    """Each with its length and dtype, in the buffer's order."""
    buffer: Array
    event: Any


class Transfer:
    def __init__(self) -> None:
        # Held weakly: a reading that was replaced or discarded is never sent.
        self._unsent: list[weakref.ref[PendingCopy]] = []
        self._prune_at = 4096
        self._streams: dict[torch.device, set[Any]] = defaultdict(set)
        self._pool = _PinnedPool()
        self._lock = threading.RLock()
        self.in_flight: deque[_Copy | Snapshot] = deque()

    def stream_of(self, tensor: Tensor) -> Hashable:
        """The stream on which work on this tensor is queued, where its device has streams."""
        current = None if tensor.is_cpu else getattr(torch.get_device_module(tensor.device), "current_stream", None)
        return None if current is None else current(tensor.device)

    def stage(self, *tensors: Tensor) -> PendingCopy:
        """Floats that nobody will change: one tensor, or several of one dtype and size, which arrive flat."""
        first = tensors[0]
        pending = PendingCopy(tensors, tuple(first.shape) if len(tensors) == 1 else (len(tensors) * first.numel(),))
        with self._lock:
            self._streams[first.device].add(self.stream_of(first))
            self._unsent.append(weakref.ref(pending))
            if len(self._unsent) > self._prune_at:
                self._unsent = [reference for reference in self._unsent if reference() is not None]
                self._prune_at = 4096 + 2 * len(self._unsent)
        return pending

    def send(self, snapshot: Snapshot | None = None) -> None:
        """Start copying all that has been measured. `snapshot` comes out of `landed` after it."""
        with self._lock:
            by_device = defaultdict(list)
            unsent, self._unsent = self._unsent, []
            for reference in unsent:
                if (pending := reference()) is not None:
                    by_device[pending.tensors[0].device].append(pending)
            for device, pending_copies in by_device.items():
                self.in_flight.append(self._start(device, pending_copies))
            if snapshot is not None:
                self.in_flight.append(snapshot)

    def _start(self, device: torch.device, pending_copies: list[PendingCopy]) -> _Copy:
        # Wider values go first, so that every part of the buffer is aligned.
        pending_copies.sort(key=lambda pending: -pending.tensors[0].element_size())
        tensors = [tensor for pending in pending_copies for tensor in pending.tensors]
        stream = self.stream_of(tensors[0])
        for other in self._streams.pop(device, set()) - {stream}:
            stream.wait_stream(other)  # type: ignore[attr-defined]
            for tensor in tensors:
                tensor.record_stream(stream)
        packed = torch.cat([tensor.reshape(-1).view(torch.uint8) for tensor in tensors])
        if device.type in PINNING_DEVICES:
            destination, buffer = self._pool.lend(packed.numel())
            destination.copy_(packed, non_blocking=True)
        else:
            buffer = packed.to("cpu", non_blocking=True).numpy()
        layout: list[tuple[PendingCopy, int, type]] = []
        for pending in pending_copies:
            dtype = _HOST_DTYPES[pending.tensors[0].dtype]
            layout.append((pending, sum(tensor.nbytes for tensor in pending.tensors), dtype))
            pending.tensors = ()
        return _Copy(layout, buffer, _record_event(device, stream))

    def land(self, wait: bool = False) -> None:
        """Fill in the readings whose copy has finished. With `wait` that is all of them, or this raises."""
        with self._lock:
            for copy in self.in_flight:
                if not isinstance(copy, _Copy) or not copy.pending_copies:
                    continue
                if copy.event is not None and wait:
                    _wait_for(copy.event)
                elif copy.event is not None and not copy.event.query():
                    break
                start = 0
                for pending, length, dtype in copy.pending_copies:
                    pending.array = copy.buffer[start : start + length].view(dtype).reshape(pending.shape)
                    start += length
                copy.pending_copies = []
            self._forget_landed_copies()

    def landed(self, wait: bool = False) -> Iterator[Snapshot]:
        try:
            self.land(wait)
        except TimeoutError:
            yield from self.landed()
            raise
        while True:
            with self._lock:
                if not self.in_flight or not isinstance(snapshot := self.in_flight[0], Snapshot):
                    return
                self.in_flight.popleft()
                self._forget_landed_copies()
            yield snapshot

    def _forget_landed_copies(self) -> None:
        while self.in_flight and isinstance(self.in_flight[0], _Copy) and not self.in_flight[0].pending_copies:
            self.in_flight.popleft()

    def bytes_in_flight(self) -> int:
        with self._lock:
            return sum(copy.buffer.nbytes for copy in self.in_flight if isinstance(copy, _Copy))


def _wait_for(event: Any) -> None:
    """By polling, since `synchronize` has no timeout."""
    started = time.monotonic()
    while not event.query():
        waited = time.monotonic() - started
        if waited > WAIT_SECONDS:
            raise TimeoutError(f"the device has not delivered a sample's figures after {WAIT_SECONDS:g} s")
        time.sleep(min(waited / 20, 0.01))


def _record_event(device: torch.device, stream: Hashable) -> Any:
    event_class = getattr(torch.get_device_module(device), "Event", None)
    if event_class is None:
        return None
    event = event_class()
    event.record(*([] if stream is None else [stream]))
    return event


class _PinnedPool:
    """Owns the pinned memory, so that the background thread never frees any: that would be a CUDA call."""

    def __init__(self) -> None:
        self._buffers: list[tuple[Tensor, weakref.ref[Array]]] = []

    def lend(self, size: int) -> tuple[Tensor, Array]:
        """The same bytes as a tensor and as an array. They are free again once the array and its views are."""
        busy = [entry for entry in self._buffers if entry[1]() is not None]
        free = [entry for entry in self._buffers if not any(entry is taken for taken in busy)]
        free.sort(key=lambda entry: entry[0].numel())
        fitting = next((index for index, entry in enumerate(free) if entry[0].numel() >= size), None)
        buffer = allocate_pinned(1 << size.bit_length()) if fitting is None else free.pop(fitting)[0]
        array = buffer[:size].numpy()
        self._buffers = [*busy, *free[-_SPARE_BUFFERS:], (buffer, weakref.ref(array))]
        return buffer[:size], array


def allocate_pinned(size: int) -> Tensor:
    # A buffer made during validation must still be writable afterwards.
    with torch.inference_mode(False):
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
