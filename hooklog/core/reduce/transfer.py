"""Carry a step's figures to the host in one non-blocking copy for each device.

Only the training thread touches the device. It polls each copy's event at step boundaries, and hands a snapshot on once
all that it needs has landed. What lands is copied out of the pinned buffer at once, so that no other thread, and no
forked child, ever holds anything whose release is a CUDA call.
"""

import ctypes
import math
import os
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
    """One device's part of a `send`, on its way to the host."""

    layout: list[tuple[PendingCopy, int, type]]
    """Each reading with its length in bytes and its dtype, in the buffer's order."""
    buffer: Tensor
    event: Any


class Transfer:
    """One watcher's readings that are still on a device, and the snapshots that wait for them."""

    def __init__(self) -> None:
        # Held weakly: a reading that was replaced or discarded is never sent.
        self._unsent: list[weakref.ref[PendingCopy]] = []
        self._prune_at = 4096
        self._streams: dict[torch.device, set[Any]] = defaultdict(set)
        self._spare_buffers: list[Tensor] = []
        self._lock = threading.RLock()
        self.in_flight: deque[_Copy | Snapshot] = deque()
        _transfers.add(self)

    def stream_of(self, tensor: Tensor) -> Hashable:
        """The stream on which work on this tensor is queued, where its device has streams."""
        current = None if tensor.is_cpu else getattr(torch.get_device_module(tensor.device), "current_stream", None)
        return None if current is None else current(tensor.device)

    def stage(self, *tensors: Tensor) -> PendingCopy:
        """Queue floats that nobody will change: one tensor, or several of one dtype and size, which arrive flat."""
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
            try:
                self._start_all(by_device)
            finally:
                if snapshot is not None:
                    self.in_flight.append(snapshot)

    def _start_all(self, by_device: dict[torch.device, list[PendingCopy]]) -> None:
        """A tensor that cannot be copied costs only itself. The first such failure is raised at the end."""
        failure = None
        for device, pending_copies in by_device.items():
            try:
                self._start(device, pending_copies)
            except Exception:
                for pending in pending_copies:
                    try:
                        self._start(device, [pending])
                    except Exception as error:
                        failure, pending.tensors = failure or error, ()
        if failure is not None:
            raise failure

    def _start(self, device: torch.device, pending_copies: list[PendingCopy]) -> None:
        stream, by_dtype = self.stream_of(pending_copies[0].tensors[0]), defaultdict(list)
        for pending in pending_copies:
            by_dtype[pending.tensors[0].dtype].append(pending)
        for other in self._streams.pop(device, set()) - {stream}:
            stream.wait_stream(other)  # type: ignore[attr-defined]
            for tensor in (tensor for pending in pending_copies for tensor in pending.tensors):
                tensor.record_stream(stream)
        parts, layout = [], []
        # Wider values go first, so that every part of the buffer is aligned.
        for dtype, alike in sorted(by_dtype.items(), key=lambda group: -group[0].itemsize):
            flat = [one if one.ndim < 2 else one.reshape(-1) for pending in alike for one in pending.tensors]
            parts.append(torch.hstack(flat).view(torch.uint8))
            layout += [(pending, math.prod(pending.shape) * dtype.itemsize, _HOST_DTYPES[dtype]) for pending in alike]
        packed = parts[0] if len(parts) == 1 else torch.cat(parts)
        if device.type in PINNING_DEVICES:
            buffer = self._pinned_buffer(len(packed))
            buffer[: len(packed)].copy_(packed, non_blocking=True)
        else:
            buffer = packed.to("cpu", non_blocking=True)
        self.in_flight.append(_Copy(layout, buffer, _record_event(device, stream)))
        for pending in pending_copies:
            pending.tensors = ()

    def _pinned_buffer(self, size: int) -> Tensor:
        self._spare_buffers.sort(key=len)
        fitting = next((at for at, buffer in enumerate(self._spare_buffers) if len(buffer) >= size), None)
        return allocate_pinned(1 << size.bit_length()) if fitting is None else self._spare_buffers.pop(fitting)

    def land(self, wait: bool = False) -> None:
        """Fill in the readings whose copy has finished. With `wait` that is all of them, or this raises."""
        with self._lock:
            for copy in self.in_flight:
                if not isinstance(copy, _Copy) or not copy.layout:
                    continue
                if copy.event is not None and wait:
                    _wait_for(copy.event)
                elif copy.event is not None and not copy.event.query():
                    break
                start, landed = 0, copy.buffer.numpy()[: sum(length for _, length, _ in copy.layout)].copy()
                for pending, length, dtype in copy.layout:
                    pending.array = landed[start : start + length].view(dtype).reshape(pending.shape)
                    start += length
                copy.layout = []
                if len(copy.buffer) > start:  # which only a pinned buffer is
                    self._spare_buffers = [*self._spare_buffers[1 - _SPARE_BUFFERS :], copy.buffer]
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
        while self.in_flight and isinstance(self.in_flight[0], _Copy) and not self.in_flight[0].layout:
            self.in_flight.popleft()

    def bytes_in_flight(self) -> int:
        with self._lock:
            return sum(copy.buffer.nbytes for copy in self.in_flight if isinstance(copy, _Copy))

    def close(self) -> None:
        """Give the pinned buffers back to PyTorch's allocator."""
        with self._lock:
            self._spare_buffers, self._unsent = [], []
            self.in_flight.clear()


_transfers: weakref.WeakSet[Transfer] = weakref.WeakSet()
_held_over_a_fork: list[object] = []


def _before_fork() -> None:
    for transfer in list(_transfers):
        unsent = [pending.tensors for reference in tuple(transfer._unsent) if (pending := reference()) is not None]
        _held_over_a_fork.append((transfer, tuple(transfer.in_flight), tuple(transfer._spare_buffers), unsent))


def _never_free() -> None:
    """In a forked child, freeing a pinned buffer or an event is a CUDA call, which aborts. So is freeing it at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(tuple(_held_over_a_fork)))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_held_over_a_fork.clear, after_in_child=_never_free)


def _wait_for(event: Any) -> None:
    """Wait by polling, since `synchronize` has no timeout."""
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


def allocate_pinned(size: int) -> Tensor:
    # A buffer made during validation must still be writable afterwards.
    with torch.inference_mode(False):
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
