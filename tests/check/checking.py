"""Small models with a switch for each bug, and a loop that trains one under `check=True`."""

import math
import tempfile

import torch
from torch import nn
from torch.nn import functional as F

import hooklog

WORDS, WIDTH = 23, 16


def checked(model, batch, loss, steps=3, autocast=None, after_step=None, **options):
    """The watcher, and each check's result by its name."""
    optimizer = torch.optim.Adam([one for one in model.parameters() if one.requires_grad], 1e-3)
    with hooklog.watch(model, tempfile.mkdtemp(dir="."), check=True, strict=True, **options) as watcher:
        for step in range(steps):
            optimizer.zero_grad()
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                value = loss(model, *batch())
            value.backward()
            optimizer.step()
            if after_step is not None:
                after_step(step)
    checker = watcher._session.features["check"]
    assert checker.checks.passes <= 20
    return watcher, watcher.checks


def named(watcher):
    return [(finding.kind, finding.layer) for finding in watcher.findings]


def text(rows=4, length=10):
    ids = torch.randint(2, WORDS, (rows, length + 1))
    return ids[:, :-1], ids[:, 1:]


def token_loss(model, ids, targets):
    return F.cross_entropy(model(ids).flatten(0, 1).float(), targets.flatten())


def sequences(rows=6, length=5):
    return torch.randn(rows, length, WIDTH), torch.randint(3, (rows,))


def vectors(rows=12):
    return torch.randn(rows, WIDTH), torch.randint(3, (rows,))


def class_loss(model, *given):
    return F.cross_entropy(model(*given[:-1]), given[-1])


class Function(nn.Module):
    """`function` takes this module, which holds the named parts, and the inputs."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def causal(length, ahead=0):
    return torch.ones(length, length, dtype=torch.bool).tril(ahead)


class Attention(nn.Module):
    def __init__(self, mask=causal, merge=lambda heads: heads.transpose(1, 2).flatten(2), dropout=0.0):
        super().__init__()
        self.mask, self.merge, self.rate = mask, merge, dropout
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return self.out(self.merge(F.scaled_dot_product_attention(q, k, v, self.mask(x.shape[1]), self.rate)))


class Gpt(nn.Module):
    """The second of its three blocks is given."""

    def __init__(self, block=None, positions=None):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(WORDS, WIDTH), positions or nn.Identity()
        self.blocks = nn.ModuleList([Attention(), block or Attention(), Attention()])
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)

    def forward(self, ids):
        x = self.positions(self.tokens(ids))
        for block in self.blocks:
            x = x + block(x)
        return self.head(self.norm(x))


class Experts(nn.Module):
    """Each expert takes its best few tokens of the whole batch, and drops the rest."""

    def __init__(self, capacity):
        super().__init__()
        self.capacity, self.router = capacity, nn.Linear(WIDTH, 3)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, choices = self.router(tokens).softmax(-1).max(-1)
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows = (choices == number).nonzero().flatten()
            rows = rows[weights[rows].argsort(descending=True)[: self.capacity]]
            mixed[rows] = (expert(tokens[rows]) * weights[rows, None]).to(mixed.dtype)
        return mixed.view_as(x)


class Sinusoids(nn.Module):
    def __init__(self, axis=1):
        super().__init__()
        angles = torch.arange(32)[:, None] * torch.exp(-math.log(100) * torch.arange(WIDTH) / WIDTH)
        self.axis = axis
        self.register_buffer("pe", angles.sin().unsqueeze(1 - axis), persistent=False)

    def forward(self, x):
        return x + self.pe.narrow(self.axis, 0, x.shape[self.axis])


def classifier(middle):
    """Of sequences or of vectors."""
    return Function(
        lambda m, x: m.head(y.mean(1) if (y := m.middle(m.first(x))).dim() == 3 else y),
        first=nn.Linear(WIDTH, WIDTH),
        middle=middle,
        head=nn.Linear(WIDTH, 3),
    )
