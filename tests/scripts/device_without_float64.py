"""Record the common cases on a device like MPS: it has no float64, no reduction into `out=`, and no pinned memory.

It registers a backend for the whole process, so it runs as a script. It prints what would have made the host wait.
"""

import json
import sys

import cases
import torch
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
WAITS = []
WAITING_OPS = {aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select, aten.bincount}
COPIES_IN_FLIGHT = []


class Event:
    """A copy fills its destination only at the third poll."""

    def record(self):
        self.polls, self.copies = 0, COPIES_IN_FLIGHT.copy()
        COPIES_IN_FLIGHT.clear()

    def query(self):
        self.polls += 1
        while self.polls >= 3 and self.copies:
            destination, values = self.copies.pop()
            destination.copy_(values)
        return self.polls >= 3


class Backend(_DummyBackendModule):
    Event = Event


_setup_privateuseone_for_python_backend("sim", Backend())
DEVICE = torch.device("sim", 0)


class OnDevice(torch.Tensor):
    """It holds a CPU tensor, on which its operations run."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype is torch.float64:
            raise TypeError("this device has no float64")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs, packet = dict(kwargs or {}), func.overloadpacket
        if "out" in kwargs:
            raise NotImplementedError(f"{func} is not implemented for this device")
        if packet is aten._to_copy and kwargs.get("device", DEVICE).type == "cpu":
            return to_host(args[0].held, kwargs.get("non_blocking"))
        if packet in WAITING_OPS or (packet is aten.copy_ and type(args[0]) is not type(args[1])):
            WAITS.append(packet.__name__)
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        plain_args, plain_kwargs = pytree.tree_map_only(OnDevice, lambda tensor: tensor.held, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        return args[0] if func._schema.is_mutable else pytree.tree_map_only(torch.Tensor, OnDevice, result)


def to_host(values, non_blocking):
    if not non_blocking:
        WAITS.append("blocking copy")
        return values.clone()
    destination = torch.empty_like(values)
    destination.view(-1).view(torch.uint8).fill_(255)
    COPIES_IN_FLIGHT.append((destination, values.clone()))
    return destination


def on_device(factory):
    return lambda *args, **kwargs: OnDevice(factory(*args, **{**kwargs, "device": "cpu"}))


library = torch.library.Library("aten", "IMPL")
for overload in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default):
    library.impl(overload, on_device(overload), "PrivateUse1")

with cases.recording(sys.argv[1]) as record:
    for case in cases.all_cases(with_float64=False).values():
        record(case, OnDevice)
OnDevice(torch.ones(())).item()  # which shows that a wait is noted
print(json.dumps(WAITS))
