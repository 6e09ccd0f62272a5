"""The data, models and loops that the cases share."""

import math
from itertools import pairwise

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

_digits = load_digits()
_order = torch.randperm(1797, generator=torch.Generator().manual_seed(0))
_x, _y = torch.tensor(_digits.data, dtype=torch.float32)[_order] / 16, torch.tensor(_digits.target)[_order]
X, Y, XV, YV = _x[:1400], _y[:1400], _x[1400:], _y[1400:]


def mlp(*sizes, act=nn.ReLU):
    layers = []
    for a, b in pairwise(sizes):
        layers += [nn.Linear(a, b), act()]
    return nn.Sequential(*layers[:-1])


def batch(size=32, x=X, y=Y):
    rows = torch.randint(len(x), (size,))
    return x[rows], y[rows]


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def classify(model, optimizer, steps=400, x=X, y=Y, size=32, after=None):
    for step in range(steps):
        inputs, labels = batch(size, x, y)
        update(optimizer, F.cross_entropy(model(inputs).float(), labels))
        if after:
            after(step)


@torch.no_grad()
def error(model, x=XV, y=YV):
    """Share of held-out rows that are wrong, or NaN if the outputs are not finite."""
    out = model.eval()(x)
    return (out.argmax(-1) != y).float().mean() if out.isfinite().all() else math.nan


def adam(model, lr=1e-3, **options):
    return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr, **options)


def sgd(model, lr, momentum=0.9):
    return torch.optim.SGD(model.parameters(), lr, momentum=momentum)


class Attention(nn.Module):
    def __init__(self, width, heads=2, qk_norm=False):
        super().__init__()
        self.heads, self.qk_norm = heads, qk_norm
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        if self.qk_norm:
            q, k = F.layer_norm(q, q.shape[-1:]), F.layer_norm(k, k.shape[-1:])
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width, qk_norm=False):
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(width), Attention(width, qk_norm=qk_norm)
        self.norm2, self.mlp = nn.LayerNorm(width), mlp(width, 2 * width, width, act=nn.GELU)

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Rows(nn.Module):
    """Reads a digit as eight tokens, and classifies from the first."""

    def __init__(self, blocks, width=32):
        super().__init__()
        self.embed, self.position = nn.Linear(8, width), nn.Embedding(8, width)
        nn.init.normal_(self.position.weight, std=0.2)
        self.blocks, self.norm, self.head = nn.ModuleList(blocks), nn.LayerNorm(width), nn.Linear(width, 10)

    def forward(self, x):
        x = self.embed(x.view(-1, 8, 8)) + self.position(torch.arange(8))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x[:, 0]))


def flipped(x):
    return x.view(-1, 8, 8).flip(2).flatten(1)


def pretrained():
    """Knows mirrored digits, so it has something left to learn on the plain ones."""
    model = mlp(64, 64, 64, 10)
    classify(model, adam(model, 3e-3), 150, flipped(X))
    model.zero_grad()
    return model


def fast_adam(model, lr=1e-3, **options):
    return adam(model, lr, fused=True, **options)
