"""Hook parameters for just as long as a backward runs, and choose the few that stand for all between samples.

The hooks tell only that a backward came by. Left on a parameter between calls, they would be in the way of pickling
it, and of the user's own hooks once PyTorch swaps its contents in a conversion.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache, partial

from torch import Tensor

from hooklog.core import internals
from hooklog.core.model import topology
from hooklog.core.model.selection import Selection, Slot
from hooklog.core.reduce import layouts

_WITNESSES, _MOST_WITNESSES = 5, 16
_MOST_HOOKS = 2**16


class LeafHooks:
    """One watcher's hooks on its model's parameters. Each calls `reach` with its parameter's name and gradient."""

    def __init__(self, reach: Callable[[str, Tensor | None], None]) -> None:
        self._key = -id(self)
        self._hook_for = lru_cache(_MOST_HOOKS)(partial(partial, reach))
        self._hooked: dict[int, Tensor] = {}
        self._doubtful: set[int] = set()

    def attach(self, slots: Mapping[str, Slot]) -> None:
        new = {
            name: parameter
            for name, parameter in internals.parameters_in(slots).items()
            if parameter.requires_grad
            and id(parameter) not in self._hooked
            and (type(parameter) in layouts.ORDINARY_TYPES or layouts.has_values(parameter))
        }
        self._hooked.update(zip(map(id, new.values()), new.values()))
        self._doubtful.update(id(new[name]) for name in internals.hook_leaves(new, self._key, self._hook_for))

    def remove(self, is_idle: bool) -> None:
        if self._hooked:
            internals.unhook_leaves(self._hooked.values(), self._key, is_idle)
            self._hooked, self._doubtful = {}, set()

    def may_have_missed(self, parameter: Tensor) -> bool:
        """Whether the backward under way may have reached it with no hook firing. FSDP trains a gathered copy."""
        if topology.is_dtensor(parameter) or internals.hidden_by(parameter):
            return True
        return (id(parameter) in self._doubtful or id(parameter) not in self._hooked) and parameter.grad is not None


class Witnesses(dict[str, Slot]):
    """The parameters that are followed on steps that are not sampled, where following all would cost too much."""

    def __init__(self, selection: Selection) -> None:
        """To begin with, the smallest trainable one of each stretch of the model, and one of each part."""
        live = [(slot, found) for slot in selection.all_parameters.values() if (found := slot.get()) is not None]
        trained = [(slot, found) for slot, found in live if found.requires_grad] or live
        sized = [(slot, found.numel() if layouts.has_values(found) else 0) for slot, found in trained]
        count = min(_WITNESSES, len(sized))
        stretches = (sized[len(sized) * at // count : len(sized) * (at + 1) // count] for at in range(count))
        chosen = (min(stretch, key=lambda entry: entry[1])[0] for stretch in stretches)
        super().__init__({slot.name: slot for slot in chosen})
        self.version, self._slots = selection.version, selection.all_parameters
        parts = defaultdict(list)
        for slot, _ in trained:
            parts[slot.name.partition(".")[0]].append(slot.name)
        # A loop is likeliest to train or clear one of the model's few parts alone, such as a head.
        for names in parts.values() if len(parts) <= _WITNESSES else ():
            self.cover(names)
        self.are_hidden = any(internals.hidden_by(found) for _, found in trained[-2:])
        """FSDP1 and DeepSpeed keep gradients where their fate cannot be seen."""
        self.are_sharded = self.are_hidden or topology.uses_fsdp2(selection.modules())
        """A backward reaches gathered copies, and no hook on these."""

    def cover(self, names: Collection[str]) -> None:
        """Have at least one among these, as far as there is room."""
        if len(self) < _MOST_WITNESSES and self.keys().isdisjoint(names):
            self.update({name: self._slots[name] for name in sorted(self._slots.keys() & names)[:1]})
