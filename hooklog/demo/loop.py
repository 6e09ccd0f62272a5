"""The demo in a plain training loop."""

from torch.nn import functional
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from hooklog.demo.network import Network
from hooklog.demo.task import Task
from hooklog.plain import watch
from hooklog.schema.documents import Finding


def train(task: Task) -> list[Finding]:
    network = task.build(Network)
    optimizer = task.optimizer()
    with (
        SummaryWriter(task.folder) as writer,
        watch(network, writer, **task.options) as watcher,
        tqdm(task, desc="Training", unit="step") as progress,
    ):
        for step, (images, labels) in enumerate(progress):
            task.plant_fault_before(step)
            loss = functional.cross_entropy(network(images), labels)
            network.zero_grad()
            loss.backward()
            optimizer.step()
            if step % task.every == 0:
                writer.add_scalar("loss", loss.item(), step)
                progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    return watcher.findings
