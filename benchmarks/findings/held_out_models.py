"""Models that only the held-out cases use."""

from collections import OrderedDict
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional


def funnel(activation=nn.ReLU):
    widths, layers = (64, 256, 128, 64, 32), []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), activation(), nn.Dropout(0.1)]
    return nn.Sequential(*layers, nn.Linear(32, 10))


def _convolution(inputs, outputs, **options):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, **options)
    return nn.Sequential(OrderedDict(conv=convolution, norm=nn.GroupNorm(4, outputs), act=nn.SiLU()))


class UNet(nn.Module):
    """Takes the noise out of an image."""

    def __init__(self):
        super().__init__()
        self.enter, self.down = _convolution(1, 16), _convolution(16, 32, stride=2)
        self.middle, self.up = _convolution(32, 32), nn.ConvTranspose2d(32, 16, 2, 2)
        self.merge, self.leave = _convolution(32, 16), nn.Conv2d(16, 1, 1)

    def forward(self, x):
        skip = self.enter((x + 0.3 * torch.randn_like(x)).view(-1, 1, 8, 8))
        return self.leave(self.merge(torch.cat([skip, self.up(self.middle(self.down(skip)))], 1))).flatten(1)


def separable():
    layers = OrderedDict(image=nn.Unflatten(1, (1, 8, 8)), stem=nn.Conv2d(1, 24, 3, padding=1))
    for index in (1, 2, 3):
        layers[f"depth{index}"] = nn.Conv2d(24, 24, 3, padding=1, groups=24)
        layers[f"point{index}"] = nn.Conv2d(24, 24, 1, bias=False)
        layers[f"norm{index}"], layers[f"act{index}"] = nn.BatchNorm2d(24), nn.ReLU6()
    return nn.Sequential(OrderedDict(**layers, flatten=nn.Flatten(), head=nn.Linear(24 * 64, 10)))


def dilated(activation=nn.ReLU, depth=4):
    layers = [nn.Unflatten(1, (2, 32))]
    for index in range(depth):
        spread = 2 ** (index % 4)
        layers += [nn.Conv1d(24 if index else 2, 24, 3, padding=spread, dilation=spread), activation()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(24 * 32, 10))


class Attending(nn.Module):
    """A two-way GRU over an image's rows, pooled by attention."""

    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Linear(8, 24), nn.GRU(24, 24, 2, batch_first=True, bidirectional=True)
        self.score, self.hidden = nn.Linear(48, 1), nn.Linear(48, 32)
        self.tanh, self.head = nn.Tanh(), nn.Linear(32, 10)

    def forward(self, x):
        states = self.gru(self.embed(x.view(-1, 8, 8)))[0]
        return self.head(self.tanh(self.hidden((self.score(states).softmax(1) * states).sum(1))))


class Translator(nn.Module):
    """PyTorch's whole Transformer. It reads an image's rows, and one query asks for the digit."""

    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Linear(8, 32), nn.Parameter(torch.randn(8, 32))
        self.query = nn.Parameter(torch.randn(1, 1, 32))
        self.core, self.head = nn.Transformer(32, 4, 2, 2, 64, batch_first=True), nn.Linear(32, 10)

    def forward(self, x):
        rows = self.embed(x.view(-1, 8, 8)) + self.positions
        return self.head(self.core(rows, self.query.expand(len(x), 1, 32))[:, 0])


def contrastive(model, inputs, _):
    """Two noisy views of an image should be nearest to each other."""
    first, second = (functional.normalize(model(inputs + 0.2 * torch.randn_like(inputs))) for _ in range(2))
    return functional.cross_entropy(first @ second.T / 0.1, torch.arange(len(inputs)))


def policy_gradient(model, inputs, targets):
    """A right guess is rewarded."""
    policy = torch.distributions.Categorical(logits=model(inputs))
    guesses = policy.sample()
    rewards = (guesses == targets).float()
    return -(policy.log_prob(guesses) * (rewards - rewards.mean())).mean() - 0.01 * policy.entropy().mean()
