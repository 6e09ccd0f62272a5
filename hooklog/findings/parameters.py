"""Parameters that do not train: no gradient reaches them, or no optimizer holds them."""

import re
from collections.abc import Container, Iterable, Iterator

from hooklog.config import Thresholds
from hooklog.findings.origins import origin_of_change
from hooklog.findings.trace import Symptom, Trace
from hooklog.probes.weights import WEIGHT_NORM
from hooklog.problems import listed

# What never runs, or has rested before, may serve another task. It is given this many times longer.
_LONGER = 5
# One of many experts or branches, or what stands in for masked inputs in pre-training alone.
_MAY_REST = re.compile(r"expert|mask|(^|\.)\d+(\.|$)", re.IGNORECASE)
# BERT and its kin compute it for whoever wants it, and most heads do not.
_OPTIONAL_OUTPUT = re.compile(r"(^|\.)pooler\.")
# Zero-initialised layers wake one after the other, a step each, and the first step of a warm-up moves nothing.
_STEPS_TO_WAKE = 10

_CUT_OFF = (
    "It runs, but no gradient reaches {names}. Look after it for a detach(), a no_grad block or an output that the "
    "loss does not use; freeze it if that is intended."
)
_UNUSED = "No gradient has reached {names} in any sample. Use it in the forward, or remove or freeze it."
_ORPHANED = (
    "Gradients reach {names}, which no optimizer holds. Build the optimizer after adding or replacing layers, or "
    "freeze it if that is intended."
)


class _Weights:
    """A parameter that moves between samples is being trained, on other steps or through a copy."""

    def __init__(self) -> None:
        self._norms: dict[str, float] = {}
        self.have_moved: set[str] = set()

    def follow(self, trace: Trace, names: Iterable[str]) -> None:
        norms, before = trace.report[WEIGHT_NORM], self._norms
        self._norms = {name: norms[name] for name in names if name in norms}
        self.have_moved = {
            name
            for name, norm in self._norms.items()
            if name in self.have_moved or abs(norm - before.get(name, norm)) > 0
        }


class _Streaks:
    """Parameters that have come up in several samples in a row."""

    def __init__(self, kind: str, message: str, patience: int) -> None:
        self._kind, self._message, self._patience = kind, message, patience
        self._streaks: dict[str, tuple[int, int]] = {}
        self._reported: set[str] = set()
        self._rested: set[str] = set()

    def advance(self, trace: Trace, names: Iterable[str]) -> Iterator[Symptom]:
        before = self._streaks
        now = {name: (before[name][0] + 1, before[name][1]) if name in before else (1, trace.step) for name in names}
        self._streaks = now
        self._rested.update(before.keys() - now.keys())
        due = [
            name
            for name, (count, _) in now.items()
            if name not in self._reported and count >= self._patience * (_LONGER if name in self._rested else 1)
        ]
        if due:
            self._reported.update(now)
            yield self._symptom(trace, due)

    def _symptom(self, trace: Trace, names: list[str]) -> Symptom:
        positions = _first_positions(trace)
        layers = {name: _caller(trace.report.facts.parameters[name].layer, positions) for name in names}
        # A cut in the graph lies after the last layer that it starves.
        names.sort(key=lambda name: positions.get(layers[name], -1), reverse=self._kind == "no_gradient")
        layer, (count, since) = layers[names[0]], self._streaks[names[0]]
        message = f"{self._message.format(names=listed(names))} This has held for {count} samples."
        return Symptom(self._kind, layer, positions.get(layer, -1), message, since)


def _first_positions(trace: Trace) -> dict[str, int]:
    """A block's output comes after its children's, but its own parameters (positions, a class token) act first."""
    positions = {"model": -1}
    for row in trace.rows:
        segments = row.layer.name.split(".")
        for end in range(len(segments)):
            positions.setdefault(".".join(segments[: end + 1]), row.position)
    return positions


def _caller(layer: str, ran: Container[str]) -> str:
    """MultiheadAttention uses its `out_proj` without calling it."""
    parent = layer.removesuffix(".out_proj")
    return parent if layer not in ran and parent in ran else layer


class NoGradient:
    def __init__(self, limits: Thresholds) -> None:
        self._cut_off = _Streaks("no_gradient", _CUT_OFF, limits.patience)
        self._unused = _Streaks("no_gradient", _UNUSED, limits.patience * _LONGER)
        self._ever_reached: set[str] = set()
        self._weights = _Weights()

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        facts = trace.report.facts
        if trace.report.overflowed or not (trace.parameter_gradients or facts.unreached):
            return
        norms = trace.parameter_gradients
        reached = norms.keys() - facts.unreached if facts.unreached else norms.keys()
        self._ever_reached.update(reached)
        self._weights.follow(trace, facts.unreached)
        cut_off, unused = [], []
        if facts.unreached:
            # A seldom-used expert does not run, or runs on no tokens. A layer behind a detach runs.
            ran = {output.layer.name for output in facts.outputs.values()}
            # A layer that trains may hold a spare parameter, such as a mask token.
            training = {facts.parameters[name].layer for name in reached}
            for name in (name for name in facts.parameters if name in facts.unreached):
                layer, is_spare = facts.parameters[name].layer, name not in self._ever_reached
                # Momentum and decay also move a parameter whose last gradient was zeroed in place.
                trains_between = name in self._weights.have_moved and (is_spare or name not in norms)
                if trains_between or (is_spare and _OPTIONAL_OUTPUT.search(name)):
                    continue
                if _caller(layer, ran) in ran and not (is_spare and layer in training):
                    cut_off.append(name)
                elif is_spare and not _MAY_REST.search(name):
                    unused.append(name)
        yield from self._cut_off.advance(trace, cut_off)
        yield from self._unused.advance(trace, unused)


class ZeroGradient:
    """The graph is whole, but all that comes back to the first layers is zeros."""

    def __init__(self, limits: Thresholds) -> None:
        self._patience = limits.patience
        self._samples = self._since = 0

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        count = next((index for index, gradient in enumerate(trace.gradients) if gradient), None)
        if count is None:
            # A hinge that is satisfied, or a batch with no advantage, has no loss either.
            if not trace.gradients or not trace.loss:
                return
            count = len(trace.gradients)
        self._samples, self._since = (self._samples + 1 if count else 0), (self._since if self._samples else trace.step)
        if self._samples >= self._patience and trace.step - self._since >= _STEPS_TO_WAKE:
            row = trace.graded[count - 1]
            layer, place = origin_of_change(trace, row, 0.0)
            message = (
                f"The gradient at {row.name} and every layer before it is exactly zero. It is lost {place}. Look "
                f"there for a rounding, a sign, a clamp, a ReLU or a factor of zero. "
                f"This has held for {self._samples} samples."
            )
            yield Symptom("no_gradient", layer, row.position, message, self._since)


class NotUpdated:
    def __init__(self, limits: Thresholds) -> None:
        self._orphans = _Streaks("not_updated", _ORPHANED, limits.patience)
        self._weights = _Weights()

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        facts = trace.report.facts
        if trace.parameter_gradients or facts.orphans:
            self._weights.follow(trace, facts.orphans)
            idle = facts.orphans - self._weights.have_moved
            names = [name for name in facts.parameters if name in idle] if idle else []
            yield from self._orphans.advance(trace, names)
