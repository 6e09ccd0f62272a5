"""How much of each layer's output fp8 would lose, with one scale for the whole tensor."""

from collections.abc import Sequence

import numpy as np

from hooklog.probes.probe import Context, Figures, Seen, Source, Tensor, TensorProbe, Truth
from hooklog.schema.metrics import Metric, Phase, declare
from hooklog.stats.accumulators import TOTALS
from hooklog.stats.ledger import Channel
from hooklog.stats.records import Report

# fmt: off
UNDERFLOW = declare(Metric(
    "activation_fp8_underflow", "fp8 underflow", "layer", "share", Phase.FORWARD, "precision",
    "The share of non-zero values that e4m3 flushes to zero, with each call's greatest magnitude scaled to 448.",
    "fp8 lost"))
# fmt: on

_E4M3_MAX = 448
# Half of the least subnormal number. A tie goes to zero, which is even.
_ROUNDS_TO_ZERO = 2**-10

COUNTS = Channel("flushed and non-zero values", TOTALS)


class Fp8Underflow(TensorProbe):
    """Counts the values under a bound that the whole tensor sets."""

    record, metrics = "precision", (UNDERFLOW,)
    source, channel = Source.OUTPUT, COUNTS

    def survey(self, whole: Tensor, context: Context) -> Tensor | None:
        """The magnitude up to which a value is flushed. Only a collective could tell that of a shard."""
        if context.is_shard:
            return None
        return whole.amax().maximum(whole.amin().neg()).float() * (_ROUNDS_TO_ZERO / _E4M3_MAX)

    def take(self, tensor: Tensor, context: Context) -> Sequence[Tensor] | None:
        if (bound := context.survey) is None:
            return None
        magnitudes = tensor.abs()
        nonzero = magnitudes.sign().sum()
        # Zero times the bound is NaN where the tensor has no finite greatest value to scale by.
        return nonzero - magnitudes.gt_(bound).sum(), nonzero + 0 * bound

    @staticmethod
    def figures(report: Report) -> Figures:
        yield (
            UNDERFLOW,
            {name: float(lost / nonzero) for name, (lost, nonzero) in report[COUNTS].items() if nonzero > 0},
        )

    @staticmethod
    def reference(seen: Seen) -> Truth:
        scaled = np.concatenate([np.abs(call).ravel() * _E4M3_MAX / np.abs(call).max() for call in seen[Source.OUTPUT]])
        return {UNDERFLOW: np.mean(np.round(scaled[scaled > 0] / 2**-9) == 0)}
