"""A network whose outputs and gradients are dictated, sample by sample, so that a rule meets exactly one situation."""

from typing import NamedTuple

import pytest
import torch
from torch import nn

import hooklog

ROWS, STEPS_APART = 64, 50


def table(names, cases):
    """Parametrises a test with cases that are named by their keys."""
    return pytest.mark.parametrize(names, cases.values(), ids=cases)


class Shows(NamedTuple):
    """What one layer shows in one sample. A number stands for random values of that size, or of that norm."""

    output: object = 1.0
    gradient: object = 0.1
    weight_gradient: float = 0.1


class _Dictate(torch.autograd.Function):
    @staticmethod
    def forward(context, given, weight, output, gradients):
        context.gradients = gradients
        return output.clone()

    @staticmethod
    def backward(context, _):
        return *context.gradients, None, None


def _of_norm(norm, like):
    values = torch.randn(like.shape)
    return (norm if torch.is_tensor(norm) else values * (norm / values.norm())).to(like.dtype)


def _layer(kind):
    """Its class has this name, which may begin with a library's, and its forward is dictated."""
    library, _, kind = kind.rpartition(".")

    class Dictated(nn.Module):
        def forward(self, given, output, given_gradient, weight_gradient):
            gradients = _of_norm(given_gradient, given), _of_norm(weight_gradient, self.weight)
            return _Dictate.apply(given, self.weight, output, gradients)

    layer, weight = type(kind, (Dictated,), {"__module__": library})(), torch.randn(4, 4)
    layer.weight = nn.Parameter(weight) if kind in ("Linear", "LayerNorm", "LSTM", "GRU") else weight
    return layer


class Network(nn.Module):
    def __init__(self, kinds, frozen):
        super().__init__()
        self.names = list(kinds)
        for name, kind in kinds.items():
            self.add_module(name, _layer(kind).requires_grad_(name not in frozen))

    def forward(self):
        sample, loss = self.script
        x, gradient = torch.zeros(1), 0.0
        for name in self.names:
            shows = sample.get(name, Shows())
            output = shows.output if torch.is_tensor(shows.output) else shows.output * torch.randn(ROWS, 32)
            x, gradient = getattr(self, name)(x, output, gradient, shows.weight_gradient), shows.gradient
        return _Dictate.apply(x, None, torch.tensor(loss), (_of_norm(gradient, x), None))


def findings(folder, samples, frozen=(), steps_apart=STEPS_APART, losses=None, options=(), **kinds):
    """`samples` holds a `Shows` for each layer that is not ordinary. `kinds` gives each layer's class, in order."""
    model, step = Network(kinds, frozen), 0
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    with hooklog.watch(model, folder, step=lambda: step, **{"every": 1, "strict": True, **dict(options)}) as watcher:
        for at, sample in enumerate(samples):
            step = at * steps_apart
            optimizer.zero_grad()
            model.script = sample, losses[at] if losses else 1.0 + 0.01 * at
            model().backward()
            optimizer.step()
    return watcher.findings


def found(*arguments, **options):
    return [(finding.kind, finding.layer, finding.step) for finding in findings(*arguments, **options)]


def off(share, firing=0.5, units=100, rows=ROWS, first=0):
    """A rectifier's output: this share of units is off, from the `first` on, and the others fire so often."""
    values = (torch.arange(rows)[:, None] < max(1, round(firing * rows))) * (0.5 + torch.rand(rows, units))
    values[:, : round(share * units)] = 0
    return values.roll(first, 1)


def at_ends(share, zeros=0.0, count=2000):
    """A tanh's output, with this share of values at its ends and that share at 0."""
    values = 0.1 + 0.8 * torch.rand(count)
    values[: round(share * count)] = 1
    values[count - round(zeros * count) :] = 0
    return (values * torch.randn(count).sign())[torch.randperm(count)].view(-1, 4)
