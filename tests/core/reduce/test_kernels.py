"""The C kernels: at the edges of their blocks, on any number of threads, and beside PyTorch's operations."""

import math

import cases
import pytest
import torch
from support import EVERYTHING, Logged, assert_same_figures, check_statistics, sgd, tapped, warns_once
from torch import nn

import hooklog
from hooklog.core.reduce import kernels
from hooklog.sinks import histograms

BLOCK = 16384


def test_they_are_built():
    assert kernels.ARE_BUILT and histograms.USES_KERNEL, "install a C compiler and Python's headers, then hooklog again"


@pytest.mark.parametrize("path", ["", "torch"])
def test_the_common_cases(folder, monkeypatch, path):
    monkeypatch.setenv("HOOKLOG_KERNELS", path)
    calls = []
    monkeypatch.setattr(kernels, "reader", lambda *given, read=kernels.reader: calls.append(1) or read(*given))
    with cases.recording(folder) as record:
        for case in cases.all_cases().values():
            record(case)
    cases.check(folder, cases.all_cases())
    assert bool(calls) == (path != "torch")


def through(folder, *tensors, **options):
    """A step for each tensor, which is both the output of the one layer and its gradient."""
    model = nn.Identity()
    with hooklog.watch(model, folder, manual_step=True, every=1, strict=True, diagnose=False, **options) as watcher:
        for tensor in tensors:
            model(tensor.detach().requires_grad_()).backward(tensor)
            watcher.step()
    return Logged(folder)


@pytest.mark.parametrize("threads", [1, 3])
def test_every_value_is_read_and_none_beyond(folder, threads):
    torch.set_num_threads(threads)
    tensors = []
    for size in (1, 2, 15, 16, 17, 31, 32, 33, BLOCK - 1, BLOCK, BLOCK + 1, 5 * BLOCK, 13 * BLOCK + 7):
        for at in {0, size // 2, size - 1}:
            # Fenced by NaN, and off any vector's alignment.
            tensor = torch.full((size + 80,), math.nan)[41 : 41 + size].normal_()
            tensor[at] = -1000 if size % 2 else 1000
            tensors.append(tensor)
    logged = through(folder, *tensors)
    for step, tensor in enumerate(tensors):
        check_statistics(logged, "model", tensor, step, rel=1e-6)
        assert logged["grad_output_norm/model"][step] == pytest.approx(tensor.double().norm().item(), rel=1e-6)


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_whole_blocks_that_are_not_finite(folder, poison):
    tensors = [torch.randn(9, BLOCK) + 5 for _ in range(3)]
    tensors[0][:2], tensors[1][3:5], tensors[2].view(-1)[:-2] = poison, poison, poison
    logged = through(folder, *tensors)
    for step, tensor in enumerate(tensors):
        check_statistics(logged, "model", tensor, step, rel=1e-6)


def test_a_spread_of_one_bit_behind_an_outlier(folder):
    values = torch.full((40 * BLOCK,), 2.0**24)
    values[1::2] += 2
    values[0] += 1000
    std = tapped(folder, values)["activation_std/model"][0]
    assert std == pytest.approx(values.double().std(correction=0).item(), rel=1e-6)


def test_float_sums_give_way_before_they_lose_digits(folder):
    """Each block's sums start from its first value, which here lies ever further from the rest, at every magnitude."""
    tensors = []
    for exponent in range(-24, 24, 3):
        for distance in (0, 3.5, 4.5, 30, 1000):
            blocks = torch.randn(2, BLOCK).relu() * 0.1 + 0.3
            blocks[:, 0] += distance * blocks.std()
            tensors.append(blocks * 10.0**exponent)
    logged = through(folder, *tensors)
    for step, tensor in enumerate(tensors):
        check_statistics(logged, "model", tensor, step, rel=1e-6)


def test_more_scalars_than_one_event_holds(folder):
    values = [1e-50 if index == 2500 else index for index in range(4100)]  # float32 cannot hold one of them
    model = nn.Sequential(*(nn.Identity() for _ in values))
    with hooklog.watch(model, folder, manual_step=True, strict=True, diagnose=False):
        for layer, value in zip(model, values):
            layer(torch.tensor(value, dtype=torch.float64))
    logged = Logged(folder)
    assert [logged[f"activation_max/{index}"][0] for index in range(4100)] == values


def test_no_figure_depends_on_the_number_of_threads(tmp_path):
    tensor, runs = torch.randn(50 * BLOCK + 3).relu(), []
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        logged = through(tmp_path / str(threads), tensor)
        runs.append((logged.scalars(), logged["activations/model"]))
    assert runs[0] == runs[1] == runs[2]


@pytest.mark.usefixtures("either_build")
@pytest.mark.parametrize("offset", [0, 8])
@pytest.mark.parametrize(("width", "dtype"), [(8, torch.float32), (300, torch.float32), (8, torch.bfloat16)])
def test_freed_storage_is_a_warning_and_no_crash(folder, width, dtype, offset):
    model, flat = nn.Linear(width, width, dtype=dtype), torch.randn(offset + width * width, dtype=dtype)
    with warns_once("storage has been freed"), hooklog.watch(model, folder, record=["activations", "weights"]):
        model(torch.randn(4, width, dtype=dtype))
        model.weight.data = flat[offset:].view(width, width)
        flat.untyped_storage().resize_(0)
        sgd(model).step()
    assert Logged(folder)["activations/model"][0].num == 4 * width


def awkward_draws(count):
    """Smooth, spiky, gapped and heavy-tailed, at any size and magnitude."""
    shapes = [
        lambda values: values,
        torch.relu,
        lambda values: (3 * values).exp(),
        lambda values: values.tan(),
        lambda values: (values * 10 ** (2 * torch.rand(()))).round(),
        lambda values: values[torch.randint(min(len(values), int(torch.randint(2, 200, ()))), values.shape)],
        lambda values: values.sign() + values / 1000,
        lambda values: values.clamp(-0.3, 1) * (torch.rand(values.shape) > 0.4),
        lambda values: values.masked_fill(values > 1, -math.inf),
    ]
    for number in range(count):
        values = shapes[number % len(shapes)](torch.randn(int(2 ** (1 + 14 * torch.rand(())))))
        yield values * [1, 1, 1e-42, 1e30][number % 4]


@pytest.mark.parametrize(("bins", "tails"), [(64, "fold"), (64, "keep"), (2, "fold"), (9, "fold"), (500, "fold")])
def test_histograms_are_the_same_without_them(tmp_path, monkeypatch, bins, tails):
    tensors, runs = tuple(awkward_draws(252)), []
    for uses_kernel in (True, False):
        monkeypatch.setattr(histograms, "USES_KERNEL", uses_kernel)
        logged = tapped(tmp_path / str(uses_kernel), tensors, bins=bins, tails=tails)
        runs.append({name: logged[f"activations/{name}"][0] for name in logged.names("activations")})
    assert len(runs[0]) > 240 and runs[0] == runs[1]


class Mixed(nn.Module):
    """Each kind of unit axis, with some units dead, on tensors both smaller and larger than a draw."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv2d(3, 12, 3), nn.BatchNorm2d(12), nn.ReLU(inplace=True)
        self.line, self.wide, self.gelu = nn.Conv1d(12, 10, 1), nn.Linear(10, 40), nn.GELU()
        self.head = nn.Linear(40, 8)
        for layer in (self.norm, self.line, self.wide, self.head):
            layer.bias.data[:3] = -60

    def forward(self, images):
        features = self.line(self.relu(self.norm(self.conv(images))).flatten(2)).relu()
        return self.head(self.gelu(self.wide(features.transpose(1, 2))).mean(1)).relu()


@pytest.mark.parametrize("side", [5, 40])
def test_a_run_is_the_same_without_them(tmp_path, monkeypatch, side):
    for build, reader in (("with", kernels.reader), ("without", kernels.no_reader)):
        monkeypatch.setattr(kernels, "reader", reader)
        torch.manual_seed(0)
        model = Mixed()
        optimizer = sgd(model)
        with hooklog.watch(model, tmp_path / build, every=1, record=EVERYTHING, strict=True, diagnose=False):
            for micro_batches in (1, 3):
                for _ in range(micro_batches):
                    model(torch.randn(8, 3, side, side)).sum().backward()
                optimizer.step()
    logged = Logged(tmp_path / "with")
    assert_same_figures(logged, Logged(tmp_path / "without"))
    for name, width in {"norm": 12, "relu": 12, "line": 10, "wide": 40, "gelu": 40, "head": 8}.items():
        assert logged[f"dead_units/{name}"][0] >= 3 / width - 1e-6, name
