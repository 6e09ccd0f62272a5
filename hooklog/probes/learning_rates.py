"""The learning rate that each optimizer's groups used in the step's update."""

from hooklog.config import Config
from hooklog.probes.probe import Figures, Probe
from hooklog.schema import tags
from hooklog.stats.accumulators import NORM
from hooklog.stats.ledger import Channel
from hooklog.stats.records import Report

RATE = Channel("learning rate", NORM, of_parameters=True)


class LearningRates(Probe):
    """It takes from no tensor: the sample fills its channel as each update begins."""

    def __init__(self, config: Config) -> None:
        self.is_on = False

    @staticmethod
    def figures(report: Report) -> Figures:
        yield tags.OVERVIEW, report[RATE]
