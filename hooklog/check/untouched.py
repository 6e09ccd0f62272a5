"""Run a model's forward, and then put back all that it changed: random state, tensors, attributes and modes."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hooklog.check.arguments import is_plain
from hooklog.check.results import CannotRunError
from hooklog.core import internals

# A buffer up to this size is replaced by a copy. Batch norm writes its statistics without telling the dispatcher.
_LARGEST_COPIED = 2**20
# How far below a module its containers and helper objects are followed, and how long a container may be.
_DEEPEST, _LONGEST = 4, 100_000
_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd")
# The objects of these packages that a module may hold, such as its Trainer, are shared with other threads.
_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "hooklog")

Undo = Callable[[], object]


@contextmanager
def untouched(module: nn.Module, given: Iterable[object]) -> Iterator["Writes"]:
    """`given` are the call's arguments, among which may be a cache that the forward fills."""
    modules = list(module.modules())
    with ExitStack() as stack:
        seen = set(map(id, modules))
        undos: list[Undo] = [
            *_random_states(modules),
            *(undo for one in modules for undo in _contents(vars(one), _package_of(one), 0, seen)),
            *(undo for value in given for undo in _contents(value, _package_of(value), 0, seen)),
            *(partial(_put_data_back, parameter, parameter.data) for parameter in module.parameters()),
            # A TorchScript module keeps its mode outside its attributes.
            *(
                partial(setattr, one, "training", one.training)
                for one in modules
                if isinstance(one, torch.jit.ScriptModule)
            ),
        ]
        for undo in undos:
            stack.callback(undo)
        _copy_buffers(modules)
        writes = Writes()
        stack.callback(writes.undo)
        with writes:
            yield writes


class Writes(internals.DispatchMode):  # type: ignore[misc]
    """Sees every operator. It saves what one is about to overwrite, and refuses one that talks to other ranks."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.read: set[int] = set()
        """The storages whose values from before the forward were used."""
        self._made: set[int] = set()
        self._written: set[int] = set()
        self._saved: dict[object, Undo] = {}

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(operator, "namespace", "") in _COLLECTIVES:
            raise CannotRunError("the forward pass talks to other ranks")
        operands = list(internals.operands_of(operator, args, kwargs))
        storages = [storage_of(value) for value, _ in operands]
        for (value, is_written), storage in zip(operands, storages):
            if isinstance(value, torch.Generator):
                self._saved.setdefault(value, partial(value.set_state, value.get_state()))
            elif storage and is_written and storage not in self._made:
                self._save(value, storage)
        result = operator(*args, **kwargs)
        made = {storage_of(value) for value in (result if isinstance(result, list | tuple) else [result])}
        if not getattr(operator, "is_view", False):
            self.read.update(set(storages) - self._written)
        self._made.update(made.difference(storages))
        return result

    def _save(self, tensor: Tensor, storage: int) -> None:
        self._written.add(storage)
        if (key := (tensor.data_ptr(), tensor.shape, tensor.stride())) not in self._saved:
            self._saved[key] = partial(_put_values_back, tensor.detach(), tensor.detach().clone())

    def undo(self) -> None:
        while self._saved:
            self._saved.popitem()[1]()


def storage_of(value: object) -> int:
    return value.untyped_storage().data_ptr() if isinstance(value, Tensor) and is_plain(value) else 0


def _put_values_back(tensor: Tensor, values: Tensor) -> None:
    tensor.data.copy_(values)


def _put_data_back(parameter: Tensor, data: Tensor) -> None:
    """A constraint on the weights may assign to `.data`, which no operator sees."""
    if storage_of(parameter) != storage_of(data):
        parameter.data = data


def _copy_buffers(modules: list[nn.Module]) -> None:
    """The originals come back with the modules' other attributes."""
    copies: dict[int, Tensor] = {}
    for table in map(internals.buffers_of, modules):
        for name, buffer in table.items():
            if buffer is not None and is_plain(buffer) and buffer.numel() <= _LARGEST_COPIED:
                table[name] = copies.setdefault(id(buffer), buffer.detach().clone())


def _random_states(modules: list[nn.Module]) -> Iterator[Undo]:
    yield _state_of(random.getstate, random.setstate)
    yield _state_of(np.random.get_state, np.random.set_state)
    yield _state_of(torch.get_rng_state, torch.set_rng_state)
    for device in devices_of(modules):
        if hasattr(backend := torch.get_device_module(device), "get_rng_state"):
            yield _state_of(partial(backend.get_rng_state, device), partial(backend.set_rng_state, device=device))


def devices_of(modules: Iterable[nn.Module]) -> set[torch.device]:
    held = (parameter for module in modules for parameter in internals.parameters_of(module).values())
    return {parameter.device for parameter in held if parameter is not None and not parameter.is_cpu}


def _state_of(get: Callable[[], Any], put: Callable[[Any], object]) -> Undo:
    return partial(put, get())


def _package_of(value: object) -> str:
    package = type(value).__module__.partition(".")[0]
    return "" if package in _FRAMEWORKS else package


def _contents(value: Any, package: str, depth: int, seen: set[int]) -> Iterator[Undo]:
    """An object is looked into if it is a cache, or its class comes from the package of the module that holds it."""
    if value is None or isinstance(value, int | float | str | Tensor) or depth > _DEEPEST or id(value) in seen:
        return
    seen.add(id(value))
    members: Iterable[object] = ()
    if isinstance(value, dict | list | deque | set) and len(value) <= _LONGEST:
        members = list(value.values() if isinstance(value, dict) else value)
        yield partial(_refill, value, _items(value))
    elif isinstance(value, tuple):
        members = value[:_LONGEST]
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        yield _state_of(value.getstate, value.setstate)
    elif isinstance(value, np.random.RandomState):
        yield _state_of(value.get_state, value.set_state)
    elif isinstance(value, np.random.Generator):
        yield partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, np.ndarray) and value.flags.writeable and value.size <= _LONGEST:
        yield partial(np.copyto, value, value.copy())
    elif _package_of(value) in (package or None, "__main__") or type(value).__name__.endswith("Cache"):
        members = [getattr(value, "__dict__", None)]
        package, depth = _package_of(value), depth - 1
    for member in members:
        yield from _contents(member, package, depth + 1, seen)


def _items(container: Any) -> list[Any]:
    return [part for item in container.items() for part in item] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[Any]) -> None:
    """Only what has changed is written, since other threads may be reading, and Dynamo guards on these containers."""
    now = _items(container)
    if len(now) == len(items) and all(one is other for one, other in zip(now, items)):
        return
    if isinstance(container, dict):
        before = dict(zip(items[::2], items[1::2]))
        for key in container.keys() - before.keys():
            del container[key]
        for key, value in before.items():
            container[key] = value
    else:
        container.clear()
        container.update(items) if isinstance(container, set) else container.extend(items)
