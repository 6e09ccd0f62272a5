"""Which of a bad step's examples did it. All tensors here are on the host."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hooklog.problems import listed

# A spike's list has the first few examples in any case, and more as long as they stand out.
_LEAST_LISTED, _MOST_LISTED, _MOST_NAMED = 8, 256, 8
# Examples stand out above a gap of this factor, or of the lesser one where that is wide beside the spread below it.
_WIDE_GAP, _LEAST_GAP, _TINY = 3, 1.3, 1e-30
_SAME_LOSS = 0.02
_NO_TARGET = "Every target of one batch is ignored, so their mean is 0/0."


@dataclass
class Examples:
    """What is known of each example of one micro-batch. A figure is None where it cannot be told apart by example."""

    count: int
    targets: list[Tensor]
    losses: Tensor | None = None
    gradient_norms: Tensor | None = None
    holds: dict[str, Tensor] = field(default_factory=dict)
    """For the "input" and the "target": which examples have a non-finite value there."""
    gives: Tensor | None = None
    """Which have a non-finite output or loss."""
    has_nonfinite_output: bool = False
    has_no_target: bool = False

    @property
    def gives_any(self) -> bool:
        return self.gives is not None and bool(self.gives.any())

    @property
    def is_singled_out(self) -> bool:
        return self.gives is not None and 0 < int(self.gives.sum()) < self.count

    @property
    def has_nonfinite_gradient(self) -> bool:
        return self.gradient_norms is not None and not self.gradient_norms.isfinite().all()


class Ranking(NamedTuple):
    """A bad step's examples, worst first, with the words that say what sets them apart."""

    examples: list[int]
    words: str
    holder: str = ""
    """Where the examples hold a non-finite value: "input" or "target"."""


class _Layout:
    """How the rows of a micro-batch's tensors fall to its examples."""

    def __init__(self, contents: Mapping[str, Any]) -> None:
        inputs = [tuple(one["values"].shape) for call in contents["calls"] for one in call["tensors"]]
        self._shapes = [shape for shape in (*inputs, *contents["shapes"]) if shape and math.prod(shape)]
        first, second = next(iter(self._shapes), ()), contents["second"]
        self._axis = int(len(first) > 1 and first[1] == second != first[0])
        made = [shape[0] for shape in contents["shapes"]] + [len(one["sums"]) for one in contents["losses"]]
        # A list of images has no batch axis, so an argument's first length counts only if some result has it too.
        counts = (shape[0] for shape in self._shapes)
        fitting = (count for count in counts if not made or any(self._is_flattened(one, count) for one in made))
        self.count: int = second if self._axis else next(fitting, 0)

    def _is_flattened(self, length: int, count: int) -> bool:
        """Whether that is all examples, or all their tokens or pixels. A masked selection fits only by chance."""
        inner = [(*s[: self._axis], *s[self._axis + 1 :]) for s in self._shapes if s[self._axis :][:1] == (count,)]
        widths = {math.prod(shape[a:b]) for shape in inner for a in (0, 1) for b in range(len(shape) + 1)}
        return any(length == count * width for width in widths | {shape[0] - 1 for shape in inner if shape})

    def by_example(self, values: Tensor) -> Tensor | None:
        """A row for each example."""
        if not (self.count and values.ndim and values.numel()):
            return None
        if values.ndim > 1 and values.shape[1] == self.count and (self._axis or len(values) != self.count):
            return values.transpose(0, 1).reshape(self.count, -1) if self._axis else None
        if not self._is_flattened(len(values), self.count):
            return None
        if self._axis:
            return values.reshape(len(values) // self.count, self.count, -1).transpose(0, 1).reshape(self.count, -1)
        return values.reshape(self.count, -1)

    def total(self, tensors: Sequence[Tensor]) -> Tensor | None:
        found = [rows.double().sum(1) for one in tensors if (rows := self.by_example(one)) is not None]
        return torch.stack(found).sum(0) if found else None

    def any_of(self, tensors: Sequence[Tensor], test: Callable[[Tensor], Tensor]) -> Tensor:
        total = self.total([test(one.float() if one.element_size() < 2 else one) for one in _floats(tensors)])
        return torch.zeros(self.count, dtype=torch.bool, device="cpu") if total is None else total > 0

    def mean_loss(self, loss: Mapping[str, Any]) -> Tensor | None:
        total = self.total([loss["sums"]])
        counts = self.total([torch.zeros_like(loss["sums"]) + loss["counts"]])
        return None if total is None or counts is None else total / counts.clamp(min=1)


def _floats(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    return (one for one in tensors if one.is_floating_point() and one.layout is torch.strided)


def _is_poisoned(values: Tensor) -> Tensor:
    """A mask's -inf is harmless."""
    return values.isnan() | values.isposinf()


def examples_of(contents: Mapping[str, Any]) -> Examples:
    layout, targets, losses = _Layout(contents), contents["targets"], contents["losses"]
    given = [one for call in contents["calls"] for one in call["tensors"] if not call["has_history"]]
    if guess := _best_guess(contents):
        losses, targets = [guess], [contents["calls"][-1]["tensors"][guess["target"]]["values"]]
    found = Examples(layout.count, targets)
    means = [mean for loss in losses if (mean := layout.mean_loss(loss)) is not None]
    found.losses = torch.stack(means).sum(0) if means else None
    squares = layout.total([norms.double().square() for norms in contents["gradient_norms"]])
    found.gradient_norms = None if squares is None else squares.sqrt()
    found.holds["target"] = layout.any_of(targets, lambda values: ~values.isfinite())
    # A model that works out its own loss is given its targets too.
    inputs = [one for one in given if not any(_are_the_same(one["values"], target) for target in targets)]
    features = [one["values"] for one in inputs if "mask" not in one["name"]][:1]
    found.holds["input"] = layout.any_of([one["values"] for one in inputs], _is_poisoned)
    found.holds["input"] |= layout.any_of(features, torch.isneginf)
    found.gives = layout.any_of([*contents["output_sums"], *means], _is_poisoned)
    found.has_no_target = any(not torch.as_tensor(loss["counts"]).any() for loss in losses)
    found.has_nonfinite_output = any(_is_poisoned(sums).any() for sums in contents["output_sums"])
    return found


def _are_the_same(one: Tensor, other: Tensor) -> bool:
    is_alike = one.is_floating_point() and (one.dtype, one.numel()) == (other.dtype, other.numel())
    return is_alike and bool(one.flatten().isclose(other.flatten(), 0, 0, equal_nan=True).all())


def _best_guess(contents: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The one whose mean or sum is the loss that the model returned."""
    if contents["losses"] or not contents["guesses"]:
        return None
    returned = float(contents["returned_loss"])
    # The transformers Trainer hands the model the number of targets in the whole step, to divide by.
    divisors = [float(one["values"]) for one in contents["calls"][-1]["tensors"] if not one["values"].ndim]

    def error(guess: Mapping[str, Any]) -> float:
        total, count = float(guess["sums"].sum()), float((torch.zeros_like(guess["sums"]) + guess["counts"]).sum())
        errors = (abs(total / by - returned) for by in (count, 1, *divisors) if by)
        return min((one for one in errors if one <= _SAME_LOSS * abs(returned) < math.inf), default=math.inf)

    best = min(reversed(contents["guesses"]), key=error)
    return best if error(best) < math.inf else None


def _joined(batches: Sequence[Examples], figure: Callable[[Examples], Tensor | None], absent: Any) -> Tensor:
    parts = [(figure(batch), batch.count) for batch in batches]
    return torch.cat([torch.full((n,), absent, device="cpu") if one is None else one for one, n in parts])


def for_a_nan(batches: Sequence[Examples]) -> Ranking:
    if not sum(batch.count for batch in batches):
        return Ranking([], "")
    gives = _joined(batches, lambda batch: batch.gives, False)
    if not gives.any():
        gives = ~_joined(batches, lambda batch: batch.gradient_norms, 0.0).isfinite()
    # Some loops mark a missing value as NaN, and mask it. An example that does no harm is not named.
    harms = gives if gives.any() else ~gives
    holds = {where: torch.cat([batch.holds[where] for batch in batches]) & harms for where in ("input", "target")}
    if wheres := [where for where in holds if holds[where].any()]:
        places = _places(holds["input"] | holds["target"])
        verb = "holds" if len(places) == 1 else "hold"
        words = f"{_named(places, batches)} {verb} a non-finite value in the {' or '.join(wheres)}."
        return Ranking(places[:_MOST_LISTED], words, wheres[0])
    if not (places := _places(gives)):
        is_empty = any(batch.has_no_target for batch in batches)
        return Ranking([], _NO_TARGET if is_empty else "No single example holds or gives a non-finite value.")
    if len(places) == len(gives) > 1:
        return Ranking(places[:_MOST_LISTED], "It shows in every example, so none can be singled out.")
    verb = "gives" if len(places) == 1 else "give"
    return Ranking(places[:_MOST_LISTED], f"{_named(places, batches)} {verb} a non-finite value.")


class _Scores:
    """One figure for all of a step's examples, and how many of them it sets apart."""

    def __init__(self, name: str, scores: Tensor) -> None:
        """An example that has no such figure scores -inf."""
        self.name = name
        values, places = scores.nan_to_num(math.inf, math.inf, -math.inf).sort(descending=True, stable=True)
        self.values: list[float] = values[values > -math.inf].tolist()
        self.places: list[int] = places[: len(self.values)].tolist()
        self.median = self.values[len(self.values) // 2]
        # Up to three in four examples may be bad.
        usual = max(self.values[len(self.values) * 3 // 4], _TINY)
        gaps = {}
        for count, (above, below) in enumerate(itertools.pairwise(max(one, usual) for one in self.values), 1):
            # A language model's loss on noise is only a few times its usual one, but its usual ones lie close together.
            is_clear = above >= _LEAST_GAP * max(below, self.median) and above - below >= _WIDE_GAP * (below - usual)
            if above > below and (above >= _WIDE_GAP * below or is_clear) and (below > _TINY or above > self.median):
                gaps[count] = above / below
        self.far_out, self.out = max(gaps, key=gaps.__getitem__, default=0), max(gaps, default=0)
        """How many lie above the widest gap, and above the last wide one."""


def for_a_spike(batches: Sequence[Examples]) -> Ranking:
    """By the loss where torch's own shows it. By the gradient where a hand-written term has made the spike."""
    figures = {"loss": attrgetter("losses"), "output gradient": attrgetter("gradient_norms")}
    joined = {name: _joined(batches, figure, -math.inf) for name, figure in figures.items() if batches}
    known = [_Scores(name, scores) for name, scores in joined.items() if not scores.isneginf().all()]
    if not known:
        return Ranking([], "")
    scores = next((one for one in known if one.out), known[0])
    name, values, places = (
        scores.name,
        scores.values,
        scores.places[: min(_MOST_LISTED, max(_LEAST_LISTED, scores.out))],
    )
    if len(values) > 1 and math.isclose(values[0], values[-1], rel_tol=1e-4):
        return Ranking([], f"Every example has the same {name}, so none can be singled out.")
    named = scores.places[: scores.far_out or 3]
    top, bottom = f"{values[0]:.3g}", f"{values[len(named) - 1]:.3g}"
    span = f"{name} {top}" if top == bottom else f"{name} {top} to {bottom}"
    words = f"{_named(named, batches)} {'is' if len(named) == 1 else 'are'} the worst: {span}"
    return Ranking(places, f"{words}, against a median of {scores.median:.3g}.{' None stands out.' * (not scores.out)}")


def _places(flags: Tensor) -> list[int]:
    return flags.nonzero().flatten().tolist()


def _named(places: Sequence[int], batches: Sequence[Examples]) -> str:
    total, split = sum(batch.count for batch in batches), f" in {len(batches)} micro-batches" * (len(batches) > 1)
    return f"Example{'s' * (len(places) > 1)} {listed(places, _MOST_NAMED)} (of {total:,}{split})"


def rows_by_example(contents: Mapping[str, Any], flags: Tensor) -> Tensor:
    """Which examples have any of these flags, which are in the shape of a layer's output."""
    return _Layout(contents).any_of([flags.float()], lambda values: values)
