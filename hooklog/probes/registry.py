"""All probes, and the set of them that one sample uses."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from hooklog.probes import batch, evidence
from hooklog.probes.activations import Activations
from hooklog.probes.adam import AdamState
from hooklog.probes.attention import Attention
from hooklog.probes.dead_units import UnitActivity
from hooklog.probes.fp8_underflow import Fp8Underflow
from hooklog.probes.gradient_histograms import GradientHistograms
from hooklog.probes.gradients import Gradients
from hooklog.probes.inputs import Inputs, ModelInput
from hooklog.probes.kurtosis import Kurtosis
from hooklog.probes.learning_rates import LearningRates
from hooklog.probes.outliers import Outliers
from hooklog.probes.own_metrics import OwnMetric
from hooklog.probes.probe import Probe, Source, TensorProbe
from hooklog.probes.routing import Routing
from hooklog.probes.updates import Updates
from hooklog.probes.weights import Weights
from hooklog.stats.accumulators import LEAST_NORM, NORM
from hooklog.stats.ledger import Channel
from hooklog.stats.records import Report

PROBES: tuple[type[Probe], ...] = (
    # In the order in which a `Reader` wants to be asked: units, values, norms.
    *(UnitActivity, Activations, Inputs, ModelInput, GradientHistograms, Gradients, Weights, Updates, LearningRates),
    *(Attention, Routing, Outliers, Kurtosis, Fp8Underflow, AdamState),
    *(evidence.OutputCorner, evidence.WeightCorner, evidence.GradientCorner, evidence.ReplicaCorner),
    *(evidence.WeightChange, evidence.RunningStatistics, evidence.Norms),
    *(batch.ArgumentValues, batch.FirstRows, batch.Spread),
)


class Probes:
    """The probes that are on in one sample, by the sources that they take."""

    def __init__(self, probes: Iterable[Probe]) -> None:
        self.measurers: dict[Source, list[Callable[..., None]]] = defaultdict(list)
        """The `measure` methods of the probes that take the fused reads."""
        self.taking: dict[Source, list[TensorProbe]] = defaultdict(list)
        self.channels: dict[Source, list[Channel[Any]]] = defaultdict(list)
        for probe in probes:
            for source, channels in probe.takes.items() if probe.is_on else ():
                if isinstance(probe, TensorProbe):
                    self.taking[source].append(probe)
                elif not set(channels).issubset(self.channels[source]):  # which another probe fills already
                    self.measurers[source].append(probe.measure)
                self.channels[source] += [channel for channel in channels if channel not in self.channels[source]]

    def want(self, source: Source) -> bool:
        return bool(self.channels[source])

    def want_only_norms(self, source: Source) -> bool:
        is_norm = (channel.accumulator in (NORM, LEAST_NORM) for channel in self.channels[source])
        return all(is_norm) and not self.taking[source]


def add_figures(report: Report) -> None:
    kinds: list[type[Probe]] = [*PROBES, OwnMetric]
    for probe in kinds:
        for metric, named in probe.figures(report):
            report.figures[metric].update(named)
