"""hooklog's own writer of TensorBoard's file format.

SummaryWriter checksums in pure Python with the GIL held, and dies for good at its first fault. This one uses
a C checksum, buffers nothing, and starts a new file after a fault, since records after a torn one are unreadable.
On a store that cannot append, the file goes on in parts. Losses come every few seconds, and a part for each would be
tens of thousands a day, so a small part of losses alone is uploaded again with more in it. A sample is uploaded once.
"""

import contextlib
import itertools
import os
import re
import socket
import struct
import threading
import time
import weakref
from collections.abc import Sequence

import google_crc32c
from tensorboard.compat.proto import event_pb2

from hooklog.sinks.folders import PART, Folder

MAX_REWRITTEN_BYTES = 64 * 2**10
# One refusal to replace a part may be a passing fault. Several in a row are the bucket's policy.
_MAX_REFUSALS = 3
_serial = itertools.count()


class EventFile:
    """The file that all watchers on one folder share. With two live files, TensorBoard may stop reading the older."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.generation = 0
        """Goes up whenever what was written before may be out of reach."""
        self._name: str | None = None
        self._lock = threading.Lock()
        self._parts = 0
        self._latest_part: tuple[str, bytes] | None = None
        """The latest part's name and content, while more may be added."""
        self._refusals = 0

    def has_vanished(self) -> bool:
        with self._lock:
            if self._name is None or self.folder.still_holds(self._name):
                return False
            self._give_up()
            return True

    def write(self, events: Sequence[bytes], has_a_sample: bool) -> None:
        data = b"".join(map(framed, events))
        with self._lock:
            try:
                if self._name is None:
                    self._start(data)
                elif self.folder.can_append:
                    self.folder.append(self._name, data)
                else:
                    self._go_on_in_parts(data, may_grow=not has_a_sample)
            except Exception:
                self._give_up()
                raise

    def _start(self, data: bytes) -> None:
        # TensorBoard reads files in the order of their names.
        self._name = f"events.out.tfevents.{int(time.time()):010d}.{this_process()}.hooklog{next(_serial):06d}"
        try:
            self.folder.create()
            self.folder.put(self._name, _header() + data)
        except Exception:
            # A disk that stays full must not collect an empty file for every sample.
            with contextlib.suppress(Exception):
                self.folder.remove(self._name)
            raise

    def _go_on_in_parts(self, data: bytes, may_grow: bool) -> None:
        if may_grow and self._latest_part is not None and self._refusals < _MAX_REFUSALS:
            name, content = self._latest_part
            try:
                self._put(name, content + data, may_grow)
            except Exception:
                self._refusals += 1
            else:
                self._refusals = 0
                return
        self._parts += 1
        self._put(f"{self._name}{PART}{self._parts:09d}", _header() + data, may_grow)

    def _put(self, name: str, content: bytes, may_grow: bool) -> None:
        self.folder.put(name, content)
        self._latest_part = (name, content) if may_grow and len(content) < MAX_REWRITTEN_BYTES else None

    def _give_up(self) -> None:
        self._name = self._latest_part = None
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


def is_own(name: str) -> bool:
    return re.search(r"\.hooklog\d+$", name) is not None


def this_process() -> str:
    return f"{socket.gethostname()}.{os.getpid()}"


def _header() -> bytes:
    return framed(event_pb2.Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())


def framed(data: bytes) -> bytes:
    """One record of an event file."""
    length = struct.pack("<Q", len(data))
    return b"".join((length, _checksum(length), data, _checksum(data)))


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)
