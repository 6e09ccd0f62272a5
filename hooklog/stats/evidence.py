"""What the rules need to know of the loop and the model, besides the layers' figures."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hooklog.stats.accumulators import FIRST, LEAST_NORM, NORM, SIDE_BY_SIDE
from hooklog.stats.ledger import Channel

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


class Operation(NamedTuple):
    """A node of autograd's graph, in a list that starts from the loss."""

    name: str
    inputs: tuple[int, ...]
    """The places of those that need a gradient."""
    layer: str | None
    """The one whose output it made."""
    shapes: tuple[tuple[int, ...], ...]
    """Its result's and then its inputs', for the few kinds whose shapes a rule needs."""


class StateReset(NamedTuple):
    step: int
    optimizer: str
    updates: int
    """How many the lost state had been through."""


@dataclass
class LoopEvidence:
    backward_line: str = ""
    update_line: str = ""
    """Where in the user's code they were called."""
    consumers: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    before_the_loss: list[list[Operation]] = field(default_factory=list)
    """For each backward."""
    weight_dtypes: dict[str, str] = field(default_factory=dict)
    """Of the weights that have corners."""
    momenta: dict[str, float] = field(default_factory=dict)
    """The weight that this step's batches have in each layer's running statistics."""
    unregistered: tuple[str, ...] = ()
    """Layers that get gradients, which neither the model nor any optimizer knows."""
    eval_since: int | None = None
    """The step from which a model that had been in train mode has trained in eval mode."""
    modal_layers: tuple[str, ...] = ()
    """With `eval_since`, the layers that act otherwise in eval mode."""
    reset: StateReset | None = None
    cleared_before_update: bool = False
    backwards_with_no_update: int = 0
    """Set only where no optimizer has ever stepped. `WEIGHT_CORNER` then holds the change since the first."""
