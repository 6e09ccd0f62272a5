"""The one tester of all probes. A new row of the table of metrics is checked here with no test of its own."""

import pytest
from scripts import probed
from support import HAS_TRITON, TESTS, Logged, run_python, torchrun

from hooklog.config.options import RECORDS
from hooklog.schema import metrics

SCRIPT = TESTS / "scripts" / "probed.py"
# A healthy network has none.
_ABSENT = {metrics.ACTIVATION_NONFINITE}

each_row = pytest.mark.parametrize("row", RECORDS)


def figures(folder, row):
    logged, found = Logged(folder), {}
    for metric in (metric for metric in metrics.TABLE if metric.record == row and metric.base not in _ABSENT):
        of_model = metric.subject == "model"
        tags = [f"overview/{metric.base}"] if of_model else [f"{metric.base}/{n}" for n in logged.names(metric.base)]
        assert tags and all(logged[tag] for tag in tags), f"{metric.base} was not written"
        for tag in tags:
            for step, value in logged[tag].items():
                if metric.kind == "histogram":
                    found[tag, step, "count"] = value.num
                    found[tag, step, "squares"] = value.sum_squares
                    value = value.sum / value.num
                found[tag, step, ""] = value
    return found


def assert_as_the_whole_batch(folder, row, recorded=None):
    probed.record("whole", recorded or row)
    assert figures(folder, row) == pytest.approx(figures("whole", row), rel=1e-4, abs=1e-6)


@each_row
def test_micro_batches(folder, row):
    probed.record(folder, row, micro_batches=4)
    assert_as_the_whole_batch(folder, row)


@each_row
def test_torch_s_own_operations(folder, monkeypatch, row):
    with monkeypatch.context() as patch:
        patch.setenv("HOOKLOG_KERNELS", "torch")
        probed.record(folder, row)
    assert_as_the_whole_batch(folder, row)


@pytest.fixture(scope="module", params=["two ranks", "the Triton kernel"])
def elsewhere(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("probed")
    if request.param == "two ranks":
        torchrun(2, SCRIPT, folder)
    else:
        if not HAS_TRITON:
            pytest.skip("needs Triton 3.3 or later")
        run_python(SCRIPT, folder, HOOKLOG_KERNELS="triton", TRITON_INTERPRET="1")
    return folder


@pytest.mark.slow
@each_row
def test_in_another_process(elsewhere, row):
    assert_as_the_whole_batch(elsewhere, row, RECORDS)
