"""The one core behind every adapter: it puts a watcher's parts together, and takes them apart at the end.

An adapter only tells the session's `stepper` where steps begin and end. In a plain loop the optimizer says it.
"""

import importlib.util
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from torch import nn

from hooklog import lifetime
from hooklog.config import Config
from hooklog.core.guard import Guard
from hooklog.core.model import topology
from hooklog.core.model.selection import Selection, unwrap, wrappers
from hooklog.core.steps import updates
from hooklog.core.steps.captures import Captures
from hooklog.core.steps.clock import Clock
from hooklog.core.steps.numbering import StepEnd, Steps
from hooklog.core.steps.recorder import Recorder
from hooklog.core.steps.schedule import Schedule
from hooklog.core.steps.stepper import Stepper
from hooklog.errors import ConfigError
from hooklog.outlet import Outlet
from hooklog.problems import Problems
from hooklog.publish.publisher import Totals
from hooklog.publish.worker import is_background
from hooklog.schema.documents import Finding
from hooklog.sinks.tensorboard import check_destination

STATE_VERSION = 1
# By model. Watching one again, into the same folder, goes on with its steps.
_latest: "weakref.WeakValueDictionary[int, Session]" = weakref.WeakValueDictionary()


class Session:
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
        self._steps, self._config = steps, config
        self.problems = problems = Problems(config.strict)
        self._guard = guard = Guard(problems)
        layout, model = topology.Topology(list(wrappers(model))), unwrap(model)
        self.selection = Selection(model, config)
        clock = Clock(self.selection, layout.deepspeed, optimizers)
        self._schedule = Schedule(config, self._seconds_spent, steps)
        self._recorder = Recorder(config, self.selection, layout, clock, self._schedule, guard, scaler)
        self.outlet = Outlet(
            config, destination, problems, type(model).__name__, self._after_incident, loggers, self._write_out
        )
        self._captures = Captures(self._recorder, guard)
        self.stepper = Stepper(steps, self._recorder, clock, self._schedule, guard, self._at_boundary)
        self.is_open = True
        self.listeners: list[Callable[[Finding], object]] = []
        self._may_overwrite = self.outlet.holds_earlier_steps

        earlier, _latest[id(model)] = _latest.get(id(model)), self
        replaces = earlier is not None and earlier.is_open and self.outlet.continues(earlier.outlet)
        lifetime.end_session_of(model)
        lifetime.begin(model, self)
        self._recorder.start(self.outlet)
        updates.listen(self.stepper)
        if steps.ends is not StepEnd.TRAINER:
            self.stepper.begin(steps.first)
            if earlier is not None and replaces and not steps.first and steps.counter is None:
                self.load_state_dict(earlier.state_dict())
        problems.deliver()

    def _at_boundary(self) -> None:
        """Between steps it is safe to warn, and to call the user's functions."""
        if self._may_overwrite and self.stepper.first_ended is not None:
            self._warn_of_overwriting(self.stepper.first_ended)
        if self.problems.waiting:
            self.problems.deliver()
        if self.outlet.samples.waiting:
            self.outlet.samples.announce()
        findings = self.outlet.unannounced
        while findings:
            finding = findings.popleft()
            for listener in tuple(self.listeners):
                listener(finding)

    def _warn_of_overwriting(self, first: int) -> None:
        self._may_overwrite = False
        if first == (self._steps.first if self._steps.ends is StepEnd.TRAINER else 0):
            self.problems.warn(
                "overwrite",
                f"{self.outlet.log_dir} already holds steps, and this run starts from {first}, so TensorBoard will "
                "hide them. To resume, pass step=, call load_state_dict() or give the Trainer a checkpoint. For a "
                "new run, use a new folder.",
            )

    def _seconds_spent(self) -> float | None:
        # Work that is still queued has not been paid for yet.
        return None if self.outlet.backlog_bytes else self._guard.seconds + self.outlet.seconds

    def _after_incident(self) -> None:
        # One rank alone would sample a step that the others do not.
        self._schedule.requested |= not topology.is_distributed()

    def configure(self, options: Mapping[str, Any]) -> None:
        """A bad setting raises before anything has changed."""
        config = replace(self._config, **options)
        _refuse_clock_options(config)
        if self.is_open and (model := self.selection.model()) is not None:
            Selection(model, config)
            self._config = config
            self.stepper.configure(config, partial(self.outlet.configure, config))

    @contextmanager
    def capture(self, label: str, step: int | None = None) -> Iterator[None]:
        with self._captures.record(label, self.stepper.numbers.current if step is None else lambda: step):
            yield
        self.problems.deliver()

    def state_dict(self) -> dict[str, Any]:
        dropped, overflows, findings = self.outlet.totals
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
            self.outlet.load(Totals(state["dropped_steps"], state["overflow_steps"], findings), step)

    def flush(self) -> None:
        if self.is_open:
            self._write_out()
            self._at_boundary()

    def _write_out(self) -> None:
        if self.is_open:
            self.stepper.flush()
            self.outlet.flush()

    def close(self, unattended: bool = False, waits: bool = True) -> None:
        """`unattended` is for exit and the collector, where no function of the user's should run."""
        if not self.is_open:
            return
        if self._guard.postpone(partial(self.close, unattended, waits)):
            # A signal handler may end the process without returning.
            if waits:
                self.outlet.flush()
            return
        self.is_open = False
        try:
            self.stepper.close()
        finally:
            self._detach(tidy=not unattended, has_waited=waits and not is_background())
            self.outlet.close(waits)
        if unattended:
            self.listeners.clear()
            self.outlet.samples.listeners.clear()
        self._at_boundary()

    def abandon(self) -> None:
        """In a forked child, which has the hooks and no background thread."""
        self.is_open = False
        self._detach(tidy=False, has_waited=True)

    def _detach(self, tidy: bool, has_waited: bool) -> None:
        updates.stop_listening(self.stepper, tidy)
        lifetime.end(self, has_waited)
        self._guard.is_shut = True
        self.stepper.abandon()
        self._recorder.stop()

    def wait(self) -> None:
        self.outlet.wait()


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
