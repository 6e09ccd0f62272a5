"""Each kind of finding names its layer and first step, and one cause is one finding."""

import pytest
import torch
from planting import Training, kill, network, scale_gradient
from support import here, on_each_device
from torch import nn
from torch.nn import functional

import hooklog

pytestmark = on_each_device


def detach_input(layer):
    layer.register_forward_pre_hook(lambda module, inputs: inputs[0].detach())


def deep(activation, depth):
    hidden = [module for _ in range(depth) for module in (nn.Linear(64, 64), activation())]
    return nn.Sequential(*hidden, nn.Linear(64, 10))


class FunctionalCNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(1, 16, 3, padding=1), nn.Linear(16 * 64, 10)

    def forward(self, x):
        return self.head(functional.relu(self.conv(x.view(-1, 1, 8, 8))).flatten(1))


@pytest.mark.parametrize(
    ("kind", "layer", "activation", "plant"),
    [
        ("dead_units", "act2", nn.ReLU, lambda model: kill(model.fc2, 42)),
        ("dead_units", "act2", nn.GELU, lambda model: kill(model.fc2, 42)),
        ("saturation", "act2", nn.Tanh, lambda model: model.fc2.weight.data.mul_(100)),
        ("saturation", "act2", nn.Sigmoid, lambda model: model.fc2.bias.data.fill_(10)),
        ("vanishing_gradient", "fc2", nn.ReLU, lambda model: scale_gradient(model.fc2, 1e-6)),
        ("exploding_gradient", "fc2", nn.ReLU, lambda model: scale_gradient(model.fc2, 1e3)),
        ("exploding_gradient", "fc2", nn.ReLU, lambda model: model.fc2.weight.register_hook(lambda g: g * 1e4)),
        ("exploding_activation", "fc2", nn.ReLU, lambda model: model.fc2.weight.data.mul_(300)),
        ("no_gradient", "fc2", nn.ReLU, lambda model: detach_input(model.fc3)),
        ("no_gradient", "custom", nn.ReLU, lambda model: setattr(model.custom, "function", torch.round)),
        ("not_updated", "head", nn.ReLU, lambda model: setattr(model, "head", nn.Linear(48, 10))),
    ],
)
def test_a_fault_is_one_finding_with_its_layer_and_first_sample(folder, kind, layer, activation, plant):
    training = Training(folder, network(activation)).until(35)
    assert training.found() == []
    plant(training.model)
    assert training.until(51).found() == [(kind, layer, 40)]
    assert training.until(120).found() == [(kind, layer, 40)]


def test_dead_units_give_the_share_now_and_before(folder):
    training = Training(folder).until(15)
    kill(training.model.fc1, 42)
    message = training.until(21).message()
    shares = hooklog.read(folder).scalars("dead_units/act1")
    assert f"{shares[20]:.0%} of its units" in message
    assert f"against {shares[0]:.0%} at step 0" in message


def test_dead_units_behind_a_functional_relu_name_the_layer_before_it(folder):
    model = FunctionalCNN()
    kill(model.conv, 14)
    assert Training(folder, model).until(1).found() == [("dead_units", "conv", 0)]


def test_the_dead_units_scalar_is_the_share_of_units_that_never_fire(folder):
    mlp, cnn = network(), FunctionalCNN()
    kill(mlp.fc1, 9)
    kill(cnn.conv, 5)
    # With a rate of 0 the weights are still those that the sample saw.
    inputs = Training(f"{folder}/mlp", mlp, rate=0).until(1)
    images = Training(f"{folder}/cnn", cnn, rate=0).until(1)
    assert inputs.found() == images.found() == []
    off = (mlp.fc1(inputs.inputs) <= 0).all(0).double().mean().item()
    channels_off = (cnn.conv(images.inputs.view(-1, 1, 8, 8)).amax((0, 2, 3)) <= 0).double().mean().item()
    assert off >= 9 / 48
    assert channels_off >= 5 / 16
    assert hooklog.read(f"{folder}/mlp").scalars("dead_units/act1") == {0: pytest.approx(off)}
    assert hooklog.read(f"{folder}/cnn").scalars("dead_units/conv") == {0: pytest.approx(channels_off)}


def test_a_gradient_that_fades_with_depth_names_the_first_layer(folder):
    assert Training(folder, deep(nn.Sigmoid, 10)).until(30).found() == [("vanishing_gradient", "0", 0)]


def test_tiny_weights_are_blamed_for_the_gradient_that_they_stop(folder):
    model = network()
    model.fc3.weight.data *= 1e-8
    assert Training(folder, model).until(1).found() == [("vanishing_gradient", "fc3", 0)]


def test_a_gradient_that_grows_with_depth_is_found(folder):
    model = deep(lambda: nn.Sequential(nn.BatchNorm1d(64), nn.ReLU()), 60)
    ((kind, layer, step),) = Training(folder, model).until(1).found()
    assert (kind, step) == ("exploding_gradient", 0)
    assert layer in ("0", "1.0")


def test_an_explosion_names_its_origin_and_not_the_layers_downstream(folder):
    training = Training(folder, deep(nn.Identity, 6)).until(35)
    training.model[2].weight.data *= 1e5
    assert training.until(100).found() == [("exploding_activation", "2", 40)]
    assert hooklog.read(folder).scalars("activation_std/10")[40] > 1000


def test_an_output_near_the_float16_limit_is_found_before_it_overflows(folder):
    model = network()
    model.fc2.bias.data[0] = -40_000
    training = Training(folder, model, scaler=torch.amp.GradScaler(here(), 1024.0)).until(1)
    assert training.found() == [("exploding_activation", "fc2", 0)]
    assert "65,504" in training.message()


def test_a_layer_that_is_never_called_is_found_after_ten_samples(folder):
    model = FunctionalCNN()
    model.forgotten = nn.Linear(4, 4)
    training = Training(folder, model, every=1)
    assert training.until(9).found() == []
    assert training.until(10).found() == [("no_gradient", "forgotten", 0)]


def test_a_detach_names_the_last_layer_that_it_starves(folder):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.positions = nn.Parameter(torch.zeros(8, 8))
            self.attention, self.head = nn.MultiheadAttention(8, 2, batch_first=True), nn.Linear(64, 10)

        def forward(self, x):
            x = x.view(-1, 8, 8) + self.positions
            return self.head(self.attention(x, x, x)[0].detach().flatten(1))

    assert Training(folder, Encoder()).until(120).found() == [("no_gradient", "attention", 0)]


def test_two_unrelated_faults_are_two_findings(folder):
    training = Training(folder).until(15)
    kill(training.model.fc1, 40)
    training.until(75)
    training.model.fc3.weight.data *= 1e4
    assert training.until(120).found() == [("dead_units", "act1", 20), ("exploding_activation", "fc3", 80)]


@pytest.mark.slow
@pytest.mark.parametrize("rate", [0.02, 0.03])
def test_a_learning_rate_that_kills_many_layers_in_turn_is_one_finding(folder, rate):
    model = deep(nn.ReLU, 12)
    for linear in model[::2]:
        nn.init.kaiming_normal_(linear.weight)
    training = Training(folder, model, every=5).until(40)
    assert training.found() == []
    training.optimizer.param_groups[0]["lr"] = rate
    ((_, _, step),) = training.until(160).found()
    run = hooklog.read(folder)
    dying = [run.scalars(f"dead_units/{index}") for index in range(1, 24, 2)]
    deaths = {min(step for step in shares if shares[step] > 0.7) for shares in dying if max(shares.values()) > 0.7}
    assert len(deaths) >= 3
    assert 40 < step <= min(deaths) + 5


def test_layers_that_fail_together_are_one_finding_that_names_the_rest(folder):
    training = Training(folder).until(15)
    kill(training.model.fc1, 42)
    kill(training.model.fc2, 42)
    assert training.until(60).found() == [("dead_units", "act1", 20)]
    assert "It also shows in act2" in training.message()


def test_a_spike_is_found_in_a_layer_whose_gradient_was_faint(folder):
    training = Training(folder, rate=1e-5).until(35)
    scale_gradient(training.model.fc1, 60)
    assert training.until(41).found() == [("exploding_gradient", "fc1", 40)]
    run = hooklog.read(folder)
    assert run.scalars("grad_output_norm/fc1")[40] < 7 * run.scalars("grad_output_norm/head")[40]


def test_a_normalisation_is_not_blamed_for_a_spike_before_it(folder):
    model = nn.Sequential(nn.Linear(64, 32, bias=False), nn.LayerNorm(32), nn.Linear(32, 10))
    model[0].weight.data /= 20
    scale_gradient(model[0], 1e4)
    assert Training(folder, model).until(11).found() == [("exploding_gradient", "0", 0)]


def test_huge_outputs_are_not_taken_for_a_regression_on_huge_targets(folder):
    model = deep(nn.ReLU, 6)
    for linear in model[::2]:
        nn.init.normal_(linear.weight)
    training = Training(folder, model)
    training.loss = lambda outputs, labels: functional.mse_loss(outputs, functional.one_hot(labels, 10).float())
    ((kind, _, step),) = training.until(1).found()
    assert (kind, step) == ("exploding_activation", 0)
