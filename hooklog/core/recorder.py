"""Open and finish samples, keep hooks attached for exactly as long as one listens, and hand snapshots on."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import nn

from hooklog.config import Config
from hooklog.core import internals, tapping
from hooklog.core.clock import Clock
from hooklog.core.hooks import Hooks
from hooklog.core.leaf_hooks import LeafHooks
from hooklog.core.measure import Measure
from hooklog.core.sample import Sample
from hooklog.core.selection import Selection, unwrap, wrappers
from hooklog.core.shield import Shield
from hooklog.core.tools import Tools
from hooklog.core.topology import Topology
from hooklog.core.transfer import Transfer
from hooklog.figures.records import Snapshot
from hooklog.problems import Problems, listed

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
        transfer, selection = Transfer(), Selection(unwrap(model), config)
        self.tools = Tools(
            config,
            problems,
            Shield(problems),
            selection,
            Topology(list(wrappers(model))),
            transfer,
            Measure(transfer, config.histogram_values),
            LeafHooks(selection),
        )
        self.clock = Clock(selection, self.tools.topology.deepspeed, optimizers)
        self.hooks = Hooks(self.tools)
        self.scaler: Any = None
        self._stale = False

    def start(self) -> None:
        tapping.join(self.hooks)
        for path, loses in internals.MISSING.items():
            self.tools.problems.warn(loses, f"this release of torch has no {path}, so {loses}.")

    def stop(self) -> None:
        self.listen([])
        tapping.leave(self.hooks)

    @property
    def is_attached(self) -> bool:
        return self.hooks.attached or bool(self.tools.leaf_hooks.hooked)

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

    def open(self, always_training: Callable[[], bool], on_progress: Callable[[], None], **kind: bool) -> Sample:
        if not kind.get("is_flight"):
            selection = self.tools.selection
            selection.refresh()
            self._stale = True
            if selection.scripted:
                self.tools.problems.warn(
                    "scripted",
                    f"TorchScript modules take no hooks, so the outputs of {listed(selection.scripted)} are left out.",
                )
        return Sample(self.tools, always_training, on_progress, **kind)

    def listen(self, samples: Sequence[Sample | None]) -> None:
        """From now on, exactly these samples hear of forward calls."""
        self.hooks.listeners = tuple(sample.layers for sample in samples if sample is not None)
        if not self.hooks.listeners:
            self.hooks.detach()
        elif self._stale or not self.hooks.attached:
            self._stale = False
            self.hooks.attach()
        self.tools.leaf_hooks.tidy()
        tapping.update_route()

    def unowned(self, sample: Sample) -> list[str]:
        """The trainable parameters that are not settled, and that no known optimizer holds."""
        if sample.parameters is None:
            return []
        waiting = [name for name, found in sample.parameters.present().items() if found.requires_grad]
        owned = sample.parameters.present(self.clock.optimizers) if waiting else {}
        return [name for name in waiting if name not in owned]

    def finish(self, sample: Sample, step: int, label: str = "", awaits_optimizers: bool = False) -> None:
        """With `awaits_optimizers`, a parameter whose own optimizer has not stepped gets no gradient figures."""
        try:
            leftovers: list[str] = []
            knows_owners = sample.updated and sample.parameters is not None and bool(sample.parameters.settled)
            if knows_owners and sample.backward_count and self.unowned(sample):
                self.clock.search()
            unowned = self.unowned(sample)
            if sample.parameters is not None:
                leftovers = unowned if awaits_optimizers else list(sample.parameters.present())
            snapshot = sample.finish(step, label, leftovers, self.scaler, bool(label) and self.scaler is not None)
            facts = snapshot.facts
            facts.orphans = facts.orphans.intersection(unowned if knows_owners else ())
            facts.unreached = facts.unreached.difference(unowned if knows_owners else ())
            if sample.parameters is not None:
                facts.optimizers = self.clock.describe()
            self.tools.transfer.send(snapshot)
        finally:
            sample.close()
