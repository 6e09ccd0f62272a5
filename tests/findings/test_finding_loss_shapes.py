"""Which shapes of the loss are spikes, and what a spike's finding says."""

import math

import pytest
import torch
from scripted import table
from torch import nn

import hooklog


def watched(folder, losses, state=None):
    model = nn.Linear(2, 1)
    with hooklog.watch(model, folder, manual_step=True, every=1000, strict=True) as watcher:
        if state is not None:
            watcher.load_state_dict(state)
        model(torch.ones(2))
        for loss in losses:
            watcher.log("loss", loss)
            watcher.step()
    return watcher


def around(level, steps=60, noise=0.03):
    return [level * (1 + noise * math.sin(step)) for step in range(steps)]


def noisy(level, steps=60):
    return around(level, steps, noise=0.9)


def falling(start, end, steps):
    return [(start + (end - start) * step / steps) * loss for step, loss in enumerate(around(1, steps, 0.01))]


def climbing(start, factor, steps):
    return [start * factor**step for step in range(1, steps + 1)]


OPENING = falling(2.3, 0.5, 30) + around(0.5)


@table(
    ("losses", "step"),
    {
        "early in a falling loss": ([*falling(5.6, 3.4, 23), 8.2, *around(3.3)], 23),
        "in the first steps, where the noise is not known": ([*around(3, 10), 8.0, *around(3)], None),
        "a climb of a hundredfold in five steps": ([2.3, *noisy(0.1), *climbing(0.1, 2.5, 5), *around(10)], 61),
        "a climb by small factors": ([*around(0.5), *climbing(0.5, 1.4, 10), *around(14)], 60),
        "a swell to a few times the usual": ([*around(0.5), *climbing(0.5, 1.2, 8), *around(2)], None),
        "a rise over many steps": ([*around(0.5), *climbing(0.5, 1.1, 40), *around(22)], None),
        "a leap within a slow wave": ([*(2 + math.sin(step / 9) for step in range(100)), 5.0, *around(2)], None),
        "a leap in the last steps that is back": ([*noisy(0.1), 20.0, *noisy(0.1, 6)], 60),
        "one that is still up, and may be another task": ([*noisy(0.1), *around(20, 6)], None),
        "a fresh start in the last steps": ([*OPENING, *OPENING[:10]], None),
        "a leap within the noise": ([*noisy(1), 5.0, *noisy(1)], None),
        "a smooth loss that is nearly gone": ([2.3, *around(0.01, 200), 0.1, *around(0.01)], None),
        "a smooth loss that stays up": ([*around(4), *around(76)], 60),
        "a hard batch, below the untrained loss": ([2.3, *noisy(0.05, 200), 1.5, *noisy(0.05)], None),
        "a small noisy loss": ([*noisy(0.01), 0.5, *noisy(0.01)], None),
        "a small noisy loss that leaps very far": ([*noisy(0.001), 0.5, *noisy(0.001)], 60),
        "a noisy loss that stays a few times above its start": ([2.3, *noisy(0.1), *around(5)], 61),
        "another task, with a far larger loss": ([*noisy(0.1), *around(20)], None),
        "such a leap that climbs on": ([*noisy(0.1), 20.0, *around(400)], 60),
        "a bad batch whose damage lasts": ([*noisy(0.1), 20.0, 0.1, 0.5, *around(10)], 60),
        "a loss that can be negative": ([-0.1, *around(1), 9.0, *around(1)], None),
        "training that starts afresh": ([*OPENING, *OPENING], None),
        "one batch as bad as the untrained model": ([*OPENING, 2.3, *around(0.5)], 90),
        "a fall back to the start that learns no more": ([*OPENING, *around(2.3)], 90),
        "a spike in a loss that never fell": ([*around(2.5), 5.0, *around(2.5)], 60),
    },
)
def test_a_loss_spike(folder, losses, step):
    found = [(finding.kind, finding.step) for finding in watched(folder, losses).findings]
    assert found == [("loss_spike", step)] * (step is not None)


def test_each_figure_of_a_climb_has_its_step(folder):
    losses = [*around(0.5), *climbing(0.5, 1.4, 10), *around(3)]
    (finding,) = watched(folder, losses).findings
    assert f"reached {losses[66]:.3g} at step 66" in finding.message
    assert f"peaked at {losses[69]:.3g} at step 69. At step 86 it was {losses[86]:.3g}" in finding.message


@pytest.mark.parametrize(
    ("spikes", "ending"),
    [(2, "1, at step 81."), (3, "2, at steps 81, 122."), (13, "12, the last 10 at steps 163, 204, 245, 286, ")],
)
def test_later_spikes_are_counted_and_listed_with_the_first(folder, caplog, spikes, ending):
    (finding,) = watched(folder, [*noisy(0.3, 40), 9.0] * spikes + noisy(0.3)).findings
    assert finding.step == 40 and f"Later spikes: {ending}" in finding.message
    assert hooklog.read(folder).findings == [finding]
    assert len(caplog.records) == 1


def test_spikes_are_counted_on_after_a_resume(tmp_path):
    losses = [*around(1, 40), 9.0, *around(1, 39)] * 2
    state = watched(tmp_path / "first", losses).state_dict()
    (finding,) = watched(tmp_path / "second", losses, state).findings
    assert finding.message.endswith("Later spikes: 3, at steps 120, 200, 280.")


@table(
    ("before", "has_diverged"),
    {
        "a climb": ([*around(1), 5.0, 50.0], True),
        "a hard batch, below the untrained loss": ([2.3, *around(0.01, 200), 0.5], False),
        "a loss that hardly rose": ([*around(1), 1.2], False),
    },
)
def test_a_nan_is_put_down_to_divergence_only_after_a_climb(folder, before, has_diverged):
    (finding,) = watched(folder, [*before, math.nan]).findings
    assert (finding.kind, finding.step, "diverged" in finding.message) == ("nonfinite", len(before), has_diverged)
