"""Which optimizers train the model, and which of them numbers its steps."""

import numbers
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hooklog.core.capture.parameter_log import Targets
from hooklog.core.internals import parameter_ids
from hooklog.core.model.deepspeed import DeepSpeed
from hooklog.core.model.instances import instances_of
from hooklog.core.model.selection import Selection
from hooklog.core.steps.updates import innermost
from hooklog.schema import metrics

# An optimizer takes over as the clock after this many steps with no tick. One that shares parameters with the
# clock has replaced it; one that does not may be a critic that steps several times for each of the generator's.
_TAKEOVER_IF_SHARED = 2
_TAKEOVER = 100


@dataclass(slots=True)
class OptimizerRecord:
    """What one watcher knows of an optimizer, which may be another model's."""

    outline: tuple[int, int]
    trains_model: bool
    after_clock: bool | None = None
    """The optimizer steps after the clock, so its update belongs to the step that has just ended."""
    since_tick: int = 0
    last_tick: int = -1
    last_step: int | None = None
    period: int = 0
    """The steps between its last two updates."""
    was_missed: bool = False
    """A scheduled sample had no update of this optimizer."""
    held: frozenset[str] | None = None
    names: frozenset[str] = frozenset()
    """The names in the optimizer's `Targets`, as last looked at."""

    def note_update(self, step: int) -> None:
        if self.last_step is not None and step != self.last_step:
            self.period = step - self.last_step
        self.last_step = step

    def step_to_make_up(self, now: int) -> int | None:
        """An optimizer that steps now and then, such as a generator's, may never fall on a scheduled sample."""
        if not self.was_missed or self.period <= 1 or self.last_step is None:
            return None
        expected = next((step for n in (1, 2) if (step := self.last_step + self.period * n) > now), None)
        self.was_missed = expected is None
        return expected


class Clock:
    """Knows the optimizers, and counts a tick for each update of the one that numbers the steps."""

    def __init__(self, selection: Selection, deepspeed: DeepSpeed, given: Sequence[Any]) -> None:
        self._selection, self._deepspeed = selection, deepspeed
        self._given = [weakref.ref(innermost(optimizer)) for optimizer in given]
        self._known: weakref.WeakKeyDictionary[Any, OptimizerRecord] = weakref.WeakKeyDictionary()
        self._clock = self._given[0] if given else None
        self._searched = 0
        self.ticks = 0
        for optimizer in given:
            self.look_up(innermost(optimizer))

    @property
    def optimizers(self) -> list[Any]:
        return [optimizer for optimizer, known in self._all_known() if known.trains_model]

    def _all_known(self) -> list[tuple[Any, OptimizerRecord]]:
        """Another thread's optimizer may be added meanwhile."""
        return [(one, self._known[one]) for reference in self._known.keyrefs() if (one := reference()) is not None]

    def look_up(self, optimizer: Any) -> OptimizerRecord:
        known = self._known.get(optimizer)
        if known is None or not (known.trains_model or known.outline == self._outline(optimizer)):
            is_given = self._deepspeed.steps_with(optimizer) or any(given() is optimizer for given in self._given)
            if trains_model := is_given or self._selection.holds_any(parameter_ids(optimizer)):
                self._selection.refresh()
            known = self._known[optimizer] = OptimizerRecord(self._outline(optimizer), trains_model)
        if known.after_clock is None and self.ticks:
            known.after_clock = True
        return known

    def note_stepping(self, optimizer: Any) -> OptimizerRecord:
        """As `look_up`. A given wrapper whose own `step` runs no hooks gives way to the optimizer that it steps."""
        if (known := self._known.get(optimizer)) is not None and known.trains_model and known.after_clock is not None:
            return known
        if known is None:
            for index, reference in enumerate(self._given):
                given = reference()
                is_idle = given is not None and self._known[given].last_step is None and not self._has_ticked(given)
                if is_idle and parameter_ids(given) == parameter_ids(optimizer):
                    self._given[index] = weakref.ref(optimizer)
                    self._clock = self._given[index] if self._clock is reference else self._clock
                    break
        return self.look_up(optimizer)

    def _has_ticked(self, optimizer: Any) -> bool:
        return bool(self.ticks) and self.is_clock(optimizer)

    def targets(self, optimizer: Any, known: OptimizerRecord) -> Targets:
        found = self._targets(optimizer)
        known.held, known.names, known.outline = frozenset(found.held), frozenset(found.names), self._outline(optimizer)
        return found

    def names_held(self, optimizer: Any, known: OptimizerRecord) -> frozenset[str]:
        """The optimizer's parameters. Between samples they are looked up again only after a known change."""
        if known.held is None or known.outline != (len(optimizer.param_groups), self._selection.version):
            self.targets(optimizer, known)
        return known.held  # type: ignore[return-value]

    def _targets(self, optimizer: Any) -> Targets:
        parameters, own = self._selection.live(), parameter_ids(optimizer)
        held = {name: parameter for name, parameter in parameters.items() if id(parameter) in own}
        if len(held) == len(own) or len(held) == len(parameters) or self._deepspeed.engine is not None:
            return Targets(held)
        ours = set(map(id, held.values()))
        copies = [copy for group in optimizer.param_groups for copy in group["params"] if id(copy) not in ours]
        shapes = {copy.shape for copy in copies}
        alike = {
            name
            for name, parameter in parameters.items()
            if parameter.requires_grad and name not in held and not is_lazy(parameter) and parameter.shape in shapes
        }
        if held and alike:
            self.search()
        unclaimed = self.unclaimed()
        # Flat master weights have the shape of no parameter.
        copied = alike & unclaimed if alike or held else {name for name in unclaimed if parameters[name].requires_grad}
        return Targets(held, copied, copies if copied else [])

    def may_follow(self, step: int) -> bool:
        """Whether an optimizer is known to step after the clock, and has not yet in this step."""
        return any(its.after_clock and its.last_step != step for its in self._others())

    def is_due_to_follow(self, step: int) -> bool:
        """Whether an optimizer's period says that it will yet step. In the first step, any that has not stepped may."""
        if self.ticks == 1 and self.unclaimed():
            self.search()
        return any(
            self.ticks == 1 if its.last_step is None else its.after_clock and its.last_step + (its.period or 1) == step
            for its in self._others()
        )

    def _others(self) -> list[OptimizerRecord]:
        return [its for one, its in self._all_known() if its.trains_model and not self.is_clock(one)]

    def missed_by(self, sampled: Collection[int]) -> list[OptimizerRecord]:
        """Note that a scheduled sample had updates only of the optimizers with these ids."""
        missed = [self.look_up(optimizer) for optimizer in self.optimizers if id(optimizer) not in sampled]
        for known in missed:
            known.was_missed = True
        return missed

    def unclaimed(self) -> set[str]:
        """The parameters that no known optimizer holds."""
        owned = parameter_ids(*self.optimizers)
        return {name for name, parameter in self._selection.live().items() if id(parameter) not in owned}

    def holds_any(self, parameters: Sequence[Tensor]) -> bool:
        """Whether any optimizer in the process holds one of these parameters."""
        self.search()
        return not parameter_ids(*dict(self._all_known())).isdisjoint(map(id, parameters))

    def rates(self, optimizer: Any) -> dict[str, Any]:
        """The learning rates of the optimizer's groups, by the names of their tags."""
        place = self.optimizers.index(optimizer)
        return {
            f"{metrics.LEARNING_RATE}.{place}.{at}" if place or at else metrics.LEARNING_RATE: (
                group["lr"] if torch.is_tensor(group["lr"]) else float(group["lr"])
            )
            for at, group in enumerate(optimizer.param_groups)
            if isinstance(group.get("lr"), numbers.Real)
            or (torch.is_tensor(group.get("lr")) and group["lr"].numel() == 1)
        }

    def _outline(self, optimizer: Any) -> tuple[int, int]:
        return len(optimizer.param_groups), self._selection.version

    def is_clock(self, optimizer: Any) -> bool:
        """Whether this optimizer numbers the steps, or is about to."""
        clock = None if self._clock is None else self._clock()
        return clock is optimizer or clock is None

    def count(self, optimizer: Any, known: OptimizerRecord) -> int:
        """Note an update. The number of steps that it ends comes back: more than one when it takes over."""
        if self._deepspeed.repeats_a_step():
            return 0
        steps = 1
        if not self.is_clock(optimizer):
            known.after_clock = bool(known.after_clock)
            known.since_tick = known.since_tick + 1 if known.last_tick == self.ticks else 1
            known.last_tick = self.ticks
            if not self._takes_over(optimizer, known.since_tick):
                return 0
            steps = known.since_tick
        self._clock = weakref.ref(optimizer)
        self.ticks += 1
        return steps

    def _takes_over(self, optimizer: Any, since_tick: int) -> bool:
        if since_tick == _TAKEOVER_IF_SHARED and self._clock is not None:
            return not parameter_ids(optimizer).isdisjoint(parameter_ids(self._clock()))
        return since_tick >= _TAKEOVER and not self._given

    def search(self) -> None:
        """Find optimizers that have not stepped yet, before calling a parameter an orphan. It is slow, and rare."""
        if self._searched != self._selection.version:
            self._searched = self._selection.version
            for candidate in instances_of(Optimizer):
                if "param_groups" in vars(candidate):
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


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """Plain values only: reading a tensor learning rate could wait for the device."""
    plain = (bool, int, float, str, type(None))
    settings = {
        str(key): value
        for key, value in group.items()
        if isinstance(value, plain) or (isinstance(value, tuple) and all(isinstance(item, plain) for item in value))
    }
    return {**settings, "parameters": len(group["params"])}
