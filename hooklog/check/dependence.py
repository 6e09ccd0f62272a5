"""The experiment behind every leak: vary a part of the input, and see whether another part of the output moves.

An output also moves by rounding, and when an expert that is full drops a token. So a gradient has to confirm the
dependence: it is exactly zero in both those cases.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hooklog.check import places
from hooklog.check.replay import Crossing, Pass
from hooklog.check.results import CannotRunError, Result, not_decided, passed
from hooklog.check.subject import Source, Subject

# As shares of the output's size. A change below the first is float32's rounding, and needs no second look.
_NO_CHANGE = 1e-6
# A change within this many roundings that has no gradient was rounding.
_ROUNDINGS = 16
# As a share of the whole gradient. A Fourier transform or a maximum that cancels leaves less than this in float32.
_LEAST_GRADIENT = 1e-4
# Of each tensor that passes between layers, this many values are compared.
_MOST_COMPARED = 4096


class Leak(NamedTuple):
    """A dependence that a gradient has confirmed."""

    change: Tensor
    """Of the protected outputs, with zeros elsewhere."""
    gradient: Tensor
    """Of that change, at the source."""


class Culprit(NamedTuple):
    """The first layer to show a leak."""

    layer: str
    module: nn.Module
    input_shape: tuple[int, ...]
    has_summary: bool = False
    """Some layer is given one vector for a whole sequence, and the leak is in it."""


class Dependence:
    """One experiment. `varied` is a flag that broadcasts to the source."""

    def __init__(self, subject: Subject, source: Source, varied: Tensor, other: Callable[[Tensor], Tensor]) -> None:
        """`other` makes values to mix into the source's. Half of each stays within what the model can take."""
        self._subject, self._source, self._varied, self._other = subject, source, varied, other
        self._graded = subject.graded

    def _vary(self, values: Tensor) -> Tensor:
        return torch.where(self._varied.to(values.device), (values + self._other(values)) / 2, values)

    def test(self, readings: list[Tensor]) -> Leak | Result:
        """Each reading flags the graded outputs that must not move. One that holds is enough to pass."""
        subject = self._subject
        before = self._graded.take(subject.base)
        difference = self._graded.take(subject.replay.run(**self._source.options(self._vary)))
        if difference.shape != before.shape or difference.isnan().any():
            raise CannotRunError("the model does not take the varied input")
        # A logit that a mask has set to -inf stays there. Logits are large, so few copies of them are made.
        difference = difference.to(torch.float32, copy=True).sub_(before).nan_to_num_(0.0, 0.0, 0.0)
        readings = [reading.to(difference.device) for reading in readings]
        share = min(_largest(difference * reading) for reading in readings) / _typical(before)
        if share <= _NO_CHANGE:
            return passed()
        leaks = []
        for change in (difference * reading for reading in readings[:2]):
            leaks.append(Leak(change, self._gradient(change)))
            if (strength := self._strength(leaks[-1].gradient)) <= max(_LEAST_GRADIENT, subject.base.rounding):
                if strength > subject.base.rounding / _ROUNDINGS + _NO_CHANGE:
                    return not_decided("the dependence is too faint to tell from rounding")
                if share <= _ROUNDINGS * subject.base.rounding:
                    return passed()
                return not_decided("outputs move only through a discrete choice, as under experts with a capacity")
        return leaks[0]

    def _strength(self, gradient: Tensor) -> float:
        whole = float(gradient.norm())
        return float((gradient * self._varied).norm()) / whole if whole else 0.0

    def _gradient(self, change: Tensor) -> Tensor:
        leaves: list[Tensor] = []
        gradients: list[Tensor | None] = []

        def as_leaf(values: Tensor) -> Tensor:
            leaves.append(values.detach().requires_grad_())
            return leaves[-1].clone()

        def differentiate(made: Pass) -> None:
            if (graded := self._graded.take(made)).requires_grad:
                direction = (change / _largest(change)).to(graded.dtype)
                gradients.extend(torch.autograd.grad(graded, leaves[-1], direction, allow_unused=True))

        self._subject.replay.run(**self._source.options(as_leaf), then=differentiate)
        if not gradients or gradients[0] is None or not gradients[0].isfinite().all():
            raise CannotRunError("an output moves, and no gradient reaches the input to confirm it")
        return gradients[0].cpu().double()

    def first_layer(self, chosen: Tensor) -> Culprit:
        """`chosen` flags an example, or positions of one."""
        replay = self._subject.replay
        search = _Search(chosen, max(10 * _NO_CHANGE, self._subject.base.rounding / 4))
        replay.run(on_crossing=search.note)
        replay.run(**self._source.options(self._vary), on_crossing=search.compare)
        culprit = search.culprit or Culprit(replay.names[id(replay.module)], replay.module, ())
        return culprit._replace(has_summary=search.has_summary)


class _Search:
    """Compares what passes between layers in two passes, at the chosen places."""

    def __init__(self, chosen: Tensor, least: float) -> None:
        self._chosen, self._least = chosen, least
        self._before: dict[tuple[str, bool], list[list[_Part]]] = {}
        self._entered: dict[str, Culprit] = {}
        self._has_found = self.has_summary = False
        self.culprit: Culprit | None = None

    def note(self, crossing: Crossing) -> None:
        self._before.setdefault((crossing.layer, crossing.outputs is None), []).append(self._parts(crossing))

    def compare(self, crossing: Crossing) -> None:
        if is_entering := crossing.outputs is None:
            shape = tuple(crossing.inputs[0].shape) if crossing.inputs else ()
            self._entered[crossing.layer] = Culprit(crossing.layer, crossing.module, shape)
        if not (calls := self._before.get((crossing.layer, is_entering))):
            return
        for old, new in zip(calls.pop(0), self._parts(crossing)):
            # A recurrent layer returns its last state whether or not anything uses it.
            if (is_entering or not old.is_summary or old.dims <= 2) and _all_differ(
                old.values, new.values, self._least
            ):
                self.has_summary |= is_entering and old.is_summary
                if not self._has_found:
                    # What is wrong on its way into a layer was made by the caller's own code.
                    self._has_found = True
                    self.culprit = self._entered.get(crossing.caller if is_entering else crossing.layer)

    def _parts(self, crossing: Crossing) -> list["_Part"]:
        tensors = crossing.inputs if crossing.outputs is None else crossing.outputs
        return [_part_of(tensor, self._chosen) for tensor in tensors if tensor.is_floating_point()]


class _Part(NamedTuple):
    """The chosen values of one tensor, under each reading of its shape."""

    values: list[Tensor]
    dims: int
    is_summary: bool
    """It has the examples and no positions."""


def shuffled(values: Tensor) -> Tensor:
    """The same values in other places, by a generator of hooklog's own."""
    order = torch.randperm(values.numel(), generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    return values.flatten()[order.to(values.device)].view(values.shape)


def _typical(values: Tensor) -> float:
    """The median, since masked logits would swamp a mean."""
    sizes = _few(values).float().abs()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    return float(sizes.median()) if len(sizes) else 1.0


def _few(values: Tensor) -> Tensor:
    # An odd stride does not keep to a few channels.
    return values.flatten()[:: values.numel() // _MOST_COMPARED | 1]


def _largest(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, torch.inf))


def _part_of(tensor: Tensor, chosen: Tensor) -> _Part:
    readings, is_summary = places.covering(tensor.shape, chosen), False
    if chosen.dim() == 2 and tensor.dim() > 3 and tensor.shape[-1] == tensor.shape[-2] == chosen.shape[1]:
        readings = []  # a table of attention has no one place for a position
    elif chosen.dim() == 2 and not readings and tensor.dim() <= 3 and len(chosen) in tensor.shape[-2:-1]:
        readings, is_summary = [chosen.any(1)[:, None]], True
    values = [_few(tensor.masked_select(flags.to(tensor.device))).float().cpu().clone() for flags in readings]
    return _Part(values, tensor.dim(), is_summary)


def _all_differ(before: list[Tensor], after: list[Tensor], least: float) -> bool:
    pairs = [(old.nan_to_num(0, 0, 0), new.nan_to_num(0, 0, 0)) for old, new in zip(before, after)]
    return bool(pairs) and all(old.shape == new.shape and (new - old).norm() > least * old.norm() for old, new in pairs)
