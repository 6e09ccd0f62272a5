"""What a run holds and in which order, from its documents and tag names. Both readers share it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from hooklog.errors import RunError
from hooklog.schema import documents, metrics, tags
from hooklog.schema.documents import Finding
from hooklog.schema.metrics import Metric, menu_order
from hooklog.version import VERSION
from hooklog.view.owners import Fields, Owner, entries, prefix_of_document

_GRADIENT_NORMS = (metrics.GRAD_NORM, metrics.GRAD_OUTPUT_NORM)


@dataclass(frozen=True)
class Layer:
    name: str
    class_name: str | None = None
    shape: list[int] | None = None
    ranks: list[int] | None = None
    prefix: str = ""


@dataclass(frozen=True)
class Parameter:
    name: str
    layer: str
    shape: list[int] | None = None
    prefix: str = ""


class Catalog:
    def __init__(self, run: str, texts: Sequence[tuple[str, Fields]], owned: Mapping[str, Owner]) -> None:
        """`texts` are the documents with their tags, each tag's from oldest to latest. `owned` are hooklog's tags."""
        found: dict[str, list[Fields]] = defaultdict(list)
        for _, fields in texts:
            found[str(fields["document"])].append(fields)
        _check_format(run, found[tags.FORMAT])

        self.owned = owned
        self.overview = {tag: owner for tag, owner in sorted(owned.items()) if owner.metric.subject == "model"}
        self.recorded: dict[str, set[str]] = {}
        metrics, strays = {}, set()
        for tag, (prefix, metric, name) in owned.items():
            if metric.subject != "model":
                group = tag.partition("/")[0]
                metrics[group] = metric
                self.recorded.setdefault(group, set()).add(name)
                strays.add((name, metric.subject, prefix))
        self.metrics = {metric.name: metric for metric in sorted(metrics.values(), key=menu_order)}
        self.findings = _findings(found[tags.FINDING])

        self.layers = {
            entry["name"]: Layer(entry["name"], entry.get("class"), entry.get("shape"), entry.get("ranks"), prefix)
            for prefix, entry in _entries(found[tags.LAYERS], "layers")
        }
        parameters = {
            entry["name"]: Parameter(entry["name"], str(entry.get("layer", "")), entry.get("shape"), prefix)
            for prefix, entry in _entries(found[tags.LAYERS], "parameters")
        }
        for name, subject, prefix in sorted(strays):
            if subject == "layer":
                self.layers.setdefault(name, Layer(name, prefix=prefix))
            else:
                parameters.setdefault(name, Parameter(name, name.rpartition(".")[0] or name, prefix=prefix))
        self.parameters = _in_execution_order(parameters.values(), self.layers)
        self.settings = _settings(texts)
        """The latest options and optimizer settings, under names such as `every` and `optimizer.lr`."""
        self._depths = {name: depth for depth, name in enumerate(self.layers)}
        self._parameter_depths, depth = {}, -1
        for name, parameter in self.parameters.items():
            self._parameter_depths[name] = depth = self._depths.get(parameter.layer, depth)

    def depth_of(self, name: str, is_parameter: bool) -> int:
        """The place in execution order of a layer, or of a parameter's layer."""
        return (self._parameter_depths if is_parameter else self._depths)[name]

    def scalar_metric(self, name: str) -> Metric:
        """The metric that a heatmap was asked for."""
        choices = [metric.name for metric in self.metrics.values() if metric.kind != "histogram"]
        if name not in choices:
            raise RunError(f"This run has no metric {name!r} to draw. It has: {', '.join(choices) or 'none'}.")
        return self.metrics[name]

    def rows(self, metric: Metric) -> list[str]:
        """The layers or parameters that a heatmap of `metric` shows."""
        shown = set(self.recorded[metric.name])
        if metric.nonfinite_counts and metric.base != metrics.DEAD_UNITS:
            shown |= self.recorded.get(metric.nonfinite_counts, set())
        if metric.base == metrics.ACTIVATION_NONFINITE:
            shown |= self.recorded.get(metric.sibling(metrics.ACTIVATION_STD), set())
        if metric.name in _GRADIENT_NORMS:
            # Where no gradient arrives, the empty row is the evidence.
            starved = {finding.layer for finding in self.findings if finding.kind == "no_gradient"}
            shown |= starved | {name for name, entry in self.parameters.items() if entry.layer in starved}
        return [name for name in (self.parameters if metric.of_parameters else self.layers) if name in shown]


def suggest(name: str, choices: Iterable[str]) -> str:
    near = get_close_matches(name, list(choices), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def _check_format(run: str, formats: list[Fields]) -> None:
    if not formats:
        raise RunError(f"{run} holds no hooklog run: hooklog has not finished writing anything there.")
    for fields in formats:
        if fields.get("version") not in range(documents.FORMAT_VERSION + 1):
            raise RunError(
                f"{run} was written by hooklog {fields.get('hooklog')} in format {fields.get('version')}, "
                f"and hooklog {VERSION} reads up to format {documents.FORMAT_VERSION}. Upgrade hooklog."
            )


def _findings(found: list[Fields]) -> list[Finding]:
    """Writers repeat their findings in each new file, so only the earliest of a kind in a layer counts."""
    complete = [
        Finding(fields["kind"], fields["layer"], fields["step"], fields["message"])
        for fields in found
        if isinstance(fields.get("step"), int)
        and all(isinstance(fields.get(key), str) for key in ("kind", "layer", "message"))
    ]
    earliest: dict[tuple[str, str], Finding] = {}
    for finding in sorted(complete, key=lambda finding: (finding.step, finding.kind, finding.layer)):
        earliest.setdefault((finding.kind, finding.layer), finding)
    return list(earliest.values())


def _settings(texts: Iterable[tuple[str, Fields]]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for tag, fields in dict(texts).items():
        prefix = prefix_of_document(tag, str(fields["document"]))
        if fields["document"] == tags.SETTINGS and isinstance(fields.get("options"), dict):
            settings |= {prefix + name: value for name, value in fields["options"].items()}
        elif fields["document"] == tags.OPTIMIZERS:
            for index, optimizer in enumerate(fields.get("optimizers", ())):
                stem = f"{prefix}optimizer{index + 1 if index else ''}"
                settings[stem] = optimizer.get("class")
                for number, group in enumerate(optimizer.get("groups", ())):
                    place = f"{stem}.group{number + 1}" if number else stem
                    settings |= {f"{place}.{name}": value for name, value in group.items()}
    return settings


def _entries(found: list[Fields], key: str) -> Iterator[tuple[str, Fields]]:
    """With its prefix: each model's latest list, then whatever only its writers before a resume had seen."""
    seen = set()
    latest_first = found[::-1]
    for fields in sorted(latest_first, key=lambda fields: str(fields.get("prefix", ""))):
        for entry in entries(fields, key):
            if entry["name"] not in seen:
                seen.add(entry["name"])
                yield str(fields.get("prefix", "")), entry


def _in_execution_order(parameters: Iterable[Parameter], layers: Iterable[str]) -> dict[str, Parameter]:
    """A parameter whose module was never called stays behind the one that is listed before it."""
    depths = {name: depth for depth, name in enumerate(layers)}
    placed, depth = [], -1
    for parameter in parameters:
        depth = depths.get(parameter.layer, depth)
        placed.append((depth, parameter))
    return {parameter.name: parameter for _, parameter in sorted(placed, key=lambda pair: pair[0])}
