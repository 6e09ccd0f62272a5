"""`stop_on_bad_step` in a plain loop."""

import math
import pickle

import pytest
import torch
from planted import BAD, STEP, Job, batch_of, kinds, network, same, with_huge_inputs, with_nans
from support import sgd, warns_once
from torch import nn
from torch.nn import functional

import hooklog

STOP = {"stop_on_bad_step": True}


@pytest.fixture(autouse=True)
def may_wait(waits):
    yield
    waits[:] = [line for line in waits if "race" in line]


def state_of(job):
    return job.model.state_dict(), job.optimizer.state_dict()["state"]


@pytest.mark.parametrize("scale", [None, 64.0])
@pytest.mark.parametrize(("spoil", "kind"), [(with_nans, "nonfinite"), (with_huge_inputs, "loss_spike")])
def test_it_raises_before_anything_has_changed(folder, device, spoil, kind, scale):
    def model():
        return nn.Sequential(network(norm=kind == "nonfinite"))

    job = Job(device, model, parts=2, scale=scale)
    with hooklog.watch(job.model, folder, strict=True, **STOP) as watcher:
        with pytest.raises(hooklog.BadStepError, match=f"Step {STEP} was stopped") as caught:
            job.run({STEP: spoil}, catches=False)
        error, (weights, optimizer) = pickle.loads(pickle.dumps(caught.value)), job.before[STEP]
        assert (error.step, error.kind, sorted(error.examples[:4])) == (STEP, kind, BAD)
        assert same(state_of(job), (weights, optimizer["state"]))
        assert [(one.kind, one.step) for one in watcher.findings] == [(kind, STEP)]
        assert [one.path for one in hooklog.read(folder).bad_steps] == [error.path]
        assert same(hooklog.replay(job.model, error, 1), job.outputs[STEP][1])


@pytest.mark.parametrize("scale", [None, 64.0])
def test_catching_it_skips_the_batch(folder, device, scale):
    """The error jumps past `scaler.update()` and `zero_grad()`."""

    def model():
        return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))

    spoilt = {4: with_nans, STEP: with_huge_inputs, STEP + 1: with_huge_inputs, STEP + 2: with_nans}
    job, plain = Job(device, model, scale=scale), Job(device, model, scale=scale)
    run = job.watched(folder, spoilt, every=2, **STOP)
    for step in sorted(set(range(STEP + 6)) - spoilt.keys()):
        plain.step(step)
    assert [one.step for one in job.errors] == [one.step for one in run.bad_steps] == list(spoilt)
    assert same(state_of(job), state_of(plain))
    assert kinds(run.findings) == [("nonfinite", "input", 4), ("loss_spike", "loss", STEP)]
    assert list(run.scalars("overview/loss")) == list(range(STEP + 6))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("updates", [False, True])
def test_a_scaler_goes_on_whatever_the_handler_calls(folder, updates, fused):
    model, scaler, stopped = network(), torch.amp.GradScaler("cpu", 64.0), []
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    with hooklog.watch(model, folder, strict=True, **STOP):
        for step in range(4):
            scaler.scale(model(batch_of(step, with_nans if step == 1 else None)[0]).mean()).backward()
            scaler.unscale_(optimizer)
            try:
                scaler.step(optimizer)
            except hooklog.BadStepError as error:
                stopped.append(error.step)
                assert model[0].weight.grad.isnan().any()
                if not updates:
                    continue
            scaler.update(), optimizer.zero_grad()
    assert stopped == [1] and scaler.get_scale() == 64 and optimizer.state[model[0].weight]["step"] == 3


def test_a_scalers_ordinary_overflow_is_no_bad_step(folder, device):
    job = Job(device, scale=2.0**30, autocast=torch.float16)
    assert job.watched(folder, {}, **STOP).bad_steps == job.errors == [] and job.scaler.get_scale() < 2.0**25


class Root(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, hidden):
        return self.function(hidden)


class Tagged(nn.Module):
    """The first feature goes through `function`, as a layer or in the model's own code."""

    def __init__(self, function, is_a_layer=True):
        super().__init__()
        self.gain, self.odd = nn.Linear(1, 1, bias=False), Root(function) if is_a_layer else function
        self.body = network(norm=True)
        nn.init.ones_(self.gain.weight)

    def forward(self, inputs):
        return self.body(inputs + self.odd(self.gain(inputs[:, :1].abs())))


def with_zeros(inputs, targets):
    inputs[BAD, 0] = 0


@pytest.mark.parametrize(
    ("model", "layer", "words"),
    [
        (lambda: Tagged(lambda x: x / x), "odd", "Its forward gives"),
        (lambda: Tagged(torch.log), "odd", "Its forward gives"),
        (lambda: Tagged(lambda x: x / x, is_a_layer=False), "model", "between gain and body"),
        (lambda: Tagged(torch.sqrt), "odd", "backward of its Sqrt"),
    ],
)
@pytest.mark.parametrize("every", [5, 50])
def test_the_finding_names_the_layer_of_birth(folder, device, model, layer, words, every):
    job = Job(device, model)
    run = job.watched(folder, {5: with_zeros}, 12, every=every, diagnose={"ignore": ["vanishing_gradient"]}, **STOP)
    assert kinds(run.findings) == [("nonfinite", layer, 5)] and words in run.findings[0].message
    assert [one.examples for one in job.errors] == [BAD]
    assert all(one.isfinite().all() for one in job.model.state_dict().values())


@pytest.mark.parametrize(
    ("loss", "words"),
    [(lambda size: size.log(), "born in the loss"), (lambda size: size.sqrt(), "its gradient at the model's output")],
)
def test_a_nan_that_the_loss_makes(folder, loss, words):
    def spoil(inputs, targets):
        targets[BAD] = 3

    job = Job(loss=lambda output, targets: loss(output.square().sum(1) * (targets < 3)).mean())
    run = job.watched(folder, {2: spoil}, 4, **STOP)
    assert kinds(run.findings) == [("nonfinite", "loss", 2)] and words in run.findings[0].message
    assert run.bad_steps[0].examples == BAD


def test_a_parameter_that_was_already_broken_blames_no_example(folder):
    job = Job()
    job.model[4].bias.data[0] = math.nan
    run = job.watched(folder, {}, 1, **STOP)
    assert kinds(run.findings) == [("nonfinite", "4", 0)] and job.errors[0].examples == []


def test_a_closure_and_a_second_optimizer(folder):
    model, stopped = network(), []
    optimizers = [sgd(model[0]), sgd(model[4])]
    with hooklog.watch(model, folder, strict=True, **STOP):
        for step in range(4):
            model.zero_grad()
            before, inputs = (
                [one.clone() for one in model.parameters()],
                batch_of(step, with_nans if step == 2 else None)[0],
            )
            for optimizer, closure in zip(optimizers, [lambda: model(inputs).mean().backward(), None]):  # noqa: B023
                try:
                    optimizer.step(closure)
                except hooklog.BadStepError as error:
                    stopped.append(error.step)
            assert same(before, list(model.parameters())) == (step == 2)
    assert stopped == [2, 2] and len(hooklog.read(folder).bad_steps) == 1


def test_a_loss_that_stays_up_becomes_the_usual_one(folder, monkeypatch):
    monkeypatch.setattr("hooklog.bad_steps.judge.MOST_SPIKES_IN_A_ROW", 3)
    job = Job()
    with warns_once("as the usual one"):
        job.watched(folder, dict.fromkeys(range(STEP, STEP + 6), with_huge_inputs), **STOP)
    assert [one.step for one in job.errors] == [STEP, STEP + 1, STEP + 2]


def test_ignoring_spikes_stops_only_at_nans(folder):
    job = Job()
    job.watched(folder, {STEP: with_huge_inputs, STEP + 2: with_nans}, diagnose={"ignore": ["loss_spike"]}, **STOP)
    assert [one.step for one in job.errors] == [STEP + 2]


def test_it_waits_once_a_step(folder, cuda, waits):
    job = Job(cuda, lambda: network(norm=True), parts=2)
    with hooklog.watch(job.model, folder, every=4, strict=True, **STOP):
        job.run({}, 10)
        assert len(waits) == 10 and len(set(waits)) == 1, waits


def test_a_compiled_train_step(folder):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())

    def step(inputs, targets):
        optimizer.zero_grad()
        functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()

    step = torch.compile(step, backend="aot_eager")  # Lightning 2.2 breaks its use as a decorator
    with hooklog.watch(model, folder, start=10, strict=True, **STOP):
        step(*batch_of(0))
        with pytest.raises(hooklog.BadStepError) as caught:
            step(*batch_of(1, with_nans))
        step(*batch_of(2))
    assert (caught.value.step, caught.value.examples) == (1, BAD) and optimizer.state[model[0].weight]["step"] == 2
    assert model[0].weight.isfinite().all()


def test_it_is_refused_before_the_process_group_exists(folder, monkeypatch):
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(hooklog.ConfigError, match="after init_process_group"):
        hooklog.watch(network(), folder, **STOP)
