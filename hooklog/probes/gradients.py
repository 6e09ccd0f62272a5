"""The norm of the gradient at each layer's output and of each parameter, and of all parameters together."""

import numpy as np

from hooklog.probes.probe import Figures, Probe, Seen, Source, Truth, joined
from hooklog.schema import metrics, tags
from hooklog.stats.accumulators import NORM, pool_norms
from hooklog.stats.ledger import Channel
from hooklog.stats.records import Report

OUTPUT_GRAD_NORM = Channel("output gradient norm", NORM, is_gradient=True)
GRAD_NORM = Channel("gradient norm", NORM, is_gradient=True, of_parameters=True)
STEPPED_GRAD_NORM = Channel("stepped gradient norm", NORM, is_gradient=True, of_parameters=True)


class Gradients(Probe):
    """The norm of each gradient: at a layer's output, of a parameter, and as its optimizer got it."""

    record = "gradients"
    metrics = (metrics.GRAD_OUTPUT_NORM, metrics.GRAD_NORM, metrics.STEPPED_GRAD_NORM)
    takes = {
        Source.OUTPUT_GRADIENT: (OUTPUT_GRAD_NORM,),
        Source.PARAMETER_GRADIENT: (GRAD_NORM,),
        Source.STEPPED_GRADIENT: (STEPPED_GRAD_NORM,),
    }

    @staticmethod
    def figures(report: Report) -> Figures:
        yield metrics.GRAD_OUTPUT_NORM, report[OUTPUT_GRAD_NORM]
        yield metrics.GRAD_NORM, report[GRAD_NORM]
        for metric, channel in ((metrics.TOTAL_GRAD_NORM, GRAD_NORM), (metrics.STEPPED_GRAD_NORM, STEPPED_GRAD_NORM)):
            is_whole = report.facts.gradients_whole and all(lacking is not channel for lacking, _ in report.incomplete)
            if report[channel] and is_whole:
                yield tags.OVERVIEW, {metric: pool_norms(list(report[channel].values()))}

    @staticmethod
    def reference(seen: Seen) -> Truth:
        """The whole model counts as one more name, whose arrays are those of all its parameters."""
        sources = {
            metrics.GRAD_OUTPUT_NORM: Source.OUTPUT_GRADIENT,
            metrics.GRAD_NORM: Source.PARAMETER_GRADIENT,
            metrics.STEPPED_GRAD_NORM: Source.STEPPED_GRADIENT,
        }
        return {metric: float(np.linalg.norm(joined(seen[source]))) for metric, source in sources.items()}
