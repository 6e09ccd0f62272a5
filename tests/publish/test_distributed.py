"""Real processes over gloo on loopback, against one process on the joined batch."""

import importlib.util
import json
import math
import os
from pathlib import Path

import fake_cuda
import pytest
import torch
from scripts.ranks import DATA, OPTIONS, build, fit
from support import HAS_FSDP2, LOOPBACK, TESTS, Logged, assert_same_figures, run_on_cuda, run_python, torchrun

import hooklog

pytestmark = pytest.mark.slow

LAYERS = {"0", "1", "2", "3", "4"}
POOLED = ["ddp", "ddp_wrapped_after_watch", "fsdp2", "fsdp2_sharded_after_watch", "tensor_parallel"]
POOLED += ["slow_to_start", "elastic_restart"]
OTHERS = """
    ddp_compiled tensor_parallel_plain_outputs fsdp1 fsdp1_with_original_parameters one_and_five nan_on_the_last_rank
    flight_recorder scaler_overflow capture_on_every_rank only_rank_0_watches only_rank_0_watches_fsdp2
    large_message only_rank_1_watches unrelated_models clock_options incident_before_an_older_sample
    ddp_bypassed ddp_bypassed_and_made_after_watch lagging_rank dead_rank
"""
ON_FOUR = ["ddp", "fsdp2", "hsdp", "tensor_parallel", "fsdp2_with_tensor_parallel"]
# Each rank has its own, and rank 0's is written.
LOSS = "overview/loss"


def obstacle(scenario, device):
    """Why a scenario cannot run here, if it cannot."""
    is_sharded = any(word in scenario for word in ("fsdp", "hsdp", "tensor_parallel"))
    if device == "cuda" and is_sharded and not fake_cuda.is_installed():
        return "sharding on a real GPU needs NCCL, and a GPU for each rank"
    if not HAS_FSDP2 and ("fsdp2" in scenario or scenario == "hsdp"):
        return "this torch cannot run FSDP2 on a CPU"
    return None


class Ranks:
    def __init__(self, root, count, scenarios, script="ranks.py", device="cpu"):
        self.root, self._device = root, device
        possible = [name for name in scenarios if not obstacle(name, device)]
        torchrun(count, TESTS / "scripts" / script, root, *possible, device=device)

    def _require(self, name):
        if reason := obstacle(name, self._device):
            pytest.skip(reason)

    def logged(self, name):
        self._require(name)
        return Logged(self.root / name)

    def said(self, name, rank=0):
        self._require(name)
        return json.loads((self.root / f"{name}.{rank}.json").read_text())

    def marks(self, name):
        """The ranks behind each layer whose figures are not those of all."""
        text = list(self.logged(name)["hooklog/layers"].values())[-1]
        layers = json.loads(text.strip("`").removeprefix("json"))["layers"]
        return {layer["name"]: layer["ranks"] for layer in layers if "ranks" in layer}

    def assert_warned(self, name, *phrases, rank=0):
        said = self.said(name, rank)["warnings"]
        assert len(said) == len(phrases) and all(any(phrase in line for line in said) for phrase in phrases), said


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, device_of_the_run):
    return Ranks(tmp_path_factory.mktemp("two"), 2, POOLED + OTHERS.split(), device=device_of_the_run)


@pytest.fixture
def two(two_ranks, device):
    """Two ranks on the run's device. What they are compared with is always from the CPU."""
    return two_ranks


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    return Ranks(tmp_path_factory.mktemp("four"), 4, ON_FOUR)


@pytest.fixture
def joined(tmp_path):
    model = build()
    with hooklog.watch(model, tmp_path / "joined", **OPTIONS):
        fit(model)
    return Logged(tmp_path / "joined")


def only(logged, *metrics, steps=(0, 1, 2), names=None):
    return {
        (tag, step): value
        for (tag, step), value in logged.scalars().items()
        if tag not in (LOSS, "overview/learning_rate")
        and tag.partition("/")[0] in metrics
        and step in steps
        and (names is None or tag.partition("/")[2] in names)
    }


def assert_agree(actual, expected, *metrics, **where):
    wanted = only(expected, *metrics, **where)
    assert wanted and only(actual, *metrics, **where) == pytest.approx(wanted, rel=1e-4, abs=1e-6)


OF_PARAMETERS = ("grad_norm", "weight_norm", "update_ratio", "overview")
OF_LAYERS = ("activation_mean", "activation_std", "activation_min", "activation_max", "grad_output_norm")


def check_pooled(ranks, name, joined):
    logged = ranks.logged(name)
    ranks.assert_warned(name)
    assert len(os.listdir(ranks.root / name)) == 1
    if "tensor_parallel" not in name:
        assert_same_figures(logged, joined, same_draws=False, but=[LOSS])
        assert logged["dead_units/1"][0] >= 0.25 and ranks.marks(name) == {}
        return
    assert_agree(logged, joined, *OF_PARAMETERS)
    assert_agree(logged, joined, *OF_LAYERS, names={"0", "1"})
    assert ranks.marks(name) == {"2": [0], "3": [0], "4": [0]}


@pytest.mark.parametrize("name", POOLED)
def test_two_ranks_give_the_figures_of_one_process(two, joined, name):
    check_pooled(two, name, joined)


@pytest.mark.parametrize("name", ON_FOUR)
def test_four_ranks_give_the_figures_of_one_process(four, joined, name):
    check_pooled(four, name, joined)


def check_lightning(strategies, run=run_python, **environment):
    model = build()
    with hooklog.watch(model, "joined", include=["*", torch.nn.Sequential], **OPTIONS):
        fit(model)
    run(TESTS / "scripts" / "lightning_ranks.py", *strategies, **LOOPBACK, **environment)
    for logged in map(Logged, strategies):
        assert_same_figures(logged, Logged("joined"), same_draws=False, but=[LOSS])
        assert "activations/model" in logged
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "strategies", [["ddp", "model_parallel"] if HAS_FSDP2 else ["ddp"], ["ddp_spawn"]], ids=" and ".join
)
def test_lightning_strategies(strategies):
    check_lightning(strategies)


def test_lightning_with_a_gpu_for_each_rank(two_gpus):
    check_lightning(["ddp"], run_on_cuda, HOOKLOG_TEST_DEVICE="cuda")


@pytest.mark.parametrize("name", ["ddp", "fsdp2", "fsdp1"])
def test_the_loss_is_rank_0_s_own(two, name):
    own = build()(DATA[0, :, :4]).square().mean().item()
    assert list(two.logged(name)[LOSS]) == [0, 1, 2] and two.logged(name)[LOSS][0] == pytest.approx(own)


@pytest.mark.parametrize("name", ["ddp_bypassed", "ddp_bypassed_and_made_after_watch"])
def test_replicas_that_have_parted(two, name):
    assert two.said(name)["result"] == [["replica_drift", "0", 1]]


def test_training_is_unchanged_and_only_rank_0_has_a_folder(two):
    assert two.said("ddp")["result"] == {"log_dir": str(two.root / "ddp"), "identical": True, "findings": 0}
    assert two.said("ddp", 1)["result"] == {"log_dir": None, "identical": True, "findings": 0}


def test_a_pooled_histogram(four):
    values = build()[0](DATA[0].flatten(0, 1)).flatten()
    histogram = four.logged("ddp")["activations/0"][0]
    shares = torch.tensor(histogram.bucket).cumsum(0) / histogram.num
    true = torch.tensor([(values <= limit).float().mean() for limit in histogram.bucket_limit])
    assert (shares - true).abs().max() < 0.02


def test_compiled_under_ddp(two, joined):
    two.assert_warned("ddp_compiled")
    assert_agree(two.logged("ddp_compiled"), joined, *OF_LAYERS, "grad_norm", steps=(0, 2))


def test_the_gradient_is_the_mean_over_ranks(two):
    assert two.logged("one_and_five")["grad_norm/weight"] == {0: 3}


def test_plain_outputs_under_tensor_parallelism_are_rank_0s_own(two, joined):
    name = "tensor_parallel_plain_outputs"
    assert_agree(two.logged(name), joined, *OF_PARAMETERS)
    assert_agree(two.logged(name), joined, *OF_LAYERS, names={"2", "3", "4"})
    assert two.marks(name) == {layer: [0] for layer in LAYERS}
    assert two.logged(name)["activations/0"][0].num == 16 * 1200


@pytest.mark.parametrize("name", ["fsdp1", "fsdp1_with_original_parameters"])
def test_fsdp1_gives_its_layers_and_never_a_shards_norm(two, joined, name):
    two.assert_warned(name, "FSDP1 keeps parameters and gradients in pieces")
    assert_agree(two.logged(name), joined, *OF_LAYERS)
    assert only(two.logged(name), *OF_PARAMETERS) == {}


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs: pip install deepspeed")
def test_deepspeed_gives_its_layers_and_never_a_shards_norm(tmp_path, joined):
    ranks = Ranks(tmp_path, 2, [], "deepspeed_ranks.py")
    for stage in range(4):
        assert_agree(ranks.logged(f"stage{stage}"), joined, *OF_LAYERS)
        assert only(ranks.logged(f"stage{stage}"), *OF_PARAMETERS) == {}
    scaled = ranks.logged("fp16")
    assert scaled["activation_std/2"] == pytest.approx(joined["activation_std/2"], rel=0.01)
    assert only(scaled, "grad_output_norm", *OF_PARAMETERS) == {}


def test_a_nan_on_any_rank_is_counted(two):
    assert two.logged("nan_on_the_last_rank")["activation_nonfinite/0"][1] == 2400
    for name in ("nan_on_the_last_rank", "flight_recorder", "incident_before_an_older_sample"):
        assert two.said(name)["result"] == [["nonfinite", "input", 1]]


def test_an_overflow_on_one_rank_is_replaced_on_all(two):
    logged = two.logged("scaler_overflow")
    two.assert_warned("scaler_overflow")
    assert logged["grad_norm/weight"] == {1: 3} and logged["activation_max/model"] == pytest.approx({0: 1e36, 1: 5})


def test_a_capture_pools_too(two):
    assert two.logged("capture_on_every_rank")["val_activations/4"][3].num == 2 * 8 * 3


def test_a_sample_larger_than_the_store_takes_at_once(two):
    two.assert_warned("large_message")
    assert two.logged("large_message")["activations/model"][0].num == 2 * 1000 * 3000


def test_watching_on_rank_0_alone(two, joined):
    logged = two.logged("only_rank_0_watches")
    two.assert_warned("only_rank_0_watches", "rank 1 sent nothing")
    assert_agree(logged, joined, *OF_PARAMETERS)
    assert two.marks("only_rank_0_watches") == {layer: [0] for layer in LAYERS}
    own = build()(DATA[0, :, :4].flatten(0, 1))
    assert logged["activation_std/4"][0] == pytest.approx(own.std(correction=0).item(), rel=1e-4)
    assert logged["grad_output_norm/4"][0] == pytest.approx(math.sqrt(own.square().sum().item()) * 2 / 24, rel=1e-4)


def test_absent_shards_are_left_out(two):
    name = "only_rank_0_watches_fsdp2"
    two.assert_warned(name, "rank 1 sent nothing", "Call watch on every rank")
    assert only(two.logged(name), *OF_PARAMETERS) == {} and two.logged(name).names("activations") == LAYERS


def test_watching_on_another_rank_alone(two):
    two.assert_warned("only_rank_1_watches", "only rank 0 writes", rank=1)
    assert not (two.root / "only_rank_1_watches").exists()


def test_ranks_that_share_no_model_are_not_pooled(two):
    two.assert_warned("unrelated_models", "rank 0's own")
    assert two.marks("unrelated_models") == {layer: [0] for layer in LAYERS}


def test_options_that_go_by_the_clock_are_refused(two):
    assert "Use every instead" in two.said("clock_options")["result"]


@pytest.mark.parametrize(("name", "rows"), [("lagging_rank", [16, 8, 8]), ("dead_rank", [16, 16, 8])])
def test_a_rank_that_lags_or_dies_hangs_nothing(two, joined, name, rows):
    two.assert_warned(name, f"rank 1 sent nothing for step {rows.index(8)}")
    assert [histogram.num / 3 for histogram in two.logged(name)["activations/4"].values()] == rows
    assert_agree(two.logged(name), joined, *OF_PARAMETERS)
