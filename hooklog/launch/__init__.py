"""`hooklog run`: run an unedited script, and watch each model that it trains.

Nothing here imports torch before the script does, since a script may first set variables that torch reads at import.
"""

import atexit
import functools
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from hooklog.config import Config
from hooklog.launch import script
from hooklog.sinks.folders import Folder

if TYPE_CHECKING:
    from hooklog.launch.autowatch import AutoWatch

_NOTHING_FOUND = (
    "hooklog: found nothing to watch: no torch optimizer stepped the parameters of a module in this process. If the "
    "script starts its own workers, run it under `torchrun -m hooklog run`. Otherwise call hooklog.watch(model) in it, "
    "with manual_step=True if it updates the weights by hand."
)


class Launch:
    def __init__(self, command: Sequence[str], is_module: bool, config: Config, log_dir: str | None) -> None:
        """A script that does not exist, or a folder that cannot be written, raises here."""
        self._script = script.prepare(command, is_module)
        if log_dir is not None:
            folder = Folder(log_dir)
            folder.check_writable()
            log_dir = folder.identity  # the script may change its working folder
        self._config, self._log_dir = config, log_dir
        self._watch: AutoWatch | None = None

    def run(self) -> int:
        """What the script raises, `SystemExit` too, is left to the interpreter."""
        script.after_import("torch", self._notice_optimizers)
        atexit.register(self._say_if_nothing_was_found)
        try:
            self._script()
        except BaseException as error:
            if not (isinstance(error, SystemExit) and not error.code):
                atexit.unregister(self._say_if_nothing_was_found)
            raise
        return 0

    def _notice_optimizers(self, torch: ModuleType) -> None:
        # An optimizer that is unpickled never runs `__init__`.
        for name in ("__init__", "__setstate__"):
            setattr(torch.optim.Optimizer, name, self._noticing(getattr(torch.optim.Optimizer, name)))

    def _noticing(self, stock: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(stock)
        def set_up(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            stock(optimizer, *args, **kwargs)
            if self._watch is None:
                from hooklog.launch.autowatch import AutoWatch

                self._watch = AutoWatch(self._config, self._log_dir)
            self._watch.add(optimizer)

        return set_up

    def _say_if_nothing_was_found(self) -> None:
        if not (self._watch and self._watch.has_found) and os.environ.get("RANK", "0") == "0":
            print(_NOTHING_FOUND, file=sys.stderr)
