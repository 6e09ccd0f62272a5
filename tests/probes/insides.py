"""Small models with attention or routing, and figures worked out from whole matrices in float64."""

import math

import pytest
import torch
from support import Logged, sgd
from torch import nn
from torch.nn import functional as F

import hooklog

BOTH = ["attention", "routing"]


def record(folder, model, run, steps=1, **options):
    """`run` gives a tensor to differentiate. The weights never move."""
    optimizer = sgd(model, 0.0)
    with hooklog.watch(model, folder, **{"record": BOTH, "every": 1, "strict": True, **options}):
        for _ in range(steps):
            optimizer.zero_grad()
            run().float().square().mean().backward()
            optimizer.step()
    return Logged(folder)


def entropy(shares):
    return torch.special.entr(shares.double()).sum(-1)


def attention_figures(*logits):
    """Each is (batch, heads, queries, keys), with -inf where it is masked."""
    peaks = torch.cat([own.detach().amax(-1).transpose(0, 1).flatten(1) for own in logits], 1)
    entropies = torch.cat([entropy(own.detach().double().softmax(-1)).transpose(0, 1).flatten(1) for own in logits], 1)
    return {
        "attention_max_logit": peaks.max().item(),
        "attention_entropy": entropies.nanmean().item(),
        "attention_min_head_entropy": entropies.nanmean(1).min().item(),
    }


def routing_figures(shares, chosen):
    load = chosen.flatten().bincount(minlength=shares.shape[-1])
    return {
        "router_max_load": (load.max() / load.sum()).item(),
        "router_idle_experts": (load == 0).double().mean().item(),
        "router_entropy": entropy(shares.detach()).mean().item(),
        "router_load": load.tolist(),
    }


def check(logged, name, expected, step=0, rel=1e-4):
    found = {metric: logged[f"{metric}/{name}"].get(step) for metric in expected}
    if found.get("router_load"):
        assert list(found.pop("router_load").bucket) == expected["router_load"]
    assert found == pytest.approx({metric: expected[metric] for metric in found}, rel=rel, abs=1e-6), name


class Mixer(nn.Module):
    """Runs `mix` on queries, keys and values of (batch, heads, tokens, 8)."""

    def __init__(self, mix, heads=4, key_heads=None):
        super().__init__()
        self.mix, self.query = mix, nn.Linear(16, 8 * heads)
        self.key, self.value = (nn.Linear(16, 8 * (key_heads or heads)) for _ in range(2))

    def parts(self, x, context=None):
        context = x if context is None else context
        parts = self.query(x) * 5, self.key(context), self.value(context)
        return [part.unflatten(-1, (-1, 8)).transpose(1, 2) for part in parts]

    def forward(self, x, context=None):
        return self.mix(*self.parts(x, context)).transpose(1, 2).flatten(2)[..., :16]

    def logits(self, x, context=None, allowed=None, bias=0, scale=8**-0.5):
        query, key, _ = (part.double() for part in self.parts(x, context))
        logits = query @ key.repeat_interleave(query.shape[1] // key.shape[1], 1).mT * scale + bias
        return logits if allowed is None else logits.masked_fill(~allowed, -math.inf)


def by_hand(query, key, value, mask=0):
    return F.dropout((query @ key.mT / 8**0.5 + mask).softmax(-1), 0.1) @ value


class Experts(nn.Module):
    """`route` takes this module and tokens of 16 features, and gives the output and the choice."""

    def __init__(self, route):
        super().__init__()
        self.route, self.gate = route, nn.Linear(16, 6)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(6))
        self.stacked = nn.Parameter(torch.randn(6, 16, 16) / 4)
        self.gate.bias.data[4] = -9

    def forward(self, x):
        return self.route(self, x.reshape(-1, 16))[0].reshape(x.shape)

    def figures(self, x):
        x = x.reshape(-1, 16)
        return routing_figures(self.gate(x).softmax(-1), self.route(self, x)[1])


def dense_top_2(layer, x):
    weights, chosen = layer.gate(x).softmax(-1).topk(2)
    gates = x.new_zeros(len(x), 6).scatter(1, chosen, weights.to(x.dtype))
    return sum(gates[:, index, None] * expert(x) for index, expert in enumerate(layer.experts)), chosen


def dispatched_top_2(layer, x):
    weights, chosen = torch.topk(layer.gate(x), k=2, dim=1)
    output = torch.zeros_like(x)
    for index, expert in enumerate(layer.experts):
        rows, slots = torch.where(chosen == index)
        output.index_add_(0, rows, weights.softmax(-1)[rows, slots, None] * expert(x[rows]))
    return output, chosen


class Block(nn.Module):
    def __init__(self, mix=F.scaled_dot_product_attention, route=dense_top_2):
        super().__init__()
        self.attn, self.moe = Mixer(mix), Experts(route)

    def forward(self, x):
        x = x + self.attn(x)
        return x + self.moe(x)
