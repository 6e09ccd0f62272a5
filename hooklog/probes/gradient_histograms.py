"""The values of the gradient at each layer's output, and of each parameter's."""

from hooklog.probes.probe import Figures, Probe, Seen, Source, Truth, joined
from hooklog.schema import metrics
from hooklog.stats.accumulators import VALUES
from hooklog.stats.ledger import Channel
from hooklog.stats.records import Report

OUTPUT_GRAD = Channel("output gradient", VALUES, is_gradient=True)
GRAD = Channel("gradient", VALUES, is_gradient=True, of_parameters=True)


class GradientHistograms(Probe):
    """Draws from gradients as `Activations` does from outputs."""

    record = "gradient_histograms"
    metrics = (metrics.GRAD_OUTPUTS, metrics.GRADS)
    takes = {Source.OUTPUT_GRADIENT: (OUTPUT_GRAD,), Source.PARAMETER_GRADIENT: (GRAD,)}

    @staticmethod
    def figures(report: Report) -> Figures:
        yield metrics.GRAD_OUTPUTS, report[OUTPUT_GRAD]
        yield metrics.GRADS, report[GRAD]

    @staticmethod
    def reference(seen: Seen) -> Truth:
        sources = {metrics.GRAD_OUTPUTS: Source.OUTPUT_GRADIENT, metrics.GRADS: Source.PARAMETER_GRADIENT}
        return {metric: joined(seen[source]) for metric, source in sources.items()}
