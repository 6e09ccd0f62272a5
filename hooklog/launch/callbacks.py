"""Lend a script's Trainer hooklog's own callback for the length of a fit, so that steps are the Trainer's."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from hooklog.core.steps.numbering import StepEnd
from hooklog.launch import discovery
from hooklog.launch.autowatch import AutoWatch
from hooklog.problems import Problems
from hooklog.session import Session
from hooklog.trainers import Fit, TrainerAdapter
from hooklog.watcher import is_enabled


class _Lent(TrainerAdapter):
    """Comes before a Trainer's callback among the bases. It leaves nothing in the script's checkpoints."""

    watch: AutoWatch
    callbacks: Callable[[], list[Any]]

    def _new_session(self, fit: Fit, destination: Callable[[], Any]) -> Session | None:
        run = self.watch.run
        # A LightningModule's own callbacks come after this one, and have no session yet.
        others = (one for one in self.callbacks() if isinstance(one, TrainerAdapter) and one is not self)
        if any(is_enabled(other.config) for other in others):
            run.leave_to_the_script()
            return None
        if not self.watch.gives_up(fit.model):
            return None
        problems, session = Problems(self.config.strict), None
        found = discovery.in_trainer(fit.model, fit.optimizers)
        run.name_all([found.model], has_company=False)
        with run.watching(found.model, problems):
            resumes, opened = fit.next_step > fit.steps.first, run.new_session(found, fit.steps, fit.optimizers)
            run.open(opened, found, fit.next_step, resumes, loggers=fit.loggers, ends=StepEnd.TRAINER)
            session = opened
        problems.deliver()
        return session

    def _saved_state(self) -> dict[str, Any]:
        return {}

    def _restore(self, state: Any) -> None:
        pass

    def on_fit_start(self, *_: Any) -> None:
        """Lightning's check of the filters. Whether a mismatch is an error is decided when training starts."""

    def on_save(self, *_: Any, **__: Any) -> None:
        """transformers' saving of the state."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned process is not watched.
        return _inert, (type(self).__bases__[1],)


def _inert(callback: type) -> Any:
    return callback(enabled=False)


@cache
def _lent_class(adapter: str) -> type:
    return type("HookLogCallback", (_Lent, importlib.import_module(adapter).HookLogCallback), {})


@contextmanager
def lent(watch: AutoWatch, trainer: Any, adapter: str, callbacks: Callable[[], list[Any]]) -> Iterator[None]:
    """`adapter` is the callback's module. `callbacks` gives the Trainer's list, which Lightning replaces as it fits."""
    callback = _lent_class(adapter)(watch.run.config)
    callback.watch, callback.callbacks = watch, callbacks
    callbacks().append(callback)
    try:
        with watch.leaving_to(trainer):
            yield
    finally:
        callbacks()[:] = [other for other in callbacks() if other is not callback]
        callback._close()  # transformers tells no callback of an exception
