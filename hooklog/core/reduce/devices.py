"""What a kind of device can do. Nothing here waits for one."""

from functools import cache

import torch
from torch import Tensor, nn

from hooklog.errors import ConfigError

_TRACED = ("xla", "lazy")
_UNSUPPORTED = (
    "tensors on {} devices are traced into a graph, so measuring them would recompile the step and wait for it"
)


def refuse_traced_model(model: nn.Module) -> None:
    first = next(model.parameters(), None)
    if first is not None and first.device.type in _TRACED:
        reason = _UNSUPPORTED.format(first.device.type)
        raise ConfigError(f"hooklog cannot watch this model: {reason}. Pass enabled=False on such devices.")


def refuse_traced(tensor: Tensor) -> None:
    """Catches a model that is moved to a tracing device after `watch`."""
    if not (tensor.is_cpu or tensor.is_cuda) and tensor.device.type in _TRACED:
        raise NotImplementedError(_UNSUPPORTED.format(tensor.device.type))


@cache
def has_float64(device: torch.device) -> bool:
    if device.type == "xpu":
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:  # which is how MPS answers
        return False
    return True


@cache
def widens_as_it_reduces(device: torch.device) -> bool:
    """Whether the variance of 16-bit values can be had in float32, without casting them first."""
    # MPS has no such operation, and may be set to run what it lacks on the CPU, which waits.
    if device.type == "mps":
        return False
    try:
        rows = torch.empty(2, 2, dtype=torch.float16, device=device)
        torch.var(rows, 1, correction=0, out=torch.empty(2, dtype=torch.float32, device=device))
    except torch.OutOfMemoryError:
        raise  # which says nothing of the device, and must not be remembered
    except RuntimeError:
        return False
    return True
