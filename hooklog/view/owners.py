"""Tells hooklog's tags from the user's, and which model of a run each one belongs to.

A spelling is not enough: `grad_norm/total` and `loss_weights/kl` are common in users' own logging.
"""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import hooklog.probes.registry  # noqa: F401  (probes add their rows to the table of metrics as they are imported)
from hooklog.schema import tags
from hooklog.schema.metrics import DROPPED_STEPS, OF_MODEL, OVERFLOW_STEPS, Metric, Phase, parse_metric

Fields = dict[str, Any]
STEP_COUNTS = (DROPPED_STEPS, OVERFLOW_STEPS)


class Owner(NamedTuple):
    """The watcher, the metric and the layer or parameter that one of hooklog's tags stands for."""

    prefix: str
    metric: Metric
    name: str
    """The name of the layer or parameter, with the prefix."""

    def first_abandoned(self, resumed_at: int) -> int:
        """A capture or a logged value at the step of a checkpoint was made before it, on the weights that go on."""
        is_logged = self.metric.when == "any step" and self.metric.base not in STEP_COUNTS
        return resumed_at + (is_logged or bool(self.metric.label))


def users_metric(name: str) -> Metric:
    """A metric that `watcher.add_metric` wrote. Nothing is known of its size or sign."""
    return Metric(name, name, "layer", "signed", Phase.FORWARD, None, "Your own function of the layer's output.")


class Owners:
    """Learns from a run's documents what each of its watchers wrote."""

    def __init__(self) -> None:
        self.prefixes: set[str] = set()
        self._declared: dict[str, dict[str, str]] = {"layer": {}, "parameter": {}}
        self._records: dict[str, set[str]] = defaultdict(set)
        self._users_metrics: set[str] = set()

    def learn(self, tag: str, fields: Fields) -> None:
        document = str(fields["document"])
        prefix = prefix_of_document(tag, document)
        if document == tags.FORMAT:
            self.prefixes.add(prefix)
        elif document == tags.SETTINGS and isinstance(options := fields.get("options"), dict):
            self._records[prefix].update(map(str, options.get("record") or ()))
        elif document == tags.METRICS:
            self._users_metrics.update(entry["name"] for entry in entries(fields, "metrics"))
        elif document == tags.LAYERS:
            for name in (entry["name"] for entry in entries(fields, "layers")):
                # A layer that returns a dict is listed as `L:key`, and its input stands under `L`.
                self._declared["layer"] |= {name: prefix, name.rpartition(":")[0] or name: prefix}
            self._declared["parameter"] |= {entry["name"]: prefix for entry in entries(fields, "parameters")}

    def of(self, tag: str, is_histogram: bool, is_vouched: bool = False) -> Owner | None:
        """None for a tag of the user's. One `is_vouched` for if it was written in one event with hooklog's own."""
        group, _, name = tag.partition("/")
        if group == tags.OVERVIEW:
            return None if is_histogram else self._of_model(name)
        metric = self._users_metric(group) or parse_metric(group)
        if not name or metric is None or is_histogram != (metric.kind == "histogram"):
            return None
        prefix = self._declared[metric.subject].get(name)
        if prefix is None:
            # The flight recorder also sees layers that ran in no sample.
            if not (is_vouched or metric.when == "incident" or not any(self._declared.values())):
                return None
            prefix = max((known for known in self.prefixes if name.startswith(known)), key=len, default="")
        records = self._records.get(prefix)
        if records and metric.record and metric.record not in records and not is_vouched:
            return None
        return Owner(prefix, metric, name)

    def _users_metric(self, group: str) -> Metric | None:
        for name in sorted(self._users_metrics, key=len, reverse=True):
            if group == name:
                return users_metric(name)
            if (label := re.fullmatch(f"([a-z0-9_]+)_{re.escape(name)}", group)) and parse_metric(group) is None:
                return replace(users_metric(name), label=label[1], title=f"{name} ({label[1]})")
        return None

    def _of_model(self, name: str) -> Owner | None:
        """Learning rates and what the user logs have names that the table cannot know."""
        bases = {prefix: name.removeprefix(prefix) for prefix in self.prefixes if name.startswith(prefix)}
        if not bases:
            return None
        prefix = max(bases, key=lambda prefix: (bases[prefix] in OF_MODEL, len(prefix)))
        base, meaning = bases[prefix], "A learning rate, or a value that your code logged."
        other = Metric(base, base, "model", "signed", Phase.UPDATE, None, meaning, when="any step")
        return Owner(prefix, OF_MODEL.get(base, other), name)


def prefix_of_document(tag: str, document: str) -> str:
    name = tag.removeprefix(f"{tags.TEXT}/")
    return name.partition(f"{document}.")[0] if document == tags.FINDING else name.removesuffix(document)


def entries(fields: Fields, key: str) -> list[Fields]:
    listed = fields.get(key)
    return [
        entry
        for entry in (listed if isinstance(listed, list) else [])
        if isinstance(entry, dict) and isinstance(entry.get("name"), str)
    ]
