"""`Watcher`: what the user holds."""

import numbers
import os
import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor

from hooklog.config import Config, checks, refuse_unknown
from hooklog.errors import ConfigError
from hooklog.schema import metrics, tags
from hooklog.schema.documents import Finding
from hooklog.sinks.listeners import SampleListener
from hooklog.version import STATE_VERSION

if TYPE_CHECKING:  # a disabled watcher never imports the core, which looks up private parts of torch
    from hooklog.session import Session

Listener = TypeVar("Listener", bound=Callable[[Finding], object])
OnSample = TypeVar("OnSample", bound=SampleListener)

_LIVE_OPTIONS = ("every", "start", "min_seconds", "budget", "include", "exclude", "record")
_EMPTY_STATE = {"version": STATE_VERSION, "step": 0, "dropped_steps": 0, "overflow_steps": 0, "findings": []}


def is_enabled(config: Config) -> bool:
    return config.enabled and os.environ.get("HOOKLOG_DISABLE", "").strip().lower() in (
        "",
        "0",
        "false",
        "no",
        "off",
    )


def check_state(state: Mapping[str, Any]) -> None:
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > STATE_VERSION:
        raise ConfigError(f"This state has version {version}, from a newer hooklog. Upgrade hooklog to load it.")
    if version is None or not state.keys() >= _EMPTY_STATE.keys():
        raise checks.refuse("state", state, "what a watcher's state_dict() returned")
    for key in ("version", "step", "dropped_steps", "overflow_steps"):
        if not _is_count(state[key]):
            raise checks.refuse(f"The state is damaged: its {key}", state[key], "an int of 0 or more")
    if not (isinstance(state["findings"], list | tuple) and all(map(_is_finding, state["findings"]))):
        wanted = "a list of dicts, each with a kind, layer, step and message"
        raise checks.refuse("The state is damaged: its findings", state["findings"], wanted)


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0


def _is_finding(fields: object) -> bool:
    texts = ("kind", "layer", "message")
    if not (isinstance(fields, Mapping) and fields.keys() == {*texts, "step"}):
        return False
    return isinstance(fields["step"], numbers.Integral) and all(isinstance(fields[key], str) for key in texts)


class Watcher:
    """Made by `hooklog.watch` or a callback. It lives as long as its model, whether or not you keep it."""

    def __init__(self, session: "Session | None", steps_by_hand: bool = True) -> None:
        self._session, self._steps_by_hand = session, steps_by_hand
        if session is not None:
            session.keep_from_dynamo(Watcher.step, Watcher.log)

    @property
    def layers(self) -> list[str]:
        """The names of the selected layers, in the model's order."""
        return [] if self._session is None else self._session.selection.layers

    @property
    def findings(self) -> list[Finding]:
        """Those found so far. Call `flush` first to include every finished step."""
        return [] if self._session is None else list(self._session.outbox.totals.findings)

    @property
    def checks(self) -> dict[str, Any]:
        """With `check=True`, each check's `status`, `detail` and `layer`, by its name. Empty without it."""
        checker: Any = None if self._session is None else self._session.features.get("check")
        return {} if checker is None else dict(checker.results)

    @property
    def log_dir(self) -> str | None:
        """The run's folder. None where nothing is written: on other ranks than 0, or when disabled."""
        return None if self._session is None else self._session.outbox.log_dir

    def step(self) -> None:
        """End the step under way. For `manual_step=True`."""
        if not self._steps_by_hand:
            raise ConfigError(
                "watcher.step() needs watch(model, manual_step=True). Without it the optimizer or the Trainer ends "
                "each step, and this call would count it twice."
            )
        if self._session is not None:
            self._session.stepper.advance()

    def sample_next(self) -> None:
        """Sample the next whole step, whatever the schedule says."""
        if self._session is not None:
            self._session.stepper.sample_next()

    def configure(self, **options: Any) -> None:
        """Change `every`, `start`, `min_seconds`, `budget`, `include`, `exclude` or `record`, from the next step on.

        Raises:
            ConfigError: A setting cannot work. Nothing has changed.
        """
        refuse_unknown(options)
        if fixed := [name for name in options if name not in _LIVE_OPTIONS]:
            raise ConfigError(
                f"{fixed[0]} cannot change while a model is watched: watch it again for that. configure takes "
                f"{', '.join(_LIVE_OPTIONS)}."
            )
        if self._session is None:
            Config(**options)
        else:
            self._session.configure(options)

    def log(self, name: str, value: float | Tensor) -> None:
        """Write a number or a one-value tensor under `overview/name` at the step under way, with no GPU sync.

        Several values of one name in a step are averaged. "loss" takes the place of the loss that hooklog found.
        """
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise checks.refuse("log's name", name, "text such as 'accuracy'")
        if name != metrics.LOSS and name.partition(".")[0] in metrics.OF_MODEL:
            raise ConfigError(f"hooklog writes overview/{name} itself. Log yours under another name.")
        if isinstance(value, Tensor) and (value.numel() != 1 or value.is_complex()):
            raise ConfigError(
                f"log({name!r}) takes one real value, not a tensor of {tuple(value.shape)}. Pass its mean."
            )
        if not isinstance(value, Tensor | numbers.Real) and getattr(value, "shape", None) != ():
            raise checks.refuse(f"The value for log({name!r})", value, "a number or a tensor of one value")
        if self._session is not None:
            self._session.stepper.log(name, value)

    def add_metric(self, name: str, fn: Callable[[Tensor], Tensor]) -> None:
        """Write `fn(output)` under `name/LAYER` for each recorded layer, averaged over a step's calls and ranks.

        `fn` gets the detached output, must not change it, and returns a tensor of one value. It replaces an earlier
        function of the same name.
        """
        if not (isinstance(name, str) and re.fullmatch("[a-z][a-z0-9_]*", name)):
            raise checks.refuse(
                "A metric's name", name, "lower-case letters, digits and underscores, such as 'sparsity'"
            )
        if metrics.parse_metric(name) is not None or name in (tags.OVERVIEW, tags.TEXT):
            raise ConfigError(f"hooklog's own tags begin with {name}/. Give your metric another name.")
        if not callable(fn):
            raise checks.refuse(
                "add_metric's function", fn, "one that takes a tensor and returns a tensor of one value"
            )
        if self._session is not None:
            self._session.add_metric(name, fn)

    def capture(self, label: str) -> AbstractContextManager[None]:
        """Record every pass inside the `with` block, evaluation too, under tags such as `val_activations/...`."""
        if not (isinstance(label, str) and re.fullmatch("[a-z0-9_]+", label)):
            raise checks.refuse("A capture's label", label, "lower-case letters, digits and underscores, such as 'val'")
        return nullcontext() if self._session is None else self._session.capture(label)

    def on_finding(self, fn: Listener) -> Listener:
        """Call `fn(finding)` on the training thread at a step boundary, which may be many steps after the finding's."""
        if not callable(fn):
            raise checks.refuse("on_finding's argument", fn, "a function that takes a Finding")
        if self._session is not None:
            self._session.listeners.append(fn)
        return fn

    def on_sample(self, fn: OnSample) -> OnSample:
        """Call `fn(step, scalars)` for each sample: on the training thread, at a later step boundary or `close`."""
        if not callable(fn):
            raise checks.refuse("on_sample's argument", fn, "a function that takes a step and a dict")
        if self._session is not None:
            self._session.outbox.samples.listeners.append(fn)
        return fn

    def flush(self) -> None:
        """Return when every finished step is on disk."""
        if self._session is not None:
            self._session.flush()

    def close(self) -> None:
        """Remove all hooks and write what is left. It also runs at exit, and when the model is freed."""
        if self._session is not None:
            self._session.close()

    def state_dict(self) -> dict[str, Any]:
        """Plain values to keep in a checkpoint: the next step's number, the running counts and the findings."""
        return {**_EMPTY_STATE, "findings": []} if self._session is None else self._session.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a checkpoint. Call it before the first step."""
        check_state(state)
        if self._session is not None:
            self._session.load_state_dict(state)

    def __enter__(self) -> "Watcher":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        # A model that keeps its watcher as an attribute can still be copied and saved. The copy's is inert.
        return Watcher, (None,)
