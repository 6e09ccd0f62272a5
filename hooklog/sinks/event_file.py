"""hooklog's own writer of TensorBoard's file format.

SummaryWriter checksums in pure Python with the GIL held, and dies for good at its first fault. This one uses
a C checksum, buffers nothing, and starts a new file after a fault, since records after a torn one are unreadable.
On a store that cannot append, each write is a file of its own, named as a part of the first.
"""

import contextlib
import itertools
import os
import socket
import struct
import threading
import time
import weakref
from collections.abc import Sequence

import google_crc32c
from tensorboard.compat.proto import event_pb2

from hooklog.sinks.folders import PART, Folder

_serial = itertools.count()


class EventFile:
    """Shared by all watchers on one folder: with two live files, TensorBoard may stop reading the older."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.generation = 0
        """Goes up whenever what was written before may be out of reach."""
        self._name: str | None = None
        self._lock = threading.Lock()
        self._parts = 0

    def has_vanished(self) -> bool:
        with self._lock:
            if self._name is None or self.folder.still_holds(self._name):
                return False
            self._give_up()
            return True

    def write(self, events: Sequence[bytes]) -> None:
        data = b"".join(map(framed, events))
        with self._lock:
            is_new = self._name is None
            if self._name is None:
                # TensorBoard reads files in the order of their names.
                self._name = f"events.out.tfevents.{int(time.time()):010d}.{this_process()}.hooklog{next(_serial):06d}"
            name = self._name
            if not (is_new or self.folder.can_append):
                self._parts += 1
                name = f"{name}{PART}{self._parts:09d}"
            if is_new or name != self._name:
                header = event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2")
                data = framed(header.SerializeToString()) + data
            try:
                if is_new:
                    self.folder.create()
                self.folder.append(name, data)
            except Exception:
                if is_new:
                    # A disk that stays full must not collect an empty file for every sample.
                    with contextlib.suppress(Exception):
                        self.folder.remove(name)
                self._give_up()
                raise

    def _give_up(self) -> None:
        self._name = None
        self.generation += 1


# Held weakly, so that closing takes no lock that an interrupted `watch` could be holding.
_open_files: weakref.WeakValueDictionary[str, EventFile] = weakref.WeakValueDictionary()
_registry_lock = threading.RLock()


def share(folder: Folder) -> EventFile:
    with _registry_lock:
        return _open_files.setdefault(folder.identity, EventFile(folder))


def _forget_in_child() -> None:
    global _registry_lock
    _registry_lock = threading.RLock()
    _open_files.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


def this_process() -> str:
    return f"{socket.gethostname()}.{os.getpid()}"


def framed(data: bytes) -> bytes:
    """One record of an event file."""
    length = struct.pack("<Q", len(data))
    return b"".join((length, _checksum(length), data, _checksum(data)))


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)
