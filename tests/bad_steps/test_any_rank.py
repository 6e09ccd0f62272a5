"""A bad batch on a rank other than 0, with two real processes."""

import json
import math
from pathlib import Path

import pytest
import torch
from planted import BAD, STEP, batch_of, kinds, same, with_huge_inputs, with_nans
from support import torchrun

import hooklog

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(2, Path(__file__).with_name("on_two_ranks.py"), folder)
    return folder


def outcomes(root, name):
    return [json.loads((root / f"{rank}.json").read_text())[name] for rank in range(2)]


@pytest.mark.parametrize(
    ("name", "kind", "layer"),
    [("nan", "nonfinite", "loss"), ("sampled nan", "nonfinite", "input"), ("spike", "loss_spike", "loss")],
)
def test_default_options_name_the_rank(root, name, kind, layer):
    run = hooklog.read(root / name)
    assert kinds(run.findings) == [(kind, layer, STEP)] and "rank 1" in run.findings[0].message
    assert outcomes(root, name)[0]["findings"] == list(map(str, run.findings)) and run.bad_steps == []
    own = run.scalars("overview/loss")[STEP]
    assert math.isfinite(own) and own < 1


@pytest.mark.parametrize("option", ["kept", "stopped"])
@pytest.mark.parametrize(("name", "spoil"), [("nan", with_nans), ("spike", with_huge_inputs)])
def test_that_rank_writes_its_own_batch(root, option, name, spoil):
    run = hooklog.read(root / f"{option} {name}")
    (kept,), (found,) = run.bad_steps, run.findings
    assert (kept.step, kept.rank, sorted(kept.examples[:4])) == (STEP, 1, BAD)
    assert (found.step, found.kind) == (STEP, kept.kind) and found.message.startswith("On rank 1:")
    assert same(torch.load(kept.path, weights_only=True)["micro_batches"][0]["args"][0], batch_of(STEP, spoil)[0])


@pytest.mark.parametrize(("name", "kind"), [("stopped nan", "nonfinite"), ("stopped spike", "loss_spike")])
def test_all_ranks_stop_at_the_same_step(root, name, kind):
    first, second = outcomes(root, name)
    assert first["stops"] == [[STEP, kind, []]] and [stop[:2] for stop in second["stops"]] == [[STEP, kind]]
    assert first["weights"] == second["weights"] != "nan"


def test_no_rank_hangs_for_one_that_stays_away(root):
    assert all("must be set on every rank" in refusal for refusal in outcomes(root, "alone"))
    assert outcomes(root, "uneven") == [0, 0] and [one.step for one in hooklog.read(root / "uneven").bad_steps] == [4]
