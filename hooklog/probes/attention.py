"""How large the logits of each attention are, and how widely its queries spread their weight."""

import numpy as np

from hooklog.probes.probe import Figures, Probe, Source
from hooklog.schema import metrics
from hooklog.stats.accumulators import HEADS
from hooklog.stats.ledger import Channel
from hooklog.stats.records import Report

ATTENTION = Channel("attention", HEADS)


class Attention(Probe):
    record = "attention"
    takes = {Source.ATTENTION: (ATTENTION,)}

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
