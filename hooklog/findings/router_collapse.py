"""A router has come to send its tokens to a few experts, and starves the rest."""

from collections.abc import Iterator

import numpy as np

from hooklog.config import Thresholds
from hooklog.findings.trace import Symptom, Trace
from hooklog.schema import metrics

# Of an even share.
_STARVED = 0.1
# With fewer assignments for each expert, chance leaves many idle.
_LEAST_LOAD = 4
# Routers start lopsided, and a balancing loss takes a while.
_STEPS = 50
_RISE = 0.3


class RouterCollapse:
    def __init__(self, limits: Thresholds) -> None:
        self._limit = limits.starved_experts
        self._best: dict[str, tuple[float, float]] = {}
        """The least share of starved experts so far, and the greatest entropy."""
        self._since: dict[str, int] = {}

    def __call__(self, trace: Trace) -> Iterator[Symptom]:
        figures = trace.report.figures
        for name, histogram in figures[metrics.ROUTER_LOAD].items():
            load, entropy = histogram.counts, figures[metrics.ROUTER_ENTROPY][name]
            if load.mean() < _LEAST_LOAD:
                continue
            starved = int(np.count_nonzero(load < _STARVED * load.mean()))
            share = starved / len(load)
            least, widest = self._best.get(name, (share, entropy))
            self._best[name] = min(least, share), max(widest, entropy)
            # A pretrained router uses few experts on narrow data, and stays as it is.
            if share < self._limit or (share < least + _RISE and 2 * entropy >= widest):
                self._since.pop(name, None)
            elif trace.step - (since := self._since.setdefault(name, trace.step)) >= _STEPS:
                message = (
                    f"{starved} of its {len(load)} experts get next to no tokens, and the busiest takes "
                    f"{load.max() / load.sum():.0%}. The gate's entropy is {entropy:.2f} nats, and was {widest:.2f}. "
                    "Add a load-balancing loss or raise its weight, or lower the router's learning rate."
                )
                layer = _gate_of(trace, len(load)) if name == "model" else name
                yield Symptom("router_collapse", layer, trace.position_of(layer), message, since)


def _gate_of(trace: Trace, experts: int) -> str:
    """Where the model's own `forward` chooses, the child with an output for each expert says more than its name."""
    held = trace.report.facts.parameters.values()
    gates = {layer for layer, shape, *_ in held if len(shape) == 2 and shape[0] == experts and "." not in layer}
    return gates.pop() if len(gates) == 1 else "model"
