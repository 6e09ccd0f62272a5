"""One step's numbers: a `Snapshot` as the training thread hands it over, a `Report` once it is pooled."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from hooklog.stats.accumulators import Figure
from hooklog.stats.batch import BatchReading
from hooklog.stats.evidence import LoopEvidence
from hooklog.stats.ledger import Channel, Ledger, Placement
from hooklog.stats.readings import Data, Norm, Number, host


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
    """What is known of a recorded module or tap from its name and class."""

    name: str
    class_name: str
    role: Role = Role.OTHER
    unit_axis: int | None = None
    stock: bool = False
    """The layer's backward is PyTorch's own, so a fault in a gradient that passes through it lies elsewhere."""
    vocabulary: int = 0
    """The number of an embedding's rows."""


class Output(NamedTuple):
    """A tensor that a layer returned, as first seen in the step."""

    layer: Layer
    shape: tuple[int, ...]
    dtype: str


class Parameter(NamedTuple):
    """What the run's `layers` document says of one parameter."""

    layer: str
    shape: tuple[int, ...]
    tied: tuple[str, ...] = ()
    """The other layers that hold it."""


class Segment(NamedTuple):
    """Gradients that share one loss scale."""

    ledger: Ledger
    scale: Number | None
    """0 where it is not known."""


@dataclass(slots=True, eq=False)
class Loss:
    """What one backward started from."""

    terms: list[Number] | None
    """None where it cannot be had truly."""
    scale: Number | None = None
    checks: Sequence[Sequence[list[Norm]]] = ()
    """For each parameter that it fed, the norms of the gradient after each change in place. A zero means cleared."""
    earlier: "Loss | None" = None
    """The same pass's, as an earlier update may have used it. Only one of them counts."""


@dataclass(slots=True)
class StepScalars:
    """The losses and logged values of one step, which may still be on a device."""

    step: int | None = None
    """None until the step has ended."""
    wall_time: float = 0.0
    losses: list[Loss] = field(default_factory=list)
    logged: dict[str, list[Number]] = field(default_factory=dict)


class StepFigures(NamedTuple):
    """The loss and logged values of one step, as plain numbers."""

    step: int
    wall_time: float
    values: dict[str, float]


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
    evidence: LoopEvidence = field(default_factory=LoopEvidence)
    has_no_sample: bool = False
    """No step was sampled. The snapshot carries only the scalars of steps, and perhaps evidence."""
    is_interim: bool = False
    """The snapshot has no sample, and is sent early so that the scalars are written soon. More steps are to come."""


@dataclass
class Snapshot:
    """The raw readings of one sample, and the scalars of the steps before it, as they leave the training thread."""

    facts: Facts
    ledger: Ledger = field(default_factory=Ledger)
    segments: list[Segment] = field(default_factory=list)
    found_inf: list[Data] = field(default_factory=list)
    incomplete: set[tuple[Channel[Any], str]] = field(default_factory=set)
    """Entries that lack a part, and must not be written."""
    is_flight: bool = False
    complete: Callable[["Snapshot"], None] | None = None
    """Adds what can be decided only once the readings are on the host."""
    scalars: list[StepScalars] = field(default_factory=list)
    """Of the steps since the last snapshot."""
    batch: BatchReading | None = None
    is_overflow_noted: bool = False
    """The schedule was told as the step ended, and need not be again when the copy lands."""

    @property
    def overflowed(self) -> bool:
        return any(host(flag).any() for flag in self.found_inf)

    def size_in_bytes(self) -> int:
        return self.ledger.size_in_bytes() + sum(segment.ledger.size_in_bytes() for segment in self.segments)


@dataclass
class Report:
    """Final figures: unscaled, and pooled over calls."""

    facts: Facts
    pooled: dict[Channel[Any], dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    figures: dict[str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    """What the probes make of them, by metric."""
    placements: dict[tuple[Channel[Any], str], Placement] = field(default_factory=dict)
    incomplete: set[tuple[Channel[Any], str]] = field(default_factory=set)
    scalars: list[StepFigures] = field(default_factory=list)
    overflowed: bool = False
    scale: float | None = None
    ranks: dict[str, list[int]] = field(default_factory=dict)
    """The ranks behind a layer's figures, where those are not all of them."""

    @property
    def batch(self) -> list[dict[str, Any]]:
        """The statistics of what the model and the losses were given, as the run's `batch` document holds them."""
        return self.facts.evidence.batch.rows()

    def __getitem__(self, channel: Channel[Figure]) -> dict[str, Figure]:
        return self.pooled[channel]
