"""Tell training passes from validation, rollouts and `generate()`.

A training pass is an outermost call that ran in training mode with gradients on, or that a backward reaches.
The second is known only later, so such a pass writes to a ledger of its own. Nothing but its graph's hooks
holds that ledger: if no backward comes, both are freed together.
"""

import threading
from enum import IntEnum

from hooklog.figures.readings import Ledger
from hooklog.figures.records import Output


class Verdict(IntEnum):
    IGNORE = 0
    TENTATIVE = 1
    KEEP = 2


def verdict(gradients_on: bool, training_mode: bool) -> Verdict:
    if not gradients_on:
        return Verdict.IGNORE
    # `.training` alone cannot rule a pass out: `from_pretrained` returns a model in eval mode.
    return Verdict.KEEP if training_mode else Verdict.TENTATIVE


class Pass:
    __slots__ = ("ledger", "outputs")

    def __init__(self) -> None:
        self.ledger = Ledger()
        self.outputs: dict[str, Output] = {}

    def join(self, kept: "Pass") -> None:
        """A backward has reached this pass."""
        if self.ledger is not kept.ledger:
            kept.ledger.absorb(self.ledger)
            for name, output in self.outputs.items():
                kept.outputs.setdefault(name, output)
            self.ledger, self.outputs = kept.ledger, kept.outputs


class CallStack(threading.local):
    """The calls that one thread is inside, and the pass that they belong to."""

    def __init__(self) -> None:
        self.calls: list[object] = []
        self.current: Pass | None = None
        self.will_recompute = False
        """The outermost call is a reentrant checkpoint's first forward, which looks like validation."""
