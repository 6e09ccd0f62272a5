"""`hooklog.read`: everything that a run recorded, without TensorBoard's thinning and without torch."""

import os
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Literal

import numpy as np

from hooklog.errors import RunError
from hooklog.schema.documents import Finding
from hooklog.view.catalog import Catalog, suggest
from hooklog.view.events import Events, Histogram, parse_histogram
from hooklog.view.figures import Figures, StoredFigures
from hooklog.view.folders import find_run
from hooklog.view.grid import build_grid

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure


def read(directory: str | os.PathLike[str]) -> "Run":
    """Read the run in a folder or at an fsspec URL, or the only run below it. An event file stands for its folder.

    A run that is still being written is read as far as it has got. Raises `RunError` if the folder holds no
    run, several, or one in a newer format.
    """
    location = os.fspath(directory)
    try:
        files = find_run(location)
        return Run(files[0].folder, Events(files))
    except OSError as error:
        raise RunError(f"Cannot read {location}: {error}") from error


class Run:
    """A snapshot of one run, made by `hooklog.read`.

    Attributes:
        path: The folder that holds the event files.
        layers: Names of layers and taps, in execution order.
        parameters: Names of parameters, in the order of their layers.
        steps: The sampled steps, rising.
        findings: What was found wrong, earliest first.
        tags: Every scalar and histogram tag, the user's own included, sorted.
        catalog: Classes, shapes and metrics, for hooklog's own views. It is not a stable interface.
    """

    def __init__(self, path: str, events: Events) -> None:
        self._events = events
        self.path = path
        self.tags: list[str] = sorted({*events.scalars, *events.histograms})
        self._figures = StoredFigures(path, events)
        self.catalog: Catalog = self._figures.catalog
        self.layers: list[str] = list(self.catalog.layers)
        self.parameters: list[str] = list(self.catalog.parameters)
        self.findings: list[Finding] = self.catalog.findings
        self.steps: list[int] = self._sampled_steps()

    def scalars(self, tag: str) -> dict[int, float]:
        """The value of a tag such as `"grad_norm/fc.weight"` at each step that has one."""
        if tag not in self._events.scalars:
            raise self._unknown(tag, "scalar", self._events.scalars)
        series = self._events.scalars[tag]
        return dict(zip(series.steps, series.values))

    def histograms(self, tag: str) -> dict[int, Histogram]:
        """The histogram of a tag such as `"activations/fc"` at each step that has one."""
        if tag not in self._events.histograms:
            raise self._unknown(tag, "histogram", self._events.histograms)
        series = self._events.histograms[tag]
        return dict(zip(series.steps, map(parse_histogram, series.values)))

    def to_pandas(self) -> "pandas.DataFrame":
        """Every scalar, one to a row, in the columns `tag`, `metric`, `name`, `step` and `value`."""
        _require("pandas", "Run.to_pandas")
        import pandas

        depths = {name: depth for depth, name in enumerate(self.layers + self.parameters)}
        parts = {tag: tag.partition("/")[::2] for tag in self._events.scalars}
        order = sorted(parts, key=lambda tag: (parts[tag][0], depths.get(parts[tag][1], len(depths)), tag))
        points = list(self._figures.points(order).values())
        lengths = [len(steps) for steps, _ in points]

        def repeated(labels: list[str]) -> object:
            return np.repeat(np.array(labels, dtype=object), lengths)

        return pandas.DataFrame(
            {
                "tag": repeated(order),
                "metric": repeated([parts[tag][0] for tag in order]),
                "name": repeated([parts[tag][1] for tag in order]),
                "step": np.concatenate([np.empty(0, np.int64), *(steps for steps, _ in points)]),
                "value": np.concatenate([np.empty(0), *(values for _, values in points)]),
            }
        )

    def heatmap(
        self,
        metric: str = "activation_std",
        *,
        scale: Literal["log", "linear"] | None = None,
        relative: bool = False,
    ) -> "Figure":
        """Layers by steps, as in the Layers tab. `relative` shows each layer against its own start."""
        if scale not in (None, "log", "linear"):
            raise ValueError(f'scale must be "log", "linear" or None, not {scale!r}.')
        chosen = self.catalog.scalar_metric(metric)
        _require("matplotlib", "Run.heatmap")
        from hooklog.view.heatmap import draw_heatmap

        grid = build_grid(self.catalog, chosen, self._figures.points)
        return draw_heatmap(grid, chosen, self.catalog, scale, relative)

    def __repr__(self) -> str:
        counts = f"layers={len(self.layers)}, steps={len(self.steps)}, findings={len(self.findings)}"
        return f"Run({self.path!r}, {counts})"

    def _sampled_steps(self) -> list[int]:
        steps: set[int] = set()
        for tag, owner in self.catalog.owned.items():
            if owner.metric.is_sampled:
                steps.update(self._events.store_of(owner)[tag].steps)
        return sorted(steps)

    def _unknown(self, tag: str, kind: str, choices: Mapping[str, object]) -> RunError:
        if tag in self.tags:
            other = "histograms" if kind == "scalar" else "scalars"
            return RunError(f"{tag!r} is not a {kind}. Read it with Run.{other}.")
        hint = suggest(str(tag), choices) or " Run.tags lists what it has."
        return RunError(f"This run has no {kind} {tag!r}.{hint}")


def figures_of(run: Run) -> Figures:
    """For hooklog's own views. It is no part of `Run`'s interface."""
    return run._figures


def _require(package: str, feature: str) -> None:
    try:
        import_module(package)
    except ImportError as error:
        raise ImportError(
            f'{feature} needs {package}. Run `pip install {package}`, or `pip install ".[notebook]"` '
            "in your clone of the repository."
        ) from error
