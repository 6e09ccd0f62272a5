"""Most of a layer's features or channels are off for a whole step."""

from collections.abc import Iterator

import numpy as np

from hooklog.config import Thresholds
from hooklog.figures.readings import Channel
from hooklog.figures.records import Role
from hooklog.findings.trace import Row, Symptom, Trace

# With fewer units, or fewer values for each, chance alone can leave most of them off.
_LEAST_UNITS = 4
_LEAST_VALUES_PER_UNIT = 8
# Below this share, no rise makes a finding.
_MOST = 0.6


class DeadUnits:
    def __init__(self, limits: Thresholds) -> None:
        self._limits = limits
        self._first: dict[str, tuple[float, int]] = {}
        self._previous: dict[str, float] = {}

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        shares, least = trace.dead_units, min(_MOST, self._limits.dead_units)
        dead = [row for row in trace.rows if shares.get(row.name, -1.0) >= least and self._is_dead(trace, row)]
        names = {row.name for row in dead}
        for row in dead:
            if not _feeds_a_dead_activation(trace, row, names):
                yield self._symptom(trace, row)
        for name in shares.keys() - self._first.keys():
            self._first[name] = (shares[name], trace.step)
        self._previous = shares

    def _is_dead(self, trace: Trace, row: Row) -> bool:
        share, summary = trace.dead_units[row.name], row.summary
        has_risen = row.name in self._first and share - self._first[row.name][0] >= self._limits.dead_units_rise
        if summary is None or not (share >= self._limits.dead_units or has_risen):
            return False
        units = trace.report.units[Channel.OUTPUT_UNITS][row.name].size
        values_per_unit = summary.size / units
        if units < _LEAST_UNITS or values_per_unit < _LEAST_VALUES_PER_UNIT:
            return False
        if row.layer.role is Role.AFFINE and not _may_feed_a_relu(trace, row):
            return False
        if share > 0.99:
            return True
        firing_rate = float(np.mean(summary.draw > 0)) / (1 - share)
        # Where even the live units seldom fire, as in T5, silence in one batch is a sparse code.
        least_rate = 0.05 if has_risen or row.layer.role is Role.SMOOTH_RECTIFIER else 0.2
        is_sparse = firing_rate < max(least_rate, 3 / values_per_unit)
        # Deep in a fresh network all examples look alike, and each unit is on or off as by the toss of a coin.
        is_chance = firing_rate > 0.8 and share < 0.5 + 1.5 / units**0.5 and not has_risen
        return not is_sparse and not is_chance

    def _symptom(self, trace: Trace, row: Row) -> Symptom:
        share, first = trace.dead_units[row.name], self._first.get(row.name)
        past = "from the first sample" if first is None else f"against {first[0]:.0%} at step {first[1]}"
        state = "never positive and get no gradient" if row.layer.role is Role.AFFINE else "off for the whole step"
        return Symptom(
            "dead_units",
            trace.name_of(row),
            row.position,
            f"{share:.0%} of its units are {state}, {past}. Try a lower learning rate or a warm-up, check the bias "
            "and initialisation that feed it, or use a leaky activation.",
            tentative=share < self._limits.dead_units,
            sudden=share - self._previous.get(row.name, 1.0) >= self._limits.dead_units_rise,
        )


def _may_feed_a_relu(trace: Trace, row: Row) -> bool:
    """Other things, too, leave a layer's units never positive and without a gradient."""
    is_output = bool(trace.body) and row is trace.body[-1] and row.layer.name in trace.weighted
    is_zero_initialised = row.summary is not None and row.summary.peak == 0
    is_cut_off = row.gradient == 0 and trace.dead_units[row.name] < 1
    return not (is_output or is_zero_initialised or is_cut_off)


def _feeds_a_dead_activation(trace: Trace, row: Row, dead: set[str]) -> bool:
    """Then the activation module is the one to name. Pooling may lie between them."""
    if row.layer.role is not Role.AFFINE:
        return False
    following = next((later for later in trace.rows[row.position + 1 :] if later.name in trace.dead_units), None)
    return following is not None and following.name in dead and following.layer.role is not Role.AFFINE
