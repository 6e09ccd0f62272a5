"""The interface of a destination, and what it is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from hooklog.schema.documents import Finding
from hooklog.stats.summary import Summary


@dataclass
class Entry:
    """What there is to write at one step. Figures are grouped by stem: a figure's tag is its stem and its name."""

    step: int
    wall_time: float
    is_sample: bool = False
    """False for a capture, and for the steps between samples."""
    is_capture: bool = False
    scalars: dict[str, Mapping[str, float]] = field(default_factory=dict)
    histograms: dict[str, Mapping[str, Summary]] = field(default_factory=dict)


@dataclass
class Delivery:
    """What a sink is given in one write: figures, new findings and the run's documents."""

    step: int
    """The latest step. Entries may be of the steps that led up to it."""
    entries: Sequence[Entry]
    """Each tag's steps only go up, until the run is resumed."""
    findings: Sequence[Finding]
    """The findings made since the last delivery."""
    documents: Mapping[str, str]
    """All the run's texts by tag, as they now stand."""
    attempt: int
    """Goes up whenever training is resumed from another step."""


class Sink(Protocol):
    """A destination for a run. Only rank 0 has sinks, and only its background thread calls them.

    A failure in one spares the others, and the warning names the sink by its `str`.
    """

    def write(self, delivery: Delivery) -> None:
        """When this returns the delivery is stored or sent, so there is nothing to flush."""

    def close(self) -> None: ...
