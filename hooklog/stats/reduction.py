"""From a step's raw readings to its final figures."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from hooklog.stats import summary
from hooklog.stats.readings import (
    GRADIENTS,
    NORMS,
    UNITS,
    Ledger,
    host,
    norms_of,
    pool_norms,
    pool_units,
    summarize,
    units_on,
)
from hooklog.stats.records import Report, Snapshot

Figure = TypeVar("Figure")


def reduce(snapshot: Snapshot, most: int | None) -> Report:
    """`most` is the number of values drawn for a histogram."""
    report = Report(snapshot.facts, incomplete=snapshot.incomplete, overflowed=snapshot.overflowed)
    _add(report, snapshot.ledger, 1.0, most)
    for ledger, scale in snapshot.segments:
        if scale is not None:
            report.scale = float(host(scale).item())
        divisor = 1.0 if scale is None else report.scale
        if divisor:
            _add(report, ledger, divisor, most)
    for channel, name in snapshot.incomplete:
        for table in (report.values, report.norms, report.units):
            table.get(channel, {}).pop(name, None)
    return report


def drop_gradients(report: Report) -> None:
    """The gradients of a step that a scaler skipped say nothing about the network."""
    for table in (report.values, report.norms, report.units):
        for channel in GRADIENTS:
            table.pop(channel, None)


def _add(report: Report, ledger: Ledger, divisor: float, most: int | None) -> None:
    report.placements.update(ledger.placements)
    for channel, named in ledger.entries.items():
        # All of a channel's readings at once: numpy is slow to start and quick to finish.
        readings = list(chain.from_iterable(named.values()))
        if channel in NORMS:
            _pool_into(report.norms[channel], named, [norm / divisor for norm in norms_of(readings)], pool_norms)
        elif channel in UNITS:
            _pool_into(report.units[channel], named, units_on(readings), pool_units)
        else:
            summaries = [found if divisor == 1 else found.divided(divisor) for found in summarize(readings)]
            _pool_into(report.values[channel], named, summaries, partial(summary.pool, most=most))


def _pool_into(
    table: dict[str, Figure], named: dict[str, list[Any]], figures: list[Figure], pool: Callable[[list[Figure]], Figure]
) -> None:
    """`figures` has one entry for each reading in `named`."""
    if not table and set(map(len, named.values())) == {1}:
        table.update(zip(named, figures))
        return
    end = 0
    for name, readings in named.items():
        start, end = end, end + len(readings)
        parts = [table[name], *figures[start:end]] if name in table else figures[start:end]
        table[name] = parts[0] if len(parts) == 1 else pool(parts)
