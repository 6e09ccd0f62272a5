"""Where two runs begin to differ, at the finest tolerance that their noise allows.

A small change to one layer often passes the user's tolerance only some layers or steps later, where it is innocent.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hooklog.schema.metrics import Metric, Phase
from hooklog.view.catalog import ModelPart
from hooklog.view.figures import Mask, Steps, Values

# The same sums in another order differ by less than this in float32. A gradient has been through many more of them.
_ROUNDING = {Phase.FORWARD: 1e-6, Phase.BACKWARD: 1e-5, Phase.UPDATE: 1e-4}
_PLAIN_RECORDS = ("activations", "gradients", "inputs", "weights", "updates", "attention")
# A difference this many times all earlier ones has a cause of its own, and those were noise.
_LEAP = 30


@dataclass(frozen=True)
class Difference:
    """One figure of `name`, a layer or a parameter of `layer`, at one step. A value is None where a run has none.

    `size` runs from 0 to 1, or 2 for opposite signs. It is infinite where only one run has a finite value.
    """

    step: int
    layer: str | None
    name: str
    metric: str
    a: float | None
    b: float | None
    size: float


@dataclass(frozen=True)
class Table:
    """One metric of two runs: a row for each part, and a column for each common step."""

    metric: Metric
    parts: list[ModelPart]
    steps: Steps
    values: tuple[Values, Values]
    has: tuple[Mask, Mask]
    sizes: Values

    def at(self, row: int, column: int) -> Difference:
        a, b = (float(values[row, column]) if has[row, column] else None for values, has in zip(self.values, self.has))
        part, size = self.parts[row], float(self.sizes[row, column])
        return Difference(int(self.steps[column]), part.layer, part.name, self.metric.name, a, b, size)


class Parting(NamedTuple):
    """The first difference between two runs, and what is known of its cause."""

    first: Difference
    origin: Difference | None
    """Where only gradients differ, the first of them in the backward pass."""
    after: str | None
    """The layer that ran just before, and agrees. None if `first` is not of an output, or is the first layer's."""


class _Stage(NamedTuple):
    """What one layer does in one phase of a step."""

    phase: int
    place: int
    layer: str


def find_parting(tables: list[Table], tolerance: float) -> Parting | None:
    """None if the runs differ by no more than rounding. They need not differ by more than `tolerance`."""
    figures: dict[_Stage, list[tuple[Table, int]]] = defaultdict(list)
    for table in tables:
        for row, part in enumerate(table.parts):
            if table.has[0][row].any() or table.has[1][row].any():
                place = -part.depth if table.metric.phase is Phase.BACKWARD else part.depth
                figures[_Stage(table.metric.phase.value, place, part.layer)].append((table, row))
    stages = sorted(figures)

    def levels(table: Table, row: int) -> Values:
        """In units of rounding.

        Only the tolerance counts for a share, which one value that rounds across 0 moves, and for figures whose
        rounding is unknown, such as a fourth power or the user's own.
        """
        sizes, rounding = table.sizes[row], _ROUNDING[table.metric.phase]
        if table.metric.kind == "share" or table.metric.record not in _PLAIN_RECORDS:
            sizes = np.where(sizes > tolerance, sizes, 0)
        return np.where(sizes > min(tolerance, rounding), sizes / rounding, 0)

    def differences(stage: int, column: int, noise: float) -> Iterator[Difference]:
        return (table.at(row, column) for table, row in figures[stages[stage]] if levels(table, row)[column] > noise)

    # Both run in the order of computing: through the stages of one step, and then on to the next.
    level = np.array([np.max([levels(*one) for one in figures[stage]], axis=0) for stage in stages]).T.ravel()
    size = np.array([np.max([table.sizes[row] for table, row in figures[stage]], axis=0) for stage in stages]).T.ravel()
    if not level.any():
        return None
    start = int((level > 0).argmax())
    end = int((size > tolerance).argmax()) if (size > tolerance).any() else start
    before = np.maximum.accumulate(level)
    noise = 0.0
    for at in range(end, start, -1):
        column, stage = divmod(at, len(stages))
        # What the first layer shows came with the weights, and gradients magnify a difference of that step's outputs.
        may_be_a_cause = stage > 0 and (stages[stage].phase == Phase.FORWARD.value or column > start // len(stages))
        if may_be_a_cause and level[at] >= _LEAP * before[at - 1]:
            start, noise = at, before[at - 1]
            break

    column, stage = divmod(start, len(stages))
    found = next(differences(stage, column, noise))
    if stages[stage].phase != Phase.BACKWARD.value:
        is_output = stages[stage].phase == Phase.FORWARD.value
        return Parting(found, None, stages[stage - 1].layer if stage and is_output else None)
    backward = [at for at in range(stage, len(stages)) if stages[at].phase == Phase.BACKWARD.value]
    return Parting(next(one for at in backward[::-1] for one in differences(at, column, noise)), found, None)
