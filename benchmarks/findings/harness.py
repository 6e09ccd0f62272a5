"""Train one case under `hooklog.watch`, and judge its findings."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import torch
from torch import nn

import hooklog


@dataclass
class Job:
    """A model and how it trains. A fault may change any of it between two steps."""

    model: nn.Module
    batch: Callable
    loss: Callable
    """Takes the model, the inputs and the targets."""
    optimizer: torch.optim.Optimizer
    autocast: torch.dtype | None = None
    scaler: torch.amp.GradScaler | None = None
    schedule: torch.optim.lr_scheduler.LRScheduler | None = None
    clip: float | None = None
    before_step: Callable = lambda: None

    def step(self):
        self.before_step()
        self.model.zero_grad()
        with torch.autocast("cpu", self.autocast, enabled=self.autocast is not None):
            loss = self.loss(self.model, *self.batch())
        if self.scaler is None:
            loss.backward()
            if self.clip:
                nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
            self.optimizer.step()
        else:
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        if self.schedule is not None:
            self.schedule.step()
        return loss.item()


@dataclass
class Fault:
    kind: str
    name: str
    job: Callable[[], Job]
    plant: Callable[[Job], object] | None
    """None where the job is faulty as built."""
    layer: str
    """The layer to name. Where the fault is planted in many at once, globs of those, separated by spaces."""
    at: int = 0
    every: int = 10
    options: dict = field(default_factory=dict)


@dataclass
class Healthy:
    name: str
    job: Callable[[], Job]
    steps: int
    every: int
    options: dict = field(default_factory=dict)
    downloads: bool = False


@dataclass
class Outcome:
    is_right: bool
    findings: list
    losses: list

    @property
    def extra(self):
        return max(0, len(self.findings) - 1)


FLIGHT = {"flight_recorder": 20}


def run_fault(case, seed):
    """Right means: the first finding has the kind and layer, and is out by the second sample from the fault on."""
    torch.manual_seed(seed)
    job, losses = case.job(), []
    deadline = (-(-case.at // case.every) + 1) * case.every
    with tempfile.TemporaryDirectory() as folder:
        if case.plant is not None and not case.at:
            _plant(case, job)
        with hooklog.watch(job.model, folder, every=case.every, strict=True, **case.options) as watcher:
            # Training goes on past the deadline, to count findings that only repeat the cause.
            for step in range(deadline + 4 * case.every + 1):
                if case.plant is not None and step == case.at > 0:
                    _plant(case, job)
                losses.append(job.step())
                if step == deadline:
                    watcher.flush()
                    in_time = watcher.findings[:1]
    is_right = any(
        found.kind == case.kind and found.step >= case.at and fnmatchcase(found.layer, pattern)
        for found in in_time
        for pattern in case.layer.split()
    )
    return Outcome(is_right, watcher.findings, losses)


def run_healthy(case, seed):
    torch.manual_seed(seed)
    job = case.job()
    with (
        tempfile.TemporaryDirectory() as folder,
        hooklog.watch(job.model, folder, every=case.every, strict=True, **case.options) as watcher,
    ):
        losses = [job.step() for _ in range(case.steps)]
    return Outcome(not watcher.findings, watcher.findings, losses)


def _plant(case, job):
    with torch.no_grad():
        case.plant(job)
