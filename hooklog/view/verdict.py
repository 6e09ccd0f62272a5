"""What a run without findings may claim: how much was looked at, and what was not, for every view."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hooklog.problems import listed
from hooklog.schema import metrics
from hooklog.view.catalog import RunCatalog
from hooklog.view.figures import Figures
from hooklog.view.text import count

# Most rules hold a sample against those before it, and want to see a fault twice.
LEAST_SAMPLES = 5


@dataclass(frozen=True)
class Verdict:
    """What was found in a run, from how many samples, and what was not checked."""

    headline: str
    brief: str
    """The headline in a few words, for a row of a table."""
    unseen: list[str]
    """What was off or out of sight."""

    @property
    def limits(self) -> str:
        return f"Not checked: {'; '.join(self.unseen)}."


def verdict_of(figures: Figures) -> Verdict:
    catalog, samples = figures.catalog, len(figures.steps)
    curves = figures.points([tag for tag in catalog.curves if tag in catalog.owned or tag in catalog.losses()])
    ends = figures.steps[:1] + figures.steps[-1:] + [int(steps[at]) for steps, _ in curves.values() for at in (0, -1)]
    if figures.is_thinned:
        extent = f"at least {count(samples, 'sample')} up to step {max(ends):,}"
    else:
        # A Trainer logs its own loss under the number of the step after.
        ends = ends if catalog.owned.keys() >= set(catalog.losses()) else figures.steps or ends
        extent = f"{count(samples, 'sample')} of {count(max(ends) - min(ends) + 1 if ends else 0, 'step')}"
    switches = _option(catalog, "diagnose")
    unseen = list(_unseen(catalog)) if samples else ["the layers, at every step of training"]

    if catalog.findings:
        found = count(len(catalog.findings), "finding")
        return Verdict(f"{found} in {extent}.", found, unseen)
    if switches and all(switch is False for switch in switches.values()):
        headline, brief = f"Nothing was looked for, since diagnose was off. The run has {extent}.", "diagnose was off"
    elif not samples:
        held = " Captures are not judged." if catalog.captured() else ""
        headline, brief = f"Nothing to judge: no step has been sampled yet.{held}", "nothing sampled"
    elif samples < LEAST_SAMPLES:
        headline = f"Too few samples to judge: most rules need {LEAST_SAMPLES}. No findings. That is from {extent}."
        brief = f"too few samples to judge ({samples})"
    else:
        headline, brief = f"No findings. That is from {extent}.", f"none in {extent}"
    if broken := catalog.recorded.get(metrics.ACTIVATION_NONFINITE):
        first = next(name for name in catalog.layers if name in broken)
        headline += f" But NaN or inf is in {count(len(broken), 'layer')}, from {first} on."
    elif broken := {tag for tag, (_, values) in curves.items() if not np.isfinite(values).all()}:
        headline += f" But NaN or inf is in {listed(sorted(broken))}."
    return Verdict(headline, brief + ", but NaN or inf" * bool(broken), unseen)


def _option(catalog: RunCatalog, name: str) -> dict[str, Any]:
    """An option's value for each watcher, by prefix."""
    return {prefix: catalog.settings[prefix + name] for prefix in catalog.prefixes if prefix + name in catalog.settings}


def _unseen(catalog: RunCatalog) -> Iterator[str]:
    switches = _option(catalog, "diagnose")
    if any(switches.values()) and (off := [prefix for prefix, switch in switches.items() if switch is False]):
        yield f"{listed(prefix.rstrip('.') or 'the model with no prefix' for prefix in off)}, where diagnose was off"
    ignored = [switch.get("ignore") or [] for switch in switches.values() if isinstance(switch, dict)]
    if muted := [kind for kinds in ignored for kind in ([kinds] if isinstance(kinds, str) else kinds)]:
        yield f"the muted {listed(muted, 6)}"
    for name, side in (("include", "outside"), ("exclude", "in")):
        for value in filter(None, _option(catalog, name).values()):
            yield f"the layers {side} {name}={listed(value if isinstance(value, list) else [value])}"
    if start := max(_option(catalog, "start").values(), default=0):
        yield f"the layers before step {start:,}"
    held = {metric.record for metric in catalog.sampled}
    absent = [record for record in ("activations", "gradients", "attention", "routing") if record not in held]
    if "gradients" in held and metrics.GRAD_NORM not in catalog.metrics:
        absent.insert(0, "the parameters' gradients")
    if not catalog.owned.keys() & set(catalog.losses()):
        absent.insert(0, "the loss")
    if absent:
        yield " and ".join(filter(None, [", ".join(absent[:-1]), absent[-1]])) + " (not recorded)"
    if any(layer.ranks for layer in catalog.layers.values()):
        yield "the ranks that sent no figures"
    is_flying = _option(catalog, "flight_recorder").values()
    if not (is_flying and all(is_flying)) and set(_option(catalog, "every").values()) != {1}:
        yield "the layers between samples (the flight recorder was off)"
    receivers = {tensor["of"] for _, tensors in catalog.batches.values() for tensor in tensors}
    if receivers <= {"model"}:
        yield "the targets (no loss of torch's was seen)" if receivers else "the data, labels and masks"
    yield "any bug of a kind that has no rule"
