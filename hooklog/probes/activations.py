"""The values of each layer's output."""

import numpy as np

from hooklog.probes.probe import Figures, Probe, Seen, Source, Truth, joined
from hooklog.schema import metrics
from hooklog.stats.accumulators import VALUES
from hooklog.stats.ledger import Channel
from hooklog.stats.records import Report

OUTPUT = Channel("output", VALUES)


class Activations(Probe):
    """The histogram and the statistics, which one fused read gives."""

    record = "activations"
    metrics = (
        metrics.ACTIVATIONS,
        metrics.ACTIVATION_MEAN,
        metrics.ACTIVATION_STD,
        metrics.ACTIVATION_RMS,
        metrics.ACTIVATION_MIN,
        metrics.ACTIVATION_MAX,
        metrics.ACTIVATION_ZEROS,
        metrics.ACTIVATION_NONFINITE,
    )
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

    @staticmethod
    def reference(seen: Seen) -> Truth:
        values = joined(seen[Source.OUTPUT])
        finite = values[np.isfinite(values)]
        return {
            metrics.ACTIVATIONS: finite,
            metrics.ACTIVATION_MEAN: finite.mean(),
            metrics.ACTIVATION_STD: finite.std(),
            metrics.ACTIVATION_RMS: np.sqrt(np.mean(finite**2)),
            metrics.ACTIVATION_MIN: finite.min(),
            metrics.ACTIVATION_MAX: finite.max(),
            metrics.ACTIVATION_ZEROS: np.mean(finite == 0),
            metrics.ACTIVATION_NONFINITE: len(values) - len(finite),
        }
