"""Real training that turns NaN, and goes back to a checkpoint from before that."""

import copy
import math

import torch
from torch import nn

import hooklog


class Training:
    def __init__(self, folder, **options):
        torch.manual_seed(0)
        self.folder, self.options = folder, {"every": 1, "strict": True, **options}
        self.model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.step = 0
        self.watcher = hooklog.watch(self.model, folder, **self.options)

    def until(self, end, nan_at=None):
        for self.step in range(self.step, end):  # noqa: B020
            self.optimizer.zero_grad()
            batch = torch.randn(32, 4) * (math.nan if self.step == nan_at else 1)
            (self.model(batch) - 1).square().mean().backward()
            self.optimizer.step()
        self.step = end
        return self

    def save(self):
        self.watcher.flush()
        self.saved = copy.deepcopy(self.model.state_dict()), self.watcher.state_dict()
        return self

    def resume(self, new_watcher=True, folder=None):
        weights, state = self.saved
        self.model.load_state_dict(weights)
        if new_watcher:
            self.watcher.close()
            self.watcher = hooklog.watch(self.model, folder or self.folder, **self.options)
        self.watcher.load_state_dict(state)
        self.step = state["step"]
        return self

    def close(self):
        self.watcher.close()
        return hooklog.read(self.watcher.log_dir)


def found(findings):
    return [(finding.kind, finding.step) for finding in findings]
