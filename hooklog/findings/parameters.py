"""Parameters that do not train: no gradient reaches them, or no optimizer holds them."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping

from hooklog.config import Thresholds
from hooklog.findings.streaks import Streaks
from hooklog.findings.trace import MODEL, Symptom, Trace, is_inside
from hooklog.probes.weights import WEIGHT_NORM
from hooklog.problems import listed
from hooklog.stats.records import Layer

# What never runs, or has rested before, may serve another task. It is given this many times longer.
_LONGER = 5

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


class _Suspects:
    """Makes one symptom of the parameters that have come up in enough samples in a row."""

    def __init__(self, kind: str, message: str, patience: int) -> None:
        self._kind, self._message, self._patience = kind, message, patience
        self._streaks: Streaks[str] = Streaks()
        self._reported: set[str] = set()
        self._rested: set[str] = set()

    def advance(self, trace: Trace, names: Iterable[str]) -> Iterator[Symptom]:
        before = self._streaks.running
        now = self._streaks.advance(trace.step, names)
        self._rested.update(before.keys() - now.keys())
        due = [
            name
            for name, streak in now.items()
            if name not in self._reported
            and streak.has_lasted(self._patience * (_LONGER if name in self._rested else 1))
        ]
        if due:
            self._reported.update(now)
            yield self._symptom(trace, due)

    def _symptom(self, trace: Trace, names: list[str]) -> Symptom:
        positions, ran = _first_positions(trace), _layers_that_ran(trace)
        layers = {name: _caller(trace.report.facts.parameters[name].layer, ran) for name in names}
        # A cut in the graph lies after the last layer that it starves.
        names.sort(key=lambda name: positions.get(layers[name], -1), reverse=self._kind == "no_gradient")
        layer, streak = layers[names[0]], self._streaks.running[names[0]]
        message = f"{self._message.format(names=listed(names))} This has held for {streak}."
        return Symptom(self._kind, layer, positions.get(layer, -1), message, streak.since)


def _first_positions(trace: Trace) -> dict[str, int]:
    """A block's output comes after its children's, but its own parameters (positions, a class token) act first."""
    positions = {"model": -1}
    for row in trace.rows:
        segments = row.layer.name.split(".")
        for end in range(len(segments)):
            positions.setdefault(".".join(segments[: end + 1]), row.position)
    return positions


def _caller(layer: str, ran: Mapping[str, Layer]) -> str:
    """MultiheadAttention uses its child's parameters without calling it."""
    parent = ran.get(layer.rpartition(".")[0])
    return parent.name if layer not in ran and parent and "MultiheadAttention" in parent.class_name else layer


def _layers_that_ran(trace: Trace) -> dict[str, Layer]:
    return {output.layer.name: output.layer for output in trace.report.facts.outputs.values()}


class NoGradient:
    """Trainable parameters that no backward reaches: behind a cut in the graph, or never used."""

    def __init__(self, limits: Thresholds) -> None:
        self._cut_off = _Suspects("no_gradient", _CUT_OFF, limits.patience)
        self._unused = _Suspects("no_gradient", _UNUSED, limits.patience * _LONGER)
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
            ran = _layers_that_ran(trace)
            used = (facts.parameters.keys() - facts.unreached) | self._ever_reached
            in_use = {module for name in used for module in _enclosing(name)}
            # A layer that trains may hold a spare parameter, such as a mask token.
            training = {facts.parameters[name].layer for name in reached}
            around_training = {module or MODEL for name in reached for module in _enclosing(name)}
            for name in (name for name in facts.parameters if name in facts.unreached):
                layer, is_spare = facts.parameters[name].layer, name not in self._ever_reached
                # Momentum and decay also move a parameter whose last gradient was zeroed in place.
                trains_between = name in self._weights.have_moved and (is_spare or name not in norms)
                if trains_between or (is_spare and any(is_inside(name, part) for part in trace.evidence.optional)):
                    continue
                is_beside_others = layer in training or (_is_a_token(trace, name) and layer in around_training)
                if _caller(layer, ran) in ran and not (is_spare and is_beside_others):
                    cut_off.append(name)
                elif is_spare and not _may_rest(trace, name, in_use):
                    unused.append(name)
        yield from self._cut_off.advance(trace, cut_off)
        yield from self._unused.advance(trace, unused)


def _may_rest(trace: Trace, name: str, in_use: Container[str]) -> bool:
    """Whether a parameter belongs to one of several experts or heads, or is a lone token such as a mask's.

    `in_use` are the modules that hold, at any depth, a parameter that is frozen or has had a gradient.
    """
    modules = _enclosing(name)
    innermost = next((module for module in reversed(modules) if module in in_use), "")
    return innermost in trace.evidence.containers or (innermost == modules[-1] and _is_a_token(trace, name))


def _is_a_token(trace: Trace, name: str) -> bool:
    return math.prod(trace.report.facts.parameters[name].shape[:-1]) == 1


def _enclosing(parameter: str) -> list[str]:
    """The modules around it, from the root, whose name is empty."""
    segments = parameter.split(".")
    return [".".join(segments[:end]) for end in range(len(segments))]


class NotUpdated:
    """Parameters that get gradients, and that nothing moves."""

    def __init__(self, limits: Thresholds) -> None:
        self._orphans = _Suspects("not_updated", _ORPHANED, limits.patience)
        self._weights = _Weights()

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        facts = trace.report.facts
        if trace.parameter_gradients or facts.orphans:
            self._weights.follow(trace, facts.orphans)
            idle = facts.orphans - self._weights.have_moved
            names = [name for name in facts.parameters if name in idle] if idle else []
            yield from self._orphans.advance(trace, names)
