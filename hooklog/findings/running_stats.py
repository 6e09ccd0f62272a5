"""A normalisation's running statistics are non-finite, or fit no batch. Training goes well, and evaluation does not."""

import math
from collections.abc import Iterator

import numpy as np

from hooklog.config import Thresholds
from hooklog.findings.streaks import Streaks
from hooklog.findings.trace import Symptom, Trace
from hooklog.stats.evidence import RUNNING_STATS, RUNNING_VAR_NORM

KIND = "running_stats"
# A batch's mean is typically one over its size from the running one, squared and in variances.
_TOO_FAR = 2.0
# One odd batch is no habit of the data loader.
_LEAST_SAMPLES, _LEAST_STEPS = 3, 50
# Running statistics have caught up with new data, to within 1%, after this many times 1 / momentum steps.
_TO_CATCH_UP = 5
# Batch norm's own, so that a constant feature divides by no zero.
_EPS = 1e-5


class RunningStats:
    """Checks every batch norm's variance, and a few of their means against those of the batches."""

    def __init__(self, limits: Thresholds) -> None:
        self._first_step: int | None = None
        self._streaks: Streaks[str] = Streaks()

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        self._first_step = first = trace.step if self._first_step is None else self._first_step
        for name, norm in trace.report[RUNNING_VAR_NORM].items():
            if not math.isfinite(norm):
                since = trace.nonfinite_loss_at
                when = "" if since is None else f" The loss was non-finite at step {since}: look at that batch."
                message = (
                    f"Its running statistics are non-finite at step {trace.step}, so the model will give NaN or "
                    f"nonsense in eval mode. A forward pass updates them even in a step that is skipped.{when} Guard "
                    "the input before the line that calls the model, and call reset_running_stats()."
                )
                yield Symptom(KIND, name, -1, message, since)
                return
        far = {}
        for name, (before, after, variance) in trace.report[RUNNING_STATS].items():
            momentum = trace.evidence.momenta[name]
            distance = float(np.mean(((after - before) / momentum) ** 2 / (variance + _EPS)))
            if distance >= _TOO_FAR and (trace.step - first) * momentum >= _TO_CATCH_UP:
                far[name] = distance
        for name, streak in self._streaks.advance(trace.step, far).items():
            if streak.has_lasted(_LEAST_SAMPLES, _LEAST_STEPS):
                message = (
                    f"Batch after batch has its mean far from the running mean: {math.sqrt(far[name]):.1f} standard "
                    f"deviations at step {trace.step}. So eval mode will normalise unlike training. The examples in a "
                    "batch are too much alike: shuffle in the data loader, or use GroupNorm or LayerNorm."
                )
                yield Symptom(KIND, name, -1, message, streak.since)
                return
