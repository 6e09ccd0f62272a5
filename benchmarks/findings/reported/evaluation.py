"""Bugs that make training and evaluation differ."""

import torch
from torch import nn
from torch.nn import functional as F

from .cases import bug
from .digits import XV, adam, batch, classify, error, sgd, update


def normed_mlp(depth, dropout=0.0):
    blocks = ([nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(dropout)] for _ in range(depth))
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(64, 10))


@bug("wkentaro/pytorch-fcn/issues/57", "model.train() is not called after validation", "wrong_mode", layers="1 5 9 13")
def left_in_eval(watch, fixed=False):
    """Held-out error."""
    model = normed_mlp(4, 0.1)
    watch(model)

    def validate(step):
        if step % 88 == 87:
            error(model)
            model.train(fixed)

    classify(model, sgd(model, 0.1), 350, after=validate)
    return error(model)


@bug(
    "pytorch/pytorch/issues/4741",
    "each batch is alike inside, so BatchNorm's running statistics fit none",
    "running_stats",
    layers="1 5",
)
def correlated_batches(watch, fixed=False):
    """Held-out error. Each recording has an offset of its own, and the twin mixes recordings in a batch."""
    model, offsets = normed_mlp(2), torch.randn(6, 64)
    watch(model)
    optimizer = adam(model, 3e-3)
    for _ in range(400):
        x, y = batch()
        update(optimizer, F.cross_entropy(model(x + offsets[torch.randint(6, (32 if fixed else 1,))]), y))
    return error(model, XV + offsets[torch.arange(len(XV)) % 6])


@bug(
    "pytorch/pytorch/issues/88474",
    "a float16 overflow is skipped by the scaler but ruins running_mean",
    "running_stats",
    layers="1 0",
)
def poisoned_running_stats(watch, fixed=False):
    """Held-out error. One record is in the wrong unit, and the twin clips its inputs."""
    model = normed_mlp(2)
    watch(model)
    optimizer, scaler = adam(model, 3e-3), torch.amp.GradScaler("cpu")
    for step in range(300):
        x, y = batch()
        if step == 137:
            x[5] *= 1e6
        with torch.autocast("cpu", torch.float16):
            out = model(x.clamp(max=1) if fixed else x)
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(out.float(), y)).backward()
        scaler.step(optimizer)
        scaler.update()
    return error(model)
