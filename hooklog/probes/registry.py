"""All probes, and the set of them that one sample uses."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from hooklog.config import Config
from hooklog.probes.activations import Activations
from hooklog.probes.attention import Attention
from hooklog.probes.dead_units import UnitActivity
from hooklog.probes.gradient_histograms import GradientHistograms
from hooklog.probes.gradients import Gradients
from hooklog.probes.inputs import Inputs, ModelInput
from hooklog.probes.learning_rates import LearningRates
from hooklog.probes.probe import Probe, Source
from hooklog.probes.routing import Routing
from hooklog.probes.updates import Updates
from hooklog.probes.weights import Weights
from hooklog.stats.ledger import Channel
from hooklog.stats.records import Report

# In the order in which a `Reader` wants to be asked: units, values, norms.
PROBES = (
    UnitActivity,
    Activations,
    Inputs,
    ModelInput,
    GradientHistograms,
    Gradients,
    Weights,
    Updates,
    Attention,
    Routing,
    LearningRates,
)


class Probes:
    def __init__(self, config: Config, kinds: Iterable[type[Probe]] = PROBES) -> None:
        self.measurers: dict[Source, list[Callable[..., None]]] = defaultdict(list)
        self.channels: dict[Source, list[Channel[Any]]] = defaultdict(list)
        for probe in (kind(config) for kind in kinds):
            for source, channels in probe.takes.items() if probe.is_on else ():
                self.measurers[source].append(probe.measure)
                self.channels[source] += [channel for channel in channels if channel not in self.channels[source]]

    def want(self, source: Source) -> bool:
        return bool(self.channels[source])


def add_figures(report: Report) -> None:
    for probe in PROBES:
        for metric, named in probe.figures(report):
            report.figures[metric].update(named)
