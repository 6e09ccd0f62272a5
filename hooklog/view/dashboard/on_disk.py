"""Goes to a run's files where what TensorBoard has loaded would mislead, and they lie on this machine's disk."""

import os
import threading
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from hooklog.schema import tags
from hooklog.view.dashboard.resumes import Timed
from hooklog.view.events import Series, StoredRun, buckets_of, number_in, parse_event
from hooklog.view.figures import Points, Values
from hooklog.view.folders import StoredFile, files_in, without_copies
from hooklog.view.records import records

Sizes = tuple[tuple[str, int], ...]

# Reading this many takes about two seconds.
MOST_VALUES = 1_500_000
_CHECKSUM_BYTES = 4


class LogDir:
    """TensorBoard's `--logdir`, through which a run's files can be read if it is a local folder."""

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


class _Record(NamedTuple):
    """Where one event lies in a file, with its step and its number of values."""

    file: str
    offset: int
    size: int
    step: int
    values: int


class _Index:
    """Where each step's records lie in a run's files, so that some steps can be read without the others."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.records: list[_Record] = []
        self._offsets: dict[str, int] = {}

    def catch_up(self, files: list[StoredFile]) -> None:
        for file in files:
            with suppress(OSError), file.open() as stream:
                start = stream.seek(self._offsets.get(file.name, 0))
                for record in records(stream, file.size - start, file.path):
                    self._offsets[file.name] = end = stream.tell()
                    values = event.summary.value if (event := parse_event(record)) else ()
                    # The losses between samples are most of the records, and `whole_curve` reads those.
                    if len(values) > 1 or (values and not values[0].tag.startswith(f"{tags.OVERVIEW}/")):
                        offset = end - _CHECKSUM_BYTES - len(record)
                        self.records.append(_Record(file.path, offset, len(record), event.step, len(values)))


def _events(wanted: list[_Record]) -> Iterator[tuple[_Record, Any]]:
    for path, own in groupby(wanted, key=lambda record: record.file):
        with suppress(OSError), open(path, "rb") as stream:
            for record in own:
                stream.seek(record.offset)
                if event := parse_event(stream.read(record.size)):
                    yield record, event


class Window:
    """Every point between two steps, in the order of its writing. What a resume abandoned is still among them."""

    def __init__(self, index: _Index, first: int, last: int) -> None:
        self._index, self._first, self._last = index, first, last
        self._seen = self._values = 0
        self._steps, self._times = array("q"), array("d")
        self._scalars: dict[str, tuple[array[int], array[float]]] = defaultdict(lambda: (array("q"), array("d")))
        """For each tag, its events' places in `_steps` and `_times`, and its values."""
        self._histograms: dict[str, list[_Record]] = defaultdict(list)

    def catch_up(self, files: list[StoredFile]) -> bool:
        """False if there is too much to read."""
        with self._index.lock:
            self._index.catch_up(files)
            new = [record for record in self._index.records[self._seen :] if self._first <= record.step <= self._last]
            self._seen = len(self._index.records)
            self._values += sum(record.values for record in new)
            for record, event in _events(new if self._values <= MOST_VALUES else []):
                self._add(record, event)
            return self._values <= MOST_VALUES

    def _add(self, record: _Record, event: Any) -> None:
        place = len(self._steps)
        self._steps.append(event.step)
        self._times.append(event.wall_time)
        for value in event.summary.value:
            if value.HasField("histo"):
                self._histograms[value.tag].append(record)
            elif not value.tensor.string_val and (number := number_in(value)) is not None:
                places, numbers = self._scalars[value.tag]
                places.append(place)
                numbers.append(number)

    def scalars(self, wanted: Collection[str]) -> dict[str, Timed]:
        with self._index.lock:
            steps, times = np.array(self._steps), np.array(self._times)
            found = {tag: map(np.array, self._scalars[tag]) for tag in wanted if tag in self._scalars}
            return {tag: Timed(steps[places], values, times[places]) for tag, (places, values) in found.items()}

    def histograms(self, tag: str, most: int) -> list[tuple[int, float, Values]]:
        """Each one's step, time and buckets. Of more than `most`, an even choice."""
        held = self._histograms.get(tag, [])
        chosen = [held[at] for at in np.linspace(0, len(held) - 1, min(most, len(held)), dtype=int)]
        return [
            (event.step, event.wall_time, buckets_of(value.histo.SerializeToString()))
            for _, event in _events(chosen)
            for value in event.summary.value
            if value.tag == tag
        ]


@lru_cache(maxsize=8)
def _index_of(first_file: str) -> _Index:
    return _Index()


@lru_cache(maxsize=4)
def _window_of(first_file: str, first: int, last: int) -> Window:
    return Window(_index_of(first_file), first, last)


def window(files: list[StoredFile], first: int, last: int) -> Window | None:
    """None if those steps hold too many values."""
    found = _window_of(files[0].path, first, last)
    return found if found.catch_up(files) else None
