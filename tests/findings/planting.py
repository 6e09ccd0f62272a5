"""A small network on the digits, and ways to break it."""

from collections import OrderedDict
from functools import cache

import torch
from sklearn.datasets import load_digits
from support import here
from torch import nn
from torch.nn import functional

import hooklog


class Apply(nn.Module):
    def __init__(self):
        super().__init__()
        self.function = torch.clone

    def forward(self, x):
        return self.function(x)


def network(activation=nn.ReLU):
    return nn.Sequential(
        OrderedDict(
            fc1=nn.Linear(64, 48),
            act1=activation(),
            fc2=nn.Linear(48, 48),
            act2=activation(),
            custom=Apply(),
            fc3=nn.Linear(48, 48),
            act3=activation(),
            head=nn.Linear(48, 10),
        )
    )


@cache
def digits(device):
    data = load_digits()
    return torch.tensor(data.data, dtype=torch.float32, device=device) / 16, torch.tensor(data.target, device=device)


class Training:
    """Steps are numbered as hooklog numbers them, so `until(30)` stops just before step 30."""

    def __init__(self, folder, model=None, *, rate=1e-3, scaler=None, parameters=None, **options):
        self.model = network() if model is None else model
        self.optimizer = torch.optim.Adam(parameters or self.model.parameters(), rate)
        self.scaler, self.step = scaler, 0
        self.loss = functional.cross_entropy
        self.preprocess = torch.clone
        self.watcher = hooklog.watch(self.model, folder, **{"every": 10, "strict": True, **options})

    def until(self, end):
        images, labels = digits(device := here())
        while self.step < end:
            self.step += 1
            rows = torch.randint(len(images), (64,))
            self.inputs = self.preprocess(images[rows])
            self.model.zero_grad()
            with torch.autocast(device, torch.float16, enabled=self.scaler is not None):
                loss = self.loss(self.model(self.inputs), labels[rows])
            if self.scaler is None:
                loss.backward()
                self.optimizer.step()
            else:
                self.scaler.scale(loss).backward()
                self.scaler.step(self.optimizer)
                self.scaler.update()
        return self

    def found(self):
        self.watcher.flush()
        return [(finding.kind, finding.layer, finding.step) for finding in self.watcher.findings]

    def message(self):
        self.watcher.flush()
        (finding,) = self.watcher.findings
        return finding.message


def scale_gradient(layer, factor):
    def hook(module, inputs, output):
        output.register_hook(lambda gradient: gradient * factor)

    return layer.register_forward_hook(hook, prepend=True)


def kill(layer, units):
    layer.bias.data[:units] = -20


def root_at_zero(x):
    """Finite forward, NaN backward."""
    return x + (x - x).sqrt()
