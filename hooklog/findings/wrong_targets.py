"""Class targets that teach nothing, or the wrong thing: all ignored, shifted wrongly, padded, or never ending."""

import math
from collections.abc import Iterator

from hooklog.config import Thresholds
from hooklog.findings.streaks import Persistence
from hooklog.findings.trace import LOSS, Symptom, Trace
from hooklog.stats.batch import LossCall
from hooklog.stats.class_targets import Agreement, Sequences

KIND = "wrong_targets"

# Fewer targets may agree with the tokens by chance, or be mostly one class.
_LEAST_TARGETS = 32
# Text that is this repetitive agrees with itself at any distance.
_BY_CHANCE = 0.5
# Next-token targets agree with the next token, but for a few at the joins of packed texts.
_NEARLY_ALL = 0.9
# A model that is shown its targets learns to copy them, and loses this factor of its loss within so many steps.
_COPIES, _STEPS_TO_COPY = 10, 300
# Padding fills the loss from this share of the targets, where this share of that token stands in the rows' ends.
_FILLS, _ONLY_AT_THE_ENDS = 0.5, 0.95
# A few texts may have been cut off just before their end.
_LEAST_ENDS = 6


class WrongTargets:
    """Reads the counts over each loss's class targets."""

    def __init__(self, limits: Thresholds) -> None:
        self._patience, self._all_ignored = limits.patience, Persistence()
        self._has_had_targets = self._has_had_next_tokens = self._has_taught_an_end = False
        self._first: tuple[int, float] | None = None
        """The first sample's step and loss."""
        self._ends_ignored = 0
        self._standing: list[Symptom] = []
        """As of the last sample that read a loss's arguments."""

    def __call__(self, trace: Trace) -> list[Symptom]:
        if trace.batch.loss_calls:
            self._standing = list(self._symptoms(trace))
        return self._standing

    def _symptoms(self, trace: Trace) -> Iterator[Symptom]:
        calls = [call for call in trace.batch.loss_calls if call.classes is not None]
        if not calls:
            return
        if self._first is None and trace.loss is not None:
            self._first = trace.step, trace.loss
        sequences = [(call, found) for call in calls if call.classes and (found := call.classes.sequences)]
        self._has_had_next_tokens |= any(_may_be_meant(found.ahead[1], found) for _, found in sequences)
        if ignored := self._ignored(trace, calls):
            yield ignored
        elif message := self._shifted(trace, sequences) or _padded(calls) or self._endless(trace, sequences):
            yield Symptom(KIND, LOSS, -1, message, upsets=False)

    def _ignored(self, trace: Trace, calls: list[LossCall]) -> Symptom | None:
        """One batch may be all prompt, and one head may lack labels. That is a finding only if it makes a NaN."""
        empty = [call for call in calls if call.classes and call.classes.size and not call.classes.counted]
        self._has_had_targets |= len(empty) < len(trace.batch.loss_calls)
        streak = self._all_ignored.advance(trace.step, not self._has_had_targets)
        is_nan = math.isnan(trace.loss or 0.0) and trace.has_finite_outputs
        if not (empty and (is_nan or (streak and streak.has_lasted(self._patience + 1)))):
            return None
        call = empty[0]
        outcome = "Their mean is 0/0, so the loss is NaN" if is_nan else f"So it has been in {streak}"
        message = (
            f"At step {trace.step} every target of {call} is its ignore_index, {call.settings['ignore_index']}. "
            f"{outcome}, and nothing is learnt from them. Look at how the labels are masked: truncation may have cut "
            "off every completion, or the marker of the response may never match."
        )
        return Symptom(KIND, LOSS, -1, message, trace.nonfinite_loss_at if is_nan else streak and streak.since)

    def _shifted(self, trace: Trace, sequences: list[tuple[LossCall, Sequences]]) -> str:
        """Heads for further tokens come with one for the next, or with one for a still later token."""
        has_later_heads = any(_may_be_meant(ahead, found) for _, found in sequences for ahead in found.ahead[3:])
        for call, found in () if self._has_had_next_tokens or has_later_heads else sequences:
            own, _, second = found.ahead[:3]
            if _is_sure(second, _NEARLY_ALL) and not _drops_first_outputs(trace):
                return (
                    f"{second.same:,} of {second.compared:,} targets of {call} are the token two places on, so the "
                    "labels are shifted twice. Shift them once: transformers' models do so themselves, and take "
                    "labels=input_ids."
                )
            if _is_sure(own, 1) and self._can_copy(trace, found.shape):
                return (
                    f"All {own.compared:,} targets of {call} are the token that the model was given in the same "
                    "place, so the labels are not shifted, and it need only copy its input. Hold the output at each "
                    "place against the next token."
                )
        return ""

    def _can_copy(self, trace: Trace, shape: tuple[int, ...]) -> bool:
        """An autoencoder has such targets by right. Its tokens pass through a layer that has no place for each."""
        length, count = shape[1], math.prod(shape)
        outputs = (trace.report.facts.outputs[name] for name in trace.graded_names)
        if all(length in output.shape[:-1] or count in output.shape[:-1] for output in outputs):
            return bool(trace.graded_names)
        step, loss = self._first or (trace.step, 0.0)
        return trace.step - step <= _STEPS_TO_COPY and _COPIES * (trace.loss or math.inf) < loss

    def _endless(self, trace: Trace, sequences: list[tuple[LossCall, Sequences]]) -> str:
        self._has_taught_an_end |= any(found.ends_taught for _, found in sequences)
        for call, found in sequences:
            if found.ends_ignored and found.ahead[1].share >= _NEARLY_ALL:
                self._ends_ignored += found.ends_ignored
                if self._ends_ignored >= _LEAST_ENDS and not self._has_taught_an_end:
                    return (
                        f"The end-of-text token has been no target of {call} in any sample up to step {trace.step}. "
                        f"In {self._ends_ignored:,} rows it follows the last target and is ignored, so the model will "
                        "not learn to stop. If the pad token is the end-of-text token, give padding a token of its "
                        "own, or mask the labels by the attention mask."
                    )
        return ""


def _may_be_meant(agreement: Agreement, found: Sequences) -> bool:
    """Text with long runs, such as indentation, half agrees at every distance, and wholly only at the true one."""
    return agreement.share >= max(_BY_CHANCE, _NEARLY_ALL * found.ahead[2].share)


def _is_sure(agreement: Agreement, share: float) -> bool:
    return agreement.compared >= _LEAST_TARGETS and agreement.share >= share


def _drops_first_outputs(trace: Trace) -> bool:
    """Then the first target belongs to a later place, and is rightly further on."""
    return any(operation.start for graph in trace.evidence.before_the_loss for operation in graph)


def _padded(calls: list[LossCall]) -> str:
    for call in calls:
        if (classes := call.classes) is None or classes.sequences is None or call.may_mask:
            continue
        padding = classes.sequences.padding
        if padding >= max(_LEAST_TARGETS, _FILLS * classes.counted, _ONLY_AT_THE_ENDS * classes.commonest_count):
            return (
                f"{padding / classes.counted:.0%} of the {classes.counted:,} targets of {call} are token "
                f"{classes.commonest}, in runs that fill the rows up to one length. So padding fills the loss, which "
                f"will look better than it is. Set those labels to {call.settings['ignore_index']}."
            )
    return ""
