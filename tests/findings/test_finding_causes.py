"""Bugs in the loop, the loss and the data: each is named first, and its healthy look-alikes are left alone."""

import logging
import math
import re

import pytest
import torch
from planting import Training, kill, network, root_at_zero
from support import Logged, here, on_each_device, warns_once
from torch import nn
from torch.nn import functional as F

import hooklog

pytestmark = on_each_device


def normed(momentum=0.1):
    return nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32, momentum=momentum), nn.ReLU(), nn.Linear(32, 10))


def hot(labels):
    return F.one_hot(labels, 10).float()


@pytest.mark.parametrize(
    ("tail", "loss", "layer"),
    [
        (nn.Softmax(1), F.cross_entropy, "tail"),
        (nn.ReLU(inplace=True), lambda out, y: F.nll_loss(out.log_softmax(1), y), "tail"),
        (None, lambda out, y: F.cross_entropy(out.softmax(1).view(-1, 10).double(), hot(y).double()), "head"),
        (nn.Sigmoid(), lambda out, y: F.binary_cross_entropy_with_logits(out[:, 0], hot(y)[:, 0]), "tail"),
        (nn.Softmax(1), F.nll_loss, "tail"),
        (None, lambda out, y: F.l1_loss(out[:, :1], y / 9), "head"),
        (None, lambda out, y: F.smooth_l1_loss(out[:, 0], y[:, None] / 9), "head"),
        (None, lambda out, y: ((out[:, :1] - y / 9) ** 2).mean(), "head"),
        (nn.LogSoftmax(1), F.cross_entropy, None),
        (nn.ReLU(), lambda out, y: F.kl_div(out.log_softmax(1), hot(y), reduction="batchmean"), None),
        (None, lambda out, y: F.cross_entropy(torch.cat([out.sigmoid(), out], 1)[:, 10:], y), None),
        (nn.Sigmoid(), lambda out, y: F.binary_cross_entropy(out, hot(y)), None),
        (nn.ReLU(), lambda out, y: F.mse_loss(out, hot(y)), None),
        (None, lambda out, y: F.cross_entropy(20 * out.sigmoid(), y), None),
        (None, lambda out, y: F.cross_entropy(out, y) + ((out[:, :1] - out[:, 1]) ** 2).mean(), None),
        (
            None,
            lambda out, y: F.kl_div(out.log_softmax(1), out.detach().softmax(1), reduction="sum") + out.square().mean(),
            None,
        ),
    ],
)
def test_wrong_loss(folder, tail, loss, layer):
    model = network()
    if tail is not None:
        model.add_module("tail", tail)
    training = Training(folder, model)
    training.loss = loss
    assert training.until(12).found() == ([("wrong_loss", layer, 0)] if layer else [])
    assert not layer or re.search(r"backward\(\) at planting.py:\d+", training.message())


@pytest.mark.slow
def test_wrong_loss_under_compile_sees_the_last_layer_and_says_what_is_off(folder, caplog):
    training = Training(folder, nn.Sequential(nn.Linear(64, 10), nn.Softmax(1)))
    training.model = torch.compile(training.model, backend="aot_eager")
    with caplog.at_level(logging.WARNING, "hooklog"):
        assert training.until(12).found() == [("wrong_loss", "1", 0)]
    assert sum("rule is off" in message for message in caplog.messages) == 1


@pytest.mark.parametrize(
    ("clear", "is_stale"),
    [
        (lambda model: None, True),
        (lambda model: model.head.zero_grad(), True),
        (lambda model: nn.Module.zero_grad(model, set_to_none=False), False),
        (lambda model: [p.grad.data.zero_() for p in model.parameters() if p.grad is not None], False),
    ],
    ids=["never", "only the head", "in place", "through .data"],
)
def test_stale_gradient(folder, clear, is_stale):
    training = Training(folder)
    training.model.zero_grad = lambda: clear(training.model)
    assert training.until(60).found() == [("stale_gradient", "model", 10)] * is_stale


def test_a_critic_that_is_cleared_only_before_its_own_backward_is_not_stale(folder):
    both = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 1)])
    for_maker, for_critic = (torch.optim.SGD(part.parameters(), 0.01) for part in both)
    with hooklog.watch(both, folder, every=2) as watcher:
        for _ in range(9):
            for optimizer, cut in ((for_critic, torch.detach), (for_maker, torch.clone)):
                optimizer.zero_grad(set_to_none=False)
                for _ in range(2):
                    both[1](cut(both[0](torch.randn(8, 4)))).square().mean().backward()
                optimizer.step()
    assert not watcher.findings


def test_gradients_that_the_loop_assigns_are_not_stale(folder):
    model, learner = nn.Linear(4, 1), nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with hooklog.watch(model, folder, every=2) as watcher:
        for _ in range(5):
            learner.zero_grad()
            learner(torch.randn(8, 4)).square().mean().backward()
            for own, learnt in zip(model.parameters(), learner.parameters()):
                own.grad = learnt.grad.clone()
            optimizer.step()
    assert "stale_gradient" not in {finding.kind for finding in watcher.findings}


@pytest.mark.parametrize(
    ("factor", "since"),
    [
        (lambda step: float(step < 15), 20),
        (lambda step: 0.0, 0),
        (lambda step: min(1, step / 100), None),
        (lambda step: max(0, 1 - step / 110) ** 2, None),
    ],
    ids=["falls to 0", "always 0", "warm-up", "decay"],
)
def test_a_rate_stuck_at_zero(folder, factor, since):
    training = Training(folder)
    schedule = torch.optim.lr_scheduler.LambdaLR(training.optimizer, factor)
    training.optimizer.register_step_post_hook(lambda *_: schedule.step())
    assert training.until(130).found() == ([] if since is None else [("stalled", "model", since)])


@pytest.mark.parametrize("moves_by_hand", [False, True])
def test_no_optimizer_steps(folder, moves_by_hand):
    training = Training(folder)
    training.optimizer.step = lambda: moves_by_hand and [p.data.sub_(p.grad / 99) for p in training.model.parameters()]
    with warns_once("no optimizer has stepped"):
        training.until(30).watcher.close()
    assert training.found() == [("stalled", "model", 0)] * (not moves_by_hand)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_cleared_before_the_update(folder, set_to_none):
    training = Training(folder)
    step = training.optimizer.step
    training.optimizer.step = lambda: (training.optimizer.zero_grad(set_to_none), step())
    assert training.until(30).found() == [("stalled", "model", 20)] and "Move zero_grad()" in training.message()


@pytest.mark.parametrize("unscales", [False, True])
def test_gradients_clipped_while_scaled(folder, unscales):
    training = Training(folder, scaler=(scaler := torch.amp.GradScaler(here(), init_scale=4096)))

    def clip_and_step(optimizer):
        if unscales:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(training.model.parameters(), 0.1)
        torch.amp.GradScaler.step(scaler, optimizer)

    scaler.step = clip_and_step
    assert training.until(12).found() == [("stalled", "model", 0)] * (not unscales)


@pytest.mark.parametrize(("rate", "is_stalled"), [(2e-5, True), (3e-3, False)])
def test_bfloat16_updates_that_round_away(folder, rate, is_stalled):
    training = Training(folder, network().bfloat16(), rate=rate)
    training.preprocess = torch.Tensor.bfloat16
    assert training.until(45).found() == [("stalled", "model", 0)] * is_stalled


@pytest.mark.parametrize(
    ("weight", "scale", "flushes"), [(1e-9, 1, True), (1e-5, 1, True), (1e-5, 2**16, False), (1, 1, False)]
)
def test_underflow(folder, weight, scale, flushes):
    training = Training(folder, scaler=torch.amp.GradScaler(here(), scale, enabled=scale > 1))
    training.loss = lambda out, y: weight * F.cross_entropy(out, y)
    assert training.until(25).found() == [("underflow", "head", 0)] * flushes


@pytest.mark.parametrize(
    ("build", "factor", "is_raw"),
    [(network, 255, True), (network, 1e-5, True), (normed, 255, False), (network, 8, False)],
)
def test_input_scale(folder, build, factor, is_raw):
    training = Training(folder, build())
    training.preprocess = lambda inputs: factor * inputs
    assert training.until(25).found() == [("input_scale", "input", 0)] * is_raw


def test_a_model_that_rescales_its_own_input_is_fine(folder):
    training = Training(folder)
    training.preprocess = lambda inputs: 255 * inputs
    training.model.register_forward_pre_hook(lambda _, inputs: inputs[0] / 255)
    assert not training.until(12).found()


@pytest.mark.parametrize(("layers", "are_copies"), [(["fc1", "fc2", "fc3", "head"], True), (["fc1"], False)])
def test_units_that_are_copies(folder, layers, are_copies):
    model = network(nn.Tanh)
    for name in layers:
        for parameter in getattr(model, name).parameters():
            nn.init.constant_(parameter, 0.02)
    assert Training(folder, model).until(25).found() == [("collapse", "fc1", 0)] * are_copies


@pytest.mark.parametrize("collapses", [True, False])
def test_an_output_that_stops_depending_on_the_example(folder, collapses):
    training = Training(folder, normed(), every=20)
    training.optimizer = torch.optim.SGD(training.model.parameters(), 0.1, momentum=0.9, weight_decay=1e-2)
    training.loss = lambda out, y: F.mse_loss(out, 1 + (0 if collapses else 1) * hot(y))
    found = [finding[:2] for finding in training.until(500).found()]
    assert found == [("collapse", "3")] * collapses


def test_wrong_mode(folder):
    training = Training(folder, normed()).until(23)
    training.model.eval()
    assert training.until(40).found() == [("wrong_mode", "1", 23)]


def test_eval_mode_that_is_meant(tmp_path):
    frozen_norm = Training(tmp_path / "a", normed()).until(13)
    frozen_norm.model[1].eval()
    never_trained = Training(tmp_path / "b", normed().eval())
    no_such_layer = Training(tmp_path / "c").until(13)
    no_such_layer.model.eval()
    assert not any(training.until(40).found() for training in (frozen_norm, never_trained, no_such_layer))


def test_running_stats_that_a_skipped_step_ruins(folder):
    training = Training(folder, normed(), scaler=torch.amp.GradScaler(here(), 256)).until(13)
    training.preprocess = lambda inputs: inputs * (1e6 if training.step == 14 else 1)
    assert training.until(30).found() == [("running_stats", "1", 13)]


@pytest.mark.parametrize(
    ("momentum", "shape", "fit"), [(0.1, (1, 64), False), (0.1, (64, 64), True), (0.001, (), True)]
)
def test_running_stats_that_fit_no_batch(folder, momentum, shape, fit):
    training = Training(folder, normed(momentum))
    training.preprocess = lambda inputs: inputs + (torch.randn(shape) if shape else 5)
    assert [found[:2] for found in training.until(150).found()] == [("running_stats", "1")] * (not fit)


@pytest.mark.parametrize("way", ["new", "cleared", "loaded", "another rate"])
def test_optimizer_reset(folder, way):
    training = Training(folder).until(43)
    old = training.optimizer
    if way == "cleared":
        old.state.clear()
    else:
        training.optimizer = torch.optim.Adam(training.model.parameters(), 1e-4 if way == "another rate" else 1e-3)
    if way == "loaded":
        training.optimizer.load_state_dict(old.state_dict())
    assert training.until(60).found() == [("optimizer_reset", "model", 43)] * (way in ("new", "cleared"))


def test_an_optimizer_that_is_made_inside_the_loop(folder):
    training = Training(folder)
    for step in range(12):
        training.optimizer = torch.optim.Adam(training.model.parameters())
        training.until(step + 1)
    assert training.found() == [("optimizer_reset", "model", 3)]


@pytest.mark.parametrize("has_optimizer", [False, True])
def test_a_layer_in_a_plain_dict(folder, has_optimizer):
    model = network()
    model.custom.extra = {"gate": (gate := nn.Linear(48, 48))}
    model.custom.function = lambda inputs: inputs + gate(inputs)
    training = Training(folder, model, parameters=[*model.parameters(), *[*gate.parameters()] * has_optimizer])
    assert training.until(12).found() == [("not_updated", "custom.extra.gate", 0)] * (not has_optimizer)


@pytest.mark.parametrize(("offset", "is_found"), [(1, True), (0, False)], ids=["a loss remains", "a satisfied hinge"])
def test_a_gradient_that_is_zero_everywhere(folder, offset, is_found):
    training = Training(folder)
    training.loss = lambda out, y: (out - 50).relu().mean() + offset
    assert training.until(25).found() == [("no_gradient", "head", 0)] * is_found


def spiking(folder, **options):
    training = Training(folder, rate=3e-3, **{"every": 50, **options})
    training.loss = lambda out, y: F.cross_entropy(out, out.argmin(1) if training.step == 238 else y)
    return training.until(270)


def test_a_loss_spike_has_its_exact_step(folder):
    training = spiking(folder)
    assert training.found() == [("loss_spike", "loss", 237)] and "back at once" in training.message()


def test_a_finding_that_follows_a_spike_gives_its_step(folder):
    training = spiking(folder, every=280)
    kill(training.model.fc2, 48)
    assert training.until(290).found() == [("dead_units", "act2", 280)]
    assert re.search(r"The loss leapt .* at step 237\.$", training.message())


def test_the_flight_recorder_writes_out_on_a_loss_spike(folder):
    assert spiking(folder, flight_recorder=3).found() == [("loss_spike", "loss", 237)]
    assert list(Logged(folder)["flight_activation_norm/head"]) == [234, 235, 236, 237]


@pytest.mark.parametrize(
    ("curve", "step"),
    [
        (lambda step: 5.0 if step == 77 else 2.5 + 8 / (1 + step) + 0.02 * math.sin(step), 77),
        (lambda step: 0.9 if step == 77 else 0.02 * (1.1 + math.sin(step)) + 2 * (step < 3), None),
        (lambda step: 1e-3 * (1.1 + math.sin(step)) if step < 77 else 0.6 + 0.4 * math.sin(step), None),
        (lambda step: 9.0 if step == 77 else math.sin(step), None),
    ],
    ids=["a language model's", "a hard batch", "a first reward", "a critic's"],
)
def test_shapes_of_a_logged_loss(folder, curve, step):
    training = Training(folder, every=50)
    training.step = -1
    training.preprocess = lambda inputs: training.watcher.log("loss", curve(training.step)) or inputs
    assert training.until(130).found() == [("loss_spike", "loss", step)] * bool(step)


@pytest.mark.parametrize("end", [20, 60], ids=["before the next sample", "after it"])
def test_a_nan_from_one_batch_has_its_true_step_and_names_no_layer(folder, end):
    training = Training(folder, every=50).until(17)
    training.preprocess = lambda inputs: inputs * (math.nan if training.step == 18 else 1)
    assert training.until(end).found() == [("nonfinite", "loss", 17)]
    assert "leapt" in training.message() and "learning rate" not in training.message()


def test_a_nan_after_a_climb_is_blamed_on_the_learning_rate(folder):
    training, seen = Training(folder, every=50), []
    training.optimizer = torch.optim.SGD(training.model.parameters(), 3)
    training.loss = lambda out, y: seen.append(F.mse_loss(out[:, 0], y.float())) or seen[-1]
    found = training.until(60).found()
    assert found == [("nonfinite", "loss", [loss.isfinite() for loss in seen].index(False))]
    assert "climbing" in training.message() and "learning rate" in training.message()


def test_blame_follows_the_graph_and_not_the_order(folder):
    class Root(nn.Module):
        def forward(self, x):
            return root_at_zero(x)

    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right, self.root = nn.Linear(64, 10), nn.Linear(64, 10), Root()

        def forward(self, x):
            left, right = self.left(x), self.right(x)
            return self.root(left) + right

    assert Training(folder, Branches()).until(1).found() == [("nonfinite", "root", 0)]


@pytest.mark.parametrize(
    ("ignore", "is_muted"), [(["dead_units"], True), ("dead_units:act*", True), (["dead_units:fc3", "collapse"], False)]
)
def test_ignore(folder, ignore, is_muted):
    training = Training(folder, diagnose={"ignore": ignore})
    kill(training.model.fc2, 44)
    assert training.until(12).found() == [("dead_units", "act2", 0)] * (not is_muted)


def test_ignore_in_a_config_file(tmp_path):
    (path := tmp_path / "hooklog.yaml").write_text("diagnose:\n  ignore:\n    - stalled\n    - saturation:gate.*\n")
    training = Training(tmp_path / "run", config=path)
    training.optimizer.param_groups[0]["lr"] = 0.0
    assert not training.until(110).found()
    with pytest.raises(hooklog.ConfigError, match="dead_units"):
        hooklog.Config(diagnose={"ignore": ["dead_unit"]})
