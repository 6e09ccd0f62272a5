"""What the rules need to know of the loop and the model, besides the layers' figures."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hooklog.stats.accumulators import FIRST, LEAST_NORM, NORM, SIDE_BY_SIDE, VALUES
from hooklog.stats.batch import Batch
from hooklog.stats.ledger import Channel

MODEL_INPUT = Channel("model input", VALUES)
# A corner is a tensor's first few rows and columns, as they are.
OUTPUT_CORNER = Channel("output corner", FIRST)
WEIGHT_CORNER = Channel("weight corner", FIRST, of_parameters=True)
GRAD_CORNER = Channel("gradient corner", FIRST, is_gradient=True, of_parameters=True)
REPLICA_CORNERS = Channel("weight corner of each rank", SIDE_BY_SIDE)
CARRIED_GRAD_NORM = Channel("carried gradient norm", LEAST_NORM, of_parameters=True)
"""The least norm that an already used gradient had as any of the step's backwards began."""
RUNNING_VAR_NORM = Channel("running variance norm", NORM, of_parameters=True)
RUNNING_STATS = Channel("running statistics", FIRST, of_parameters=True)
"""Three rows: the running mean before the step's forwards, and the running mean and variance after them."""

LAYER_OPERATIONS = ("Addmm", "Mm", "Linear", "Convolution")
"""The operations of layers with weights, whose result has a row for each example or token."""


class Operation(NamedTuple):
    """A node of autograd's graph, in a list that starts from the loss."""

    name: str
    inputs: tuple[int, ...]
    """The places in that list of the inputs that need a gradient."""
    layer: str | None
    """The layer whose output this node made."""
    shapes: tuple[tuple[int, ...], ...]
    """The shapes of the result and then of the inputs, for the few kinds whose shapes a rule needs."""
    start: int = 0
    """Where a slice begins."""


class StateReset(NamedTuple):
    """The step at which an optimizer was found to have lost its state."""

    step: int
    optimizer: str
    updates: int
    """How many updates the lost state had been through."""


class RateStairs(NamedTuple):
    """The learning rate's first three values, each with the step that first used it."""

    rates: tuple[tuple[int, float], ...]
    target: float
    """The rate that its scheduler scales."""


class NonfiniteLoss(NamedTuple):
    """The graph of a step, sampled or not, whose loss was the first in a row to be non-finite."""

    step: int
    graph: list[Operation]


@dataclass
class LoopEvidence:
    """What one sample saw of the loop. On several ranks it is rank 0's own."""

    backward_line: str = ""
    update_line: str = ""
    """Where in the user's code `backward` and the optimizer's `step` were called."""
    consumers: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    before_the_loss: list[list[Operation]] = field(default_factory=list)
    """The graph between the last layers and the loss, for each backward."""
    weight_dtypes: dict[str, str] = field(default_factory=dict)
    """The dtypes of the weights that have corners. Empty for one of more than 16 bits."""
    momenta: dict[str, float] = field(default_factory=dict)
    """The weight that this step's batches have in each layer's running statistics."""
    unregistered: tuple[str, ...] = ()
    """Layers that get gradients, which neither the model nor any optimizer knows."""
    eval_since: int | None = None
    """The step from which a model that had been in train mode has trained in eval mode."""
    modal_layers: tuple[str, ...] = ()
    """With `eval_since`, the layers that act otherwise in eval mode."""
    reset: StateReset | None = None
    rate_stairs: RateStairs | None = None
    nonfinite_loss: NonfiniteLoss | None = None
    """The latest non-finite loss. Only a loss on the CPU is known in time to read its graph."""
    batch: Batch = field(default_factory=Batch)
    containers: frozenset[str] = frozenset()
    """The model's lists and dicts of modules, whose members may be alternatives."""
    optional: tuple[str, ...] = ()
    """Modules that a library's model runs for whoever wants their output."""
    is_all_frozen: bool = False
    """Nothing that the model or the updating optimizers hold requires a gradient."""
    backwards: int = 0
    cleared_backwards: int = 0
    """The backward passes before the step's first update, and those of them that the loop cleared."""
    cleared_before_update: bool = False
    backwards_with_no_update: int = 0
    """Set only where no optimizer has ever stepped. `WEIGHT_CORNER` then holds the change since the first."""
