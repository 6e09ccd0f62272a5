"""How large the logits of each attention are, and how widely its queries spread their weight."""

import numpy as np

from hooklog.probes.probe import Context, Figures, Seen, Source, Tensor, TensorProbe, Truth
from hooklog.schema import metrics
from hooklog.stats.accumulators import HEADS
from hooklog.stats.ledger import Channel
from hooklog.stats.records import Report

ATTENTION = Channel("attention", HEADS)


class Attention(TensorProbe):
    """Pools the heads' tables over calls and ranks."""

    record = "attention"
    metrics = (metrics.ATTENTION_MAX_LOGIT, metrics.ATTENTION_ENTROPY, metrics.ATTENTION_MIN_HEAD_ENTROPY)
    source, channel, in_pieces = Source.ATTENTION, ATTENTION, False

    def take(self, tensor: Tensor, context: Context) -> Tensor:
        return tensor

    @staticmethod
    def figures(report: Report) -> Figures:
        seen = {name: heads[:, heads[2] > 0] for name, heads in report[ATTENTION].items() if heads[2].any()}
        yield metrics.ATTENTION_MAX_LOGIT, {name: float(peaks.max()) for name, (peaks, _, _) in seen.items()}
        yield (
            metrics.ATTENTION_ENTROPY,
            {name: float(sums.sum() / rows.sum()) for name, (_, sums, rows) in seen.items()},
        )
        least = {name: float(np.min(sums / rows)) for name, (_, sums, rows) in seen.items()}
        yield metrics.ATTENTION_MIN_HEAD_ENTROPY, least

    @staticmethod
    def reference(seen: Seen) -> Truth:
        """From whole matrices of logits, shaped (batch, heads, queries, keys), with -inf where masked."""
        logits = np.concatenate(seen[Source.ATTENTION])
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        by_head = -(weights * np.log(np.maximum(weights, 1e-300))).sum(-1).mean((0, 2))
        return {
            metrics.ATTENTION_MAX_LOGIT: logits.max(),
            metrics.ATTENTION_ENTROPY: by_head.mean(),
            metrics.ATTENTION_MIN_HEAD_ENTROPY: by_head.min(),
        }
