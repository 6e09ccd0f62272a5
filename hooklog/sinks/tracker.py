"""What a tracker's run must do to be given figures, and which of them it gets."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from hooklog.config import Config
from hooklog.problems import Problems
from hooklog.schema import metrics, tags
from hooklog.schema.documents import Finding
from hooklog.sinks.sink import Entry

MAX_KEYS = 5000
"""The most keys in one run, from all its watchers. W&B advises fewer than 10,000, and the user needs room too."""

_FIRST = (tags.OVERVIEW, metrics.GRAD_OUTPUT_NORM, metrics.ACTIVATION_STD, metrics.GRAD_NORM, metrics.DEAD_UNITS)
_keys_by_run: dict[str, set[str]] = defaultdict(set)


class Row(NamedTuple):
    """One step's figures by tag, as they wait to be sent to a tracker."""

    step: int
    wall_time: float
    values: dict[str, Any]


class Host(NamedTuple):
    """What a run may need of the watcher that sends to it."""

    config: Config
    problems: Problems
    loggers: Sequence[Any]
    """The loggers of a Lightning Trainer."""
    finish_sending: Callable[[], None]
    """Returns when every finished step has been sent."""


class TrackerRun(Protocol):
    """A run that the user has started. It is found on the training thread, and used on others."""

    id: str
    waits_for_the_user: bool
    """`send` can block for as long as the user logs nothing, so nothing else may wait for it."""

    def figures_of(self, entry: Entry) -> Mapping[str, Mapping[str, Any]]:
        """The figures that this tracker takes, by stem."""

    def send(self, take: Callable[[], Row | None]) -> None:
        """Send at least the next row."""

    def report(self, tag: str, finding: Finding) -> None: ...


def within_limit(run: str, figures: Mapping[str, Mapping[str, Any]]) -> tuple[dict[str, Any], list[str]]:
    """The figures by tag, and the metrics that did not fit. A metric is never cut off part-way through a model."""
    known, left_out = _keys_by_run[run], []
    values: dict[str, Any] = {}
    for stem in sorted(figures, key=_rank):
        tagged = {stem + name: value for name, value in figures[stem].items()}
        if len(known) + len(new := tagged.keys() - known) <= MAX_KEYS or stem.startswith(tags.OVERVIEW):
            known |= new
        else:
            left_out.append(stem.partition("/")[0])
        values |= {tag: value for tag, value in tagged.items() if tag in known}
    return values, left_out


def _rank(stem: str) -> int:
    metric = stem.partition("/")[0]
    return _FIRST.index(metric) if metric in _FIRST else len(_FIRST)


def logger_of(host: Host, class_name: str) -> Any:
    return next((logger for logger in host.loggers if class_name in [c.__name__ for c in type(logger).__mro__]), None)
