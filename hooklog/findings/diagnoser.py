"""Run the rules on each sample. A new rule is a class in a module of its own, and a line here."""

from hooklog.config import Thresholds
from hooklog.findings import nonfinite
from hooklog.findings.attention_collapse import AttentionCollapse
from hooklog.findings.causes import Causes
from hooklog.findings.dead_units import DeadUnits
from hooklog.findings.exploding_activations import ExplodingActivations
from hooklog.findings.exploding_gradients import ExplodingGradients
from hooklog.findings.parameters import NoGradient, NotUpdated, ZeroGradient
from hooklog.findings.router_collapse import RouterCollapse
from hooklog.findings.saturation import Saturation
from hooklog.findings.trace import Rule, Symptom, Trace
from hooklog.findings.vanishing_gradients import VanishingGradients
from hooklog.schema.documents import Finding
from hooklog.stats.records import Report

# One of their symptoms may follow from another.
_RULES_ON_FIGURES = (
    DeadUnits,
    Saturation,
    ExplodingActivations,
    ExplodingGradients,
    VanishingGradients,
    ZeroGradient,
    AttentionCollapse,
    RouterCollapse,
)
# Each of their symptoms is a mistake in the code, and is given once.
_RULES_ON_WIRING = (NoGradient, NotUpdated)


class Diagnoser:
    def __init__(self, limits: Thresholds, has_flight_recorder: bool) -> None:
        self._has_flight_recorder = has_flight_recorder
        self._on_figures: list[Rule] = [rule(limits) for rule in _RULES_ON_FIGURES]
        self._on_wiring: list[Rule] = [rule(limits) for rule in _RULES_ON_WIRING]
        self._causes = Causes()
        self._nonfinite_step: int | None = None
        """The latest step known to be non-finite, unless a later one was finite."""
        self._last_finite_step: int | None = None

    def adopt(self, finding: Finding) -> bool:
        """Take in one of the flight recorder's. False if its cause has been reported already."""
        if finding.kind == nonfinite.KIND:
            return self._turns_nonfinite(finding.step)
        return self._causes.adopt(finding.kind, finding.layer, finding.step) and self._nonfinite_step is None

    def _turns_nonfinite(self, step: int) -> bool:
        known = self._nonfinite_step
        self._nonfinite_step = step if known is None else max(known, step)
        return known is None

    def examine(self, report: Report) -> list[Finding]:
        trace = Trace(report)
        return [
            Finding(found.kind, found.layer, trace.step if found.since is None else found.since, found.message)
            for found in self._new_symptoms(trace)
        ]

    def _new_symptoms(self, trace: Trace) -> list[Symptom]:
        broken = nonfinite.find(trace, self._last_finite_step, self._has_flight_recorder)
        if broken is not None:
            # No other figure means anything now.
            return [broken] if self._turns_nonfinite(trace.step) else []
        if not trace.report.overflowed:
            self._last_finite_step = trace.step
            # Another rank's incident may come in before an older sample, which says nothing of a recovery.
            if self._nonfinite_step is not None and self._nonfinite_step <= trace.step:
                self._nonfinite_step = None
        symptoms = [symptom for rule in self._on_figures for symptom in rule(trace)]
        mistakes = [symptom for rule in self._on_wiring for symptom in rule(trace)]
        return self._causes.new_among(symptoms, trace.step) + mistakes
