"""What the Lightning and transformers callbacks share.

They import the core only once they are enabled, since it looks up private parts of torch.
"""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from hooklog.config import Config
from hooklog.core.steps.numbering import Steps
from hooklog.errors import BadStepError
from hooklog.sinks.tensorboard import check_log_dir
from hooklog.watcher import Listener, OnSample, Watcher, check_state, is_enabled

if TYPE_CHECKING:
    from hooklog.session import Session


class Fit(NamedTuple):
    """What a Trainer has when it begins to train."""

    model: nn.Module
    steps: Steps
    next_step: int
    """Above `steps.first` where it resumes."""
    optimizers: Sequence[Any]
    loggers: Sequence[Any] = ()


class TrainerAdapter:
    """Holds a session for the length of one fit, and its state before and after."""

    def __init__(self, config: Config, log_dir: str | os.PathLike[str] | None) -> None:
        check_log_dir(log_dir)
        self.config, self.log_dir = config, log_dir
        self.watcher: Watcher | None = None
        """The live watcher, from the start of training. It keeps its findings afterwards."""
        self.stopped_by: BadStepError | None = None
        """Under `stop_on_bad_step`, what ended the latest fit early, if anything did."""
        self._around_the_update = ExitStack()
        self._session: Session | None = None
        self._state: Mapping[str, Any] | None = None
        self._listeners: list[tuple[Callable[[Watcher, Any], object], object]] = []

    def on_finding(self, fn: Listener) -> Listener:
        """As `Watcher.on_finding`, for use before training has made the watcher."""
        self._listen(Watcher.on_finding, fn)
        return fn

    def on_sample(self, fn: OnSample) -> OnSample:
        """As `Watcher.on_sample`, for use before training has made the watcher."""
        self._listen(Watcher.on_sample, fn)
        return fn

    def add_metric(self, name: str, fn: Callable[[Any], Any]) -> None:
        """As `Watcher.add_metric`, for use before training has made the watcher."""
        self._listen(_add_metric, (name, fn))

    def _listen(self, register: Callable[[Watcher, Any], object], fn: object) -> None:
        register(self.watcher or Watcher(None), fn)
        self._listeners.append((register, fn))

    def _open(self, fit: Fit, destination: Callable[[], Any]) -> None:
        self._close()
        self._session = self.stopped_by = None
        if is_enabled(self.config):
            self._session = self._new_session(fit, destination)
        self.watcher = Watcher(self._session, steps_by_hand=self._session is None)
        for register, listener in self._listeners:
            register(self.watcher, listener)
        if self._state is not None:
            self.watcher.load_state_dict(self._state)
            self._state = None

    def _new_session(self, fit: Fit, destination: Callable[[], Any]) -> "Session | None":
        from hooklog.session import Session

        folder = self.log_dir or destination()
        return Session(fit.model, self.config, folder, fit.steps, fit.optimizers, None, fit.loggers)

    def _catch_bad_steps(self, owner: object, method: str) -> None:
        """Until `_around_the_update` is closed, this method of the Trainer's returns where an update is refused."""
        self._around_the_update.close()
        if self._session is None or not self.config.stop_on_bad_step:
            return
        update = getattr(owner, method)

        @wraps(update)
        def update_or_stop(*args: Any, **kwargs: Any) -> Any:
            try:
                return update(*args, **kwargs)
            except BadStepError as error:
                # Its traceback holds the step's tensors.
                self.stopped_by = error.with_traceback(None)
                logging.getLogger("hooklog").warning("hooklog: the Trainer is told to stop. %s", error)

        own = vars(owner)
        self._around_the_update.callback(
            partial(own.__setitem__, method, update) if method in own else partial(own.pop, method)
        )
        own[method] = update_or_stop

    def _close(self) -> None:
        self._around_the_update.close()
        if self._session is not None:
            self._session.close()

    def _saved_state(self) -> dict[str, Any]:
        if self._state is not None:
            return dict(self._state)
        return {} if self._session is None else self._session.state_dict()

    def _go_on(self) -> None:
        """For a fit that continues the last one with no checkpoint in between."""
        self._close()
        self._restore(self._saved_state())

    def _restore(self, state: Mapping[str, Any]) -> None:
        if state:
            check_state(state)
            self._state = state

    def __getstate__(self) -> dict[str, Any]:
        # A spawned process makes its own session. Lightning lends its callbacks methods of the module.
        own = {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")}
        return {**own, "watcher": None, "_session": None, "_around_the_update": ExitStack()}


def _add_metric(watcher: Watcher, name_and_function: tuple[str, Callable[[Any], Any]]) -> None:
    watcher.add_metric(*name_and_function)
