"""A shortcut for the commonest step between samples: one backward pass, on the loop's own thread, and one update.

On that thread `.grad` can be read safely. So the witnesses' gradients before and after the call tell what hooks would,
for a fraction of the cost. As soon as anything else happens, the pass joins the pending ones like any other.
"""

from typing import Any

from hooklog.core import internals
from hooklog.core.capture.fate import BackwardPass, PendingPasses
from hooklog.core.capture.leaf_hooks import Witnesses
from hooklog.stats.readings import Number


class LonePass:
    """Follows one backward pass after another with no hook, while one optimizer holds all the witness parameters."""

    def __init__(self, witnesses: Witnesses) -> None:
        self._witnesses, self._slots = witnesses, list(witnesses.values())
        self.call: Any = None
        """The call that is under way."""
        self.is_made = False
        self.terms: list[Number] | None = None
        self._before: list[Any] = []
        self._after: list[Any] = []

    def begin(self, call: Any) -> bool:
        """False where the gradients cannot be read the quick way, or the user's function mode would see that."""
        if internals.function_modes():
            return False
        try:
            self._before, self.call = internals.gradient_marks(self._slots), call
        except (AttributeError, RuntimeError, TypeError):
            return False
        return True

    def end(self) -> bool:
        """Whether the call has reached the model."""
        self.call = None
        try:
            self._after = internals.gradient_marks(self._slots)
        except (AttributeError, RuntimeError, TypeError):
            return False
        self.is_made = self._after != self._before
        return self.is_made

    def is_intact(self) -> bool:
        """Whether the loop is known to have left some gradient of the pass in place."""
        for slot, before, after in () if internals.function_modes() else zip(self._slots, self._before, self._after):
            if before != after:
                return getattr(slot.get(), "grad", None) is not None
        return False

    def join(self, pending: PendingPasses) -> BackwardPass | None:
        """Bring `pending` up to date with the steps that went past it."""
        pending.carried = set(self._witnesses)
        if not self.is_made:
            return None
        marks = list(zip(self._slots, self._before, self._after))
        pending.carried = {slot.name for slot, before, _ in marks if before}
        left = {slot.name: (id(slot.get()), *after) for slot, before, after in marks if after and after != before}
        return pending.add_ended(self.terms, left)
