"""`HookLogCallback` for the transformers Trainer."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from hooklog.config import Config, refuse_unknown, resolve
from hooklog.core.steps.numbering import StepEnd, Steps
from hooklog.problems import Problems
from hooklog.sinks.folders import announced_run_folder
from hooklog.trainers import Fit, TrainerAdapter
from hooklog.watcher import check_state, is_enabled

try:
    from transformers.trainer_callback import CallbackHandler, TrainerCallback
except ImportError as error:
    raise ImportError(
        "hooklog.transformers needs transformers. Run: pip install transformers accelerate "
        "(hooklog's `transformers` extra)."
    ) from error

STATE_FILE = "hooklog_state.json"
# Sampling more often than this only to meet the Trainer's interval would cost too much.
_LEAST_DIVISOR = 10


class HookLogCallback(TrainerAdapter, TrainerCallback):
    """Stream activation histograms and gradient norms beside the Trainer's own TensorBoard logs.

    Steps are numbered as the Trainer logs them: the first update is step 1.

    Args:
        config: A `hooklog.Config`, a mapping, or the path of a YAML file.
        log_dir: A folder or URL to write to, in place of the Trainer's.
        **options: Fields of `hooklog.Config`. They win over `config`.
    """

    def __init__(self, config: Any = None, *, log_dir: str | os.PathLike[str] | None = None, **options: Any) -> None:
        refuse_unknown(options, also=("config", "log_dir"))
        super().__init__(resolve(config, options), log_dir)
        self._also_every = 0
        """The Trainer's logging interval, where the samples' own does not divide it."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        resumed = (
            self._read_state(self._state_file(args, state)) if state.global_step and is_enabled(self.config) else {}
        )
        self._restore(resumed)
        interval = int(state.logging_steps or 0) if args.logging_strategy == "steps" else 0
        every = _default_every(interval, self.config) if self.config.every_is_default and interval else None
        self._also_every = interval if every and interval % every else 0
        writer = _trainers_writer()
        optimizers = [] if kwargs.get("optimizer") is None else [kwargs["optimizer"]]
        fit = Fit(kwargs["model"], Steps(StepEnd.TRAINER, first=1, every=every), state.global_step + 1, optimizers)
        self._open(fit, lambda: writer or _folder(args, resumed))

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._session is None:
            return
        step, config = state.global_step + 1, self._session.outbox.config
        if self._also_every and not step % self._also_every and config.every_is_default and step >= config.start:
            self._session.stepper.sample_next()
        self._session.stepper.begin(step)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if kwargs.get("optimizer") is not None:
            self._catch_bad_steps(kwargs["optimizer"], "step")

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._around_the_update.close()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.stopped_by is not None:
            # As after the last step of any run.
            control.should_training_stop, control.should_save = True, args.save_strategy != "no"
        if self._session is not None:
            self._session.stepper.end()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        saved = self._state_file(args, state)
        if self._session is not None and self._session.outbox.log_dir is not None and saved.parent.is_dir():
            with self._session.problems.guard("saving its state beside a checkpoint"):
                saved.write_text(json.dumps({**self._saved_state(), "log_dir": self._session.outbox.log_dir}))

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The Trainer closes its writer before this callback hears that training has ended.
        is_last = control.should_training_stop or (state.epoch or 0) > state.num_train_epochs - 1
        if self._session is not None and is_last:
            self._session.flush()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close()

    def _read_state(self, saved: Path) -> dict[str, Any]:
        """A job that was killed while it saved must still resume."""
        try:
            found: dict[str, Any] = json.loads(saved.read_bytes())
            check_state(found)
            return found
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, RecursionError) as error:
            problems = Problems(self.config.strict)
            problems.fail(f"reading {saved}", error, "Its counts and findings start afresh.")
            problems.deliver()
            return {}

    def _state_file(self, args: Any, state: Any) -> Path:
        name = self.config.tag_prefix.replace("/", ".") + STATE_FILE
        return Path(args.output_dir, f"checkpoint-{state.global_step}", name)


def _default_every(interval: int, config: Config) -> int:
    """The Trainer's own default of 500 would give a short run one sample. A divisor keeps every step that it logs."""
    divisor = max(every for every in range(1, config.every + 1) if interval % every == 0)
    if divisor >= min(interval, _LEAST_DIVISOR):
        return divisor
    # The logged steps are then requested one by one, and a request would override a limit on time.
    return config.every if config.min_seconds is None and config.budget is None else interval


def _trainers_writer() -> Any:
    """A callback is told nothing of the others, but the handler that is calling it holds them."""
    frame = sys._getframe().f_back
    while frame is not None and not isinstance(frame.f_locals.get("self"), CallbackHandler):
        frame = frame.f_back
    callbacks = [] if frame is None else frame.f_locals["self"].callbacks
    return next((writer for callback in callbacks if (writer := getattr(callback, "tb_writer", None))), None)


def _folder(args: Any, resumed: dict[str, Any]) -> str | None:
    from hooklog.core.model import topology

    if topology.rank_and_world()[0]:
        return None
    parent, given = os.path.join(args.output_dir, "runs"), getattr(args, "logging_dir", None)
    # transformers 4 fills in a new `logging_dir` for each job, which nobody chose.
    if given and re.fullmatch(r"\w+\d\d_\d\d-\d\d-\d\d_.*", os.path.relpath(given, parent)):
        given = None
    chosen = os.environ.get("TENSORBOARD_LOGGING_DIR") or given
    if not chosen and isinstance(earlier := resumed.get("log_dir"), str) and os.path.isdir(earlier):
        chosen = earlier
    return chosen or announced_run_folder(parent)
