"""What the loop does from step to step that no single sample can show. It costs no tensor operation."""

from typing import Any
from weakref import WeakKeyDictionary

from hooklog.core import internals
from hooklog.stats.evidence import NonfiniteLoss, RateStairs, StateReset

# Momentum is back within a few steps, and L-BFGS is often made anew on purpose.
_LOSES_LITTLE = ("SGD", "LBFGS")
# Inner loops, as in meta-learning, make an optimizer for a few steps at a time.
_LONG_LIVED = 30
# A rate's first value and two changes show whether it rises evenly, and how often.
_STAIRS = 3
# A loop that makes optimizers without end must not fill the memory.
_MOST_OPTIMIZERS = 1000


class LoopHistory:
    """Follows the model's mode, the optimizers' state and the start of the rate's schedule."""

    def __init__(self, is_in_train_mode: bool = False) -> None:
        self._began_in_train_mode = is_in_train_mode
        self.rate_stairs: RateStairs | None = None
        self.nonfinite_loss: NonfiniteLoss | None = None
        self._rates: list[tuple[int, float]] = []
        self._rates_of: int | None = None
        """The id of the first optimizer to step."""
        self.eval_since: int | None = None
        self.reset: StateReset | None = None
        self._was_training = False
        self._counts, self._made_in_a_row = (0, 0), 0
        self._known: WeakKeyDictionary[Any, None] = WeakKeyDictionary()
        self._state_since: dict[tuple[object, ...], int] = {}

    def note_modes(self, step: int, backwards: int, in_train_mode: int, has_validated: bool) -> None:
        """As a step ends, with the running counts of backwards."""
        # A model that is validated before its first step, and never put back, has not yet trained in train mode.
        self._was_training |= self._began_in_train_mode and has_validated
        before, self._counts = self._counts, (backwards, in_train_mode)
        if in_train_mode > before[1]:
            self._was_training, self.eval_since = True, None
        elif backwards > before[0] and self._was_training and self.eval_since is None:
            self.eval_since = step

    def note_update(self, optimizer: Any, had_state: bool, step: int) -> None:
        """An optimizer with other parameters or settings than the last is a new phase of training, and no loss."""
        if self.rate_stairs is None:
            self._note_rate(optimizer, step)
        if (had_state and optimizer in self._known) or not getattr(optimizer, "state", None):
            return
        self._known[optimizer] = None
        name, groups = type(optimizer).__name__, optimizer.param_groups
        rates = tuple(rate for group in groups if isinstance(rate := group.get("initial_lr", group.get("lr")), float))
        key = (name, rates, hash(frozenset(internals.parameter_ids(optimizer))))
        updates = step - self._state_since.get(key, step)
        self._made_in_a_row = self._made_in_a_row + 1 if updates == 1 else 0
        if not had_state and name not in _LOSES_LITTLE and (self._made_in_a_row > 2 or updates >= _LONG_LIVED):
            self.reset = self.reset or StateReset(step, name, updates)
        if not had_state or key not in self._state_since:
            self._state_since = {**dict(list(self._state_since.items())[-_MOST_OPTIMIZERS:]), key: step}

    def _note_rate(self, optimizer: Any, step: int) -> None:
        self._rates_of = self._rates_of or id(optimizer)
        if self._rates_of != id(optimizer) or not optimizer.param_groups:
            return
        group = optimizer.param_groups[0]
        # Only a scheduler leaves `initial_lr`. A rate that is a tensor may be on a device.
        target, rate = group.get("initial_lr"), group.get("lr")
        if isinstance(target, float) and isinstance(rate, float) and not (self._rates and rate == self._rates[-1][1]):
            self._rates.append((step, rate))
            if len(self._rates) == _STAIRS:
                self.rate_stairs = RateStairs(tuple(self._rates), target)
