"""Works out where a run was resumed, from the times at which its points were written.

TensorBoard replaces abandoned steps tag by tag. So it keeps those of a tag that the resumed run does not write,
such as a count of NaNs or a finding, and its default loader leaves no other trace of the steps that it replaced.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from hooklog.view.figures import Mask, Steps, Values
from hooklog.view.owners import Owner

# The flight recorder stamps a step just before that step's sample does.
_SAME_STEP_SECONDS = 1.0


class Stamp(NamedTuple):
    """The step and the wall time of one written point."""

    step: int
    time: float


class Timed(NamedTuple):
    """A tag's points, in the order of their writing."""

    steps: Steps
    values: Values
    times: Values


class Resume(NamedTuple):
    """One resume of a run. Whatever is older, and belongs to `step` or a later one, was abandoned."""

    step: int
    taken: float
    written: float
    """Figures carry the time at which they were taken, and texts the later one at which they were written."""
    left: float = 0.0
    """When the last point that is known to be abandoned was written."""


def find_resumes(samples: Sequence[Timed], starts: list[Stamp], witnesses: set[Stamp], thinned_at: int) -> list[Resume]:
    """The resumes of one model.

    `samples` are a few tags of its latest sample, `starts` its format documents, one from each writer, and
    `witnesses` the points that may have been left behind.
    """
    resumes = [
        Resume(int(steps[at]), times[at], times[at])
        for steps, _, times in samples
        for at in np.flatnonzero(steps[1:] <= steps[:-1]) + 1
    ]
    steps, times = _surviving(samples)
    if not len(steps):
        return resumes
    is_thinned = any(len(series.steps) >= thinned_at for series in samples)
    for start in starts:
        if (at := int(steps.searchsorted(start.step))) < len(steps):
            step, taken = start.step if is_thinned else int(steps[at]), min(start.time, times[at])
            resume = Resume(step, taken, start.time if at else taken)
            # The first writer's start abandons nothing, and most runs have no other.
            if at or any(left.step >= resume.step and left.time < resume.taken for left in witnesses):
                resumes.append(resume)
    # A rollback inside one process may have written no document. It shows in a later step with an earlier time.
    for left in witnesses:
        if 0 < (at := int(times.searchsorted(left.time, "right"))) < len(steps):
            is_restarted = any(left.time < start.time < times[at] for start in starts)
            if steps[at] < left.step + is_restarted:
                resumes.append(Resume(int(steps[at]), times[at], times[at]))

    def last_left(resume: Resume) -> float:
        behind = [left.time for left in witnesses if left.step >= resume.step and left.time < resume.taken]
        return max([resume.taken - _SAME_STEP_SECONDS, *behind])

    return [resume._replace(left=last_left(resume)) for resume in set(resumes)]


def _surviving(samples: Sequence[Timed]) -> tuple[Steps, Values]:
    stamps = sorted({stamp for series in samples for stamp in zip(series.times.tolist(), series.steps.tolist())})
    times, steps = np.array([time for time, _ in stamps]), np.array([step for _, step in stamps], np.int64)
    kept = not_replaced(steps)
    return steps[kept], times[kept]


def not_replaced(steps: Steps) -> Mask:
    """Which of a tag's points no later write replaced. Under --load_fast=false TensorBoard keeps them all."""
    kept = np.ones(len(steps), bool)
    kept[:-1] = steps[:-1] < np.minimum.accumulate(steps[::-1])[::-1][1:]
    return kept


def abandoned(resumes: Iterable[Resume], owner: Owner, steps: Steps, times: Values) -> Mask:
    gone = np.zeros(len(steps), bool)
    for resume in resumes:
        is_flight = owner.metric.when == "incident"
        gone |= (times < resume.taken) & (steps >= owner.first_abandoned(resume.step) + is_flight)
        if is_flight:
            is_followed_by_gone = np.append(gone[1:], False)
            gone |= (steps == resume.step) & (is_followed_by_gone | (times <= resume.left))
    return gone
