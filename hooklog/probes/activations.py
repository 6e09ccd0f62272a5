"""The values of each layer's output."""

from hooklog.probes.probe import Figures, Probe, Source
from hooklog.schema import metrics
from hooklog.stats.accumulators import VALUES
from hooklog.stats.ledger import Channel
from hooklog.stats.records import Report

OUTPUT = Channel("output", VALUES)


class Activations(Probe):
    record = "activations"
    takes = {Source.OUTPUT: (OUTPUT,)}

    @staticmethod
    def figures(report: Report) -> Figures:
        outputs = report[OUTPUT]
        known = [(name, output) for name, output in outputs.items() if output.has_statistics]
        yield metrics.ACTIVATIONS, outputs
        yield metrics.ACTIVATION_MEAN, {name: output.mean for name, output in known}
        yield metrics.ACTIVATION_STD, {name: output.std for name, output in known}
        yield metrics.ACTIVATION_RMS, {name: output.rms for name, output in known}
        yield metrics.ACTIVATION_MIN, {name: output.low for name, output in known}
        yield metrics.ACTIVATION_MAX, {name: output.high for name, output in known}
        yield metrics.ACTIVATION_ZEROS, {name: output.share_of_zeros() for name, output in known}
        yield metrics.ACTIVATION_NONFINITE, {name: out.nonfinite for name, out in outputs.items() if out.nonfinite}
