"""Threads, interruptions and frameworks' own passes: what a loop meets that is no part of its training."""

import contextlib
import itertools
import math
import os
import signal
import sys
import threading
import time
import warnings

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytest import approx
from support import Logged, gradient_norms, has_hooks, mlp, run_python, sgd, train, unit, warns_once, x
from torch import nn

import hooklog
from hooklog.lightning import HookLogCallback


def losses(folder):
    return Logged(folder)["overview/loss"]


@pytest.mark.slow
def test_trials_on_four_threads(tmp_path):
    code = """
        import sys, threading, warnings, torch, hooklog
        from support import mlp, sgd

        warnings.simplefilter("error", hooklog.HookLogWarning)
        sys.setswitchinterval(1e-5)

        def trial(number):
            optimizer = sgd(model := mlp())
            with hooklog.watch(model, f"{sys.argv[1]}/{number}", every=7, strict=True, diagnose=False):
                for _ in range(300):
                    optimizer.zero_grad()
                    for _ in range(1 + number % 2):
                        loss = model(torch.randn(8, 6)).square().mean()
                        (loss - loss.detach() + number).backward()
                    optimizer.step()

        threads = [threading.Thread(target=trial, args=(number,)) for number in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    """
    assert "Error" not in run_python(code, tmp_path).stderr
    for number in range(4):
        logged = Logged(tmp_path / str(number))
        assert logged["overview/loss"] == dict.fromkeys(range(300), number * (1 + number % 2))
        assert list(logged["grad_output_norm/0"]) == list(range(0, 300, 7))


@pytest.mark.parametrize("start", [0, 1], ids=["sampled", "not sampled"])
def test_a_backward_in_the_middle_of_another_threads(tmp_path, device, start):
    ours, theirs, begun, done = unit(), unit().to(device), threading.Event(), threading.Event()

    def other():
        output = theirs(x(1000).to(device)).cpu()
        output.register_hook(lambda _: (begun.set(), done.wait(10), None)[2])
        output.sum().backward()
        sgd(theirs).step()

    with (
        hooklog.watch(ours.to(device), tmp_path / "ours", start=start),
        hooklog.watch(theirs, tmp_path / "theirs", start=start),
    ):
        (thread := threading.Thread(target=other)).start()
        begun.wait(10)
        ours(x(1).to(device)).sum().backward()
        done.set()
        thread.join()
        sgd(ours).step()
    assert (losses(tmp_path / "ours"), losses(tmp_path / "theirs")) == ({0: 1}, {0: 1000})


def test_another_models_loss_gives_no_finding(folder):
    model, other = mlp(), nn.Sequential(nn.Linear(6, 3), nn.Softmax(1))
    optimizer = sgd(model)
    with hooklog.watch(model, folder, every=1) as watcher:
        for _ in range(3):
            optimizer.zero_grad()
            loss = model(torch.randn(8, 6)).square().mean()
            nn.functional.cross_entropy(other(torch.randn(8, 6)), torch.zeros(8).long()).backward()
            loss.backward()
            optimizer.step()
    assert not watcher.findings


def test_a_pass_that_reaches_no_witness_still_counts(folder):
    model = nn.ModuleList(unit() for _ in range(12))
    optimizer = sgd(model, 0)
    with hooklog.watch(model, folder):
        for step in range(13):
            optimizer.zero_grad()
            model[0](x(1)).sum().backward()
            model[step % 12](x(100)).sum().backward()
            optimizer.step()
    assert losses(folder) == dict.fromkeys(range(13), 101)


@pytest.mark.parametrize("clears", ["before", "after"])
def test_a_lightning_gan_that_toggles_its_optimizers(folder, clears):
    class Gan(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.maker, self.critic, self.automatic_optimization, self.sums = mlp(6, 6, 6, 6), mlp(), False, []

        def training_step(self, batch):
            self.sums.append(0)
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                loss = self.critic(self.maker(batch)).square().mean()
                clears == "before" and optimizer.zero_grad()
                self.manual_backward(loss)
                optimizer.step()
                clears == "after" and optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)
                self.sums[-1] += loss.item()

        def configure_optimizers(self):
            return [sgd(self.maker), sgd(self.critic)]

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = pl.Trainer(max_epochs=1, accelerator="cpu", callbacks=[HookLogCallback(log_dir=folder, every=2)], **quiet)
    trainer.fit(gan := Gan(), torch.utils.data.DataLoader(torch.randn(32, 6), 8))
    assert losses(folder) == approx(dict(enumerate(gan.sums)))


@pytest.mark.slow
@pytest.mark.parametrize("every", [1, 5])
def test_ctrl_c_at_any_moment_of_a_step(tmp_path, every):
    def run(folder, moment):
        """Python delivers a signal as it enters a function. This one comes at the n-th of hooklog's."""
        model, calls = nn.Sequential(unit(), nn.Identity()), itertools.count(1)
        optimizer = sgd(model, 0)

        def step(value):
            optimizer.zero_grad()
            with torch.no_grad():
                model(x(-1))
            model(x(value)).sum().backward()
            optimizer.step()

        def interrupt(frame, *_):
            if frame.f_code.co_filename.startswith(package) and next(calls) == moment:
                raise KeyboardInterrupt

        with warnings.catch_warnings(record=True) as caught, hooklog.watch(model, folder, every=every) as watcher:
            warnings.simplefilter("always")
            step(2)
            with contextlib.suppress(KeyboardInterrupt):
                sys.settrace(interrupt)
                step(2)
            sys.settrace(None)
            for _ in range(5):
                step(2)
        logged, last = Logged(folder), watcher.state_dict()["step"] - 1
        assert not watcher.findings and not has_hooks(model), moment
        assert all("Ctrl-C" in str(warning.message) for warning in caught), (moment, caught[0].message)
        for tag in ("activation_min/0", "grad_norm/0.weight", "overview/loss"):
            assert set(logged[tag].values()) == {2} and last - last % every in logged[tag], (moment, tag)
        assert set(logged["grad_output_norm/0"].values()) == {1}, moment
        return next(calls)

    package = os.path.dirname(hooklog.__file__)
    for moment in range(1, run(tmp_path / "whole", 0), 1 if every > 1 else 3):
        run(tmp_path / str(moment), moment)


def test_an_update_after_a_backward_that_raised(folder):
    model = nn.Sequential(unit(), unit())
    optimizer = sgd(model, 0)
    with warns_once("had raised part-way"), hooklog.watch(model, folder, every=1):
        hidden = model[0](x(3))
        hidden.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model[1](hidden).sum().backward()
        optimizer.step()
    logged = Logged(folder)
    assert logged["grad_norm/1.weight"] == {0: 3} and not logged.names("grad_output_norm") and not losses(folder)


def test_a_backward_that_is_started_past_the_patch(folder):
    model = unit()
    with hooklog.watch(model, folder, strict=True):
        run = torch.autograd.Variable._execution_engine.run_backward
        run((model(x(3)).sum(),), (torch.tensor(2.0),), False, False, (), allow_unreachable=True, accumulate_grad=True)
        sgd(model).step()
    logged = Logged(folder)
    assert (logged["grad_norm/weight"], logged["grad_output_norm/model"]) == ({0: 6}, {0: 2})


def test_an_adjoints_vectors_are_not_the_losss_gradient(folder, device):
    model = nn.Linear(4, 4).to(device)

    class Adjoint(torch.autograd.Function):
        @staticmethod
        def forward(context, state, *_):
            context.save_for_backward(state)
            return state + 0.1 * model(state)

        @staticmethod
        def backward(context, adjoint):
            with torch.enable_grad():
                slope = model(state := context.saved_tensors[0].detach().requires_grad_())
            of_state, *of_weights = torch.autograd.grad(slope, (state, *model.parameters()), adjoint)
            return adjoint + 0.1 * of_state, *(0.1 * gradient for gradient in of_weights)

    with warns_once("adjoint"), hooklog.watch(model, folder, strict=True):
        Adjoint.apply(torch.randn(8, 4).to(device), *model.parameters()).square().mean().backward()
        sgd(model).step()
    logged = Logged(folder)
    assert logged["grad_norm/weight"][0] == approx(gradient_norms(model)["weight"])
    assert logged.steps() == [0] and not logged.names("grad_output_norm")


@pytest.mark.parametrize("order", ["before", "after"])
def test_gradients_that_come_partly_from_autograd_grad(folder, device, order):
    model = unit().to(device)
    optimizer = sgd(model, 0)

    def add():
        (gradient,) = torch.autograd.grad(model(x(10).to(device)).sum(), model.weight)
        model.weight.grad = gradient if model.weight.grad is None else model.weight.grad.add_(gradient)

    with warns_once("autograd.grad"), hooklog.watch(model, folder, every=2, strict=True):
        for _ in range(3):
            optimizer.zero_grad()
            order == "before" and add()
            model(x(1).to(device)).sum().backward()
            order == "after" and add()
            optimizer.step()
    logged = Logged(folder)
    assert logged["overview/stepped_grad_norm"] == {0: 11, 2: 11} and not losses(folder)
    assert logged["grad_norm/weight"] == ({0: 11, 2: 11} if order == "before" else {})
    assert not logged.names("grad_output_norm")


def test_a_loss_weighted_by_autograd_grad_and_then_clipped_keeps_its_figures(folder):
    model = unit()
    optimizer = sgd(model, 0)
    with hooklog.watch(model, folder, every=2, strict=True):
        for _ in range(3):
            optimizer.zero_grad()
            loss = model(x(2)).sum()
            (loss * torch.autograd.grad(loss, model.weight, retain_graph=True)[0].norm()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
    assert losses(folder) == {0: 4, 1: 4, 2: 4} and Logged(folder)["grad_norm/weight"] == {0: 4, 2: 4}


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch's compiled autograd has no such setting")
@pytest.mark.parametrize("compiled", ["the backward", "both passes"])
def test_compiled_autograd(folder, compiled):
    torch.compiler.reset()
    model, expected = mlp(), {}
    optimizer = sgd(model)

    def passes(data):
        loss = model(data).square().mean()
        backward(loss)
        return loss.detach()

    with torch._dynamo.config.patch(compiled_autograd=True, compiled_autograd_kwargs_override={"fullgraph": True}):
        backward = torch.Tensor.backward
        if compiled == "the backward":
            backward = torch.compile(lambda loss: loss.backward(), backend="aot_eager")
        else:
            passes = torch.compile(passes, backend="aot_eager")
        with warns_once("compiled autograd"), hooklog.watch(model, folder, every=2, strict=True):
            for step in range(3):
                optimizer.zero_grad()
                expected[step] = passes(torch.randn(8, 6)).item()
                optimizer.step()
    logged = Logged(folder)
    assert losses(folder) == approx(expected) and logged.steps() == [0, 2] and not logged.names("grad_output_norm")
    assert logged["grad_norm/0.weight"][2] == approx(gradient_norms(model)["0.weight"])


def jagged():
    return torch.nested.nested_tensor([torch.randn(length, 6) for length in (3, 5, 2)], layout=torch.jagged)


@pytest.mark.slow
def test_an_output_that_a_compiled_graph_cannot_hand_over(folder):
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(6, 3), nn.Tanh())
    with warns_once("cannot hand it over"), hooklog.watch(model, folder, strict=True):
        compiled = torch.compile(lambda data: model[1](model[0](data).values()).sum(), backend="aot_eager")
        compiled(jagged()).backward()
        sgd(model).step()
    assert Logged(folder).names("activations") == {"1"}


@pytest.mark.parametrize("steps", [5, 1100])
def test_an_optimizer_that_runs_no_hooks_is_named_with_advice_that_works(tmp_path, steps):
    class Descent:
        def __init__(self, parameters):
            self.param_groups = [{"params": list(parameters), "lr": 0.01}]

        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data -= 0.01 * parameter.grad
                parameter.grad.zero_()

    def run(folder, by_hand):
        optimizer = Descent((model := unit()).parameters())
        with hooklog.watch(model, folder, optimizer=optimizer, every=500, manual_step=by_hand) as watcher:
            for _ in range(steps):
                model(x(1)).sum().backward()
                optimizer.step()
                by_hand and watcher.step()
        return Logged(folder).steps()

    with warns_once("manual_step=True"):
        assert run(tmp_path / "as it is", False) == []
    assert run(tmp_path / "as advised", True) == list(range(0, steps, 500))


def test_a_pipelines_shape_inference_is_no_pass(folder):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    model, data = nn.Linear(8, 8), torch.randn(16, 8) * torch.arange(16)[:, None]
    true = model(data).std(correction=0).item()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        schedule = ScheduleGPipe(PipelineStage(model, 0, 1, torch.device("cpu")), 4, loss_fn=nn.functional.mse_loss)
        with hooklog.watch(model, folder, strict=True):
            schedule.step(data, target=data)
            sgd(model).step()
    finally:
        dist.destroy_process_group()
    assert Logged(folder)["activation_std/model"] == {0: approx(true, rel=1e-4)}


def test_a_listener_for_findings_may_flush(folder):
    model, depths, inside = mlp(), [], []
    model[0].requires_grad_(False), model[2].weight.data.fill_(math.nan)
    with hooklog.watch(model, folder, every=1) as watcher:

        @watcher.on_finding
        def flush(_):
            inside.append(None), watcher.flush(), depths.append(len(inside)), inside.pop()

        train(model, 3)
        watcher.flush()
    assert set(depths) == {1}


def until(condition):
    """The background thread writes with nobody waiting for it."""
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def test_losses_reach_the_disk_between_samples(folder, device, monkeypatch):
    monkeypatch.setattr("hooklog.core.steps.recorder.SECONDS_BETWEEN_LOSSES", 0.0)
    model = unit().to(device)
    optimizer = sgd(model, 0)
    with hooklog.watch(model, folder):
        for step in range(12):
            optimizer.zero_grad()
            model(x(step).to(device)).sum().backward()
            optimizer.step()
        assert until(lambda: losses(folder).items() >= {step: step for step in range(10)}.items())
    assert losses(folder) == {step: step for step in range(12)} and Logged(folder).steps() == [0]


def test_state_dict_sends_the_losses_before_it(folder, device, waits):
    model = unit().to(device)
    optimizer = sgd(model, 0)
    with hooklog.watch(model, folder) as watcher:
        for step in range(5):
            optimizer.zero_grad()
            model(x(step).to(device)).sum().backward()
            optimizer.step()
        assert watcher.state_dict()["step"] == 5 and until(lambda: len(losses(folder)) == 5)
        waits.clear()  # it waits for the device, as saving the weights beside it does


@pytest.mark.slow
def test_a_nan_is_found_in_a_job_that_sigterm_ends(folder):
    code = """
        import os, signal, sys, time, torch, hooklog
        from support import mlp, sgd

        optimizer = sgd(model := mlp())
        hooklog.watch(model, sys.argv[1], every=1000)
        for step in range(80):
            optimizer.zero_grad()
            (model(torch.randn(8, 6)).square().mean() * (torch.nan if step == 60 else 1)).backward()
            optimizer.step()
            time.sleep(0.25 * (step >= 60))
        os.kill(os.getpid(), signal.SIGTERM)
    """
    assert run_python(code, folder, check=False).returncode == -signal.SIGTERM
    run = hooklog.read(folder)
    assert [(found.kind, found.step) for found in run.findings] == [("nonfinite", 60)] and len(run.steps) == 2
