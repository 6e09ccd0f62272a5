"""Bugs in classifying and generating images."""

import torch
import transformers
from torch import nn
from torch.nn import functional as F

from .cases import bug
from .digits import XV, YV, X, Y, batch, error, mlp, sgd, update
from .text import adamw
from .trainers import lightning_module, lightning_trainer, loader


def cnn():
    def block(inputs, outputs, stride):
        return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)), *block(1, 16, 1), *block(16, 32, 2), nn.Flatten(), nn.Linear(512, 10)
    )


@bug(
    "ace-step/ACE-Step/pull/198",
    "Lightning steps the warm-up once an epoch, so the rate stays near 0",
    "stalled",
    says="once an epoch",
)
def warmup_per_epoch(watch, fixed=False):
    """Held-out error."""

    def optimizers(module):
        optimizer = adamw(module, 3e-4)
        schedule = {"scheduler": transformers.get_constant_schedule_with_warmup(optimizer, 200)}
        return [optimizer], [schedule | {"interval": "step"} if fixed else schedule]

    net = cnn()
    module = lightning_module(net, lambda x, y: F.cross_entropy(net(x), y), optimizers)
    lightning_trainer(watch, max_epochs=4).fit(module, loader(X, Y, size=14), loader(XV, YV, shuffle=False))
    return error(net)


@bug(
    "JeasunLok/ResNet-pytorch/issues/1",
    "training images are normalised, and held-out ones are not",
    "eval_mismatch",
    layers="input",
    needs_check=True,
)
def eval_not_normalised(watch, fixed=False):
    """Held-out error, taken after each epoch."""
    model, mean, std = cnn(), X.mean(), X.std()
    watch(model)
    optimizer = sgd(model, 0.02)
    for _ in range(8):
        model.train()
        for x, y in loader((X - mean) / std, Y):
            update(optimizer, F.cross_entropy(model(x), y))
        held_out = error(model, (XV - mean) / std if fixed else XV)
    return held_out


class Denoiser(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.time, self.input, self.output = (
            mlp(16, width, width, act=nn.SiLU),
            nn.Linear(64, width),
            nn.Linear(width, 64),
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), *mlp(width, width, width, act=nn.SiLU)) for _ in range(2)
        )

    def forward(self, x, times):
        angles = times[:, None] / 4 * 0.45 ** torch.arange(8)
        x = self.input(x) + self.time(torch.cat([angles.sin(), angles.cos()], 1))
        for block in self.blocks:
            x = x + block(x)
        return self.output(x)


class Diffusion:
    """A linear schedule of noise, over digits scaled to lie between -1 and 1."""

    def __init__(self, steps):
        kept = (1 - torch.linspace(1e-4, 0.02, steps)).cumprod(0)[:, None]
        self.signal, self.noise = kept.sqrt(), (1 - kept).sqrt()

    def loss(self, model, digits, predicts="velocity"):
        x, times, noise = 2 * digits - 1, torch.randint(len(self.signal), (len(digits),)), torch.randn_like(digits)
        a, b = self.signal[times], self.noise[times]
        return F.mse_loss(model(a * x + b * noise, times), a * noise - b * x if predicts == "velocity" else noise)

    @torch.no_grad()
    def sample(self, model, count):
        x, times = torch.randn(count, 64), torch.linspace(len(self.signal) - 1, 0, 25).long()
        for now, then in times.unfold(0, 2, 1):
            a, b, velocity = self.signal[now], self.noise[now], model(x, now.expand(count))
            x = self.signal[then] * (a * x - b * velocity) + self.noise[then] * (b * x + a * velocity)
        return (x + 1) / 2


@bug("IDEALLab/EngiOpt/pull/67", "250 steps of a schedule meant for 1,000 never reach pure noise")
def schedule_stops_short(watch, fixed=False):
    """How far the samples' mean pixels are from the data's."""
    model, diffusion = Denoiser(), Diffusion(1000 if fixed else 250)
    watch(model)
    optimizer = adamw(model, 2e-3)
    for _ in range(1000):
        update(optimizer, diffusion.loss(model, batch(64)[0]))
    return (diffusion.sample(model, 1000).mean(0) - X.mean(0)).abs().mean()


@bug("huggingface/diffusers/pull/1455", "a model that predicts the velocity is fine-tuned against the noise")
def wrong_prediction_type(watch, fixed=False):
    """Held-out error in the velocity, which is what the sampler expects."""
    model, diffusion = Denoiser(), Diffusion(1000)
    optimizer = adamw(model, 2e-3)
    for _ in range(500):
        update(optimizer, diffusion.loss(model, batch(64)[0]))
    model.zero_grad()
    watch(model)
    optimizer, threes = adamw(model, 2e-4), (X[Y == 3], Y[Y == 3])
    for _ in range(400):
        update(optimizer, diffusion.loss(model, batch(32, *threes)[0], "velocity" if fixed else "noise"))
    return diffusion.loss(model, XV[YV == 3].repeat(8, 1)).item()
