"""A trouble that sets in as the learning rate warms up says that the rate has passed what the model can take."""

from hooklog.findings.trace import Symptom, Trace
from hooklog.probes.learning_rates import RATE

# What too large an update brings about.
_KINDS = ("dead_units", "saturation", "exploding_activation", "exploding_gradient", "attention_collapse", "collapse")
# The rate is still a suspect until it has decayed to this share of its peak.
_NEAR_THE_PEAK = 0.8
# The rise must have ended within this many samples.
_SAMPLES = 2


class RisingRate:
    """Remembers the rate's latest rise to a new peak."""

    def __init__(self) -> None:
        self._peak: tuple[int, float] | None = None
        self._rise = ""
        self._samples_since = 0
        self._is_suspect = False

    def follow(self, trace: Trace) -> None:
        if not (rates := trace.report[RATE]):
            return
        rate, self._samples_since = max(rates.values()), self._samples_since + 1
        if self._peak is None:
            self._peak = trace.step, rate
        elif rate > self._peak[1]:
            self._rise = "from {1:.3g} at step {0} to {3:.3g} at step {2}".format(*self._peak, trace.step, rate)
            self._peak, self._samples_since = (trace.step, rate), 0
        self._is_suspect = (
            bool(self._rise) and self._samples_since < _SAMPLES and rate >= _NEAR_THE_PEAK * self._peak[1]
        )

    def added_to(self, symptom: Symptom) -> Symptom:
        if not (self._is_suspect and symptom.kind in _KINDS):
            return symptom
        note = f"It came as the learning rate rose {self._rise}, so try a lower peak first."
        return symptom._replace(message=f"{symptom.message} {note}")
