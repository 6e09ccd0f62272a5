"""`hooklog.read`: everything that a run recorded, without TensorBoard's thinning and without torch."""

import html
import os
from collections.abc import Mapping
from difflib import get_close_matches
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from hooklog.errors import RunError
from hooklog.schema.bad_steps import BadStep
from hooklog.schema.documents import Finding
from hooklog.view.catalog import RunCatalog
from hooklog.view.events import Histogram, StoredRun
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
        return Run(StoredRun(find_run(location)))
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
        bad_steps: The steps whose batch `keep_bad_steps` or `stop_on_bad_step` has kept, earliest first.
        tags: Every scalar and histogram tag, the user's own included, sorted.
        batch: Statistics of each tensor that the model and the loss were given in the latest sample.
        catalog: Classes, shapes and metrics, for hooklog's own views. It is not a stable interface.
    """

    def __init__(self, stored: StoredRun) -> None:
        self._stored = stored
        self.path = stored.path
        self.tags: list[str] = sorted({*stored.scalars, *stored.histograms})
        self.catalog: RunCatalog = stored.catalog
        self.layers: list[str] = list(self.catalog.layers)
        self.parameters: list[str] = list(self.catalog.parameters)
        self.findings: list[Finding] = self.catalog.findings
        self.bad_steps: list[BadStep] = stored.bad_steps
        self.steps: list[int] = stored.steps
        self.batch: list[dict[str, Any]] = [
            {"prefix": prefix, "step": step, **tensor}
            for prefix, (step, tensors) in self.catalog.batches.items()
            for tensor in tensors
        ]

    def scalars(self, tag: str) -> dict[int, float]:
        """The value of a tag such as `"grad_norm/fc.weight"` at each step that has one."""
        if tag not in self._stored.scalars:
            raise self._unknown(tag, "scalar", self._stored.scalars)
        series = self._stored.scalars[tag]
        return dict(zip(series.steps, series.values))

    def histograms(self, tag: str) -> dict[int, Histogram]:
        """The histogram of a tag such as `"activations/fc"` at each step that has one."""
        if tag not in self._stored.histograms:
            raise self._unknown(tag, "histogram", self._stored.histograms)
        return self._stored.parsed(tag)

    def to_pandas(self) -> "pandas.DataFrame":
        """Every scalar, one to a row, in the columns `tag`, `metric`, `name`, `step` and `value`."""
        _require("pandas", "Run.to_pandas")
        import pandas

        depths = {name: depth for depth, name in enumerate(self.layers + self.parameters)}
        parts = {tag: tag.partition("/")[::2] for tag in self._stored.scalars}
        order = sorted(parts, key=lambda tag: (parts[tag][0], depths.get(parts[tag][1], len(depths)), tag))
        points = list(self._stored.points(order).values())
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

        return draw_heatmap(build_grid(self._stored, chosen), chosen, self.catalog, scale, relative)

    def to_html(self) -> str:
        """One page that needs no server, network or hooklog, as `hooklog report --html` writes it."""
        from hooklog.view.page.document import page_of

        return page_of(self._stored)

    def _repr_html_(self) -> str:
        """The frame keeps the page's styles, keys and script apart from the notebook's."""
        frame = 'sandbox="allow-scripts" title="hooklog report" style="width: 100%; height: 720px; border: 0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.to_html())}"></iframe>'

    def __repr__(self) -> str:
        counts = f"layers={len(self.layers)}, steps={len(self.steps)}, findings={len(self.findings)}"
        return f"Run({self.path!r}, {counts})"

    def _unknown(self, tag: str, kind: str, choices: Mapping[str, object]) -> RunError:
        if tag in self.tags:
            other = "histograms" if kind == "scalar" else "scalars"
            return RunError(f"{tag!r} is not a {kind}. Read it with Run.{other}.")
        near = " or ".join(map(repr, get_close_matches(str(tag), list(choices), n=3, cutoff=0.5)))
        hint = f"Did you mean {near}?" if near else "Run.tags lists what it has."
        return RunError(f"This run has no {kind} {tag!r}. {hint}")


def figures_of(run: Run) -> StoredRun:
    """For hooklog's own views. It is no part of `Run`'s interface."""
    return run._stored


def _require(package: str, feature: str) -> None:
    try:
        import_module(package)
    except ImportError as error:
        raise ImportError(
            f'{feature} needs {package}. Run `pip install {package}`, or `pip install ".[notebook]"` '
            "in your clone of the repository."
        ) from error
