"""Reads hooklog runs through TensorBoard's data provider, whichever loader stands behind it."""

from collections.abc import Collection
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorboard.data.provider import RunTagFilter

from hooklog import tags
from hooklog.errors import RunError
from hooklog.view.catalog import Catalog
from hooklog.view.dashboard.bulk import read_in_bulk
from hooklog.view.grid import Points

# What TensorBoard keeps of a scalar unless told otherwise, and the most that the tab asks for.
_DEFAULT_POINTS, _MOST_POINTS = 1000, 2000
_MOST_HISTOGRAMS = 500
# The latest text of a tag is always among those returned. Earlier ones matter only after a resume.
_MOST_TEXTS = 10
# The provider makes an object of each point, and a million alive at once keep the garbage collector busy.
_TAGS_AT_ONCE = 25


def points_kept(samples_per_plugin: dict[str, int]) -> int:
    """How many points of one scalar reach the tab. In TensorBoard's flag, 0 means all."""
    return min(samples_per_plugin.get("scalars", _DEFAULT_POINTS) or _MOST_POINTS, _MOST_POINTS)


class Source:
    """The data that one request may see."""

    def __init__(self, provider: Any, context: Any, experiment: str, points: int) -> None:
        self._provider = provider
        self._context = context
        self._experiment = experiment
        self.points = points

    def runs(self) -> list[str]:
        """The hooklog runs, from the one started last."""
        started = {
            run: max(series.max_wall_time or 0 for tag, series in texts.items() if _is_format(tag))
            for run, texts in self._call("list_tensors", "text").items()
            if any(map(_is_format, texts))
        }
        return sorted(started, key=lambda run: (-started[run], run))

    def require(self, run: str) -> list[str]:
        """The run's text tags, if it is a hooklog run."""
        found = [tag for tag in self._of_run("list_tensors", "text", run) if tag.startswith(f"{tags.TEXT}/")]
        if not any(map(_is_format, found)):
            raise RunError(f"TensorBoard has no hooklog run named {run!r}.")
        return found

    def catalog(self, run: str) -> tuple[Catalog, str]:
        """The catalog, and a stamp that changes whenever the run does."""
        texts = self._of_run("read_tensors", "text", run, self.require(run), downsample=_MOST_TEXTS)
        # Unlike `list_scalars`, this does not walk every point under --load_fast=false.
        scalars = self._of_run("read_last_scalars", "scalars", run)
        histograms = self._of_run("list_tensors", "histograms", run)
        ends = [(point.step, point.wall_time) for point in scalars.values()]
        ends += [(series.max_step, series.max_wall_time) for series in histograms.values()]
        ends += [(point.step, point.wall_time) for points in texts.values() for point in points[-1:]]
        decoded = [_text(point.numpy) for points in texts.values() for point in points]
        return Catalog(run, decoded, [*scalars, *histograms]), str(sum(map(hash, ends)))

    def scalars(self, run: str, wanted: Collection[str]) -> dict[str, Points]:
        found = read_in_bulk(self._provider, self._experiment, run, wanted, self.points)
        if found is None:
            names, found = list(wanted), {}
            for start in range(0, len(names), _TAGS_AT_ONCE):
                some = names[start : start + _TAGS_AT_ONCE]
                answer = self._of_run("read_scalars", "scalars", run, some, downsample=self.points)
                found |= {tag: _as_arrays(points) for tag, points in answer.items()}
        kept = {tag: _after_resumes(steps) for tag, (steps, _) in found.items()}
        return {tag: (steps[kept[tag]], values[kept[tag]]) for tag, (steps, values) in found.items()}

    def histograms(self, run: str, tag: str) -> dict[int, NDArray[np.float64]]:
        """Rows of left edge, right edge and count, by step."""
        found = self._of_run("read_tensors", "histograms", run, [tag], downsample=_MOST_HISTOGRAMS)
        points = found.get(tag, [])
        kept = _after_resumes(np.array([point.step for point in points], np.int64))
        return {point.step: point.numpy for point, keep in zip(points, kept) if keep}

    def _of_run(
        self, method: str, plugin: str, run: str, wanted: Collection[str] | None = None, **options: int
    ) -> dict[str, Any]:
        only = RunTagFilter(runs=[run], tags=wanted)
        return dict(self._call(method, plugin, run_tag_filter=only, **options).get(run, {}))

    def _call(self, method: str, plugin: str, **options: Any) -> Any:
        call = getattr(self._provider, method)
        return call(self._context, experiment_id=self._experiment, plugin_name=plugin, **options)


def _is_format(tag: str) -> bool:
    return tag.startswith(f"{tags.TEXT}/") and tag.endswith((f"/{tags.FORMAT}", f".{tags.FORMAT}"))


def _text(tensor: NDArray[Any]) -> str:
    first = tensor.flat[0] if tensor.size else ""
    return first.decode(errors="replace") if isinstance(first, bytes) else str(first)


def _as_arrays(points: list[Any]) -> Points:
    steps = np.fromiter(map(attrgetter("step"), points), np.int64, len(points))
    values = np.fromiter(map(attrgetter("value"), points), np.float64, len(points))
    return steps, values


def _after_resumes(steps: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Which points no later write replaced. Under --load_fast=false TensorBoard keeps them all."""
    kept = np.ones(len(steps), bool)
    kept[:-1] = steps[:-1] < np.minimum.accumulate(steps[::-1])[::-1][1:]
    return kept
