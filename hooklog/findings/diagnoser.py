"""Run the rules on each sample, and keep one finding for each cause."""

from hooklog.config import Thresholds
from hooklog.documents import Finding
from hooklog.figures.records import Report
from hooklog.findings import activations, gradients, nonfinite
from hooklog.findings.parameters import ParameterRules
from hooklog.findings.trace import Past, Symptom, Trace

_FORWARD_RULES = (activations.dead_units, activations.saturation, activations.explosion)
_BACKWARD_RULES = (gradients.explosion, gradients.vanishing)

# A symptom that appears within this many samples of a finding is taken for its consequence.
_ECHO_SAMPLES = 2


class Diagnoser:
    def __init__(self, limits: Thresholds, has_flight_recorder: bool) -> None:
        self._limits, self._has_flight_recorder = limits, has_flight_recorder
        self._past = Past()
        self._parameter_rules = ParameterRules()
        self._is_nonfinite = False
        self._explained: set[tuple[str, str]] = set()
        self._active: list[Symptom] = []
        self._samples_since_finding = _ECHO_SAMPLES + 1

    def adopt(self, finding: Finding) -> bool:
        """Take in one of the flight recorder's. False if its cause has been reported already."""
        if finding.kind == nonfinite.KIND:
            is_new, self._is_nonfinite = not self._is_nonfinite, True
            return is_new
        is_new = self._samples_since_finding > _ECHO_SAMPLES and not self._is_nonfinite
        self._samples_since_finding = 0
        self._explained.add((finding.kind, finding.layer))
        return is_new

    def examine(self, report: Report, dead_units: dict[str, float]) -> list[Finding]:
        trace = Trace(report, dead_units, self._past)
        broken = nonfinite.find(trace, self._has_flight_recorder)
        if broken is not None:
            # No other figure means anything now.
            found = [] if self._is_nonfinite else [broken]
            self._is_nonfinite = True
        else:
            self._is_nonfinite = False
            found = [*self._new_cause(trace), *self._parameter_rules(trace, self._limits)]
            self._past.last_finite_step = trace.step
            trace.remember()
        return [
            Finding(
                symptom.kind,
                symptom.layer,
                trace.step if symptom.since is None else symptom.since,
                symptom.message,
            )
            for symptom in found
        ]

    def _new_cause(self, trace: Trace) -> list[Symptom]:
        # What is wrong on the way forward explains what is wrong on the way back.
        symptoms = sorted(
            (symptom for rule in _FORWARD_RULES for symptom in rule(trace, self._limits)),
            key=lambda symptom: symptom.position,
        )
        symptoms = symptoms or [symptom for rule in _BACKWARD_RULES for symptom in rule(trace, self._limits)]
        if len(symptoms) > 1 and _is_absorbed(symptoms[0], symptoms[1]):
            symptoms[:2] = symptoms[1], symptoms[0]
        self._samples_since_finding += 1
        lasting = {(symptom.kind, symptom.layer) for symptom in symptoms} & self._explained
        new = [symptom for symptom in symptoms if not self._is_echo(symptom, lasting)]
        self._explained.update((symptom.kind, symptom.layer) for symptom in symptoms)
        self._active = symptoms
        if new:
            self._samples_since_finding = 0
        return new[:1]

    def _is_echo(self, symptom: Symptom, lasting: set[tuple[str, str]]) -> bool:
        if (symptom.kind, symptom.layer) in self._explained or self._samples_since_finding <= _ECHO_SAMPLES:
            return True
        if symptom.kind in ("dead_units", "saturation"):
            # A second layer may fail for reasons of its own, unless one before it already has.
            return any(
                (old.kind, old.layer) in lasting and old.position < symptom.position and old.kind == symptom.kind
                for old in self._active
            )
        return any(old.kind == symptom.kind for old in self._active)


def _is_absorbed(first: Symptom, second: Symptom) -> bool:
    """Huge values that only pin the next activation function are that function's finding."""
    return first.kind == "exploding_activation" and second.position == first.position + 1
