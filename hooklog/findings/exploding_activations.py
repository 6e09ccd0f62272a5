"""An output is far larger than it used to be or than all before it, or is about to overflow float16."""

import math
import statistics
from collections.abc import Iterator

import numpy as np

from hooklog.config import Thresholds
from hooklog.findings.trace import SAMPLES_TO_SETTLE, LayerRow, Recent, Symptom, Trace
from hooklog.stats.evidence import MODEL_INPUT

KIND = "exploding_activation"
ADVICE = "Try a lower learning rate, a smaller initialisation or a normalisation layer there."

_FLOAT16_MAX = 65504.0
# Small outputs grow many times over in healthy training, so growth counts from these sizes at the least.
_SETTLED_FLOOR, _FLOOR = 0.1, 1.0
# Sizes within this factor of one another are alike.
_ALIKE = 3
# While the loss's pull is below this share of its first, the model is learning, and outputs may grow this much further.
_LEARNING, _FURTHER_IF_LEARNING = 0.8, 10
# Rounding alone changes a constant pull by this share.
_SAME_PULL = 1e-3
# The error is within this share of the outputs' size where the targets are small beside them.
_ALL_ERROR = 0.2
# This share of an output's values must have grown.
_BULK = 0.05
# A mask holds float16's least value, plus a score.
_MASK = -0.98 * _FLOAT16_MAX

_Found = tuple[LayerRow, str] | None


class ExplodingActivations:
    """Holds each output against its own history, against the layers before it, and against float16's range."""

    def __init__(self, limits: Thresholds) -> None:
        self._factor, self._float16_limit = limits.exploding_activation, limits.fp16_limit * _FLOAT16_MAX
        self._recent = Recent()
        self._first_pull = 0.0
        self._target_size = _FLOOR
        self._was_found = False

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        self._follow_targets(trace)
        summaries, least = trace.summaries, self._factor * _SETTLED_FLOOR
        spreads = {
            name: rms
            for name, output in trace.body_outputs
            if (summary := summaries.get(name)) is not None
            and (rms := math.hypot(summary.mean, summary.std)) >= 0
            and output.shape
            and "float" in output.dtype
        }
        sizes, large = {}, []
        if max(spreads.values(), default=0.0) >= least:
            # Capped by the maximum, so that a mask's huge negative values do not count.
            sizes = {name: min(rms, max(summaries[name].high, 0.0)) for name, rms in spreads.items()}
            large = [trace.row(name) for name, size in sizes.items() if size >= least]
        found = self._against_history(trace, large, sizes)
        is_sudden = found is not None and not self._was_found
        found = found or self._across_depth(trace, large, sizes)
        self._was_found = found is not None
        if found is None:
            # An explosion must not become the usual size: it explains other symptoms for as long as it lasts.
            self._recent.add(spreads)
        if found := found or self._near_float16_limit(trace):
            yield Symptom(KIND, trace.name_of(found[0]), found[0].position, found[1], sudden=is_sudden)

    def _follow_targets(self, trace: Trace) -> None:
        """A regression's outputs rightly grow as large as its targets, of which only the loss's pull can tell."""
        if not self._first_pull:
            # Under a squared error, the first errors are about the targets.
            self._first_pull = trace.pull
            self._target_size = _FLOOR if _is_all_error(trace) else max(_FLOOR, trace.pull / 2)
        elif math.isclose(trace.pull, self._first_pull, rel_tol=_SAME_PULL) and trace.head and trace.head.summary:
            # Under an absolute error the pull never changes, and the outputs must be taken on trust.
            self._target_size = max(self._target_size, trace.head.summary.rms)

    def _against_history(self, trace: Trace, large: list[LayerRow], sizes: dict[str, float]) -> _Found:
        oldest, latest = self._recent.oldest, self._recent.latest
        # Most large outputs have always been so. This spares them a median each.
        moved = [row for row in large if sizes[row.name] > min(oldest.get(row.name, 0), latest.get(row.name, 0)) * 2]
        suspects = [row for row in moved if _has_grown(row, sizes, self._usual(row), self._factor)]
        if not suspects:
            return None
        rows = [row for row in trace.body if row.name in sizes]
        growths = [sizes[row.name] / self._usual(row) for row in rows]
        least = math.sqrt(max(growths))
        first = next(index for index, growth in enumerate(growths) if growth >= least)
        row = rows[first]
        is_alone = growths[first] >= self._factor / _ALIKE * max([1.0, *growths[:first]])
        has_jumped = is_alone and self._has_jumped(trace, row, suspects, sizes)
        if not has_jumped and not self._has_run_away(trace, suspects, sizes):
            return None
        usual = statistics.median(self._recent.of(row.name))
        where = "It is the first layer: check the data too." if not first else "No layer before it has grown so."
        return row, f"Its output has grown to about {sizes[row.name]:.3g} from a usual {usual:.3g}. {where} {ADVICE}"

    def _usual(self, row: LayerRow) -> float:
        history = self._recent.of(row.name)
        return max(statistics.median(history), _SETTLED_FLOOR) if history else float("inf")

    def _has_jumped(self, trace: Trace, row: LayerRow, suspects: list[LayerRow], sizes: dict[str, float]) -> bool:
        """One layer has grown by itself, which learning hardly ever does."""
        history = self._recent.of(row.name)
        is_settled = len(history) >= SAMPLES_TO_SETTLE and max(history) < _ALIKE * min(history[-SAMPLES_TO_SETTLE:])
        if is_settled and row is not trace.body[-1]:
            return True
        return any(sizes[suspect.name] >= self._factor * self._target_size for suspect in suspects)

    def _has_run_away(self, trace: Trace, suspects: list[LayerRow], sizes: dict[str, float]) -> bool:
        """Many layers have grown together. So they do in learning, but then the loss lets go."""
        is_learning = trace.pull < _LEARNING * self._first_pull
        factor = self._factor * (_FURTHER_IF_LEARNING if is_learning else 1)
        return any(_has_grown(row, sizes, max(self._usual(row), self._target_size), factor) for row in suspects)

    def _across_depth(self, trace: Trace, large: list[LayerRow], sizes: dict[str, float]) -> _Found:
        if not large:
            return None
        inputs = [given.rms for given in trace.report[MODEL_INPUT].values() if given.has_statistics]
        start = max(self._target_size, inputs[0] if inputs else min(next(iter(sizes.values())), self._factor))
        largest, known = start, self._recent.latest
        for row in large:
            size = sizes[row.name]
            # Without weights or a gradient it may be a table of positions or the like.
            is_new = row.name not in known and (row.gradient is not None or row.layer.name in trace.weighted)
            if is_new and _has_grown(row, sizes, largest, self._factor):
                return row, f"Its output is about {size:.3g}, far above all that comes before it. {ADVICE}"
            largest = max(largest, size)
        # A residual stream may grow a thousandfold, and is normalised before the head.
        if not _has_grown(trace.row(next(reversed(sizes))), sizes, start, self._factor**2):
            return None
        row = trace.row(next(name for name, size in sizes.items() if size > math.sqrt(self._factor) * start))
        return row, f"From here on, outputs grow with depth from about {start:.3g} to {largest:.3g}. {ADVICE}"

    def _near_float16_limit(self, trace: Trace) -> _Found:
        halves = [name for name, output in trace.report.facts.outputs.items() if output.dtype == "float16"]
        for row in map(trace.row, halves):
            if row.summary is not None:
                is_mask = row.summary.low < _MASK
                peak = row.summary.high if is_mask else row.summary.peak
                if peak >= self._float16_limit:
                    return row, (
                        f"Its float16 output reaches {peak:,.0f}, and overflows at 65,504. Try bfloat16, or scale "
                        "it down."
                    )
        return None


def _is_all_error(trace: Trace) -> bool:
    """The mean squared error is that of the outputs themselves, so the targets are small beside them."""
    if trace.head is None or trace.head.summary is None or not trace.pull:
        return False
    error = trace.pull * math.sqrt(trace.head.output.shape[-1] if len(trace.head.output.shape) > 1 else 1) / 2
    return math.isclose(error, trace.head.summary.rms, rel_tol=_ALL_ERROR)


def _has_grown(row: LayerRow, sizes: dict[str, float], base: float, factor: float) -> bool:
    """The bulk must have grown too: healthy transformers hold a few values a thousand times the rest."""
    if row.summary is None or sizes[row.name] < factor * base:
        return False
    return float(np.mean(np.abs(row.summary.draw) >= factor * base / 2)) >= _BULK
