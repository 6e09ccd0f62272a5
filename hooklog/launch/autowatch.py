"""Watch each model that the script's own loop trains, from its first forward.

Only an update shows that a model trains, what else does, and so what to call it. By then the first step's passes are
over. So a standby session starts when the optimizer is made, and writes nothing until the update confirms it.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from torch import nn

from hooklog import lifetime
from hooklog.core.steps import updates
from hooklog.core.steps.numbering import StepEnd, Steps
from hooklog.errors import ConfigError
from hooklog.launch import discovery
from hooklog.launch.discovery import Found
from hooklog.launch.run import LaunchedRun
from hooklog.problems import Problems
from hooklog.session import Session

# A search reads every object in the process, and some loops make a new optimizer at each step.
MAX_SEARCHES = 32


class _Standby(NamedTuple):
    """It must not refer to its model, which would then never be freed."""

    session: Session
    trained: set[int]
    copies: list[str]
    step: int


class AutoWatch:
    """Hears of every optimizer and every update in the process."""

    def __init__(self, run: LaunchedRun, first_step: int | None = None) -> None:
        self.run, self._first_step = run, first_step
        self._problems = Problems(run.config.strict)
        self._first_steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """For each optimizer, the number of its first step in this process."""
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._unpickled: weakref.WeakSet[Any] = weakref.WeakSet()
        self._standbys: weakref.WeakKeyDictionary[nn.Module, _Standby] = weakref.WeakKeyDictionary()
        self._trainers: list[Any] = []
        self._searches = self._early_searches = 0
        self._lock = threading.RLock()
        updates.listen(self)

    def add(self, optimizer: Any, is_restored: bool = False) -> None:
        """It has just been made, or given a saved state."""
        if is_restored and optimizer not in self._first_steps:
            self._unpickled.add(optimizer)
        if optimizer not in self._stepped:
            self._guarded(self._note, optimizer)

    def update_begins(self, update: updates.Update) -> None:
        if update.optimizer not in self._stepped and not _only_makes_state():
            self._stepped.add(update.optimizer)
            self._guarded(self._watch_what_it_trains, update.optimizer)

    def update_ended(self, update: updates.Update) -> None:
        if update.optimizer not in self._stepped and _only_makes_state():
            self._guarded(self._start_over, update.optimizer)

    def scaler_unscales(self, *_: Any, **__: Any) -> None:
        pass

    @contextmanager
    def leaving_to(self, trainer: Any) -> Iterator[None]:
        """Its callback watches its model. A tuner takes callbacks away, so nothing sees the tuner's trial steps."""
        self._trainers.append(trainer)
        try:
            yield
        finally:
            self._trainers.remove(trainer)
            self._stepped = weakref.WeakSet()  # the script's own loop may go on with the Trainer's optimizer

    def gives_up(self, model: nn.Module) -> bool:
        """To a Trainer's callback. False if some of it is watched already."""
        parameters = set(discovery.parameters_in(model))
        with self._lock:
            self._dismiss(parameters)
        self.run.note_the_scripts_own(parameters)
        return all(parameters.isdisjoint(discovery.parameters_in(other)) for _, other in lifetime.watched())

    def _guarded(self, work: Callable[[Any], None], optimizer: Any) -> None:
        with self._lock:
            try:
                work(optimizer)
            except ConfigError:
                raise
            except Exception as error:
                self._problems.fail_now("looking for a model to watch", error)
            self._problems.deliver()

    def _taken(self) -> set[int]:
        """The parameters that are watched already, or are a Trainer's."""
        standbys = [standby.session for standby in self._standbys.values()]
        models = [model for session, model in lifetime.watched() if session not in standbys]
        models += [trainer.model for trainer in self._trainers[:] if trainer.model is not None]
        return {key for model in models for key in discovery.parameters_in(model)}

    def _models_behind(self, taken: set[int]) -> list[Found]:
        # The script's own watcher may be on a part of a model. That model is then the script's to watch.
        found = discovery.find_models(list(self._first_steps), taken)
        return [one for one in found if taken.isdisjoint(one.trained)]

    def _first_step_of(self, found: Found) -> int:
        counts = (step for one, step in self._first_steps.items() if found.trained & discovery.trained_by(one).keys())
        return max(counts, default=0)

    def _count(self, optimizer: Any) -> int:
        if self._first_step is None or self.run.has_begun:
            return discovery.steps_taken(optimizer)
        return self._first_step

    # Before the first update.

    def _note(self, optimizer: Any) -> None:
        self._first_steps[optimizer] = self._count(optimizer)
        self._stand_by(optimizer)

    def _start_over(self, optimizer: Any) -> None:
        self._dismiss(set(discovery.trained_by(optimizer)))
        self._stand_by(optimizer)

    def _stand_by(self, optimizer: Any) -> None:
        """Another optimizer's model may be in the middle of a step, so only this one's are started."""
        trained, taken = set(discovery.trained_by(optimizer)), self._taken()
        # An optimizer is searched for when it is made, and again when it is restored.
        if trained <= taken or self._early_searches >= 2 * MAX_SEARCHES:
            return
        self._early_searches += 1
        for found in self._models_behind(taken):
            step = self._first_step_of(found)
            if found.trained & trained and self._standby_for(found, step) is None:
                self._dismiss(found.trained)
                with suppress(ConfigError):  # the first update reports it, if there is one
                    session = self.run.new_session(found, Steps(StepEnd.OPTIMIZER, step))
                    self._standbys[found.model] = _Standby(session, found.trained, found.copies, step)

    def _standby_for(self, found: Found, step: int) -> Session | None:
        standby = self._standbys.get(found.model)
        if standby is None or not standby.session.is_open or (standby.copies, standby.step) != (found.copies, step):
            return None
        return standby.session

    def _dismiss(self, parameters: set[int]) -> None:
        for model, standby in list(self._standbys.items()):
            if not parameters.isdisjoint(standby.trained):
                del self._standbys[model]
                standby.session.close(unattended=True, waits=False)

    # At the first update.

    def _watch_what_it_trains(self, optimizer: Any) -> None:
        if optimizer not in self._first_steps:
            self._first_steps[optimizer] = self._count(optimizer)
        trained, taken = set(discovery.trained_by(optimizer)), self._taken()
        self.run.note_the_scripts_own(trained)
        try:
            if trained <= taken:
                return
            self._searches += 1
            if self._searches > MAX_SEARCHES:
                message = f"models are looked for behind the first {MAX_SEARCHES} optimizers only."
                self._problems.warn("searches", message)
                return
            models = self._models_behind(taken)
            # A checkpoint may hold a whole model and optimizer, beside the ones that the script builds. Only one
            # pair goes on to train, and it must get the name that it had in the first job.
            is_unpickled = optimizer in self._unpickled
            peers = (one for one in self._first_steps if (one in self._unpickled) == is_unpickled)
            in_use = {key for one in peers for key in discovery.trained_by(one)}
            self.run.name_all([found.model for found in models if found.trained & in_use], has_company=bool(taken))
            # Another optimizer's model may be between a forward and its backward. It waits for its own update.
            for found in (found for found in models if found.trained & trained):
                with self.run.watching(found.model, self._problems):
                    self._watch(found, optimizer)
        finally:
            self._dismiss(trained)

    def _watch(self, found: Found, optimizer: Any) -> None:
        step = self._first_step_of(found)
        if (session := self._standby_for(found, step)) is not None:
            del self._standbys[found.model]
            self.run.open(session, found, step, resumes=step > 0)
            return
        # The model was put together after its optimizer, and this step's passes are over. Its update still counts,
        # which tells the order of several optimizers.
        self._dismiss(found.trained)
        session = self.run.new_session(found, Steps(StepEnd.OPTIMIZER, step), [optimizer], start=step + 1)
        self.run.open(session, found, step, resumes=step > 0, is_under_way=True)
        if self.run.config.start <= step + 1:
            # An optimizer that is given a closure has yet to run this step's last micro-batch.
            session.stepper.sample_next(may_be_this_step=False)


def _only_makes_state() -> bool:
    """torch.distributed.checkpoint steps a new optimizer with zero gradients, to have a state to load into."""
    frame = sys._getframe().f_back
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("torch.distributed.checkpoint"):
        frame = frame.f_back
    return frame is not None
