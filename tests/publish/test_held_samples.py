"""A rank's sample that only its next step hands over, while that step waits for rank 0."""

import pytest
from test_distributed import Ranks

pytestmark = pytest.mark.slow

RANK_0_ALONE = ["rank_0_flushes", "rank_0_flushes_and_saves_for_long", "rank_0_flushes_and_all_configure"]
SCENARIOS = [*RANK_0_ALONE, "all_flush_and_rank_1_late"]


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, device_of_the_run):
    return Ranks(tmp_path_factory.mktemp("held"), 2, SCENARIOS, "held_samples.py", device_of_the_run)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_sample_has_both_ranks_figures_and_every_step_one_loss(two_ranks, device, scenario):
    logged = two_ranks.logged(scenario)
    counts = {step: histogram.num for step, histogram in logged["activations/0"].items()}
    assert counts.keys() >= {0, 2, 4} and set(counts.values()) == {2 * 8 * 4}
    assert list(logged["overview/loss"]) == list(range(6))
    two_ranks.assert_warned(scenario)


@pytest.mark.parametrize("scenario", RANK_0_ALONE)
def test_a_flush_on_rank_0_alone_writes_the_losses_and_leaves_the_sample_for_later(two_ranks, device, scenario):
    assert two_ranks.said(scenario)["result"] == {"samples": [0], "losses": [0, 1, 2]}


def test_once_all_ranks_have_flushed_everything_is_on_disk(two_ranks, device):
    assert two_ranks.said("all_flush_and_rank_1_late", rank=1)["result"] == {"samples": [0, 2], "losses": [0, 1, 2]}
