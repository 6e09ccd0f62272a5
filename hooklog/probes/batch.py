"""The probes of what the model and the losses are given. `hooklog.evidence.batch_log` keeps their readings by call."""

from hooklog.probes.probe import Context, Probe, Source, Tensor, TensorProbe
from hooklog.stats.accumulators import FIRST, VALUES
from hooklog.stats.ledger import Channel

ARGUMENT_VALUES = Channel("argument", VALUES)
FIRST_ROWS = Channel("first rows of an argument", FIRST)
SPREAD = Channel("spread over examples", FIRST)

# Fewer examples may be alike by chance.
_LEAST_EXAMPLES = 4


class ArgumentValues(Probe):
    """The range and moments of a whole argument."""

    takes = {Source.ARGUMENT: (ARGUMENT_VALUES,)}


class FirstRows(TensorProbe):
    """An argument with its dimensions kept, cut to about `most` values along all but its `class_axis`."""

    source, channel, in_pieces, takes_integers = Source.LOSS_ARGUMENT, FIRST_ROWS, False, True

    def take(self, tensor: Tensor, context: Context) -> Tensor:
        most = context.beside["most"]
        for axis, size in enumerate(tensor.shape):
            if (count := tensor.numel()) > most and axis != context.beside["class_axis"]:
                tensor = tensor.narrow(axis, 0, max(1, size * most // count))
        return tensor


class Spread(TensorProbe):
    """The most that any one feature differs between two examples."""

    source, channel, in_pieces = Source.EARLY_ARGUMENT, SPREAD, False

    def take(self, tensor: Tensor, context: Context) -> Tensor | None:
        if tensor.dim() < 2 or len(tensor) < _LEAST_EXAMPLES:
            return None
        return (tensor.amax(0) - tensor.amin(0)).max().reshape(1)
