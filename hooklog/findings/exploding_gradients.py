"""A gradient is far larger than it used to be, or than at the layers after it."""

from collections.abc import Iterator
from itertools import takewhile

from hooklog.config import Thresholds
from hooklog.findings.origins import origin_of_change
from hooklog.findings.trace import SAMPLES_TO_SETTLE, LayerRow, Recent, Symptom, Trace, is_normalisation

KIND = "exploding_gradient"
ADVICE = "Try gradient clipping or a lower learning rate, and check that batch."

# A gradient within this factor of those after it stands out from nothing.
_LEAST_RISE = 1.5
# Once a layer's history is known, its gradient need stand only this share of the threshold above later layers'.
_SHARE_IF_SETTLED = 0.25
# A gradient that is this many times another stands alone.
_FAR = 10
# A parameter's gradient that is within this factor of the largest so far is nothing new.
_NOTHING_NEW = 3
# From here up, a factor is written without decimals.
_ROUND_FROM = 10
# Half the pull of a batch that a classifier gets all wrong.
_ORDINARY_PULL = 0.7


def is_loss_spike(pull: float, recent: float, largest: float, factor: float) -> bool:
    """Late in training a hard batch pulls many times harder than the last, yet no harder than the first did."""
    return 0 < factor * recent <= pull and pull > 2 * max(largest, _ORDINARY_PULL)


class ExplodingGradients:
    """Looks for a leap at the loss, at one layer, through the depth and in one parameter, in that order."""

    def __init__(self, limits: Thresholds) -> None:
        self._factor = limits.exploding_gradient
        self._rises, self._pulls, self._parameters = Recent(), Recent(), Recent()
        self._largest_pull = self._largest_at_head = self._largest_of_parameters = 0.0

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        rises, largest = _rises(trace), max(trace.parameter_gradients.values(), default=0.0)
        symptom = (
            self._from_the_loss(trace)
            or self._at_one_layer(trace, rises)
            or self._across_depth(trace)
            or self._in_a_parameter(trace, largest)
        )
        if symptom is not None:
            yield symptom
            return
        self._rises.add(rises)
        self._parameters.add(trace.parameter_gradients)
        self._largest_of_parameters = max(self._largest_of_parameters, largest)
        if trace.head is not None:
            self._pulls.add({trace.head.name: trace.pull})
            self._largest_pull = max(self._largest_pull, trace.pull)
            self._largest_at_head = max(self._largest_at_head, trace.gradients[-1])

    def _from_the_loss(self, trace: Trace) -> Symptom | None:
        if (head := trace.head) is None:
            return None
        recent = max(self._pulls.of(head.name), default=0.0)
        if not is_loss_spike(trace.pull, recent, self._largest_pull, self._factor):
            return None
        layer = trace.name_of(head)
        place = f"in the loss or other code after {layer}"
        message = f"Its gradient is {head.gradient:.3g}, {trace.pull / recent:,.0f} times the most lately."
        return Symptom(KIND, layer, head.position, f"{message} It grows {place}. {ADVICE}")

    def _at_one_layer(self, trace: Trace, rises: dict[str, float]) -> Symptom | None:
        if max(rises.values(), default=0.0) < _LEAST_RISE:
            return None
        for name, rise in rises.items():
            if rise >= _LEAST_RISE and self._is_unusual(trace, row := trace.row(name), rises):
                layer, place = origin_of_change(trace, row, rise)
                history = self._rises.of(row.name)
                past = f"where {max(history):.2g} times was the most lately" if history else "from the first sample"
                times = f"{rise:,.0f}" if rise >= _ROUND_FROM else f"{rise:.1f}"
                message = f"The gradient at {row.name} is {row.gradient:.3g}, {times} times any later layer's"
                message = f"{message}, {past}. It grows {place}. {ADVICE}"
                # A normalisation multiplies the gradient of a token that begins at zero, until an update moves it.
                may_pass = not history and (fed := trace.consumer_of(row)) is not None and is_normalisation(fed.layer)
                return Symptom(KIND, layer, row.position, message, tentative=may_pass, sudden=bool(history))
        return None

    def _is_unusual(self, trace: Trace, row: LayerRow, rises: dict[str, float]) -> bool:
        gradient, rise, history = row.gradient or 0.0, rises[row.name], self._rises.of(row.name)
        if history:
            # A faint second head at the end makes all else rise above it, so the gradient itself must be large too.
            if gradient < _LEAST_RISE * self._largest_at_head or rise < self._factor * max(history):
                return False
            # Faint layers catch up many times over in early training, but together.
            floor = _SHARE_IF_SETTLED if len(history) >= SAMPLES_TO_SETTLE else 1.0
            return rise >= self._factor * floor or self._rose_alone(row, rises)
        # A normalisation that scales small values up rightly scales their gradient up.
        consumer = trace.consumer_of(row)
        scaled = 1.0 if consumer is None else _size(consumer) / _size(row)
        return gradient > 1 and rise >= self._factor * max(1.0, scaled)

    def _rose_alone(self, row: LayerRow, rises: dict[str, float]) -> bool:
        """Whether the layer had a gradient before, and every later layer's is about as it was."""
        before, later = self._rises.latest, takewhile(lambda name: name != row.name, rises)
        if not before.get(row.name):
            return False
        return all(rises[name] <= self._factor / _FAR * before.get(name, 0.0) for name in later)

    def _across_depth(self, trace: Trace) -> Symptom | None:
        if trace.head is None or not trace.gradients[-1]:
            return None
        # A network that makes large outputs of small inputs has as large a gain on the way back.
        at_head = max(trace.gradients[-1], self._largest_at_head) * max(1.0, _size(trace.head))
        least = max(1.0, self._factor**2 * at_head)
        if trace.largest_gradient < least:
            return None
        row = max(trace.graded, key=lambda row: (row.gradient or 0.0) * min(1.0, _size(row)))
        if (row.gradient or 0.0) * min(1.0, _size(row)) < least:
            return None
        return Symptom(
            KIND,
            trace.name_of(row),
            row.position,
            f"Going back, the gradient grows layer by layer from {trace.gradients[-1]:.3g} at the last to "
            f"{row.gradient:.3g} here. Try residual connections, a smaller initialisation or gradient clipping.",
        )

    def _in_a_parameter(self, trace: Trace, norm: float) -> Symptom | None:
        """No output's gradient shows a blow-up within the first layer, such as a recurrence's."""
        if norm <= _NOTHING_NEW * self._largest_of_parameters:
            return None
        norms, parameters = trace.parameter_gradients, trace.report.facts.parameters
        name = max(norms, key=norms.__getitem__)
        layer, history = parameters[name].layer, self._parameters.of(name)
        others = max((other for key, other in norms.items() if parameters[key].layer != layer), default=0.0)
        if history:
            is_unusual = 0 < self._factor * max(history) <= norm and norm >= _FAR * others
            past = f"against at most {max(history):.3g} lately"
        else:
            is_unusual = 0 < self._factor**2 * others <= norm and norm > self._factor**2
            past = f"and no other layer's exceeds {others:.3g}"
        message = f"The gradient of {name} is {norm:.3g}, {past}. {ADVICE}"
        return Symptom(KIND, layer, trace.position_of(layer), message) if is_unusual else None


def _rises(trace: Trace) -> dict[str, float]:
    """How far each gradient stands above all later ones, last first. That holds still while a model converges."""
    rises, later = {}, 0.0
    for name, own in zip(reversed(trace.graded_names), reversed(trace.gradients)):
        if later:
            rises[name] = own / later
        if own > later:
            later = own
    return rises


def _size(row: LayerRow) -> float:
    return row.summary.rms if row.summary is not None and row.summary.rms > 0 else 1.0
