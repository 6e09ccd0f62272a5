"""Train on a device that holds real values and notes everything that would make a GPU's host wait.

It registers a backend for the whole process, so it runs as a script. The last line it prints is JSON.
"""

import json
import math
import sys
import threading
import time
import warnings
from collections import Counter
from unittest import mock

import cases
import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

import hooklog
from hooklog.core.reduce import devices, transfer

aten = torch.ops.aten
NOTES = {"waits": [], "copies": 0, "background_calls": 0}
OPS = Counter()
MOVED = []
LACKS = set()
WAITING_OPS = {aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select, aten.bincount}


def note_thread():
    NOTES["background_calls"] += threading.current_thread().name == "hooklog"


class Event:
    """A copy lands, and fills its destination, only at the third poll."""

    in_flight = []  # noqa: RUF012
    polls_needed = 3

    def record(self, stream=None):
        self.polls_left, self.copies, Event.in_flight = Event.polls_needed, Event.in_flight, []

    def query(self):
        note_thread()
        self.polls_left -= 1
        if self.polls_left <= 0:
            self.land()
        return self.polls_left <= 0

    def synchronize(self):
        NOTES["waits"].append("Event.synchronize")
        self.land()

    def land(self):
        while self.copies:
            destination, values = self.copies.pop()
            destination.copy_(values)


class Stream:
    def synchronize(self):
        NOTES["waits"].append("Stream.synchronize")


class Backend(_DummyBackendModule):
    Event, stream = Event, Stream()

    def current_stream(self, device=None):
        return self.stream

    def synchronize(self, device=None):
        NOTES["waits"].append("synchronize")


def sleep(seconds, sleep=time.sleep):
    """Polling in a loop is a wait too."""
    if threading.current_thread() is threading.main_thread():
        NOTES["waits"].append("sleep")
    sleep(seconds)


time.sleep = sleep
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
        if "out" in kwargs and "out=" in LACKS:
            raise NotImplementedError(f"{func} is not implemented for this device")
        result = checked(func(*plain_args, **plain_kwargs))
        if not func.is_view and "empty" not in packet.__name__:
            operands = pytree.tree_leaves([result] if packet is aten.index_select else [plain_args, result])
            MOVED.append(sum(operand.nbytes for operand in operands if isinstance(operand, torch.Tensor)))
        if func._schema.is_mutable and isinstance(args[0], OnDevice):
            return kwargs.get("out", args[0])
        return pytree.tree_map_only(torch.Tensor, OnDevice, result)


def checked(result):
    if "float64" in LACKS and any(getattr(leaf, "dtype", None) is torch.float64 for leaf in pytree.tree_leaves(result)):
        raise TypeError("this device has no float64")
    return result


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
        return OnDevice(checked(factory(*args, **{**kwargs, "device": "cpu"})))

    return create


library = torch.library.Library("aten", "IMPL")
for overload in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default):
    library.impl(overload, on_device(overload), "PrivateUse1")

PINNED = set()


def pretend_to_pin():
    """Take the path of a CUDA device, with ordinary memory standing in for pinned."""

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
    reads = {
        "item": lambda tensor: tensor.sum().item(),
        "cpu": lambda tensor: tensor.cpu(),
        "event": lambda _: (event := torch.sim.Event(), event.record(), event.synchronize()),
        "stream": lambda _: torch.sim.current_stream().synchronize(),
        "device": lambda _: torch.sim.synchronize(),
        "polling": lambda _: time.sleep(0),
    }
    for name, read in reads.items():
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
        fit(model, OnDevice, steps=1, rows=3000)
        counted = Counter(OPS)
        watcher and watcher.flush()
        return counted

    plain, model = count(build(OnDevice)), build(OnDevice)
    with hooklog.watch(model, folder, every=2, strict=True) as watcher:
        *_, unsampled, sampled = (count(model, watcher) - plain for _ in range(5))
    return {"sampled": sampled, "unsampled": unsampled}


def values(folder, lacks=()):
    LACKS.update(lacks)
    with cases.recording(folder) as record:
        for case in cases.all_cases(with_float64="float64" not in lacks).values():
            record(case, OnDevice)
        return {"waits": list(NOTES["waits"])}


def traffic(folder):
    """What one bfloat16 output and its gradient cost, in launches and in reads or writes of their size."""
    tensor = torch.randn(2048, 3072).bfloat16()

    def count(layer, shape, enabled):
        with cases.recording(f"{folder}/{layer}", enabled=enabled) as record:
            for _ in range(2):
                MOVED.clear()
                record(cases.Case(tensor.view(shape), layers=[layer]), OnDevice)
        return len(MOVED), sum(MOVED) / tensor.nbytes

    return {
        layer: [watched - plain for watched, plain in zip(count(layer, shape, True), count(layer, shape, False))]
        for layer, shape in {"linear": (2048, 3072), "conv": (8, 64, 96, 128)}.items()
    }


def insides(folder):
    """Attention, fused and by hand, on more queries than are drawn, and a router."""

    class Inside(nn.Module):
        def __init__(self, move):
            super().__init__()
            self.gate, self.experts = nn.Parameter(move(torch.randn(4, 8))), nn.Parameter(move(torch.randn(4, 8, 8)))

        def forward(self, x):
            hooklog.tap_attention(x, x, window=9)
            x = ((x @ x.mT).softmax(-1) @ x).flatten(0, 2)
            return x[:, None, None] @ self.experts[nn.functional.linear(x, self.gate).topk(2).indices]

    for name, move in (("host", lambda tensor: tensor), ("device", OnDevice)):
        torch.manual_seed(0)
        model, options = Inside(move), {"record": ["attention", "routing"], "manual_step": True, "strict": True}
        with hooklog.watch(model, f"{folder}/{name}", **options) as watcher:
            model(move(torch.randn(2, 3, 70, 8)))
            watcher.step()
            waits = list(NOTES["waits"])
    return waits


def hang(folder):
    """The device stops after step 1, and the copy of that step lands while `close` waits."""
    model = build(OnDevice)
    with warnings.catch_warnings(record=True) as caught, mock.patch.object(transfer, "WAIT_SECONDS", 0.2):
        warnings.simplefilter("always")
        with hooklog.watch(model, folder, every=1):
            with mock.patch.object(Event, "polls_needed", 20):
                fit(model, OnDevice, steps=2)
            with mock.patch.object(Event, "polls_needed", math.inf):
                fit(model, OnDevice, steps=2)
    return [str(warning.message) for warning in caught]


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


def equal_weights(folder):
    """The first layer's units start alike. Their gradients are alike too only if the next layer treats them alike."""
    found = {}
    for layers in ((0,), (0, 2)):
        model = build(OnDevice)
        model[0].bias.held.zero_()
        for at in layers:
            model[at].weight.held.fill_(0.01)
        with hooklog.watch(model, f"{folder}/{len(layers)}", strict=True) as watcher:
            fit(model, OnDevice, steps=1)
        found[len(layers)] = [[finding.kind, finding.layer] for finding in watcher.findings]
    return found


if __name__ == "__main__":
    results = {}
    for name, (scenario, arguments) in json.loads(sys.argv[2]).items():
        NOTES.update(waits=[], copies=0)
        for state in (OPS, LACKS):
            state.clear()
        devices.has_float64.cache_clear()
        devices.widens_as_it_reduces.cache_clear()
        results[name] = globals()[scenario](f"{sys.argv[1]}/{name}", **arguments)
    print(json.dumps(results))
