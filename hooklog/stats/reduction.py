"""From a step's raw readings to its final figures."""

from contextlib import suppress
from itertools import chain
from typing import Any

from hooklog.schema import metrics
from hooklog.stats import batch
from hooklog.stats.accumulators import is_zero
from hooklog.stats.evidence import MODEL_INPUT
from hooklog.stats.ledger import Channel, Ledger
from hooklog.stats.readings import NotLandedError, Number, host
from hooklog.stats.records import Loss, Report, Snapshot, StepFigures, StepScalars


def reduce(snapshot: Snapshot, most: int | None) -> Report:
    """`most` is the number of values drawn for a histogram."""
    report = Report(snapshot.facts, incomplete=snapshot.incomplete, overflowed=snapshot.overflowed)
    _add(report, snapshot.ledger, 1.0, most)
    for ledger, scale in snapshot.segments:
        if scale is not None:
            report.scale = _number(scale)
        divisor = 1.0 if scale is None else report.scale
        if divisor:
            _add(report, ledger, divisor, most)
    for channel, name in snapshot.incomplete:
        report[channel].pop(name, None)
    if snapshot.batch is not None:
        models_input = next(iter(report[MODEL_INPUT].values()), None)
        report.facts.evidence.batch, snapshot.batch = batch.describe(snapshot.batch, models_input), None
    report.scalars = [figures for row in snapshot.scalars if (figures := step_figures(row)).values]
    return report


def step_figures(row: StepScalars) -> StepFigures:
    values = {}
    with suppress(NotLandedError):
        losses = [loss for loss in row.losses if counts(loss)]
        scales = [1.0 if loss.scale is None else _number(loss.scale) for loss in losses]
        if losses and all(loss.terms for loss in losses) and all(scales):
            values[metrics.LOSS] = sum(sum(map(_number, loss.terms or ())) / by for loss, by in zip(losses, scales))
    for name, given in row.logged.items():
        with suppress(NotLandedError):
            values.update({name: sum(map(_number, given)) / len(given)} if given else {})
    return StepFigures(row.step or 0, row.wall_time, values)


def counts(loss: Loss) -> bool:
    """False if its gradients turn out to have been cleared, or to have fed an earlier update."""
    earlier = loss.earlier
    while earlier is not None and _was_cleared(earlier):
        earlier = earlier.earlier
    return earlier is None and not _was_cleared(loss)


def _was_cleared(loss: Loss) -> bool:
    return bool(loss.checks) and all(any(map(is_zero, norms)) for norms in loss.checks)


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
        try:
            _add_channel(report, channel, named, divisor, most)
        except NotLandedError:
            # A tensor that could not be copied, of which the user has been warned, costs only its own figure.
            for name, readings in named.items():
                try:
                    _add_channel(report, channel, {name: readings}, divisor, most)
                except NotLandedError:
                    report.incomplete.add((channel, name))


def _add_channel(
    report: Report, channel: Channel[Any], named: dict[str, list[Any]], divisor: float, most: int | None
) -> None:
    accumulator, table = channel.accumulator, report[channel]
    # All of a channel's readings at once: numpy is slow to start and quick to finish.
    figures = accumulator.figures(list(chain.from_iterable(named.values())))
    if divisor != 1:
        figures = [accumulator.divided(figure, divisor) for figure in figures]
    if not table and set(map(len, named.values())) == {1}:
        return table.update(zip(named, figures))
    end = 0
    for name, readings in named.items():
        start, end = end, end + len(readings)
        parts = [table[name], *figures[start:end]] if name in table else figures[start:end]
        table[name] = parts[0] if len(parts) == 1 else accumulator.pool(parts, most)
