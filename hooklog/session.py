"""The one core behind every adapter: it puts a watcher's parts together, and takes them apart at the end.

An adapter only tells the session's `stepper` where steps begin and end. In a plain loop the optimizer says it.
"""

import importlib.util
import os
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from torch import nn

from hooklog import lifetime
from hooklog.config import Config
from hooklog.core import internals
from hooklog.core.capture.hooks import Operations
from hooklog.core.guard import Guard
from hooklog.core.model import topology
from hooklog.core.model.selection import Selection, unwrap, wrappers
from hooklog.core.steps import updates
from hooklog.core.steps.captures import Captures
from hooklog.core.steps.clock import Clock
from hooklog.core.steps.numbering import StepEnd, Steps
from hooklog.core.steps.observer import Observer, joined
from hooklog.core.steps.recorder import Recorder
from hooklog.core.steps.schedule import Schedule
from hooklog.core.steps.stepper import Stepper
from hooklog.errors import ConfigError
from hooklog.evidence.inspection import Inspector
from hooklog.features import SessionParts, forced
from hooklog.outbox import Outbox
from hooklog.probes.own_metrics import OwnMetric
from hooklog.problems import Problems
from hooklog.publish.publisher import Totals
from hooklog.publish.worker import is_background
from hooklog.schema.documents import Finding
from hooklog.sinks.tensorboard import check_destination
from hooklog.version import STATE_VERSION

# By model. Watching one again, into the same folder, goes on with its steps.
_latest: "weakref.WeakValueDictionary[int, Session]" = weakref.WeakValueDictionary()


class Session:
    """The parts behind one `Watcher`."""

    def __init__(
        self,
        model: nn.Module,
        config: Config,
        destination: Any,
        steps: Steps,
        optimizers: Sequence[Any] = (),
        scaler: Any = None,
        loggers: Sequence[Any] = (),
    ) -> None:
        """A bad setting raises here, before any hook is attached or an earlier watcher is disturbed."""
        check_destination(destination)
        _refuse_clock_options(config)
        _refuse_absent_trackers(config)
        self._steps, self._config, self._pid = steps, config, os.getpid()
        self.problems = problems = Problems(config.strict)
        self._guard = guard = Guard(problems)
        layout, model = topology.Topology(list(wrappers(model))), unwrap(model)
        self.selection = Selection(model, config)
        clock = Clock(self.selection, layout.deepspeed, optimizers)
        self._schedule = Schedule(config, self._seconds_spent, steps)
        self._recorder = Recorder(config, self.selection, layout, clock, self._schedule, guard, scaler)
        self.outbox = Outbox(
            config, destination, problems, type(model).__name__, self._after_incident, loggers, self._write_out
        )
        self._captures = Captures(self._recorder, guard)
        self.stepper = Stepper(steps, self._recorder, clock, self._schedule, guard, self._at_boundary)
        self.is_open, self._is_announcing, self._has_more_to_write = True, False, False
        self.listeners: list[Callable[[Finding], object]] = []
        self._may_overwrite = self.outbox.holds_earlier_steps

        parts = self.selection, layout, clock, self._schedule, self._recorder, self.stepper, self.outbox, guard
        try:
            self.features = _features(SessionParts(config, steps, *parts))
        except BaseException:
            self.outbox.close(waits=False)
            raise

        earlier, _latest[id(model)] = _latest.get(id(model)), self
        replaces = earlier is not None and earlier.is_open and self.outbox.continues(earlier.outbox)
        lifetime.end_session_of(model)
        lifetime.begin(model, self)
        observers = [*self.features.values()]
        if config.diagnose is not False:
            observers.insert(0, Inspector(self.selection, clock, self._recorder.backwards))
        self._recorder.start(self.outbox, joined(observers), _operations_for)
        updates.listen(self.stepper)
        self._recorder.observer.start()
        if steps.ends is not StepEnd.TRAINER:
            self.stepper.begin(steps.first)
            if earlier is not None and replaces and not steps.first and steps.counter is None:
                self.load_state_dict(earlier.state_dict())
        problems.deliver()

    @staticmethod
    def keep_from_dynamo(*entrances: Callable[..., Any]) -> None:
        """A compiled train step may call these."""
        for function in entrances:
            internals.never_compiled(function)

    def _at_boundary(self) -> None:
        """Between steps it is safe to warn, and to call the user's functions."""
        if lifetime.collected:
            lifetime.close_collected()
        for feature in self.features.values():
            feature.at_boundary()
        if self.outbox.relays:
            self.outbox.look_for_runs()
        if self._may_overwrite and self.stepper.first_ended is not None:
            self._warn_of_overwriting(self.stepper.first_ended)
        if self.problems.waiting:
            self.problems.deliver()
        if self.outbox.samples.waiting:
            self.outbox.samples.announce()
        if self.outbox.unannounced and not self._is_announcing:
            self._announce_findings()

    def _announce_findings(self) -> None:
        """A listener may call `flush`. The findings that this brings wait until it has returned."""
        self._is_announcing = True
        try:
            while self.outbox.unannounced:
                finding = self.outbox.unannounced.popleft()
                for listener in tuple(self.listeners):
                    listener(finding)
        finally:
            self._is_announcing = False

    def _warn_of_overwriting(self, first: int) -> None:
        self._may_overwrite = False
        if first == (self._steps.first if self._steps.ends is StepEnd.TRAINER else 0):
            self.problems.warn(
                "overwrite",
                f"{self.outbox.log_dir} already holds steps, and this run starts from {first}, so TensorBoard will "
                "hide them. To resume, pass step=, call load_state_dict() or give the Trainer a checkpoint. For a "
                "new run, use a new folder.",
            )

    def _seconds_spent(self) -> float | None:
        # Work that is still queued has not been paid for yet.
        return None if self.outbox.backlog_bytes else self._guard.seconds + self.outbox.seconds

    def _after_incident(self) -> None:
        # One rank alone would sample a step that the others do not.
        if not topology.is_distributed():
            self._schedule.request()

    def configure(self, options: Mapping[str, Any]) -> None:
        """A bad setting raises before anything has changed."""
        config = replace(self._config, **options)
        _refuse_clock_options(config)
        if self.is_open and (model := self.selection.model()) is not None:
            Selection(model, config)
            self._config = config
            self.stepper.configure(config, partial(self.outbox.configure, config))

    def add_metric(self, name: str, function: Callable[[Any], Any]) -> None:
        self._recorder.own_probes[name] = OwnMetric(name, function)
        self.stepper.reopen()

    @contextmanager
    def capture(self, label: str, step: int | None = None) -> Iterator[None]:
        with self._captures.record(label, self.stepper.numbers.current if step is None else lambda: step):
            yield
        self.problems.deliver()

    def state_dict(self) -> dict[str, Any]:
        """A job that resumes from this state never makes the losses before it again, so those are sent now."""
        if self.is_open:
            self.stepper.send_losses()
        dropped, overflows, findings = self.outbox.totals
        return {
            "version": STATE_VERSION,
            "step": self.stepper.numbers.step,
            "dropped_steps": dropped,
            "overflow_steps": overflows,
            "findings": [asdict(finding) for finding in findings],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        findings = [Finding(**fields) for fields in state["findings"]]
        step = None if self._steps.ends is StepEnd.TRAINER else state["step"]
        if self.is_open:
            if step is not None:
                self.stepper.go_on_from(step)
            self.outbox.load(Totals(state["dropped_steps"], state["overflow_steps"], findings), step)

    def flush(self) -> None:
        if self.is_open:
            self._write_out()
            self._at_boundary()

    def _write_out(self) -> None:
        if self.is_open:
            self.stepper.flush()
            self._recorder.observer.flush(is_last=False)
            self.outbox.flush()

    def close(self, unattended: bool = False, waits: bool = True) -> None:
        """`unattended` is for exit and the collector, where no function of the user's should run."""
        if not self.is_open:
            return self._write_the_rest()
        if self._guard.postpone(partial(self.close, unattended, waits)):
            # A signal handler may end the process without returning.
            if waits:
                self.outbox.flush()
            return
        self.is_open = False
        try:
            self.stepper.close()
            self._recorder.observer.flush(is_last=True)
        finally:
            # Inside a CUDA graph's capture nothing can leave the device. What is left follows at exit.
            self._has_more_to_write = internals.is_capturing()
            self._detach(has_waited=waits and not (is_background() or self._has_more_to_write))
            if not self._has_more_to_write:
                self._recorder.release_device()
                self.outbox.close(waits)
        if unattended:
            self.listeners.clear()
            self.outbox.samples.listeners.clear()
        self._at_boundary()

    def abandon(self) -> None:
        """In a forked child, which has the hooks and no background thread."""
        self.is_open = False
        self._detach(has_waited=True, tidy=False)

    def _detach(self, has_waited: bool, tidy: bool = True) -> None:
        updates.stop_listening(self.stepper, tidy)
        lifetime.end(self, has_waited)
        self._guard.is_shut = True
        self.stepper.abandon()
        self._recorder.observer.stop(tidy)
        self._recorder.stop()

    def _write_the_rest(self) -> None:
        if self._has_more_to_write and self._pid == os.getpid() and not internals.is_capturing():
            self._has_more_to_write = self._guard.is_shut = False
            self.stepper.flush()
            self._guard.is_shut = True
            self._recorder.release_device()
            self.outbox.close(waits=True)

    def wait(self) -> None:
        self._write_the_rest()
        self.outbox.wait()


def _features(parts: SessionParts) -> dict[str, Observer]:
    """The opt-in features that are on, by package. One may refuse its setting, and attaches nothing until `start`."""
    config = parts.config
    is_on = {"check": config.check, "bad_steps": config.keep_bad_steps or config.stop_on_bad_step}
    names = [name for name in is_on if is_on[name] or name in forced]
    return {name: importlib.import_module(f"hooklog.{name}.feature").begin(parts) for name in names}


def _operations_for(record: Collection[str], *parts: Any) -> Operations | None:
    if not (internals.SEES_OPERATIONS and ("attention" in record or "routing" in record)):
        return None
    from hooklog.attention.graph_operations import AllOperations

    return AllOperations(record, *parts)


def _refuse_absent_trackers(config: Config) -> None:
    for name in config.trackers:
        if importlib.util.find_spec(name) is None:
            raise ConfigError(f"trackers has {name}, which is not installed. Run: pip install {name}")


def _refuse_clock_options(config: Config) -> None:
    for option in ("min_seconds", "budget"):
        if getattr(config, option) is not None and topology.rank_and_world()[1] > 1:
            raise ConfigError(
                f"{option} goes by each process's own clock, so ranks would sample different steps. Use every instead."
            )
