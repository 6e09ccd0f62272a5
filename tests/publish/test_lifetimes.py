"""Many watchers in one process, on one thread or several."""

import gc
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import Logged, mlp, run_python, sgd, train, unit, warns_once, x
from torch import nn
from torch.nn import _reduction

import hooklog
from hooklog import lifetime
from hooklog.core import patches

TRIALS = 2 * lifetime.MAX_IDLE_WATCHERS + 5


def test_watchers_that_listeners_keep_alive_warn_once():
    def trial(number):
        model = mlp()
        hooklog.watch(model, f"run/{number}").on_finding(lambda _: model.state_dict())
        train(model, 1)

    with warns_once("still open on models that have stopped training"):
        for number in range(TRIALS):
            trial(number)


def test_an_ensemble_is_no_pile():
    models = [nn.Linear(6, 1) for _ in range(TRIALS)]
    for number, model in enumerate(models):
        hooklog.watch(model, f"run/{number}")
    for late in range(3):
        for model in models:
            train(model, 1)
        models.append(nn.Linear(6, 1))
        hooklog.watch(models[-1], f"late/{late}")
    assert len(lifetime.watched()) == len(models)


def test_models_that_only_wait_for_the_collector_are_no_pile():
    gc.disable()
    try:
        for number in range(lifetime.MAX_IDLE_WATCHERS + 3):
            model = nn.Linear(6, 1)
            model.owner = [model]
            hooklog.watch(model, f"run/{number}")
            train(model, 1)
    finally:
        gc.enable()
    assert len(lifetime.watched()) < lifetime.MAX_IDLE_WATCHERS


def test_no_pile_is_claimed_while_another_thread_holds_the_collector():
    def hold(*_):
        is_collecting.set()
        may_go_on.wait()

    is_collecting, may_go_on = threading.Event(), threading.Event()
    gc.callbacks.append(hold)
    collector = threading.Thread(target=gc.collect)
    gc.disable()
    try:
        collector.start()
        is_collecting.wait()
        for number in range(lifetime.MAX_IDLE_WATCHERS + 3):
            model = nn.Linear(6, 1)
            model.owner = [model]
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", hooklog.HookLogWarning)
                hooklog.watch(model, f"run/{number}")
            assert not [one for one in caught if one.category is hooklog.HookLogWarning]
            train(model, 1)
    finally:
        may_go_on.set()
        collector.join()
        gc.callbacks.remove(hold)
        gc.enable()


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_threads_watch_close_and_drop_models_at_once():
    def trial(number):
        model = nn.Linear(6, 1)
        if number % 3 == 0:
            model.owner = [model]  # whichever thread next runs the collector closes it
        watcher = hooklog.watch(model, f"run/{number}", diagnose=False)
        train(model, 3)
        if number % 3 == 1:
            watcher.close()
        gc.collect(0)

    threads, interval = set(threading.enumerate()), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(trial, range(60)))
    finally:
        sys.setswitchinterval(interval)
    lifetime.close_all()
    assert [list(Logged(f"run/{number}")["overview/loss"]) for number in range(60)] == [[0, 1, 2]] * 60
    for thread in set(threading.enumerate()) - threads:
        thread.join()  # the test's timeout ends a wait in vain
    assert not lifetime.watched()


@pytest.mark.slow
def test_the_collector_may_close_another_watcher_at_any_line(tmp_path):
    def run(folder, at):
        """Gives the lines that were run of the files whose tables all watchers share."""
        lines, dropped = {}, [mlp()]
        left_open = hooklog.watch(dropped[0], folder / "dropped", every=1)
        train(dropped[0], 1)

        def trace(frame, event, _):
            if event == "line":
                lines[line := (frame.f_code.co_filename, frame.f_lineno)] = None
                if line == at:
                    dropped.clear()
            return trace if frame.f_code.co_filename.endswith(shared) else None

        model = unit()
        sys.settrace(trace)
        try:
            with hooklog.watch(model, folder / "kept", every=3, strict=True):
                optimizer = sgd(model, 0)
                for value in (1, 2, 3, 4):
                    optimizer.zero_grad()
                    model(x(value)).sum().backward()
                    optimizer.step()
        finally:
            sys.settrace(None)
        if at is None:
            left_open.close()
        dropped.clear()
        assert not lifetime.watched() and stock == patched(), at
        kept = Logged(folder / "kept")
        assert kept["overview/loss"] == {0: 1, 1: 2, 2: 3, 3: 4}, at
        assert kept["activation_max/model"] == kept["grad_norm/weight"] == {0: 1, 3: 4}, at
        lifetime.close_all()
        assert Logged(folder / "dropped").steps() == [0], at
        return lines

    def patched():
        return nn.Module.__call__, torch.autograd._engine_run_backward, torch.amp.GradScaler.step, _reduction.get_enum

    shared = "backward_calls.py", "module_calls.py", "loss_calls.py", "updates.py", "patches.py", "lone_pass.py"
    stock = patched()
    for number, line in enumerate(run(tmp_path / "whole", None)):
        run(tmp_path / str(number), line)


def test_the_collector_waits_for_no_other_thread_while_it_interrupts_a_sample():
    """The other thread may want the sample's lock before it gives up the one that all watchers share."""

    def hold_the_shared_lock():
        with patches.lock:
            is_held.set()
            return has_gone_on.wait(10)

    def drop_a_model(output):
        waits.append(pool.submit(hold_the_shared_lock))
        is_held.wait()
        dropped.clear()
        has_gone_on.set()
        return output.sum()

    is_held, has_gone_on, waits = threading.Event(), threading.Event(), []
    dropped, model = [mlp()], nn.Linear(6, 1)
    hooklog.watch(dropped[0], "dropped", every=1)
    train(dropped[0], 1)
    with ThreadPoolExecutor(1) as pool, hooklog.watch(model, "kept", strict=True) as watcher:
        watcher.add_metric("total", drop_a_model)
        train(model, 1)
        assert [watched for _, watched in lifetime.watched()] == [model]
    assert [wait.result() for wait in waits] == [True]
    lifetime.close_all()
    assert Logged("dropped").steps() == [0]


def test_log_dir_says_where_to_write_as_it_does_for_the_callbacks(tmp_path):
    model = mlp()
    with hooklog.watch(model, log_dir=tmp_path / "run"):
        train(model, 1)
    assert Logged("run").steps() == [0]
    with pytest.raises(hooklog.ConfigError, match="both writer and log_dir"):
        hooklog.watch(model, "one", log_dir="other")
    with pytest.raises(hooklog.ConfigError, match="log_dir must be a folder"):
        hooklog.watch(model, log_dir="")
    with pytest.raises(hooklog.ConfigError, match="Did you mean 'log_dir'"):
        hooklog.watch(model, logdir="run")


@pytest.mark.slow
def test_a_disabled_watcher_or_callback_never_loads_what_looks_into_torch():
    code = """
        import os, sys, torch, hooklog
        for options in ({"enabled": False}, {}):
            with hooklog.watch(torch.nn.Linear(1, 1), manual_step=True, **options) as watcher:
                watcher.log("a", torch.ones(1)), watcher.step(), watcher.flush(), watcher.state_dict()
            os.environ["HOOKLOG_DISABLE"] = "1"
        assert "torch._dynamo" not in sys.modules

        import hooklog.cli, hooklog.lightning, hooklog.transformers, pytorch_lightning as pl
        from pytorch_lightning.demos.boring_classes import BoringModel
        pl.Trainer(max_steps=2, logger=False, callbacks=[hooklog.lightning.HookLogCallback()]).fit(BoringModel())
        open("train.py", "w").write("import torch; torch.optim.SGD(torch.nn.Linear(1, 1).parameters()).step()")
        hooklog.cli.main(["run", "train.py"])
        assert "hooklog.core.internals" not in sys.modules
    """
    assert "hooklog:" not in run_python(code).stderr
