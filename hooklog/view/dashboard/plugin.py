"""The routes behind the Layers tab."""

import json
import re
from collections.abc import Callable
from functools import partial
from importlib import resources
from typing import Any

import numpy as np
from tensorboard import plugin_util
from tensorboard.backend.http_util import Respond
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import FrontendMetadata, TBPlugin
from werkzeug.wrappers import Request

from hooklog.errors import RunError
from hooklog.schema import documents, tags
from hooklog.schema.metrics import Metric, parse_metric
from hooklog.view import colors, text
from hooklog.view.changes import Change, changes_at
from hooklog.view.dashboard.evidence import evidence_for
from hooklog.view.dashboard.grouping import matching, networks
from hooklog.view.dashboard.on_disk import LogDir
from hooklog.view.dashboard.source import BoardData, points_kept
from hooklog.view.figures import Figures, Points
from hooklog.view.grid import Grid, build_grid

Route = Callable[[BoardData, Request], dict[str, Any] | bytes]

# Not left to `mimetypes`, which on some systems gives a type that browsers refuse for modules.
_CONTENT_TYPES = {"js": "text/javascript", "css": "text/css"}
_MOST_CHANGES = 8
# More than the strip has pixels.
_STRIP_PLACES = 1500


class LayersPlugin(TBPlugin):  # type: ignore[misc]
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
    kinds = {name: kind.meaning for name, kind in documents.KIND_TABLE.items()}
    return {"runs": source.runs(), "palette": colors.PALETTE, "kinds": kinds}


def _run(source: BoardData, request: Request) -> dict[str, Any]:
    figures, stamp = source.open(_one(request, "run"))
    catalog, network_of = figures.catalog, networks(figures.catalog)
    metrics = catalog.metrics.values()
    return {
        "stamp": stamp,
        "layers": [{**vars(layer), "network": network_of[name]} for name, layer in catalog.layers.items()],
        "parameters": [{**vars(entry), "network": network_of[name]} for name, entry in catalog.parameters.items()],
        "overview": [{**_described(owner.metric), "tag": tag} for tag, owner in catalog.curves.items()],
        "findings": [vars(finding) for finding in catalog.findings],
        "metrics": [_described(metric) for metric in metrics if metric.kind != "histogram"],
        "histograms": [
            {**_described(metric), "names": catalog.rows(metric)} for metric in metrics if metric.kind == "histogram"
        ],
    }


def _described(metric: Metric) -> dict[str, Any]:
    fields = ("name", "base", "title", "heading", "kind", "label", "of_parameters", "meaning", "when")
    return {field: getattr(metric, field) for field in fields}


def _grid(source: BoardData, request: Request) -> bytes:
    metric, run = _one(request, "metric"), _open(source, request)
    return _pack(build_grid(run, run.catalog.scalar_metric(metric)))


def _pack(grid: Grid) -> bytes:
    """A header's length, the JSON header, the values and the states. A million cells are too slow as JSON."""
    with np.errstate(over="ignore", under="ignore"):
        narrow = grid.values.astype("<f4")
    values = narrow if np.array_equal(narrow, grid.values, equal_nan=True) else grid.values.astype("<f8")
    header = json.dumps({"names": grid.names, "steps": grid.steps.tolist(), "width": values.itemsize}).encode()
    # A typed array must start at a multiple of its width.
    header += b" " * (-(len(header) + 4) % 8)
    return len(header).to_bytes(4, "little") + header + values.tobytes() + grid.states.tobytes()


def _curves(source: BoardData, request: Request) -> dict[str, Any]:
    """Each given metric of each given name, where there is one."""
    metrics, names = _many(request, "metric"), _many(request, "name")
    opened = _open(source, request)
    for metric in metrics:
        if parse_metric(metric) is None:
            raise RunError(f"{metric!r} is not one of hooklog's metrics.")
    found = opened.points({tags.tag(metric, name) for metric in metrics for name in names})
    return {tag: {"steps": steps.tolist(), "values": values.tolist()} for tag, (steps, values) in found.items()}


def _histograms(source: BoardData, request: Request) -> dict[str, Any]:
    run, tag = _one(request, "run"), _one(request, "tag")
    found = _open(source, request).buckets(tag)
    if not found:
        raise RunError(f"Run {run!r} has no histogram {tag!r}.")
    return {"steps": list(found), "buckets": [buckets.tolist() for buckets in found.values()]}


def _overview(source: BoardData, request: Request) -> dict[str, Any]:
    """One curve of the whole model between two steps."""
    figures, tag = _open(source, request), _one(request, "tag")
    if tag not in figures.catalog.curves:
        raise RunError(f"{tag!r} is no curve of a whole model in this run.")
    (steps, values), is_thinned = source.curve(_one(request, "run"), figures, tag)
    inside = (steps >= _whole(request, "from")) & (steps <= _whole(request, "to"))
    steps, values = _extremes((steps[inside], values[inside]))
    return {"steps": steps.tolist(), "values": values.tolist(), "thinned": is_thinned}


def _extremes(points: Points) -> Points:
    """Of a long curve, the least and greatest of each stretch, so that no spike is lost. NaN counts as both."""
    steps, values = points
    if len(steps) <= 2 * _STRIP_PLACES:
        return points
    stretches = np.array_split(np.arange(len(steps)), _STRIP_PLACES)
    kept = np.unique([own[pick(values[own])] for own in stretches for pick in (np.argmin, np.argmax)])
    return steps[kept], values[kept]


def _changes(source: BoardData, request: Request) -> dict[str, Any]:
    def plain(change: Change) -> dict[str, Any]:
        figures = {key: text.figure(change.metric, getattr(change, key)) for key in ("usual", "value")}
        return {"name": change.part.name, "metric": change.metric.name, "amount": change.amount} | figures

    found = changes_at(_open(source, request), _whole(request, "step"))
    ranked, origin = list(map(plain, found.ranked[:_MOST_CHANGES])), found.origin and plain(found.origin)
    return {"step": found.step, "summary": found.summary, "ranked": ranked, "origin": origin}


def _evidence(source: BoardData, request: Request) -> dict[str, Any]:
    finding = documents.Finding(_one(request, "kind"), _one(request, "layer"), _whole(request, "step"), "")
    return evidence_for(_open(source, request), finding)._asdict()


def _matches(source: BoardData, request: Request) -> dict[str, Any]:
    return matching(_open(source, request).catalog, _one(request, "filter").strip())


def _open(source: BoardData, request: Request) -> Figures:
    return source.open(_one(request, "run"), request.args.get("stamp"))[0]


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
