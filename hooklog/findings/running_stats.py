"""A normalisation's running statistics are non-finite, or fit no batch. Training goes well, and evaluation does not."""

import math
from collections.abc import Iterator

import numpy as np

from hooklog.config import Thresholds
from hooklog.findings.trace import Symptom, Trace
from hooklog.stats.evidence import RUNNING_STATS, RUNNING_VAR_NORM

KIND = "running_stats"
# A batch's mean is typically one over its size from the running one, squared and in variances.
_TOO_FAR = 2.0
_LEAST_SAMPLES, _LEAST_STEPS = 3, 50


class RunningStats:
    def __init__(self, limits: Thresholds) -> None:
        self._first_step: int | None = None
        self._far_at: dict[str, list[int]] = {}

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        self._first_step = first = trace.step if self._first_step is None else self._first_step
        for name, norm in trace.report[RUNNING_VAR_NORM].items():
            if not math.isfinite(norm):
                since = trace.nonfinite_loss_at
                when = "" if since is None else f" The loss was non-finite at step {since}: look at that batch."
                message = (
                    "Its running statistics are non-finite, so the model will give NaN or nonsense in eval mode. A "
                    f"forward pass updates them even in a step that is skipped.{when} Guard the input before the line "
                    "that calls the model, and call reset_running_stats()."
                )
                yield Symptom(KIND, name, -1, message, since)
                return
        far = {}
        for name, (before, after, variance) in trace.report[RUNNING_STATS].items():
            momentum = trace.evidence.momenta[name]
            distance = float(np.mean(((after - before) / momentum) ** 2 / (variance + 1e-5)))
            # They take a while to catch up with new data.
            if distance >= _TOO_FAR and (trace.step - first) * momentum >= 5:
                far[name] = distance
        self._far_at = {name: [*self._far_at.get(name, ())[:_LEAST_SAMPLES], trace.step] for name in far}
        for name, steps in self._far_at.items():
            if len(steps) >= _LEAST_SAMPLES and steps[-1] - steps[0] >= _LEAST_STEPS:
                message = (
                    f"Batch after batch has its mean about {far[name] ** 0.5:.1f} standard deviations from the running "
                    "mean, so eval mode will normalise unlike training. The examples in a batch are too much alike: "
                    "shuffle in the data loader, or use GroupNorm or LayerNorm."
                )
                yield Symptom(KIND, name, -1, message, steps[0])
                return
