"""The one core behind every adapter: a model's recorder, its schedule and its way out to disk.

An adapter only says where steps begin and end. In a plain loop the optimizer says it.
"""

import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from torch import nn

from hooklog import lifetime
from hooklog.config import Config
from hooklog.core import internals
from hooklog.core.model import topology
from hooklog.core.model.selection import unwrap
from hooklog.core.steps import updates
from hooklog.core.steps.recorder import Recorder
from hooklog.core.steps.schedule import Schedule
from hooklog.core.steps.stepper import StepEnd, Stepper
from hooklog.core.steps.updates import Update
from hooklog.errors import ConfigError
from hooklog.outlet import Outlet
from hooklog.problems import Problems
from hooklog.publish.sink import check_destination
from hooklog.publish.worker import is_background
from hooklog.schema.documents import Finding

STATE_VERSION = 1
# By model. Watching one again, into the same folder, goes on with its steps.
_latest: "weakref.WeakValueDictionary[int, Session]" = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Steps:
    """How an adapter's steps are ended and numbered."""

    ends: StepEnd
    first: int = 0
    counter: Callable[[], int] | None = None
    every: int | None = None
    shift: int = 0
    in_training_step: Callable[[], bool] = lambda: False


class Session:
    def __init__(
        self,
        model: nn.Module,
        config: Config,
        destination: Any,
        steps: Steps,
        optimizers: Sequence[Any] = (),
        scaler: Any = None,
    ) -> None:
        """A bad setting raises here, before any hook is attached or an earlier watcher is disturbed."""
        check_destination(destination)
        _refuse_clock_options(config)
        self._config, self._steps = config, steps
        self.problems = problems = Problems(config.strict)
        self._recorder = Recorder(model, config, problems, optimizers)
        self._recorder.scaler = scaler
        self._guard = self._recorder.tools.guard
        self._run = self._guard.run
        self.selection = self._recorder.tools.selection
        model = unwrap(model)
        self._schedule = Schedule(config, self._seconds_spent, steps.every or config.every, steps.shift)
        self.outlet = Outlet(config, destination, problems, type(model).__name__, self._after_incident)
        self._stepper = Stepper(self._recorder, self._schedule, self.outlet, steps.ends, steps.in_training_step)
        self.step, self._stride = steps.first, 1
        self._last_counted: int | None = None
        self.is_open = True
        self.listeners: list[Callable[[Finding], object]] = []
        self._step_is_open = False
        self._may_overwrite = self.outlet.holds_earlier_steps
        self._captured: tuple[int, set[str]] = (-1, set())
        self._gradient_mark: tuple[int, int] | None = None

        earlier, _latest[id(model)] = _latest.get(id(model)), self
        replaces = earlier is not None and earlier.is_open and self.outlet.continues(earlier.outlet)
        lifetime.end_session_of(model)
        lifetime.begin(model, self)
        self._recorder.start()
        updates.listen(self)
        if steps.ends is not StepEnd.TRAINER:
            self.begin_step(steps.first)
            if earlier is not None and replaces and not steps.first and steps.counter is None:
                self.load_state_dict(earlier.state_dict())
        problems.deliver()

    # Steps.

    def begin_step(self, step: int) -> None:
        """A Trainer calls this for each micro-batch. A step takes the number of its last."""
        if not self.is_open:
            return
        if self._step_is_open and (step == self.step or self._stepper.is_paused):
            self.step = step
            self._run("attaching hooks", self._stepper.resume)
            return
        self._close_step()
        self.step, self._step_is_open = step, True
        self._run("attaching hooks", self._stepper.begin, step)

    @property
    def has_updated(self) -> bool:
        return self._stepper.has_updated

    def pause(self) -> None:
        if self.is_open:
            self._run("removing hooks", self._stepper.pause)

    def end_step(self) -> None:
        """For a Trainer, which says itself when the next one begins."""
        if self.is_open:
            self._close_step()
            self.pause()
            self._at_boundary()

    def advance(self, steps: int = 1) -> None:
        """End this step and begin the next."""
        if not self.is_open:
            return
        if steps > 1:
            # A new optimizer has taken over as the clock. What was recorded meanwhile spans several steps.
            self._schedule.requested |= self._stepper.is_sampling
            self._run("dropping a sample", self._stepper.discard)
        elif self._steps.counter is None and not self._may_overwrite and self._stepper.passes_over(self.step + 1):
            # Most steps end here, so it is kept short.
            self.step, self._gradient_mark = self.step + 1, self._run("ending a step", self._mark_gradient)
            self._hand_over()
            self._at_boundary()
            return
        self.step += steps - 1
        try:
            self._run("reading the step counter", self._read_counter)
            self._close_step()
        finally:
            self._gradient_mark = self._run("ending a step", self._mark_gradient)
            self.begin_step(self.step + self._stride)
        self._at_boundary()

    def _close_step(self) -> None:
        if not self._step_is_open:
            return
        self._step_is_open = False
        if self._may_overwrite:
            self._may_overwrite = False
            if self.step == (self._steps.first if self._steps.ends is StepEnd.TRAINER else 0):
                self.problems.warn(
                    "overwrite",
                    f"{self.outlet.log_dir} already holds steps, and this run starts from {self.step}, so "
                    "TensorBoard will hide them. To resume, pass step=, call load_state_dict() or give the Trainer a "
                    "checkpoint. For a new run, use a new folder.",
                )
        if not self._stepper.is_idle:
            self._run("finishing a sample", self._stepper.end, self.step)
        self._hand_over()

    def _hand_over(self, wait: bool = False) -> None:
        if self._recorder.tools.transfer.in_flight:
            self._run("handing a sample over", self._stepper.hand_over, wait)

    def _read_counter(self) -> None:
        """The next step must be chosen before its forward, so it is guessed from the counter's last stride."""
        if self._steps.counter is not None:
            self.step = operator.index(self._steps.counter())
            if self._last_counted is not None:
                self._stride = max(0, self.step - self._last_counted)
                if self.step < self._last_counted:
                    self._schedule.restart()
            self._last_counted = self.step

    def _at_boundary(self) -> None:
        if self.problems.waiting:
            self.problems.deliver()
        findings = self.outlet.publisher.unannounced
        while findings:
            finding = findings.popleft()
            for listener in tuple(self.listeners):
                listener(finding)

    def _seconds_spent(self) -> float | None:
        # Work that is still queued has not been paid for yet.
        return None if self.outlet.backlog_bytes else self._guard.seconds + self.outlet.seconds

    def scaler_unscales(self, scaler: Any) -> None:
        if not (self._stepper.is_idle or internals.is_capturing()):
            self._run("reading the loss scale", self._stepper.scaler_unscales, scaler)

    def update_begins(self, update: Update) -> None:
        if not (self._stepper.is_idle or internals.is_capturing()):
            self._run("reading weights", self._stepper.update_begins, update)

    def update_ended(self, update: Update) -> None:
        if self._stepper.only_ticks(update):
            self.advance()
        elif steps := self._run("following an optimizer", self._stepper.update_ended, update, self.step):
            self.advance(steps)
        else:
            self._hand_over()

    # Requests.

    def sample_next(self) -> None:
        if not self.is_open or (self._stepper.is_sampling and not self._stepper.is_recording):
            return
        if self._steps.ends is StepEnd.TRAINER or self._stepper.is_sampling or self._has_had_a_backward():
            self._schedule.requested = True
        else:
            self._run("attaching hooks", self._stepper.sample_now)

    def _mark_gradient(self) -> tuple[int, int] | None:
        slots = self.selection.all_parameters
        parameter = slots[-1].get() if slots else None
        gradient = None if parameter is None else parameter.grad
        return None if gradient is None else (id(gradient), internals.version_of(gradient))

    def _has_had_a_backward(self) -> bool:
        """With no hooks on, only `.grad` can tell. Zeroing it in place is one change, and a backward another."""
        now, then = self._mark_gradient(), self._gradient_mark
        return now is not None and (then is None or now[0] != then[0] or now[1] > then[1] + 1)

    def _after_incident(self) -> None:
        # One rank alone would sample a step that the others do not.
        self._schedule.requested |= not topology.is_distributed()

    @contextmanager
    def capture(self, label: str, step: int | None = None) -> Iterator[None]:
        def current_step() -> int:
            counter = self._steps.counter
            return step if step is not None else self.step if counter is None else operator.index(counter())

        def claim() -> int | None:
            now = current_step()
            if self._captured[0] != now:
                self._captured = (now, set())
            if label not in self._captured[1]:
                self._captured[1].add(label)
                return now
            self.problems.warn(("capture", label), f"capture({label!r}) ran twice at step {now}. The first is kept.")
            return None

        if not self.is_open:
            yield
            return
        try:
            with self._stepper.capture(label, claim):
                yield
        finally:
            self._hand_over()
        self.problems.deliver()

    def state_dict(self) -> dict[str, Any]:
        publisher = self.outlet.publisher
        return {
            "version": STATE_VERSION,
            "step": self.step,
            "dropped_steps": self.outlet.dropped,
            "overflow_steps": publisher.overflows,
            "findings": [asdict(finding) for finding in publisher.findings],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        publisher = self.outlet.publisher
        publisher.dropped, publisher.overflows = state["dropped_steps"], state["overflow_steps"]
        publisher.findings[:] = loaded = [Finding(**fields) for fields in state["findings"]]
        if self.is_open and self._steps.ends is not StepEnd.TRAINER:
            self._run("dropping a sample", self._stepper.discard)
            self._schedule.restart()
            self._step_is_open = False
            self._hand_over(wait=True)
            self.outlet.restart(state["step"], loaded)
            self.begin_step(state["step"])

    # The end.

    def flush(self) -> None:
        if self.is_open:
            self._run("finishing a sample", self._stepper.finish_ended)
            self._hand_over(wait=True)
            self.outlet.flush()
            self._at_boundary()

    def close(self, unattended: bool = False) -> None:
        """`unattended` is for exit and the collector, where no function of the user's should run."""
        if not self.is_open:
            return
        if self._guard.postpone(partial(self.close, unattended)):
            # A signal handler may end the process without returning.
            self.outlet.flush()
            return
        self.is_open = False
        try:
            if self._step_is_open and self._stepper.is_recording and self._steps.counter is not None:
                self._run("reading the step counter", self._read_counter)
            self._run("finishing a sample", self._stepper.close, self.step)
            self._hand_over(wait=True)
        finally:
            self._detach(tidy=not unattended)
            self.outlet.close()
        if unattended:
            self.listeners.clear()
        self._at_boundary()

    def abandon(self) -> None:
        """In a forked child, which has the hooks and no background thread."""
        self.is_open = False
        self._detach(tidy=False, has_waited=True)

    def _detach(self, tidy: bool, has_waited: bool = False) -> None:
        updates.stop_listening(self, tidy)
        lifetime.end(self, has_waited or not is_background())
        self._guard.is_shut = True
        self._stepper.abandon()
        self._recorder.stop()

    def wait(self) -> None:
        self.outlet.wait()


def _refuse_clock_options(config: Config) -> None:
    for option in ("min_seconds", "budget"):
        if getattr(config, option) is not None and topology.rank_and_world()[1] > 1:
            raise ConfigError(
                f"{option} goes by each process's own clock, so ranks would sample different steps. Use every instead."
            )
