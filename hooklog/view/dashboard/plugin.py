"""The routes behind the Layers tab."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import resources
from typing import Any

from tensorboard import plugin_util
from tensorboard.backend.http_util import Respond
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import FrontendMetadata, TBPlugin
from werkzeug.wrappers import Request

from hooklog.errors import RunError
from hooklog.schema import documents, metrics, tags
from hooklog.schema.metrics import parse_metric
from hooklog.view.dashboard import answers
from hooklog.view.dashboard.evidence import evidence_for
from hooklog.view.dashboard.filters import matching
from hooklog.view.dashboard.on_disk import LogDir
from hooklog.view.dashboard.source import BoardData, LoadedRun, points_kept
from hooklog.view.figures import Figures
from hooklog.view.grid import build_grid

Route = Callable[[BoardData, Request], dict[str, Any] | bytes]

# Not left to `mimetypes`, which on some systems gives a type that browsers refuse for modules.
_CONTENT_TYPES = {"js": "text/javascript", "css": "text/css"}
# More than the strip has pixels.
_STRIP_PLACES = 1500
# The samples that a change is held against, and one more.
_SAMPLES_BEFORE = 9


class LayersPlugin(TBPlugin):  # type: ignore[misc]
    """Serves the Layers tab's files, and answers its queries."""

    plugin_name = "hooklog"

    def __init__(self, context: Any) -> None:
        self._provider = context.data_provider
        self._points = points_kept(getattr(context.flags, "samples_per_plugin", None) or {})
        self._log_dir = LogDir(getattr(context.flags, "logdir", None) or "")
        folder = resources.files("hooklog.view.dashboard") / "static"
        self._files = {
            file.name: file.read_bytes() for file in folder.iterdir() if file.name.rpartition(".")[2] in _CONTENT_TYPES
        }

    def frontend_metadata(self) -> Any:
        return FrontendMetadata(es_module_path="/static/index.js", tab_name="Layers")

    def is_active(self) -> bool:
        return bool(BoardData(self._provider, RequestContext(), "", self._points, self._log_dir).runs())

    def get_plugin_apps(self) -> dict[str, Any]:
        routes: dict[str, Route] = {
            "/runs": _runs,
            "/run": _run,
            "/grid": _grid,
            "/curves": _curves,
            "/histograms": _histograms,
            "/overview": _overview,
            "/changes": _changes,
            "/evidence": _evidence,
            "/matches": _matches,
        }
        handlers = {path: partial(self._serve_data, route) for path, route in routes.items()}
        handlers |= {f"/static/{name}": partial(self._serve_file, name) for name in self._files}
        return {path: Request.application(handler) for path, handler in handlers.items()}

    def _serve_file(self, name: str, request: Request) -> Any:
        return Respond(request, self._files[name], _CONTENT_TYPES[name.rpartition(".")[2]])

    def _serve_data(self, route: Route, request: Request) -> Any:
        context, experiment = plugin_util.context(request.environ), plugin_util.experiment_id(request.environ)
        try:
            body = route(BoardData(self._provider, context, experiment, self._points, self._log_dir), request)
        except RunError as error:
            return Respond(request, str(error), "text/plain", code=400)
        return Respond(request, body, "application/octet-stream" if isinstance(body, bytes) else "application/json")


def _runs(source: BoardData, request: Request) -> dict[str, Any]:
    return answers.of_runs(source.runs())


def _run(source: BoardData, request: Request) -> dict[str, Any]:
    figures, stamp = source.open(_one(request, "run"))
    return {"stamp": stamp, **answers.of_run(figures)}


def _grid(source: BoardData, request: Request) -> bytes:
    name, run = _one(request, "metric"), _open(source, request)
    metric = run.catalog.scalar_metric(name)
    return answers.packed(*answers.with_far_off(build_grid(run, metric), metric, run.catalog))


def _curves(source: BoardData, request: Request) -> dict[str, Any]:
    """Each given metric of each given name, where there is one."""
    wanted, names = _many(request, "metric"), _many(request, "name")
    opened = _open(source, request)
    for metric in wanted:
        if parse_metric(metric) is None and metric not in opened.catalog.metrics:
            raise RunError(f"{metric!r} is not one of hooklog's metrics.")
    found = opened.points({tags.tag(metric, name) for metric in wanted for name in names})
    return {tag: {"steps": steps.tolist(), "values": values.tolist()} for tag, (steps, values) in found.items()}


def _histograms(source: BoardData, request: Request) -> dict[str, Any]:
    run, tag = _one(request, "run"), _one(request, "tag")
    figures = _open(source, request)
    found = figures.buckets(tag)
    if (metric := parse_metric(tag.partition("/")[0])) and metric.base == metrics.ROUTER_LOAD:
        # TensorBoard merges idle experts at either end with the next one. If only one is busy, its number is lost.
        if any(len(rows) == 1 for rows in found.values()) and isinstance(figures, LoadedRun):
            with suppress(RunError):
                found = figures.between(min(found), max(found)).buckets(tag)
        found = {step: answers.by_expert(rows) for step, rows in found.items()}
    if not found and "first" not in request.args:
        raise RunError(f"Run {run!r} has no histogram {tag!r}.")
    return {"steps": list(found), "buckets": [buckets.tolist() for buckets in found.values()]}


def _overview(source: BoardData, request: Request) -> dict[str, Any]:
    """One curve of the whole model between two steps."""
    figures, tag = _open(source, request), _one(request, "tag")
    if tag not in figures.catalog.curves:
        raise RunError(f"{tag!r} is no curve of a whole model in this run.")
    (steps, values), is_thinned = figures.curve(tag)
    inside = (steps >= _whole(request, "from")) & (steps <= _whole(request, "to"))
    steps, values = answers.extremes((steps[inside], values[inside]), _STRIP_PLACES)
    return {"steps": steps.tolist(), "values": values.tolist(), "thinned": is_thinned}


def _changes(source: BoardData, request: Request) -> dict[str, Any]:
    step = _whole(request, "step")
    return answers.of_changes(_around(_open(source, request), step), step)


def _evidence(source: BoardData, request: Request) -> dict[str, Any]:
    finding = documents.Finding(_one(request, "kind"), _one(request, "layer"), _whole(request, "step"), "")
    return evidence_for(_around(_open(source, request), finding.step), finding)._asdict()


def _matches(source: BoardData, request: Request) -> dict[str, Any]:
    return matching(_open(source, request).catalog, _one(request, "filter").strip())


def _open(source: BoardData, request: Request) -> Figures:
    """With `first` and `last`, every point of those steps, or a refusal that says why they cannot be had."""
    figures = source.open(_one(request, "run"), request.args.get("stamp"))[0]
    if "first" in request.args and isinstance(figures, LoadedRun):
        return figures.between(_whole(request, "first"), _whole(request, "last"))
    return figures


def _around(figures: Figures, step: int) -> Figures:
    """With the samples near `step` that TensorBoard has dropped, if the files can give them."""
    if figures.is_thinned and isinstance(figures, LoadedRun):
        before = [earlier for earlier in figures.steps if earlier < step][-_SAMPLES_BEFORE:]
        last = next((later for later in figures.steps if later >= step), step)
        with suppress(RunError):
            return figures.between(before[0] if len(before) == _SAMPLES_BEFORE else 0, last)
    return figures


def _whole(request: Request, key: str) -> int:
    given = _one(request, key)
    if not re.fullmatch(r"-?[0-9]{1,18}", given):
        raise RunError(f"{key!r} must be a whole number, not {given!r}.")
    return int(given)


def _many(request: Request, key: str) -> list[str]:
    if key not in request.args:
        raise RunError(f"The query needs a value for {key!r}.")
    return request.args.getlist(key)


def _one(request: Request, key: str) -> str:
    first, *others = _many(request, key)
    if others:
        raise RunError(f"The query must give {key!r} once.")
    return first
