"""Goes to a run's files where what TensorBoard has loaded would mislead, and they lie on this machine's disk."""

import os
import threading
from array import array
from contextlib import suppress
from functools import lru_cache

from hooklog.view.events import Series, StoredRun, number_in, parse_event
from hooklog.view.figures import Points
from hooklog.view.folders import StoredFile, files_in, without_copies
from hooklog.view.records import records

Sizes = tuple[tuple[str, int], ...]


class LogDir:
    def __init__(self, log_dir: str) -> None:
        root = os.path.expanduser(log_dir)
        self._root = root if root and os.path.isdir(root) else None

    def files(self, run: str) -> list[StoredFile] | None:
        """None where that cannot be told. `run` must be a name that TensorBoard gave."""
        if self._root is None:
            return None
        try:
            return files_in(os.path.join(self._root, run))
        except FileNotFoundError:
            return []
        except OSError:
            return None


def read_around_copies(files: list[StoredFile]) -> tuple[StoredRun, str] | None:
    """The run and a stamp of it, if a copy of a file lies in it. TensorBoard takes one for a resume from the start."""
    if len(originals := without_copies(files)) == len(files):
        return None
    sizes = tuple((file.name, file.size) for file in originals)
    return _read(files[0].folder, sizes), str(hash(sizes))


@lru_cache(maxsize=2)
def _read(folder: str, sizes: Sizes) -> StoredRun:
    return StoredRun([file for file in files_in(folder) if file.name in dict(sizes)])


@lru_cache(maxsize=256)
def _scan_of(first_file: str, tag: str) -> tuple[Series[float], dict[str, int], threading.Lock]:
    """The points so far, and how far each file has been read."""
    return Series(array("d")), {}, threading.Lock()


def whole_curve(files: list[StoredFile], tag: str) -> Points:
    """Every point of one scalar. TensorBoard keeps a random thousand, which would most likely lack a loss's spike."""
    (series, offsets, lock), spelled = _scan_of(files[0].path, tag), tag.encode()
    with lock:
        for file in files:
            with suppress(OSError), file.open() as stream:
                start = stream.seek(offsets.get(file.name, 0))
                for record in records(stream, file.size - start, file.path):
                    offsets[file.name] = stream.tell()
                    if spelled in record and (event := parse_event(record)):
                        for value in event.summary.value:
                            if value.tag == tag and (number := number_in(value)) is not None:
                                series.add(event.step, number)
        return series.points()
