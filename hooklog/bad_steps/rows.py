"""Reduce a tensor on its device to a figure for each row, from which `ranking` tells the examples apart.

A layer that takes sequences first has its examples along the second axis, so that one is kept where it may be theirs.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hooklog.core.model import topology
from hooklog.core.reduce import layouts

# A loss over classes is worked out on this many values at a time, so that no second copy of the logits is held.
_CHUNK = 2**22
# These read their arguments on the host.
_WAITING_LOSSES = ("ctc_loss", "gaussian_nll_loss")
_MOST_GUESSES, MOST_OUTPUTS = 6, 4


def is_measurable(tensor: object) -> bool:
    if not isinstance(tensor, Tensor) or not layouts.is_dense(tensor) or topology.is_dtensor(tensor):
        return False
    return tensor.dtype in layouts.PLAIN_FLOATS and tensor.ndim > 0 and tensor.numel() > 0


def worth_measuring(outputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Among the outputs that a backward can reach, the first few with rows, and the first few scalars."""
    trained = [tensor for tensor in outputs if tensor.grad_fn is not None]
    scalars = [tensor for tensor in trained if not tensor.ndim and not topology.is_dtensor(tensor)]
    return list(filter(is_measurable, trained))[:MOST_OUTPUTS], scalars[:MOST_OUTPUTS]


def _inner_axes(tensor: Tensor, second: int | None) -> list[int]:
    return list(range(2 if tensor.ndim > 1 and tensor.shape[1] == second else 1, tensor.ndim))


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype is torch.float64 else torch.float32


def sums(tensor: Tensor, second: int | None) -> Tensor:
    """`second` is the batch size, where a layer has taken sequences first."""
    tensor = topology.local(tensor)[0]
    axes = _inner_axes(tensor, second)
    return tensor.sum(axes, dtype=_wide(tensor)) if axes else tensor.to(_wide(tensor), copy=True)


def norms(tensor: Tensor, second: int | None) -> Tensor:
    tensor = topology.local(tensor)[0]
    axes = _inner_axes(tensor, second)
    return torch.linalg.vector_norm(tensor, dim=axes, dtype=_wide(tensor)) if axes else tensor.abs().to(_wide(tensor))


def of_a_loss(function: str, settings: Mapping[str, Any], given: Tensor, second: int | None) -> dict[str, Any] | None:
    """The `sums` of one of torch's losses before its reduction, and the `counts` of their terms.

    `settings` are its arguments after the first, which is `given`.
    """
    target, has_classes = settings.get("target"), function in ("cross_entropy", "nll_loss")
    if function in _WAITING_LOSSES and not given.is_cpu:
        return None
    # A loss that broadcasts mixes the examples, and would warn of that a second time.
    if function.endswith(("mse_loss", "l1_loss", "huber_loss")) and target is not None and target.shape != given.shape:
        return None
    named = {name: value for name, value in settings.items() if name not in ("size_average", "reduce")}
    loss = partial(getattr(functional, function), **named | {"reduction": "none"})
    with torch.no_grad():
        if has_classes and target is not None and given.ndim > 1 and given.numel() > _CHUNK:
            step = max(1, _CHUNK * len(given) // given.numel())
            pieces = zip(given.split(step), target.split(step))
            terms = torch.cat([loss(_widened(one, settings), target=other) for one, other in pieces])
        else:
            terms = loss(_widened(given, settings))
    if not terms.ndim:
        return None
    total = sums(terms, second)
    if has_classes and target is not None and not target.is_floating_point():
        return {"sums": total, "counts": sums((target != settings["ignore_index"]).float(), second)}
    return {"sums": total, "counts": terms.numel() / total.numel()}


def _widened(given: Tensor, settings: Mapping[str, Any]) -> Tensor:
    """Autocast works a loss out in float32, and may have ended by now. Some losses want one dtype throughout."""
    others = [one.dtype for one in settings.values() if isinstance(one, Tensor) and one.is_floating_point()]
    return given.to(reduce(torch.promote_types, others or [torch.float32], given.dtype))


def guessed_losses(output: Tensor, tensors: Sequence[Tensor]) -> list[dict[str, Any]]:
    """For a model that returns a loss which hooklog cannot see being made, as inside a compiled graph.

    Each is the cross entropy or squared error against one of the model's arguments. `ranking` believes one only if it
    comes to the loss that the model returned.
    """
    guesses: list[dict[str, Any]] = []
    output, normalisers = output.detach(), None
    for place, target in enumerate(tensors):
        if target.device != output.device or len(guesses) >= _MOST_GUESSES:
            continue
        if target.is_floating_point() and target.shape == output.shape:
            errors = sums((output - target).square(), None)
            guesses.append({"target": place, "sums": errors, "counts": output.numel() / len(output)})
        elif target.dtype is torch.int64 and output.ndim > 1 and target.shape == output.shape[:-1]:
            if normalisers is None:
                step = max(1, _CHUNK // math.prod(output.shape[1:]))
                normalisers = torch.cat([part.float().logsumexp(-1) for part in output.split(step)])
            guesses.append({"target": place, **_cross_entropy(output, normalisers, target)})
            if output.ndim == 3 and output.shape[1] > 1:
                guesses.append({"target": place, **_cross_entropy(output[:, :-1], normalisers[:, :-1], target[:, 1:])})
    return guesses


def _cross_entropy(logits: Tensor, normalisers: Tensor, target: Tensor) -> dict[str, Tensor]:
    counts = (target >= 0) & (target < logits.shape[-1])
    chosen = logits.gather(-1, (target * counts).unsqueeze(-1)).squeeze(-1)
    return {"sums": sums(torch.where(counts, normalisers - chosen, 0.0), None), "counts": sums(counts.float(), None)}
