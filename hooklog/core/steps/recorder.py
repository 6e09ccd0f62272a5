"""Open and finish samples, keep hooks attached for exactly as long as one listens, and hand snapshots on."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import nn

from hooklog.config import Config
from hooklog.core import internals
from hooklog.core.capture import module_calls, tapping
from hooklog.core.capture.hooks import Hooks
from hooklog.core.capture.leaf_hooks import LeafHooks
from hooklog.core.guard import Guard
from hooklog.core.model.selection import Selection, unwrap, wrappers
from hooklog.core.model.topology import Topology
from hooklog.core.reduce.measure import Measure
from hooklog.core.reduce.transfer import Transfer
from hooklog.core.steps.clock import Clock
from hooklog.core.steps.sample import Purpose, Sample
from hooklog.core.steps.tools import Tools
from hooklog.problems import Problems, listed
from hooklog.stats.records import Snapshot

MAX_BACKLOG_BYTES = 64 * 2**20


class Outlet(Protocol):
    """Where finished snapshots go."""

    @property
    def backlog_bytes(self) -> int: ...
    @property
    def seconds(self) -> float: ...
    def submit(self, snapshot: Snapshot) -> None: ...
    def count_dropped(self, step: int) -> None: ...


class Recorder:
    def __init__(self, model: nn.Module, config: Config, problems: Problems, optimizers: Sequence[Any]) -> None:
        """This checks the filters against the model, and attaches nothing."""
        transfer, selection, guard = Transfer(), Selection(unwrap(model), config), Guard(problems)
        self.tools = Tools(
            config,
            problems,
            guard,
            selection,
            Topology(list(wrappers(model))),
            transfer,
            Measure(transfer, config.histogram_values),
            LeafHooks(selection, guard),
        )
        self.clock = Clock(selection, self.tools.topology.deepspeed, optimizers)
        self.hooks = Hooks(self.tools)
        self.scaler: Any = None

    def start(self) -> None:
        module_calls.open_for(self.hooks, tapping.route)
        for path, loses in internals.MISSING.items():
            self.tools.problems.warn(loses, f"this release of torch has no {path}, so {loses}.")

    def stop(self) -> None:
        self.listen([])
        module_calls.close_for(self.hooks)

    @property
    def is_attached(self) -> bool:
        return self.hooks.attached

    def has_room(self, outlet: Outlet) -> bool:
        """Past a bound in bytes a sample is dropped before it costs anything."""
        if outlet.backlog_bytes + self.tools.transfer.bytes_in_flight() <= MAX_BACKLOG_BYTES:
            return True
        self.tools.problems.warn(
            "backlog",
            f"over {MAX_BACKLOG_BYTES >> 20} MB of samples are waiting to be written, so new ones are dropped and "
            "counted in overview/dropped_steps. Use a faster disk, a larger every or fewer layers.",
        )
        return False

    def open(self, purpose: Purpose, always_training: Callable[[], bool], on_progress: Callable[[], None]) -> Sample:
        if purpose is not Purpose.FLIGHT:
            self.hooks.expect_changes()
        return Sample(self.tools, purpose, always_training, on_progress)

    def listen(self, samples: Sequence[Sample | None]) -> None:
        """From now on, exactly these samples hear of forward calls."""
        self.hooks.listeners = tuple(sample.layers for sample in samples if sample is not None)
        if self.hooks.listeners:
            self.hooks.attach()
        else:
            self.hooks.detach()

    def awaits_an_optimizer(self, sample: Sample) -> bool:
        waiting = {} if sample.parameters is None else sample.parameters.present()
        trainable = {self.tools.selection.parameters[name].name for name in waiting if waiting[name].requires_grad}
        # Until a search has shown otherwise, a parameter's optimizer may be one that has not stepped yet.
        return bool(trainable - self.clock.unclaimed() if trainable and self.clock.has_searched else trainable)

    def finish(self, sample: Sample, step: int, label: str = "", awaits_optimizers: bool = False) -> None:
        """With `awaits_optimizers`, a parameter whose own optimizer has not stepped gets no gradient figures."""
        selection, log = self.tools.selection, sample.parameters
        try:
            if selection.scripted and log is not None:
                self.tools.problems.warn(
                    "scripted",
                    f"TorchScript modules take no hooks, so the outputs of {listed(selection.scripted)} are left out.",
                )
            knows_owners = log is not None and sample.holds_parameters
            unclaimed = self._unclaimed(sample, searches=knows_owners and bool(sample.backward_count))
            leftovers = unclaimed if awaits_optimizers and sample.updated_by else selection.live().keys()
            snapshot = sample.finish(step, label, leftovers, self.scaler)
            facts = snapshot.facts
            unowned = {name for name, slot in selection.parameters.items() if slot.name in unclaimed}
            facts.orphans = facts.orphans.intersection(unowned if knows_owners else ())
            facts.unreached = facts.unreached.difference(unowned if knows_owners else ())
            if log is not None:
                facts.optimizers = self.clock.describe()
            self.tools.transfer.send(snapshot)
        finally:
            sample.close()

    def _unclaimed(self, sample: Sample, searches: bool) -> set[str]:
        unclaimed = set() if sample.parameters is None else self.clock.unclaimed()
        waiting = sample.parameters.present(unclaimed) if sample.parameters and unclaimed and searches else {}
        if any(parameter.requires_grad for parameter in waiting.values()) and not self.clock.has_searched:
            self.clock.search()
            return self.clock.unclaimed()
        return unclaimed
