"""A router has come to send its tokens to a few experts, and starves the rest."""

from collections.abc import Iterator

import numpy as np

from hooklog.config import Thresholds
from hooklog.findings.streaks import Streaks
from hooklog.findings.trace import Symptom, Trace
from hooklog.schema import metrics

# An expert with less than this much of an even load is starved.
_STARVED = 0.1
# With fewer assignments for each expert, chance leaves many idle.
_LEAST_LOAD = 4
# Routers start lopsided, and a balancing loss takes a while.
_STEPS = 50
# A pretrained router uses few experts on narrow data and stays so. The starved share must have risen by this much.
_RISE = 0.3


class RouterCollapse:
    """More of a router's experts starve than once did, and it stays so."""

    def __init__(self, limits: Thresholds) -> None:
        self._limit = limits.starved_experts
        self._best: dict[str, tuple[float, float]] = {}
        """The least share of starved experts so far, and the greatest entropy."""
        self._streaks: Streaks[str] = Streaks()

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        figures, starved = trace.report.figures, {}
        loads = {name: histogram.counts for name, histogram in figures[metrics.ROUTER_LOAD].items()}
        loads = {name: load for name, load in loads.items() if load.mean() >= _LEAST_LOAD}
        entropies = figures[metrics.ROUTER_ENTROPY]
        for name, load in loads.items():
            count, entropy = int(np.count_nonzero(load < _STARVED * load.mean())), entropies[name]
            share = count / len(load)
            least, widest = self._best.get(name, (share, entropy))
            self._best[name] = min(least, share), max(widest, entropy)
            if share >= self._limit and (share >= least + _RISE or entropy < widest / 2):
                starved[name] = count
        for name, streak in self._streaks.advance(trace.step, starved, self._best.keys() - loads.keys()).items():
            if streak.has_lasted(steps=_STEPS):
                load = loads[name]
                message = (
                    f"At step {trace.step}, {starved[name]} of its {len(load)} experts get next to no tokens, and the "
                    f"busiest takes {load.max() / load.sum():.0%}. The gate's entropy is {entropies[name]:.2f} nats, "
                    f"and was {self._best[name][1]:.2f}. Add a load-balancing loss or raise its weight, or lower the "
                    "router's learning rate."
                )
                layer = _gate_of(trace, len(load)) if name == "model" else name
                yield Symptom("router_collapse", layer, trace.position_of(layer), message, streak.since)


def _gate_of(trace: Trace, experts: int) -> str:
    """Where the model's own `forward` chooses, the child with an output for each expert says more than its name."""
    held = trace.report.facts.parameters.values()
    gates = {layer for layer, shape, *_ in held if len(shape) == 2 and shape[0] == experts and "." not in layer}
    return gates.pop() if len(gates) == 1 else "model"
