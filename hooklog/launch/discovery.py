"""Which of the modules in this process are the models that its optimizers train."""

import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from hooklog.core import internals
from hooklog.core.model.instances import instances_of
from hooklog.core.model.selection import unwrap

_NAMES_A_COPY = re.compile(r"(^|_)(ema|swa|teacher|target|ref|reference|momentum|shadow|old)\d*(_|$)", re.IGNORECASE)


@dataclass
class Found:
    """A model that an optimizer was found to train."""

    model: nn.Module
    trained: set[int]
    """The ids of its parameters that an optimizer updates."""
    copies: list[str] = field(default_factory=list)
    """The names of teachers, averages and target networks inside it."""


def trained_by(optimizer: Any) -> dict[int, Tensor]:
    held = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return {id(parameter): parameter for parameter in held if parameter.requires_grad}


def parameters_in(module: nn.Module) -> dict[int, Tensor]:
    """Not by `parameters()`, which a module may override, and which fails on one that is half built."""
    return {
        id(parameter): parameter
        for inner in _modules_in(module)
        for parameter in list(internals.parameters_of(inner).values())
        if parameter is not None
    }


def find_models(optimizers: Sequence[Any], taken: set[int]) -> list[Found]:
    """A parameter does not know its module, so every object is looked at. `taken` are parameters already watched."""
    modules = [module for module in instances_of(nn.Module) if "_modules" in vars(module)]
    inner = {id(child) for module in modules for child in _children(module).values()}
    roots = [module for module in modules if id(module) not in inner]
    held = [trained_by(optimizer) for optimizer in optimizers]
    order = {key: index for index, key in enumerate(key for group in held for key in group)}
    outlines = [_outline(group) for group in held]
    candidates = [
        _without_copies(unwrap(root), set(order), outlines)
        for root in roots
        if not order.keys().isdisjoint(parameters_in(root))
    ]
    # Several modules may hold one model: a loss, a wrapper, the network that its trunk was cut from.
    candidates.sort(key=lambda found: (-len(found.trained), _size(found.model)))
    models, taken = [], set(taken)
    for found in candidates:
        if found.trained - taken:
            models.append(found)
            taken |= found.trained
    # Every rank must come to the same order.
    return sorted(models, key=lambda found: min(order[key] for key in found.trained))


def in_trainer(model: nn.Module, optimizers: Sequence[Any]) -> Found:
    """A Trainer names its model, so only the copies inside it are left to find."""
    held = [trained_by(optimizer) for optimizer in optimizers]
    trained = {key for group in held for key in group}
    if trained.isdisjoint(parameters_in(model)):
        return Found(model, set(parameters_in(model)))  # the optimizers hold master weights
    found = _without_copies(unwrap(model), trained, [_outline(group) for group in held])
    # The wrappers tell how the ranks share the model.
    return replace(found, model=model) if found.model is unwrap(model) else found


def steps_taken(optimizer: Any) -> int:
    """The count in its state, which Adam and its kin have. Plain SGD keeps none."""
    entries = [*optimizer.state.values(), *optimizer.param_groups]
    counts = [entry["step"] for entry in entries if isinstance(entry, Mapping) and "step" in entry]
    numbers = (count.item() if isinstance(count, Tensor) and count.numel() == 1 else count for count in counts)
    return max(
        (int(number) for number in numbers if isinstance(number, int | float) and 0 <= number < math.inf), default=0
    )


def _without_copies(model: nn.Module, trained: set[int], outlines: list[list[Any]]) -> Found:
    copies = list(_copies_in(model, trained, outlines))
    rest = [child for name, child in _children(model).items() if name not in copies and parameters_in(child)]
    own = [parameter for parameter in internals.parameters_of(model).values() if parameter is not None]
    if len(rest) == 1 and not own and any("." not in name for name in copies):
        # It only holds a model beside its copy.
        return _without_copies(unwrap(rest[0]), trained, outlines)
    return Found(model, parameters_in(model).keys() & trained, copies)


def _copies_in(module: nn.Module, trained: set[int], outlines: list[list[Any]]) -> Iterator[str]:
    """A frozen trunk is part of the model. A copy is untrained too, but is named as one or shaped as the model."""
    if isinstance(module, nn.ModuleList | nn.Sequential):
        return
    for name, child in _children(module).items():
        parameters = parameters_in(child := unwrap(child))
        if not trained.isdisjoint(parameters):
            yield from (f"{name}.{inner}" for inner in _copies_in(child, trained, outlines))
        elif parameters and _children(child) and (_NAMES_A_COPY.search(name) or _outline(parameters) in outlines):
            yield name


def _outline(parameters: dict[int, Tensor]) -> list[Any]:
    return sorted(tuple(tensor.shape) for tensor in parameters.values() if not nn.parameter.is_lazy(tensor))


def _children(module: nn.Module) -> dict[str, nn.Module]:
    """From a copy, since another thread may be building the module."""
    return {name: child for name, child in dict(internals.children_of(module)).items() if child is not None}


def _modules_in(module: nn.Module) -> list[nn.Module]:
    found = {id(module): module}
    waiting = [module]
    while waiting:
        fresh = {id(child): child for child in _children(waiting.pop()).values() if id(child) not in found}
        found |= fresh
        waiting += fresh.values()
    return list(found.values())


def _size(model: nn.Module) -> tuple[int, int]:
    return len(parameters_in(model)), len(_modules_in(model))


def name_of(model: nn.Module) -> str:
    """The variable that holds it in the script, or else its class."""
    frames, frame = [], sys._getframe().f_back
    while frame is not None:
        frames += [frame] if frame.f_globals.get("__name__") == "__main__" else []
        frame = frame.f_back
    for frame in reversed(frames):
        for name, value in list(frame.f_locals.items()):
            if name != "self" and nn.Module in type(value).__mro__ and unwrap(value) is model:
                return name
    return type(model).__name__
