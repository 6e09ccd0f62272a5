"""The tools that are compared. Each is a context manager around a model, and gives what ends a timed step."""

import os
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

from torch import nn
from torch.utils.tensorboard import SummaryWriter

import hooklog
from hooklog.core.reduce import kernels
from hooklog.sinks import histograms


@contextmanager
def unwatched(model, folder):
    yield lambda: None


def hook_layers(model, on_output, on_gradient):
    """Ordinary hooks on the layers that hooklog records."""

    def after(name, _, __, output):
        output = output[0] if isinstance(output, tuple) else output
        on_output(name, output.detach())
        if output.requires_grad:
            output.register_hook(partial(on_gradient, name))

    in_lists = {member for module in model.modules() if isinstance(module, nn.ModuleList) for member in module}
    for name, module in model.named_modules():
        if module in in_lists or not (any(module.children()) or isinstance(module, nn.Dropout)):
            module.register_forward_hook(partial(after, name))


@contextmanager
def read_once(model, folder):
    def read(_, tensor):
        tensor.sum()

    hook_layers(model, read, read)
    yield lambda: [parameter.grad.sum() for parameter in model.parameters()]


@contextmanager
def by_hand(model, folder):
    step = 0

    def finish():
        nonlocal step
        for name, parameter in model.named_parameters():
            writer.add_scalar(f"grad_norm/{name}", parameter.grad.norm().item(), step)
        writer.flush()
        step += 1

    with SummaryWriter(folder) as writer:
        hook_layers(
            model,
            lambda name, output: writer.add_histogram(f"activations/{name}", output, step),
            lambda name, gradient: writer.add_scalar(f"grad_output_norm/{name}", gradient.norm().item(), step),
        )
        yield finish


@contextmanager
def watched(model, folder, **options):
    with hooklog.watch(model, folder, strict=True, **options) as watcher:
        yield watcher.flush


@contextmanager
def borrowing(model, folder):
    with SummaryWriter(folder) as writer, watched(model, writer, every=1) as flush:
        yield flush


@contextmanager
def without_kernels(model, folder):
    """A watcher keeps the reader that it began with. Histograms are switched for this copy's turn alone."""

    def finish():
        flush()
        turn.close()

    with ExitStack() as stack, ExitStack() as turn:
        with mock.patch.object(kernels, "reader", kernels.no_reader):
            flush = stack.enter_context(watched(model, folder, every=1))
        numpy_alone = partial(mock.patch.object, histograms, "USES_KERNEL", False)
        model.register_forward_pre_hook(lambda *_: turn.enter_context(numpy_alone()) or None)
        yield finish


@contextmanager
def torchinstruments(model, folder):
    import torchinstruments as peer

    peer.inject_observer(model, output_dir=folder, sampler=peer.EveryNForwardsSampler(1))
    yield lambda: None
    peer.remove_observer(model)


@contextmanager
def wandb_hooks(model, folder):
    """No run is started, so nothing leaves this process and wandb's own writing is not counted."""
    os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false")
    import wandb
    from wandb.integration.torch.wandb_torch import TorchHistory

    logged = []
    with mock.patch.object(wandb, "run", SimpleNamespace(_log=lambda data, **_: logged.append(len(data)))):
        TorchHistory().add_log_gradients_hook(model, log_freq=1)
        yield lambda: None
    assert logged, "wandb's hooks logged nothing"


# Name: the tool, and what it records.
TOOLS = {
    "unwatched": (unwatched, ""),
    "control": (unwatched, "nothing: a second unwatched copy shows the noise"),
    "limit": (read_once, "nothing: it sums each output, output gradient and parameter gradient once"),
    "hooklog": (partial(watched, every=1), "histogram, 5 statistics, dead units, both gradient norms, findings"),
    "hooklog, borrowed writer": (borrowing, "the same, through a SummaryWriter"),
    "hooklog, every other step": (partial(watched, every=2), "the same, with hooks put on and taken off"),
    "hooklog, no C kernels": (without_kernels, "the same, as installed with no compiler"),
    "flight recorder": (partial(watched, every=10**9, flight_recorder=50), "norms of outputs and their gradients"),
}
BY_HAND = {"hooks + add_histogram": (by_hand, "histogram, both gradient norms")}
PEERS = {
    "wandb's hooks": (wandb_hooks, "histograms of parameter gradients, not written; no activations"),
    "torchinstruments": (torchinstruments, "histograms and statistics of all modules' outputs and their gradients"),
}
