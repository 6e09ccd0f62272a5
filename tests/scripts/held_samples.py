"""Scenarios in which rank 1 still holds a sample that rank 0 has handed over. Run under torchrun with a folder.

Each rank leaves its warnings and results in `<folder>/<scenario>.<rank>.json`.
"""

import json
import os
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from support import Logged
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import hooklog
from hooklog.publish import exchange

DEVICE = os.environ.get("HOOKLOG_TEST_DEVICE", "cpu")
exchange.WAIT_SECONDS, exchange.HELD_SECONDS = 3.0, 0.3


class Training:
    """On a device the copy holds a sample back. On a CPU, a second optimizer that steps only now and then does."""

    def __init__(self, folder):
        self.folder, self.step = folder, 0
        layers = nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 1)).to(DEVICE)
        self.model = DistributedDataParallel(layers)
        self.optimizers = [
            torch.optim.SGD(part.parameters(), 0.01) for part in (layers if DEVICE == "cpu" else [layers])
        ]
        self.watcher = hooklog.watch(self.model, folder, every=2, diagnose=False)

    def until(self, end):
        for step in range(self.step, end):
            self.model.zero_grad()
            self.model(torch.randn(8, 6, device=DEVICE)).sum().backward()
            for optimizer in self.optimizers[: 1 if step % 4 else None]:
                optimizer.step()
        self.step = end
        return self

    def on_disk(self):
        logged = Logged(self.folder)
        return {"samples": logged.steps(), "losses": list(logged["overview/loss"])}


def rank_0_flushes(training):
    if dist.get_rank() == 0:
        training.watcher.flush()
        return training.on_disk()


def rank_0_flushes_and_saves_for_long(training):
    on_disk = rank_0_flushes(training)
    if dist.get_rank() == 0:
        time.sleep(1.2 * exchange.WAIT_SECONDS)
    dist.barrier()
    return on_disk


def rank_0_flushes_and_all_configure(training):
    on_disk = rank_0_flushes(training)
    training.watcher.configure(every=4)
    return on_disk


def all_flush_and_rank_1_late(training):
    if dist.get_rank() == 0:
        training.watcher.flush()
    dist.barrier()
    if dist.get_rank() == 1:
        training.watcher.flush()
        return training.on_disk()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
    root, *names = sys.argv[1:]
    for name in names:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            training = Training(f"{root}/{name}")
            result = globals()[name](training.until(3))
            training.until(6).watcher.close()
        said = [str(warning.message) for warning in caught if warning.category is hooklog.HookLogWarning]
        Path(root, f"{name}.{dist.get_rank()}.json").write_text(json.dumps({"warnings": said, "result": result}))
        dist.barrier()
