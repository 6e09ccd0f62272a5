"""Run the rules on each sample. A new rule is a module of its own, and a name here."""

from collections.abc import Iterable

from hooklog.config import Thresholds
from hooklog.findings import loop, loss_spike, nonfinite, stalled
from hooklog.findings.attention_collapse import AttentionCollapse
from hooklog.findings.causes import Causes
from hooklog.findings.collapse import OutputCollapse, copied_units
from hooklog.findings.dead_units import DeadUnits
from hooklog.findings.exploding_activations import ExplodingActivations
from hooklog.findings.exploding_gradients import ExplodingGradients
from hooklog.findings.input_scale import InputScale
from hooklog.findings.loss_history import LossHistory
from hooklog.findings.parameters import NoGradient, NotUpdated, ZeroGradient
from hooklog.findings.replica_drift import replica_drift
from hooklog.findings.router_collapse import RouterCollapse
from hooklog.findings.running_stats import KIND as RUNNING_STATS
from hooklog.findings.running_stats import RunningStats
from hooklog.findings.saturation import Saturation
from hooklog.findings.trace import Rule, Symptom, Trace
from hooklog.findings.underflow import Underflow
from hooklog.findings.vanishing_gradients import VanishingGradients
from hooklog.findings.wrong_loss import WrongLoss
from hooklog.schema.documents import Finding
from hooklog.stats.records import Report

# A rule is a function of a `Trace`, or a class of such, made from the thresholds, where it needs a memory.
# These name causes, need no figures, and so hold even among NaNs.
_RULES_ON_THE_LOOP = (WrongLoss, loop.stale_gradient, loop.wrong_mode, loop.optimizer_reset, stalled.no_update)
# These name causes too.
_RULES_ON_THE_SETUP = (
    *(InputScale, copied_units, Underflow, RunningStats, replica_drift, loop.unregistered_layers),
    *(stalled.RateAtZero, stalled.GradientsLost, stalled.UpdatesRoundAway),
)
# One of their symptoms may follow from a cause, or from another.
_RULES_ON_FIGURES = (
    *(DeadUnits, Saturation, ExplodingActivations, OutputCollapse),
    *(ExplodingGradients, VanishingGradients, ZeroGradient, AttentionCollapse, RouterCollapse),
)
# Each of their symptoms is a mistake in the code, and is given once.
_RULES_ON_WIRING = (NoGradient, NotUpdated)

# A finding this near a loss spike says more than the spike does.
_STEPS_AROUND_A_SPIKE = 100


class Diagnoser:
    def __init__(self, limits: Thresholds, has_flight_recorder: bool, prefix: str) -> None:
        self._limits, self._has_flight_recorder, self._prefix = limits, has_flight_recorder, prefix
        self._on_the_loop, self._on_the_setup, self._on_figures, self._on_wiring = (
            [rule(limits) if isinstance(rule, type) else rule for rule in rules]
            for rules in (_RULES_ON_THE_LOOP, _RULES_ON_THE_SETUP, _RULES_ON_FIGURES, _RULES_ON_WIRING)
        )
        self._causes, self._losses = Causes(), LossHistory(limits.loss_spike)
        self._nonfinite_step: int | None = None
        """The latest step known to be non-finite, unless a later one was finite."""
        self._last_finite_step: int | None = None
        self._reported: dict[tuple[str, str], int] = {}

    def adopt(self, finding: Finding) -> bool:
        """Take in one of the flight recorder's. False if its cause has been reported already."""
        is_muted = self._limits.mutes(finding.kind, finding.layer, self._prefix)
        if finding.kind == nonfinite.KIND:
            return self._turns_nonfinite(finding.step) and not is_muted
        if is_muted:
            return False
        self._reported.setdefault((finding.kind, finding.layer), finding.step)
        return self._causes.adopt(finding.kind, finding.layer, finding.step) and self._nonfinite_step is None

    def _turns_nonfinite(self, step: int) -> bool:
        known = self._nonfinite_step
        self._nonfinite_step = step if known is None else max(known, step)
        return known is None

    def examine(self, report: Report) -> list[Finding]:
        self._losses.add(report.scalars, is_last=report.facts.is_bare)
        onset = self._losses.onset
        trace = Trace(report, onset and onset.step)
        findings = [self._new(found, trace.step) for found in self._symptoms(trace)]
        for spike in self._losses.spikes:
            if all(abs(step - spike.step) > _STEPS_AROUND_A_SPIKE for step in self._reported.values() if step):
                findings.append(self._new(loss_spike.describe(spike, self._has_flight_recorder), trace.step))
        return [finding for finding in findings if finding is not None]

    def _new(self, found: Symptom, now: int) -> Finding | None:
        if (found.kind, found.layer) in self._reported or self._limits.mutes(found.kind, found.layer, self._prefix):
            return None
        step = self._reported[found.kind, found.layer] = now if found.since is None else found.since
        return Finding(found.kind, found.layer, step, found.message)

    def _run(self, rules: Iterable[Rule], trace: Trace) -> list[Symptom]:
        """A muted symptom explains nothing, so that it cannot hide another."""
        found = (symptom for rule in rules for symptom in rule(trace))
        return [symptom for symptom in found if not self._limits.mutes(symptom.kind, symptom.layer, self._prefix)]

    def _symptoms(self, trace: Trace) -> list[Symptom]:
        onset, self._losses.onset = self._losses.onset, None
        causes, broken = self._run(self._on_the_loop, trace), nonfinite.find(trace)
        has_figures = broken is None and not trace.report.facts.is_bare
        if has_figures:
            causes += self._run(self._on_the_setup, trace)
        is_explained = any(cause.kind == RUNNING_STATS and cause.since == trace.nonfinite_loss_at for cause in causes)
        symptoms = []
        if (broken or onset) and self._turns_nonfinite(onset.step if onset and not broken else trace.step):
            described = nonfinite.describe(trace, broken, onset, self._last_finite_step, self._has_flight_recorder)
            symptoms += [] if is_explained else [described]
        # While values are non-finite, no other figure means anything.
        if not has_figures:
            return causes + symptoms
        if not trace.report.overflowed:
            self._last_finite_step = trace.step
            # Another rank's incident may come in before an older sample, which says nothing of a recovery.
            if self._nonfinite_step is not None and self._nonfinite_step <= trace.step:
                self._nonfinite_step = None
        new = self._causes.new_among(self._run(self._on_figures, trace), trace.step, causes)
        if (leap := self._losses.latest_leap) and trace.step - leap.step <= _STEPS_AROUND_A_SPIKE:
            new = [loss_spike.added_to(symptom, leap) for symptom in new]
        symptoms += new
        return causes + symptoms + self._run(self._on_wiring, trace)
