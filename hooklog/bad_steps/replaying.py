"""`hooklog.replay`: run a saved forward pass again, and leave no trace of it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hooklog import lifetime
from hooklog.bad_steps import files, forward_state
from hooklog.bad_steps.arguments import UnsavedError, rebuilt
from hooklog.config import checks
from hooklog.core.capture.outputs import named_tensors
from hooklog.core.model.selection import unwrap, walk, wrappers
from hooklog.errors import BadStepError, RunError
from hooklog.schema.bad_steps import BadStep

_BY_HAND = "Load the file with torch.load, and call the model yourself."


def replay(
    model: nn.Module,
    bad_step: BadStep | BadStepError | str | os.PathLike[str] | dict[str, Any],
    micro_batch: int | None = None,
) -> Any:
    """Run a bad step's forward pass again, with the inputs, random state, autocast and modes that it had.

    The random state, the model's modes and its buffers are left as they were found.

    Args:
        bad_step: One of `hooklog.read(run).bad_steps`, a `BadStepError`, a file's path, or what `torch.load` gave.
        micro_batch: Which of the step's forward passes. By default the one with the worst example.

    Returns:
        What the model returns. Where the loop called the model's parts itself, what the last of them returns.

    Raises:
        RunError: The file cannot be read, or does not fit this model.
    """
    if not isinstance(model, nn.Module):
        raise checks.refuse("model", model, "a torch.nn.Module")
    batch = _chosen(_saved(bad_step), micro_batch)
    if not batch["is_whole"]:
        raise RunError(f"That forward pass was too large to be kept whole. {_BY_HAND}")
    own = set(map(id, unwrap(model).modules()))
    with ExitStack() as stack:
        for session, watched in lifetime.watched():
            if not own.isdisjoint(map(id, watched.modules())):
                stack.enter_context(session.stepper.unsampled())
        try:
            with buffers_kept(model):
                return run_calls(model, [batch, *batch["later_calls"]])
        except UnsavedError as error:
            raise RunError(f"That step cannot be replayed: {error}. {_BY_HAND}") from None


def _saved(bad_step: object) -> dict[str, Any]:
    if isinstance(bad_step, dict):
        return files.checked(bad_step, "That dict")
    path = bad_step.path if isinstance(bad_step, BadStep | BadStepError) else bad_step
    if path is None and isinstance(bad_step, BadStepError):
        raise RunError(f"The batch of step {bad_step.step} was not kept on this rank, so it cannot be replayed.")
    if not isinstance(path, str | os.PathLike):
        raise checks.refuse("bad_step", bad_step, "one of hooklog.read(run).bad_steps, a BadStepError or a path")
    return files.load(os.fspath(path))


def _chosen(saved: Mapping[str, Any], number: int | None) -> Mapping[str, Any]:
    batches: Sequence[Mapping[str, Any]] = saved["micro_batches"]
    if number is None:
        worst = next(iter(saved["examples"]), 0)
        return next((one for one in batches if worst < one["first_example"] + one["size"]), batches[0])
    if isinstance(number, bool) or not isinstance(number, int) or not 0 <= number < len(batches):
        raise checks.refuse("micro_batch", number, f"an int from 0 to {len(batches) - 1}")
    return batches[number]


@contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    buffers = forward_state.SavedBuffers()
    buffers.save(model.modules())
    try:
        yield
    finally:
        buffers.restore(model.modules())


def run_calls(model: nn.Module, calls: Sequence[Mapping[str, Any]], unwraps: bool = False) -> Any:
    """With `unwraps`, no part is called through its compiled wrapper."""
    inner, outputs = unwrap(model), list[Any]()
    device = next((parameter.device for parameter in inner.parameters()), torch.device("cpu"))
    for call in calls:
        part = _part_of(model, call["module"])
        with forward_state.as_at(call, inner, device):
            tensors = _placed(call["tensors"], device)
            args, kwargs = rebuilt(
                (call["args"], call["kwargs"]),
                lambda saved: tensors[id(saved)],  # noqa: B023
                lambda link: named_tensors(outputs[link["call"]])[0][link["place"]][1],
            )
            outputs.append((unwrap(part) if unwraps else part)(*args, **kwargs))
    return outputs[-1]


def _placed(tensors: Sequence[Mapping[str, Any]], device: torch.device) -> dict[int, Tensor]:
    """Copies, since a model may change its input. What lay on the host beside a device's, such as lengths, stays."""
    were_all_on_the_host = all(one["device"] == "cpu" for one in tensors)
    placed = {}
    for one in tensors:
        values, moves = one["values"], were_all_on_the_host or one["device"] != "cpu"
        copy = values.to(device if moves else "cpu", non_blocking=values.is_cpu, copy=True)
        # A leaf could not be changed in place, as an earlier layer's output can.
        placed[id(values)] = copy.requires_grad_().clone() if one["requires_grad"] else copy
    return placed


def _part_of(model: nn.Module, name: str) -> nn.Module:
    """With its compiled wrapper. DDP's is left off, since it would wait for the other ranks."""
    if not name:
        chain = list(wrappers(model))
        shared = [at for at, one in enumerate(chain) if isinstance(one, nn.parallel.DistributedDataParallel)]
        return chain[shared[-1] + 1] if shared else model
    named = {path: (module, parent) for path, module, parent, _ in walk(unwrap(model))}
    if name not in named:
        raise RunError(f"That step called the module {name!r}, and this model has none. Pass the one that was watched.")
    module, parent = named[name]
    return next((child for child in named[parent][0].children() if unwrap(child) is module), module)
