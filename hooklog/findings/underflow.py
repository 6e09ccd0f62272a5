"""Float16 gradients flush to zero."""

import math
import statistics
from collections.abc import Iterator

from hooklog.config import Thresholds
from hooklog.findings.trace import Symptom, Trace

# The least float16 is 6e-8. Where the typical value is near it, most are 0 and the rest have one bit.
_TOO_SMALL = 1e-7
# Once the loss is below this share of its first, it is nearly gone, and so rightly are its gradients.
_NEARLY_GONE = 0.1


class Underflow:
    """Holds the typical value of the float16 layers' scaled gradients against the least float16."""

    def __init__(self, limits: Thresholds) -> None:
        self._first_loss: float | None = None

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        self._first_loss = trace.loss if self._first_loss is None else self._first_loss
        halves = [name for name, output in trace.body_outputs if output.dtype == "float16"]
        if not halves or not trace.loss or abs(trace.loss) < _NEARLY_GONE * abs(self._first_loss or 0.0):
            return
        rows = [row for row in map(trace.row, halves) if row.gradient is not None and row.output.shape]
        rows = [row for row in rows if row.summary or -1 not in row.output.shape]
        scale = trace.report.scale or 1.0
        sizes = [
            scale * row.gradient / math.sqrt(row.summary.size if row.summary else math.prod(row.output.shape))
            for row in rows
            if row.gradient
        ]
        # Behind a zero-initialised layer gradients are exactly 0, and a scaler rules out that they are too small.
        if (statistics.median(sizes) < _TOO_SMALL) if sizes else rows and scale == 1:
            typical = f"typically {statistics.median(sizes):.1g}" if sizes else "all 0"
            remedy = (
                f"Scale the loss of {trace.the_backward} with a GradScaler" if scale == 1 else "Raise the loss scale"
            )
            message = (
                f"The float16 gradients at the layers' outputs are {typical}, and float16 holds nothing below 6e-08, "
                f"so they flush to zero. {remedy}, or use bfloat16."
            )
            yield Symptom("underflow", trace.name_of(rows[-1]), rows[-1].position, message)
