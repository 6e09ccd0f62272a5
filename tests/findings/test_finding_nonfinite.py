"""Where a NaN was born, with and without the flight recorder."""

import math

import pytest
import torch
from planting import Training, root_at_zero, scale_gradient
from support import here, on_each_device
from torch import nn

import hooklog

pytestmark = on_each_device


def assert_sampled(run, due, incident):
    """A device's figures of the incident may reach the host one step later than a CPU's."""
    (extra,) = set(steps := list(run.scalars("grad_norm/head.weight"))) - set(due)
    assert steps == sorted([*due, extra]) and 1 <= extra - incident <= (1 if here() == "cpu" else 2)


def bad_input(training):
    training.preprocess = lambda images: images.index_fill(1, torch.tensor(5), math.nan)


def bad_forward(training):
    training.model.custom.function = torch.log


def bad_backward(training):
    training.model.custom.function = root_at_zero


def bad_parameter(training):
    training.model.fc2.weight.data[3, 4] = math.nan


@pytest.mark.parametrize(
    ("plant", "layer", "words"),
    [
        (bad_input, "input", "The model's input"),
        (bad_forward, "custom", "Its forward gives non-finite values"),
        (bad_backward, "custom", "in the backward of custom"),
        (bad_parameter, "fc2", "The parameter fc2.weight is non-finite"),
    ],
)
def test_each_birth_is_told_apart_and_reported_once(folder, plant, layer, words):
    training = Training(folder).until(20)
    plant(training)
    assert training.until(60).found() == [("nonfinite", layer, 20)]
    assert words in training.message()


@pytest.mark.parametrize(
    ("plant", "layer"),
    [(bad_input, "input"), (bad_forward, "custom"), (bad_backward, "custom"), (bad_parameter, "fc2")],
)
def test_the_flight_recorder_names_the_exact_step_and_layer(folder, plant, layer):
    training = Training(folder, every=50, flight_recorder=5).until(137)
    plant(training)
    assert training.until(151).found() == [("nonfinite", layer, 137)]
    assert "All was finite at step 136" in training.message()


def test_an_incident_writes_the_steps_before_it_and_samples_the_next(folder):
    training = Training(folder, every=50, flight_recorder=5).until(136)
    outputs = []
    training.model.fc1.register_forward_hook(lambda module, inputs, output: outputs.append(output.norm().item()))
    bad_forward(training.until(137))
    training.until(151).watcher.close()
    run = hooklog.read(folder)
    norms = run.scalars("flight_activation_norm/fc1")
    assert list(norms) == list(run.scalars("flight_grad_output_norm/fc1")) == [132, 133, 134, 135, 136, 137]
    assert [norms[136], norms[137]] == pytest.approx(outputs[:2], rel=1e-4)
    assert not math.isfinite(run.scalars("flight_activation_norm/custom")[137])
    assert_sampled(run, [0, 50, 100, 150], incident=137)


def test_without_the_flight_recorder_the_message_says_what_is_known(folder):
    training = Training(folder, every=50).until(137)
    bad_backward(training)
    assert training.until(151).found() == [("nonfinite", "loss", 138)]
    assert "By step 150 it has spread" in training.message()
    assert "flight_recorder=" in training.message()


def test_the_flight_recorder_catches_a_spike_of_one_step(folder):
    training = Training(folder, every=50, flight_recorder=5).until(37)
    hook = scale_gradient(training.model.fc2, 1e4)
    training.until(38)
    hook.remove()
    assert training.until(101).found() == [("exploding_gradient", "fc2", 37)]
    assert_sampled(hooklog.read(folder), [0, 50, 100], incident=37)


def test_a_spike_that_the_forward_caused_is_blamed_on_the_forward(folder):
    training = Training(folder, every=50, flight_recorder=5).until(37)
    training.model.fc2.weight.data *= 1e4
    assert training.until(101).found() == [("exploding_activation", "fc2", 37)]


def test_a_float16_overflow_in_the_forward_is_a_finding_under_a_scaler(folder):
    training = Training(folder, scaler=torch.amp.GradScaler(here(), 1024.0)).until(15)
    training.model.fc2.bias.data[0] = 1e5
    assert training.until(40).found() == [("nonfinite", "fc2", 15)]


def test_a_nan_backward_is_a_finding_once_no_scale_cures_it(folder):
    training = Training(folder, scaler=torch.amp.GradScaler(here(), 16.0), every=50, flight_recorder=5).until(15)
    bad_backward(training)
    # Five halvings bring the scale below 1.
    assert training.until(60).found() == [("nonfinite", "custom", 20)]


def test_a_run_that_is_rewound_past_a_nan_reports_the_next(folder):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    with hooklog.watch(model, folder, manual_step=True, every=1, strict=True) as watcher:
        for last_step, broken in ((5, model[0]), (2, model[1])):
            watcher.load_state_dict({**watcher.state_dict(), "step": 0})
            for step in range(last_step + 1):
                broken.bias.data.fill_(math.nan if step == last_step else 0)
                model(torch.randn(8, 4))
                watcher.step()
            broken.bias.data.zero_()
            watcher.flush()
    assert [(finding.layer, finding.step) for finding in watcher.findings] == [("0", 5), ("1", 2)]
