"""The text of a run: its format, layers, settings and findings."""

import dataclasses
from typing import Any

from hooklog.config import Config
from hooklog.schema import documents, tags
from hooklog.schema.documents import Finding
from hooklog.stats.records import Report
from hooklog.version import VERSION


class Catalog:
    def __init__(self, config: Config) -> None:
        self._prefix = config.tag_prefix
        self._layers: dict[str, dict[str, Any]] = {}
        self._parameters: dict[str, dict[str, Any]] = {}
        self._optimizers: list[str] = []
        self.texts: dict[str, str] = {}
        self._finding_steps: dict[str, int] = {}
        version = {"version": documents.FORMAT_VERSION, "hooklog": VERSION, "prefix": self._prefix}
        self._set(tags.FORMAT, version)
        self.note_settings(config)

    def note_settings(self, config: Config) -> None:
        options = {option.name: _plain(getattr(config, option.name)) for option in dataclasses.fields(config)}
        self._set(tags.SETTINGS, {"options": options})

    def note(self, report: Report) -> None:
        facts = report.facts
        new_layers = not facts.outputs.keys() <= self._layers.keys()
        if new_layers:
            self._merge_layers(report)
        remarked = [name for name, ranks in report.ranks.items() if self._layers.get(name, {}).get("ranks") != ranks]
        for name in remarked:
            self._layers.get(name, {})["ranks"] = report.ranks[name]
        new_parameters = not facts.parameters.keys() <= self._parameters.keys()
        for name, (layer, shape, tied) in facts.parameters.items() if new_parameters else ():
            self._parameters[name] = {
                "name": self._prefix + name,
                "layer": self._prefix + layer,
                "shape": shape,
                **({"tied": [self._prefix + other for other in tied]} if tied else {}),
            }
        if new_layers or remarked or new_parameters:
            layers, parameters = list(self._layers.values()), list(self._parameters.values())
            self._set(tags.LAYERS, {"prefix": self._prefix, "layers": layers, "parameters": parameters})
        # A schedule changes the learning rate at every step. These are the settings as first seen.
        if (classes := [optimizer["class"] for optimizer in facts.optimizers]) != self._optimizers and classes:
            self._optimizers = classes
            self._set(tags.OPTIMIZERS, {"optimizers": facts.optimizers})

    def _merge_layers(self, report: Report) -> None:
        """A layer that is new, such as an expert, goes after the one that ran before it."""
        followers: dict[str | None, list[str]] = {}
        anchor = None
        for name in report.facts.outputs:
            if name in self._layers:
                anchor = name
            else:
                followers.setdefault(anchor, []).append(name)
        order = followers.get(None, []) + [name for old in self._layers for name in (old, *followers.get(old, ()))]
        for names in followers.values():
            for name in names:
                output = report.facts.outputs[name]
                self._layers[name] = {
                    "name": self._prefix + name,
                    "class": output.layer.class_name,
                    "shape": output.shape,
                }
        self._layers = {name: self._layers[name] for name in order}

    def add_finding(self, finding: Finding) -> None:
        tag = tags.finding_tag(finding.kind, finding.layer, self._prefix)
        if tag not in self.texts:
            self._finding_steps[tag] = finding.step
            self.texts[tag] = documents.encode_finding(finding)

    def restart(self, step: int) -> None:
        for tag in [tag for tag, since in self._finding_steps.items() if since >= step]:
            del self._finding_steps[tag], self.texts[tag]

    def _set(self, document: str, fields: dict[str, Any]) -> None:
        self.texts[tags.tag(tags.TEXT, document, self._prefix)] = documents.encode(document, fields)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return getattr(value, "__name__", type(value).__name__) if callable(value) else value
