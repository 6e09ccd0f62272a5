"""An attention's logits have grown until its weights are one-hot, or to a size at which runs diverge."""

from collections.abc import Iterator

from hooklog.config import Thresholds
from hooklog.findings.trace import Symptom, Trace
from hooklog.schema import metrics

# Pretrained models have large logits and sharp heads, so only a change from the first sample counts.
_CHANGE = 10


class AttentionCollapse:
    """Holds each attention's greatest logit and its entropy against those of its first sample."""

    def __init__(self, limits: Thresholds) -> None:
        self._limit = limits.attention_logit
        self._first: dict[str, tuple[int, float, float]] = {}

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        figures = trace.report.figures
        for name, logit in figures[metrics.ATTENTION_MAX_LOGIT].items():
            entropy = figures[metrics.ATTENTION_ENTROPY][name]
            step, first_logit, first_entropy = self._first.setdefault(name, (trace.step, logit, entropy))
            # A healthy model grows a few sharp heads. It takes a far larger logit while the others are still spread.
            limit = self._limit if _CHANGE * entropy < first_entropy else _CHANGE * self._limit
            if logit >= max(limit, _CHANGE * abs(first_logit)):
                message = (
                    f"its greatest attention logit is {logit:,.0f}, against {first_logit:.3g} at step {step}, and the "
                    f"entropy of its weights has gone from {first_entropy:.2f} to {entropy:.2f} nats. Normalise the "
                    "queries and keys (QK norm) or cap the logits, or use a lower learning rate or a longer warm-up."
                )
                yield Symptom("attention_collapse", name, trace.position_of(name), message)
