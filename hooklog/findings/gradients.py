"""Rules on the size of gradients, across depth and against each layer's own history."""

from collections.abc import Iterator

from hooklog.config import Thresholds
from hooklog.findings.origins import gradient_origin
from hooklog.findings.trace import History, Row, Symptom, Trace

_CLIP = "Try gradient clipping or a lower learning rate, and check that batch."
_HELP_FLOW = "Try residual connections, normalisation, a larger initialisation or an activation that does not saturate."


def explosion(trace: Trace, limits: Thresholds) -> Iterator[Symptom]:
    factor, rows = limits.exploding_gradient, trace.graded
    # A hard batch late in training is many times the recent ones, yet no more than the run has seen.
    if trace.largest_gradient > 2 * trace.past.largest_gradient:
        growths = [_growth(row.gradient, row.history) for row in rows]
        if max(growths, default=0.0) >= factor:
            last = max(index for index, growth in enumerate(growths) if growth >= max(growths) ** 0.5)
            row = rows[last]
            layer, place = _origin(trace, rows, last)
            message = (
                f"The gradient at {row.name} is {row.gradient:.3g}, against at most {max(row.history.gradients):.3g} "
                f"lately. It first grows {place}. {_CLIP}"
            )
            yield Symptom("exploding_gradient", layer, row.position, message)
            return
    top = next((row.gradient for row in reversed(rows) if row.gradient), None)
    if top is not None and trace.largest_gradient >= 10 * factor * top:
        last = max(
            index for index, row in enumerate(rows) if (row.gradient or 0.0) >= (trace.largest_gradient * top) ** 0.5
        )
        row = max(rows, key=lambda row: row.gradient or 0.0)
        layer, place = (
            _origin(trace, rows, last) if _is_step(rows, last, factor**0.5) else (trace.name_of(row), "layer by layer")
        )
        message = (
            f"Going back, the gradient grows from {top:.3g} at the last layer to {row.gradient:.3g} at {row.name}, "
            f"{place}. Try a smaller initialisation, normalisation or gradient clipping."
        )
        yield Symptom("exploding_gradient", layer, row.position, message)
        return
    for name, norm in reversed(trace.parameter_gradients.items()):
        history = trace.past.parameters.get(name)
        if (
            history is not None
            and norm > 2 * trace.past.largest_parameter_gradient
            and _growth(norm, history) >= factor
        ):
            layer = trace.report.facts.parameters[name].layer
            message = (
                f"The gradient of {name} is {norm:.3g}, against at most {max(history.gradients):.3g} lately. {_CLIP}"
            )
            yield Symptom("exploding_gradient", layer, trace.position_of(layer), message)
            return


def _growth(norm: float | None, history: History) -> float:
    recent = max(history.gradients, default=0.0)
    is_waking = history.began_at_zero and len(history.gradients) < 4
    return (norm or 0.0) / recent if recent and not is_waking else 0.0


def vanishing(trace: Trace, limits: Thresholds) -> Iterator[Symptom]:
    """Everything is relative to the step's largest gradient: all of them shrink as a model converges."""
    factor, largest = limits.vanishing_gradient, trace.largest_gradient
    rows = [row for row in trace.graded if not row.history.began_at_zero and (row.gradient or row.history.gradients)]
    if not largest or not rows:
        return
    fallen = [
        index
        for index, row in enumerate(rows)
        if row.history.shares and 0 < (row.gradient or 0.0) * factor < min(row.history.shares) * largest
    ]
    if fallen:
        row = rows[fallen[-1]]
        layer, place = _origin(trace, rows, fallen[-1])
        message = (
            f"The gradient at {row.name} has fallen to {row.gradient:.3g} from at least "
            f"{min(row.history.gradients):.3g} lately, while later layers' have not. It is lost {place}. {_HELP_FLOW}"
        )
        yield Symptom("vanishing_gradient", layer, row.position, message)
        return
    # Only the first layers count: a residual branch may be faint while the trunk before it is fine.
    last = next((index for index, row in enumerate(rows) if (row.gradient or 0.0) * factor >= largest), len(rows)) - 1
    if last >= 0:
        first = rows[0]
        layer, place = (
            _origin(trace, rows, last)
            if _is_step(rows, last, factor**0.5)
            else (trace.name_of(first), "layer by layer")
        )
        message = (
            f"Going back, the gradient shrinks from {largest:.3g} to {first.gradient:.3g} at {first.name}, {place}. "
            f"Layers up to {rows[last].name} hardly learn. {_HELP_FLOW}"
        )
        yield Symptom("vanishing_gradient", layer, first.position, message)


def _is_step(rows: list[Row], index: int, factor: float) -> bool:
    """Whether the gradient changes by this factor from one row to the next."""
    return index + 1 < len(rows) and _differ(rows[index].gradient, rows[index + 1].gradient, factor)


def _differ(first: float | None, second: float | None, factor: float) -> bool:
    return first is not None and second is not None and max(first, second) > factor * min(first, second)


def _origin(trace: Trace, rows: list[Row], last: int) -> tuple[str, str]:
    row = rows[last]
    after = next(
        (
            later
            for later in trace.rows[row.position + 1 :]
            if later.gradient is not None and later.output.layer is not row.output.layer
        ),
        None,
    )
    if after is None:
        return gradient_origin(trace.name_of(row), None)
    given, made = (None if side.summary is None else side.summary.std for side in (row, after))
    return gradient_origin(trace.name_of(row), (trace.name_of(after), after.output.layer), _differ(given, made, 30))
