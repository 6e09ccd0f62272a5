"""Train on a device that holds real values and notes everything that would make a GPU's host wait.

It registers a backend for the whole process, so it runs as a script. The last line it prints is JSON.
"""

import json
import math
import sys
import threading
from collections import Counter

import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

import hooklog

aten = torch.ops.aten
NOTES = {"waits": [], "copies": 0, "background_calls": 0}
OPS = Counter()
WAITING_OPS = {aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select, aten.bincount}


def note_thread():
    NOTES["background_calls"] += threading.current_thread().name == "hooklog"


class Event:
    """A copy lands, and fills its destination, only at the third poll."""

    in_flight = []  # noqa: RUF012

    def record(self, stream=None):
        self.polls, self.copies, Event.in_flight = 0, Event.in_flight, []

    def query(self):
        note_thread()
        self.polls += 1
        if self.polls >= 3:
            self.land()
        return self.polls >= 3

    def synchronize(self):
        NOTES["waits"].append("synchronize")
        self.land()

    def land(self):
        while self.copies:
            destination, values = self.copies.pop()
            destination.copy_(values)


class Backend(_DummyBackendModule):
    Event = Event


_setup_privateuseone_for_python_backend("sim", Backend())
DEVICE = torch.device("sim", 0)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs, packet = dict(kwargs or {}), func.overloadpacket
        note_thread()
        OPS[packet.__name__] += not func.is_view
        if packet in WAITING_OPS:
            NOTES["waits"].append(packet.__name__)
        if packet is aten._to_copy and kwargs.get("device", DEVICE).type == "cpu":
            return to_host(torch.empty_like(args[0].held), args[0], kwargs.get("non_blocking"))
        if packet is aten.copy_ and not isinstance(args[0], OnDevice):
            return to_host(args[0], args[1], args[2:] == (True,) and args[0].untyped_storage().data_ptr() in PINNED)
        if packet is aten.copy_ and not isinstance(args[1], OnDevice):
            NOTES["waits"].append("copy to the device")
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        plain_args, plain_kwargs = pytree.tree_map_only(OnDevice, lambda tensor: tensor.held, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        if func._schema.is_mutable and isinstance(args[0], OnDevice):
            return args[0]
        return pytree.tree_map_only(torch.Tensor, OnDevice, result)


def to_host(destination, source, non_blocking):
    if non_blocking:
        NOTES["copies"] += 1
        destination.view(-1).view(torch.uint8).fill_(255)
        Event.in_flight.append((destination, source.held.clone()))
        return destination
    NOTES["waits"].append("blocking copy")
    return destination.copy_(source.held)


def on_device(factory):
    def create(*args, **kwargs):
        return OnDevice(factory(*args, **{**kwargs, "device": "cpu"}))

    return create


library = torch.library.Library("aten", "IMPL")
for overload in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default):
    library.impl(overload, on_device(overload), "PrivateUse1")

PINNED = set()


def pretend_to_pin():
    """Take the path of a CUDA device, with ordinary memory standing in for pinned."""
    from hooklog.core import transfer

    def allocate(size):
        buffer = torch.empty(size, dtype=torch.uint8)
        PINNED.add(buffer.untyped_storage().data_ptr())
        return buffer

    transfer.PINNING_DEVICES.add("sim")
    transfer.allocate_pinned = allocate


def build(move):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 300), nn.ReLU(), nn.Linear(300, 40), nn.Tanh(), nn.Linear(40, 3))
    model[0].bias.data[:30] = -50
    for layer in model[::2]:
        layer.weight, layer.bias = nn.Parameter(move(layer.weight.data)), nn.Parameter(move(layer.bias.data))
    return model


def fit(model, move, steps, micro_batches=1, rows=64, watcher=None):
    optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(micro_batches):
            (model(move(torch.randn(rows, 6))).square().mean() / micro_batches).backward()
        optimizer.step()
        if watcher is not None:
            watcher.flush()


def training(folder, options, pinned=False, **loop):
    """The same run on the host and on the device."""
    if pinned:
        pretend_to_pin()
    for name, move in (("host", lambda tensor: tensor), ("device", OnDevice)):
        model = build(move)
        with hooklog.watch(model, f"{folder}/{name}", strict=True, **options):
            fit(model, move, **loop)
            waits = list(NOTES["waits"])
    return {**NOTES, "waits": waits, "ops": sorted(+OPS)}


def control(folder):
    caught = {}
    for name, read in (("item", lambda tensor: tensor.sum().item()), ("cpu", lambda tensor: tensor.cpu())):
        model = build(OnDevice)
        model[0].register_forward_hook(lambda _, __, output, read=read: (read(output.detach()), output)[1])
        NOTES["waits"].clear()
        fit(model, OnDevice, steps=1)
        caught[name] = list(NOTES["waits"])
    return caught


def operations(folder):
    """Kernel-launching ops that hooklog adds to a step with five large outputs, and to one that it does not sample."""

    def count(model, watcher=None):
        OPS.clear()
        fit(model, OnDevice, steps=1, rows=3000, watcher=watcher)
        return Counter(OPS)

    plain, model = count(build(OnDevice)), build(OnDevice)
    with hooklog.watch(model, folder, every=2, strict=True) as watcher:
        _, unsampled, sampled = (count(model, watcher) - plain for _ in range(3))
    return {"sampled": sampled, "unsampled": unsampled}


def values(folder):
    from support import device_cases

    model = nn.Identity()
    with hooklog.watch(model, folder, manual_step=True, every=1, strict=True, diagnose=False) as watcher:
        for tensor in device_cases().values():
            output = model(OnDevice(torch.zeros_like(tensor)).requires_grad_() + OnDevice(tensor))
            output.backward(OnDevice(tensor.nan_to_num(0, 0, 0)))
            watcher.step()
        return {"waits": list(NOTES["waits"])}


def flight(folder):
    model = build(OnDevice)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
    with hooklog.watch(model, folder, flight_recorder=4, strict=True) as watcher:
        for step in range(20):
            if step == 7:
                model[2].bias.held[0] = math.nan
            optimizer.zero_grad()
            model(OnDevice(torch.randn(64, 6))).square().mean().backward()
            optimizer.step()
        waits = list(NOTES["waits"])
    return {"waits": waits, "findings": [[found.kind, found.layer, found.step] for found in watcher.findings]}


if __name__ == "__main__":
    results = {}
    for name, (scenario, arguments) in json.loads(sys.argv[2]).items():
        NOTES.update(waits=[], copies=0)
        OPS.clear()
        results[name] = globals()[scenario](f"{sys.argv[1]}/{name}", **arguments)
    print(json.dumps(results))
