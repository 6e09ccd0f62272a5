"""What the weights say of themselves before the first update: whether they are untrained, and which are all zero."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from hooklog.check.arguments import is_plain

# Of this many matrices a corner of this size is looked at. A smaller corner than the least shows nothing.
_MOST_MATRICES, _CORNER, _LEAST_CORNER = 12, 256, 8
# A random matrix's largest singular value is near its spread times the sum of its sides' roots. Training raises it.
_RANDOM_EDGE = 1.2


class Start(NamedTuple):
    """The state of a model's weights before it trains."""

    is_untrained: bool
    """False where that is not sure."""
    zero_layers: frozenset[int]
    """The ids of the modules that have a weight of zeros, other than a bias."""


def read(model: nn.Module) -> Start:
    named = [(module, *entry) for module in model.modules() for entry in module.named_parameters(recurse=False)]
    held = [(module, one) for module, name, one in named if is_plain(one) and "bias" not in name]
    zero = frozenset(id(module) for module, weight in held if not weight.any())
    matrices = [weight.detach().flatten(1) for _, weight in held if weight.dim() > 1 and weight.is_floating_point()]
    matrices = [matrix for matrix in matrices if min(matrix.shape) >= _LEAST_CORNER]
    gains = [one for module, one in held if one.dim() == 1 and one is getattr(module, "weight", None)]
    chosen = matrices[:: len(matrices) // _MOST_MATRICES + 1] + matrices[-1:]
    return Start(bool(chosen) and all(map(_is_random, chosen)) and all(map(_is_as_initialised, gains)), zero)


def _is_random(matrix: Tensor) -> bool:
    corner = matrix[:_CORNER, :_CORNER].cpu().double()
    if not corner.isfinite().all():
        return False
    corner = corner - corner.mean()
    edge = corner.std() * sum(size**0.5 for size in corner.shape)
    return bool(torch.linalg.matrix_norm(corner, 2) <= _RANDOM_EDGE * edge)


def _is_as_initialised(gain: Tensor) -> bool:
    return bool((gain == gain[0]).all())
