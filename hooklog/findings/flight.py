"""The flight recorder's ring of latest steps, and the checks that make an incident of one.

It runs on the training thread as each step's row lands, so that the very next step can be sampled in full.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, islice, repeat

from hooklog.config import Thresholds
from hooklog.findings import exploding_activations, exploding_gradients, nonfinite
from hooklog.findings.loss_history import LossHistory
from hooklog.findings.origins import forward_origin, origin_behind
from hooklog.findings.trace import INPUT, LOSS, Trace
from hooklog.probes.flight import MODEL_INPUT_NORM, OUTPUT_NORM
from hooklog.probes.gradients import OUTPUT_GRAD_NORM
from hooklog.schema import metrics
from hooklog.schema.documents import Finding
from hooklog.stats.records import Report
from hooklog.stats.reduction import drop_gradients

# A gradient is held against those of this many steps before it.
_LEAST_COMPARED_STEPS, _COMPARED_STEPS = 3, 20
# A gradient that has built up through many layers is a spike only at this many times the threshold.
_THROUGH_THE_DEPTH = 10
_WHERE_TO_LOOK = "The steps that led to it are under the flight_ tags."


@dataclass(slots=True)
class FlightRow:
    """One step's norms, by layer."""

    step: int
    wall_time: float
    activations: dict[str, float]
    gradients: dict[str, float]

    @property
    def figures(self) -> dict[str, dict[str, float]]:
        return {metrics.FLIGHT_ACTIVATION_NORM: self.activations, metrics.FLIGHT_GRAD_OUTPUT_NORM: self.gradients}


@dataclass
class Incident:
    """A step that went wrong, with the rows that led up to it."""

    step: int
    finding: Finding | None
    """None for a leap of the loss, which is judged once the steps after it are known."""
    rows: list[FlightRow]

    def on_rank(self, rank: int) -> "Incident":
        found = self.finding
        return replace(self, finding=found and replace(found, message=f"On rank {rank}: {found.message}"))


class FlightLog:
    """Keeps the latest rows, and checks each new one."""

    def __init__(self, steps: int, limits: Thresholds) -> None:
        self._steps, self._limits = steps, limits
        self._ring: deque[FlightRow] = deque(maxlen=max(steps + 1, _COMPARED_STEPS))
        self._peaks: deque[float] = deque(maxlen=_COMPARED_STEPS)
        self._pulls: deque[float] = deque(maxlen=_COMPARED_STEPS)
        self._largest_pull = self._largest_at_head = 0.0
        self._is_nonfinite = False
        self._rows = self._most_rows = 0
        """The rows of the model's output: in the latest step, and at most."""
        self._losses = LossHistory(limits.loss_spike)

    def add(self, report: Report) -> Incident | None:
        if report.overflowed and not nonfinite.overflows_at_any_scale(report):
            drop_gradients(report)
        self._losses.latest = None
        self._losses.add(report.scalars)
        self._losses.take_spikes(is_last=False)
        trace = Trace(report, loss=self._losses.latest)
        row = FlightRow(trace.step, report.facts.wall_time, report[OUTPUT_NORM], report[OUTPUT_GRAD_NORM])
        self._rows = trace.head.output.shape[0] if trace.head else 0
        self._most_rows = max(self._most_rows, self._rows)
        finding = self._find_nonfinite(trace, row)
        was_nonfinite, self._is_nonfinite = self._is_nonfinite, finding is not None
        if finding is None:
            finding = self._find_spike(trace, row)
        self._ring.append(row)
        if (finding is None and not self._losses.leaps) or was_nonfinite:
            return None
        return Incident(trace.step, finding, list(self._ring)[-self._steps - 1 :])

    def _find_nonfinite(self, trace: Trace, row: FlightRow) -> Finding | None:
        onset, self._losses.onset = self._losses.onset, None
        if (birth := self._birth(trace, row)) is None:
            return None
        layer, evidence = birth
        when = f"All was finite at step {self._ring[-1].step}." if self._ring else "This is the first step."
        if onset is not None and nonfinite.has_diverged(onset, layer):
            evidence = f"{nonfinite.story(onset)} {nonfinite.advice_on_divergence(trace)}"
        return Finding(nonfinite.KIND, layer, row.step, f"{evidence} {when} {_WHERE_TO_LOOK}")

    def _birth(self, trace: Trace, row: FlightRow) -> nonfinite.Birth | None:
        report = trace.report
        gradients_are_finite = math.isfinite(sum(map(row.gradients.get, report.facts.outputs, repeat(0.0))))
        if gradients_are_finite and math.isfinite(sum(row.activations.values())):
            return None
        names = [name for name in report.facts.outputs if name in row.activations]
        position = self._first_nonfinite(trace, names, row, does_harm=report.overflowed or not gradients_are_finite)
        if position is None and gradients_are_finite:
            return None
        if position is None and not math.isfinite(trace.loss or 0.0):
            if self._rows == 1 < self._most_rows:
                return LOSS, f"The loss is non-finite though every layer's output is finite. {nonfinite.ONE_ROW}"
            return LOSS, (
                "The loss is non-finite though every layer's output is finite, so it is born in the loss. Look at that "
                "step's targets for a NaN or an empty example, and in the loss for a log, root or division at zero."
            )
        if position is None:
            broken = [found for found in trace.rows if not math.isfinite(found.gradient or 0.0)]
            layer, place = origin_behind(trace, broken[-1])
            return (
                layer,
                f"Outputs are finite, but the gradient turns non-finite {place}. {nonfinite.CHECK_THE_BACKWARD}",
            )
        if any(math.isnan(norm) or (math.isinf(norm) and position == 0) for norm in report[MODEL_INPUT_NORM].values()):
            return INPUT, f"The model's input is non-finite. {nonfinite.CHECK_THE_DATA}"
        first = trace.row(names[position])
        return trace.name_of(first), (
            "Its output is the first to be non-finite, from its forward or its parameters. "
            f"{nonfinite.advice_on_the_forward(first)}"
        )

    def _first_nonfinite(self, trace: Trace, names: list[str], row: FlightRow, does_harm: bool) -> int | None:
        """A norm cannot tell a mask's -inf from an overflow. So an inf counts if it is new, and does harm."""
        before = self._ring[-1].activations if self._ring else {}
        poisoned, unusual = [], []
        for name in names:
            norm, earlier = row.activations[name], before.get(name)
            is_new = self._is_nonfinite or (earlier is not None and math.isfinite(earlier))
            poisoned.append(math.isnan(norm) or (math.isinf(norm) and is_new and does_harm))
            unusual.append(math.isinf(norm) and (is_new or earlier is None))
        return forward_origin(trace, names, poisoned, unusual)

    def _find_spike(self, trace: Trace, row: FlightRow) -> Finding | None:
        if trace.head is None:
            return None
        factor, finding = self._limits.exploding_gradient, None
        peak, at_head, now = trace.largest_gradient, trace.gradients[-1], trace.pull
        if len(self._peaks) >= _LEAST_COMPARED_STEPS and 0 < factor * max(self._peaks) <= peak:
            grown = _growths(row.gradients, [old.gradients for old in self._compared_rows()], trace.graded_names)
            is_from_within = peak > 2 * self._largest_at_head and _is_sharp(list(grown.values()), factor)
            if is_from_within or exploding_gradients.is_loss_spike(now, max(self._pulls), self._largest_pull, factor):
                finding = self._explain_spike(trace, row, (_most_grown(grown) or trace.graded_names)[-1])
        self._peaks.append(peak)
        self._pulls.append(now)
        self._largest_pull, self._largest_at_head = max(self._largest_pull, now), max(self._largest_at_head, at_head)
        return finding

    def _compared_rows(self) -> Iterator[FlightRow]:
        return islice(reversed(self._ring), _COMPARED_STEPS)

    def _explain_spike(self, trace: Trace, row: FlightRow, last_affected: str) -> Finding:
        peak, outputs = trace.largest_gradient, trace.report.facts.outputs
        evidence = (
            f"The largest output gradient is {peak:.3g}, against at most {max(self._peaks):.3g} in the "
            f"{len(self._peaks)} steps before."
        )
        grown = _growths(row.activations, [old.activations for old in self._compared_rows()], list(outputs))
        if max(grown.values(), default=0.0) >= self._limits.exploding_activation:
            name = _most_grown(grown)[0]
            message = f"Its output has grown {grown[name]:,.0f}-fold, and is the first to do so. {evidence}"
            message = f"{message} {exploding_activations.ADVICE} {_WHERE_TO_LOOK}"
            return Finding(exploding_activations.KIND, trace.name_of(trace.row(name)), row.step, message)
        layer, place = origin_behind(trace, trace.row(last_affected))
        message = f"{evidence} It first grows {place}. {exploding_gradients.ADVICE} {_WHERE_TO_LOOK}"
        return Finding(exploding_gradients.KIND, layer, row.step, message)


def _growths(now: dict[str, float], earlier: list[dict[str, float]], names: list[str]) -> dict[str, float]:
    usual = {name: max(norms.get(name, 0.0) for norms in earlier) for name in names if name in now}
    return {name: now[name] / norm for name, norm in usual.items() if 0 < norm < math.inf and now[name] < math.inf}


def _is_sharp(growths: list[float], factor: float) -> bool:
    """In a healthy step a gradient may build up thirtyfold through the depth, but not in one layer."""
    later = list(accumulate(reversed(growths), max))[-2::-1]
    in_one_layer = any(own >= factor and own >= factor / 2 * rest for own, rest in zip(growths, later))
    return in_one_layer or (bool(growths) and max(growths) >= _THROUGH_THE_DEPTH * factor * max(1.0, growths[-1]))


def _most_grown(growths: dict[str, float]) -> list[str]:
    """The layers that have at least half of the greatest growth, on a log scale."""
    least = math.sqrt(max(growths.values(), default=0.0))
    return [name for name, growth in growths.items() if growth >= least]
