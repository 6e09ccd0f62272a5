"""Fit on two processes under Lightning's strategies. Run with their names; each writes to a folder of its name."""

import sys
import warnings
from contextlib import nullcontext

import pytorch_lightning as pl
import syncs
import torch
from ranks import DATA, DEVICE, OPTIONS, build, sharded
from support import sgd
from torch.utils.data import DataLoader

import hooklog
from hooklog.lightning import HookLogCallback

warnings.simplefilter("error", hooklog.HookLogWarning)


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        for name, layer in build().named_children():
            self.add_module(name, layer)

    def __getitem__(self, index):
        return list(self.children())[index]

    def configure_model(self):
        if getattr(self, "device_mesh", None) is not None:
            sharded(self, self.device_mesh["data_parallel"])

    def on_fit_start(self):
        """Lightning has DDP broadcast the weights on a side stream, and never waits for that stream."""
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    def forward(self, batch):
        for layer in self.children():
            batch = layer(batch)
        return batch

    def training_step(self, batch):
        return self(batch).square().mean()

    def train_dataloader(self):
        return DataLoader([batch.chunk(2)[self.global_rank] for batch in DATA.flatten(0, 1)], batch_size=None)

    def configure_optimizers(self):
        return sgd(self, 0.01)


def fit(strategy):
    special = {
        "model_parallel": lambda: pl.strategies.ModelParallelStrategy(2, 1),
        "ddp": lambda: pl.strategies.DDPStrategy(process_group_backend="gloo"),
    }
    pl.Trainer(
        accelerator=DEVICE,
        devices=2,
        strategy=special[strategy]() if strategy in special else strategy,
        logger=pl.loggers.TensorBoardLogger(strategy, name="", version=""),
        callbacks=[HookLogCallback(include=["*", pl.LightningModule], **OPTIONS)],
        max_epochs=1,
        use_distributed_sampler=False,
        accumulate_grad_batches=2,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module())


if __name__ == "__main__":
    with syncs.none_from_hooklog() if DEVICE == "cuda" else nullcontext():
        for name in sys.argv[1:]:
            fit(name)
