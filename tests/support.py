"""Independent answers: TensorBoard's own reader, and plain autograd."""

import math
import os
import subprocess
import sys
import textwrap
import warnings
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import fake_cuda
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch import nn

import hooklog

TESTS = Path(__file__).parent
ROOT = TESTS.parent
_INHERITED_PATH = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
HAS_FSDP2 = hasattr(torch.cpu.Stream, "record_event")
"""On a CPU."""
HAS_TRITON = sys.platform == "linux" and torch.__version__ >= "2.7"
"""Triton is made for Linux. The interpreter of 3.2, which torch 2.6 brings, cannot run the kernel."""
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "MASTER_ADDR": "127.0.0.1"}
on_each_device = pytest.mark.usefixtures("default_device")
cpu_only = pytest.mark.cpu_only
EVERYTHING = ["activations", "gradients", "inputs", "gradient_histograms", "weights", "updates"]


class Logged:
    """Every value in a folder's event files, as `logged[tag][step]`."""

    def __init__(self, folder):
        self.values = defaultdict(dict)
        self.files = sorted(Path(folder).glob("*tfevents*"))
        for path in self.files:
            for event in LegacyEventFileLoader(str(path)).Load():
                for value in event.summary.value:
                    if value.HasField("histo"):
                        found = value.histo
                    elif value.HasField("tensor"):
                        found = (value.tensor.double_val or [text.decode() for text in value.tensor.string_val])[0]
                    else:
                        found = value.simple_value
                    is_figure = not isinstance(found, str) and not value.tag.endswith(("dropped_steps", "train/epoch"))
                    if is_figure and len(self.files) == 1:
                        assert event.step not in self.values[value.tag], f"two values of {value.tag} at {event.step}"
                    self.values[value.tag][event.step] = found

    def __getitem__(self, tag):
        return self.values.get(tag, {})

    def __contains__(self, tag):
        return tag in self.values

    def names(self, metric):
        return {tag.partition("/")[2] for tag in self.values if tag.startswith(f"{metric}/")}

    def steps(self, metric="activations"):
        return sorted({step for name in self.names(metric) for step in self[f"{metric}/{name}"]})

    def scalars(self):
        return {
            (tag, step): value
            for tag, points in self.values.items()
            for step, value in points.items()
            if isinstance(value, float) and "/" in tag
        }


def assert_same_figures(actual, expected, rel=1e-4, abs=1e-6, same_draws=True, but=()):
    """The share of zeros is among the drawn values, so where the draws differ it is held to a histogram's 0.02."""
    found, wanted = ({key: v for key, v in each.scalars().items() if key[0] not in but} for each in (actual, expected))
    assert found, "nothing was written"
    for key in [key for key in wanted if "activation_zeros/" in key[0] and not same_draws]:
        assert found.pop(key) == pytest.approx(wanted.pop(key), abs=0.02), key
    assert found == pytest.approx(wanted, rel=rel, abs=abs)
    for name in expected.names("activations"):
        tag = f"activations/{name}"
        assert {step: h.num for step, h in actual[tag].items()} == {step: h.num for step, h in expected[tag].items()}


def _named(output, path=""):
    if isinstance(output, torch.Tensor):
        yield ("" if path in ("", "0") else f":{path}"), output
    elif isinstance(output, dict | tuple | list):
        for key, member in output.items() if isinstance(output, dict) else enumerate(output):
            yield from _named(member, f"{path}.{key}" if path else str(key))


class Reference:
    """One step's figures in float64, from ordinary hooks on a model that hooklog does not watch."""

    def __init__(self, model, layers, in_place_safe=False):
        self.model, self.in_place_safe = model, in_place_safe
        self.outputs, self.squares = defaultdict(list), defaultdict(float)
        modules = dict(model.named_modules())
        for name in layers:
            modules.get(name, model).register_forward_hook(lambda _, __, output, name=name: self._see(name, output))

    def _see(self, layer, output):
        for suffix, tensor in _named(output):
            if tensor.dtype is not torch.bool and tensor.numel():
                self.outputs[layer + suffix].append(tensor.detach().double().flatten().clone())
                if tensor.requires_grad:
                    tensor.register_hook(lambda gradient, name=layer + suffix: self._add(name, gradient))
        return output.clone() if self.in_place_safe else None

    def _add(self, name, gradient):
        if gradient is not None:
            self.squares[name] += gradient.double().square().sum().item()

    def check(self, logged, step=0, rel=1e-3):
        assert self.outputs
        assert logged.names("activations") == set(self.outputs)
        for name, parts in self.outputs.items():
            check_statistics(logged, name, torch.cat(parts), step, rel)
        assert logged.names("grad_output_norm") == set(self.squares)
        for name, squares in self.squares.items():
            assert logged[f"grad_output_norm/{name}"][step] == pytest.approx(math.sqrt(squares), rel=rel, abs=1e-9), (
                name
            )
        norms = gradient_norms(self.model)
        assert logged.names("grad_norm") == set(norms)
        for name, norm in norms.items():
            assert logged[f"grad_norm/{name}"][step] == pytest.approx(norm, rel=rel, abs=1e-7), name
        assert logged["overview/grad_norm"][step] == pytest.approx(math.hypot(*norms.values()), rel=rel)


def check_statistics(logged, name, values, step=0, rel=1e-3):
    values = values.double().flatten()
    finite = values[values.isfinite()]
    assert logged[f"activation_nonfinite/{name}"].get(step, 0) == len(values) - len(finite)
    if not len(finite):
        assert step not in logged[f"activations/{name}"]
        return
    peak = finite.abs().max().item() or 1.0
    mean, std = (finite / peak).mean().item() * peak, (finite / peak).std(correction=0).item() * peak
    assert logged[f"activation_min/{name}"][step] == pytest.approx(
        finite.min().item(), rel=rel / 100, abs=1e-6 * peak
    ), name
    assert logged[f"activation_max/{name}"][step] == pytest.approx(
        finite.max().item(), rel=rel / 100, abs=1e-6 * peak
    ), name
    assert logged[f"activation_mean/{name}"][step] == pytest.approx(mean, rel=rel, abs=1e-5 * std), name
    assert logged[f"activation_std/{name}"][step] == pytest.approx(std, rel=rel, abs=1e-14 * peak), name
    assert logged[f"activation_rms/{name}"][step] == pytest.approx(math.hypot(mean, std), rel=rel), name
    histogram = logged[f"activations/{name}"][step]
    assert histogram.num == len(finite) == pytest.approx(sum(histogram.bucket)), name
    limits = np.array(histogram.bucket_limit)
    assert np.isfinite(limits).all() and (limits[1:] > limits[:-1]).all(), name
    assert histogram.min <= limits[0] and histogram.max == limits[-1], name
    assert histogram.bucket[0] > 0 and histogram.bucket[-1] > 0, name


def gradient_norms(model):
    return {name: p.grad.double().norm().item() for name, p in model.named_parameters() if p.grad is not None}


def here():
    """The kind of device on which new tensors lie, which the `default_device` fixture sets."""
    return torch.empty(0).device.type


def random_states():
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if here() == "cuda" else [])]


def mlp(*widths, activation=nn.ReLU):
    widths = widths or (6, 16, 16, 3)
    layers = [layer for a, b in zip(widths, widths[1:]) for layer in (nn.Linear(a, b), activation())]  # noqa: RUF007
    return nn.Sequential(*layers[:-1])


def unit():
    """With `loss = model(x).sum()` the weight's gradient is x."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    return model


def x(value):
    return torch.tensor([[float(value)]])


def sgd(model, lr=0.05):
    return torch.optim.SGD(model.parameters(), lr=lr)


def train(model, steps, optimizer=None, batch=(8, 6)):
    optimizer = optimizer or sgd(model)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(batch)).square().mean().backward()
        optimizer.step()


def tapped(folder, *tensors, **options):
    """Record tensors as the outputs of one layer, `model`, in one step."""
    model = nn.Identity()
    with hooklog.watch(model, folder, manual_step=True, strict=True, diagnose=False, **options) as watcher:
        for tensor in tensors:
            model(tensor)
        watcher.step()
    return Logged(folder)


@contextmanager
def warns_once(pattern):
    """Exactly one HookLogWarning, and it matches."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(warning.message) for warning in caught if warning.category is hooklog.HookLogWarning]
    assert len(messages) == 1 and pattern in messages[0], messages


def python_path(*first):
    """An environment may get hooklog or its dependencies from PYTHONPATH, and a test has its own working folder."""
    return os.pathsep.join([*map(str, first), *_INHERITED_PATH])


def run_python(code, *arguments, check=True, **environment):
    """Run a script, or source text, in a new interpreter that can import the tests' modules."""
    command = [str(code)] if isinstance(code, Path) else ["-c", textwrap.dedent(code)]
    result = subprocess.run(
        [sys.executable, *command, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=400,
        env={**os.environ, "PYTHONPATH": python_path(TESTS), "OMP_NUM_THREADS": "1", **environment},
    )
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result


def run_on_cuda(code, *arguments, **options):
    """As `run_python`, from a test that takes `cuda`. The script and the interpreters that it starts have the device.

    To have hooklog's syncs fail it, the script runs its loop under `syncs.none_from_hooklog()`.
    """
    startup = [fake_cuda.STARTUP] if fake_cuda.is_installed() else []
    return run_python(code, *arguments, **{"PYTHONPATH": python_path(*startup, TESTS), **options})


def torchrun(count, script, *arguments, device="cpu"):
    """The script finds `device` in HOOKLOG_TEST_DEVICE."""
    launch = ["--nproc-per-node", count, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    run = run_python if device == "cpu" else run_on_cuda
    code = "from torch.distributed.run import main; main()"
    run(code, *launch, script, *arguments, HOOKLOG_TEST_DEVICE=device, **LOOPBACK)


def has_hooks(model):
    """Or whether anything else stands in the way of a module's call."""
    return nn.Module.__call__.__module__.startswith("hooklog") or carries_hooks(model)


def carries_hooks(model):
    """On its own modules and parameters."""
    return any(
        module._forward_hooks
        or module._forward_pre_hooks
        or "forward" in vars(module)
        or "__deepcopy__" in vars(module)
        for module in model.modules()
    ) or any(parameter._backward_hooks for parameter in model.parameters())
