"""`HookLogCallback` for `pytorch_lightning` and `lightning.pytorch`, whichever are installed."""

import importlib
import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from hooklog.config import Options, checks, refuse_unknown, resolve
from hooklog.core.steps.numbering import StepEnd, Steps
from hooklog.problems import Problems
from hooklog.trainers import Fit, TrainerAdapter
from hooklog.watcher import is_enabled


def _callback_base() -> type:
    """A Trainer accepts only its own package's `Callback`, so with both installed this derives from both."""
    bases, failure = [], None
    for package in ("lightning.pytorch", "pytorch_lightning"):
        try:
            bases.append(importlib.import_module(package).Callback)
        except ImportError as error:
            failure = error
    if not bases:
        raise ImportError(
            "hooklog.lightning needs Lightning. Run: pip install pytorch-lightning (hooklog's `lightning` extra)."
        ) from failure
    return type("Callback", tuple(dict.fromkeys(bases)), {"__module__": __name__})


if TYPE_CHECKING:
    from pytorch_lightning import Callback

    from hooklog.session import Session
else:
    Callback = _callback_base()


class HookLogCallback(TrainerAdapter, Callback):
    """Stream activation histograms and gradient norms to the Trainer's TensorBoard logger.

    Args:
        config: A `hooklog.Config`, a mapping, or the path of a YAML file.
        log_dir: A folder or URL to write to, in place of the logger's.
        validation: Also capture the first batch of each validation run, under `val_...` tags.
        **options: Fields of `hooklog.Config`. They win over `config`.
    """

    def __init__(
        self,
        config: Any = None,
        *,
        log_dir: str | os.PathLike[str] | None = None,
        validation: bool = False,
        **options: Unpack[Options],
    ) -> None:
        refuse_unknown(options, also=("config", "log_dir", "validation"))
        super().__init__(resolve(config, options), log_dir)
        self.validation = checks.flag("validation", validation)
        self._capture: ExitStack | None = None
        self._batches_in_step = 0
        self._missing: set[str] = set()

    @property
    def state_key(self) -> str:
        return f"HookLogCallback[{self.config.tag_prefix}]"

    def state_dict(self) -> dict[str, Any]:
        return self._saved_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # In the middle of a fit, this is a tuner undoing its trial steps, of which the session has taken nothing.
        if self._session is None or not self._session.is_open:
            self._restore(state_dict)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        # A filter that matches nothing should fail now, not after the sanity check.
        if is_enabled(self.config):
            from hooklog.core.model.selection import Selection, unwrap

            Selection(unwrap(pl_module), self.config)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        interval = trainer.log_every_n_steps
        every = interval if self.config.every_is_default and interval else self.config.every
        steps = Steps(
            StepEnd.TRAINER, every=every, log_interval=interval, in_training_step=_training_step_test(pl_module)
        )
        if step := self._logged_step(trainer) if is_enabled(self.config) else 0:
            self._go_on()
        self._open(Fit(pl_module, steps, step, trainer.optimizers, trainer.loggers), lambda: _writer_of(trainer))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._session is not None:
            self._session.stepper.begin(self._logged_step(trainer))
            self._catch_bad_steps(trainer.strategy, "optimizer_step")

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._session is None:
            return
        self._around_the_update.close()
        if self.stopped_by is not None:
            trainer.should_stop = True
        if self._accumulates(trainer, self._session) or self._accumulates_by_hand(trainer, pl_module):
            self._session.stepper.pause()
        else:
            self._batches_in_step = 0
            self._session.stepper.end()

    def _logged_step(self, trainer: Any) -> int:
        """The x-axis of `self.log`. `global_step` differs from it with several optimizers."""
        try:
            return int(trainer.fit_loop.epoch_loop._batches_that_stepped)
        except (AttributeError, TypeError):
            self._warn_of_missing("_batches_that_stepped", "steps are numbered by trainer.global_step")
            return int(trainer.global_step)

    def _accumulates(self, trainer: Any, session: "Session") -> bool:
        try:
            return bool(trainer.fit_loop._should_accumulate())
        except (AttributeError, TypeError):
            self._warn_of_missing("_should_accumulate", "a step ends with the first batch that updates the model")
            return not session.stepper.has_updated

    def _warn_of_missing(self, name: str, outcome: str) -> None:
        if name not in self._missing:
            self._missing.add(name)
            problems = Problems(self.config.strict)
            problems.warn(name, f"this release of Lightning has no {name} that hooklog can use, so {outcome}.")
            problems.deliver()

    def _accumulates_by_hand(self, trainer: Any, pl_module: Any) -> bool:
        """Under manual optimization Lightning counts each batch as a step, even one that only left gradients."""
        if pl_module.automatic_optimization or self._session is None or self._session.stepper.has_updated:
            return False
        from hooklog.core.steps.missing_updates import MAX_BACKWARDS_WITHOUT_STEP

        self._batches_in_step += 1
        held = (p for optimizer in trainer.optimizers for group in optimizer.param_groups for p in group["params"])
        return self._batches_in_step < MAX_BACKWARDS_WITHOUT_STEP and any(p.grad is not None for p in held)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if (
            self.validation
            and self._session is not None
            and not (batch_idx or dataloader_idx or trainer.sanity_checking)
        ):
            self._capture = ExitStack()
            self._capture.enter_context(self._session.capture("val", self._logged_step(trainer)))

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        capture, self._capture = self._capture, None
        if capture is not None:
            capture.close()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_validation_batch_end()
        self._close()


def _training_step_test(module: Any) -> Callable[[], bool]:
    reference = weakref.ref(module)
    return lambda: getattr(reference(), "_current_fx_name", None) == "training_step"


def _writer_of(trainer: Any) -> Any:
    """None, for a new folder, where the Trainer has no TensorBoard logger."""
    from hooklog.core.model import topology

    if topology.rank_and_world()[0] == 0:
        for logger in trainer.loggers:
            if any(base.__name__ == "TensorBoardLogger" for base in type(logger).__mro__):
                return logger.experiment
    return None
