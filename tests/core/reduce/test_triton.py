"""The Triton kernel with no GPU: run by Triton's interpreter, and built ahead of time."""

import json

import cases
import pytest
import torch
from support import HAS_TRITON, TESTS, Logged, assert_same_figures, check_statistics, mlp, run_python

import hooklog

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not HAS_TRITON, reason="needs Triton 3.3 or later"),
]
INTERPRETED = {"HOOKLOG_KERNELS": "triton", "TRITON_INTERPRET": "1"}


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("interpreted")
    result = run_python(TESTS / "scripts" / "interpreted.py", folder, **INTERPRETED)
    return folder, json.loads(result.stdout.splitlines()[-1])


def test_the_common_cases(interpreted):
    cases.check(interpreted[0] / "common_cases", cases.all_cases(), rel=1e-5)


def test_each_tensor_takes_two_launches(interpreted):
    expected = {**dict.fromkeys(cases.all_cases(), 2), "float64": 0, "five axes apart": 0}
    assert interpreted[1]["common_cases"] == expected


def test_every_layout_in_a_gpus_tiles(interpreted):
    cases.check(interpreted[0] / "gpu_tiles", cases.layout_cases(), rel=1e-5)
    logged = Logged(interpreted[0] / "gpu_tiles")
    assert logged["grad_outputs/linear"] == logged["activations/linear"] != {}


def test_more_programs_than_are_joined_at_once(interpreted):
    check_statistics(Logged(interpreted[0] / "many_programs"), "plain", torch.arange(80_000.0), rel=1e-6)


def test_offsets_past_32_bits(interpreted):
    cases.check(
        interpreted[0] / "far_apart", {"": cases.Case(torch.arange(5.0)[:, None].expand(5, 64), layers=["relu"])}
    )


def test_each_value_is_read_once_and_never_copied(interpreted):
    traffic = interpreted[1]["traffic"]
    assert traffic["loaded"] == 2 * 300 * 400 + 8192
    # The interpreter itself makes a `new_empty` of no size from each argument.
    assert set(traffic["operations"]) <= {"aten::detach", "detach", "aten::new_empty"}


def test_a_run_is_the_same_as_on_the_torch_path(interpreted):
    folder = interpreted[0] / "training"
    logged, expected = Logged(folder / "triton"), Logged(folder / "torch")
    assert_same_figures(logged, expected, rel=1e-5)
    assert logged["activations/3.1"][0].bucket == expected["activations/3.1"][0].bucket
    assert logged["dead_units/0"][0] == logged["dead_units/1"][0] == 0.25
    torch.testing.assert_close(torch.load(folder / "triton.pt"), torch.load(folder / "torch.pt"), rtol=0, atol=0)


def test_a_nan_is_traced_to_its_layer(interpreted):
    assert interpreted[1]["nan_in_a_layer"] == [["nonfinite", "2"]]


@pytest.mark.parametrize(("fault", "reason"), [("no build", "ptxas failed"), ("wrong", "and PyTorch's are")])
def test_a_kernel_that_fails_its_check_is_one_warning(interpreted, fault, reason):
    (message,) = interpreted[1]["faults"][fault]
    assert "Triton kernel is not used" in message and reason in message
    cases.check(interpreted[0] / "faults" / fault, cases.layout_cases())


def test_no_triton_is_one_warning(folder):
    code = """
        import sys
        sys.modules["triton"] = None
        import hooklog
        from support import mlp, train, warns_once

        with warns_once("import of triton halted"), hooklog.watch(model := mlp(), sys.argv[1], every=1, strict=True):
            train(model, 2)
    """
    run_python(code, folder, **INTERPRETED)
    assert Logged(folder).steps() == [0, 1]


def test_an_unknown_path_is_refused(folder, monkeypatch):
    monkeypatch.setenv("HOOKLOG_KERNELS", "cuda")
    with pytest.raises(hooklog.ConfigError, match="HOOKLOG_KERNELS must be triton or torch"):
        hooklog.watch(mlp(), folder)


@pytest.mark.parametrize("target", ["cuda 80", "cuda 90", "hip gfx942"])
def test_every_variant_builds_with_no_spill_and_no_shape_adds_one(target, tmp_path):
    script = TESTS / "scripts" / "ahead_of_time.py"
    result = run_python(script, *target.split(), TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    # For each of three dtypes: `finish`, and `read_tiles` with and without statistics, aligned or not.
    expected = {"checked at first use": 15, "binaries": 15, "with wide loads": 6, "with atomics": 0}
    expected |= {"with uncoalesced loads": 0} | ({"with spills": 0} if target == "cuda 90" else {})
    assert json.loads(result.stdout.splitlines()[-1]) == expected
