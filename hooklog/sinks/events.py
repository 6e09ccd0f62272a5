"""Turn a step's figures into TensorBoard events."""

from collections.abc import Iterator, Mapping
from itertools import islice

from hooklog.sinks import wire
from hooklog.sinks.histograms import fit_all
from hooklog.sinks.sink import Entry

# TensorBoard reads a record whole, and a torn one is lost whole.
_VALUES_PER_EVENT = 2000


def events_of(entry: Entry, bins: int, folds_tails: bool) -> list[bytes]:
    """The entry's figures, in as few serialized events as will hold them."""
    events: list[list[bytes]] = []
    room = 0
    for values, count in _encoded(entry, bins, folds_tails):
        if count > room:
            events.append([])
            room = _VALUES_PER_EVENT
        events[-1].append(values)
        room -= count
    return [wire.event(entry.step, entry.wall_time, values) for values in events]


def _encoded(entry: Entry, bins: int, folds_tails: bool) -> Iterator[tuple[bytes, int]]:
    for stem, named in entry.histograms.items():
        for (name, summary), histogram in zip(named.items(), fit_all(list(named.values()), bins, folds_tails)):
            if histogram is not None:
                count, rms = summary.size - summary.nonfinite, summary.rms
                yield wire.histogram(stem + name, histogram, count, summary.mean * count, rms * rms * count), 1
    for stem, scalars in entry.scalars.items():
        for some in _batches(scalars):
            yield wire.scalars(stem, some), len(some)


def _batches(scalars: Mapping[str, float]) -> Iterator[Mapping[str, float]]:
    if len(scalars) <= _VALUES_PER_EVENT:
        return iter([scalars])
    items = iter(scalars.items())
    return iter(lambda: dict(islice(items, _VALUES_PER_EVENT)), {})
