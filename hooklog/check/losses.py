"""One call of a torch loss, as the checks read it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from hooklog.check.arguments import is_plain

OVER_CLASSES = ("cross_entropy", "nll_loss")


class LossCall(NamedTuple):
    """What a loss was given. Its tensors are the caller's own."""

    function: str
    input: Tensor
    target: Tensor
    ignore_index: int
    is_reduced: bool
    """False where the caller gets each term, and may mask or weigh it."""

    @property
    def class_axis(self) -> int | None:
        """None unless the targets are indices of classes."""
        has_indices = self.function in OVER_CLASSES and not self.target.is_floating_point()
        return min(1, self.input.dim() - 1) if has_indices else None


def read(function: str, arguments: Mapping[str, Any]) -> LossCall | None:
    given, target = arguments.get("input"), arguments.get("target")
    if not all(isinstance(tensor, Tensor) and is_plain(tensor) and tensor.dim() for tensor in (given, target)):
        return None
    is_reduced = arguments.get("reduction") != "none" and arguments.get("reduce") is not False
    return LossCall(function, arguments["input"], arguments["target"], arguments.get("ignore_index", -100), is_reduced)
