"""From a step's raw readings to its final figures."""

from hooklog.figures import summary
from hooklog.figures.readings import GRADIENTS, NORMS, UNITS, Ledger, host, pool_norms, pool_units, summarize
from hooklog.figures.records import Report, Snapshot


def reduce(snapshot: Snapshot, most: int | None) -> Report:
    """`most` is the number of values drawn for a histogram."""
    report = Report(snapshot.facts, spoiled=snapshot.spoiled, overflowed=snapshot.overflowed)
    _add(report, snapshot.ledger, 1.0, most)
    for ledger, scale in snapshot.segments:
        if scale is not None:
            report.scale = float(host(scale).item())
        divisor = 1.0 if scale is None else report.scale
        if divisor:
            _add(report, ledger, divisor, most)
    for channel, name in snapshot.spoiled:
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
        if channel in NORMS:
            norms = report.norms[channel]
            for name, readings in named.items():
                value = pool_norms(readings) / divisor
                norms[name] = pool_norms([norms[name], value]) if name in norms else value
        elif channel in UNITS:
            units = report.units[channel]
            for name, readings in named.items():
                earlier = [units[name]] if name in units else []
                units[name] = pool_units([*earlier, *(reading.on() for reading in readings)])
        else:
            values = report.values[channel]
            summaries = iter(summarize([reading for readings in named.values() for reading in readings]))
            for name, readings in named.items():
                pooled = summary.pool([next(summaries) for _ in readings], most)
                if divisor != 1:
                    pooled = pooled.divided(divisor)
                values[name] = summary.pool([values[name], pooled], most) if name in values else pooled
