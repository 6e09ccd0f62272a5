"""Goes to a run's files where what TensorBoard has loaded would mislead, and they lie on this machine's disk."""

import os
import threading
from array import array
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from tensorboard.compat.proto.event_pb2 import Event

from hooklog.view.dashboard.resumes import not_replaced
from hooklog.view.events import Events
from hooklog.view.figures import StoredFigures
from hooklog.view.folders import EventFile, files_in, without_copies
from hooklog.view.grid import Points
from hooklog.view.records import records

Sizes = tuple[tuple[str, int], ...]


class LogDir:
    def __init__(self, log_dir: str) -> None:
        root = os.path.expanduser(log_dir)
        self._root = root if root and os.path.isdir(root) else None

    def files(self, run: str) -> list[EventFile] | None:
        """None where that cannot be told. `run` must be a name that TensorBoard gave."""
        if self._root is None:
            return None
        try:
            return files_in(os.path.join(self._root, run))
        except FileNotFoundError:
            return []
        except OSError:
            return None


def read_around_copies(files: list[EventFile]) -> tuple[StoredFigures, str] | None:
    """The run and a stamp of it, if a copy of a file lies in it. TensorBoard takes one for a resume from the start."""
    if len(originals := without_copies(files)) == len(files):
        return None
    sizes = tuple((file.name, file.size) for file in originals)
    return _read(files[0].folder, sizes), str(hash(sizes))


@lru_cache(maxsize=2)
def _read(folder: str, sizes: Sizes) -> StoredFigures:
    return StoredFigures(folder, Events(file for file in files_in(folder) if file.name in dict(sizes)))


@dataclass
class _Scan:
    offset: int = 0
    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))
    lock: threading.Lock = field(default_factory=threading.Lock)


@lru_cache(maxsize=256)
def _scan_of(path: str, tag: str) -> _Scan:
    return _Scan()


def whole_curve(files: list[EventFile], tag: str) -> Points:
    """Every point of one scalar. TensorBoard keeps a random thousand, which would most likely lack a loss's spike."""
    steps, values = [np.empty(0, np.int64)], [np.empty(0)]
    for file in files:
        scan = _scan_of(file.path, tag)
        with scan.lock:
            _read_on(scan, file, tag)
            steps.append(np.array(scan.steps, np.int64))
            values.append(np.array(scan.values, np.float64))
    kept = not_replaced(np.concatenate(steps))
    return np.concatenate(steps)[kept], np.concatenate(values)[kept]


def _read_on(scan: _Scan, file: EventFile, tag: str) -> None:
    spelled = tag.encode()
    with suppress(OSError), file.open() as stream:
        stream.seek(scan.offset)
        for record in records(stream, file.size - scan.offset, file.path):
            scan.offset = stream.tell()
            if spelled in record:
                with suppress(DecodeError):
                    event = Event.FromString(record)
                    for value in (value for value in event.summary.value if value.tag == tag):
                        scan.steps.append(event.step)
                        scan.values.append(
                            (value.tensor.double_val or value.tensor.float_val or [value.simple_value])[0]
                        )
