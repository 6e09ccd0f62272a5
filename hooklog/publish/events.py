"""Turn a report into TensorBoard events, under the tags that `hooklog.tags` spells."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import repeat, starmap
from typing import Any

import numpy as np
from tensorboard.compat.proto import event_pb2, types_pb2

from hooklog import tags
from hooklog.config import Config
from hooklog.figures.readings import Channel, pool_norms
from hooklog.figures.records import Report
from hooklog.figures.summary import Summary
from hooklog.publish.histograms import Histogram, fit_all

# TensorBoard reads a record whole, and a torn one is lost whole.
_VALUES_PER_EVENT = 2000
# The range in which float32 keeps three digits or more.
_LEAST, _MOST = 1e-41, float(np.finfo(np.float32).max)

_HISTOGRAMS = {
    Channel.OUTPUT: tags.ACTIVATIONS,
    Channel.INPUT: tags.INPUTS,
    Channel.OUTPUT_GRAD: tags.GRAD_OUTPUTS,
    Channel.PARAMETER_GRAD: tags.GRADS,
    Channel.WEIGHT: tags.WEIGHTS,
}
_NORMS = {
    Channel.OUTPUT_GRAD_NORM: tags.GRAD_OUTPUT_NORM,
    Channel.INPUT_GRAD_NORM: tags.GRAD_INPUT_NORM,
    Channel.PARAMETER_GRAD_NORM: tags.GRAD_NORM,
}


def _blank_values(events: list[Any], step: int, wall_time: float) -> Iterator[Any]:
    """Without end. Each is added to the last of `events` as it is taken."""
    while True:
        events.append(event_pb2.Event(step=step, wall_time=wall_time))
        yield from starmap(events[-1].summary.value.add, repeat((), _VALUES_PER_EVENT))


class Events:
    """The values of one step, in as few events as will do."""

    def __init__(self, step: int, wall_time: float, prefix: str = "", label: str = "") -> None:
        self._prefix, self._label = prefix, label
        self.events: list[Any] = []
        self._blanks = _blank_values(self.events, step, wall_time)

    def scalars(self, metric: str, values: Mapping[str, float]) -> None:
        stem = tags.tag(metric, "", self._prefix, self._label)
        for (name, value), entry in zip(values.items(), self._blanks):
            entry.tag = stem + name
            if _LEAST <= abs(value) <= _MOST or not value or not math.isfinite(value):
                entry.simple_value = value
            else:
                # An ordinary scalar is float32, which would turn this into 0 or inf.
                entry.tensor.dtype = types_pb2.DT_DOUBLE
                entry.tensor.double_val.append(value)
                entry.metadata.plugin_data.plugin_name = "scalars"

    def histograms(self, metric: str, fitted: Iterable[tuple[str, Summary, Histogram | None]]) -> None:
        stem = tags.tag(metric, "", self._prefix, self._label)
        for name, summary, histogram in fitted:
            if histogram is not None:
                count, rms = summary.size - summary.nonfinite, summary.rms
                value = next(self._blanks)
                value.tag, entry = stem + name, value.histo
                entry.min, entry.max, entry.num = histogram.low, histogram.limits[-1], count
                entry.sum, entry.sum_squares = summary.mean * count, rms * rms * count
                entry.bucket_limit.extend(histogram.limits)
                entry.bucket.extend(histogram.counts)

    def text(self, tag: str, text: str) -> None:
        entry = next(self._blanks)
        entry.tag, entry.metadata.plugin_data.plugin_name, entry.tensor.dtype = tag, "text", types_pb2.DT_STRING
        entry.tensor.tensor_shape.dim.add(size=1)
        entry.tensor.string_val.append(text.encode(errors="replace"))


def add_report(events: Events, report: Report, dead_units: Mapping[str, float], config: Config) -> None:
    for channel, metric in _HISTOGRAMS.items():
        if named := report.values.get(channel):
            fitted = fit_all(list(named.values()), config.bins, config.tails == "fold")
            events.histograms(metric, zip(named, named.values(), fitted))
    _add_activation_scalars(events, report.values[Channel.OUTPUT])
    events.scalars(tags.DEAD_UNITS, dead_units)
    for channel, metric in _NORMS.items():
        events.scalars(metric, report.norms[channel])
    gradients, weights = report.norms[Channel.PARAMETER_GRAD_NORM], report.norms[Channel.WEIGHT_NORM]
    if gradients and report.facts.gradients_whole:
        events.scalars(tags.OVERVIEW, {tags.GRAD_NORM: pool_norms(list(gradients.values()))})
    if "weights" in config.record:
        events.scalars(tags.WEIGHT_NORM, weights)
    if not report.overflowed:
        changes = report.norms[Channel.UPDATE_NORM]
        events.scalars(
            tags.UPDATE_RATIO, {name: changes[name] / weights[name] for name in changes if weights.get(name)}
        )


def _add_activation_scalars(events: Events, outputs: Mapping[str, Summary]) -> None:
    known = {name: summary for name, summary in outputs.items() if summary.has_statistics}
    events.scalars(tags.ACTIVATION_MEAN, {name: summary.mean for name, summary in known.items()})
    events.scalars(tags.ACTIVATION_STD, {name: summary.std for name, summary in known.items()})
    events.scalars(tags.ACTIVATION_MIN, {name: summary.low for name, summary in known.items()})
    events.scalars(tags.ACTIVATION_MAX, {name: summary.high for name, summary in known.items()})
    events.scalars(tags.ACTIVATION_ZEROS, {name: summary.share_of_zeros() for name, summary in known.items()})
    nonfinite = {name: summary.nonfinite for name, summary in outputs.items() if summary.nonfinite}
    events.scalars(tags.ACTIVATION_NONFINITE, nonfinite)
