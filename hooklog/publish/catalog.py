"""The text of a run: its format, source, layers, settings and findings."""

import dataclasses
from typing import Any

import numpy as np

from hooklog.config import Config
from hooklog.probes.weights import WEIGHT_NORM
from hooklog.publish.source import describe_source
from hooklog.schema import documents, metrics, tags
from hooklog.schema.bad_steps import BadStep
from hooklog.schema.documents import Finding
from hooklog.schema.names import as_plain_markdown
from hooklog.stats.evidence import WEIGHT_CORNER
from hooklog.stats.records import Report
from hooklog.version import VERSION


class Catalog:
    """The run's documents as they now stand, kept up to date from each report."""

    def __init__(self, config: Config) -> None:
        self._prefix = config.tag_prefix
        self._layers: dict[str, dict[str, Any]] = {}
        self._parameters: dict[str, dict[str, Any]] = {}
        self._optimizers: list[str] = []
        self._own_metrics: dict[str, None] = {}
        self._has_start = False
        self.texts: dict[str, str] = {}
        self._steps: dict[str, int] = {}
        """Those of findings and bad steps, by tag."""
        version = {"version": documents.FORMAT_VERSION, "hooklog": VERSION, "prefix": self._prefix}
        self._set(tags.FORMAT, version)
        self._set(tags.SOURCE, describe_source())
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
        if not self._own_metrics.keys() >= (own := report.figures.keys() - metrics.BY_NAME.keys() - {tags.OVERVIEW}):
            self._own_metrics |= dict.fromkeys(sorted(own))
            self._set(tags.METRICS, {"prefix": self._prefix, "metrics": [{"name": name} for name in self._own_metrics]})
        if report.batch and not facts.label:
            self._set(tags.BATCH, {"prefix": self._prefix, "step": facts.step, "tensors": report.batch})
        if not (self._has_start or facts.label or facts.has_no_sample or facts.evidence.backwards_with_no_update):
            self._note_start(report)

    def _note_start(self, report: Report) -> None:
        """Each parameter's norm, or two figures of its corner. `hooklog diff` tells by them if two runs began alike."""
        corners = {
            name: np.asarray(corner, np.float64) for name, corner in report.pooled.get(WEIGHT_CORNER, {}).items()
        }
        norms = report.pooled.get(WEIGHT_NORM, {})
        weights = {self._prefix + name: [norm] for name, norm in norms.items() if np.isfinite(norm)} | {
            self._prefix + name: [float(np.linalg.norm(corner)), float(corner.sum())]
            for name, corner in corners.items()
            if np.isfinite(corner).all()
        }
        if weights:
            self._has_start = True
            self._set(tags.START, {"step": report.facts.step, "weights": weights})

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
                    # An attention or a router may be listed although its output was not recorded.
                    "shape": output.shape if output.dtype else None,
                }
        self._layers = {name: self._layers[name] for name in order}

    def add_finding(self, finding: Finding) -> None:
        tag = tags.finding_tag(finding.kind, finding.layer, self._prefix)
        # A message may grow, as a loss spike's does with later spikes.
        if finding.step <= self._steps.get(tag, finding.step):
            self._steps[tag], self.texts[tag] = finding.step, documents.encode_finding(finding)

    def add_bad_step(self, kept: BadStep) -> None:
        """Its path is relative to the run's folder, which may be moved."""
        tag = tags.bad_step_tag(kept.step, kept.rank, self._prefix)
        text = documents.encode(tags.BAD_STEP, dataclasses.asdict(kept), prose=as_plain_markdown(str(kept)))
        self._steps[tag], self.texts[tag] = kept.step, text

    def restart(self, step: int) -> None:
        for tag in [tag for tag, since in self._steps.items() if since >= step]:
            del self._steps[tag], self.texts[tag]

    def _set(self, document: str, fields: dict[str, Any]) -> None:
        self.texts[tags.tag(tags.TEXT, document, self._prefix)] = documents.encode(document, fields)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return getattr(value, "__name__", type(value).__name__) if callable(value) else value
