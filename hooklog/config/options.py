"""`Config`: every option, defined once for every adapter."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, fields
from typing import Any, TypedDict

from hooklog.config import checks
from hooklog.config.thresholds import Thresholds, check_thresholds
from hooklog.errors import ConfigError

Filter = str | type | Callable[[str, Any], bool]

# The probes declare these. Importing them would load numpy before a launched script has set its number of threads.
RECORDS = (
    *("activations", "gradients", "inputs", "gradient_histograms", "weights", "updates"),
    *("attention", "routing", "precision", "optimizer"),
)
TRACKERS = ("wandb", "mlflow")
MAX_FILTERS = 20_000


class _Default(int):
    """A number that nobody chose, so a Trainer may put its own in its place."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """What to record, and how often. Every value is checked when the config is built."""

    every: int = _Default(50)
    """Sample the first step, then each multiple of this. Under a Trainer, its logging interval by default."""

    start: int = 0
    """Sample nothing before this step."""

    min_seconds: float | None = None
    """Leave at least this long between samples. Single process only."""

    budget: float | None = None
    """Share of training time that hooklog may use; due samples are skipped to keep it. Single process only."""

    include: Filter | Sequence[Filter] | None = None
    """Record exactly these: name globs, "type:Linear", "re:...", classes or `(name, module) -> bool`."""

    exclude: Filter | Sequence[Filter] | None = None
    """Leave out these modules and all inside them. It wins over `include`."""

    record: str | Sequence[str] = ("activations", "gradients")
    """Any of activations, gradients, inputs, gradient_histograms, weights, updates, attention, routing, precision
    and optimizer."""

    histogram_values: int | None = 8192
    """Values drawn for each histogram; None uses them all."""

    bins: int = 64
    """Most buckets in a histogram."""

    tails: str = "fold"
    """"fold" moves far outliers into a histogram's end buckets; "keep" never does."""

    prefix: str = ""
    """Goes after the slash of every tag, to keep several models apart in one run."""

    diagnose: bool | Mapping[str, float | str | Sequence[str]] = True
    """Look for findings: True, False, or a mapping of thresholds and of kinds to `ignore`."""

    flight_recorder: int = 0
    """Keep a cheap per-layer record of this many latest steps, sampled or not."""

    check: bool = False
    """Sample the first 20 steps, and run experiments on a real batch. They wait for the device."""

    keep_bad_steps: bool = False
    """Save the batch of a step whose loss is non-finite or spikes. This stores your data."""

    stop_on_bad_step: bool = False
    """Also raise `BadStepError` before that step's update. This waits for the device once a step."""

    enabled: bool = True
    """False, or HOOKLOG_DISABLE=1 in the environment, gives a watcher that does nothing."""

    strict: bool = False
    """Raise hooklog's own failures rather than warn."""

    trackers: str | Sequence[str] = ()
    """Also send to the run that you have started in any of wandb and mlflow."""

    def __new__(cls, *_: object, **options: object) -> "Config":
        # The generated __init__ would refuse an unknown name without suggesting the right one.
        refuse_unknown(options)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for option in fields(self):
            object.__setattr__(self, option.name, check_option(option.name, getattr(self, option.name)))

    @property
    def every_is_default(self) -> bool:
        return isinstance(self.every, _Default)

    @property
    def tag_prefix(self) -> str:
        """The prefix as it stands in tags: "gen" and "gen." both give `gen.`."""
        return f"{self.prefix}." if self.prefix[-1:].isalnum() else self.prefix

    @property
    def thresholds(self) -> Thresholds | None:
        if isinstance(self.diagnose, bool):
            return Thresholds() if self.diagnose else None
        return Thresholds(**check_thresholds(self.diagnose))


# LightningCLI saves a value as the first member that takes it, and `type` takes anything. So plain ones come first.
_Filters = str | int | Sequence[int | Filter] | Filter | None


class Options(TypedDict, total=False):
    """`Config`'s fields as keyword arguments. LightningCLI accepts only those that a signature spells out."""

    every: int
    start: int
    min_seconds: float | None
    budget: float | None
    include: _Filters
    exclude: _Filters
    record: str | Sequence[str]
    histogram_values: int | None
    bins: int
    tails: str
    prefix: str
    diagnose: bool | Mapping[str, float | str | Sequence[str]]
    flight_recorder: int
    check: bool
    keep_bad_steps: bool
    stop_on_bad_step: bool
    enabled: bool
    strict: bool
    trackers: str | Sequence[str]


def refuse_unknown(names: Iterable[str], also: Sequence[str] = ()) -> None:
    """`also` are an adapter's own arguments, which a misspelt name may have meant."""
    for name in names:
        if name not in _CHECKS:
            raise checks.unknown("option", name, [*_CHECKS, *also])


def check_option(name: str, value: object) -> Any:
    refuse_unknown([name])
    return _CHECKS[name](name, value)


def _members(value: object) -> list[Any]:
    """Any sequence or set will do: Hydra's lists are no `list`."""
    return list(value) if isinstance(value, Sequence | Set) and not isinstance(value, str | bytes) else [value]


def _filters(name: str, value: object) -> tuple[Filter, ...] | None:
    if value is None:
        return None
    given = _members(value)
    if len(given) > MAX_FILTERS:
        raise ConfigError(f"{name} holds more than {MAX_FILTERS:,} filters. Use globs such as 'blocks.*'.")
    return tuple(_filter(name, item) for item in given) or None


def _filter(name: str, value: Any) -> Filter:
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)  # a member of a Sequential
    if isinstance(value, str) and value.strip():
        text = value.strip()
        if text.startswith("re:"):
            try:
                re.compile(text[3:])
            except (re.error, OverflowError, RecursionError) as error:
                raise ConfigError(f"{name}: {text!r} is not a regular expression: {error}.") from None
        return text
    if isinstance(value, type) or (callable(value) and not hasattr(value, "named_modules")):
        return value  # type: ignore[no-any-return]
    raise checks.refuse(name, value, "a name glob, 'type:Linear' (no space), 're:...', a module class or a function")


def _records(name: str, value: object) -> tuple[str, ...]:
    given = value.replace(",", " ").split() if isinstance(value, str) else _members(value)
    if value is None or not given:
        raise checks.refuse(name, value, f"one or more of {', '.join(RECORDS)}")
    chosen = {checks.one_of(*RECORDS)(name, item) for item in given}
    return tuple(row for row in RECORDS if row in chosen)


def _trackers(name: str, value: object) -> tuple[str, ...]:
    if checks.is_none(value):
        return ()
    given = value.replace(",", " ").split() if isinstance(value, str) else _members(value)
    return tuple(dict.fromkeys(checks.one_of(*TRACKERS)(name, item) for item in given))


def _prefix(name: str, value: object) -> str:
    if value is None:
        return ""
    if not isinstance(value, str) or not value.isprintable():
        raise checks.refuse(name, value, "text such as 'gen'")
    return value


def _diagnose(name: str, value: object) -> bool | dict[str, Any]:
    if isinstance(value, Mapping):
        return check_thresholds(value)
    try:
        return checks.flag(name, value)
    except ConfigError:
        raise checks.refuse(name, value, "true, false or a mapping of thresholds") from None


_CHECKS: dict[str, checks.Check] = {
    "every": checks.whole(1),
    "start": checks.whole(0),
    "min_seconds": checks.optional(checks.number(lambda value: value >= 0, "a number of seconds from 0 up")),
    "budget": checks.optional(checks.share),
    "include": _filters,
    "exclude": _filters,
    "record": _records,
    "histogram_values": checks.optional(checks.whole(2, 2**24)),
    "bins": checks.whole(2, 4096),
    "tails": checks.one_of("fold", "keep"),
    "prefix": _prefix,
    "diagnose": _diagnose,
    "flight_recorder": checks.whole(0, 100_000),
    "check": checks.flag,
    "keep_bad_steps": checks.flag,
    "stop_on_bad_step": checks.flag,
    "enabled": checks.flag,
    "strict": checks.flag,
    "trackers": _trackers,
}
