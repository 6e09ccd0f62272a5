"""The Layers tab's heatmap as a matplotlib figure. static/scale.js follows the same rules."""

import io
from typing import Any

import numpy as np
from matplotlib import colors as mpl_colors
from matplotlib import ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from hooklog.schema.metrics import Metric
from hooklog.view import colors
from hooklog.view.catalog import RunCatalog
from hooklog.view.figures import Mask, Values
from hooklog.view.grid import NONFINITE, Grid

# Fewer than the axes have pixels, so that no cell is dropped in drawing.
_MOST_ROWS, _MOST_COLUMNS = 700, 500
_MOST_LABELS = 60
_LONGEST_LABEL = 48
_MISSING: dict[str, Any] = {"facecolor": "white", "edgecolor": "#c9ccd2", "hatch": "....", "linewidth": 0}
_NONFINITE: dict[str, Any] = {"facecolor": colors.NONFINITE, "edgecolor": "white", "hatch": "////", "linewidth": 0}
_FINDING: dict[str, Any] = {"marker": "o", "linestyle": "", "color": "white", "markeredgecolor": "black"}


class _NotebookFigure(Figure):
    """Shows itself in a notebook once, with no pyplot state to leak."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def draw_heatmap(grid: Grid, metric: Metric, catalog: RunCatalog, scale: str | None, relative: bool) -> Figure:
    nonfinite = (grid.states & NONFINITE).astype(bool)
    values = np.where(nonfinite, np.nan, grid.values)
    if relative:
        values = _against_start(values, metric)
    is_log = scale == "log" if scale else metric.kind not in ("share", "index")
    norm, diverging = _choose_norm(values, metric, is_log, relative)
    stops = colors.DIVERGING["light"] if diverging else colors.SEQUENTIAL
    ramp = mpl_colors.LinearSegmentedColormap.from_list("hooklog", stops).with_extremes(under=colors.ZERO)
    # A logarithm has no place for zero, which must not pass for a missing cell.
    zeros = (values <= 0) & isinstance(norm, mpl_colors.LogNorm)
    values = np.where(zeros, (norm.vmin or 0) / 10, values)

    rows, columns = values.shape
    figure = _NotebookFigure(figsize=(10, min(10, max(3, 1.6 + 0.2 * rows))), dpi=100, layout="constrained")
    axes = figure.add_subplot()
    axes.patch.set(**_MISSING)
    shown, marked = _pool(values, nonfinite, norm)
    extent = (-0.5, columns - 0.5, rows - 0.5, -0.5)
    image = axes.imshow(shown, cmap=ramp, norm=norm, aspect="auto", interpolation="nearest", extent=extent)
    axes.add_collection(_stripes(marked, columns / marked.shape[1], rows / marked.shape[0]), autolim=False)
    bar = figure.colorbar(image, ax=axes, pad=0.015, aspect=30)
    if metric.kind == "share":
        bar.ax.yaxis.set_major_formatter(ticker.PercentFormatter(1))

    key: list[Artist] = []
    if nonfinite.any():
        key.append(Patch(label="NaN or inf", **_NONFINITE))
    if zeros.any():
        key.append(Patch(label="zero", facecolor=colors.ZERO))
    if (np.isnan(values) & ~nonfinite).any():
        key.append(Patch(label="no value", **_MISSING))
    key += _mark_findings(axes, grid, metric, catalog)
    if key:
        figure.legend(handles=key, loc="outside lower right", ncols=len(key), frameon=False)
    _label(axes, grid, metric, relative)
    return figure


def _against_start(values: Values, metric: Metric) -> Values:
    is_ratio = metric.kind == "magnitude"
    usable = np.isfinite(values) & ((values != 0) | (not is_ratio))
    start = np.take_along_axis(np.where(usable, values, np.nan), usable.argmax(axis=1)[:, None], axis=1)
    with np.errstate(over="ignore"):
        return np.where(values == 0, 0.0, values / start) if is_ratio else values - start


def _choose_norm(values: Values, metric: Metric, is_log: bool, relative: bool) -> tuple[mpl_colors.Normalize, bool]:
    """The scale, and whether it has a middle."""
    finite = values[np.isfinite(values)]
    positive = finite[finite > 0] if (finite > 0).any() else np.ones(1)
    if relative and metric.kind == "magnitude":
        # At least a factor of two, so that noise in a steady run stays pale.
        if is_log:
            reach = max(2.0, positive.max(), 1 / positive.min())
            return mpl_colors.LogNorm(1 / reach, reach), True
        return mpl_colors.TwoSlopeNorm(1, 0, max(2.0, positive.max())), True
    if relative or metric.kind == "signed":
        reach = float(np.abs(finite).max(initial=0.1 if metric.kind == "share" else 0)) or 1.0
        if not is_log:
            return mpl_colors.Normalize(-reach, reach), True
        sizes = np.abs(finite[finite != 0])
        knee = min(float(np.median(sizes)) if len(sizes) else reach, reach / 10)
        return mpl_colors.AsinhNorm(knee, -reach, reach), True
    if is_log:
        low, high = positive.min(), positive.max()
        return mpl_colors.LogNorm(*((low / 2, high * 2) if low == high else (low, high))), False
    return mpl_colors.Normalize(0, 1 if metric.kind == "share" else positive.max()), False


def _pool(values: Values, nonfinite: Mask, norm: mpl_colors.Normalize) -> tuple[Values, Mask]:
    """Where cells must share a pixel, a non-finite one wins, and then the one furthest from the median."""
    finite = values[np.isfinite(values)]
    median = float(np.median(finite)) if len(finite) else 1.0
    for axis, most in enumerate((_MOST_ROWS, _MOST_COLUMNS)):
        if values.shape[axis] > most:
            starts = np.arange(most) * values.shape[axis] // most
            low, high = np.fmin.reduceat(values, starts, axis), np.fmax.reduceat(values, starts, axis)
            below, above = (np.ma.filled(abs(norm(end) - norm(median)), 0) for end in (low, high))
            values = np.where(below > above, low, high)
            nonfinite = np.logical_or.reduceat(nonfinite, starts, axis)
    return values, nonfinite


def _stripes(marked: Mask, width: float, height: float) -> PolyCollection:
    """One rectangle for each stretch of non-finite cells in a row."""
    rows, columns = np.nonzero(np.diff(marked, axis=1, prepend=False, append=False))
    boxes = []
    for row, first, end in zip(rows[::2], columns[::2], columns[1::2]):
        left, right, top = first * width - 0.5, end * width - 0.5, row * height - 0.5
        boxes.append([(left, top), (right, top), (right, top + height), (left, top + height)])
    return PolyCollection(boxes, **_NONFINITE)


def _mark_findings(axes: Axes, grid: Grid, metric: Metric, catalog: RunCatalog) -> list[Line2D]:
    owners = [catalog.parts(metric)[name].layer for name in grid.names]
    found = [finding for finding in catalog.findings if finding.layer in owners]
    if not found:
        return []
    columns = [int(np.abs(grid.steps - finding.step).argmin()) for finding in found]
    return axes.plot(columns, [owners.index(finding.layer) for finding in found], label="finding", **_FINDING)


def _label(axes: Axes, grid: Grid, metric: Metric, relative: bool) -> None:
    rows = range(0, len(grid.names), -(-len(grid.names) // _MOST_LABELS))
    names = [grid.names[row] for row in rows]
    labels = [name if len(name) <= _LONGEST_LABEL else "…" + name[1 - _LONGEST_LABEL :] for name in names]
    # A dollar sign in a name is not mathematics.
    axes.set_yticks(rows, labels, fontsize=8, parse_math=False)
    columns = range(0, len(grid.steps), -(-len(grid.steps) // 10))
    axes.set_xticks(columns, [str(grid.steps[column]) for column in columns])
    axes.set_xlabel("step")
    axes.set_title(metric.title + (", relative to each row's start" if relative else ""), loc="left")
    axes.tick_params(axis="y", length=0)
    axes.spines[:].set_visible(False)
