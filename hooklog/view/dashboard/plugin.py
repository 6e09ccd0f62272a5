"""The routes behind the Layers tab."""

import json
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

from hooklog import tags
from hooklog.errors import RunError
from hooklog.metrics import Metric, parse_metric
from hooklog.view import colors
from hooklog.view.dashboard.source import Source, points_kept
from hooklog.view.grid import Grid, build_grid

Route = Callable[[Source, Request], dict[str, Any] | bytes]

# Not left to `mimetypes`, which on some systems gives a type that browsers refuse for modules.
_CONTENT_TYPES = {"js": "text/javascript", "css": "text/css"}


class LayersPlugin(TBPlugin):  # type: ignore[misc]
    plugin_name = "hooklog"

    def __init__(self, context: Any) -> None:
        self._provider = context.data_provider
        self._points = points_kept(getattr(context.flags, "samples_per_plugin", None) or {})
        folder = resources.files("hooklog.view.dashboard") / "static"
        self._files = {
            file.name: file.read_bytes() for file in folder.iterdir() if file.name.rpartition(".")[2] in _CONTENT_TYPES
        }

    def frontend_metadata(self) -> Any:
        return FrontendMetadata(es_module_path="/static/index.js", tab_name="Layers")

    def is_active(self) -> bool:
        return bool(Source(self._provider, RequestContext(), "", self._points).runs())

    def get_plugin_apps(self) -> dict[str, Any]:
        routes: dict[str, Route] = {
            "/runs": _runs,
            "/run": _run,
            "/grid": _grid,
            "/curves": _curves,
            "/histograms": _histograms,
        }
        handlers = {path: partial(self._serve_data, route) for path, route in routes.items()}
        handlers |= {f"/static/{name}": partial(self._serve_file, name) for name in self._files}
        return {path: Request.application(handler) for path, handler in handlers.items()}

    def _serve_file(self, name: str, request: Request) -> Any:
        return Respond(request, self._files[name], _CONTENT_TYPES[name.rpartition(".")[2]])

    def _serve_data(self, route: Route, request: Request) -> Any:
        context, experiment = plugin_util.context(request.environ), plugin_util.experiment_id(request.environ)
        try:
            body = route(Source(self._provider, context, experiment, self._points), request)
        except RunError as error:
            return Respond(request, str(error), "text/plain", code=400)
        return Respond(request, body, "application/octet-stream" if isinstance(body, bytes) else "application/json")


def _runs(source: Source, request: Request) -> dict[str, Any]:
    palette = {
        "sequential": colors.SEQUENTIAL,
        "diverging": colors.DIVERGING,
        "nonfinite": colors.NONFINITE,
        "zero": colors.ZERO,
    }
    return {"runs": source.runs(), "palette": palette}


def _run(source: Source, request: Request) -> dict[str, Any]:
    run = source.open(_one(request, "run"))
    catalog = run.catalog
    metrics = catalog.metrics.values()
    return {
        "stamp": run.stamp,
        "layers": [vars(layer) for layer in catalog.layers.values()],
        "parameters": [vars(parameter) for parameter in catalog.parameters.values()],
        "findings": [vars(finding) for finding in catalog.findings],
        "metrics": [_described(metric) for metric in metrics if metric.kind != "histogram"],
        "histograms": [
            {**_described(metric), "names": catalog.rows(metric)} for metric in metrics if metric.kind == "histogram"
        ],
    }


def _described(metric: Metric) -> dict[str, Any]:
    fields = ("name", "base", "title", "kind", "label", "of_parameters", "meaning", "when")
    return {field: getattr(metric, field) for field in fields}


def _grid(source: Source, request: Request) -> bytes:
    name, metric = _one(request, "run"), _one(request, "metric")
    run = source.open(name)
    return _pack(build_grid(run.catalog, run.catalog.scalar_metric(metric), run.points, run.thinned_at))


def _pack(grid: Grid) -> bytes:
    """A header's length, the JSON header, the values and the states. A million cells are too slow as JSON."""
    with np.errstate(over="ignore", under="ignore"):
        narrow = grid.values.astype("<f4")
    values = narrow if np.array_equal(narrow, grid.values, equal_nan=True) else grid.values.astype("<f8")
    header = json.dumps({"names": grid.names, "steps": grid.steps.tolist(), "width": values.itemsize}).encode()
    # A typed array must start at a multiple of its width.
    header += b" " * (-(len(header) + 4) % 8)
    return len(header).to_bytes(4, "little") + header + values.tobytes() + grid.states.tobytes()


def _curves(source: Source, request: Request) -> dict[str, Any]:
    """Each given metric of each given name, where there is one."""
    run, metrics, names = _one(request, "run"), _many(request, "metric"), _many(request, "name")
    opened = source.open(run)
    for metric in metrics:
        if parse_metric(metric) is None:
            raise RunError(f"{metric!r} is not one of hooklog's metrics.")
    found = opened.points({tags.tag(metric, name) for metric in metrics for name in names})
    return {tag: {"steps": steps.tolist(), "values": values.tolist()} for tag, (steps, values) in found.items()}


def _histograms(source: Source, request: Request) -> dict[str, Any]:
    run, tag = _one(request, "run"), _one(request, "tag")
    found = source.open(run).buckets(tag)
    if not found:
        raise RunError(f"Run {run!r} has no histogram {tag!r}.")
    return {"steps": list(found), "buckets": [buckets.tolist() for buckets in found.values()]}


def _many(request: Request, key: str) -> list[str]:
    if key not in request.args:
        raise RunError(f"The query needs a value for {key!r}.")
    return request.args.getlist(key)


def _one(request: Request, key: str) -> str:
    first, *others = _many(request, key)
    if others:
        raise RunError(f"The query must give {key!r} once.")
    return first
