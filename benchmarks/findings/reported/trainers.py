"""Training under the transformers Trainer and under Lightning, with hooklog's callback."""

import tempfile

import torch
import transformers
from torch.utils.data import DataLoader, TensorDataset


def run_trainer(watch, model, examples, collator=None, held_out=None, **options):
    settings = {"max_steps": 200, "learning_rate": 1e-3, "per_device_train_batch_size": 8, "logging_steps": 10}
    settings |= {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, seed=torch.initial_seed(), **settings | options)
        callbacks = [watch.callback("transformers")]
        trainer = transformers.Trainer(model, arguments, collator, examples, held_out, callbacks=callbacks)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def lightning_module(net, loss, configure_optimizers):
    """`loss` takes a batch's tensors, and `configure_optimizers` the module."""
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.lr = net, 1e-3

        def training_step(self, batch):
            return loss(*batch)

        def validation_step(self, batch):
            self.log("val_loss", loss(*batch))

        def configure_optimizers(self):
            return configure_optimizers(self)

    return Module()


def lightning_trainer(watch, callbacks=(), **options):
    import lightning

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return lightning.Trainer(callbacks=[watch.callback("lightning"), *callbacks], **quiet, **options)


def loader(*tensors, size=32, shuffle=True):
    return DataLoader(TensorDataset(*tensors), size, shuffle=shuffle)
