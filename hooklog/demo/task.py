"""What the plain loop and the Trainer share: the data, the settings and the moment of the fault."""

from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from sklearn.datasets import load_digits
from torch import Tensor

from hooklog.demo.faults import FAULTS
from hooklog.demo.network import Network

_BATCH = 64
_HELD_OUT = 300

AnyNetwork = TypeVar("AnyNetwork", bound=Network)


class Task:
    """The demo's data, network and fault, which the plain loop and the Trainer share."""

    network: Network

    def __init__(self, steps: int, fault: str | None, folder: str) -> None:
        self.steps, self.folder = steps, folder
        self.every = max(1, min(10, steps // 20))
        self.fault = None if fault is None else FAULTS[fault]
        self.fault_step = steps // 2
        self.options: dict[str, Any] = {"every": self.every}
        if fault == "nonfinite":
            # Between two samples, which is where the flight recorder helps.
            self.fault_step += self.every // 3
            self.options["flight_recorder"] = 20

        digits = load_digits()
        order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
        images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 16
        self._images, self._labels = images - images.mean(), torch.tensor(digits.target, dtype=torch.long)[order]

    def build(self, kind: type[AnyNetwork]) -> AnyNetwork:
        torch.manual_seed(0)
        network = self.network = kind()
        return network

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.network.parameters(), lr=1e-3)

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        """One batch for each step."""
        generator = torch.Generator().manual_seed(0)
        for _ in range(self.steps):
            chosen = torch.randint(_HELD_OUT, len(self._labels), (_BATCH,), generator=generator)
            yield self._images[chosen], self._labels[chosen]

    def plant_fault_before(self, step: int) -> None:
        if self.fault is not None and step == self.fault_step:
            with torch.no_grad():
                self.fault.plant(self.network)

    def accuracy(self) -> float:
        with torch.no_grad():
            guesses = self.network(self._images[:_HELD_OUT]).argmax(1)
        return float((guesses == self._labels[:_HELD_OUT]).float().mean())
