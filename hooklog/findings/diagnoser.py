"""Run the rules on each sample. A new rule is a module of its own, and a name here."""

from collections.abc import Iterable
from dataclasses import replace

from hooklog.config import Thresholds
from hooklog.findings import loop, loss_spike, no_learning, nonfinite, stalled
from hooklog.findings.attention_collapse import AttentionCollapse
from hooklog.findings.causes import Causes
from hooklog.findings.collapse import OutputCollapse, copied_units
from hooklog.findings.dead_units import DeadUnits
from hooklog.findings.discarded_gradient import DiscardedGradient
from hooklog.findings.exploding_activations import ExplodingActivations
from hooklog.findings.exploding_gradients import ExplodingGradients
from hooklog.findings.input_scale import ConstantInput, InputScale
from hooklog.findings.loss_history import LossHistory
from hooklog.findings.parameters import NoGradient, NotUpdated
from hooklog.findings.replica_drift import replica_drift
from hooklog.findings.rising_rate import RisingRate
from hooklog.findings.router_collapse import RouterCollapse
from hooklog.findings.running_stats import KIND as RUNNING_STATS
from hooklog.findings.running_stats import RunningStats
from hooklog.findings.saturation import Saturation
from hooklog.findings.trace import Rule, Symptom, Trace
from hooklog.findings.underflow import Underflow
from hooklog.findings.vanishing_gradients import VanishingGradients
from hooklog.findings.wrong_loss import WrongLoss
from hooklog.findings.wrong_targets import KIND as WRONG_TARGETS
from hooklog.findings.wrong_targets import WrongTargets
from hooklog.findings.zero_gradient import ZeroGradient
from hooklog.schema.documents import Finding
from hooklog.stats.records import Report

# A rule is a function of a `Trace`, or a class of such, made from the thresholds, where it needs a memory.
# These name causes, need no figures, and so hold even among NaNs.
_RULES_ON_THE_LOOP = (
    *(WrongLoss, WrongTargets, loop.stale_gradient, loop.wrong_mode, loop.optimizer_reset),
    *(stalled.no_update, no_learning.nothing_trainable, no_learning.slow_warm_up),
)
# These name causes too.
_RULES_ON_THE_SETUP = (
    *(InputScale, ConstantInput, copied_units, Underflow, RunningStats, replica_drift, loop.unregistered_layers),
    *(stalled.RateAtZero, stalled.GradientsLost, stalled.UpdatesRoundAway, DiscardedGradient),
)
# One of their symptoms may follow from a cause, or from another.
_RULES_ON_FIGURES = (
    *(DeadUnits, Saturation, ExplodingActivations, OutputCollapse),
    *(ExplodingGradients, VanishingGradients, ZeroGradient, AttentionCollapse, RouterCollapse),
    no_learning.ConstantLoss,
)
# Each of their symptoms is a mistake in the code, and is given once.
_RULES_ON_WIRING = (NoGradient, NotUpdated)

# A finding this near a loss spike says more than the spike does.
_STEPS_AROUND_A_SPIKE = 100


class Diagnoser:
    """Turns one watcher's reports into findings, each given once."""

    def __init__(self, limits: Thresholds, has_flight_recorder: bool, prefix: str) -> None:
        self._limits, self._has_flight_recorder, self._prefix = limits, has_flight_recorder, prefix
        self._on_the_loop, self._on_the_setup, self._on_figures, self._on_wiring = map(
            self._made, (_RULES_ON_THE_LOOP, _RULES_ON_THE_SETUP, _RULES_ON_FIGURES, _RULES_ON_WIRING)
        )
        self._causes, self._losses, self._rate = Causes(), LossHistory(limits.loss_spike), RisingRate()
        self._fresh_starts: set[int] = set()
        """The steps at which the model began again from untrained weights."""
        self._nonfinite_step: int | None = None
        """The latest step known to be non-finite, unless a later one was finite."""
        self._last_finite_step: int | None = None
        self._last_sample: Trace | None = None
        self._reported: dict[tuple[str, str], int] = {}

    def _made(self, rules: Iterable[Rule | type]) -> list[Rule]:
        return [rule(self._limits) if isinstance(rule, type) else rule for rule in rules]

    def adopt(self, finding: Finding) -> Finding | None:
        """Take in one of the flight recorder's, and add what samples know. None if its cause has been reported."""
        is_muted = self.mutes(finding)
        if finding.kind == nonfinite.KIND:
            if not self._turns_nonfinite(finding.step) or is_muted:
                return None
            cause = self._last_sample and nonfinite.known_cause(self._last_sample, finding.layer)
            return replace(finding, message=f"{finding.message} {cause}") if cause else finding
        if is_muted:
            return None
        self._reported.setdefault((finding.kind, finding.layer), finding.step)
        is_new = self._causes.adopt(finding.kind, finding.layer, finding.step)
        return finding if is_new and self._nonfinite_step is None else None

    def _turns_nonfinite(self, step: int) -> bool:
        known = self._nonfinite_step
        self._nonfinite_step = step if known is None else max(known, step)
        return known is None

    def examine(self, report: Report) -> list[Finding]:
        facts, has_waited = report.facts, self.awaits_a_sample
        self._losses.add(report.scalars)
        self._note_fresh_starts(report)
        onset = self._losses.onset
        trace = Trace(report, onset and onset.step, self._losses.latest, self._fresh_starts, self._losses.plateau)
        if facts.is_interim:
            # A non-finite loss waits for one more snapshot, which may be a sample that can name a layer.
            return self._new(self._nonfinite(trace, None, causes=()) if has_waited else [], trace.step)
        self._losses.latest = None
        findings = self._new(self._symptoms(trace), trace.step) + self._spikes(is_last=facts.has_no_sample)
        self._last_sample = self._last_sample if facts.has_no_sample else trace
        return findings

    def _note_fresh_starts(self, report: Report) -> None:
        """A step's loss comes before its update, so a new optimizer cannot have sent it back to the start."""
        reset, steps = report.facts.evidence.reset, {self._losses.fresh_start}
        if reset is not None and reset.updates > 1 and self._losses.was_back_at_the_start(reset.step):
            steps.add(reset.step)
        if new := {step for step in steps if step is not None} - self._fresh_starts:
            self._fresh_starts |= new
            # A trained network's history is no measure of an untrained one.
            self._on_figures = self._made(_RULES_ON_FIGURES)

    def _spikes(self, is_last: bool) -> list[Finding]:
        """Each is a finding of its own here. The register lists the later ones with the first."""
        findings = []
        for spike in self._losses.take_spikes(is_last):
            found = loss_spike.describe(spike, self._has_flight_recorder)
            if not (self.explains_spike(spike.step) or self.mutes(found)):
                findings.append(Finding(found.kind, found.layer, spike.began, found.message))
        return findings

    def explains_spike(self, step: int) -> bool:
        is_near = any(found and abs(found - step) <= _STEPS_AROUND_A_SPIKE for found in self._reported.values())
        return is_near or step in self._fresh_starts

    @property
    def awaits_a_sample(self) -> bool:
        """The loss has turned non-finite, and the next snapshot may name a layer."""
        return self._losses.onset is not None

    def mutes(self, found: Symptom | Finding) -> bool:
        return self._limits.mutes(found.kind, found.layer, self._prefix)

    def _new(self, symptoms: list[Symptom], now: int) -> list[Finding]:
        findings = []
        for found in symptoms:
            if (found.kind, found.layer) not in self._reported and not self.mutes(found):
                step = self._reported[found.kind, found.layer] = now if found.since is None else found.since
                findings.append(Finding(found.kind, found.layer, step, found.message))
        return findings

    def _run(self, rules: Iterable[Rule], trace: Trace) -> list[Symptom]:
        """A muted symptom explains nothing, so that it cannot hide another."""
        return [symptom for rule in rules for symptom in rule(trace) if not self.mutes(symptom)]

    def _nonfinite(self, trace: Trace, broken: nonfinite.Birth | None, causes: Iterable[Symptom]) -> list[Symptom]:
        onset, self._losses.onset = self._losses.onset, None
        if not ((broken or onset) and self._turns_nonfinite(onset.step if onset and not broken else trace.step)):
            return []
        explaining = (RUNNING_STATS, WRONG_TARGETS) if onset else (RUNNING_STATS,)
        if any(cause.kind in explaining and cause.since == trace.nonfinite_loss_at for cause in causes):
            return []
        sample = self._last_sample or trace
        return [nonfinite.describe(trace, sample, broken, onset, self._last_finite_step, self._has_flight_recorder)]

    def _symptoms(self, trace: Trace) -> list[Symptom]:
        causes, broken = self._run(self._on_the_loop, trace), nonfinite.find(trace)
        has_figures = broken is None and not trace.report.facts.has_no_sample
        if has_figures:
            causes += self._run(self._on_the_setup, trace)
        symptoms = self._nonfinite(trace, broken, causes)
        # While values are non-finite, no other figure means anything.
        if not has_figures:
            return causes + symptoms
        if not trace.report.overflowed:
            self._last_finite_step = trace.step
            # Another rank's incident may come in before an older sample, which says nothing of a recovery.
            if self._nonfinite_step is not None and self._nonfinite_step <= trace.step:
                self._nonfinite_step = None
        new = self._causes.new_among(self._run(self._on_figures, trace), trace.step, causes)
        self._rate.follow(trace)
        new = list(map(self._rate.added_to, new))
        if (leap := self._losses.latest_leap) and trace.step - leap.step <= _STEPS_AROUND_A_SPIKE:
            new = [loss_spike.added_to(symptom, leap) for symptom in new]
        return causes + symptoms + new + self._run(self._on_wiring, trace)
