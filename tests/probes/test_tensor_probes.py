"""What the shared tester's network does not show: awkward tensors, other optimizers, and the user's own metrics."""

import copy
import math
import sys

import pytest
import pytorch_lightning as pl
import torch
from pytest import approx
from support import Logged, mlp, run_python, sgd, tapped, train, unit, warns_once, x
from torch import nn

import hooklog
from hooklog.lightning import HookLogCallback


def precision(folder, *tensors):
    logged = tapped(folder, *tensors, record="precision")
    names = ("abs_max", "kurtosis", "outlier_ratio", "outlier_channel", "fp8_underflow")
    return {name: logged[f"activation_{name}/model"].get(0) for name in names}


def kurtosis(values):
    centred = values.double() - values.double().mean()
    return (centred.pow(4).mean() / centred.square().mean() ** 2).item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_few_massive_values_among_millions(folder, device, dtype):
    values = torch.randn(4, 1024, 1024)
    values[:, 100:104, 447] = 30_000
    values = values.to(dtype)
    found, peaks = precision(folder, values.to(device)), values.double().abs().amax((0, 1))
    assert found["kurtosis"] == approx(kurtosis(values), rel=1e-4) and found["kurtosis"] > 1e5
    assert (found["outlier_channel"], found["abs_max"]) == (447, peaks.max())
    assert found["outlier_ratio"] == approx((peaks.max() / peaks.quantile(0.5)).item())
    cast = (values.double() * (448 / peaks.max())).float().to(torch.float8_e4m3fn).float()
    assert found["fp8_underflow"] == approx((cast[values != 0] == 0).double().mean().item(), abs=1e-5)


@pytest.mark.parametrize(("scale", "shift"), [(1e-20, 0), (1e25, 0), (0.01, 1000)])
def test_kurtosis_at_the_ends_of_float32(folder, scale, shift):
    calls = [torch.randn(500, 40) * scale * (at + 1) + shift for at in range(3)]
    assert precision(folder, *calls)["kurtosis"] == approx(kurtosis(torch.cat(calls)), rel=1e-4)


@pytest.mark.parametrize(
    ("tensor", "present"),
    [
        (torch.full((4, 4), 0.1), {"abs_max", "outlier_ratio", "outlier_channel", "fp8_underflow"}),
        (torch.zeros(4, 4), {"abs_max"}),
        (torch.tensor([[1.0, math.nan], [2.0, 3.0]]), set()),
        (torch.tensor([[1.0, -math.inf], [2.0, 3.0]]), set()),
        (torch.arange(6.0), {"abs_max", "kurtosis", "fp8_underflow"}),
        (torch.tensor(2.0), {"abs_max", "fp8_underflow"}),
        (torch.arange(6).view(2, 3), set()),
    ],
    ids=["constant", "zeros", "NaN", "a mask", "a vector", "0-d", "integers"],
)
def test_a_figure_with_no_meaning_is_absent(folder, tensor, present):
    assert {name for name, value in precision(folder, tensor).items() if value is not None} == present


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d])
def test_the_channels_of_a_convolution_and_of_its_activation(folder, kind):
    model = nn.Sequential(kind(2, 5, 1), nn.GELU())
    model[0].bias.data[3] = 100
    with hooklog.watch(model, folder, record="precision", strict=True):
        train(model, 1, sgd(model, 0), (4, 2, *[9] * len(model[0].kernel_size)))
    logged = Logged(folder)
    assert logged["activation_outlier_channel/0"] == logged["activation_outlier_channel/1"] == {0: 3}


def test_training_is_unchanged_under_autocast(folder, device):
    plain = mlp().to(device)
    watched, batch = copy.deepcopy(plain), torch.randn(8, 6).to(device)
    for model in (plain, watched):
        optimizer = torch.optim.AdamW(model.parameters())
        with hooklog.watch(
            model, folder, every=1, record=["precision", "optimizer"], enabled=model is watched
        ) as watcher:
            watcher.add_metric("total", torch.sum)
            for _ in range(2):
                optimizer.zero_grad()
                with torch.autocast(device, torch.bfloat16):
                    model(batch).float().square().mean().backward()
                optimizer.step()
    assert all(map(torch.equal, plain.parameters(), watched.parameters()))
    assert Logged(folder).steps("activation_kurtosis") == Logged(folder).steps("adam_grad_ratio") == [0, 1]


@pytest.mark.parametrize("fused", [False, True])
def test_adams_figures_under_a_scaler(folder, device, fused):
    model = unit().to(device)
    optimizer, scaler = torch.optim.Adam(model.parameters(), 0.0, fused=fused), torch.amp.GradScaler(device)
    with hooklog.watch(model, folder, every=1, record="optimizer", strict=True, diagnose=False):
        for value in (1, 1e36, 3):
            optimizer.zero_grad()
            scaler.scale(model(x(value).to(device)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    moment = (0.999 * 0.001 * 1 + 0.001 * 9) / (1 - 0.999**2)
    assert Logged(folder)["adam_grad_ratio/weight"] == approx({0: 1, 2: 3 / math.sqrt(moment)}, rel=1e-5)


def test_an_optimizer_with_no_second_moment_is_one_warning(folder):
    model = mlp()
    optimizers = [torch.optim.AdamW(model[0].parameters()), sgd(model[2:])]
    with (
        warns_once("SGD keeps no second moment"),
        hooklog.watch(model, folder, every=1, record="optimizer", strict=True),
    ):
        for _ in range(3):
            model.zero_grad()
            model(torch.randn(8, 6)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
    assert Logged(folder).names("adam_eps_share") == {"0.weight", "0.bias"}


def test_a_metric_of_the_users_own(folder, device):
    model = nn.Sequential(unit(), nn.Identity()).to(device)
    optimizer = sgd(model, 0)
    with hooklog.watch(model, folder, every=2, strict=True) as watcher:
        watcher.add_metric("twice", lambda output: 2 * output.max())
        watcher.add_metric("detached", lambda output: (output > 0).all() & (not output.requires_grad))
        for step in range(3):
            optimizer.zero_grad()
            for value in (1, 2, 6):
                model(x(value + step).to(device)).sum().backward()
            optimizer.step()
        with watcher.capture("val"), torch.no_grad():
            model(x(10).to(device))
    logged = Logged(folder)
    assert logged["twice/0"] == logged["twice/1"] == {0: 6, 2: 10} and logged["val_twice/1"] == {3: 20}
    assert logged["detached/0"] == {0: 1, 2: 1}
    assert '"name": "twice"' in list(logged["hooklog/metrics"].values())[-1]


@pytest.mark.parametrize("function", [lambda output: output.view(8, 3).sum(), lambda output: output[0, 3:4].squeeze(0)])
def test_a_metric_that_fails_on_some_layers_is_one_warning(folder, function):
    model = mlp()
    with warns_once("add_metric('odd')"), hooklog.watch(model, folder, every=1) as watcher:
        watcher.add_metric("odd", function)
        watcher.add_metric("sum", torch.sum)
        train(model, 3)
    logged = Logged(folder)
    assert logged.names("sum") == logged.names("activations") > logged.names("odd") > set()
    assert "overview/dropped_steps" not in logged


@pytest.mark.parametrize(
    ("name", "function", "said"),
    [
        ("a/b", len, "lower-case"),
        ("grad_norm", len, "another"),
        ("my_activation_max", len, "another"),
        ("a", 1, "takes"),
    ],
)
def test_add_metric_refuses(name, function, said):
    with pytest.raises(hooklog.ConfigError, match=said):
        hooklog.watch(mlp(), enabled=False).add_metric(name, function)


def test_a_callback_takes_a_metric_before_training(folder):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = unit()

        def training_step(self, batch):
            return self.net(batch).sum()

        def configure_optimizers(self):
            return sgd(self, 0)

    (callback := HookLogCallback(every=1, log_dir=folder)).add_metric("total", torch.sum)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = pl.Trainer(max_epochs=1, accelerator="cpu", callbacks=[callback], **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader([x(3), x(4)]))
    assert Logged(folder)["total/net"] == {0: 3, 1: 4}


@pytest.mark.parametrize("batch", [4, 3], ids=["as many examples as heads", "fewer"])
def test_a_mask_for_each_head(folder, device, batch):
    class Attention(nn.Linear):
        def forward(self, given, bias):
            return nn.functional.scaled_dot_product_attention(given, given, super().forward(given), attn_mask=bias)

    bias = -torch.tensor([4, 1, 0.25, 0.01])[:, None, None] * (torch.arange(16)[:, None] - torch.arange(16)).abs()
    model, given = Attention(8, 8).to(device), 0.3 * torch.randn(batch, 4, 16, 8)
    with hooklog.watch(model, folder, record="attention", manual_step=True, strict=True):
        model(given.to(device), bias.to(device))
    by_head = torch.special.entr((given @ given.mT / 8**0.5 + bias).softmax(-1)).sum(-1).mean((0, 2))
    assert Logged(folder)["attention_min_head_entropy/model"] == {0: approx(by_head.min().item(), rel=1e-4)}


SCRATCH = """
    import re, sys, torch, hooklog
    from pathlib import Path

    class Attention(torch.nn.Linear):
        def forward(self, given):
            hooklog.tap_attention(given, given, is_causal=True)
            return given

    def peak_mb():
        return int(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    def extra(work):
        Path("/proc/self/clear_refs").write_text("5")
        before = peak_mb()
        work(), watcher.flush()
        return peak_mb() - before

    model, big = Attention(8, 8), torch.randn(1, 1, 2**19, 32)
    options = {"every": 1, "manual_step": True, "strict": True}
    watcher = hooklog.watch(model, sys.argv[1], record=["attention", "precision"], **options)
    model(big[..., :64, :]), watcher.step()
    print(*(extra(lambda: (model(given), watcher.step())) for given in [big, big.bfloat16()]))

    model = torch.nn.Linear(8192, 4096)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    model(torch.ones(1, 8192)).sum().backward(), optimizer.step()
    watcher = hooklog.watch(model, sys.argv[1], record="optimizer", prefix="adam", strict=True, diagnose=False)
    model(torch.ones(1, 8192)).sum().backward()
    print(extra(optimizer.step))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_scratch_memory_for_large_tensors_and_half_a_million_keys(folder):
    extras = [float(word) for word in run_python(SCRATCH, folder).stdout.split()]
    assert len(extras) == 3 and max(extras) < 64, extras
    logged = Logged(folder)
    assert logged["activation_kurtosis/model"][1] == approx(3, rel=0.01) and len(logged["attention_entropy/model"]) == 3
    # The gradients are never cleared, so they are 1 and then 2.
    second_moment = (0.999 * 0.001 * 1 + 0.001 * 4) / (1 - 0.999**2)
    assert logged["adam_grad_ratio/adam.weight"] == {0: approx((4 / second_moment) ** 0.5, rel=1e-4)}
