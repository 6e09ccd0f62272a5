"""What a comparison of two runs leaves out, so that their agreement is not taken for more than it is."""

from collections.abc import Collection, Iterator
from typing import Any

from hooklog.problems import listed
from hooklog.schema import metrics
from hooklog.view.events import StoredRun
from hooklog.view.text import count


def not_compared(a: StoredRun, b: StoredRun, settings: dict[str, tuple[Any, Any]]) -> Iterator[str]:
    """`settings` are those that differ."""
    for side, own, other in (("A", a, b), ("B", b, a)):
        if steps := sorted(set(own.steps) - set(other.steps)):
            yield f"{count(len(steps), 'sample')} that only {side} has: {_steps(steps)}"
        if steps := sorted(_steps_with_a_loss(own) - _steps_with_a_loss(other)):
            yield f"the loss of {count(len(steps), 'step')} that only {side} has: {_steps(steps)}"
        parts = (
            ("layer", own.catalog.layers, other.catalog.layers),
            ("parameter", own.catalog.parameters, other.catalog.parameters),
        )
        for noun, held, others in parts:
            if names := [name for name in held if name not in others]:
                yield f"{count(len(names), noun)} that only {side} has: {listed(names)}"
        if names := [name for name in _metrics(own) if name not in _metrics(other)]:
            yield f"{count(len(names), 'figure')} that only {side} recorded: {listed(names)}"
    ours, theirs = ({**run.catalog.parameters, **run.catalog.layers} for run in (a, b))
    if names := [name for name, part in ours.items() if name in theirs and part.shape != theirs[name].shape]:
        yield f"the arrangement of values, where shapes differ: {listed(names)}"
    if changed := [f"{name} ({x} in A, {y} in B)" for name, (x, y) in settings.items() if "optimizer" in name]:
        yield f"what changed settings do over more steps: {listed(changed, 2)}"


def _steps(steps: list[int]) -> str:
    return listed(steps) if len(steps) <= 3 else f"from {steps[0]} to {steps[-1]}"


def _steps_with_a_loss(run: StoredRun) -> set[int]:
    found = run.points([tag for tag in run.catalog.losses() if tag in run.catalog.owned])
    return {step for steps, _ in found.values() for step in steps.tolist()}


def _metrics(run: StoredRun) -> Collection[str]:
    """A count of non-finite values is written only when above zero, and is compared all the same."""
    return [metric.name for metric in run.catalog.sampled if metric.base != metrics.ACTIVATION_NONFINITE]
