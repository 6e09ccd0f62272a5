"""Tell training passes from validation, rollouts and `generate()`.

A training pass is an outermost call that ran in training mode with gradients on, or that a backward reaches.
The second is known only later, so such a pass writes to a ledger of its own. Nothing but its graph's hooks
holds that ledger: if no backward comes, both are freed together.
"""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable
from enum import IntEnum

from hooklog.core import internals
from hooklog.stats.ledger import Ledger
from hooklog.stats.records import Output


class Verdict(IntEnum):
    """Whether a forward pass is a training pass: no, only if a backward reaches it, or yes."""

    IGNORE = 0
    TENTATIVE = 1
    KEEP = 2


def verdict(gradients_on: bool, training_mode: bool) -> Verdict:
    if not gradients_on:
        return Verdict.IGNORE
    # `.training` alone cannot rule a pass out: `from_pretrained` returns a model in eval mode.
    return Verdict.KEEP if training_mode else Verdict.TENTATIVE


class Pass:
    """The readings of one forward pass, or of several that have been pooled."""

    __slots__ = ("calls", "joined", "ledger", "outputs")

    def __init__(self) -> None:
        self.ledger = Ledger()
        self.outputs: dict[str, Output] = {}
        self.calls: dict[Hashable, int] = defaultdict(int)
        self.joined: Pass | None = None

    def join(self, pool: "Pass") -> None:
        """A backward has reached this pass."""
        if self.joined is not None:
            self.joined.join(pool)
        elif self is not pool:
            pool.ledger.absorb(self.ledger)
            for call, count in self.calls.items():
                pool.calls[call] += count
            for name, output in self.outputs.items():
                pool.outputs.setdefault(name, output)
            self.ledger, self.outputs, self.calls, self.joined = pool.ledger, pool.outputs, pool.calls, pool


class CallStack(threading.local):
    """The calls that one thread is inside, and the pass that they belong to."""

    def __init__(self) -> None:
        self.calls: list[object] = []
        self.current: Pass | None = None
        self.will_recompute = False
        """The outermost call is a reentrant checkpoint's first forward, which looks like validation."""


class Passes:
    """Sorts one sample's forward passes into training passes and others."""

    def __init__(self, always_training: Callable[[], bool], on_pass: Callable[[], None]) -> None:
        self._always_training, self._on_pass = always_training, on_pass
        self.kept = Pass()
        """All training passes, pooled."""
        self.frozen = Pass()
        """Passes whose backward reached no parameter: an adversarial attack, unless something outside is trained."""
        self.stack = CallStack()
        self.count = 0
        self.has_tentative = False
        self._first_called: str | None = None
        # A compiled graph gives no hook that could hold a tentative pass.
        self._in_graphs: deque[Pass] = deque(maxlen=64)

    @property
    def is_running(self) -> bool:
        """Whether this thread is inside the model."""
        return bool(self.stack.calls) or self._always_training()

    def begin(self, judged: Verdict) -> Pass | None:
        """At an outermost call. None for a pass that is left out."""
        stack = self.stack
        if judged is Verdict.KEEP or self._always_training():
            self.count += 1
            stack.current = self.kept
        else:
            self.has_tentative |= judged is Verdict.TENTATIVE
            stack.current = Pass() if judged is Verdict.TENTATIVE else None
        stack.will_recompute = stack.current is None and internals.in_reentrant_checkpoint()
        self._on_pass()
        return stack.current

    def takes_the_models_input(self, name: str) -> bool:
        """Under Lightning the model's children are each outermost, and only the first one's input is the model's."""
        self._first_called = self._first_called or name
        return name == self._first_called

    def of_graph(self, judged: Verdict, begins: bool) -> Pass | None:
        """The pass of a tensor inside a compiled graph. An eager call around the graph decides, if there is one."""
        stack = self.stack
        if stack.calls:
            return stack.current
        if begins or (judged is Verdict.TENTATIVE and stack.current is None):
            begun = self.begin(judged)
            if begun is not None and begun is not self.kept:
                self._in_graphs.append(begun)
        elif judged is not Verdict.TENTATIVE:
            return self.kept if judged is Verdict.KEEP or self._always_training() else None
        return stack.current

    def reached_in_graph(self, call: Hashable, claimed: Counter[Hashable]) -> Pass:
        """A compiled backward does not say which forward it belongs to. Autograd takes the latest first."""
        for candidate in reversed(self._in_graphs):
            if candidate.joined is None and claimed[candidate, call] < candidate.calls[call]:
                claimed[candidate, call] += 1
                return candidate
        return self.kept

    def clear(self) -> None:
        self.kept.ledger, self.kept.outputs = Ledger(), {}
        self.frozen = Pass()
        self._in_graphs.clear()
