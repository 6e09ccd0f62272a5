"""Which of a step's backwards fed an update, layer by layer.

A backward leaves gradients in the parameters that it reaches. Each is then used by an optimizer, or cleared. The
gradient at a layer's output counts if that backward's gradient of the layer's parameters was used. A layer with
none, or with frozen ones, goes with the nearest enclosing module that has trained ones. So a generator's backward
through the critic counts for the generator's layers, and not for the critic's.
"""

import copy
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hooklog.core import internals
from hooklog.core.capture.backward import Backward
from hooklog.core.capture.calls import GRADIENT_OF
from hooklog.core.model import topology
from hooklog.core.model.deepspeed import DeepSpeed
from hooklog.core.model.selection import Selection
from hooklog.core.reduce.measure import Measure
from hooklog.probes.probe import Source
from hooklog.probes.registry import Probes
from hooklog.problems import Problems
from hooklog.stats.accumulators import norms_of
from hooklog.stats.ledger import Ledger
from hooklog.stats.readings import Data, Norm, PendingCopy
from hooklog.stats.records import Segment, Snapshot

# Past this many, a backward joins the one before it whatever they reached, so that memory stays flat.
_MAX_CONTRIBUTIONS = 64

_TWO_BACKWARDS = (
    "several backwards in one step reach the same output of {name}. The norm of their sum cannot be had from their "
    "norms, so output gradients of such layers are left out. Add the losses and call backward once to see them."
)

Key = tuple[Source, str]


@dataclass(eq=False)
class Contribution:
    """The layers' gradients from one backward, or from a run of them with the same fate. Sets hold parameters."""

    reached: set[str]
    pending: set[str]
    used: set[str]
    pending_at_tick: set[str] = field(default_factory=set)
    rewritten: list[tuple[str, list[Norm]]] = field(default_factory=list)
    """Gradients that were changed in place before the next backward, with their norms then. Zero means cleared."""
    ledger: Ledger = field(default_factory=Ledger)
    scale: Data | None = None
    awaits_scale: bool = True
    arrivals: dict[Key, int] = field(default_factory=lambda: defaultdict(int))
    overlaps: set[tuple[Key, "Contribution"]] = field(default_factory=set)
    """Tensors whose gradient it brought, and that the other one had reached already."""


class Contributions:
    def __init__(
        self,
        selection: Selection,
        deepspeed: DeepSpeed,
        probes: Probes,
        measure: Measure,
        problems: Problems,
        follows_updates: bool,
    ) -> None:
        """Without `follows_updates`, as in a capture, every backward counts."""
        self._selection, self._deepspeed, self._probes, self._measure = selection, deepspeed, probes, measure
        self._problems, self._follows_updates = problems, follows_updates
        self._all: list[Contribution] = []
        self._ever_reached: set[str] = set()
        self._updated: set[str] = set()
        self._has_ticked = False
        self._updated_in_backward: set[str] = set()
        self._left: dict[str, tuple[int, int, int]] = {}
        """How the last backward left each gradient: its parameter's id, its own, and its version."""

    @property
    def reached_parameters(self) -> bool:
        return bool(self._ever_reached)

    @property
    def lack_a_scale(self) -> bool:
        return any(made.awaits_scale and made.ledger.entries for made in self._all)

    def add(self, backward: Backward) -> Contribution:
        parameters = self._selection.live()
        if self._deepspeed.engine is not None or (
            torch.distributed.is_available()
            and torch.distributed.is_initialized()
            and any(map(internals.hidden_by, parameters.values()))
        ):
            self._follows_updates = False  # DeepSpeed and FSDP1 keep gradients where their fate cannot be seen
        reached = backward.reached | backward.unsure if self._follows_updates else set()
        new = Contribution(reached, reached - self._updated, reached & self._updated_in_backward)
        self._ever_reached |= reached
        self._updated_in_backward = set()
        self._left = _marks(parameters, new.pending.union(*(made.pending for made in self._all)))
        self._all = [made for made in self._all if self._may_count(made)]
        last = self._all[-1] if self._all else None
        if last is None or last.scale is not None or not (_is_like(last, new) or len(self._all) >= _MAX_CONTRIBUTIONS):
            self._all.append(last := new)
        else:
            last.reached |= new.reached
            last.pending |= new.pending
            last.used |= new.used
            last.awaits_scale = True
        if not self._deepspeed.scales_the_loss:
            last.ledger.absorb(backward.ledger)
        return last

    def _may_count(self, made: Contribution) -> bool:
        return bool(made.pending or made.used or made.pending_at_tick) or not self._ever_reached

    def before_backward(self) -> None:
        parameters = self._selection.live() if self._left else {}
        self.find_cleared(parameters)
        marks = _marks(parameters, self._left)
        changed = [name for name, mark in marks.items() if mark[0] == self._left[name][0] and mark != self._left[name]]
        self._left.update(marks)
        gradients = {name: values for name in changed if (values := _local(parameters[name].grad)) is not None}
        for name, norm in zip(gradients, self._measure.norms(gradients.values())):
            if any(isinstance(part, PendingCopy) for part in norm):
                for made in self._all:
                    made.rewritten += [(name, norm)] if name in made.pending else []
            elif _is_zero(norm):
                self.discard({name})

    def find_cleared(self, parameters: Mapping[str, Tensor]) -> set[str]:
        """Those among them whose gradient has been set to None since the last backward."""
        cleared = {
            name
            for name, (identity, _, _) in self._left.items()
            if (parameter := parameters.get(name)) is not None and parameter.grad is None and id(parameter) == identity
        }
        self.discard(cleared)
        return cleared

    def discard(self, parameters: Collection[str]) -> None:
        for made in self._all:
            made.pending.difference_update(parameters)
        for name in parameters:
            self._left.pop(name, None)

    def use(self, parameters: Collection[str], is_final: bool) -> None:
        """An optimizer has updated them. `is_final` says that the step takes no later update of theirs."""
        for made in self._all:
            made.used |= made.pending.intersection(parameters)
        if internals.backward_id() != -1:
            self._updated_in_backward.update(name for name in parameters if name not in self._updated)
        if is_final:
            self._updated.update(parameters)
        self.discard(parameters)

    def clock_ticked(self) -> None:
        self._has_ticked = True
        for made in self._all:
            made.pending_at_tick = set(made.pending)

    def set_scale(self, scale: Data | None) -> None:
        """A loss scale changes only after an update, so all backwards since the last one share it."""
        for made in self._all:
            if made.awaits_scale:
                made.scale, made.awaits_scale = scale, False

    def drop_unscaled(self) -> None:
        self._all = [made for made in self._all if not made.awaits_scale]

    def hand_over(self) -> "Contributions":
        """A copy that owns what has been measured."""
        owner, self._all = copy.copy(self), []
        return owner

    def clear(self) -> None:
        """Graphs that the user keeps still point to contributions."""
        while self._all:
            self._all.pop().ledger = Ledger()

    def add_to(self, unclaimed: Collection[str], calls: Mapping[Hashable, int], snapshot: Snapshot) -> None:
        """Add the gradients that count. `unclaimed` parameters have no optimizer, so what they still held does."""
        fed = {made: self._fed(made, unclaimed) for made in self._all}
        counted = [made for made in self._all if fed[made] or not self._ever_reached]
        if any(fed[made] != self._ever_reached for made in counted):
            trained = _enclosing(self._ever_reached)
            for made in counted:
                fed_modules = _enclosing(fed[made])
                _keep_only(made, {name for _, name in made.arrivals if _nearest(name, trained) in fed_modules})
        arrivals: dict[Key, int] = defaultdict(int)
        repeated = set()
        for made in counted:
            for key, count in made.arrivals.items():
                arrivals[key] += count
            repeated |= {
                key
                for key, other in made.overlaps
                if other in counted and key in made.arrivals and key in other.arrivals
            }
        # Recomputed and compiled forwards make a new hook each time. There only the counts can tell.
        repeated.update(key for key, count in arrivals.items() if 0 < calls.get(key, 0) < count)
        if repeated:
            self._problems.warn("two backwards", _TWO_BACKWARDS.format(name=min(name for _, name in repeated)))
        snapshot.incomplete.update(
            (channel, name) for kind, name in repeated for channel in self._probes.channels[GRADIENT_OF[kind]]
        )
        snapshot.segments += [Segment(made.ledger, made.scale) for made in counted if made.ledger.entries]
        self.clear()

    def _fed(self, made: Contribution, unclaimed: Collection[str]) -> set[str]:
        held = (made.pending_at_tick if self._has_ticked else made.pending).intersection(unclaimed)
        return (made.used | held) - {name for name, norm in made.rewritten if _is_zero(norm)}


def _marks(parameters: Mapping[str, Tensor], names: Iterable[str]) -> dict[str, tuple[int, int, int]]:
    return {
        name: (id(parameter), id(gradient), internals.version_of(gradient))
        for name in names
        if (parameter := parameters.get(name)) is not None and (gradient := parameter.grad) is not None
    }


def _local(gradient: Tensor | None) -> Tensor | None:
    try:
        return None if gradient is None else topology.local(gradient)[0]
    except topology.PartialTensorError:
        return None


def _is_zero(norm: list[Norm]) -> bool:
    return not any(norms_of(norm))


def _is_like(earlier: Contribution, later: Contribution) -> bool:
    is_open = not (earlier.used or later.used or earlier.rewritten or earlier.pending_at_tick)
    return is_open and (earlier.reached, earlier.pending) == (later.reached, later.pending)


def _enclosing(parameters: Iterable[str]) -> set[str]:
    """The modules that hold any of them, at any depth. The model itself is the empty name."""
    modules: set[str] = set()
    for name in parameters:
        while (name := name.rpartition(".")[0]) not in modules:
            modules.add(name)
    return modules


def _nearest(output: str, modules: set[str]) -> str:
    module = output.partition(":")[0]
    while module and module not in modules:
        module = module.rpartition(".")[0]
    return module


def _keep_only(made: Contribution, names: set[str]) -> None:
    made.arrivals = {key: count for key, count in made.arrivals.items() if key[1] in names}
    for channel, named in made.ledger.entries.items():
        made.ledger.entries[channel] = {name: readings for name, readings in named.items() if name in names}
