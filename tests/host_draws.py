"""One seed gives other numbers on each kind of device. This gives a test the CPU's, wherever it runs."""

from functools import wraps

import torch
from torch import nn


def draw_on_the_host(monkeypatch, device):
    """Random data and initial weights are drawn on the host, and copied to the device. Dropout stays the device's."""
    for name in ("rand", "randn", "randint", "randperm"):
        monkeypatch.setattr(torch, name, _made_on_the_host(getattr(torch, name), device))
    for name in ("uniform_", "normal_", "kaiming_uniform_", "xavier_uniform_", "xavier_normal_"):
        monkeypatch.setattr(nn.init, name, _filled_on_the_host(getattr(nn.init, name)))


def _made_on_the_host(factory, default_device):
    @wraps(factory)
    def make(*arguments, device=default_device, requires_grad=False, **options):
        return factory(*arguments, **options, device="cpu").to(device).requires_grad_(requires_grad)

    return make


def _filled_on_the_host(initializer):
    @wraps(initializer)
    def fill(tensor, *arguments, **options):
        if tensor.is_cpu:  # torch's function modes call an initializer again, by its name
            return initializer(tensor, *arguments, **options)
        tensor.detach().copy_(initializer(torch.empty_like(tensor, device="cpu"), *arguments, **options))
        return tensor

    return fill
