"""Rules on what layers give out: dead units, saturation and explosion. Each yields symptoms in execution order."""

from collections.abc import Iterator

import numpy as np

from hooklog.config import Thresholds
from hooklog.figures.readings import Channel
from hooklog.figures.records import Role
from hooklog.findings.trace import Row, Symptom, Trace

_FLOAT16_MAX = 65504.0
# With fewer units, or fewer values for each, chance alone can leave most of them off.
_LEAST_UNITS = 4
_LEAST_VALUES_PER_UNIT = 16
# Where even the live units seldom fire, silence in one batch is a sparse code and no sign of death.
_LEAST_FIRING_RATE = 0.05


def dead_units(trace: Trace, limits: Thresholds) -> Iterator[Symptom]:
    dead = [row for row in trace.rows if row.name in trace.dead_units and _is_dead(trace, row, limits)]
    by_position = {row.position: row for row in dead}
    for row in dead:
        is_affine = row.output.layer.role is Role.AFFINE
        if is_affine and row.position + 1 in by_position:
            continue  # the activation function that follows has the same dead units
        share, before = trace.dead_units[row.name], row.history.first_dead
        past = "from the first sample" if before is None else f"up from {before[0]:.0%} at step {before[1]}"
        state = "never positive and get no gradient" if is_affine else "off for the whole step"
        yield Symptom(
            "dead_units",
            trace.name_of(row),
            row.position,
            f"{share:.0%} of its units are {state}, {past}. Try a lower learning rate or a warm-up, check the bias "
            "and initialisation that feed it, or use a leaky activation.",
        )


def _is_dead(trace: Trace, row: Row, limits: Thresholds) -> bool:
    share, before, summary = trace.dead_units[row.name], row.history.first_dead, row.summary
    has_risen = before is not None and share > 0.5 and share - before[0] >= limits.dead_units_rise
    if summary is None or not (share >= limits.dead_units or has_risen):
        return False
    units = trace.report.units[Channel.OUTPUT_UNITS][row.name].size
    is_zero_initialised = row.output.layer.role is Role.AFFINE and summary.low == summary.high == 0
    if units < _LEAST_UNITS or summary.size < _LEAST_VALUES_PER_UNIT * units or is_zero_initialised:
        return False
    return share > 0.95 or float(np.mean(summary.draw > 0)) >= _LEAST_FIRING_RATE * (1 - share)


def saturation(trace: Trace, limits: Thresholds) -> Iterator[Symptom]:
    # A final sigmoid is at its ends whenever the model is sure.
    for row in trace.rows[: trace.head + 1]:
        role, summary = row.output.layer.role, row.summary
        if summary is None or row.name != row.output.layer.name or role not in (Role.TANH, Role.SIGMOID):
            continue
        floor = -0.99 if role is Role.TANH else 0.01
        share = 0.0
        if summary.low < floor or summary.high > 0.99:
            share = np.count_nonzero((summary.draw < floor) | (summary.draw > 0.99)) / summary.draw.size
        before, row.history.last_saturated = row.history.last_saturated, share
        if share >= limits.saturation and summary.size >= _LEAST_VALUES_PER_UNIT:
            past = "from the first sample" if before is None else f"against {before:.0%} at step {trace.past.step}"
            yield Symptom(
                "saturation",
                row.name,
                row.position,
                f"{share:.0%} of its values are within 1% of the ends of its range, {past}, and next to no gradient "
                "passes there. Scale down or normalise what feeds it, or lower the learning rate.",
            )


def explosion(trace: Trace, limits: Thresholds) -> Iterator[Symptom]:
    rows = [row for row in trace.rows if row.magnitude is not None]
    found = _against_history(rows, limits) or _across_depth(trace, rows, limits) or _near_float16_limit(rows, limits)
    if found is not None:
        row, evidence = found
        yield Symptom("exploding_activation", trace.name_of(row), row.position, evidence)


_TRY = "Try a lower learning rate, a smaller initialisation or a normalisation layer there."


def _against_history(rows: list[Row], limits: Thresholds) -> tuple[Row, str] | None:
    def growth(row: Row) -> float:
        # Small outputs grow many times over in healthy training, most of all at its start.
        floor = 0.25 if len(row.history.magnitudes) >= 3 else 1.0
        magnitude = row.magnitude or 0.0
        return magnitude / max(row.history.usual_magnitude, floor) if row.history.magnitudes and magnitude > 1 else 0.0

    growths = [growth(row) for row in rows]
    if max(growths, default=0.0) < limits.exploding_activation:
        return None
    row = next(row for row, grown in zip(rows, growths) if grown >= limits.exploding_activation**0.5)
    return row, (
        f"Its output has grown to about {row.magnitude:.3g} from a usual {row.history.usual_magnitude:.3g}, and it "
        f"is the first layer to do so. {_TRY}"
    )


def _across_depth(trace: Trace, rows: list[Row], limits: Thresholds) -> tuple[Row, str] | None:
    factor = limits.exploding_activation
    inputs = [summary.rms for summary in trace.report.values[Channel.MODEL_INPUT].values() if summary.has_statistics]
    start = max(1.0, inputs[0] if inputs else (rows[0].magnitude or 0.0) if rows else 0.0)
    largest = start
    for row in rows:
        magnitude = row.magnitude or 0.0
        if magnitude > 3 * factor * largest:
            return (
                row,
                f"Its output is about {magnitude:.3g}, and nothing before it exceeds {largest:.3g}. {_TRY}",
            )
        largest = max(largest, magnitude)
    if largest <= 10 * factor**2 * start:
        return None
    row = next(row for row in rows if (row.magnitude or 0.0) > factor * start)
    return (
        row,
        f"Outputs grow with depth from about {start:.3g} to {largest:.3g}, and reach {row.magnitude:.3g} here. {_TRY}",
    )


def _near_float16_limit(rows: list[Row], limits: Thresholds) -> tuple[Row, str] | None:
    for row in rows:
        if row.output.dtype == "float16" and row.summary is not None:
            is_mask = row.summary.low < -0.99 * _FLOAT16_MAX
            peak = row.summary.high if is_mask else row.summary.peak
            if peak >= limits.fp16_limit * _FLOAT16_MAX:
                return (
                    row,
                    f"Its float16 output reaches {peak:,.0f}, and overflows at 65,504. Try bfloat16, or scale it down.",
                )
    return None
