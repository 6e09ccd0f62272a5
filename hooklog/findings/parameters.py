"""Rules on parameters that do not train: no gradient reaches them, or no optimizer holds them."""

import re
from collections.abc import Iterable, Iterator

from hooklog.config import Thresholds
from hooklog.findings.trace import Symptom, Trace
from hooklog.problems import listed

# A module that never runs may be another task's head, so it is given longer.
_PATIENCE_FOR_IDLE = 5
_ONE_OF_MANY = re.compile(r"expert|(^|\.)\d+(\.|$)", re.IGNORECASE)


class _Streaks:
    """For how many samples in a row each name has come up, and since which step."""

    def __init__(self) -> None:
        self.streaks: dict[str, tuple[int, int]] = {}

    def advance(self, names: Iterable[str], step: int) -> None:
        before = self.streaks
        self.streaks = {name: (before[name][0] + 1, before[name][1]) if name in before else (1, step) for name in names}

    def lasting(self, samples: int) -> list[str]:
        return [name for name, (count, _) in self.streaks.items() if count >= samples]


class ParameterRules:
    def __init__(self) -> None:
        self._cut_off, self._idle, self._orphans = _Streaks(), _Streaks(), _Streaks()
        self._ever_reached: set[str] = set()
        self._reported: set[tuple[str, str]] = set()

    def __call__(self, trace: Trace, limits: Thresholds) -> Iterator[Symptom]:
        facts = trace.report.facts
        if not trace.parameter_gradients and not facts.unreached:
            return
        self._ever_reached.update(trace.parameter_gradients.keys() - facts.unreached)
        unreached = [name for name in facts.parameters if name in facts.unreached] if facts.unreached else []
        ran = {output.layer.name for output in facts.outputs.values()} if unreached else set()
        # A seldom-used expert does not run, or runs on no tokens. A layer behind a detach runs.
        self._cut_off.advance((name for name in unreached if _has_run(trace, name, ran)), trace.step)
        idle = (name for name in unreached if name not in self._ever_reached and not _ONE_OF_MANY.search(name))
        self._idle.advance(idle, trace.step)
        self._orphans.advance((name for name in facts.parameters if name in facts.orphans), trace.step)

        yield from self._report(
            trace,
            "no_gradient",
            self._cut_off,
            limits.patience,
            "It runs, but no gradient reaches {names}. Look after it for a detach(), a no_grad block or an output "
            "that the loss does not use; freeze it if that is intended.",
        )
        yield from self._report(
            trace,
            "no_gradient",
            self._idle,
            limits.patience * _PATIENCE_FOR_IDLE,
            "No gradient has ever reached {names}, and it has not been seen to run. Call it, or remove or freeze it.",
        )
        yield from self._report(
            trace,
            "not_updated",
            self._orphans,
            limits.patience,
            "Gradients reach {names}, which no optimizer holds. Build the optimizer after adding or replacing "
            "layers, or freeze it if that is intended.",
        )

    def _report(self, trace: Trace, kind: str, streaks: _Streaks, patience: int, message: str) -> Iterator[Symptom]:
        names = [name for name in streaks.lasting(patience) if (kind, name) not in self._reported]
        if not names:
            return
        self._reported.update((kind, name) for name in names)
        layers = {name: trace.report.facts.parameters[name].layer for name in names}
        positions = {row.output.layer.name: row.position for row in trace.rows}
        # A cut in the graph lies after the last layer that it starves.
        names.sort(key=lambda name: positions.get(layers[name], -1), reverse=kind == "no_gradient")
        count, since = streaks.streaks[names[0]]
        text = f"{message.format(names=listed(names))} This has held for {count} samples."
        yield Symptom(kind, layers[names[0]], positions.get(layers[names[0]], -1), text, since)


def _has_run(trace: Trace, name: str, ran: set[str]) -> bool:
    layer = trace.report.facts.parameters[name].layer
    # MultiheadAttention uses its `out_proj` without calling it.
    return layer in ran or (layer.endswith(".out_proj") and layer.removesuffix(".out_proj") in ran)
