"""Each parameter before the step's update."""

import numpy as np

from hooklog.probes.probe import Figures, Probe, Seen, Source, Truth, joined
from hooklog.schema import metrics
from hooklog.stats.accumulators import NORM, VALUES
from hooklog.stats.ledger import Channel
from hooklog.stats.records import Report

WEIGHT = Channel("weight", VALUES, of_parameters=True)
WEIGHT_NORM = Channel("weight norm", NORM, of_parameters=True)


class Weights(Probe):
    """The histogram and the norm of each parameter."""

    record = "weights"
    metrics = (metrics.WEIGHTS, metrics.WEIGHT_NORM)
    takes = {Source.WEIGHT: (WEIGHT, WEIGHT_NORM)}

    @staticmethod
    def figures(report: Report) -> Figures:
        yield metrics.WEIGHTS, report[WEIGHT]
        # Norms alone are also taken for update ratios, and for the rules.
        yield metrics.WEIGHT_NORM, report[WEIGHT_NORM] if report[WEIGHT] else {}

    @staticmethod
    def reference(seen: Seen) -> Truth:
        values = joined(seen[Source.WEIGHT])
        return {metrics.WEIGHTS: values, metrics.WEIGHT_NORM: float(np.linalg.norm(values))}
