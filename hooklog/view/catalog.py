"""What a run holds and in which order, from its documents and tag names. Both readers share it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hooklog.errors import RunError
from hooklog.schema import documents, metrics, tags
from hooklog.schema.bad_steps import BadStep
from hooklog.schema.documents import Finding
from hooklog.schema.metrics import OF_MODEL, Metric, menu_order
from hooklog.version import VERSION
from hooklog.view.owners import Fields, Owner, entries, prefix_of_document

_GRADIENT_NORMS = (metrics.GRAD_NORM, metrics.GRAD_OUTPUT_NORM)
# For a run without hooklog's own loss. These are the names under which Trainers and tutorials log it.
_USERS_LOSSES = ("train/loss", "train_loss", "train_loss_step", "loss/train", "Loss/train", "loss")
_EVALUATION = "(?:eval|evaluation|val|valid|validation|dev|test)"
_EVALUATION_LOSS = re.compile(f"(?:{_EVALUATION}[/_. ]loss|loss[/_. ]{_EVALUATION})(?:_epoch)?", re.IGNORECASE)
EVALUATION_LOSS = "evaluation_loss"
_MOST_EVALUATION_LOSSES = 2


@dataclass(frozen=True)
class ModelPart:
    """A layer, or a parameter of `layer`. `depth` is that layer's place in execution order."""

    name: str
    layer: str
    depth: int = -1
    prefix: str = ""
    class_name: str | None = None
    shape: list[int] | None = None
    ranks: list[int] | None = None
    tied: tuple[str, ...] = ()
    """The other layers that hold a parameter."""


class RunCatalog:
    """A run's layers, parameters, metrics, findings and settings, with none of its points."""

    def __init__(
        self, run: str, texts: Sequence[tuple[str, Fields]], owned: Mapping[str, Owner], scalars: Collection[str]
    ) -> None:
        """`texts` are the documents with their tags, each tag's from oldest to latest. `owned` are hooklog's tags."""
        found: dict[str, list[Fields]] = defaultdict(list)
        for _, fields in texts:
            found[str(fields["document"])].append(fields)
        _check_format(run, found[tags.FORMAT])

        self.owned = owned
        self.prefixes = sorted(
            {prefix_of_document(tag, tags.FORMAT) for tag, fields in texts if fields["document"] == tags.FORMAT}
        )
        """One for each watcher."""
        self.curves = _curves(owned, scalars)
        """The scalars of a whole model, by tag. The loss comes first."""
        self.findings = _findings(found[tags.FINDING])
        self.bad_steps = _bad_steps(found[tags.BAD_STEP])
        """Their paths are relative to the run's folder."""
        self.settings = _settings(texts)
        """The latest options and optimizer settings, under names such as `every` and `optimizer.lr`."""
        self.source = _source(found[tags.FORMAT][-1], found[tags.SOURCE])
        """The `script`, its `commit` and each library's version, as far as the latest writer knew them."""
        self.starts: dict[tuple[int, str], list[float]] = {
            (fields["step"], name): figures
            for fields in found[tags.START]
            for name, figures in fields["weights"].items()
        }
        """By step and parameter, two figures of some weights as a writer first saw them."""
        self.batches: dict[str, tuple[int, list[Fields]]] = {
            fields["prefix"]: (fields["step"], entries(fields, "tensors")) for fields in found[tags.BATCH]
        }
        """By prefix, the latest sample's step, and statistics of what the model and the loss were given in it."""

        self.recorded: dict[str, set[str]] = {}
        by_name, prefixes = {}, {"layer": dict[str, str](), "parameter": dict[str, str]()}
        for tag, (prefix, metric, name) in owned.items():
            if metric.subject != "model":
                group = tag.partition("/")[0]
                by_name[group], prefixes[metric.subject][name] = metric, prefix
                self.recorded.setdefault(group, set()).add(name)
        self.metrics = {metric.name: metric for metric in sorted(by_name.values(), key=menu_order)}
        self.sampled = [metric for metric in self.metrics.values() if metric.is_sampled and metric.kind != "histogram"]
        """The scalars of layers and parameters that samples hold."""

        self.layers: dict[str, ModelPart] = {}
        of_outputs = (name for name, metric in by_name.items() if metric.record not in ("attention", "routing"))
        with_output = set[str]().union(*(self.recorded[name] for name in of_outputs))
        for name, prefix, entry in _entries(found[tags.LAYERS], "layers", prefixes["layer"]):
            # Early versions stored the shape of a scalar for an attention or a router whose output they never saw.
            shape = None if entry.get("shape") == [] and name not in with_output else entry.get("shape")
            facts = entry.get("class"), shape, entry.get("ranks")
            self.layers[name] = ModelPart(name, name, len(self.layers), prefix, *facts)
        parameters, depth = [], -1
        for name, prefix, entry in _entries(found[tags.LAYERS], "parameters", prefixes["parameter"]):
            layer = str(entry.get("layer", name.rpartition(".")[0] or name))
            # A parameter whose module was never called stays behind the one that is listed before it.
            depth = self.layers[layer].depth if layer in self.layers else depth
            tied = tuple(map(str, entry["tied"])) if isinstance(entry.get("tied"), list) else ()
            parameters.append(ModelPart(name, layer, depth, prefix, shape=entry.get("shape"), tied=tied))
        self.parameters = {part.name: part for part in sorted(parameters, key=lambda part: part.depth)}

    def parts(self, metric: Metric) -> dict[str, ModelPart]:
        return self.parameters if metric.of_parameters else self.layers

    def captured(self) -> dict[str, list[Metric]]:
        """The scalars of layers that each capture holds, by its label."""
        found = defaultdict(list)
        for metric in self.metrics.values():
            if metric.label and metric.kind != "histogram":
                found[metric.label].append(metric)
        return found

    def losses(self) -> list[str]:
        """The tags of the training loss: one for each watcher."""
        return [tag for tag, owner in self.curves.items() if owner.metric.base == metrics.LOSS]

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
        return [name for name in self.parts(metric) if name in shown]


def _curves(owned: Mapping[str, Owner], scalars: Collection[str]) -> dict[str, Owner]:
    found = {tag: owner for tag, owner in owned.items() if owner.metric.subject == "model"}
    if all(owner.metric.base != metrics.LOSS for owner in found.values()):
        meaning = "Logged by your own code, and taken for the loss by its name."
        for tag in [tag for tag in _USERS_LOSSES if tag in scalars][:1]:
            found[tag] = Owner("", replace(OF_MODEL[metrics.LOSS], title=tag, meaning=meaning), tag)
    logged = {tag: tag for tag in scalars} | {tag: owner.metric.base for tag, owner in found.items()}
    evaluations = sorted((tag for tag, name in logged.items() if _EVALUATION_LOSS.fullmatch(name)), key=str.lower)
    for tag in sorted(evaluations, key=lambda tag: "test" in tag.lower())[:_MOST_EVALUATION_LOSSES]:
        prefix, _, name = found.get(tag, ("", None, tag))
        meaning = "Logged by your own code, at steps of its choosing, and taken for an evaluation loss by its name."
        metric = replace(OF_MODEL[metrics.LOSS], base=EVALUATION_LOSS, title=name, meaning=meaning)
        found[tag] = Owner(prefix, metric, name)
    places = {base: place for place, base in enumerate(dict.fromkeys([metrics.LOSS, EVALUATION_LOSS, *OF_MODEL]))}
    return dict(sorted(found.items(), key=lambda item: (places.get(item[1].metric.base, len(places)), item[0])))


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
        # Of one finding's documents the last has the whole message.
        if earliest.get((finding.kind, finding.layer), finding).step == finding.step:
            earliest[finding.kind, finding.layer] = finding
    return list(earliest.values())


def _bad_steps(found: list[Fields]) -> list[BadStep]:
    """A resumed run may come to the same step again, and then writes over its file."""
    kinds = {"step": int, "kind": str, "examples": list, "path": str, "rank": int, "message": str, "prefix": str}
    complete = (one for one in found if all(isinstance(one.get(key), kind) for key, kind in kinds.items()))
    by_path = {fields["path"]: BadStep(**{key: fields[key] for key in kinds}) for fields in complete}
    return sorted(by_path.values(), key=lambda one: (one.step, one.prefix, one.rank))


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


def _source(written_by: Fields, found: list[Fields]) -> dict[str, str]:
    fields = found[-1] if found else {}
    commit = fields.get("commit") and str(fields["commit"])[:12] + " with local changes" * bool(fields.get("modified"))
    known = {"script": fields.get("script"), "commit": commit, **fields.get("versions", {})}
    return {name: str(value) for name, value in (known | {"hooklog": written_by.get("hooklog")}).items() if value}


def _entries(found: list[Fields], key: str, recorded: dict[str, str]) -> Iterator[tuple[str, str, Fields]]:
    """Name, prefix and entry: each model's latest list, what only earlier writers saw, and what no list has."""
    listed: dict[str, tuple[str, Fields]] = {}
    latest_first = found[::-1]
    for fields in sorted(latest_first, key=lambda fields: str(fields.get("prefix", ""))):
        for entry in entries(fields, key):
            listed.setdefault(entry["name"], (str(fields.get("prefix", "")), entry))
    listed |= {name: (recorded[name], {}) for name in sorted(recorded.keys() - listed.keys())}
    return ((name, *rest) for name, rest in listed.items())
