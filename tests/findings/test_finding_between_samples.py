"""Losses that are sent between samples change no verdict, and a non-finite one does not wait for the next sample."""

import math

import pytest

from hooklog.config import Thresholds
from hooklog.findings.diagnoser import Diagnoser
from hooklog.stats.records import Facts, Report, StepFigures


def verdicts(losses, interim_every=None, sample_every=100):
    """Each finding, with the step of the snapshot that gave it."""
    diagnoser, waiting, found = Diagnoser(Thresholds(), False, ""), [], []
    for step, loss in enumerate([*losses, None]):
        is_end, is_sample = loss is None, loss is not None and step % sample_every == 0
        waiting += [] if is_end else [StepFigures(step, 0.0, {"loss": loss})]
        is_interim = bool(interim_every) and step % interim_every == 0 and not (is_sample or is_end)
        if is_end or is_sample or is_interim:
            facts = Facts(step, 0.0, 0.0, has_no_sample=not is_sample, is_interim=is_interim)
            found += [(step, finding) for finding in diagnoser.examine(Report(facts, scalars=waiting))]
            waiting = []
    return found


def noisy(steps):
    return [0.3 + 0.25 * math.sin(step) for step in range(steps)]


@pytest.mark.parametrize("interim_every", [1, 7])
@pytest.mark.parametrize(
    ("losses", "kinds"),
    [
        ([*noisy(130), 40.0, *noisy(120)], ["loss_spike"]),
        ([*noisy(130), 40.0, *noisy(14)], ["loss_spike"]),
        ([*noisy(130), 40.0, 3.0, *[20.0] * 120], []),
    ],
    ids=["a spike", "a spike in the last steps", "another task"],
)
def test_a_leap_is_judged_alike(losses, kinds, interim_every):
    assert [finding.kind for _, finding in verdicts(losses)] == kinds
    assert verdicts(losses, interim_every) == verdicts(losses)


def test_a_nonfinite_loss_is_reported_with_the_next_snapshot():
    losses = [*noisy(123), *[math.nan] * 100]
    ((late, finding),) = verdicts(losses)
    assert (late, finding.kind, finding.step) == (200, "nonfinite", 123)
    assert verdicts(losses, interim_every=5) == [(130, finding)]
