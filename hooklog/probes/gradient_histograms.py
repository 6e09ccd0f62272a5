"""The values of the gradient at each layer's output, and of each parameter's."""

from hooklog.probes.probe import Figures, Probe, Source
from hooklog.schema import metrics
from hooklog.stats.accumulators import VALUES
from hooklog.stats.ledger import Channel
from hooklog.stats.records import Report

OUTPUT_GRAD = Channel("output gradient", VALUES, is_gradient=True)
GRAD = Channel("gradient", VALUES, is_gradient=True, of_parameters=True)


class GradientHistograms(Probe):
    record = "gradient_histograms"
    takes = {Source.OUTPUT_GRADIENT: (OUTPUT_GRAD,), Source.PARAMETER_GRADIENT: (GRAD,)}

    @staticmethod
    def figures(report: Report) -> Figures:
        yield metrics.GRAD_OUTPUTS, report[OUTPUT_GRAD]
        yield metrics.GRADS, report[GRAD]
