"""Which optimizers train the model, and which of them numbers its steps."""

import gc
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from hooklog.core import internals
from hooklog.core.deepspeed import DeepSpeed
from hooklog.core.selection import Selection
from hooklog.core.updates import parameter_ids

# An optimizer takes over as the clock after this many steps with no tick. One that shares parameters with the
# clock has replaced it; one that does not may be a critic that steps several times for each of the generator's.
_TAKEOVER_IF_SHARED = 2
_TAKEOVER = 100


@dataclass(slots=True)
class Known:
    outline: tuple[int, int]
    trains_model: bool
    trails: bool | None = None
    """It steps after the clock, so its update belongs to the step that has just ended."""
    since_tick: int = 0
    last_tick: int = -1


class Clock:
    def __init__(self, selection: Selection, deepspeed: DeepSpeed, given: Sequence[Any]) -> None:
        self._selection, self._deepspeed = selection, deepspeed
        self._given = [weakref.ref(innermost(optimizer)) for optimizer in given]
        self._known: weakref.WeakKeyDictionary[Any, Known] = weakref.WeakKeyDictionary()
        self._clock = self._given[0] if given else None
        self._searched = 0
        self.ticks = 0
        for optimizer in given:
            self.look_up(innermost(optimizer))

    @property
    def optimizers(self) -> list[Any]:
        return [optimizer for optimizer, known in list(self._known.items()) if known.trains_model]

    def look_up(self, optimizer: Any) -> Known:
        known = self._known.get(optimizer)
        if known is None or not (known.trains_model or known.outline == self._outline(optimizer)):
            self._selection.refresh()
            model = {id(slot.get()) for slot in self._selection.all_parameters}
            is_given = self._deepspeed.steps_with(optimizer) or any(given() is optimizer for given in self._given)
            known = Known(self._outline(optimizer), is_given or not model.isdisjoint(parameter_ids(optimizer)))
            self._known[optimizer] = known
        if known.trails is None and self.ticks:
            known.trails = True
        return known

    def _outline(self, optimizer: Any) -> tuple[int, int]:
        return len(optimizer.param_groups), self._selection.version

    def is_clock(self, optimizer: Any) -> bool:
        """Also true for one that is about to become it."""
        clock = None if self._clock is None else self._clock()
        return clock is optimizer or clock is None

    def count(self, optimizer: Any, known: Known) -> int:
        """Note an update. The number of steps that it ends comes back: more than one when it takes over."""
        if self._deepspeed.repeats_a_step():
            return 0
        steps = 1
        if not self.is_clock(optimizer):
            known.trails = bool(known.trails)
            known.since_tick = known.since_tick + 1 if known.last_tick == self.ticks else 1
            known.last_tick = self.ticks
            if not self._takes_over(optimizer, known.since_tick):
                return 0
            steps = known.since_tick
        if self._clock is None or self._clock() is not optimizer:
            self._clock = weakref.ref(optimizer)
        self.ticks += 1
        return steps

    def ticks_with(self, optimizer: Any) -> bool:
        """`look_up` and `count` in one, for the clock's own optimizer. For any other it does nothing."""
        if self._clock is None or self._clock() is not optimizer or self._deepspeed.repeats_a_step():
            return False
        self.ticks += 1
        return True

    def _takes_over(self, optimizer: Any, since_tick: int) -> bool:
        if since_tick == _TAKEOVER_IF_SHARED and self._clock is not None:
            return not parameter_ids(optimizer).isdisjoint(parameter_ids(self._clock()))
        return since_tick >= _TAKEOVER and not self._given

    def search(self) -> None:
        """Find optimizers that have not stepped yet, before calling a parameter an orphan. It is slow, and rare."""
        if self._searched != self._selection.version:
            self._searched = self._selection.version
            for candidate in gc.get_objects():
                if Optimizer in type(candidate).__mro__ and "param_groups" in vars(candidate):
                    self.look_up(candidate)

    @property
    def has_searched(self) -> bool:
        return self._searched == self._selection.version

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                "class": type(optimizer).__name__,
                "groups": [_settings(group) for group in optimizer.param_groups],
            }
            for optimizer in self.optimizers
        ]


def innermost(optimizer: Any) -> Any:
    """The object whose `step` runs the hooks: accelerate's and Lightning's wrappers do not."""
    return next(
        (inner for inner in internals.wrapped_optimizers(optimizer) if "param_groups" in vars(inner)),
        optimizer,
    )


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """Plain values only: reading a tensor learning rate could wait for the device."""
    plain = (bool, int, float, str, type(None))
    settings = {
        str(key): value
        for key, value in group.items()
        if isinstance(value, plain) or (isinstance(value, tuple) and all(isinstance(item, plain) for item in value))
    }
    return {**settings, "parameters": len(group["params"])}
