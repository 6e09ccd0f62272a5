"""Each parameter before the step's update."""

from hooklog.probes.probe import Figures, Probe, Source
from hooklog.schema import metrics
from hooklog.stats.accumulators import NORM, VALUES
from hooklog.stats.ledger import Channel
from hooklog.stats.records import Report

WEIGHT = Channel("weight", VALUES, of_parameters=True)
WEIGHT_NORM = Channel("weight norm", NORM, of_parameters=True)


class Weights(Probe):
    record = "weights"
    takes = {Source.WEIGHT: (WEIGHT, WEIGHT_NORM)}

    @staticmethod
    def figures(report: Report) -> Figures:
        yield metrics.WEIGHTS, report[WEIGHT]
        # Norms alone are also taken for update ratios, and for the rules.
        yield metrics.WEIGHT_NORM, report[WEIGHT_NORM] if report[WEIGHT] else {}
