"""A small GPT whose parts a test can change, and its training."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

import hooklog

WIDTH, TOKENS = 16, 32


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.scale, self.by_hand = 8**-0.5, False

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        if self.by_hand:
            mask = torch.full((x.shape[1],) * 2, -torch.inf).triu(1)
            mixed = (query @ key.mT * self.scale + mask).softmax(-1) @ value
        else:
            mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=self.scale)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.attn, self.ln_2 = nn.LayerNorm(WIDTH), SelfAttention(), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.body = nn.ModuleDict(
            {"embed": nn.Embedding(TOKENS, WIDTH), "h": nn.ModuleList(Block() for _ in range(blocks))}
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, TOKENS)
        for weight in (parameter for parameter in self.parameters() if parameter.dim() == 2):
            nn.init.normal_(weight, std=0.05)

    def forward(self, tokens):
        x = self.body.embed(tokens)
        for block in self.body.h:
            x = block(x)
        return self.head(self.norm(x))


def train_gpt(folder, steps=7, blocks=3, at_step=lambda job, step: None, seed=0, optimizer=(), **options):
    """`at_step` may change the job's `model`, `optimizer`, `loss_scale` and `clears` before any step."""
    torch.manual_seed(seed)
    model, data = GPT(blocks), torch.Generator().manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), **{"lr": 2e-3, **dict(optimizer)})
    job = SimpleNamespace(model=model, optimizer=optimizer, loss_scale=1, clears=True)
    with hooklog.watch(model, folder, **{"every": 2, "strict": True, **options}):
        for step in range(steps):
            at_step(job, step)
            tokens = (torch.randint(TOKENS, (4, 1), generator=data) + torch.arange(9)) % TOKENS
            if job.clears:
                optimizer.zero_grad()
            (job.loss_scale * F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])).backward()
            optimizer.step()
    return folder


def at(when, change):
    return lambda job, step: step == when and change(job)


def scale_qkv(block, factor=160):
    return lambda job: job.model.body.h[block].attn.qkv.weight.data.mul_(factor)
