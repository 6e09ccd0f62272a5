"""What looks alarming and is healthy. Each test first shows that the alarming figure is there."""

import pytest
import torch
from planting import Training, kill, network
from support import Logged, here, on_each_device
from torch import nn
from torch.nn import functional

import hooklog

pytestmark = on_each_device

with_and_without_flight = pytest.mark.parametrize("flight_recorder", [0, 10])


@with_and_without_flight
def test_a_scalers_ordinary_overflow(folder, flight_recorder):
    scaler = torch.amp.GradScaler(here(), 2.0**26, growth_interval=5)
    found = Training(folder, scaler=scaler, every=1, flight_recorder=flight_recorder).until(40).found()
    assert max(hooklog.read(folder).scalars("overview/overflow_steps").values()) >= 5
    assert found == []


@with_and_without_flight
@pytest.mark.parametrize("fill", [-torch.inf, -1e9])
def test_an_attention_mask(folder, flight_recorder, fill):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.softmax, self.head = nn.Linear(8, 48), nn.Softmax(-1), nn.Linear(16, 10)

        def forward(self, x):
            query, key, value = self.qkv(x.view(-1, 8, 8)).chunk(3, -1)
            scores = hooklog.tap("scores", (query @ key.mT).masked_fill(torch.ones(8, 8).triu(1).bool(), fill))
            return self.head((self.softmax(scores) @ value).mean(1))

    found = Training(folder, Attention(), flight_recorder=flight_recorder).until(41).found()
    run = hooklog.read(folder)
    if fill == -torch.inf:
        assert run.scalars("activation_nonfinite/scores")[40] == 64 * 28
    else:
        assert run.scalars("activation_min/scores")[40] == fill
    assert found == []


def test_ordinary_sparsity(folder):
    model = nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10))
    model[1].bias.data.fill_(-1.5)
    found = Training(folder, model).until(41).found()
    assert min(hooklog.read(folder).scalars("activation_zeros/2").values()) > 0.9
    assert found == []


def test_a_sparse_code_whose_units_take_turns(folder):
    class Topics(nn.Module):
        """Each batch wakes another quarter of the units, for a quarter of its examples."""

        def __init__(self):
            super().__init__()
            self.fc, self.relu, self.head, self.calls = nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10), 0

        def forward(self, x):
            self.calls += 1
            is_awake = (torch.arange(64) % 4 == self.calls % 4) & (torch.rand(len(x), 64) < 0.28)
            return self.head(self.relu(self.fc(x) + torch.where(is_awake, 5, -5)))

    found = Training(folder, Topics(), every=1).until(12).found()
    assert min(hooklog.read(folder).scalars("dead_units/relu").values()) >= 0.75
    assert found == []


def test_logits_that_are_never_positive(folder):
    model = network()
    model.head.bias.data -= 10
    found = Training(folder, model).until(41).found()
    run = hooklog.read(folder)
    assert max(run.scalars("activation_max/head").values()) < 0
    assert set(run.scalars("dead_units/head").values()) == {0}
    assert found == []


def test_a_seldom_used_expert(folder):
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts, self.calls = nn.ModuleList(nn.Linear(64, 10) for _ in range(3)), 0

        def forward(self, x):
            self.calls += 1
            on_no_rows = self.experts[2](x[:0]).sum()
            return self.experts[self.calls == 30](x) + on_no_rows

    found = Training(folder, Mixture(), every=1).until(60).found()
    assert list(hooklog.read(folder).scalars("grad_norm/experts.1.weight")) == [29]
    assert found == []


def test_a_mask_token_that_only_pre_training_uses(folder):
    model = network()
    model.fc1.mask_token = nn.Parameter(torch.zeros(64))
    found = Training(folder, model, every=1).until(15).found()
    assert model.fc1.mask_token.grad is None
    assert found == []


def test_frozen_layers(folder):
    model = network()
    model.fc1.requires_grad_(False)
    found = Training(folder, model, parameters=[p for p in model.parameters() if p.requires_grad], every=1).until(15)
    assert model.fc1.weight.grad is None
    assert found.found() == []


@with_and_without_flight
def test_a_zero_initialised_adapter_through_a_warm_up(folder, flight_recorder):
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = network().requires_grad_(False)
            self.down, self.up = nn.Linear(64, 4, bias=False), nn.Linear(4, 10, bias=False)
            nn.init.zeros_(self.up.weight)

        def forward(self, x):
            return self.base(x) + self.up(self.down(x))

    training = Training(folder, Adapted(), every=1, flight_recorder=flight_recorder)
    for step in range(30):
        training.optimizer.param_groups[0]["lr"] = 1e-7 * step**2
        training.until(step + 1)
    found, run = training.found(), hooklog.read(folder)
    down, up = run.scalars("grad_output_norm/down"), run.scalars("grad_output_norm/up")
    assert down[1] == 0 < down[2] < 1e-6 * up[2]
    assert found == []


@pytest.mark.slow
def test_training_to_convergence(folder):
    found = Training(folder, rate=5e-3, every=5, flight_recorder=10).until(700).found()
    norms = hooklog.read(folder).scalars("grad_output_norm/head")
    assert min(norms.values()) < norms[0] / 50
    assert found == []


def test_a_regression_that_grows_into_large_targets(folder):
    training = Training(folder, rate=1e-2, every=50)
    training.loss = lambda outputs, labels: functional.mse_loss(outputs[:, 0], 1000.0 + 100 * labels)
    found = training.until(151).found()
    assert hooklog.read(folder).scalars("activation_max/head")[50] > 500
    assert found == []


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("both_run", [False, True])
def test_a_head_that_trains_only_on_unsampled_steps(folder, set_to_none, both_run):
    model = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("trunk", "digit", "parity")})
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with hooklog.watch(model, folder, every=2) as watcher:
        for step in range(60):
            optimizer.zero_grad(set_to_none)
            hidden, task = model.trunk(torch.randn(8, 4)), ("digit", "parity")[step % 2]
            outputs = {name: model[name](hidden) for name in (("digit", "parity") if both_run else (task,))}
            (outputs[task] - 1).square().mean().backward()
            optimizer.step()
    assert not any(Logged(folder)["grad_norm/parity.weight"].values()) and watcher.findings == []


def test_berts_unused_pooler(folder):
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig(vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2))
    optimizer, target = torch.optim.SGD(model.parameters(), 0.01), torch.randn(16)
    with hooklog.watch(model, folder, every=1) as watcher:
        for _ in range(20):
            optimizer.zero_grad()
            (model(torch.randint(50, (8, 6))).last_hidden_state - target).square().mean().backward()
            optimizer.step()
    assert model.pooler.dense.weight.grad is None and watcher.findings == []


def test_an_optimizer_for_each_parameter_that_steps_inside_the_backward(folder):
    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    model = network()
    optimizers = {parameter: torch.optim.SGD([parameter], 0.01) for parameter in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step)
    with hooklog.watch(model, folder, every=2) as watcher:
        for _ in range(40):
            functional.cross_entropy(model(torch.randn(64, 64)), torch.randint(10, (64,))).backward()
    assert len(hooklog.read(folder).steps) == 20 and watcher.findings == []


@pytest.mark.slow
@pytest.mark.parametrize(("last", "is_found"), [(36, False), (44, True)])
def test_units_that_go_off_slowly_until_few_are_left(folder, last, is_found):
    training = Training(folder, every=20)
    for units in range(4, last + 1, 2):
        kill(training.model.fc1, units)
        training.until(training.step + 40)
    found = training.found()
    assert max(hooklog.read(folder).scalars("dead_units/act1").values()) >= last / 48 >= 0.75
    assert [(kind, layer) for kind, layer, _ in found] == [("dead_units", "act1")] * is_found
