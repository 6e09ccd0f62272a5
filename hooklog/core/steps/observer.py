"""How a feature outside the core follows a watcher's steps and samples. By default nothing does."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from hooklog.core.capture.fate import BackwardPass
from hooklog.core.capture.parameter_log import Targets
from hooklog.core.steps.updates import Update
from hooklog.stats.records import Facts, Snapshot


class SampleObserver:
    """Follows one sampled step. It may deliver tensors of its own choice to the sample's probes."""

    def pass_begins(self) -> None:
        """At each outermost call into the model."""

    def backward_begins(self) -> None:
        """In the pass's first hook, before any gradient has reached a parameter."""

    def backward_ended(self, backward: BackwardPass, roots: Sequence[Any]) -> None:
        """For a pass that has not raised, once the parameters' gradients have been read."""

    def update_begins(self, update: Update, targets: Targets, found_cleared: bool) -> None:
        """For each optimizer's first update in the step."""

    def update_ended(self, targets: Targets, is_own: bool) -> None:
        """An update that is not its own belongs to the step before, or to another model under the same scaler."""

    def finish(self, facts: Facts) -> None:
        """The step is over, and its facts are known."""

    def add_to(self, snapshot: Snapshot) -> None:
        """Readings of its own, before the snapshot is sent."""

    def close(self) -> None:
        """The sample is over, finished or not."""

    def without_an_update(self, step: int) -> Snapshot | None:
        """What there is to tell of a loop in which no optimizer ever steps."""
        return None


class Observer:
    """Follows all of one watcher's steps, sampled or not. On the others it must cost no tensor operation."""

    def start(self) -> None:
        """The session is whole, and its first step is about to begin."""

    def observe(self, sample: Any) -> SampleObserver:
        """For each sampled step's `Sample`, as it opens."""
        return SampleObserver()

    def update_ended(self, update: Update, step: int) -> None:
        """Any update of the model."""

    def step_ended(self, step: int) -> None:
        """Any step."""

    def restart(self) -> None:
        """Training goes on from a checkpoint."""

    def complete(self, snapshot: Snapshot) -> None:
        """For a snapshot that is no sample: a flight record, or losses alone."""

    def at_boundary(self) -> None:
        """For an opt-in feature: between steps and outside the guard, where it is safe to warn and to raise."""

    def flush(self, is_last: bool) -> None:
        """In `flush` and `close`, outside the guard, once the snapshots have been handed over. It may wait."""

    def stop(self, is_tidy: bool) -> None:
        """Take off all that is attached. A forked child is not tidy: it must touch no device and write no file."""


class _Several:
    """Passes each call on to several observers, in order."""

    def __init__(self, members: Sequence[Any]) -> None:
        self._members = members

    def observe(self, sample: Any) -> "_Several":
        return _Several([member.observe(sample) for member in self._members])

    def without_an_update(self, step: int) -> Snapshot | None:
        return next(filter(None, (member.without_an_update(step) for member in self._members)), None)

    def __getattr__(self, name: str) -> Callable[..., None]:
        methods = [getattr(member, name) for member in self._members]

        def call_each(*arguments: Any, **named: Any) -> None:
            for method in methods:
                method(*arguments, **named)

        return call_each


def joined(observers: Sequence[Observer]) -> Observer:
    """One observer that stands for them all. A lone one is called directly, which costs less at each step."""
    return cast(Observer, _Several(observers)) if len(observers) > 1 else next(iter(observers), Observer())
