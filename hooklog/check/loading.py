"""Under `hooklog check`: notice how weights and buffers come to be, which happens before any model is watched."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hooklog.check.arguments import is_plain
from hooklog.core import internals, patches
from hooklog.problems import users_line


class Load(NamedTuple):
    """One call of `load_state_dict`."""

    module: "weakref.ref[nn.Module]"
    given: tuple[str, ...]
    unexpected: tuple[str, ...]
    missing: tuple[str, ...]
    line: str


class _Emptied(NamedTuple):
    """A buffer as `to_empty` left it, to tell later whether anything has written to it."""

    buffer: "weakref.ref[Tensor]"
    version: int
    start: Tensor
    """Its first bytes. A write through `.data` leaves the version as it is."""


_FIRST_VALUES = 4096

loads: list[Load] | None = None
"""None unless they are being noticed."""
_emptied: dict[int, _Emptied] = {}


def notice(is_on: bool) -> None:
    global loads
    loads = [] if is_on else None
    _emptied.clear()
    for patch in (patches.LOAD_STATE_DICT, patches.TO_EMPTY):
        patch.apply() if is_on else patch.undo()


@patches.LOAD_STATE_DICT.replace_with
def _load_state_dict(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = stock(*args, **kwargs)
    given = args[1] if len(args) > 1 else kwargs.get("state_dict")
    if loads is not None and isinstance(given, Mapping) and hasattr(result, "unexpected_keys"):
        keys = tuple(given), tuple(result.unexpected_keys), tuple(result.missing_keys)
        loads.append(Load(weakref.ref(args[0]), *keys, users_line()))
    return result


@patches.TO_EMPTY.replace_with
def _to_empty(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = stock(*args, **kwargs)
    # The script must go on whatever its buffers are. One that is not noted is judged by its values.
    with suppress(RuntimeError):
        for buffer in filter(is_plain, args[0].buffers(recurse=kwargs.get("recurse", True))):
            _emptied[id(buffer)] = _Emptied(weakref.ref(buffer), internals.version_of(buffer), first_bytes(buffer))
    return result


def is_as_emptied(buffer: Tensor) -> bool:
    """Whether `to_empty` made this buffer, and nothing has written to it since."""
    noted = _emptied.get(id(buffer))
    if noted is None or noted.buffer() is not buffer or noted.version != internals.version_of(buffer):
        return False
    return noted.start.equal(first_bytes(buffer))


def first_bytes(buffer: Tensor) -> Tensor:
    """As bytes, since NaN is not equal to itself."""
    return (
        buffer.detach().flatten()[:_FIRST_VALUES].cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    )
