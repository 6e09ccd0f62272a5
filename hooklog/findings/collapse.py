"""An output no longer depends on the example, or a layer's units are copies of each other."""

from collections.abc import Iterator

import numpy as np

from hooklog.config import Thresholds
from hooklog.findings.streaks import Streaks
from hooklog.findings.trace import Symptom, Trace
from hooklog.stats.evidence import GRAD_CORNER, OUTPUT_CORNER, WEIGHT_CORNER
from hooklog.stats.summary import Array

KIND = "collapse"
# Fewer examples or features may agree by chance, or by right: a value head, a critic at its equilibrium.
_LEAST = 8
_LEAST_UNITS = 4
# Sums in another order leave copies this far apart, as a share of their size.
_ROUNDING = 1e-4
# A deep network's output varies little from the start, so only a fall counts.
_FALL_IN_SHARE = 10
# An output that learns a large mean also varies little beside its size, but no less than it did.
_FALL_IN_SPREAD = 5
# A classifier or language model first learns how common each class is, and for a while gives that answer to everything.
_STEPS, _STEPS_IF_A_CLASSIFIER = 40, 300
_CLASSIFIES = ("LogSoftmax", "BinaryCrossEntropy", "CompiledFunction")


def copied_units(trace: Trace) -> Iterator[Symptom]:
    """Equal weights part at the next update, unless their gradients are equal too."""
    for name, gradient in trace.report[GRAD_CORNER].items():
        weight, parameter = trace.report[WEIGHT_CORNER][name], trace.report.facts.parameters.get(name)
        if parameter is not None and len(weight) >= _LEAST_UNITS and _rows_agree(weight) and _rows_agree(gradient):
            message = (
                f"The units of {name} have the same weights and get the same gradients, so they will stay copies of "
                "one unit. Look at the line that initialises them, and draw the weights at random."
            )
            yield Symptom(KIND, parameter.layer, -1, message)
            return


def _rows_agree(corner: Array) -> bool:
    return bool(np.ptp(corner, axis=0).max() < _ROUNDING * np.abs(corner).max())


class OutputCollapse:
    """An output varies far less over a batch than it once did, and stays so."""

    def __init__(self, limits: Thresholds) -> None:
        self._limit = limits.collapse
        self._best: dict[str, tuple[float, float]] = {}
        """The most that each output has varied over a batch: as a share of its size, and outright."""
        self._streaks: Streaks[str] = Streaks()

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        shares = {}
        for name, corner in trace.report[OUTPUT_CORNER].items():
            values = corner.reshape(len(corner), -1)
            if min(values.shape) < _LEAST or not 0 < (size := float(np.sqrt(np.mean(values**2)))) < np.inf:
                continue
            spread = float(np.sqrt(values.var(axis=0).mean()))
            best_share, best_spread = self._best.get(name, (0.0, 0.0))
            self._best[name] = (max(best_share, spread / size), max(best_spread, spread))
            if spread / size < min(self._limit, best_share / _FALL_IN_SHARE) and spread < best_spread / _FALL_IN_SPREAD:
                shares[name] = spread / size
        graphs = trace.evidence.before_the_loss
        classifies = shares and any(operation.name.startswith(_CLASSIFIES) for graph in graphs for operation in graph)
        for name, streak in self._streaks.advance(trace.step, shares).items():
            if streak.has_lasted(steps=_STEPS_IF_A_CLASSIFIER if classifies else _STEPS):
                message = (
                    f"Its output hardly depends on the example. At step {trace.step} it varies over a batch by "
                    f"{shares[name]:.2g} of its size, where it once did by {self._best[name][0]:.2g}. See whether a "
                    f"constant output can minimise the loss of {trace.the_backward}, as when a stop-gradient or "
                    "negative pairs are missing; or else lower the learning rate."
                )
                yield Symptom(KIND, name, trace.position_of(name), message, streak.since)
