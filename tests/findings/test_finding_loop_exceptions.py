"""Loops that look like a mistake, mistakes that look like none, and the advice that goes with a NaN."""

import copy
import math

import pytest
import torch
from planting import Training, kill, network, root_at_zero
from scripted import table
from torch import nn
from torch.nn import functional as F

import hooklog


def set_rates(training, rate_at, steps):
    for step in range(training.step, steps):
        training.optimizer.param_groups[0]["lr"] = rate_at(step)
        training.until(step + 1)
    return training


@pytest.mark.parametrize("reloads", [True, False])
def test_a_new_optimizer_for_untrained_weights_is_a_new_run(folder, reloads):
    training = Training(folder, rate=1e-2)
    untrained = copy.deepcopy(training.model.state_dict())
    training.until(63)
    if reloads:
        training.model.load_state_dict(untrained)
    training.optimizer = torch.optim.Adam(training.model.parameters(), 1e-2)
    assert training.until(100).found() == [("optimizer_reset", "model", 63)] * (not reloads)


@pytest.mark.parametrize(("step", "is_found"), [(60, []), (300, [("dead_units", "act2", 300)])])
def test_a_reset_explains_the_trouble_of_the_next_steps_only(folder, step, is_found):
    training = Training(folder, every=20).until(43)
    training.optimizer.state.clear()
    kill(training.until(step).model.fc2, 48)
    assert training.until(step + 1).found() == [("optimizer_reset", "model", 43), *is_found]


@pytest.mark.parametrize("warms_up", [True, False])
def test_a_trouble_that_comes_with_a_rising_rate_says_so(folder, warms_up):
    training = set_rates(Training(folder), lambda step: 1e-4 * (step if warms_up else 1), 15)
    kill(training.model.fc2, 48)
    message = set_rates(training, lambda step: 1e-4 * (step if warms_up else 1), 21).message()
    assert ("rate rose from 0.001 at step 10 to 0.002 at step 20" in message) == warms_up == ("rose" in message)


@table(
    ("rate_at", "steps"),
    {
        "through a warm-up": (lambda step: 1e-9 * 1.2**step, 62),
        "as the rate decays": (lambda step: 3e-3 if step < 45 else 1e-6, 100),
        "when it decays at once": (lambda step: 3e-3 if step < 1 else 1e-6, 45),
    },
)
def test_bfloat16_updates_may_round_away(folder, rate_at, steps):
    training = Training(folder, network().bfloat16())
    training.preprocess = torch.Tensor.bfloat16
    assert not set_rates(training, rate_at, steps).found()


def test_a_tight_clip_with_no_scaler_is_meant(folder):
    training = Training(folder)
    step = training.optimizer.step
    training.optimizer.step = lambda: (nn.utils.clip_grad_norm_(training.model.parameters(), 1e-4), step())
    assert not training.until(12).found()


@pytest.mark.parametrize("weight_decay", [0, 0.1])
@pytest.mark.parametrize("has_rewards", [False, True])
def test_no_gradient_has_ever_been_other_than_zero(folder, has_rewards, weight_decay):
    training = Training(folder, every=50)
    training.optimizer = torch.optim.AdamW(training.model.parameters(), weight_decay=weight_decay)
    training.loss = lambda out, y: (has_rewards and training.step % 50 == 25) * (out - out.detach()).mean()
    assert training.until(101).found() == [("no_gradient", "loss", 0)] * (not has_rewards)


def test_a_hinge_that_comes_to_be_satisfied(folder):
    training = Training(folder, every=50).until(1)
    training.optimizer = torch.optim.SGD(training.model.parameters(), 0.1)
    training.loss = lambda out, y: (out - 50).relu().mean()
    assert not training.until(160).found()


def test_float16_gradients_behind_a_zero_head_do_not_underflow_under_a_scaler(folder):
    model = network()
    nn.init.zeros_(model.head.weight)
    model.head.forward = torch.autocast("cpu", enabled=False)(lambda x: nn.Linear.forward(model.head, x.float()))
    assert not Training(folder, model, scaler=torch.amp.GradScaler("cpu", 1024.0)).until(1).found()


def test_an_input_that_changes_its_scale_part_way_is_an_explosion(folder):
    training = Training(folder).until(35)
    training.preprocess = lambda inputs: 255 * inputs
    assert training.until(41).found() == [("exploding_activation", "fc1", 40)]


def test_a_mistake_explains_trouble_for_as_long_as_it_is_made(folder):
    training = Training(folder, network().append(nn.Softmax(1)), every=50).until(249)
    kill(training.model.fc2, 48)
    assert training.until(251).found() == [("wrong_loss", "8", 0)]


def test_units_with_equal_gradients_and_other_weights_are_no_copies(folder):
    training = Training(folder, nn.Linear(64, 10))
    training.loss = lambda out, y: (out.sum(1) - y).square().mean()
    assert not training.until(1).found()


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Linear(1, 8), kind(8, 64, batch_first=True), nn.Linear(64, 10)

    def forward(self, x):
        return self.head(self.rnn(self.embed(x[..., None]))[0][:, -1])


def test_an_lstms_cell_state_has_no_ends(folder):
    model = Recurrent(nn.LSTM)
    model.rnn.bias_ih_l0.data[:192] = 3
    assert not Training(folder, model).until(1).found()
    assert hooklog.read(folder).scalars("activation_mean/rnn:1.1")[0] > 5


def test_a_chaotic_recurrence_is_blamed_for_the_gradient_before_it(folder):
    training = Training(folder, Recurrent(nn.RNN), every=2).until(7)
    training.model.rnn.weight_hh_l0.data *= 5
    assert training.until(9).found() == [("exploding_gradient", "rnn", 8)]


def test_a_blocks_own_code_is_blamed_by_the_layer_that_it_follows(folder):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(64, 10)

        def forward(self, x):
            return root_at_zero(self.fc(x))

    training = Training(folder, nn.Sequential(Block()), include=["0", "0.fc"]).until(1)
    assert training.found() == [("nonfinite", "0.fc", 0)] and "the code of 0 that follows 0.fc" in training.message()


def test_a_small_input_that_the_first_layer_scales_up(folder):
    training = Training(folder)
    training.preprocess = lambda inputs: 5e-4 * inputs
    training.model.fc1.weight.data *= 2e4
    assert "input_scale" not in [kind for kind, _, _ in training.until(1).found()]


def test_a_small_input_that_a_layer_without_weights_takes_first(folder):
    class Scale(nn.Module):
        def forward(self, x):
            return 1e5 * x

    training = Training(folder, nn.Sequential(Scale(), network()))
    training.preprocess = lambda inputs: 1e-5 * inputs
    assert not training.until(1).found()


def test_an_overflow_to_minus_infinity_is_traced_back_through_the_residual_stream(folder):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.other = nn.Linear(64, 64), nn.Linear(64, 64)
            self.norm, self.head = nn.LayerNorm(64), nn.Linear(64, 10)

        def forward(self, x):
            return self.head(self.norm(x + self.fc(x) + self.other(x)))

    model = Block()
    model.fc.weight.data[7] = -2e4
    training = Training(folder, model, scaler=torch.amp.GradScaler("cpu")).until(1)
    assert training.found() == [("nonfinite", "fc", 0)] and "bfloat16" in training.message()


@pytest.mark.parametrize("flight_recorder", [0, 10])
def test_a_nan_that_is_born_in_the_loss_is_put_there(folder, flight_recorder):
    training = Training(folder, every=50, flight_recorder=flight_recorder)
    training.loss = lambda out, y: out[:, 0].square().mul(mask := float(training.step != 38)).mean() / mask
    assert training.until(60).found() == [("nonfinite", "loss", 37)] and "empty example" in training.message()


@pytest.mark.parametrize("flight_recorder", [0, 10])
def test_a_divergence_is_called_one(folder, flight_recorder):
    training = Training(folder, every=50, flight_recorder=flight_recorder)
    training.optimizer = torch.optim.SGD(training.model.parameters(), 3)
    training.loss = lambda out, y: F.mse_loss(out[:, 0], y.float())
    training.until(60).watcher.flush()
    (finding,) = (finding for finding in training.watcher.findings if finding.kind == "nonfinite")
    assert "diverged: lower the learning rate" in finding.message and "log, root" not in finding.message


@pytest.mark.parametrize("flight_recorder", [0, 10])
@pytest.mark.parametrize("eps", [1e-8, 1e-4])
def test_adams_eps_is_blamed_where_float16_rounds_it_to_zero(folder, flight_recorder, eps):
    training = Training(folder, network().half(), flight_recorder=flight_recorder)
    training.optimizer = torch.optim.Adam(training.model.parameters(), eps=eps)
    training.preprocess = lambda inputs: inputs.half() * (math.nan if training.step == 6 else 1)
    assert ("eps" in training.until(12).message().split()) == (eps == 1e-8)


@pytest.mark.parametrize("flight_recorder", [0, 10])
def test_the_log_of_a_sigmoid_is_named(folder, flight_recorder):
    training = Training(folder, flight_recorder=flight_recorder)
    training.loss = lambda out, y: -(1 - (out + 100 * (training.step == 6)).sigmoid()).log().mean()
    assert "takes the log of the sigmoid" in training.until(12).message()


def test_a_nan_in_one_parameters_gradient(folder):
    training = Training(folder).until(10)
    training.model.fc2.bias.register_hook(lambda gradient: gradient * math.nan)
    assert training.until(11).found() == [("nonfinite", "fc2", 10)] and "gradient of fc2.bias" in training.message()


def test_an_overflow_at_any_scale_with_no_flight_recorder(folder):
    training = Training(folder, scaler=torch.amp.GradScaler("cpu", 16.0)).until(11)
    training.model.fc2.bias.register_hook(lambda gradient: gradient * math.nan)
    assert [found[0] for found in training.until(40).found()] == ["nonfinite"] and "any scale" in training.message()


def test_the_figures_of_a_nan_that_began_earlier_have_their_own_step(folder):
    training = Training(folder, scaler=torch.amp.GradScaler("cpu", 1024.0)).until(15)
    training.model.fc2.bias.data[0] = 1e5
    assert training.until(21).message().startswith("At step 20, its forward gives")


class Kahan(torch.optim.Optimizer):
    """SGD that keeps what each update loses to rounding, and adds it to the next."""

    def step(self):
        for weight in self.param_groups[0]["params"]:
            lost = self.state[weight].setdefault("compensation", torch.zeros(weight.shape))
            exact = weight.detach().float() + lost - self.param_groups[0]["lr"] * weight.grad
            lost.copy_(exact - weight.data.copy_(exact))


def test_updates_that_are_compensated_do_not_round_away(folder):
    training = Training(folder, network().bfloat16())
    training.optimizer = Kahan(training.model.parameters(), {"lr": 1e-4})
    training.preprocess = torch.Tensor.bfloat16
    before = training.model.fc2.weight.clone()
    assert not training.until(62).found()
    assert (training.model.fc2.weight == before).float().mean() > 0.8


class Attention(nn.Module):
    def forward(self, x, logit, sharp_heads):
        """The greatest logit is `logit`. The other heads attend evenly."""
        keys = torch.eye(16).expand(2, 4, 16, 16)
        queries = keys * (torch.arange(4) < sharp_heads).view(4, 1, 1) * logit
        return F.scaled_dot_product_attention(queries, keys, x.expand(2, 4, 16, 16), scale=1.0)


@table(
    ("logit", "sharp_heads", "is_found"),
    {"all heads are sharp": (200, 4, True), "one head is": (200, 1, False), "its logits are huge": (2000, 1, True)},
)
def test_a_few_sharp_heads_are_no_collapse(folder, logit, sharp_heads, is_found):
    model = nn.ModuleDict({"fc": nn.Linear(16, 16), "attention": Attention()})
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with hooklog.watch(model, folder, record="attention", every=1, strict=True) as watcher:
        for size in (1, logit):
            optimizer.zero_grad()
            model.attention(model.fc(torch.randn(16, 16)), size, sharp_heads).square().mean().backward()
            optimizer.step()
    assert [finding.kind for finding in watcher.findings] == ["attention_collapse"] * is_found


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, tokens, used, sharpness):
        """Tokens go in turn to the first `used` experts."""
        scores = 1e-3 * self.gate(torch.randn(tokens, 8)) + sharpness * F.one_hot(torch.arange(tokens) % used, 8)
        shares = scores.softmax(-1)
        return F.one_hot(shares.argmax(-1), 8) * shares * self.experts(torch.randn(tokens, 8))


@table(
    ("first", "later", "is_found"),
    {
        "most experts come to starve": ((64, 8, 1), (64, 2, 1), True),
        "fewer than half do": ((64, 8, 1), (64, 5, 1), False),
        "they always did": ((64, 2, 1), (64, 2, 1), False),
        "they always did, and the gate has turned sharp": ((64, 2, 1), (64, 2, 9), True),
        "too few tokens to tell": ((64, 8, 1), (8, 2, 1), False),
    },
)
def test_which_idle_experts_are_a_collapse(folder, first, later, is_found):
    model = nn.ModuleDict({"router": Router()})
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with hooklog.watch(model, folder, record="routing", every=50, strict=True) as watcher:
        for step in range(101):
            optimizer.zero_grad()
            (model.router(*(later if step else first)).mean() - 1).backward()
            optimizer.step()
    assert [finding.kind for finding in watcher.findings] == ["router_collapse"] * is_found
