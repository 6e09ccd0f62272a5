"""How heavy the tails of each layer's output are. A few massive values, which a draw would miss, decide it."""

from collections.abc import Sequence

import numpy as np

from hooklog.probes.probe import Context, Figures, Seen, Source, Tensor, TensorProbe, Truth, joined
from hooklog.schema.metrics import Metric, Phase, declare
from hooklog.stats.accumulators import Accumulator, arrays_of
from hooklog.stats.ledger import Channel
from hooklog.stats.records import Report
from hooklog.stats.summary import Array

# fmt: off
KURTOSIS = declare(Metric(
    "activation_kurtosis", "Activation kurtosis", "layer", "magnitude", Phase.FORWARD, "precision",
    "The fourth central moment of the layer's output over its squared variance: 3 for a normal distribution.",
    "kurtosis"))
# fmt: on


def _pool(parts: Sequence[Array], most: int | None = None) -> Array:
    """Each part has a count, a centre, a unit, and the sums of the first four powers of (value − centre) / unit."""
    count, centre, unit, *sums = np.transpose(parts)
    with np.errstate(all="ignore"):
        first, second, third, fourth = (total * unit**power for power, total in enumerate(sums, 1))
        mean = (count * centre + first).sum() / max(count.sum(), 1)
        shift = centre - mean
        about_the_mean = [
            first + count * shift,
            second + 2 * shift * first + count * shift**2,
            third + 3 * shift * second + 3 * shift**2 * first + count * shift**3,
            fourth + 4 * shift * third + 6 * shift**2 * second + 4 * shift**3 * first + count * shift**4,
        ]
        return np.array([count.sum(), mean, 1.0, *np.sum(about_the_mean, axis=1)])


MOMENTS = Channel("output moments", Accumulator(arrays_of, _pool))


class Kurtosis(TensorProbe):
    """Takes the first four moments of each piece."""

    record, metrics = "precision", (KURTOSIS,)
    source, channel = Source.OUTPUT, MOMENTS

    def take(self, tensor: Tensor, context: Context) -> Sequence[Tensor]:
        if not tensor.numel():  # an empty shard
            return [tensor.new_zeros(())] * 7
        low, high = tensor.aminmax()
        # In units of the range, fourth powers neither overflow nor vanish in float32.
        centre, unit = tensor.mean().clamp(low, high), (high - low).clamp_min(1e-37)
        deviations = (tensor - centre).div_(unit)
        squares = deviations * deviations
        first, second, third = deviations.sum(), squares.sum(), deviations.mul_(squares).sum()
        return centre.new_full((), tensor.numel()), centre, unit, first, second, third, squares.square_().sum()

    @staticmethod
    def figures(report: Report) -> Figures:
        pooled = {name: _pool([moments]) for name, moments in report[MOMENTS].items()}
        varied = {name: moments for name, moments in pooled.items() if 0 < moments[4] < np.inf}
        yield (
            KURTOSIS,
            {name: float(count * fourth / second**2) for name, (count, *_, second, _, fourth) in varied.items()},
        )

    @staticmethod
    def reference(seen: Seen) -> Truth:
        values = joined(seen[Source.OUTPUT])
        return {KURTOSIS: np.mean((values - values.mean()) ** 4) / values.var() ** 2}
