"""Turns a run's event files into one series of points per tag."""

import warnings
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, MutableSequence, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto
from tensorboard.util.tensor_util import make_ndarray

from hooklog.errors import HookLogWarning
from hooklog.schema import documents, tags
from hooklog.schema.bad_steps import BadStep
from hooklog.view.catalog import RunCatalog
from hooklog.view.figures import NO_POINTS, Points, Values
from hooklog.view.folders import StoredFile
from hooklog.view.owners import Fields, Owner, Owners, prefix_of_document
from hooklog.view.records import records

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Histogram:
    """`counts[i]` values lie between `edges[i]` and `edges[i + 1]`. Widths differ; a spike may have none."""

    edges: Values
    counts: Values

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


def _parse_histogram(data: bytes) -> Histogram:
    stored = HistogramProto.FromString(data)
    edges = np.array([stored.min, *stored.bucket_limit], dtype=np.float64)
    # `add_histogram` writes outer limits beyond the data; TensorBoard draws min and max in their place.
    return Histogram(edges.clip(stored.min, stored.max), np.array(stored.bucket, dtype=np.float64))


def buckets_of(data: bytes) -> Values:
    """Rows of left edge, right edge and count."""
    histogram = _parse_histogram(data)
    return np.stack([histogram.edges[:-1], histogram.edges[1:], histogram.counts], 1)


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
            self.cut(step)
        steps.append(step)
        self.values.append(value)

    def cut(self, step: int) -> None:
        kept = bisect_left(self.steps, step)
        del self.steps[kept:], self.values[kept:]

    def points(self) -> Points:
        return np.array(self.steps, np.int64), np.array(self.values, np.float64)


def parse_event(record: bytes) -> Any:
    """None for some other program's record."""
    try:
        return Event.FromString(record)
    except DecodeError:
        return None


def number_in(value: Any) -> float | None:
    """A scalar, however its writer stored it."""
    if value.HasField("simple_value"):
        return float(value.simple_value)
    try:
        (number,) = map(float, value.tensor.double_val or value.tensor.float_val or make_ndarray(value.tensor).ravel())
    except (TypeError, ValueError, KeyError):
        return None
    return number


class StoredRun:
    """Every scalar and histogram in some event files, and hooklog's own documents, less what a resume abandoned."""

    def __init__(self, files: Sequence[StoredFile]) -> None:
        self.path = files[0].run
        self.thinned_at: int | None = None
        self.is_thinned = False
        self.scalars: dict[str, Series[float]] = defaultdict(lambda: Series(array("d")))
        # Histograms stay serialized until they are asked for, which most never are.
        self.histograms: dict[str, Series[bytes]] = defaultdict(lambda: Series([]))
        self._texts: dict[str, Series[Fields]] = defaultdict(lambda: Series([]))
        self._owned: dict[str, Owner] = {}
        self._owners = Owners()
        self._plugins: dict[str, str] = {}
        self._starting: dict[str, set[str]] = {}
        """For each model whose writer has begun and has no sample yet, the tags that it has written."""
        self._latest_texts: list[tuple[str, int]] = []
        self._latest_samples: dict[str, tuple[float, str]] = {}
        for file in files:
            self._file, self._is_hooklogs = file, file.is_named_by_hooklog
            with file.open() as stream:
                self._add_records(records(stream, file.size, file.path))
        self.scalars = {tag: series for tag, series in self.scalars.items() if series.steps}
        self.histograms = {tag: series for tag, series in self.histograms.items() if series.steps}
        owned = {tag: owner for tag, owner in self._owned.items() if tag in self.store_of(owner)}
        texts = [(tag, fields) for tag, series in self._texts.items() for fields in series.values]
        self.catalog = RunCatalog(self.path, texts, owned, self.scalars)
        sampled = (self.store_of(owner)[tag] for tag, owner in owned.items() if owner.metric.is_sampled)
        self.steps: list[int] = sorted(set().union(*(series.steps for series in sampled)))

    @property
    def bad_steps(self) -> list[BadStep]:
        """With paths that lead to their files from here."""
        return [replace(one, path=f"{self.path}/{one.path}") for one in self.catalog.bad_steps]

    def points(self, wanted: Collection[str]) -> dict[str, Points]:
        return {tag: self.scalars[tag].points() for tag in wanted if tag in self.scalars}

    def curve(self, tag: str) -> tuple[Points, bool]:
        return self.points([tag]).get(tag, NO_POINTS), False

    def parsed(self, tag: str) -> dict[int, Histogram]:
        series = self.histograms.get(tag, Series([]))
        return dict(zip(series.steps, map(_parse_histogram, series.values)))

    def buckets(self, tag: str) -> dict[int, Values]:
        series = self.histograms.get(tag, Series([]))
        return dict(zip(series.steps, map(buckets_of, series.values)))

    def store_of(self, owner: Owner) -> dict[str, Series[Any]]:
        return self.histograms if owner.metric.kind == "histogram" else self.scalars

    def _add_records(self, serialized: Iterable[bytes]) -> None:
        scalars, histograms = self.scalars, self.histograms
        for record in serialized:
            if (event := parse_event(record)) is None or not (values := event.summary.value):
                continue
            step = event.step
            if not self._is_hooklogs and not values[0].tag.startswith(f"{tags.TEXT}/"):
                # Another writer's points under one of hooklog's tags would replace the true ones.
                values = [value for value in values if value.tag not in self._owned]
            elif self._starting or len(values) > 1:  # a lone value among samples is the user's own
                self._follow(event)
            known = len(scalars) + len(histograms)
            for value in values:
                kind = value.WhichOneof("value")
                if kind == "simple_value":
                    scalars[value.tag].add(step, value.simple_value)
                elif kind == "histo":
                    histograms[value.tag].add(step, value.histo.SerializeToString())
                elif kind == "tensor":
                    self._add_tensor(step, value)
            if len(scalars) + len(histograms) > known and self._is_hooklogs:
                self._claim(values)

    def _claim(self, values: Iterable[Any]) -> None:
        found = {value.tag: value.HasField("histo") for value in values}
        is_vouched = any(self._owners.of(tag, is_histogram) for tag, is_histogram in found.items())
        for tag, is_histogram in found.items() if is_vouched else ():
            if tag not in self._owned and (owner := self._owners.of(tag, is_histogram, is_vouched)):
                self._owned[tag] = owner

    def _follow(self, event: Any) -> None:
        """Notice a sample that goes back, and drop what it abandons before its own values come in."""
        values, step = event.summary.value, event.step
        for value in values:
            owner = self._owned.get(value.tag) or self._owners.of(value.tag, value.HasField("histo"))
            if owner is not None and owner.metric.is_sampled and owner.metric.subject != "model":
                break
        else:
            for begun in self._starting.values():
                begun.update(value.tag for value in values)
            return
        series, written = self.store_of(owner).get(value.tag), self._starting.pop(owner.prefix, None)
        time, path = self._latest_samples.get(owner.prefix, (0.0, ""))
        if written is not None and path not in ("", self._file.path) and event.wall_time < time:
            message = f"{path} and {self._file.name} were written at the same time, and the second hides the first's"
            warnings.warn(f"{message} steps from {step} on. Give each job its own folder.", HookLogWarning, 2)
        self._latest_samples[owner.prefix] = event.wall_time, self._file.path
        goes_back = series is not None and series.steps and step <= series.steps[-1]
        if goes_back or (written is not None and any(self._is_of_a_known_layer(value.tag) for value in values)):
            # A sample's findings are written just before it.
            self._abandon(owner.prefix, step, written or {tag for tag, at in self._latest_texts if at == step})
        self._latest_texts.clear()

    def _is_of_a_known_layer(self, tag: str) -> bool:
        return tag in self._owned and self._owned[tag].metric.subject != "model"

    def _abandon(self, prefix: str, step: int, spared: set[str]) -> None:
        for tag, owner in self._owned.items():
            if owner.prefix == prefix and tag not in spared:
                self.store_of(owner)[tag].cut(owner.first_abandoned(step))
        for tag, series in self._texts.items():
            is_a_bad_step = tag.startswith(tags.tag(tags.TEXT, f"{tags.BAD_STEP}.", prefix))
            if tag not in spared and (is_a_bad_step or prefix_of_document(tag, tags.FINDING) == prefix):
                for at in reversed(range(len(series.steps))):
                    if isinstance(since := series.values[at].get("step"), int) and since >= step:
                        del series.steps[at], series.values[at]

    def _add_tensor(self, step: int, value: Any) -> None:
        tag, tensor = value.tag, value.tensor
        # Some writers name the plugin on a tag's first point only.
        plugin = self._plugins[tag] = value.metadata.plugin_data.plugin_name or self._plugins.get(tag, "")
        if plugin == "scalars" and (number := number_in(value)) is not None:
            self.scalars[tag].add(step, number)
        elif plugin == "text" and tag.startswith(f"{tags.TEXT}/") and tensor.string_val:
            fields = documents.decode(tensor.string_val[0].decode(errors="replace"))
            if fields is not None:
                self._add_document(tag, step, fields)

    def _add_document(self, tag: str, step: int, fields: Fields) -> None:
        self._is_hooklogs = True
        self._texts[tag].add(step, fields)
        self._owners.learn(tag, fields)
        if fields["document"] == tags.FORMAT:
            self._starting[prefix_of_document(tag, tags.FORMAT)] = {tag}
        for written in self._starting.values():
            written.add(tag)
        self._latest_texts.append((tag, step))
