"""Each layer's greatest magnitude, and how far its loudest channel stands above its median one."""

from collections.abc import Sequence

import numpy as np

from hooklog.probes.probe import Context, Figures, Seen, Settings, Source, Tensor, TensorProbe, Truth
from hooklog.probes.unit_axes import UnitAxes
from hooklog.schema.metrics import Metric, Phase, declare
from hooklog.stats.accumulators import Accumulator, arrays_of
from hooklog.stats.ledger import Channel
from hooklog.stats.records import Report
from hooklog.stats.summary import Array

# fmt: off
ABS_MAX = declare(Metric(
    "activation_abs_max", "Greatest magnitude", "layer", "magnitude", Phase.FORWARD, "precision",
    "The greatest magnitude in the layer's output. float16 ends at 65,504.", "abs max"))
RATIO = declare(Metric(
    "activation_outlier_ratio", "Outlier ratio", "layer", "magnitude", Phase.FORWARD, "precision",
    "The greatest magnitude in the top channel over that in the median channel.", "outliers"))
CHANNEL = declare(Metric(
    "activation_outlier_channel", "Outlier channel", "layer", "index", Phase.FORWARD, "precision",
    "The index of the channel with the greatest magnitude.", "channel"))
# fmt: on


def _pool(parts: Sequence[Array], most: int | None) -> Array:
    """Calls of different widths have no channels in common, and only their greatest magnitude is kept."""
    if len({len(part) for part in parts}) > 1:
        return np.array([np.concatenate(parts).max()])
    return np.max(parts, axis=0)  # type: ignore[no-any-return]


PEAKS = Channel("greatest magnitude by channel", Accumulator(arrays_of, _pool))


class Outliers(TensorProbe):
    """Takes each channel's greatest magnitude, which needs no temporary."""

    record, metrics = "precision", (ABS_MAX, RATIO, CHANNEL)
    source, channel, in_pieces = Source.OUTPUT, PEAKS, False

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._axes = UnitAxes()

    def take(self, tensor: Tensor, context: Context) -> Tensor:
        if not tensor.numel():  # an empty shard
            return tensor.new_zeros(1)
        # A shard may be cut across its channels, and then this rank's are not the others'.
        has_channels = context.layer is not None and tensor.dim() > 1 and not context.is_shard
        axis = self._axes.of(context.layer, tensor.shape) if has_channels else None  # type: ignore[arg-type]
        # A block's output of three dimensions is taken for tokens, whose features come last.
        kept = (-1 if axis is None else axis) % tensor.dim() if has_channels else None
        others = [other for other in range(tensor.dim()) if other != kept]
        return tensor.amax(others).maximum(tensor.amin(others).neg()).reshape(-1)

    @staticmethod
    def figures(report: Report) -> Figures:
        finite = {name: peaks for name, peaks in report[PEAKS].items() if np.isfinite(peaks).all()}
        medians = {name: median for name, peaks in finite.items() if len(peaks) > 1 and (median := np.median(peaks))}
        yield ABS_MAX, {name: float(peaks.max()) for name, peaks in finite.items()}
        yield RATIO, {name: float(finite[name].max() / median) for name, median in medians.items()}
        yield CHANNEL, {name: float(finite[name].argmax()) for name in medians}

    @staticmethod
    def reference(seen: Seen) -> Truth:
        """For outputs whose channels come last."""
        peaks = np.abs(np.concatenate([call.reshape(-1, call.shape[-1]) for call in seen[Source.OUTPUT]])).max(0)
        return {ABS_MAX: peaks.max(), RATIO: peaks.max() / np.median(peaks), CHANNEL: float(peaks.argmax())}
