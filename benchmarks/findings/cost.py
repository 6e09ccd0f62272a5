"""Time the rules on stacks of Linear and Tanh layers. Run: python -m benchmarks.findings.cost"""

import logging
import statistics
import tempfile
import time
from unittest import mock

import torch
from torch import nn

import hooklog
from hooklog.findings.diagnoser import Diagnoser
from hooklog.findings.flight import FlightLog

STEPS = 16


def stack(layers, is_healthy):
    """As PyTorch initialises it, its gradient vanishes, and the rules have a symptom to follow in every sample."""
    model = nn.Sequential(*(layer for _ in range(layers // 2) for layer in (nn.Linear(64, 64), nn.Tanh())))
    for linear in model[::2] if is_healthy else ():
        nn.init.orthogonal_(linear.weight)
        nn.init.zeros_(linear.bias)
    return model


def timed(owner, name, seconds):
    method = getattr(owner, name)

    def wrapper(*arguments):
        started = time.thread_time()
        result = method(*arguments)
        seconds.append(time.thread_time() - started)
        return result

    return mock.patch.object(owner, name, wrapper)


def measure(layers, is_healthy):
    torch.manual_seed(0)
    model, samples, steps = stack(layers, is_healthy), [], []
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with (
        tempfile.TemporaryDirectory() as folder,
        timed(Diagnoser, "examine", samples),
        timed(FlightLog, "add", steps),
        hooklog.watch(model, folder, every=1, flight_recorder=20, strict=True) as watcher,
    ):
        for _ in range(STEPS):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(torch.randn(32, 64)), torch.randn(32, 64)).backward()
            optimizer.step()
            watcher.flush()
    per_sample, per_step = (1e6 * statistics.median(seconds) / layers for seconds in (samples, steps))
    kinds = ", ".join(finding.kind for finding in watcher.findings) or "none"
    print(f"| {layers:,} | {kinds} | {per_sample:.1f} | {per_step:.2f} |", flush=True)


def main():
    torch.set_num_threads(1)
    logging.getLogger("hooklog").setLevel(logging.ERROR)
    print("| layers | findings | rules, µs per layer and sample | flight recorder's checks, µs per layer and step |")
    for is_healthy in (True, False):
        for layers in (200, 2000):
            measure(layers, is_healthy)


if __name__ == "__main__":
    main()
