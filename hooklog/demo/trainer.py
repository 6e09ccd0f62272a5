"""The demo under Lightning's Trainer."""

from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import functional
from torch.optim import Optimizer

from hooklog.demo.network import Network
from hooklog.demo.task import Task
from hooklog.lightning import HookLogCallback
from hooklog.schema.documents import Finding

if TYPE_CHECKING:
    import pytorch_lightning as lightning
else:
    try:
        import pytorch_lightning as lightning
    except ImportError:
        import lightning.pytorch as lightning


class Classifier(Network, lightning.LightningModule):
    """The demo's network as a LightningModule."""

    task: Task

    def training_step(self, batch: tuple[Tensor, Tensor], index: int) -> Tensor:
        self.task.plant_fault_before(index)
        images, labels = batch
        loss = functional.cross_entropy(self(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> Optimizer:
        return self.task.optimizer()

    def optimizer_zero_grad(self, *_: Any, **__: Any) -> None:
        # Also those of a layer that the optimizer does not hold.
        self.zero_grad()


def train(task: Task) -> list[Finding]:
    classifier = task.build(Classifier)
    classifier.task = task
    callback = HookLogCallback(**task.options)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        log_every_n_steps=task.every,
        logger=lightning.loggers.TensorBoardLogger(task.folder, name="", version="", default_hp_metric=False),
        callbacks=[callback, lightning.callbacks.TQDMProgressBar()],
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(classifier, task)
    return [] if callback.watcher is None else callback.watcher.findings
