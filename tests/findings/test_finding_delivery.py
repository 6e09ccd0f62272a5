"""How a finding reaches the user, and the settings that decide what is one."""

import dataclasses
import logging
import re
import threading
from pathlib import Path

import pytest
from planting import Training, kill, network, scale_gradient
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hooklog


def dying(folder, units=42, **options):
    model = network()
    kill(model.fc1, units)
    return Training(folder, model, **options)


def test_a_finding_appears_once_in_every_place(folder, caplog):
    training, calls = dying(folder), []
    training.watcher.on_finding(lambda finding: calls.append((finding, threading.current_thread())))
    with caplog.at_level(logging.WARNING, "hooklog"):
        training.until(60).watcher.close()
    (finding,) = training.watcher.findings
    assert (finding.kind, finding.layer, finding.step) == ("dead_units", "act1", 0)
    assert calls == [(finding, threading.current_thread())]
    assert [(record.name, record.levelname) for record in caplog.records] == [("hooklog", "WARNING")]
    assert finding.message in caplog.text
    assert list(hooklog.read(folder).findings) == [finding]
    events = EventAccumulator(folder).Reload()
    (text,) = (point for tag in events.Tags()["tensors"] if "finding" in tag for point in events.Tensors(tag))
    assert finding.message in text.tensor_proto.string_val[0].decode()


def test_on_finding_may_stop_the_training(folder):
    class StopError(Exception):
        pass

    training = dying(folder, strict=False)

    @training.watcher.on_finding
    def stop(finding):
        raise StopError(finding.layer)

    with pytest.raises(StopError, match="act1"):
        training.until(100_000)
    assert training.step < 100_000
    assert training.until(training.step + 30).found() == [("dead_units", "act1", 0)]


def test_a_prefix_is_part_of_the_layers_name(folder):
    assert dying(folder, prefix="gen").until(1).found() == [("dead_units", "gen.act1", 0)]


@pytest.mark.parametrize(
    ("units", "diagnose", "is_found"),
    [(40, True, True), (40, {"dead_units": 0.99}, False), (22, True, False), (22, {"dead_units": 0.4}, True)],
)
def test_a_threshold_can_be_set_either_way(folder, units, diagnose, is_found):
    found = dying(folder, units, diagnose=diagnose).until(1).found()
    assert found == [("dead_units", "act1", 0)] * is_found


@pytest.mark.parametrize(
    ("threshold", "plant"),
    [
        ({"dead_units": 0.99}, lambda model: kill(model.fc1, 42)),
        ({"exploding_activation": 1e5}, lambda model: model.head.weight.data.mul_(1000)),
        ({"exploding_gradient": 1e5}, lambda model: scale_gradient(model.fc2, 1e3)),
        ({"vanishing_gradient": 1e14}, lambda model: scale_gradient(model.fc2, 1e-5)),
    ],
)
def test_a_wider_threshold_lets_a_change_pass(folder, threshold, plant):
    kinds = []
    for index, diagnose in enumerate([True, threshold]):
        training = Training(f"{folder}/{index}", diagnose=diagnose, every=2).until(7)
        plant(training.model)
        kinds.append({kind for kind, _, _ in training.until(11).found()} & threshold.keys())
    assert kinds == [set(threshold), set()]


def test_patience_delays_a_finding_and_keeps_its_first_step(folder):
    model = network()
    training = Training(folder, model, parameters=list(model[:-1].parameters()), diagnose={"patience": 4})
    assert training.until(22).found() == []
    assert training.until(32).found() == [("not_updated", "head", 0)]


def test_diagnose_false_finds_nothing_and_still_writes_the_figures(folder):
    assert dying(folder, diagnose=False).until(30).found() == []
    run = hooklog.read(folder)
    assert not run.findings
    assert run.scalars("dead_units/act1")[20] >= 42 / 48


@pytest.mark.parametrize("options", [{"record": ["activations"]}, {"include": "type:ReLU"}, {"exclude": "head"}])
def test_rules_work_with_what_is_recorded(folder, options):
    assert dying(folder, flight_recorder=5, **options).until(60).found() == [("dead_units", "act1", 0)]


def test_a_bad_threshold_is_refused_at_once(folder):
    with pytest.raises(hooklog.ConfigError, match="dead_units"):
        hooklog.watch(network(), folder, diagnose={"dead_unit": 0.5})
    with pytest.raises(hooklog.ConfigError, match="a factor above 1"):
        hooklog.watch(network(), folder, diagnose={"exploding_gradient": 0.5})


def test_the_docs_give_each_threshold_with_its_default():
    page = (Path(__file__).parents[2] / "docs/findings.md").read_text(encoding="utf-8")
    listed = {name: float(value) for name, value in re.findall(r"^\| `(\w+)` \| ([\d.]+) \|", page, re.MULTILINE)}
    assert {**listed, "ignore": ()} == dataclasses.asdict(hooklog.Config().thresholds)
