"""One step's numbers: a `Snapshot` as the training thread hands it over, a `Report` once it is pooled."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from hooklog.stats.readings import Channel, Data, Ledger, Placement, host
from hooklog.stats.summary import Array, Summary


class Role(Enum):
    """What a layer's output means for dead units and saturation."""

    OTHER = auto()
    AFFINE = auto()
    """Linear, convolution or normalisation: a functional `relu` may follow."""
    RECTIFIER = auto()
    SMOOTH_RECTIFIER = auto()
    TANH = auto()
    SIGMOID = auto()


@dataclass(frozen=True, slots=True)
class Layer:
    name: str
    class_name: str
    role: Role = Role.OTHER
    unit_axis: int | None = None
    stock: bool = False
    """Its backward is PyTorch's own, so a fault in a gradient that passes through it lies elsewhere."""


class Output(NamedTuple):
    """A tensor that a layer returned, as first seen in the step."""

    layer: Layer
    shape: tuple[int, ...]
    dtype: str


class Parameter(NamedTuple):
    layer: str
    shape: tuple[int, ...]


class Segment(NamedTuple):
    """Gradients that share one loss scale."""

    ledger: Ledger
    scale: Data | None


@dataclass
class Facts:
    """What is known of a step besides its numbers."""

    step: int
    wall_time: float
    seconds: float
    label: str = ""
    """A capture's label; empty for a training step."""
    outputs: dict[str, Output] = field(default_factory=dict)
    """In execution order."""
    parameters: dict[str, Parameter] = field(default_factory=dict)
    unreached: frozenset[str] = frozenset()
    """Parameters that should train, and that no backward reached."""
    orphans: frozenset[str] = frozenset()
    """Parameters that have a gradient and no optimizer."""
    optimizers: list[dict[str, Any]] = field(default_factory=list)
    peers: frozenset[int] | None = None
    """The ranks that run this model on other data, this one among them. None where there are none."""
    tensor_parallel: bool = False
    gradients_whole: bool = True
    """No parameter's gradient had to be left out, so their joint norm is the model's."""


@dataclass
class Snapshot:
    facts: Facts
    ledger: Ledger
    segments: list[Segment]
    found_inf: list[Data]
    incomplete: set[tuple[Channel, str]]
    """Entries that lack a part, and must not be written."""
    is_flight: bool = False
    complete: Callable[["Snapshot"], None] | None = None
    """Adds what can be decided only once the readings are on the host."""

    @property
    def overflowed(self) -> bool:
        return any(host(flag).any() for flag in self.found_inf)

    def size_in_bytes(self) -> int:
        return self.ledger.size_in_bytes() + sum(segment.ledger.size_in_bytes() for segment in self.segments)


@dataclass
class Report:
    """Final figures: unscaled, and pooled over calls."""

    facts: Facts
    values: dict[Channel, dict[str, Summary]] = field(default_factory=lambda: defaultdict(dict))
    norms: dict[Channel, dict[str, float]] = field(default_factory=lambda: defaultdict(dict))
    units: dict[Channel, dict[str, Array]] = field(default_factory=lambda: defaultdict(dict))
    placements: dict[tuple[Channel, str], Placement] = field(default_factory=dict)
    incomplete: set[tuple[Channel, str]] = field(default_factory=set)
    overflowed: bool = False
    scale: float | None = None
    ranks: dict[str, list[int]] = field(default_factory=dict)
    """The ranks behind a layer's figures, where those are not all of them."""

    def dead_units(self) -> dict[str, float]:
        """The share of each layer's units that were off for the whole step."""
        shares = {}
        for name, on in self.units[Channel.OUTPUT_UNITS].items():
            count = np.count_nonzero(on)
            if count < on.size and self.facts.outputs[name].layer.role is Role.AFFINE:
                # Never positive is no fault in itself (logits are often so): no gradient must pass, too.
                passing = self.units[Channel.GRAD_UNITS].get(name)
                if passing is None or passing.size != on.size:
                    continue
                count = np.count_nonzero(on | passing)
            if on.size:
                shares[name] = 1 - int(count) / on.size
        return shares
