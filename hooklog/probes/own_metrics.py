"""A figure of the user's own, from `watcher.add_metric`."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from hooklog.probes.probe import CannotTakeError, Context, Figures, Source, Tensor, TensorProbe
from hooklog.stats.accumulators import TOTALS
from hooklog.stats.ledger import Channel
from hooklog.stats.records import Report

SUM_AND_CALLS = Channel("the user's own metrics", TOTALS)
"""One channel for all of them, under `metric/layer`, so that a rank can read any other's."""


class OwnMetric(TensorProbe):
    """Calls one function of the user's on each output. The same instance serves every sample."""

    source, channel, in_pieces, takes_integers = Source.OUTPUT, SUM_AND_CALLS, False, True

    def __init__(self, metric: str, function: Callable[[Tensor], Tensor]) -> None:
        self.is_on, self._metric, self._function = True, metric, function
        self._failure = ""

    def key(self, name: str) -> str:
        return f"{self._metric}/{name}"

    def take(self, tensor: Tensor, context: Context) -> Sequence[Tensor] | None:
        if not tensor.numel():  # an empty shard
            return None
        try:
            value = self._function(tensor)
            if not hasattr(value, "numel") or value.numel() != 1:
                raise TypeError(f"it must return a tensor of one value, not {getattr(value, 'shape', type(value))}")
            value = value.reshape(()).float()
        except Exception as error:
            # Each different message would be a warning of its own.
            self._failure = self._failure or (
                f"the function of add_metric({self._metric!r}) failed on {context.name} ({type(error).__name__}: "
                f"{error}). The metric is left out of each layer on which it fails."
            )
            raise CannotTakeError(self._failure) from error
        return value, value.new_ones(())

    @staticmethod
    def figures(report: Report) -> Figures:
        means: dict[str, dict[str, float]] = defaultdict(dict)
        for key, (total, calls) in report[SUM_AND_CALLS].items():
            metric, _, layer = key.partition("/")
            means[metric][layer] = float(total / calls)
        yield from means.items()
