"""The norm of the gradient at each layer's output and of each parameter, and of all parameters together."""

from hooklog.probes.probe import Figures, Probe, Source
from hooklog.schema import metrics, tags
from hooklog.stats.accumulators import NORM, pool_norms
from hooklog.stats.ledger import Channel
from hooklog.stats.records import Report

OUTPUT_GRAD_NORM = Channel("output gradient norm", NORM, is_gradient=True)
GRAD_NORM = Channel("gradient norm", NORM, is_gradient=True, of_parameters=True)
STEPPED_GRAD_NORM = Channel("stepped gradient norm", NORM, is_gradient=True, of_parameters=True)


class Gradients(Probe):
    record = "gradients"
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
            if report[channel] and report.facts.gradients_whole:
                yield tags.OVERVIEW, {metric: pool_norms(list(report[channel].values()))}
