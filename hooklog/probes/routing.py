"""How each router spreads the step's tokens over its experts."""

from hooklog.probes.probe import Figures, Probe, Source
from hooklog.schema import metrics
from hooklog.stats import summary
from hooklog.stats.accumulators import TOTALS
from hooklog.stats.ledger import Channel
from hooklog.stats.records import Report

ROUTING = Channel("routing", TOTALS)
"""The sum of the tokens' entropies, the number of tokens, and then each expert's assignments."""


class Routing(Probe):
    record = "routing"
    takes = {Source.ROUTING: (ROUTING,)}

    @staticmethod
    def figures(report: Report) -> Figures:
        loads = {name: totals[2:] for name, totals in report[ROUTING].items() if totals[2:].any()}
        yield metrics.ROUTER_MAX_LOAD, {name: float(load.max() / load.sum()) for name, load in loads.items()}
        yield metrics.ROUTER_IDLE_EXPERTS, {name: float((load == 0).mean()) for name, load in loads.items()}
        yield metrics.ROUTER_ENTROPY, {name: float(totals[0] / totals[1]) for name, totals in report[ROUTING].items()}
        yield metrics.ROUTER_LOAD, {name: summary.of_counts(load) for name, load in loads.items()}
