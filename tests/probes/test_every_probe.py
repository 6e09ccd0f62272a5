"""The one tester of all probes: each is held to its own float64 reference, on tensors that ordinary hooks collect."""

from functools import cache

import numpy as np
import pytest
import torch
from scripts import probed
from support import HAS_FSDP2, HAS_TRITON, TESTS, Logged, run_python, torchrun

from hooklog.config.options import RECORDS
from hooklog.probes.registry import PROBES
from hooklog.schema import metrics

SCRIPT = TESTS / "scripts" / "probed.py"
LAYERS = ("0", "1", "2", "3", "4", "5", "6", "6.gate")
# These are taken over drawn values, or count values at a threshold, across which rounding moves a few.
SHARES = {metrics.ACTIVATION_ZEROS: 0.02, "adam_eps_share": 0.002, "activation_fp8_underflow": 0.002}


@cache
def seen(calls, kind):
    return probed.seen_by_ordinary_hooks(LAYERS, calls, kind=kind)


def check(folder, rows, calls=1, kind=torch.optim.Adam):
    logged = Logged(folder)
    for probe in (probe for probe in PROBES if probe.record in rows or (probe.metrics and not probe.record)):
        for metric in set(probe.metrics) - {metrics.ACTIVATION_NONFINITE}:  # of which a healthy network has none
            tags = {f"{metric}/{name}": name for name in logged.names(metric)}
            tags |= {f"overview/{metric}": ""} if metric in metrics.OF_MODEL else {}
            assert any(len(logged[tag]) == probed.STEPS for tag in tags), f"{metric} was not written"
            for tag, name in tags.items():
                for step, value in logged[tag].items():
                    assert_true(value, probe.reference(seen(calls, kind)[step][name])[metric], metric, (tag, step))


def assert_true(value, true, metric, where):
    if isinstance(value, float):
        assert value == pytest.approx(true, rel=2e-3, abs=SHARES.get(metric, 1e-7)), where
        return
    assert value.num == pytest.approx(len(true)), where
    edges, shares = np.array(value.bucket_limit)[:-1], np.cumsum(value.bucket)[:-1] / value.num
    ordered, slack = np.sort(true), 1e-3 * np.abs(edges) + 1e-6 * true.std()
    least, most = (np.searchsorted(ordered, edges + side * slack, "right") / len(true) for side in (-1, 1))
    assert (least - 0.02 <= shares).all() and (shares <= most + 0.02).all(), where


def test_every_metric_belongs_to_one_probe():
    declared = [metric for probe in PROBES for metric in probe.metrics]
    assert len(declared) == len(set(declared))
    for metric in (metric for metric in metrics.TABLE if metric.record):
        assert [probe.record for probe in PROBES if metric.base in probe.metrics] == [metric.record]


@pytest.mark.parametrize("micro_batches", [1, 4])
@pytest.mark.parametrize("row", RECORDS)
def test_each_row_alone(folder, device, row, micro_batches):
    probed.record(folder, row, micro_batches, device)
    check(folder, [row], micro_batches)


def test_torch_s_own_operations(folder, monkeypatch):
    monkeypatch.setenv("HOOKLOG_KERNELS", "torch")
    probed.record(folder, RECORDS)
    check(folder, RECORDS)


@pytest.mark.parametrize("way", ["foreach", "fused"])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_the_state_of_each_adam(folder, device, kind, way):
    probed.record(folder, "optimizer", device=device, kind=kind, **{way: True})
    check(folder, ["optimizer"], kind=kind)


@pytest.mark.slow
def test_compiled(folder):
    torch.compiler.reset()
    rows = [row for row in RECORDS if row != "inputs"]  # a graph's own input has no gradient hook
    probed.record(folder, rows, wrap=lambda model: torch.compile(model, backend="aot_eager", fullgraph=True))
    check(folder, rows)


@pytest.mark.slow
def test_two_ranks(tmp_path):
    ways = ["DDP", *["FSDP2"] * HAS_FSDP2]
    torchrun(2, SCRIPT, tmp_path, *ways)
    for way in ways:
        check(tmp_path / way, RECORDS, calls=2)


@pytest.mark.slow
@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton 3.3 or later")
def test_the_triton_kernel(tmp_path):
    run_python(SCRIPT, tmp_path, "alone", HOOKLOG_KERNELS="triton", TRITON_INTERPRET="1")
    check(tmp_path / "alone", ["activations", "gradients"])


def test_the_option_takes_what_the_probes_declare():
    assert set(RECORDS) == {probe.record for probe in PROBES if probe.record}
