"""`watcher.configure`: new settings for a live run."""

import copy

import pytest
import torch
from support import EVERYTHING, Logged, has_hooks, mlp, sgd, train

import hooklog


def test_every_changes_from_the_next_step(folder):
    model = mlp()
    optimizer = sgd(model)
    with hooklog.watch(model, folder, strict=True) as watcher:
        watcher.configure(every=7)
        train(model, 9, optimizer)
        watcher.configure(every=1)
        train(model, 2, optimizer)
        watcher.configure(every=5)
        train(model, 5, optimizer)
        watcher.sample_next()
        watcher.configure(every=100)
        train(model, 9, optimizer)
    assert Logged(folder).steps() == [0, 7, 9, 10, 15, 16] and not has_hooks(model)
    assert hooklog.read(folder).catalog.settings["every"] == 100


def fit(model, steps, before_step=lambda step: None, after_forward=lambda step: None, forward=None):
    torch.manual_seed(1)
    optimizer = sgd(model)
    for step in range(steps):
        before_step(step)
        optimizer.zero_grad()
        loss = (forward or model)(torch.randn(8, 6)).square().mean()
        after_forward(step)
        loss.backward()
        optimizer.step()


def at(logged, step):
    return {tag: value for (tag, when), value in logged.scalars().items() if when == step and "seconds" not in tag}


@pytest.mark.parametrize("every", [1, 50])
@pytest.mark.parametrize(
    ("when", "first", "compiled"),
    [
        ("before_step", 2, False),
        ("after_forward", 3, False),
        pytest.param("before_step", 2, True, marks=pytest.mark.slow),
    ],
)
def test_each_step_is_recorded_wholly_as_before_or_wholly_as_after(tmp_path, every, when, first, compiled):
    old, new = {"include": ["0", "1"], "every": every}, {"include": ["2", "4"], "record": EVERYTHING, "every": 1}
    model = mlp()
    for name, options in (("old", old), ("new", new)):
        twin = copy.deepcopy(model)
        with hooklog.watch(twin, tmp_path / name, **options):
            fit(twin, 5)
    torch.compiler.reset()
    forward = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    with hooklog.watch(model, tmp_path / "changed", strict=True, **old) as watcher:
        fit(model, 5, forward=forward, **{when: lambda step: step == 2 and watcher.configure(**new)})
    changed, before, after = (Logged(tmp_path / name) for name in ("changed", "old", "new"))
    assert changed.steps() == sorted({*range(0, first, every), *range(first, 5)})
    for step in changed.steps():
        assert at(changed, step) == pytest.approx(at(before if step < first else after, step)), step
    assert watcher.layers == ["2", "4"] and not watcher.findings
    assert all(map(torch.equal, model.parameters(), twin.parameters()))
    assert list(hooklog.read(tmp_path / "changed").scalars("weight_norm/4.weight")) == list(range(first, 5))


def test_a_finding_can_turn_up_the_detail(folder):
    model = mlp()
    optimizer = sgd(model)
    with hooklog.watch(model, folder, every=3, strict=True) as watcher:
        watcher.on_finding(lambda _: watcher.configure(every=1))
        train(model, 3, optimizer)
        model[2].bias.data.fill_(float("nan"))
        train(model, 1, optimizer)
        watcher.flush()
        train(model, 2, optimizer)
    assert Logged(folder).steps("activation_nonfinite")[-3:] == [3, 4, 5]


def test_a_capture_keeps_the_settings_that_it_began_with(folder):
    model = mlp()
    with hooklog.watch(model, folder, include="0", every=1, strict=True) as watcher:
        with watcher.capture("val"), torch.no_grad():
            watcher.configure(include="2")
            model(torch.randn(3, 6))
        train(model, 2)
    logged = Logged(folder)
    assert logged.names("val_activations") == {"0"} and 1 in logged["activations/2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"evry": 1}, "Did you mean 'every'"),
        ({"every": 0}, "every must be"),
        ({"every": 1, "include": "absent"}, "matches no layer"),
        ({"every": 1, "prefix": "a"}, "prefix cannot change"),
    ],
)
def test_a_bad_setting_raises_and_changes_nothing(folder, options, message):
    model = mlp()
    with hooklog.watch(model, folder, every=2) as watcher:
        with pytest.raises(hooklog.ConfigError, match=message):
            watcher.configure(**options)
        train(model, 4)
    assert Logged(folder).steps() == [0, 2] and len(watcher.layers) == 5


def test_a_disabled_watcher_checks_values_too():
    watcher = hooklog.watch(mlp(), enabled=False)
    watcher.configure(every=1)
    with pytest.raises(hooklog.ConfigError, match="every must be"):
        watcher.configure(every=0)
