"""How each router spreads the step's tokens over its experts."""

import numpy as np

from hooklog.probes.probe import Context, Figures, Seen, Source, Tensor, TensorProbe, Truth
from hooklog.schema import metrics
from hooklog.stats import summary
from hooklog.stats.accumulators import TOTALS
from hooklog.stats.ledger import Channel
from hooklog.stats.records import Report

ROUTING = Channel("routing", TOTALS)
"""The sum of the tokens' entropies, the number of tokens, and then each expert's assignments."""


class Routing(TensorProbe):
    """Pools the experts' counts over calls and ranks."""

    record = "routing"
    metrics = (metrics.ROUTER_MAX_LOAD, metrics.ROUTER_IDLE_EXPERTS, metrics.ROUTER_ENTROPY, metrics.ROUTER_LOAD)
    source, channel, in_pieces = Source.ROUTING, ROUTING, False

    def take(self, tensor: Tensor, context: Context) -> Tensor:
        return tensor

    @staticmethod
    def figures(report: Report) -> Figures:
        loads = {name: totals[2:] for name, totals in report[ROUTING].items() if totals[2:].any()}
        yield metrics.ROUTER_MAX_LOAD, {name: float(load.max() / load.sum()) for name, load in loads.items()}
        yield metrics.ROUTER_IDLE_EXPERTS, {name: float((load == 0).mean()) for name, load in loads.items()}
        yield metrics.ROUTER_ENTROPY, {name: float(totals[0] / totals[1]) for name, totals in report[ROUTING].items()}
        yield metrics.ROUTER_LOAD, {name: summary.of_counts(load) for name, load in loads.items()}

    @staticmethod
    def reference(seen: Seen) -> Truth:
        """From pairs of the gate's shares for each token, and the experts that were chosen for it."""
        shares, chosen = (np.concatenate(parts) for parts in zip(*seen[Source.ROUTING]))
        load = np.bincount(chosen.ravel().astype(int), minlength=shares.shape[-1])
        return {
            metrics.ROUTER_MAX_LOAD: load.max() / load.sum(),
            metrics.ROUTER_IDLE_EXPERTS: np.mean(load == 0),
            metrics.ROUTER_ENTROPY: -(shares * np.log(np.maximum(shares, 1e-300))).sum(-1).mean(),
            metrics.ROUTER_LOAD: chosen.ravel(),
        }
