"""Which values: every dtype and layout, at any magnitude."""

import math
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import Logged, check_statistics, sgd, tapped
from torch import nn

import hooklog

pytestmark = pytest.mark.usefixtures("either_build")
approx = pytest.approx
seeded = settings(
    max_examples=120, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)


def figures(logged, *metrics):
    return tuple(logged[f"activation_{metric}/model"][0] for metric in metrics)


def test_nan_is_counted_and_left_out(folder):
    logged = tapped(folder, torch.tensor([1, 2, 3, math.nan]))
    assert figures(logged, "min", "max", "nonfinite") == (1, 3, 1) and logged["activations/model"][0].num == 3


def test_all_nan_gives_only_the_count(folder):
    logged = tapped(folder, torch.full((20_000,), math.nan))
    assert logged.scalars() == {("activation_nonfinite/model", 0): 20_000} and not logged.names("activations")


@pytest.mark.parametrize("tensor", [torch.zeros(0, 4), torch.ones(3, dtype=torch.bool), torch.ones(3, device="meta")])
def test_what_has_no_values_is_passed_over(folder, tensor):
    assert not tapped(folder, tensor).scalars()


def test_bfloat16_keeps_its_range(folder):
    logged = tapped(folder, torch.tensor([1e5, 1e-9], dtype=torch.bfloat16))
    assert figures(logged, "max", "min") == (99840, approx(9.97e-10, rel=1e-3, abs=0))


def test_complex_values_are_magnitudes(folder):
    assert figures(tapped(folder, torch.tensor([3 + 4j, 5j]).conj()), "min", "max") == (5, 5)


@pytest.mark.parametrize("size", [1, 100, 100_000])
def test_a_constant_is_one_spike(folder, size):
    logged = tapped(folder, torch.full((size,), 0.25), torch.full((size,), 0.25))
    histogram = logged["activations/model"][0]
    assert (histogram.min, histogram.max, list(histogram.bucket_limit)) == (0.25, 0.25, [0.25])
    assert figures(logged, "std") == (0,)


def densities(histogram, cells=9):
    """The share in each of some equal cells of its span, as a chart would draw it."""
    edges = np.linspace(histogram.min, histogram.max, cells + 1)
    return np.diff(cumulative(histogram, edges))


def cumulative(histogram, points):
    shares = np.cumsum([0, *histogram.bucket]) / histogram.num
    return np.interp(points, [np.nextafter(histogram.min, -np.inf), *histogram.bucket_limit], shares)


def test_a_narrow_bell_far_from_zero(folder):
    logged = tapped(folder, 0.97 + 0.002 * torch.randn(200_000))
    assert figures(logged, "std") == (approx(0.002, rel=0.01),)
    assert (densities(logged["activations/model"][0]) > 0.1).sum() == 3


@pytest.mark.parametrize("tails", ["fold", "keep"])
def test_one_far_outlier(folder, tails):
    values = torch.randn(1_000_000)
    values[17] = 1e4
    logged = tapped(folder, values, tails=tails)
    histogram = logged["activations/model"][0]
    assert figures(logged, "max") == (1e4,)
    assert histogram.max == 1e4 if tails == "keep" else densities(histogram).max() < 0.5


def test_a_rare_value_among_zeros_is_no_false_block(folder):
    values = torch.zeros(1_000_000)
    values[5] = 3
    histogram = tapped(folder, values)["activations/model"][0]
    assert cumulative(histogram, [0])[0] > 0.999 and histogram.max == 3


DISTRIBUTIONS = {
    "normal": lambda: torch.randn(600_000),
    "relu": lambda: torch.randn(600_000).relu(),
    "clamped": lambda: (4 * torch.randn(600_000)).clamp(-1, 6),
    "spike inside": lambda: torch.randn(600_000) * (torch.rand(600_000) > 0.3),
    "lognormal": lambda: (2 * torch.randn(600_000)).exp(),
    "two modes": lambda: torch.randn(600_000) * 0.01 + torch.randint(2, (600_000,)) * 10,
    "integers": lambda: torch.randint(12, (600_000,)),
    "sorted": lambda: torch.randn(600_000).sort().values,
    "by channel": lambda: torch.randn(8192, 64) * 0.1 + torch.arange(64),
    "by channel, in chunks": lambda: torch.randn(2**16, 64) * 0.1 + torch.arange(64),
    "by channel, just over the draw": lambda: torch.randn(4096, 3) * 0.1 + torch.arange(3),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_the_cumulative_share_is_within_two_percent(folder, name):
    values = DISTRIBUTIONS[name]()
    logged = tapped(folder, values)
    histogram, ordered = logged["activations/model"][0], np.sort(values.double().flatten().numpy())
    points = np.concatenate([ordered[:: len(ordered) // 997], histogram.bucket_limit])
    truth = ordered.searchsorted(points, side="right") / len(ordered)
    assert np.abs(cumulative(histogram, points) - truth).max() < 0.02
    assert figures(logged, "zeros") == (approx((ordered == 0).mean(), abs=0.02),)
    assert len(histogram.bucket) <= 64


@pytest.mark.parametrize("name", ["normal", "relu", "integers", "by channel, in chunks"])
def test_all_values_give_exact_counts(folder, name):
    values = DISTRIBUTIONS[name]()
    histogram = tapped(folder, values, values[:100], histogram_values=None, bins=20)["activations/model"][0]
    ordered = np.sort(torch.cat([values, values[:100]]).double().flatten().numpy())
    assert np.cumsum(histogram.bucket).tolist() == ordered.searchsorted(histogram.bucket_limit, side="right").tolist()
    assert len(histogram.bucket) <= 20


def test_calls_of_unequal_size_weigh_in_by_size(folder):
    parts = [torch.zeros(90_000), *(torch.ones(10) for _ in range(1000))]
    logged = tapped(folder, *parts)
    check_statistics(logged, "model", torch.cat(parts))
    assert figures(logged, "zeros") == (approx(0.9, abs=0.005),)


def nested(values, layout):
    return torch.nested.nested_tensor([values[:3], values[3:]], layout=layout)


def by_channel(values):
    return torch.quantize_per_channel(
        values, torch.full((len(values),), 0.1), torch.zeros(len(values)).long(), 0, torch.qint8
    )


FORMS = {
    "fp8": lambda v: (v.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn).float()),
    "uint8": lambda v: (v.abs().byte(), v.abs().byte()),
    "large int64": lambda v: (v.long() + 2**40, v.long() + 2**40),
    "quantized": lambda v: (q := torch.quantize_per_tensor(v, 0.1, 3, torch.qint8), q.dequantize()),
    "quantized by channel": lambda v: (by_channel(v), by_channel(v).dequantize()),
    "sparse": lambda v: (v.relu().to_sparse(), v.relu()),
    "sparse rows": lambda v: (v.relu().to_sparse_csr(), v.relu()),
    "nested": lambda v: (nested(v, torch.strided), v),
    "jagged": lambda v: (nested(v, torch.jagged), v),
    "mkldnn": lambda v: (v.to_mkldnn(), v),
    "channels last": lambda v: (v.view(-1, 4, 2, 2).contiguous(memory_format=torch.channels_last), v),
    "negated view": lambda v: (torch.complex(v, v).conj().imag, -v),
    "subclass": lambda v: (v.as_subclass(type("Marked", (torch.Tensor,), {})), v),
    "0-d": lambda v: (v[0, 0], v[0, 0]),
}


@pytest.mark.filterwarnings("ignore::UserWarning:test_values")
@pytest.mark.parametrize("rows", [8, 2000])
@pytest.mark.parametrize("form", FORMS)
def test_other_forms_give_the_values_they_stand_for(folder, form, rows):
    tensor, values = FORMS[form](3 * torch.randn(rows, 16))
    check_statistics(tapped(folder, tensor), "model", values)


@st.composite
def tensors(draw, dtype, exponent, nonfinite=True):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 7, 33, 64]), max_size=4).filter(lambda s: math.prod(s) < 200_000))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    offset = draw(st.sampled_from([0, 0, 1, -30, 1e3, 1e6]))
    values = (torch.randn(shape, generator=generator, dtype=torch.float64) + offset) / (6 + abs(offset))
    tensor = (values * 10.0**exponent).to(dtype)
    for poison in draw(st.lists(st.sampled_from([math.nan, math.inf, -math.inf]), max_size=2 * nonfinite)):
        tensor.view(-1)[draw(st.integers(0, tensor.numel() - 1))] = poison
    arrangement = draw(st.sampled_from(["plain", "permuted", "sliced", "expanded"])) if shape else "plain"
    if arrangement == "permuted":
        return tensor.permute(draw(st.permutations(range(len(shape)))))
    return {"plain": tensor, "sliced": shape and tensor[..., ::2], "expanded": tensor.expand(3, *shape)}[arrangement]


RANGES = {torch.float32: 38, torch.bfloat16: 38, torch.float16: 4, torch.float64: 300}


@st.composite
def calls(draw, nonfinite=True):
    dtype = draw(st.sampled_from(list(RANGES)))
    exponent = draw(st.sampled_from([0, 0, RANGES[dtype], -RANGES[dtype], RANGES[dtype] // 2, -RANGES[dtype] // 2]))
    return draw(st.lists(tensors(dtype, exponent, nonfinite), min_size=1, max_size=3))


@pytest.mark.slow
@seeded
@given(calls(), st.sampled_from([64, 8192, None]), st.sampled_from([2**20, 5000]))
def test_statistics_match_float64(monkeypatch, parts, histogram_values, chunk):
    monkeypatch.setattr("hooklog.core.reduce.layouts._HOST_CHUNK", chunk)
    with tempfile.TemporaryDirectory() as folder:
        logged = tapped(folder, *parts, histogram_values=histogram_values)
    check_statistics(logged, "model", torch.cat([part.double().flatten() for part in parts]))


@pytest.mark.slow
@seeded
@given(calls(nonfinite=False), st.sampled_from([2**20, 5000]))
def test_norms_match_float64(monkeypatch, gradients, chunk):
    monkeypatch.setattr("hooklog.core.reduce.layouts._HOST_CHUNK", chunk)
    model = nn.Identity()
    with tempfile.TemporaryDirectory() as folder:
        with hooklog.watch(model, folder, manual_step=True, strict=True, diagnose=False):
            for gradient in gradients:
                model(torch.zeros_like(gradient, requires_grad=True) * 1).backward(gradient)
        logged = Logged(folder)
    expected = math.hypot(*torch.cat([gradient.double().flatten() for gradient in gradients]).tolist())
    assert logged["grad_output_norm/model"][0] == approx(expected, rel=1e-3, abs=0)


def test_a_norm_over_many_millions_of_values(folder):
    model = nn.Linear(8192, 4096, bias=False)
    with hooklog.watch(model, folder):
        (model(torch.full((1, 8192), 0.3)) * 0.7).sum().backward()
        sgd(model).step()
    assert Logged(folder)["grad_norm/weight"][0] == approx(0.21 * (8192 * 4096) ** 0.5, rel=2e-4)


@pytest.mark.parametrize("bins", [2, 7, 64])
@pytest.mark.parametrize("spikes", [30, 64, 150])
def test_more_spikes_than_buckets(folder, spikes, bins):
    values = torch.randn(spikes).repeat(32)
    logged = tapped(folder, values, bins=bins)
    check_statistics(logged, "model", values)
    histogram = logged["activations/model"][0]
    assert len(histogram.bucket) <= bins
    assert np.cumsum(histogram.bucket).tolist() == [(values.double() <= edge).sum() for edge in histogram.bucket_limit]
    assert max(histogram.bucket) / histogram.num <= max(4 / bins, 1 / spikes)


@pytest.mark.parametrize("dead", [0, 1, 150])
@pytest.mark.parametrize("shape", [(64, 200), (3000, 200), (4, 200, 30, 30)])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU])
def test_a_unit_that_fires_once_is_not_dead(folder, activation, shape, dead):
    inputs = torch.rand(shape) + 1
    inputs[:, : dead + 2] = -10
    inputs[-1, dead : dead + 1].view(-1)[-1] = 1
    inputs[-1, dead + 1 : dead + 2].view(-1)[-1] = -0.7  # only GELU passes this on
    model = activation()
    with hooklog.watch(model, folder, manual_step=True, diagnose=False, strict=True):
        model(inputs)
    assert Logged(folder)["dead_units/model"][0] == approx((dead + (activation is nn.ReLU)) / 200)


def test_measuring_is_not_cast_by_autocast(folder):
    values = torch.randn(300_000) + 0.3
    with torch.autocast("cpu", torch.bfloat16):
        check_statistics(tapped(folder, values), "model", values, rel=1e-5)


def test_any_name_makes_a_tag(folder):
    name = "слой \N{SNOWMAN}" * 30
    check_statistics(tapped(folder, torch.arange(9.0), prefix=name + "."), name + ".model", torch.arange(9.0))
