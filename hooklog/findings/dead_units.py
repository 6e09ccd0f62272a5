"""Most of a layer's features or channels are off for a whole step."""

import math
from collections import deque
from collections.abc import Iterator
from itertools import filterfalse

import numpy as np

from hooklog.config import Thresholds
from hooklog.findings.trace import LayerRow, Symptom, Trace
from hooklog.probes.dead_units import OUTPUT_UNITS
from hooklog.stats.records import Role
from hooklog.stats.summary import Array

# With fewer units, or fewer values for each, chance alone can leave most of them off.
_LEAST_UNITS = 4
_LEAST_VALUES_PER_UNIT = 8
_LEAST_VALUES_IF_ALL_ARE_OFF = 64
# Where live units fire less often than this, the silent ones may only be waiting for their input.
_SELDOM = 0.35
# A share that takes longer than this to rise by a leap's worth is creeping, as it does in healthy learning.
_STEPS_OF_A_RISE = 200
# In this many first steps a model learns the commonest answer, and switches off many units that later come back.
_FIRST_STEPS = 50
# Shares are kept at this many even intervals over those steps.
_INTERVALS_OF_A_RISE = 4
# A leap counts while this many times more units are on than the threshold leaves.
_MORE_ON_AFTER_A_LEAP = 4 / 3
# No sparse code leaves this share of units off for a whole batch.
_ALL_BUT_ALL = 0.99
# Where live units fire less often than this, as in T5, silence in one batch is a sparse code. The lower rate holds
# where the share has risen, or for a smooth activation.
_SPARSE, _VERY_SPARSE = 0.2, 0.05
# A unit that is expected to fire this many times in a step is silent by chance in one step of twenty.
_LEAST_FIRINGS = 3
# Units that fire this often once they are on hardly depend on the example.
_ALWAYS = 0.8
# Chance takes a share this many standard deviations from its mean about once in a thousand times.
_DEVIATIONS = 3
# Units have had their turn after this many earlier samples.
_TURNS = 3


class DeadUnits:
    """Tells units that have died from a sparse code, from chance, and from the slow thinning of healthy learning."""

    def __init__(self, limits: Thresholds) -> None:
        self._limits = limits
        self._least = 1 - (1 - limits.dead_units) * _MORE_ON_AFTER_A_LEAP
        """A leap counts while this share is off."""
        self._most = (1 + limits.dead_units) / 2
        """A share that creeps up, or rises in the first steps, counts from here, which leaves half as many units on."""
        self._past: deque[tuple[int, dict[str, float]]] = deque(maxlen=_INTERVALS_OF_A_RISE + 1)
        """Shares by step, far enough apart to reach back over the steps of a rise."""
        self._first: dict[str, tuple[float, int]] = {}
        self._previous: dict[str, float] = {}
        self._previous_step = 0
        self._leapt: set[str] = set()
        """Mostly off since one leap. Learning switches units off too, but slowly, or in its first steps."""
        self._units_on: deque[dict[str, Array]] = deque(maxlen=_TURNS)
        """In the latest samples, of the layers that were mostly off."""

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        shares, units = trace.dead_units, trace.report[OUTPUT_UNITS]
        quiet = {name: units[name] for name, share in shares.items() if share >= self._least}
        self._leapt = {name for name in quiet if name in self._leapt or self._leaps_now(name, shares[name])}
        dead = {name for name in quiet if self._is_dead(trace, trace.row(name))}
        for row in (trace.row(name) for name in quiet if name in dead):
            if not _feeds_a_dead_activation(trace, row, dead):
                yield self._symptom(trace, row)
        for name in filterfalse(self._first.__contains__, shares):
            self._first[name] = (shares[name], trace.step)
        self._previous, self._previous_step = shares, trace.step
        self._units_on.append(quiet)
        if not self._past or trace.step - self._past[-1][0] >= _STEPS_OF_A_RISE / _INTERVALS_OF_A_RISE:
            self._past.append((trace.step, shares))

    def _is_sudden(self, name: str, share: float) -> bool:
        return name in self._previous and share - self._previous[name] >= self._limits.dead_units_rise

    def _leaps_now(self, name: str, share: float) -> bool:
        return self._is_sudden(name, share) and self._first[name][1] != self._previous_step

    def _has_risen(self, name: str, share: float) -> bool:
        return name in self._first and share - self._first[name][0] >= self._limits.dead_units_rise

    def _has_crept(self, name: str, share: float, now: int) -> bool:
        earlier = next((shares for step, shares in reversed(self._past) if now - step >= _STEPS_OF_A_RISE), {})
        return name in earlier and share - earlier[name] < self._limits.dead_units_rise

    def _has_risen_at_the_start(self, name: str, now: int) -> bool:
        first, step = self._first.get(name, (1.0, now))
        return first < self._limits.dead_units and now - step < _FIRST_STEPS

    def _is_dead(self, trace: Trace, row: LayerRow) -> bool:
        share, summary = trace.dead_units[row.name], row.summary
        has_leapt = row.name in self._leapt
        if summary is None or not (share >= self._limits.dead_units or has_leapt):
            return False
        name, now = row.name, trace.step
        may_be_learning = self._has_crept(name, share, now) or self._has_risen_at_the_start(name, now)
        if share < self._most and may_be_learning and not has_leapt:
            return False
        on = trace.report[OUTPUT_UNITS][row.name]
        values_per_unit = summary.size / on.size
        is_all_off = share == 1 and summary.size >= _LEAST_VALUES_IF_ALL_ARE_OFF
        if on.size < _LEAST_UNITS or (values_per_unit < _LEAST_VALUES_PER_UNIT and not is_all_off):
            return False
        if row.layer.role is Role.AFFINE and not _may_feed_a_relu(trace, row):
            return False
        if share > _ALL_BUT_ALL:
            return True
        firing_rate = _firing_rate(trace, row)
        if self._is_a_sparse_code(row, on, share, firing_rate, values_per_unit):
            return False
        return has_leapt or not _is_a_toss_of_coins(share, firing_rate, on.size)

    def _is_a_sparse_code(self, row: LayerRow, on: Array, share: float, firing_rate: float, values: float) -> bool:
        """`values` is the number that each unit gave in this step."""
        has_risen = row.name in self._leapt or self._has_risen(row.name, share)
        least_rate = _VERY_SPARSE if has_risen or row.layer.role is Role.SMOOTH_RECTIFIER else _SPARSE
        if firing_rate < max(least_rate, _LEAST_FIRINGS / values):
            return True
        return firing_rate < _SELDOM and self._take_turns(row.name, on)

    def _take_turns(self, name: str, on: Array) -> bool:
        """In a sparse code other units fire in each batch. Dead ones stay the same."""
        earlier = [units[name] for units in self._units_on if name in units and units[name].size == on.size]
        if not earlier:
            return False
        share = 1 - float(np.any([on, *earlier], axis=0).mean())
        return share < self._limits.dead_units and not (share >= self._least and name in self._leapt)

    def _symptom(self, trace: Trace, row: LayerRow) -> Symptom:
        share, first = trace.dead_units[row.name], self._first.get(row.name)
        past = "from the first sample" if first is None else f"against {first[0]:.0%} at step {first[1]}"
        state = "never positive and get no gradient" if row.layer.role is Role.AFFINE else "off for the whole step"
        is_sudden = self._is_sudden(row.name, share)
        may_be_sparse = not is_sudden and share <= _ALL_BUT_ALL and _firing_rate(trace, row) < _SELDOM
        return Symptom(
            "dead_units",
            trace.name_of(row),
            row.position,
            f"{share:.0%} of its units are {state}, {past}. Try a lower learning rate or a warm-up, check the bias "
            "and initialisation that feed it, or use a leaky activation.",
            tentative=share < self._limits.dead_units or may_be_sparse,
            sudden=is_sudden,
        )


def _firing_rate(trace: Trace, row: LayerRow) -> float:
    """How often the units that are on fire."""
    assert row.summary is not None
    return np.count_nonzero(row.summary.draw > 0) / row.summary.draw.size / (1 - trace.dead_units[row.name])


def _is_a_toss_of_coins(share: float, firing_rate: float, units: int) -> bool:
    """Deep in a young network all examples look alike, and each unit is on or off for all of them by chance."""
    mean, deviation = 1 / 2, 1 / 2 / math.sqrt(units)
    return firing_rate > _ALWAYS and share < mean + _DEVIATIONS * deviation


def _may_feed_a_relu(trace: Trace, row: LayerRow) -> bool:
    """Other things, too, leave a layer's units never positive and without a gradient."""
    is_output = bool(trace.body) and row.name == trace.body[-1].name and row.layer.name in trace.weighted
    is_zero_initialised = row.summary is not None and row.summary.peak == 0
    is_cut_off = row.gradient == 0 and trace.dead_units[row.name] < 1
    return not (is_output or is_zero_initialised or is_cut_off)


def _feeds_a_dead_activation(trace: Trace, row: LayerRow, dead: set[str]) -> bool:
    """Then the activation module is the one to name. Pooling may lie between them."""
    if row.layer.role is not Role.AFFINE:
        return False
    following = next((later for later in trace.after(row) if later.name in trace.dead_units), None)
    return following is not None and following.name in dead and following.layer.role is not Role.AFFINE
