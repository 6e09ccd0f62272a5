"""Per-layer activation histograms and gradient norms in TensorBoard.

Importing hooklog imports neither torch nor Lightning: the names that need them load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from hooklog.errors import BadStepError, ConfigError, HookLogError, HookLogWarning, RunError
from hooklog.schema.bad_steps import BadStep
from hooklog.schema.documents import Finding
from hooklog.taps import tap, tap_attention
from hooklog.version import VERSION as __version__

if TYPE_CHECKING:
    from hooklog.bad_steps.replaying import replay
    from hooklog.config import Config
    from hooklog.plain import watch
    from hooklog.view.compare import Diff, diff
    from hooklog.view.run import Run, read
    from hooklog.watcher import Watcher

__all__ = [
    "BadStep",
    "BadStepError",
    "Config",
    "ConfigError",
    "Diff",
    "Finding",
    "HookLogError",
    "HookLogWarning",
    "Run",
    "RunError",
    "Watcher",
    "__version__",
    "diff",
    "read",
    "replay",
    "tap",
    "tap_attention",
    "watch",
]

_HOMES = {
    "Config": "hooklog.config",
    "Diff": "hooklog.view.compare",
    "Run": "hooklog.view.run",
    "Watcher": "hooklog.watcher",
    "diff": "hooklog.view.compare",
    "read": "hooklog.view.run",
    "replay": "hooklog.bad_steps.replaying",
    "watch": "hooklog.plain",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'hooklog' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
