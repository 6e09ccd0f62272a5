"""The probes whose readings only the rules see. `hooklog.evidence` chooses their tensors."""

from collections.abc import Sequence

from hooklog.probes.probe import Context, Probe, Settings, Source, Tensor, TensorProbe
from hooklog.probes.weights import WEIGHT_NORM
from hooklog.stats import evidence

_ROWS, _COLUMNS = 16, 32


class _Corner(TensorProbe):
    """A tensor's first rows, which are examples or units, and its first columns, as they are."""

    in_pieces = False

    def take(self, tensor: Tensor, context: Context) -> Tensor | None:
        if tensor.dim() < 2 or context.is_shard or not tensor.numel():
            return None
        # The middle of any further dimension is seldom padding.
        return tensor[(slice(_ROWS), slice(_COLUMNS), *(slice(size // 2, size // 2 + 4) for size in tensor.shape[2:]))]


class OutputCorner(_Corner):
    """The corner of each of the model's last outputs, to tell whether those still depend on the example."""

    source, channel = Source.LAST_OUTPUT, evidence.OUTPUT_CORNER


class WeightCorner(_Corner):
    """The corner of each of a few weights, before the update."""

    source, channel = Source.CHOSEN_WEIGHT, evidence.WEIGHT_CORNER


class GradientCorner(_Corner):
    """The corner of the gradient of each weight that has a `WeightCorner`."""

    source, channel = Source.CHOSEN_GRADIENT, evidence.GRAD_CORNER


class ReplicaCorner(_Corner):
    """The corner of each of a few weights that every rank should have alike."""

    source, channel = Source.REPLICATED_WEIGHT, evidence.REPLICA_CORNERS


class WeightChange(_Corner):
    """In a loop where no optimizer steps: how far a corner has moved since its weight was first delivered."""

    source, channel = Source.UNSTEPPED_WEIGHT, evidence.WEIGHT_CORNER

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._first: dict[str, Tensor] = {}

    def take(self, tensor: Tensor, context: Context) -> Tensor | None:
        if (corner := super().take(tensor, context)) is not None and context.name not in self._first:
            self._first[context.name] = corner.clone()
            return None
        return None if corner is None else corner - self._first[context.name]


class RunningStatistics(TensorProbe):
    """A running mean is delivered before the step's forwards, and again after them with its variance beside it."""

    source, channel, in_pieces = Source.RUNNING_MEAN, evidence.RUNNING_STATS, False

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._before: dict[str, Tensor] = {}

    def take(self, tensor: Tensor, context: Context) -> Sequence[Tensor] | None:
        if "variance" not in context.beside:
            self._before[context.name] = tensor[:_COLUMNS].clone()
        elif context.name in self._before:
            return self._before[context.name], tensor[:_COLUMNS], context.beside["variance"][:_COLUMNS]
        return None


class Norms(Probe):
    """The norms of running variances, of gradients that outlive their update, and of weights that may hold a NaN."""

    takes = {
        Source.BUFFER: (evidence.RUNNING_VAR_NORM,),
        Source.CARRIED_GRADIENT: (evidence.CARRIED_GRAD_NORM,),
        Source.SUSPECT_WEIGHT: (WEIGHT_NORM,),
    }
