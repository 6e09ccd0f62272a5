"""The gradients that a sample's backward passes brought to its layers, and which of them count.

The gradient at a layer's output counts if an update used that pass's gradient of the layer's parameters. A layer with
none, or with frozen ones, goes with the nearest enclosing module that has trained ones. So a generator's backward
through the critic counts for the generator's layers, and not for the critic's.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

from hooklog.core.capture.calls import GRADIENT_OF
from hooklog.core.capture.fate import BackwardPass, Used, scale_of
from hooklog.core.reduce.measure import Measure
from hooklog.probes.probe import Source
from hooklog.probes.registry import Probes
from hooklog.problems import Problems
from hooklog.stats.accumulators import is_zero
from hooklog.stats.ledger import Ledger
from hooklog.stats.readings import Norm, Number
from hooklog.stats.records import Segment, Snapshot

_TWO_BACKWARDS = (
    "several backwards in one step reach the same output of {name}. The norm of their sum cannot be had from their "
    "norms, so output gradients of such layers are left out. Add the losses and call backward once to see them."
)
FAULTS = {
    "raised": "an update used gradients from a backward pass that had raised part-way, so that step's loss and the "
    "gradients at its layers are left out. Call zero_grad() after catching the error.",
    "assigned": "the loop changed .grad after taking the same parameters' gradients from autograd.grad, so an update "
    "may have had only a part of its gradients from backward(). Such a step's loss and gradient figures are left out, "
    "but for overview/stepped_grad_norm. To see them, call backward() on each part.",
    "many": "hundreds of backward passes in one step reached different parameters, or had their gradients changed in "
    "place on a device. Such a step's loss and the gradients at its layers are left out.",
}

Key = tuple[Source, str]


class Contribution:
    """What one backward pass brought to a sample's layers. Its sets hold parameters."""

    def __init__(self) -> None:
        self.ledger = Ledger()
        self.sites: list[Any] = []
        """The awaited tensors that the pass has reached, until it ends."""
        self.claimed: Counter[Hashable] = Counter()
        """For a listener that must match this pass's gradients to forwards by their order."""
        self.arrivals: dict[Key, int] = defaultdict(int)
        self.overlaps: set[tuple[Key, Contribution]] = set()
        """Tensors whose gradient this pass brought, each with another contribution that had reached it already."""
        self.used: set[str] = set()
        self.held_at_tick: set[str] | None = None
        # These are the pass's own, as the sample ends.
        self.rewritten: Collection[tuple[str, list[Norm]]] = ()
        self.scale: Number | None = None
        self.fault = ""


class Contributions:
    """One sample's contributions, by backward pass. Without `follows_updates`, as in a capture, every pass counts."""

    def __init__(self, probes: Probes, problems: Problems, follows_updates: bool) -> None:
        self._probes, self._problems, self._follows_updates = probes, problems, follows_updates
        self.by_pass: dict[BackwardPass, Contribution] = {}
        self.ever_reached: set[str] = set()
        self._updated: set[str] = set()

    def count_on(self, backward: BackwardPass) -> bool:
        """Whether this pass reached parameters whose fate decides if it counts."""
        return self._follows_updates and not backward.is_hidden and bool(backward.reached or backward.held)

    def end(self, backward: BackwardPass, kept: BackwardPass) -> tuple[Contribution, list[Any]]:
        """The contribution that stands for the pass from now on, and the sites that the pass reached."""
        if self.count_on(backward):
            self.ever_reached.update(backward.reached, backward.held)
        own = self.by_pass.pop(backward)
        sites, own.sites = own.sites, []
        # Another thread's pass may be beginning, so the table is changed in place and read through a copy.
        for one, made in self.by_pass.copy().items() if self.ever_reached else ():
            if not (one.call or one.held or made.sites or made.used or made.held_at_tick):
                del self.by_pass[one]
        if (made := self.by_pass.setdefault(kept, own)) is not own:
            made.ledger.absorb(own.ledger)
        return made, sites

    def use(self, used: Used, names: Collection[str], is_final: bool) -> None:
        """An optimizer has updated `names`. `is_final` says that the step takes no later update of theirs."""
        for backward, fed in used:
            if backward in self.by_pass or backward.fault:
                self.by_pass.setdefault(backward, Contribution()).used.update(fed - self._updated)
        if is_final:
            self._updated.update(names)

    def clock_ticked(self) -> None:
        for backward, made in self.by_pass.items():
            made.held_at_tick = set(backward.held)

    def drop_unscaled(self) -> bool:
        """Whether any gradient had no loss scale to go by."""
        unscaled = [one for one, made in self.by_pass.items() if made.ledger.entries and one.scale is None]
        self.by_pass = {one: made for one, made in self.by_pass.items() if one not in unscaled}
        return bool(unscaled)

    def scale_the_rest(self, scaler: Any, measure: Measure) -> None:
        """Passes that no update has used, and that count all the same, were made under the scaler's present scale."""
        unscaled = [one for one, made in self.by_pass.items() if made.ledger.entries and one.scale is None]
        scale = scale_of(scaler, measure) if unscaled and scaler is not None else None
        for backward in unscaled:
            self.by_pass[backward].scale = scale

    def settle(self, unclaimed: Collection[str], has_ticked: bool) -> list[Contribution]:
        """`unclaimed` parameters have no optimizer, so what they still held counts."""
        for backward, made in self.by_pass.items():
            held = (made.held_at_tick or set()) if has_ticked else backward.held
            made.used |= held.intersection(unclaimed) - self._updated
            made.rewritten, made.fault = backward.rewritten, backward.fault
            made.scale = made.scale if backward.scale is None else backward.scale
        settled, self.by_pass = list(self.by_pass.values()), {}
        return settled

    def clear(self) -> None:
        """Graphs that the user keeps still point to contributions."""
        while self.by_pass:
            self.by_pass.popitem()[1].ledger = Ledger()

    def add_to(self, settled: list[Contribution], calls: Mapping[Hashable, int], snapshot: Snapshot) -> None:
        """Add the gradients that count, once the norms that tell have reached the host."""
        fed = {made: made.used - {name for name, norm in made.rewritten if is_zero(norm)} for made in settled}
        counted = [made for made in settled if fed[made] or not self.ever_reached]
        if any(fed[made] != self.ever_reached for made in counted):
            trained = _enclosing(self.ever_reached)
            for made in counted:
                fed_modules = _enclosing(fed[made])
                _keep_only(made, {name for _, name in made.arrivals if _nearest(name, trained) in fed_modules})
        arrivals: Counter[Key] = Counter()
        repeated = set()
        for made in counted:
            arrivals.update(made.arrivals)
            repeated |= {
                key
                for key, other in made.overlaps
                if other in counted and key in made.arrivals and key in other.arrivals
            }
        # Recomputed and compiled forwards make a new hook each time. There only the counts can tell.
        repeated.update(key for key, count in arrivals.items() if 0 < calls.get(key, 0) < count)
        if repeated:
            self._problems.warn("two backwards", _TWO_BACKWARDS.format(name=min(name for _, name in repeated)))
        for made in counted if arrivals else ():
            repeated.update(arrivals if made.fault else ())
            # Any other fault was known, and named, at the update.
            if made.fault in FAULTS and made.rewritten and not snapshot.is_flight:
                self._problems.warn(made.fault, FAULTS[made.fault])
        snapshot.incomplete.update(
            (channel, name) for kind, name in repeated for channel in self._probes.channels[GRADIENT_OF[kind]]
        )
        snapshot.segments += [Segment(made.ledger, made.scale) for made in counted if made.ledger.entries]
        for made in settled:
            made.ledger = Ledger()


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
