"""Loops that nobody listed: the same weights, nothing raised, and each figure either true or absent with a warning.

`HOOKLOG_LOOPS=START:STOP` runs those seeds in place of the usual few.
"""

import contextlib
import os
import shutil
import sys
import threading
import warnings

import pytest
import torch
from loop_programs import PATCHED, STOCK, Loop, plan
from loop_reference import Nobody, Reference
from support import Logged, carries_hooks

import hooklog

SEEDS = range(*map(int, os.environ.get("HOOKLOG_LOOPS", "0:150").split(":")))
BATCH = 50
CHECKED = ("activations", "activation_mean", "activation_std", "activation_max", "grad_output_norm", "grad_norm")
CHECKED_OF_THE_MODEL = ("overview/loss", "overview/grad_norm", "overview/stepped_grad_norm", "overview/one")


@contextlib.contextmanager
def company(kind, folder, device):
    """Another thread trains a model of its own meanwhile, at a loss of 1000."""
    model, stop, failures = torch.nn.Linear(2, 1).to(device), threading.Event(), []

    def train():
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.0), torch.amp.GradScaler(device, 4.0)
        try:
            with hooklog.watch(model, folder, every=3, enabled=kind == "watched"):
                while not stop.is_set():
                    optimizer.zero_grad()
                    inputs = torch.ones(1, 2, device=device)
                    output = torch.nn.functional.l1_loss(model(inputs), inputs[:, :1])
                    scaler.scale(output - output.detach() + 1000).backward()
                    scaler.step(optimizer)
                    scaler.update()
        except BaseException as error:
            failures.append(error)

    thread, interval = threading.Thread(target=train), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert not failures
    assert set(Logged(folder)["overview/loss"].values()) <= {1000}


def written(folder):
    return {
        (tag, step): getattr(value, "num", value)
        for tag, points in Logged(folder).values.items()
        if tag.partition("/")[0] in CHECKED or tag in CHECKED_OF_THE_MODEL
        for step, value in points.items()
    }


def check(seed, device, folder):
    made = plan(seed)
    plain, watched = Loop(made, device), Loop(made, device)
    plain.run(reference := Reference(plain))
    options = {"every": made.every, "manual_step": made.by_hand, "flight_recorder": made.flight_recorder}
    with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as stack:
        warnings.simplefilter("always")
        stack.callback(lambda: [setattr(owner, name, stock) for (owner, name), stock in zip(PATCHED, STOCK)])
        if made.company:
            stack.enter_context(company(made.company, folder / "company", device))
        with hooklog.watch(watched.model, folder / "run", strict=True, **options) as watcher:
            watched.run(Nobody(), watcher)
    said = [str(warning.message) for warning in caught if warning.category is hooklog.HookLogWarning]

    for ours, theirs in zip(watched.model.parameters(), plain.model.parameters()):
        assert torch.equal(ours.cpu().nan_to_num(), theirs.cpu().nan_to_num())
    assert not carries_hooks(watched.model)
    assert reference.excused or not said, said
    true, found = reference.finish(), written(folder / "run")
    untrue = {key: (value, true.get(key)) for key, value in found.items() if not is_close(value, true.get(key))}
    late = reference.since_a_request()
    assert not {key: pair for key, pair in untrue.items() if not is_close(pair[0], late.get(key))}
    sampled = {step for (tag, step) in found if tag.startswith("activations/")}
    sampled |= {step for step in range(0, len(made.steps), made.every) if step < reference.reconfigured_at}
    due = {(tag, step) for tag, step in true if step in sampled or tag in ("overview/loss", "overview/one")}
    due -= reference.only_before_a_request()
    excused = reference.excused if said else set()
    assert not {(tag, step) for tag, step in due - found.keys() if step not in excused}, said


def is_close(value, true):
    return true is not None and value == pytest.approx(true, rel=1e-3, abs=1e-6, nan_ok=True)


@pytest.mark.parametrize("seed", [21, 1057, 1155, 2335, 3209, 5668, 5692])
def test_loops_that_once_failed(seed, device, tmp_path):
    check(seed, device, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("first", SEEDS[::BATCH])
def test_generated_loops(first, device, tmp_path):
    failures = {}
    for seed in range(first, min(first + BATCH, SEEDS.stop)):
        try:
            check(seed, device, tmp_path / str(seed))
        except Exception as error:
            failures[seed] = f"{type(error).__name__}: {error}"[:400]
        shutil.rmtree(tmp_path / str(seed), ignore_errors=True)
    assert not failures, "\n".join(f"seed {seed}: {failure}" for seed, failure in failures.items())
