"""`hooklog run`: run an unedited script, and watch each model that it trains.

Nothing here imports torch before the script does, since a script may first set variables that torch reads at import.
"""

import atexit
import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from operator import attrgetter
from types import ModuleType
from typing import TYPE_CHECKING, Any

from hooklog.config import Config
from hooklog.launch import script
from hooklog.problems import Problems
from hooklog.sinks.folders import Folder

if TYPE_CHECKING:
    from hooklog.launch.autowatch import AutoWatch

_NOTHING_FOUND = (
    "hooklog: found nothing to watch: no torch optimizer stepped the parameters of a module in this process. If the "
    "script starts its own workers, run it under `torchrun -m hooklog run`. Otherwise call hooklog.watch(model) in it, "
    "with manual_step=True if it updates the weights by hand."
)
# By the module of each Trainer: the method that trains, hooklog's module for it, and where it keeps its callbacks.
_TRAINERS = {
    "lightning.pytorch.trainer.trainer": ("fit", "hooklog.lightning", "callbacks"),
    "pytorch_lightning.trainer.trainer": ("fit", "hooklog.lightning", "callbacks"),
    "transformers.trainer": ("train", "hooklog.transformers", "callback_handler.callbacks"),
}


class Launch:
    """One `hooklog run` command."""

    def __init__(
        self,
        command: Sequence[str],
        is_module: bool,
        config: Config,
        log_dir: str | None,
        first_step: int | None = None,
    ) -> None:
        """A script that does not exist, or a folder that cannot be written, raises here."""
        self._script = script.prepare(command, is_module)
        if log_dir is not None:
            folder = Folder(log_dir)
            folder.check_writable()
            log_dir = folder.identity  # the script may change its working folder
        self._config, self._log_dir, self._first_step = config, log_dir, first_step
        self._problems = Problems(config.strict)
        self._watch: AutoWatch | None = None
        self._is_disabled = self._has_failed = False
        self._lock = threading.RLock()

    def run(self) -> int:
        """What the script raises, `SystemExit` too, is left to the interpreter."""
        script.after_import("torch", self._notice_optimizers)
        for name, how in _TRAINERS.items():
            script.after_import(name, functools.partial(self._notice_fits, *how))
        # Registered first, so that it runs after the sessions have closed.
        atexit.register(self._say_last_line, os.getpid())
        try:
            self._script()
        except BaseException as error:
            self._has_failed = not (isinstance(error, SystemExit) and not error.code)
            raise
        return 0

    def _is_enabled(self) -> bool:
        from hooklog.watcher import is_enabled

        self._is_disabled = self._is_disabled or not is_enabled(self._config)
        return not self._is_disabled

    def _auto_watch(self) -> "AutoWatch | None":
        with self._lock:
            if self._watch is None and self._is_enabled():
                from hooklog.launch.autowatch import AutoWatch
                from hooklog.launch.run import LaunchedRun

                self._watch = AutoWatch(LaunchedRun(self._config, self._log_dir), self._first_step)
        return self._watch

    def _notice_optimizers(self, _: ModuleType) -> None:
        # It may be hooklog.watcher that is importing torch. The first optimizer then asks again.
        with suppress(ImportError):
            if not self._is_enabled():
                return
        from hooklog.core import patches

        # Unpickling and `load_state_dict` both go through `__setstate__`.
        for patch, restores in ((patches.OPTIMIZER_INIT, False), (patches.OPTIMIZER_SETSTATE, True)):
            patch.replace_with(functools.partial(self._set_up, restores))
            patch.apply()
        if not patches.OPTIMIZER_INIT.exists():
            self._auto_watch()  # it still hears of updates

    def _set_up(self, restores: bool, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        watch = None
        with self._problems.guard("starting"):
            watch = self._auto_watch()
        self._problems.deliver()
        if watch is not None and args:
            watch.add(args[0], restores)
        return result

    def _notice_fits(self, method: str, adapter: str, callbacks: str, module: ModuleType) -> None:
        with self._problems.guard(f"following {module.__name__}"):
            stock = getattr(module.Trainer, method)

            @functools.wraps(stock)
            def fit(trainer: Any, *args: Any, **kwargs: Any) -> Any:
                with ExitStack() as stack:
                    with self._problems.guard("giving the Trainer a callback"):
                        self._lend(stack, trainer, adapter, functools.partial(attrgetter(callbacks), trainer))
                    self._problems.deliver()
                    return stock(trainer, *args, **kwargs)

            setattr(module.Trainer, method, fit)
        self._problems.deliver()

    def _lend(self, stack: ExitStack, trainer: Any, adapter: str, callbacks: Callable[[], list[Any]]) -> None:
        if (watch := self._auto_watch()) is not None:
            from hooklog.launch.callbacks import lent

            stack.enter_context(lent(watch, trainer, adapter, callbacks))
            if self._first_step is not None:
                self._problems.warn("first step", "a Trainer numbers its own steps, so --first-step does not apply.")

    def _say_last_line(self, process: int) -> None:
        if os.getpid() != process or self._is_disabled:
            return
        if self._watch is not None and self._watch.run.has_found:
            self._watch.run.say_what_was_found()
        elif not self._has_failed and os.environ.get("RANK", "0") == "0":
            print(_NOTHING_FOUND, file=sys.stderr)
