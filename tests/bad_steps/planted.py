"""A small classification job whose batches can be spoilt at chosen steps."""

import contextlib
import copy
import math

import torch
from torch import nn
from torch.nn import functional

import hooklog

BAD = [3, 5, 10, 12]
STEP = 30


def network(norm=False):
    return nn.Sequential(
        nn.Linear(6, 16), nn.BatchNorm1d(16) if norm else nn.Identity(), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3)
    )


def with_nans(inputs, targets):
    inputs[BAD, 1] = math.nan


def with_huge_inputs(inputs, targets):
    """They are scaled up and given a wrong class, so that the model is sure of itself and wrong."""
    inputs[BAD, :3] = 30 * functional.one_hot((targets[BAD] + 1) % 3, 3).float()


def batch_of(step, spoil=None):
    inputs = torch.randn(16, 6, generator=torch.Generator().manual_seed(step), device="cpu")
    targets = inputs[:, :3].argmax(1)
    if spoil is not None:
        spoil(inputs, targets)
    return inputs, targets


class Job:
    """Its loader fills the same two tensors at every step. It notes each step's weights and outputs."""

    def __init__(self, device="cpu", model=None, loss=functional.cross_entropy, parts=1, scale=None, autocast=None):
        torch.manual_seed(0)
        self.model = self.forward = (model or network)().to(device)
        self.device, self.loss, self.parts, self.autocast = device, loss, parts, autocast
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.02)
        self.scaler = torch.amp.GradScaler(device, scale or 1.0, enabled=scale is not None)
        self.inputs = torch.zeros(16 // parts, 6, device=device)
        self.targets = torch.zeros(16 // parts, dtype=torch.long, device=device)
        self.before, self.outputs, self.errors = {}, {}, []

    def step(self, step, spoil=None):
        if spoil is not None:
            self.before[step] = copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))
        self.outputs[step] = []
        for inputs, targets in zip(*(whole.chunk(self.parts) for whole in batch_of(step, spoil))):
            self.inputs.copy_(inputs, non_blocking=True), self.targets.copy_(targets, non_blocking=True)
            with torch.autocast(self.device, self.autocast, self.autocast is not None):
                output = self.forward(self.inputs)
                loss = self.loss(output, self.targets) / self.parts
            self.outputs[step].append(output.detach().clone())
            self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def run(self, spoilt, steps=STEP + 6, catches=True):
        for step in range(steps):
            try:
                self.step(step, spoilt.get(step))
            except hooklog.BadStepError as error:
                if not catches:
                    raise
                self.errors.append(error)
        return self

    def watched(self, folder, spoilt, steps=STEP + 6, **options):
        with hooklog.watch(self.model, folder, strict=True, **options):
            self.run(spoilt, steps)
        return hooklog.read(folder)

    def model_before(self, step):
        model = copy.deepcopy(self.model)
        model.load_state_dict(self.before[step][0])
        return model


def same(one, other):
    """Bit for bit, through any containers."""
    with contextlib.suppress(AssertionError):
        torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True, check_device=False)
        return True
    return False


def kinds(findings):
    return [(found.kind, found.layer, found.step) for found in findings]
