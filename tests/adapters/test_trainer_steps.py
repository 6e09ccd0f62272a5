"""Which of a Trainer's steps the callbacks take, under a tuner, on another release and at any logging interval."""

import pytest
import pytorch_lightning as pl
import torch
import transformers as hf
from accelerate.state import AcceleratorState
from support import Logged, assert_same_figures, mlp, sgd, warns_once
from torch import nn
from torch.utils.data import DataLoader

import hooklog.lightning
import hooklog.transformers

pytestmark = pytest.mark.filterwarnings("ignore:.*(workers|LeafSpec|loss curve|not enough points)")
DATA = torch.randn(48, 6, generator=torch.Generator().manual_seed(0))


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.lr, self.batch_size = mlp(), 0.01, 4

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return sgd(self, self.lr)

    def train_dataloader(self):
        return DataLoader(DATA, self.batch_size)


def fit(*callbacks, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = pl.Trainer(callbacks=list(callbacks), logger=False, accelerator="cpu", **quiet, **options)
    trainer.fit(Module())
    return trainer


class LaterRateFinder(pl.callbacks.LearningRateFinder):
    def __init__(self):
        super().__init__(max_lr=1e9, num_training_steps=10, early_stop_threshold=None, update_attr=False)

    def on_fit_start(self, *_):
        pass

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.lr_find(trainer, module)


class LaterSizeFinder(pl.callbacks.BatchSizeFinder):
    def __init__(self):
        super().__init__(max_trials=2)

    def on_fit_start(self, *_):
        pass

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.scale_batch_size(trainer, module)


class Witness(pl.Callback):
    """A tuner takes it away too, so it has the loss of each real step, on the axis of `self.log`."""

    def __init__(self):
        self.losses = {}

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.losses[trainer.fit_loop.epoch_loop._batches_that_stepped] = outputs["loss"].item()


@pytest.mark.parametrize("finder", [LaterRateFinder, LaterSizeFinder])
def test_a_tuners_trials_in_the_middle_of_a_fit_leave_nothing(folder, finder):
    callback, witness = hooklog.lightning.HookLogCallback(log_dir=folder, strict=True), Witness()
    fit(callback, finder(), witness, max_epochs=3, log_every_n_steps=4)
    logged, steps = Logged(folder), max(witness.losses) + 1
    assert steps > 12 and logged["overview/loss"] == pytest.approx(witness.losses)
    assert logged.steps() == [0, *range(3, steps, 4)] and not callback.watcher.findings
    assert callback.state_dict()["step"] == steps - 1


@pytest.mark.parametrize("name", ["_should_accumulate", "_batches_that_stepped"])
def test_a_release_of_lightning_that_drops_a_private_name(tmp_path, name):
    class Without:
        """Lightning itself still needs the name, so it is hidden from the callback alone."""

        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, wanted):
            if wanted == name:
                raise AttributeError(wanted)
            found = getattr(self.inner, wanted)
            return Without(found) if wanted.endswith("_loop") else found

    class Callback(hooklog.lightning.HookLogCallback):
        def on_train_start(self, trainer, *rest):
            super().on_train_start(Without(trainer), *rest)

        def on_train_batch_start(self, trainer, *rest):
            super().on_train_batch_start(Without(trainer), *rest)

        def on_train_batch_end(self, trainer, *rest):
            super().on_train_batch_end(Without(trainer), *rest)

    options = {"max_epochs": 2, "accumulate_grad_batches": 5, "log_every_n_steps": 1}
    fit(hooklog.lightning.HookLogCallback(log_dir=tmp_path / "whole"), **options)
    with warns_once(name):
        fit(Callback(log_dir=tmp_path / "without"), **options)
    assert_same_figures(Logged(tmp_path / "without"), Logged(tmp_path / "whole"))


class Regressor(nn.Linear):
    def forward(self, batch):
        return {"loss": super().forward(batch).square().mean()}


@pytest.mark.parametrize(
    ("interval", "options", "expected"),
    [
        (500, {}, [1, 50, 100]),
        (70, {}, [1, 35, 70, 105]),
        (47, {}, [1, 47, 94]),
        (53, {}, [1, 50, 53, 100, 106]),
        (106, {}, [1, 50, 100, 106]),
        (53, {"start": 60}, [100, 106]),
        (53, {"min_seconds": 1e-9}, [1, 53, 106]),
        (53, {"every": 40}, [1, 40, 80]),
    ],
)
def test_every_step_that_transformers_logs_is_sampled_and_a_short_run_has_more(folder, interval, options, expected):
    arguments = hf.TrainingArguments(
        "out", max_steps=107, logging_steps=interval, report_to="none", save_strategy="no", use_cpu=True
    )
    callback = hooklog.transformers.HookLogCallback(log_dir=folder, strict=True, diagnose=False, **options)
    try:
        hf.Trainer(
            Regressor(6, 1), arguments, train_dataset=[{"batch": row} for row in DATA], callbacks=[callback]
        ).train()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert Logged(folder).steps() == expected
