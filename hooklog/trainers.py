"""What the Lightning and transformers callbacks share."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from hooklog.config import Config, checks
from hooklog.core.steps.numbering import Steps
from hooklog.session import Session
from hooklog.watcher import Listener, OnSample, Watcher, check_state, is_enabled


class TrainerAdapter:
    """Holds a session for the length of one fit, and its state before and after."""

    def __init__(self, config: Config, log_dir: str | os.PathLike[str] | None) -> None:
        if log_dir is not None and not (isinstance(log_dir, str | os.PathLike) and os.fspath(log_dir)):
            raise checks.refuse("log_dir", log_dir, "a folder or a URL")
        self.config, self.log_dir = config, log_dir
        self.watcher: Watcher | None = None
        """The live watcher, from the start of training. It keeps its findings afterwards."""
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

    def _listen(self, register: Callable[[Watcher, Any], object], fn: object) -> None:
        register(self.watcher or Watcher(None), fn)
        self._listeners.append((register, fn))

    def _open(
        self,
        model: nn.Module,
        destination: Callable[[], Any],
        steps: Steps,
        optimizers: Sequence[Any],
        loggers: Sequence[Any] = (),
    ) -> None:
        self._close()
        self._session = None
        if is_enabled(self.config):
            self._session = Session(model, self.config, self.log_dir or destination(), steps, optimizers, None, loggers)
        self.watcher = Watcher(self._session, steps_by_hand=self._session is None)
        for register, listener in self._listeners:
            register(self.watcher, listener)
        if self._state is not None:
            self.watcher.load_state_dict(self._state)
            self._state = None

    def _close(self) -> None:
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
        return {**own, "watcher": None, "_session": None}
