"""What decides a forward pass besides its weights and arguments: random generators, autocast, and modes."""

import random
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hooklog.core import internals
from hooklog.core.model.selection import walk
from hooklog.core.reduce import layouts

# A buffer that is larger is copied again only once its version shows a change. Batch norm's changes show in none.
_SMALL_BUFFER = 2**16

_Key = tuple[int, str]
"""A module's id, and the name of its buffer."""


class _Replay(threading.local):
    """Whether this thread is running a saved call again, which is no batch of the loop's."""

    is_on = False


replay = _Replay()


def random_state(device: torch.device) -> dict[str, Any]:
    """A device's generator lives on the host, so this does not wait. LayerDrop draws from Python's or numpy's."""
    state = {"cpu": torch.get_rng_state(), "python": random.getstate(), "numpy": np.random.get_state()}
    if device.type != "cpu" and hasattr(backend := torch.get_device_module(device), "get_rng_state"):
        state[device.type] = backend.get_rng_state(device)
    return state


def as_saved(state: Mapping[str, Any]) -> dict[str, Any]:
    generator = state["numpy"]
    # A dict is the state of another generator than the default, which `set_bit_generator` puts in its place.
    plain = None if isinstance(generator, dict) else (generator[0], generator[1].tolist(), *generator[2:])
    return {**state, "numpy": plain}


def _set_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    random.setstate(state["python"])
    if state["numpy"] is not None:
        np.random.set_state(state["numpy"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


@contextmanager
def as_at(call: Mapping[str, Any], model: nn.Module, device: torch.device) -> Iterator[None]:
    """Inside the block all is as it was at that saved call, and after it as before."""
    in_eval_mode, before = set(call["eval_mode"]), random_state(device)
    modes = {module: (name, module.training) for name, module, *_ in reversed(list(walk(model)))}
    with ExitStack() as stack:
        stack.callback(_set_random_state, before, device)
        stack.callback(setattr, replay, "is_on", replay.is_on)
        replay.is_on = True
        for module, (name, was_training) in modes.items():
            stack.callback(setattr, module, "training", was_training)
            module.training = name not in in_eval_mode
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(call["grad_enabled"]))
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, call["autocast"], call["autocast"] is not None))
        _set_random_state(call["random_state"], device)
        yield


class SavedBuffers:
    """A model's buffers as they were before a forward pass, which writes a batch's NaN into running statistics."""

    def __init__(self) -> None:
        self._small: list[tuple[dict[_Key, torch.Size], Tensor]] = []
        """Those of one dtype and device are joined, so that one operation copies them all."""
        self._large: dict[_Key, tuple[tuple[int, int], Tensor]] = {}
        """Each copy comes with the id and version of its original."""

    def save(self, modules: Iterable[nn.Module]) -> None:
        groups: dict[object, dict[_Key, Tensor]] = defaultdict(dict)
        earlier, self._large = self._large, {}
        for key, buffer in _buffers(modules):
            if buffer.numel() <= _SMALL_BUFFER:
                groups[buffer.dtype, buffer.device][key] = buffer
            else:
                mark, known = (id(buffer), internals.version_of(buffer)), earlier.pop(key, None)
                self._large[key] = known if known and known[0] == mark else (mark, buffer.detach().clone())
        with torch.no_grad():
            self._small = [
                ({key: one.shape for key, one in group.items()}, torch.cat([one.flatten() for one in group.values()]))
                for group in groups.values()
            ]

    def restore(self, modules: Iterable[nn.Module]) -> None:
        copies = {key: copy for key, (_, copy) in self._large.items()}
        for shapes, joined in self._small:
            parts = joined.split([shape.numel() for shape in shapes.values()])
            copies |= {key: part.view(shapes[key]) for key, part in zip(shapes, parts)}
        for key, buffer in _buffers(modules):
            if key in copies and copies[key].shape == buffer.shape:
                # Through `.data`, so that a graph which has saved the buffer can still be differentiated.
                buffer.data.copy_(copies[key])


def _buffers(modules: Iterable[nn.Module]) -> Iterator[tuple[_Key, Tensor]]:
    for module in modules:
        for name, buffer in internals.buffers_of(module).items():
            if type(buffer) is not Tensor or buffer.is_meta or buffer.is_quantized or not layouts.can_be_sliced(buffer):
                continue
            # An expanded tensor cannot be written to, and nor can one that was made under `inference_mode`.
            if not (buffer.is_inference() or 0 in buffer.stride()):
                yield (id(module), name), buffer
