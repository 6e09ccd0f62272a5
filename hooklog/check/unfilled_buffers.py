"""Does the forward pass read a buffer that nothing has filled, as after `to_empty`?"""

import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hooklog.check import loading
from hooklog.check.arguments import is_plain
from hooklog.check.replay import Replay
from hooklog.check.results import Result, found, not_decided, passed
from hooklog.core import internals

# Fresh memory holds zeros, but so do many buffers by right. One with such a name cannot.
_NEVER_ZERO = re.compile(r"(^|_)(freqs?|cos|pe|pos|positions?|positional|std)(_|$)")
# Addresses that are read as floats are subnormal. A window's or a decay's tail has a smaller share of those.
_STRAY_SHARE = 0.4
_LEAST_VALUES = 2


class _Suspect(NamedTuple):
    """A buffer that may never have been filled."""

    layer: str
    key: tuple[int, str]
    start: Tensor
    evidence: str
    """Empty for zeros that may be meant."""


class UnfilledBuffers:
    """Looks at the buffers before the first forward pass, and again after it."""

    def __init__(self, model: nn.Module, names: dict[int, str]) -> None:
        self._suspects = [
            _Suspect(names.get(id(module), ""), (id(module), name), loading.first_bytes(buffer), evidence)
            for module in model.modules()
            for name, buffer in internals.buffers_of(module).items()
            if buffer is not None and is_plain(buffer) and (evidence := _evidence(module, name, buffer)) is not None
        ]

    def check(self, model: nn.Module, replay: Callable[[], Replay]) -> Result:
        """A buffer that the first step has written to is state, and one that no operation reads does no harm."""
        now = {(id(one), name): buffer for one in model.modules() for name, buffer in internals.buffers_of(one).items()}
        unchanged = [
            suspect
            for suspect in self._suspects
            if (buffer := now.get(suspect.key)) is not None and suspect.start.equal(loading.first_bytes(buffer))
        ]
        read = replay().run().buffers_read if unchanged else set()
        suspects = sorted((one for one in unchanged if one.key in read), key=lambda one: not one.evidence)
        if not suspects:
            return passed()
        layer, (_, name), _, evidence = suspects[0]
        if not evidence:
            return not_decided(f"{layer}.{name} is all zeros and in no checkpoint, which may be meant")
        return found(
            layer,
            f"The forward pass reads the buffer {name}, which {evidence}. to_empty() leaves buffers unset, and a "
            "checkpoint does not hold those with persistent=False. Compute it again once the model is on its device.",
        )


def _evidence(module: nn.Module, name: str, buffer: Tensor) -> str | None:
    if loading.is_as_emptied(buffer):
        return "nothing has written to since to_empty()"
    if buffer.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        return None
    if buffer.numel() < _LEAST_VALUES:
        return None
    if not (filled := int(buffer.count_nonzero())):
        is_table = bool(_NEVER_ZERO.search(name))
        return None if internals.is_persistent(module, name) and not is_table else "is all zeros" * is_table
    subnormal = int(((buffer != 0) & (buffer.abs() < torch.finfo(torch.float32).tiny)).sum())
    if subnormal >= _STRAY_SHARE * filled or (name.endswith("inv_freq") and not bool((buffer >= 0).all())):
        return f"holds what looks like unset memory, such as {float(buffer[buffer != 0].flatten()[0]):.3g}"
    return None
