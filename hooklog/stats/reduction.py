"""From a step's raw readings to its final figures."""

from itertools import chain

from hooklog.schema import metrics
from hooklog.stats.ledger import Ledger
from hooklog.stats.readings import Number, host
from hooklog.stats.records import Report, Snapshot, StepFigures, StepScalars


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
        report[channel].pop(name, None)
    report.scalars = [figures for row in snapshot.scalars if (figures := _step_figures(row)).values]
    return report


def _step_figures(row: StepScalars) -> StepFigures:
    values = {}
    scales = [1.0 if loss.scale is None else _number(loss.scale) for loss in row.losses]
    if row.losses and all(loss.terms for loss in row.losses) and all(scales):
        values[metrics.LOSS] = sum(sum(map(_number, loss.terms or ())) / by for loss, by in zip(row.losses, scales))
    values.update({name: sum(map(_number, given)) / len(given) for name, given in row.logged.items() if given})
    return StepFigures(row.step or 0, row.wall_time, values)


def _number(number: Number) -> float:
    return number if isinstance(number, float) else float(host(number).item())


def drop_gradients(report: Report) -> None:
    """The gradients of a step that a scaler skipped say nothing about the network."""
    for channel, named in report.pooled.items():
        if channel.is_gradient:
            named.clear()


def _add(report: Report, ledger: Ledger, divisor: float, most: int | None) -> None:
    report.placements.update(ledger.placements)
    for channel, named in ledger.entries.items():
        accumulator, table = channel.accumulator, report[channel]
        # All of a channel's readings at once: numpy is slow to start and quick to finish.
        figures = accumulator.figures(list(chain.from_iterable(named.values())))
        if divisor != 1:
            figures = [accumulator.divided(figure, divisor) for figure in figures]
        if not table and set(map(len, named.values())) == {1}:
            table.update(zip(named, figures))
            continue
        end = 0
        for name, readings in named.items():
            start, end = end, end + len(readings)
            parts = [table[name], *figures[start:end]] if name in table else figures[start:end]
            table[name] = parts[0] if len(parts) == 1 else accumulator.pool(parts, most)
