"""Does a layer give different positions the same output?"""

from collections.abc import Collection

from torch import Tensor

from hooklog.check.operations import ATTENTION, SOFTMAX
from hooklog.check.replay import Crossing
from hooklog.check.results import Result, found, not_checked, not_decided, passed
from hooklog.check.subject import Subject

# Fewer positions or features may agree by right, as a router's few weights do.
_LEAST = 4
# As a share of their size: values within the first differ only by float32's rounding. Beyond the second they differ.
_SAME, _DIFFERENT = 1e-5, 1e-2
_USUAL_INPUT = 0.3


def check(subject: Subject, began_at_zero: Collection[int]) -> Result:
    """`began_at_zero` are the ids of the modules whose weights did, and which hardly pass anything on yet."""
    search = _Search(subject, began_at_zero)
    subject.replay.run(on_crossing=search.see)
    if not search.has_seen_positions:
        return not_checked("no layer has an output for each of several positions")
    return search.finding or search.doubt or passed()


class _Search:
    """Looks at each layer's output as one pass runs."""

    def __init__(self, subject: Subject, began_at_zero: Collection[int]) -> None:
        self._subject, self._began_at_zero = subject, began_at_zero
        self._count, self._is_sure = subject.source.shape[subject.batch_axis or 0], subject.batch_axis is not None
        self.has_seen_positions = False
        self.finding: Result | None = None
        self.doubt: Result | None = None

    def see(self, crossing: Crossing) -> None:
        for output in (crossing.outputs or ())[:2]:
            if self.finding is not None or (axis := self._axis_of_positions(output)) is None:
                continue
            self.has_seen_positions, is_same = True, _spread(output, axis) <= _SAME
            if is_same and output.any() and self._could_differ(crossing, axis, output.shape[axis]):
                self._judge(crossing, output, axis)
            elif not is_same and self._adds_one_vector_to_each_example(crossing, output, axis):
                self.finding = found(
                    crossing.layer,
                    f"It adds the same vector at all {output.shape[axis]} positions, and another one for each example. "
                    "So its table of positions is indexed by the batch. See whether it expects the sequence first.",
                )

    def _could_differ(self, crossing: Crossing, axis: int, length: int) -> bool:
        alongside = (given for given in crossing.inputs if given.dim() > 1 and given.shape[axis] == length)
        began_at_zero = any(id(inner) in self._began_at_zero for inner in crossing.module.modules())
        return not began_at_zero and any(_spread(given, axis) > _DIFFERENT for given in alongside)

    def _axis_of_positions(self, output: Tensor) -> int | None:
        if output.dim() != 3 or output.shape[2] < _LEAST:
            return None
        first = self._subject.batch_axis or 0
        axis = next((1 - at for at in (first, 1 - first) if output.shape[at] in (self._count, 1)), None)
        return axis if axis is not None and output.shape[axis] >= _LEAST else None

    def _judge(self, crossing: Crossing, output: Tensor, axis: int) -> None:
        base, layer, length = self._subject.base, crossing.layer, output.shape[axis]
        operations = (one for one in base.operations if one.layer == layer)
        attends = any(
            one.kind == ATTENTION or (one.kind == SOFTMAX and one.shape[-2:] == (length,) * 2) for one in operations
        )
        # Attention over one other vector gives that vector to all. In 16 bits, so does any that is nearly even.
        attends &= base.rounding < _SAME and not _takes_one_vector(crossing, axis, length)
        # An untrained layer's scores are next to nothing if its input is small, and its attention is rightly even.
        attends &= any(one.is_floating_point() and one.float().std() > _USUAL_INPUT for one in crossing.inputs[:1])
        if _is_a_table_of_positions(crossing, axis):
            advice = "So the model cannot tell positions apart. See how its buffers are filled, as after to_empty()."
        elif attends:
            advice = "So its attention is even. Look for a mask that hides every key, or scores that are scaled to 0."
        elif self._reaches_the_loss(output.shape[:2], axis):
            advice = "The model's output is then the same at each of them. Look there for a mean, or a wrong index."
        else:
            self.doubt = self.doubt or not_decided(f"{layer} gives all positions one vector, as a pooled context does")
            return
        self.finding = found(
            layer, f"It is given {length} different positions, and gives all the same output. {advice}"
        )

    def _reaches_the_loss(self, sizes: tuple[int, ...], axis: int) -> bool:
        graded = self._subject.graded.take(self._subject.base)
        if graded.dim() == 2 and len(graded) == sizes[0] * sizes[1]:
            graded = graded.unflatten(0, sizes)
        return graded.dim() == 3 and graded.shape[:2] == sizes and _spread(graded, axis) <= _SAME

    def _adds_one_vector_to_each_example(self, crossing: Crossing, output: Tensor, axis: int) -> bool:
        """With no weights and no other input, that vector can only be a row of the layer's own table."""
        module, inputs = crossing.module, crossing.inputs
        if not self._is_sure or len(inputs) != 1 or inputs[0].shape != output.shape or list(module.parameters()):
            return False
        tables = [buffer for buffer in module.buffers() if buffer.dim() > 1 and buffer.shape[-1] == output.shape[-1]]
        if not tables or (count := output.shape[1 - axis]) < 2:
            return False
        added = output.float() - inputs[0].float()
        rows = tables[0].flatten(0, -2)[:count].float().unsqueeze(axis)
        if rows.shape[1 - axis] != count or _spread(rows, 1 - axis) <= _DIFFERENT:
            return False
        return bool((added - rows).norm() <= _DIFFERENT * added.norm())


def _spread(values: Tensor, axis: int) -> float:
    """How far the values differ along an axis, as a share of their size."""
    values = values.float()
    size = float(values.norm())
    return float((values - values.narrow(axis, 0, 1)).norm()) / size if size else 0.0


def _takes_one_vector(crossing: Crossing, axis: int, length: int) -> bool:
    floats = [given for given in crossing.inputs if given.is_floating_point()]
    is_a_vector = any(given.dim() == 2 and given.shape[1] != length for given in floats)  # and no mask
    return is_a_vector or any(given.dim() == 3 and _spread(given, axis) <= _DIFFERENT for given in floats)


def _is_a_table_of_positions(crossing: Crossing, axis: int) -> bool:
    """It has buffers and no weights, and is given numbers that count along the positions, as a rotary embedding is."""
    counters = (given for given in crossing.inputs if given.dim() == 2 and not given.is_floating_point())
    is_table = not list(crossing.module.parameters()) and bool(list(crossing.module.buffers()))
    return is_table and any(bool((given.long().diff(dim=axis) == 1).any()) for given in counters)
