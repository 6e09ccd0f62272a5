"""The gradient fades before it reaches the first layers.

Every figure here is a share of the step's largest gradient, because all of them shrink as a model converges.
"""

from collections.abc import Iterator

from hooklog.config import Thresholds
from hooklog.findings.origins import Origin, origin_of_change
from hooklog.findings.trace import Recent, Row, Symptom, Trace

KIND = "vanishing_gradient"
_ADVICE = "Try residual connections, normalisation, a larger initialisation or an activation that does not saturate."

# This far beyond the threshold, one sample is enough.
_BEYOND_DOUBT = 100.0


class VanishingGradients:
    def __init__(self, limits: Thresholds) -> None:
        self._factor = limits.vanishing_gradient
        self._recent = Recent()
        self._began_at_zero: set[str] = set()
        """Behind a zero-initialised layer the gradient starts from nothing, and may stay faint through a warm-up."""

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        largest = max(trace.gradients, default=0.0)
        if not largest:
            return
        shares = {row.name: gradient / largest for row, gradient in zip(trace.graded, trace.gradients) if gradient}
        if len(shares) < len(trace.graded):
            zero = (row.name for row in trace.graded if not row.gradient)
            self._began_at_zero.update(name for name in zero if not self._recent.of(name))
        rows = [row for row in trace.graded if row.name in shares]
        symptom = self._against_history(trace, rows, shares) or self._across_depth(trace, rows, shares)
        if symptom is None:
            self._recent.add(shares)
        else:
            yield symptom

    def _against_history(self, trace: Trace, rows: list[Row], shares: dict[str, float]) -> Symptom | None:
        latest, least = self._recent.latest, self._factor**0.5
        falls = {
            row.name: min(self._recent.of(row.name)) / shares[row.name]
            for row in rows
            if shares[row.name] * least < latest.get(row.name, 0.0) and "expert" not in row.name.lower()
        }
        reaches_the_start = falls.get(rows[0].name, 0.0) >= least
        # The gradient of one branch comes and goes with the batch far more than the trunk's does.
        if not reaches_the_start and max(falls.values(), default=0.0) < 10 * least:
            return None
        row = next(row for row in reversed(rows) if falls.get(row.name, 0.0) >= max(falls.values()) ** 0.5)
        layer, place = origin_of_change(trace, row, 1 / falls[row.name])
        return Symptom(
            KIND,
            layer,
            row.position,
            f"The gradient at {row.name} has fallen to {row.gradient:.3g}, which beside later layers' is "
            f"{falls[row.name]:,.0f} times less than lately. It is lost {place}. {_ADVICE}",
            tentative=not reaches_the_start or falls[row.name] < _BEYOND_DOUBT * least,
        )

    def _across_depth(self, trace: Trace, rows: list[Row], shares: dict[str, float]) -> Symptom | None:
        """Only the first layers count: a residual branch may be faint while the trunk before it is fine."""
        count = next(index for index, row in enumerate(rows) if shares[row.name] * _size(row) * self._factor >= 1)
        faint = [row for row in rows[:count] if row.name not in self._began_at_zero]
        if not faint or _is_an_adapter(trace, faint):
            return None
        first, last = faint[0], faint[-1]
        layer, place = _steepest_drop(trace, rows[: count + 2]) or Origin(trace.name_of(first), "layer by layer")
        return Symptom(
            KIND,
            layer,
            first.position,
            f"Going back, the gradient shrinks from {max(trace.gradients):.3g} to {first.gradient:.3g} at "
            f"{first.name}, {place}. Layers up to {last.name} hardly learn. {_ADVICE}",
            tentative=shares[first.name] * self._factor * _BEYOND_DOUBT > 1,
        )


def _size(row: Row) -> float:
    """Large values that are normalised later rightly have small gradients."""
    return max(1.0, row.summary.std) if row.summary is not None else 1.0


def _is_an_adapter(trace: Trace, faint: list[Row]) -> bool:
    """On a frozen trunk, the first layer with a gradient may be a side branch that starts near zero."""
    frozen = any(row.layer.name in trace.weighted for row in trace.rows[: trace.graded[0].position])
    return frozen and len({row.layer.name for row in faint} & trace.weighted) <= 1


def _steepest_drop(trace: Trace, rows: list[Row]) -> Origin | None:
    """Where the trunk's gradient is cut at once, if it is."""
    gradients = [row.gradient or 0.0 for row in rows]
    drops = [max(gradients[: index + 1]) / gradients[index + 1] for index in range(len(rows) - 1)]
    index = min(range(len(drops)), key=drops.__getitem__)
    return origin_of_change(trace, rows[index], drops[index]) if drops[index] < 0.01 else None
