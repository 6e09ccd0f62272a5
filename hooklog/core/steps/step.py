"""One training step, as the `Stepper` holds it."""

import enum

from hooklog.core.steps.sample import Sample
from hooklog.core.steps.schedule import Due


class Phase(enum.Enum):
    """Where a step stands. It moves down this list, and between the first two as often as a Trainer says."""

    RUNNING = enum.auto()
    PAUSED = enum.auto()
    """Between two of a Trainer's micro-batches."""
    AWAITING_OPTIMIZERS = enum.auto()
    """The clock has ended it. Optimizers that step after the clock's are yet to update."""
    AWAITING_WEIGHTS = enum.auto()
    """An optimizer has updated master weights, which the loop has yet to copy back."""
    OVER = enum.auto()


class Step:
    """Owns everything that lasts for one step."""

    number = 0
    """Known once the step has ended. Until then a counter of the user's may change it."""
    due = Due.NO
    sample: Sample | None = None
    """None for a step that is due, too, if too many samples are waiting to be written."""
    flight: Sample | None = None
    has_updated = False
    progress_at_late_update: tuple[int, int] | None = None
    """How far this step's sample had come when the latest update went to the step before it."""

    def __init__(self, phase: Phase) -> None:
        self.phase = phase

    @property
    def samples(self) -> list[Sample]:
        return [sample for sample in (self.sample, self.flight) if sample is not None]

    def discard(self) -> None:
        samples, self.sample, self.flight, self.due = self.samples, None, None, Due.NO
        for sample in samples:
            sample.close()
