"""The learning rate that each optimizer's groups used in the step's update."""

from hooklog.probes.probe import Figures, Probe, Seen, Settings, Source, Truth
from hooklog.schema import metrics, tags
from hooklog.stats.accumulators import NORM
from hooklog.stats.ledger import Channel
from hooklog.stats.records import Report

RATE = Channel("learning rate", NORM, of_parameters=True)


class LearningRates(Probe):
    """Each group's learning rate. This probe is always on, since it reads no more than a number."""

    metrics = (metrics.LEARNING_RATE,)
    takes = {Source.LEARNING_RATE: (RATE,)}

    def __init__(self, settings: Settings) -> None:
        self.is_on = True

    @staticmethod
    def figures(report: Report) -> Figures:
        yield tags.OVERVIEW, report[RATE]

    @staticmethod
    def reference(seen: Seen) -> Truth:
        return {metrics.LEARNING_RATE: seen[Source.LEARNING_RATE][0]}
