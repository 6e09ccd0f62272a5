"""Which path reads a tensor: what HOOKLOG_KERNELS asks for, and whether the Triton kernel can be trusted with it."""

import os
import threading
import warnings
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hooklog.core.reduce import layouts
from hooklog.core.reduce.draws import Draws
from hooklog.core.reduce.transfer import Transfer
from hooklog.errors import ConfigError, HookLogWarning

if TYPE_CHECKING:
    from hooklog.core.reduce.fused import Fused, FusedReader

VARIABLE = "HOOKLOG_KERNELS"

# A kernel is built once for the process, so it is checked once too, and fails with one warning.
_passed: set[tuple[torch.device, torch.dtype]] = set()
_failed: set[torch.device] = set()
_checking = threading.Lock()


def requested() -> str:
    """Empty by default: C for the CPU tensors that it can read, and PyTorch's operations for all others."""
    name = os.environ.get(VARIABLE, "").strip().lower()
    if name not in ("", "torch", "triton"):
        raise ConfigError(f"{VARIABLE} must be triton or torch, or not be set. It is {os.environ[VARIABLE]!r}.")
    return name


class Triton:
    """Gives the kernel's reader to the tensors that it can take. Triton is imported when the first of them comes."""

    def __init__(self, transfer: Transfer, draws: Draws, most: int) -> None:
        self._parts = transfer, draws, most
        self._fused: Fused | None = None
        self._takes_the_cpu = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")

    def reader(self, tensor: Tensor) -> "FusedReader | None":
        if type(tensor) not in layouts.ORDINARY_TYPES or tensor.dtype not in layouts.NARROW_FLOATS:
            return None
        if not (tensor.is_cuda or (self._takes_the_cpu and tensor.is_cpu)) or not layouts.is_dense(tensor):
            return None
        if (tensor.device, tensor.dtype) not in _passed and not _passes(tensor.device, tensor.dtype):
            return None
        if self._fused is None:
            from hooklog.core.reduce.fused import Fused

            self._fused = Fused(*self._parts)
        return self._fused.reader(tensor)


def _passes(device: torch.device, dtype: torch.dtype) -> bool:
    with _checking:
        if device in _failed:
            return False
        try:
            from hooklog.core.reduce.self_check import check

            check(device, dtype)
        except torch.OutOfMemoryError:
            raise  # lack of memory is no fault of the kernel's
        except Exception as error:
            _failed.add(device)
            _passed.difference_update([entry for entry in _passed if entry[0] == device])
            reason = f"{type(error).__name__}: {str(error).strip()[-300:]}"
        else:
            _passed.add((device, dtype))
            return True
    message = f"the Triton kernel is not used on {device}, since its check failed ({reason}). PyTorch's operations are."
    warnings.warn(f"hooklog: {message}", HookLogWarning, stacklevel=1)
    return False
