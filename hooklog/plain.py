"""`watch`: the adapter for a plain training loop."""

import numbers
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hooklog.config import ConfigSource, checks, refuse_unknown, resolve
from hooklog.core.steps.numbering import StepEnd, Steps
from hooklog.errors import ConfigError
from hooklog.sinks.tensorboard import check_log_dir
from hooklog.watcher import Watcher, is_enabled


def watch(
    model: nn.Module,
    writer: Any = None,
    *,
    optimizer: Any = None,
    scaler: Any = None,
    step: int | Callable[[], int] = 0,
    manual_step: bool = False,
    config: ConfigSource = None,
    log_dir: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Watcher:
    """Stream `model`'s activation histograms and gradient norms to TensorBoard while it trains.

    Args:
        writer: A `SummaryWriter`, which is borrowed and never closed, or a folder or URL. By default a new
            folder under `runs/`.
        optimizer: One or a list. The first one's updates number the steps. By default they are found.
        scaler: The `GradScaler`. By default it is found.
        step: The number of the next step, or a function that returns your own counter.
        manual_step: No optimizer ends a step: you call `watcher.step()`.
        config: A `hooklog.Config`, a mapping, or the path of a YAML file.
        log_dir: A folder or URL, in place of `writer`, as the callbacks take it.
        **options: Fields of `hooklog.Config`. They win over `config`.

    Raises:
        ConfigError: A setting cannot work. No hook has been attached.
    """
    refuse_unknown(options, also=("writer", "optimizer", "scaler", "step", "manual_step", "config", "log_dir"))
    settings = resolve(config, options)
    if not isinstance(model, nn.Module):
        raise checks.refuse("model", model, "a torch.nn.Module")
    check_log_dir(log_dir)
    if writer is not None and log_dir is not None:
        raise ConfigError("watch was given both writer and log_dir, and each says where to write. Leave one out.")
    optimizers = [] if optimizer is None else list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    if not all(hasattr(given, "param_groups") for given in optimizers):
        raise checks.refuse("optimizer", optimizer, "an optimizer or a list of them")
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise checks.refuse("scaler", scaler, "a torch.amp.GradScaler")
    by_hand = checks.flag("manual_step", manual_step)
    steps = Steps(StepEnd.USER if by_hand else StepEnd.OPTIMIZER, _first_step(step), step if callable(step) else None)
    if not is_enabled(settings):
        return Watcher(None)
    from hooklog.session import Session  # only now, since the core looks up private parts of torch

    active_scaler = scaler if scaler is not None and scaler.is_enabled() else None
    destination = writer if log_dir is None else log_dir
    return Watcher(Session(model, settings, destination, steps, optimizers, active_scaler), by_hand)


def _first_step(step: int | Callable[[], int]) -> int:
    if not callable(step):
        return int(checks.whole(0)("step", step))
    try:
        first = step()
    except NameError:
        return 0  # `lambda: step`, written above the loop that defines `step`
    if isinstance(first, bool) or not isinstance(first, numbers.Integral):
        raise checks.refuse(
            "What the step function returns", first, "an int (reading a tensor could wait for the device)"
        )
    return int(first)
