"""How far the step's update moved each parameter."""

import numpy as np

from hooklog.probes.probe import Figures, Probe, Seen, Source, Truth, joined
from hooklog.probes.weights import WEIGHT_NORM
from hooklog.schema import metrics
from hooklog.stats.accumulators import NORM
from hooklog.stats.ledger import Channel
from hooklog.stats.records import Report

UPDATE_NORM = Channel("update norm", NORM, of_parameters=True)


class Updates(Probe):
    """The norm of the change over that of the weight."""

    record = "updates"
    metrics = (metrics.UPDATE_RATIO,)
    takes = {Source.WEIGHT: (WEIGHT_NORM,), Source.UPDATE: (UPDATE_NORM,)}

    @staticmethod
    def figures(report: Report) -> Figures:
        weights, changes = report[WEIGHT_NORM], {} if report.overflowed else report[UPDATE_NORM]
        yield metrics.UPDATE_RATIO, {name: changes[name] / weights[name] for name in changes if weights.get(name)}

    @staticmethod
    def reference(seen: Seen) -> Truth:
        change, weight = (np.linalg.norm(joined(seen[source])) for source in (Source.UPDATE, Source.WEIGHT))
        return {metrics.UPDATE_RATIO: float(change / weight)}
