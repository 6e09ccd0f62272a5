"""The gradient fades before it reaches the first layers.

Every figure here is a share of the step's largest gradient, because all of them shrink as a model converges.
"""

import math
from collections.abc import Iterator
from itertools import pairwise, takewhile

from hooklog.config import Thresholds
from hooklog.findings.origins import Origin, origin_of_change
from hooklog.findings.trace import Recent, Symptom, Trace, is_inside
from hooklog.stats.summary import Summary

KIND = "vanishing_gradient"
_ADVICE = "Try residual connections, normalisation, a larger initialisation or an activation that does not saturate."

# This far beyond the threshold, one sample is enough.
_BEYOND_DOUBT = 100.0
# The gradient of one branch comes and goes with the batch, so it must fall this many times further than the trunk's.
_FURTHER_IN_A_BRANCH = 10
# A gradient that keeps less than this share across one layer is cut there, and does not fade layer by layer.
_CUT = 0.01


class VanishingGradients:
    """Holds each layer's share of the gradient against its own history, and the first layers' against the rest."""

    def __init__(self, limits: Thresholds) -> None:
        self._factor = limits.vanishing_gradient
        self._recent = Recent()
        self._began_at_zero: set[str] = set()
        """Behind a zero-initialised layer the gradient starts from nothing, and may stay faint through a warm-up."""

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        largest, names = trace.largest_gradient, trace.graded_names
        if not largest:
            return
        shares = {name: gradient / largest for name, gradient in zip(names, trace.gradients) if gradient}
        if len(shares) < len(names):
            zero = (name for name in names if name not in shares and name not in self._began_at_zero)
            self._began_at_zero.update(name for name in zero if not self._recent.of(name))
        symptom = self._against_history(trace, shares) or self._across_depth(trace, shares)
        if symptom is None:
            self._recent.add(shares)
        else:
            yield symptom

    def _against_history(self, trace: Trace, shares: dict[str, float]) -> Symptom | None:
        latest, least = self._recent.latest, math.sqrt(self._factor)
        # No share exceeds 1, so only a small one can have fallen far.
        if not latest or min(shares.values()) * least >= 1:
            return None
        falls = {
            name: min(self._recent.of(name)) / share
            for name, share in shares.items()
            if share * least < latest.get(name, 0.0) and not _is_an_expert(trace, name)
        }
        reaches_the_start = falls.get(next(iter(shares)), 0.0) >= least
        if not reaches_the_start and max(falls.values(), default=0.0) < _FURTHER_IN_A_BRANCH * least:
            return None
        steep = math.sqrt(max(falls.values()))
        row = trace.row(next(name for name in reversed(falls) if falls[name] >= steep))
        layer, place = origin_of_change(trace, row, 1 / falls[row.name])
        return Symptom(
            KIND,
            layer,
            row.position,
            f"The gradient at {row.name} has fallen to {row.gradient:.3g}, which beside later layers' is "
            f"{falls[row.name]:,.0f} times less than lately. It is lost {place}. {_ADVICE}",
            tentative=not reaches_the_start or falls[row.name] < _BEYOND_DOUBT * least,
        )

    def _across_depth(self, trace: Trace, shares: dict[str, float]) -> Symptom | None:
        """Only the first layers count: a residual branch may be faint while the trunk before it is fine."""
        summaries, names = trace.summaries, list(shares)
        count = next(
            index
            for index, (name, share) in enumerate(shares.items())
            if share * _size(summaries.get(name)) * self._factor >= 1
        )
        faint = [name for name in names[:count] if name not in self._began_at_zero]
        if not faint or _is_an_adapter(trace, faint):
            return None
        first = trace.row(faint[0])
        origin = _steepest_drop(trace, names[: count + 2], shares)
        layer, place = origin or Origin(trace.name_of(first), "layer by layer")
        return Symptom(
            KIND,
            layer,
            first.position,
            f"Going back, the gradient shrinks from {trace.largest_gradient:.3g} to {first.gradient:.3g} at "
            f"{first.name}, {place}. Layers up to {faint[-1]} hardly learn. {_ADVICE}",
            tentative=shares[first.name] * self._factor * _BEYOND_DOUBT > 1,
        )


def _size(summary: Summary | None) -> float:
    """Large values that are normalised later rightly have small gradients."""
    return summary.std if summary is not None and summary.std > 1 else 1.0


def _is_an_expert(trace: Trace, name: str) -> bool:
    """A router may turn an expert down. Experts are the members of a list or dict that do not feed one another."""
    consumers = trace.evidence.consumers
    for container in (container for container in trace.evidence.containers if is_inside(name, container)):
        inside = (other for other in consumers if is_inside(other, container))
        member_of = {other: other[len(container) + 1 :].partition(".")[0].partition(":")[0] for other in inside}
        are_apart = all(member_of.get(fed, own) == own for other, own in member_of.items() for fed in consumers[other])
        if are_apart and len(set(member_of.values())) > 1:
            return True
    return False


def _is_an_adapter(trace: Trace, faint: list[str]) -> bool:
    """On a frozen trunk, the first layer with a gradient may be a side branch that starts near zero."""
    outputs = trace.report.facts.outputs
    frozen = takewhile(lambda name: name != trace.graded_names[0], outputs)
    if not any(outputs[name].layer.name in trace.weighted for name in frozen):
        return False
    return len({outputs[name].layer.name for name in faint} & trace.weighted) <= 1


def _steepest_drop(trace: Trace, names: list[str], shares: dict[str, float]) -> Origin | None:
    """Where the trunk's gradient is cut at once, if it is."""
    steepest, ratio, before = names[0], 1.0, 0.0
    for name, following in pairwise(names):
        if shares[name] > before:
            before = shares[name]
        if before < ratio * shares[following]:
            steepest, ratio = name, before / shares[following]
    return origin_of_change(trace, trace.row(steepest), ratio) if ratio < _CUT else None
