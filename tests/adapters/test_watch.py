"""The plain loop: what is written, when, and for which layers."""

import copy
import json
import os
import sys
from pathlib import Path

import pytest
import torch
from support import (
    EVERYTHING,
    Logged,
    Reference,
    gradient_norms,
    has_hooks,
    mlp,
    on_each_device,
    random_states,
    run_python,
    sgd,
    train,
    warns_once,
)
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.tensorboard import SummaryWriter

import hooklog


@pytest.mark.parametrize("batch", [(8, 6), (64, 40, 6)], ids=["copied whole", "reduced"])
@on_each_device
def test_figures_match_float64_autograd(folder, batch):
    model, data = mlp(), torch.randn(batch)
    twin = copy.deepcopy(model).double()
    with hooklog.watch(model, folder, strict=True) as watcher:
        model(data).square().mean().backward()
        sgd(model).step()
    reference = Reference(twin, watcher.layers)
    twin(data.double()).square().mean().backward()
    reference.check(Logged(folder))


@on_each_device
def test_every_record_row(folder):
    model, data = mlp(), torch.randn(8, 6, requires_grad=True)
    before = model[0].weight.detach().clone()
    with hooklog.watch(model, folder, record=EVERYTHING, strict=True):
        model(data).square().mean().backward()
        sgd(model).step()
    logged, weight = Logged(folder), model[0].weight
    assert logged["inputs/0"][0].max == data.max().item()
    assert logged["grad_input_norm/0"][0] == pytest.approx(data.grad.norm().item())
    assert logged["grads/0.weight"][0].min == weight.grad.min().item()
    assert logged["grad_outputs/4"][0].num == 8 * 3
    assert logged["weights/0.weight"][0].max == before.max().item()
    assert logged["weight_norm/0.weight"][0] == pytest.approx(before.norm().item())
    assert logged["update_ratio/0.weight"][0] == pytest.approx(((weight - before).norm() / before.norm()).item())


@pytest.mark.parametrize(
    ("row", "metrics"),
    [
        ("gradients", {"grad_output_norm", "grad_norm"}),
        ("inputs", {"inputs", "grad_input_norm"}),
        ("gradient_histograms", {"grad_outputs", "grads"}),
        ("weights", {"weights", "weight_norm"}),
        ("updates", {"update_ratio"}),
    ],
)
def test_a_row_writes_only_its_own_tags(folder, row, metrics):
    model = mlp()
    with hooklog.watch(model, folder, record=row):
        train(model, 1)
    assert {tag.partition("/")[0] for tag in Logged(folder).values} == metrics | {"hooklog", "overview"}


@on_each_device
def test_update_ratio_is_left_out_for_a_zero_parameter(folder):
    model = mlp()
    nn.init.zeros_(model[4].bias)
    with hooklog.watch(model, folder, record="updates"):
        train(model, 2)
    assert Logged(folder).names("update_ratio") == set(dict(model.named_parameters())) - {"4.bias"}


@pytest.mark.parametrize("options", [{"record": EVERYTHING}, {"flight_recorder": 4, "every": 2}])
@on_each_device
def test_training_is_bit_identical(folder, options):
    def run(watched):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(6, 300), nn.BatchNorm1d(300), nn.ReLU(True), nn.Dropout(), nn.Linear(300, 3))
        if watched:
            hooklog.watch(model, folder, **{"every": 1, "strict": True, **options})
        train(model, 5, torch.optim.AdamW(model.parameters()), batch=(64, 6))
        return [*model.state_dict().values(), *(p.grad for p in model.parameters()), *random_states()]

    assert all(map(torch.equal, run(False), run(True)))


@pytest.mark.parametrize(
    ("options", "steps", "expected"),
    [
        ({}, 3, [0]),
        ({}, 101, [0, 50, 100]),
        ({"every": 4}, 10, [0, 4, 8]),
        ({"every": 4, "step": 6}, 7, [6, 8, 12]),
        ({"every": 4, "start": 5}, 13, [8, 12]),
        ({"every": 1, "min_seconds": 3600}, 5, [0]),
        ({"every": 1, "budget": 1e-9}, 20, [0]),
    ],
)
@on_each_device
def test_schedule(folder, options, steps, expected):
    model = mlp()
    with hooklog.watch(model, folder, **options):
        train(model, steps)
    assert Logged(folder).steps() == expected


def test_budget_samples_again_once_training_has_paid(folder, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("hooklog.core.steps.schedule.perf_counter", lambda: now[0])
    model = mlp()
    optimizer = sgd(model)
    with hooklog.watch(model, folder, every=1, budget=0.01) as watcher:
        train(model, 3, optimizer)
        watcher.flush()
        now[0] = 1e6
        train(model, 4, optimizer)
    assert Logged(folder).steps() == [0, 4]


@on_each_device
def test_the_users_own_counter(folder):
    model, counter = mlp(), [100]
    optimizer = sgd(model)
    with hooklog.watch(model, folder, every=20, step=lambda: counter[0]):
        for _ in range(12):
            train(model, 1, optimizer)
            counter[0] += 4
    assert Logged(folder).steps() == [100, 120, 140]


def test_an_unsampled_step_has_no_hook_and_no_tensor_operation(folder):
    class Count(TorchDispatchMode):
        operations = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.operations += 1
            return func(*args, **(kwargs or {}))

    def hooklog_calls_in_a_pass():
        files = []
        sys.setprofile(lambda frame, *_: files.append(frame.f_code.co_filename))
        try:
            loss = model(torch.randn(8, 6)).sum()
        finally:
            sys.setprofile(None)
        loss.backward()
        return sum(file.startswith(os.path.dirname(hooklog.__file__)) for file in files)

    model = mlp()
    optimizer = sgd(model)
    with Count() as unwatched:
        train(model, 2, optimizer)
    with hooklog.watch(model, folder):
        assert hooklog_calls_in_a_pass() > 0
        optimizer.step()
        assert hooklog_calls_in_a_pass() == 0
        with Count() as watched:
            train(model, 2, optimizer)
    assert watched.operations == unwatched.operations


def test_close_leaves_no_trace_in_torch(folder):
    def functions():
        scaler = torch.amp.GradScaler
        return scaler.step, scaler.unscale_, torch.nn.Module.__call__, torch.autograd._engine_run_backward

    before = functions()
    hooklog.watch(model := mlp(), folder).close()
    assert not has_hooks(model) and functions() == before
    assert not _global_optimizer_post_hooks


@on_each_device
def test_sample_next_takes_the_next_whole_step(folder):
    model = mlp()
    optimizer = sgd(model)
    with hooklog.watch(model, folder) as watcher:
        for step in range(9):
            if step == 2:
                watcher.sample_next()
            optimizer.zero_grad()
            for micro_batch in range(2):
                loss = model(torch.randn(8, 6)).mean()
                if (step, micro_batch) == (6, 1):
                    watcher.sample_next()
                loss.backward()
            if step == 4:
                watcher.sample_next()
            optimizer.step()
    assert {step: h.num for step, h in Logged(folder)["activations/4"].items()} == dict.fromkeys([0, 2, 5, 7], 48)


@on_each_device
def test_manual_step(folder):
    model = mlp()
    with hooklog.watch(model, folder, manual_step=True, every=2, record=EVERYTHING) as watcher:
        for _ in range(3):
            model.zero_grad()
            model(torch.randn(8, 6)).sum().backward()
            norm, size = gradient_norms(model)["0.weight"], model[0].weight.norm().item()
            with torch.no_grad():
                model[0].weight -= 0.1 * model[0].weight.grad
            watcher.step()
    logged = Logged(folder)
    assert logged.steps() == [0, 2]
    assert logged["grad_norm/0.weight"][2] == pytest.approx(norm)
    assert logged["update_ratio/0.weight"][2] == pytest.approx(0.1 * norm / size, rel=1e-4)


def test_step_without_manual_step_says_why_not(folder):
    with hooklog.watch(model := mlp(), folder) as watcher, pytest.raises(hooklog.ConfigError, match="manual_step"):
        watcher.step()
    assert not has_hooks(model)


@on_each_device
def test_capture(folder):
    model, data = mlp(), torch.randn(5, 6)
    with hooklog.watch(model, folder, every=2) as watcher:
        train(model, 2)
        with watcher.capture("val"), torch.inference_mode():
            expected = model.eval()(data)
        with warns_once("twice at step 2"), watcher.capture("val"):
            model(data * 100)
        with pytest.raises(hooklog.ConfigError, match="lower-case"):
            watcher.capture("Val set")
        train(model.train(), 1)
    logged = Logged(folder)
    assert logged["val_activation_max/4"] == {2: expected.max().item()}
    assert logged["activations/4"][2].num == 8 * 3


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(6, 6)

    def forward(self, data):
        self.scores = hooklog.tap("scores", self.query(data) @ data.T)
        if self.scores.requires_grad:
            self.scores.retain_grad()
        return self.scores.softmax(-1) @ data


@on_each_device
def test_a_tap_belongs_to_the_model_that_runs(tmp_path):
    first, second = Attention(), Attention()
    with hooklog.watch(first, tmp_path / "first"), hooklog.watch(second, tmp_path / "second"):
        train(first, 1)
        hooklog.tap("nobody's", torch.ones(3))
    logged = Logged(tmp_path / "first")
    assert logged["activation_max/scores"][0] == first.scores.max().item()
    assert logged["grad_output_norm/scores"][0] == pytest.approx(first.scores.grad.norm().item())
    assert logged.names("activations") == {"query", "scores"}
    assert not Logged(tmp_path / "second").values


def test_a_tap_outside_the_model_goes_to_the_only_watcher(folder):
    model, value = mlp(), torch.ones(3)
    assert hooklog.tap("unwatched", value) is value
    with hooklog.watch(model, folder):
        hooklog.tap("logits", model(torch.randn(8, 6)) * 2).sum().backward()
        sgd(model).step()
    assert Logged(folder)["grad_output_norm/logits"][0] == pytest.approx(24**0.5)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(6, 6)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Dropout(0.0)) for _ in range(2))

    def forward(self, data):
        data = self.stem(data)
        for block in self.blocks:
            data = data + block(data)
        return data


@pytest.mark.parametrize(
    ("options", "layers", "weights"),
    [
        ({}, "stem blocks.0 blocks.0.0 blocks.0.1 blocks.1 blocks.1.0 blocks.1.1", "stem blocks.0.0 blocks.1.0"),
        ({"include": "blocks.*"}, "blocks.0 blocks.1", "blocks.0.0 blocks.1.0"),
        ({"include": "**.1"}, "blocks.0.1 blocks.1 blocks.1.1", "blocks.1.0"),
        ({"include": ["type:Tanh", "stem"]}, "stem blocks.0.1 blocks.1.1", "stem"),
        ({"include": r"re:0\.[02]$"}, "blocks.0.0 blocks.0.2", "blocks.0.0"),
        ({"include": nn.Linear, "exclude": "blocks.0"}, "stem blocks.1.0", "stem blocks.1.0"),
        ({"exclude": lambda name, module: isinstance(module, nn.Sequential)}, "stem", "stem"),
    ],
)
def test_selection(folder, options, layers, weights):
    model = Net()
    with hooklog.watch(model, folder, **options) as watcher:
        train(model, 1)
    logged = Logged(folder)
    assert watcher.layers == layers.split()
    assert logged.names("activations") == set(layers.split())
    assert logged.names("grad_norm") == {f"{name}.{kind}" for name in weights.split() for kind in ("weight", "bias")}


@on_each_device
def test_prefixes_share_one_file(folder):
    first, second = mlp(), mlp()
    watcher = hooklog.watch(first, folder, prefix="gen")
    with hooklog.watch(second, folder, prefix="critic."):
        train(second, 1)
    with watcher:
        train(first, 1)
    logged = Logged(folder)
    assert len(logged.files) == 1
    for tag in ("grad_norm/gen.0.weight", "overview/gen.grad_norm", "activations/critic.1", "hooklog/gen.format"):
        assert tag in logged


@on_each_device
def test_layers_are_stored_in_execution_order(folder):
    model = Net()
    with hooklog.watch(model, folder):
        train(model, 1)
    assert hooklog.read(folder).layers[:4] == ["stem", "blocks.0.0", "blocks.0.1", "blocks.0"]
    logged = Logged(folder)
    assert '{"name": "stem", "class": "Linear", "shape": [8, 6]}' in logged["hooklog/layers"][0]
    assert '"lr": 0.05' in logged["hooklog/optimizers"][0] and '"every": 50' in logged["hooklog/settings"][0]


def test_the_default_folder_is_new_and_announced(capsys):
    models = mlp(), mlp()
    watchers = [hooklog.watch(model) for model in models]
    train(models[0], 1)
    watchers[0].flush()
    assert Path(watchers[0].log_dir).parent == Path("runs") and watchers[0].log_dir != watchers[1].log_dir
    assert f"{watchers[0].log_dir}. View it with: tensorboard --logdir runs" in capsys.readouterr().err
    assert Logged(watchers[0].log_dir).steps() == [0]


def test_a_borrowed_writer_stays_open(folder):
    model = mlp()
    with SummaryWriter(folder) as writer:
        with hooklog.watch(model, writer, every=1) as watcher:
            train(model, 30)
        writer.add_scalar("loss", 1.0, 0)
    logged = Logged(watcher.log_dir)
    assert len(logged.files) == 1 and logged["loss"] == {0: 1.0} and logged.steps() == list(range(30))


@on_each_device
def test_watching_again_replaces_the_watcher(tmp_path):
    model = mlp()
    hooklog.watch(model, tmp_path / "first", every=1)
    train(model, 1)
    with hooklog.watch(model, tmp_path / "second", every=1):
        train(model, 2)
    assert (Logged(tmp_path / "first").steps(), Logged(tmp_path / "second").steps()) == ([0], [0, 1])


@on_each_device
def test_resuming(folder):
    model = mlp()
    with hooklog.watch(model, folder, every=2) as watcher:
        train(model, 3)
        state = json.loads(json.dumps(watcher.state_dict()))
    with hooklog.watch(model, folder, every=2) as watcher:
        watcher.load_state_dict(state)
        train(model, 3)
    assert Logged(folder).steps() == [0, 2, 3, 4]
    with warns_once("pass step="), hooklog.watch(model, folder):
        train(model, 1)
    with pytest.raises(hooklog.ConfigError, match="Upgrade"):
        watcher.load_state_dict({**state, "version": 99})


@pytest.mark.parametrize("by_variable", [False, True])
def test_a_disabled_watcher_is_inert(monkeypatch, by_variable):
    monkeypatch.setenv("HOOKLOG_DISABLE", str(int(by_variable)))
    model = mlp()
    with hooklog.watch(model, enabled=by_variable) as watcher, watcher.capture("val"):
        assert not has_hooks(model)
        train(model, 1)
        watcher.load_state_dict(watcher.state_dict())
    assert (watcher.layers, watcher.findings, watcher.log_dir) == ([], [], None) and not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "loads_torch"), [("read", False), ("Config", False), ("tap", False), ("watch", True)])
def test_torch_is_imported_only_to_watch(name, loads_torch):
    code = f"import sys, hooklog; hooklog.{name}; print('torch' in sys.modules, 'pytorch_lightning' in sys.modules)"
    assert run_python(code).stdout.split() == [str(loads_torch), "False"]
