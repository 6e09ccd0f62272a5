"""Reduce one choice of experts to a count for each, and the gate's entropy."""

import torch
from torch import Tensor

_VALUES = 2**21


def of_choice(gate: Tensor, chosen: Tensor, are_logits: bool) -> Tensor:
    """The sum of the tokens' entropies, the number of tokens, and then each expert's assignments."""
    experts = gate.shape[-1]
    # `bincount` would wait for the device. The ends take the marks that a model gives to dropped tokens.
    places = chosen.reshape(-1).long().clamp(-1, experts) + 1
    counts = places.new_zeros(experts + 2).scatter_add_(0, places, torch.ones_like(places))
    tokens, entropies = gate.reshape(-1, experts), []
    for part in tokens.split(max(1, _VALUES // experts)):
        shares = part.float().softmax(-1) if are_logits else part / part.sum(-1, keepdim=True, dtype=torch.float32)
        entropies.append(torch.special.entr(shares.float()).sum())
    entropy = sum(entropies[1:], entropies[0])
    return torch.cat([torch.stack([entropy, torch.full_like(entropy, len(tokens))]), counts[1:-1].float()])
