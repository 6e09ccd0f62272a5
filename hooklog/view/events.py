"""Turns a run's event files into one series of points per tag."""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, MutableSequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto
from tensorboard.util.tensor_util import make_ndarray

from hooklog import tags
from hooklog.view.folders import EventFile
from hooklog.view.records import records

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Histogram:
    """`counts[i]` values lie between `edges[i]` and `edges[i + 1]`. Widths differ; a spike may have none."""

    edges: NDArray[np.float64]
    counts: NDArray[np.float64]

    @property
    def min(self) -> float:
        return float(self.edges[0])

    @property
    def max(self) -> float:
        return float(self.edges[-1])

    @property
    def total(self) -> float:
        return float(self.counts.sum())

    def __repr__(self) -> str:
        return f"Histogram({self.total:g} values in {len(self.counts)} buckets, {self.min:g} to {self.max:g})"


def parse_histogram(data: bytes) -> Histogram:
    stored = HistogramProto.FromString(data)
    edges = np.array([stored.min, *stored.bucket_limit], dtype=np.float64)
    # `add_histogram` writes outer limits beyond the data; TensorBoard draws min and max in their place.
    return Histogram(edges.clip(stored.min, stored.max), np.array(stored.bucket, dtype=np.float64))


class Series(Generic[Value]):
    """The points of one tag, by rising step."""

    __slots__ = ("steps", "values")

    def __init__(self, values: MutableSequence[Value]) -> None:
        self.steps = array("q")
        self.values = values

    def add(self, step: int, value: Value) -> None:
        steps = self.steps
        if steps and step <= steps[-1]:
            # A resumed run replaces what it goes over again, as in TensorBoard.
            kept = bisect_left(steps, step)
            del steps[kept:], self.values[kept:]
        steps.append(step)
        self.values.append(value)


class Events:
    """Every scalar and histogram in some event files, and hooklog's own texts."""

    def __init__(self, files: Iterable[EventFile]) -> None:
        self.scalars: dict[str, Series[float]] = defaultdict(lambda: Series(array("d")))
        # Histograms stay serialized until they are asked for, which most never are.
        self.histograms: dict[str, Series[bytes]] = defaultdict(lambda: Series([]))
        self.texts: dict[str, Series[str]] = defaultdict(lambda: Series([]))
        self._plugins: dict[str, str] = {}
        for file in files:
            with file.open() as stream:
                self._add_records(records(stream, file.size, file.path))
        self.scalars = dict(self.scalars)
        self.histograms = dict(self.histograms)
        self.texts = dict(self.texts)

    def _add_records(self, serialized: Iterable[bytes]) -> None:
        scalars, histograms = self.scalars, self.histograms
        for record in serialized:
            event = Event.FromString(record)
            step = event.step
            for value in event.summary.value:
                kind = value.WhichOneof("value")
                if kind == "simple_value":
                    scalars[value.tag].add(step, value.simple_value)
                elif kind == "histo":
                    histograms[value.tag].add(step, value.histo.SerializeToString())
                elif kind == "tensor":
                    self._add_tensor(step, value)

    def _add_tensor(self, step: int, value: Any) -> None:
        tag, tensor = value.tag, value.tensor
        # Some writers name the plugin on a tag's first point only.
        plugin = self._plugins[tag] = value.metadata.plugin_data.plugin_name or self._plugins.get(tag, "")
        if plugin == "scalars":
            numbers = tensor.double_val or tensor.float_val or make_ndarray(tensor).ravel()
            if len(numbers) == 1:
                self.scalars[tag].add(step, float(numbers[0]))
        elif plugin == "text" and tag.startswith(f"{tags.TEXT}/") and tensor.string_val:
            self.texts[tag].add(step, tensor.string_val[0].decode(errors="replace"))
