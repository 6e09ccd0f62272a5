"""Turn a report into TensorBoard events, under the tags that `hooklog.schema.tags` spells."""

from collections.abc import Iterable, Mapping
from itertools import islice

from hooklog.config import Config
from hooklog.publish import wire
from hooklog.publish.histograms import Histogram, fit_all
from hooklog.schema import metrics, tags
from hooklog.stats.readings import Channel, pool_norms
from hooklog.stats.records import Report
from hooklog.stats.summary import Summary

# TensorBoard reads a record whole, and a torn one is lost whole.
_VALUES_PER_EVENT = 2000

_HISTOGRAMS = {
    Channel.OUTPUT: metrics.ACTIVATIONS,
    Channel.INPUT: metrics.INPUTS,
    Channel.OUTPUT_GRAD: metrics.GRAD_OUTPUTS,
    Channel.PARAMETER_GRAD: metrics.GRADS,
    Channel.WEIGHT: metrics.WEIGHTS,
}
_NORMS = {
    Channel.OUTPUT_GRAD_NORM: metrics.GRAD_OUTPUT_NORM,
    Channel.INPUT_GRAD_NORM: metrics.GRAD_INPUT_NORM,
    Channel.PARAMETER_GRAD_NORM: metrics.GRAD_NORM,
}


class Events:
    """The values of one step, in as few events as will do."""

    def __init__(self, step: int, wall_time: float, prefix: str = "", label: str = "") -> None:
        self._step, self._wall_time, self._prefix, self._label = step, wall_time, prefix, label
        self._events: list[list[bytes]] = []
        self._room = 0

    def _add(self, entries: bytes, count: int = 1) -> None:
        if count > self._room:
            self._events.append([])
            self._room = _VALUES_PER_EVENT
        self._events[-1].append(entries)
        self._room -= count

    def scalars(self, metric: str, values: Mapping[str, float]) -> None:
        stem = tags.tag(metric, "", self._prefix, self._label)
        if len(values) > _VALUES_PER_EVENT:
            items = iter(values.items())
            while some := dict(islice(items, _VALUES_PER_EVENT)):
                self.scalars(metric, some)
        elif values:
            self._add(wire.scalars(stem, values), len(values))

    def histograms(self, metric: str, fitted: Iterable[tuple[str, Summary, Histogram | None]]) -> None:
        stem = tags.tag(metric, "", self._prefix, self._label)
        for name, summary, histogram in fitted:
            if histogram is not None:
                count, rms = summary.size - summary.nonfinite, summary.rms
                sums = summary.mean * count, rms * rms * count
                self._add(wire.histogram(stem + name, histogram, count, *sums))

    def text(self, tag: str, text: str) -> None:
        self._add(wire.text(tag, text))

    def messages(self) -> list[bytes]:
        return [wire.event(self._step, self._wall_time, entries) for entries in self._events]


def add_report(events: Events, report: Report, dead_units: Mapping[str, float], config: Config) -> None:
    for channel, metric in _HISTOGRAMS.items():
        if named := report.values.get(channel):
            fitted = fit_all(list(named.values()), config.bins, config.tails == "fold")
            events.histograms(metric, zip(named, named.values(), fitted))
    _add_activation_scalars(events, report.values[Channel.OUTPUT])
    events.scalars(metrics.DEAD_UNITS, dead_units)
    for channel, metric in _NORMS.items():
        events.scalars(metric, report.norms[channel])
    gradients, weights = report.norms[Channel.PARAMETER_GRAD_NORM], report.norms[Channel.WEIGHT_NORM]
    if gradients and report.facts.gradients_whole:
        events.scalars(tags.OVERVIEW, {metrics.GRAD_NORM: pool_norms(list(gradients.values()))})
    if "weights" in config.record:
        events.scalars(metrics.WEIGHT_NORM, weights)
    if not report.overflowed:
        changes = report.norms[Channel.UPDATE_NORM]
        events.scalars(
            metrics.UPDATE_RATIO, {name: changes[name] / weights[name] for name in changes if weights.get(name)}
        )


def _add_activation_scalars(events: Events, outputs: Mapping[str, Summary]) -> None:
    known = {name: summary for name, summary in outputs.items() if summary.has_statistics}
    events.scalars(metrics.ACTIVATION_MEAN, {name: summary.mean for name, summary in known.items()})
    events.scalars(metrics.ACTIVATION_STD, {name: summary.std for name, summary in known.items()})
    events.scalars(metrics.ACTIVATION_MIN, {name: summary.low for name, summary in known.items()})
    events.scalars(metrics.ACTIVATION_MAX, {name: summary.high for name, summary in known.items()})
    events.scalars(metrics.ACTIVATION_ZEROS, {name: summary.share_of_zeros() for name, summary in known.items()})
    nonfinite = {name: summary.nonfinite for name, summary in outputs.items() if summary.nonfinite}
    events.scalars(metrics.ACTIVATION_NONFINITE, nonfinite)
