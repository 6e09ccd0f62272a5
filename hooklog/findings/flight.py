"""The flight recorder's ring of latest steps, and the check that makes an incident of one.

It runs on the training thread as each step's row lands, so that the very next step can be sampled in full.
"""

import math
from collections import deque
from dataclasses import dataclass, replace

from hooklog.config import Thresholds
from hooklog.documents import Finding
from hooklog.figures.readings import Channel
from hooklog.figures.records import Report
from hooklog.findings import nonfinite
from hooklog.findings.origins import forward_origin, gradient_origin

_COMPARED_STEPS = 20
_LEAST_COMPARED_STEPS = 3


@dataclass(slots=True)
class FlightRow:
    step: int
    wall_time: float
    activations: dict[str, float]
    gradients: dict[str, float]


@dataclass
class Incident:
    finding: Finding
    rows: list[FlightRow]

    def on_rank(self, rank: int) -> "Incident":
        return Incident(replace(self.finding, message=f"On rank {rank}: {self.finding.message}"), self.rows)


class FlightLog:
    def __init__(self, steps: int, limits: Thresholds) -> None:
        self._steps, self._limits = steps, limits
        self._ring: deque[FlightRow] = deque(maxlen=max(steps + 1, _COMPARED_STEPS))
        self._peaks: deque[float] = deque(maxlen=_COMPARED_STEPS)
        self._largest_peak = 0.0
        self._is_nonfinite = False

    def add(self, report: Report) -> Incident | None:
        facts = report.facts
        gradients = {} if report.overflowed else report.norms[Channel.OUTPUT_GRAD_NORM]
        row = FlightRow(facts.step, facts.wall_time, report.norms[Channel.OUTPUT_NORM], gradients)
        finding = self._find_nonfinite(report, row)
        was_nonfinite, self._is_nonfinite = self._is_nonfinite, finding is not None
        if finding is None:
            finding = self._find_spike(report, row)
        self._ring.append(row)
        if finding is None or was_nonfinite:
            return None
        return Incident(finding, list(self._ring)[-self._steps - 1 :])

    def _find_nonfinite(self, report: Report, row: FlightRow) -> Finding | None:
        gradients_are_finite = math.isfinite(sum(row.gradients.values()))
        if gradients_are_finite and math.isfinite(sum(row.activations.values())):
            return None
        before = self._ring[-1].activations if self._ring else {}
        names = [name for name in report.facts.outputs if name in row.activations]
        # A norm cannot tell a mask's -inf from an overflow. An inf counts if it is new, and does harm.
        does_harm = report.overflowed or not gradients_are_finite
        new_inf = [
            math.isinf(row.activations[name]) and (math.isfinite(before.get(name, math.inf)) or self._is_nonfinite)
            for name in names
        ]
        poisoned = [math.isnan(row.activations[name]) or (does_harm and is_new) for name, is_new in zip(names, new_inf)]
        position = forward_origin(
            poisoned,
            [math.isinf(row.activations[name]) and not math.isinf(before.get(name, 0.0)) for name in names],
        )
        if position is None and gradients_are_finite:
            return None
        when = f"All was finite at step {self._ring[-1].step}." if self._ring else "This is the first step."
        inputs = report.norms[Channel.MODEL_INPUT_NORM].values()
        if any(math.isnan(norm) or (math.isinf(norm) and position == 0) for norm in inputs):
            layer, evidence = nonfinite.INPUT, f"The model's input is non-finite. {nonfinite.CHECK_THE_DATA}"
        elif position is not None:
            layer = names[position]
            evidence = (
                "Its output is the first to be non-finite, from its forward or its parameters. "
                f"{nonfinite.CHECK_THE_FORWARD}"
            )
        else:
            layer, place = _origin(
                report, row, [name for name, norm in row.gradients.items() if not math.isfinite(norm)]
            )
            evidence = f"Outputs are finite, but the gradient turns non-finite {place}. {nonfinite.CHECK_THE_BACKWARD}"
        return Finding(nonfinite.KIND, layer, row.step, f"{evidence} {when} {_WHERE_TO_LOOK}")

    def _find_spike(self, report: Report, row: FlightRow) -> Finding | None:
        outputs = report.facts.outputs
        # A loss's own gradient is always 1.
        gradients = {name: norm for name, norm in row.gradients.items() if name in outputs and outputs[name].shape}
        if not gradients:
            return None
        peak, recent, largest = max(gradients.values()), list(self._peaks), self._largest_peak
        self._peaks.append(peak)
        self._largest_peak = max(largest, peak)
        # Every step is compared, not one in fifty, so less is needed to stand out than between samples.
        factor = self._limits.exploding_gradient / 4
        if len(recent) < _LEAST_COMPARED_STEPS or peak <= 2 * largest or not 0 < factor * max(recent) <= peak:
            return None
        usual = {name: max(old.gradients.get(name, 0.0) for old in self._ring) for name in gradients}
        growths = {name: norm / usual[name] for name, norm in gradients.items() if usual[name]}
        least = max(growths.values(), default=0.0) ** 0.5
        layer, place = _origin(
            report, row, [name for name, growth in growths.items() if growth >= least] or list(gradients)
        )
        message = (
            f"The largest output gradient is {peak:.3g}, against at most {max(recent):.3g} in the {len(recent)} steps "
            f"before. It first grows {place}. Check that batch, and try gradient clipping. {_WHERE_TO_LOOK}"
        )
        return Finding("exploding_gradient", layer, row.step, message)


_WHERE_TO_LOOK = "The steps that led to it are under the flight_ tags."


def _origin(report: Report, row: FlightRow, affected: list[str]) -> tuple[str, str]:
    outputs, chosen = report.facts.outputs, set(affected)
    names = [name for name in outputs if name in row.gradients]
    last = max((index for index, name in enumerate(names) if name in chosen), default=None)
    if last is None:
        return gradient_origin(affected[0], None)
    after = names[last + 1] if last + 1 < len(names) else None
    return gradient_origin(names[last], None if after is None else (after, outputs[after].layer))
