"""Libraries that wrap or restructure a model: Lightning Fabric, PEFT and Keras."""

import copy
import importlib

import pytest
import torch
from support import Logged, Reference, check_statistics, mlp, sgd, warns_once
from torch import nn

import hooklog
from hooklog.cli import main

BATCH = torch.randn(8, 6, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
@pytest.mark.parametrize("watches_first", [False, True])
def test_fabric(folder, package, watches_first):
    fabric, model = importlib.import_module(package).Fabric(accelerator="cpu"), mlp()
    twin = copy.deepcopy(model)
    wrapped, optimizer = fabric.setup(model, sgd(model))
    given = {} if watches_first else {"optimizer": optimizer}
    with hooklog.watch(model if watches_first else wrapped, folder, every=1, strict=True, **given) as watcher:
        for _ in range(2):
            optimizer.zero_grad()
            fabric.backward(wrapped(BATCH).square().mean())
            optimizer.step()
    reference = Reference(twin, watcher.layers)
    twin(BATCH).square().mean().backward()
    reference.check(Logged(folder))
    assert watcher.layers == ["0", "1", "2", "3", "4"] and Logged(folder).steps() == [0, 1]


@pytest.mark.slow
def test_an_adapted_layer_has_its_summed_output(folder):
    import peft

    model = peft.get_peft_model(mlp(), peft.LoraConfig(target_modules=["0", "2"], init_lora_weights=False))
    twin, optimizer = copy.deepcopy(model), sgd(model)
    with hooklog.watch(model, folder, strict=True) as watcher:
        model(BATCH).square().mean().backward()
        optimizer.step()
    assert {f"base_model.model.2{part}" for part in ("", ".base_layer", ".lora_B.default")} <= set(watcher.layers)
    reference = Reference(twin, watcher.layers)
    twin(BATCH).square().mean().backward()
    reference.check(Logged(folder))


@pytest.fixture
def keras(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    return importlib.import_module("keras")


def sequential(keras):
    layers = keras.layers
    return keras.Sequential([layers.Dense(5, "relu", name="hidden"), layers.Dropout(0.0), layers.Dense(3, name="out")])


def functional(keras):
    inputs = keras.Input((6,))
    hidden = keras.layers.Dense(5, "relu", name="hidden")(inputs)
    return keras.Model(inputs, keras.layers.Dense(3, name="out")(hidden))


def subclassed(keras):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.stack = [keras.layers.Dense(5, "relu", name="hidden"), keras.layers.Dense(3, name="out")]

        def call(self, inputs):
            return self.stack[1](self.stack[0](inputs))

    return Model()


@pytest.mark.slow
@pytest.mark.parametrize("build", [sequential, functional, subclassed])
def test_keras_fit_records_layers_under_their_keras_names(keras, folder, build):
    model = build(keras)
    model.compile(keras.optimizers.SGD(0.0), "mse")
    model(BATCH)
    with hooklog.watch(model, folder, every=1, manual_step=True, strict=True) as watcher:
        ends_steps = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: watcher.step())
        data = BATCH.numpy(), torch.zeros(8, 3).numpy()
        model.fit(*data, epochs=2, validation_data=data, callbacks=[ends_steps], verbose=0)
    names = [f"{layer}.{weight}" for layer in ("hidden", "out") for weight in ("kernel", "bias")]
    weights = [torch.tensor(weight, requires_grad=True) for weight in model.get_weights()]
    hidden = (BATCH @ weights[0] + weights[1]).relu()
    (hidden @ weights[2] + weights[3]).square().mean().backward()
    logged = Logged(folder)
    assert watcher.layers == ["hidden", "out"] and logged.steps() == [0, 1] and not watcher.findings
    for step in (0, 1):
        check_statistics(logged, "hidden", hidden.detach(), step)
        found = {name: logged[f"grad_norm/{name}"][step] for name in logged.names("grad_norm")}
        assert found == pytest.approx({name: weight.grad.norm().item() for name, weight in zip(names, weights)})


@pytest.mark.slow
def test_keras_under_a_torch_optimizer_counts_channels_last(keras, folder):
    parts = [keras.Input((3, 3, 1)), keras.layers.Conv2D(4, 1, activation="relu", name="conv")]
    model = keras.Sequential([*parts, keras.layers.TorchModuleWrapper(nn.Linear(4, 2), name="head")])
    model.layers[0].set_weights([torch.zeros(1, 1, 1, 4).numpy(), torch.tensor([1.0, -1, -1, -1]).numpy()])
    optimizer = sgd(model)
    with hooklog.watch(model, folder, strict=True, diagnose=False):
        model(torch.randn(64, 3, 3, 1)).sum().backward()
        optimizer.step()
    logged = Logged(folder)
    assert logged["dead_units/conv"] == {0: 0.75} and logged.names("activations") == {"conv", "head.module"}
    assert logged.names("grad_norm") == {"conv.kernel", "conv.bias", "head.module.weight", "head.module.bias"}


@pytest.mark.slow
def test_what_keras_hides_is_not_passed_over_in_silence(keras, folder):
    with pytest.raises(hooklog.ConfigError, match="no weights yet"):
        hooklog.watch(subclassed(keras), folder)
    model = functional(keras)
    model.compile("sgd", "mse")
    with warns_once("manual_step=True"), hooklog.watch(model, folder):
        model.fit(BATCH.numpy(), torch.zeros(8, 3).numpy(), batch_size=1, epochs=3, verbose=0)
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()), "mse")
    with pytest.raises(hooklog.ConfigError, match="loss scaling"):
        hooklog.watch(model, folder, manual_step=True)


def test_a_tied_head_has_its_weights_gradient_which_is_counted_once(folder, capsys):
    model = nn.Sequential(nn.Embedding(10, 4), nn.Tanh(), nn.Linear(4, 10, bias=False))
    model[2].weight = model[0].weight
    with hooklog.watch(model, folder, prefix="lm", strict=True):
        model(torch.arange(10)).square().mean().backward()
        sgd(model).step()
    logged, norm = Logged(folder), model[0].weight.grad.norm().item()
    assert logged.names("grad_norm") == {"lm.0.weight"} and logged["overview/lm.grad_norm"][0] == pytest.approx(norm)
    main(["report", folder, "--all"])
    rows = {words[0]: words[-1] for words in map(str.split, capsys.readouterr().out.splitlines()) if words}
    assert float(rows["lm.2"]) == float(rows["lm.0"]) == pytest.approx(norm, rel=0.01) and rows["lm.1"] == "-"
