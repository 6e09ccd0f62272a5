"""Is this model safe in float16 or fp8? The few layers that come nearest to trouble, for every view."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hooklog.view.figures import Figures, points_by_name, value_at

RECORD = "precision"
FLOAT16_LIMIT = 65_504
_ABS_MAX, _UNDERFLOW = "activation_abs_max", "activation_fp8_underflow"
_RATIO, _CHANNEL = "activation_outlier_ratio", "activation_outlier_channel"
_MOST_LAYERS = 3


class Worst(NamedTuple):
    """A layer's greatest value of one figure, over all samples or all captures of one label."""

    layer: str
    step: int
    value: float
    channel: int | None = None


class Precision(NamedTuple):
    """The layers that are worst in each figure of precision, over the samples or over one label's captures."""

    label: str
    """A capture's, or empty for the samples."""
    largest: list[Worst]
    outliers: list[Worst]
    underflow: list[Worst]

    @property
    def title(self) -> str:
        return f"Precision, at each layer's worst {self.label + ' capture' if self.label else 'sample'}"

    def lists(self) -> list[tuple[str, list[tuple[Worst, str]]]]:
        """A heading for each, and its layers with their figures in words."""
        wordings: list[tuple[str, list[Worst], Callable[[Worst], str]]] = [
            ("nearest float16's limit", self.largest, _against_the_limit),
            ("worst outliers", self.outliers, _against_the_median),
            ("most lost in fp8", self.underflow, lambda worst: f"{100 * worst.value:.3g}% flushed to 0"),
        ]
        return [(heading, [(one, words(one)) for one in found]) for heading, found, words in wordings if found]


def precision_of(figures: Figures) -> list[Precision]:
    labels = dict.fromkeys(metric.label for metric in figures.catalog.metrics.values() if metric.record == RECORD)
    found = []
    for label in labels:
        stem = f"{label}_" if label else ""
        largest, outliers, underflow = (_worst(figures, stem + base) for base in (_ABS_MAX, _RATIO, _UNDERFLOW))
        channels = points_by_name(figures, stem + _CHANNEL, [one.layer for one in outliers])
        for at, one in enumerate(outliers):
            if (channel := value_at(channels.get(one.layer), one.step)) is not None:
                outliers[at] = one._replace(channel=int(channel))
        found.append(Precision(label, largest, outliers, underflow))
    return found


def _worst(figures: Figures, metric: str) -> list[Worst]:
    """Layers that only pass on another's output, as a block does its last layer's, would fill the list with repeats."""
    by_value: dict[float, Worst] = {}
    for layer, (steps, values) in points_by_name(figures, metric).items():
        at = int(np.nan_to_num(values, nan=-np.inf, posinf=np.inf).argmax())
        if values[at] > 0:
            by_value.setdefault(float(values[at]), Worst(layer, int(steps[at]), float(values[at])))
    return [by_value[value] for value in sorted(by_value, reverse=True)[:_MOST_LAYERS]]


def _against_the_limit(worst: Worst) -> str:
    percent = float(f"{100 * worst.value / FLOAT16_LIMIT:.2g}")
    size = f"{worst.value:,.0f}" if 1e3 <= worst.value < 1e9 else f"{worst.value:.3g}"
    return f"{size}, " + ("over" if worst.value > FLOAT16_LIMIT else f"{percent:g}% of") + f" {FLOAT16_LIMIT:,}"


def _against_the_median(worst: Worst) -> str:
    channel = "its top channel" if worst.channel is None else f"channel {worst.channel}"
    return f"{channel}, {float(f'{worst.value:.3g}'):g}× the median"
