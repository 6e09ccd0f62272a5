"""The generated loops under `keep_bad_steps` and `stop_on_bad_step`, with a NaN put into one example of one batch.

Whether that batch matters is for the loop to decide: it may be validation's, or its gradients may be thrown away.
`HOOKLOG_LOOPS=START:STOP` runs those seeds in place of the usual few.
"""

import contextlib
import math
import os
import random
import shutil
import warnings

import pytest
import torch
from loop_programs import PATCHED, STOCK, Loop, plan
from loop_reference import Nobody, Reference
from support import carries_hooks

import hooklog

SEEDS = range(*map(int, os.environ.get("HOOKLOG_LOOPS", "0:30").split(":")))


class Spoilt(Loop):
    def __init__(self, made, device):
        super().__init__(made, device)
        dice = random.Random(made.seed)
        self._batches_to_go, self.example, self.spoilt = dice.randrange(10), dice.randrange(3), None

    def _batch(self):
        batch, self._batches_to_go = super()._batch(), self._batches_to_go - 1
        if self._batches_to_go == -1:
            batch.data[self.example, 1] = math.nan
            self.spoilt = batch.detach().cpu().clone()
        return batch

    def weights(self):
        return torch.cat([parameter.detach().cpu().flatten() for parameter in self.model.parameters()])


class Stopping(Spoilt):
    """It skips a stopped update, and holds each verdict against the gradients that it finds itself."""

    stops, was_zeroed, has_added = 0, False, False

    def add_by_hand(self):
        """That hides whether the gradients had been zeroed, so an earlier pass may count."""
        super().add_by_hand()
        self.has_added = True

    def clear(self, whose, form):
        """Zeroing in place just before an update cannot be told from clipping, and leaves the loss the step's."""
        super().clear(whose, form)
        self.was_zeroed = "zero" in form

    def _backward(self, *losses):
        self.was_zeroed = False
        super()._backward(*losses)

    def update(self, whose, how):
        before = self.weights()
        try:
            super().update(whose, how)
        except hooklog.BadStepError:
            self.stops += 1
            assert self.spoilt is not None and torch.equal(before, self.weights())
            gradients = [one.grad for one in self.model.parameters() if one.grad is not None]
            assert self.was_zeroed or self.has_added or not all(one.isfinite().all() for one in gradients)
        assert self.weights().isfinite().all() or self.plan.kind == "own"


@contextlib.contextmanager
def watching(loop, folder, **options):
    made = loop.plan
    options |= {"every": made.every, "manual_step": made.by_hand, "flight_recorder": made.flight_recorder}
    with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as stack:
        warnings.simplefilter("always")
        stack.callback(lambda: [setattr(owner, name, stock) for (owner, name), stock in zip(PATCHED, STOCK)])
        with hooklog.watch(loop.model, folder, strict=True, **options) as watcher:
            loop.run(Nobody(), watcher)
        yield [str(warning.message) for warning in caught if warning.category is hooklog.HookLogWarning]
    assert not carries_hooks(loop.model)


def assert_holds_the_example(kept, loop):
    saved = torch.load(kept.path, weights_only=True)["micro_batches"]
    batch = next(one for one in saved if one["args"][0].isnan().any())
    assert torch.equal(batch["args"][0].nan_to_num(), loop.spoilt.nan_to_num())
    assert kept.examples == [batch["first_example"] + loop.example]


def check(seed, device, folder, waits):
    made = plan(seed)
    plain, keeping, stopping = Spoilt(made, device), Spoilt(made, device), Stopping(made, device)
    plain.run(reference := Reference(plain))
    losses = {step: value for (tag, step), value in reference.finish().items() if tag == "overview/loss"}
    first = min((step for step, loss in losses.items() if loss is not None and math.isnan(loss)), default=None)
    is_excused = bool(reference.excused)

    with watching(keeping, folder / "keep", keep_bad_steps=True) as said:
        assert torch.equal(keeping.weights().nan_to_num(), plain.weights().nan_to_num())
        kept = hooklog.read(folder / "keep").bad_steps
        assert is_excused or (not said and [one.step for one in kept[:1]] == [first] * (first is not None)), said
        if kept and kept[0].examples and not is_excused:
            assert_holds_the_example(kept[0], keeping)

    assert not waits
    with watching(stopping, folder / "stop", stop_on_bad_step=True) as said:
        waits[:] = [line for line in waits if "race" in line]
        if made.kind == "own":
            assert is_excused or any("has none to stop" in message for message in said)
        elif not stopping.stops:
            assert torch.equal(stopping.weights(), plain.weights()) and (first is None or is_excused)
        elif first is not None and not is_excused:
            assert_holds_the_example(hooklog.read(folder / "stop").bad_steps[0], stopping)


@pytest.mark.slow
def test_generated_loops_with_a_bad_batch(device, tmp_path, waits):
    failures = {}
    for seed in SEEDS:
        try:
            check(seed, device, tmp_path / str(seed), waits)
        except Exception as error:
            failures[seed] = f"{type(error).__name__}: {error}"[:400]
        shutil.rmtree(tmp_path / str(seed), ignore_errors=True)
    assert not failures, "\n".join(f"seed {seed}: {failure}" for seed, failure in failures.items())
