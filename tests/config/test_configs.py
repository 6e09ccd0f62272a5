"""Each file in configs/ does in training what its comments say."""

import dataclasses
import importlib
import itertools
import math
import sys

import pytest
import torch
import yaml
from support import ROOT, Logged, mlp, sgd, train

import hooklog
from hooklog.config import resolve

CONFIGS = ROOT / "configs"


def test_every_file_is_tested_here():
    names = {"defaults", "always-on", "hunt-nan", "large-transformer", "lightning-cli"}
    assert {path.name for path in CONFIGS.iterdir()} == {f"{name}.yaml" for name in names}


def test_defaults_holds_every_option_at_its_default_under_a_comment():
    path = CONFIGS / "defaults.yaml"
    assert resolve(path, {}) == hooklog.Config()
    pairs = itertools.pairwise(path.read_text().splitlines())
    commented = [line.partition(":")[0] for above, line in pairs if above.startswith("#") and line[:1].isalpha()]
    assert commented == [field.name for field in dataclasses.fields(hooklog.Config)]


def test_defaults_records_what_no_config_does():
    for name, config in (("file", CONFIGS / "defaults.yaml"), ("none", None)):
        torch.manual_seed(0)
        model = mlp()
        with hooklog.watch(model, name, config=config):
            train(model, 51)
    assert Logged("file").steps() == [0, 50]
    assert Logged("file").scalars() == Logged("none").scalars()


@pytest.mark.parametrize(("seconds_a_step", "sampled"), [(0.0, [0]), (3600.0, [0, 200, 400])])
def test_always_on_samples_as_often_as_training_pays_for(seconds_a_step, sampled, folder, monkeypatch):
    model, now = mlp(), 0.0
    monkeypatch.setattr("hooklog.core.steps.schedule.perf_counter", lambda: now)
    optimizer = sgd(model)
    with hooklog.watch(model, folder, config=CONFIGS / "always-on.yaml") as watcher:
        for step in range(401):
            now += seconds_a_step
            train(model, 1, optimizer, batch=(256, 6))
            if step % 200 == 0:
                watcher.flush()
    logged = Logged(folder)
    assert logged.steps() == sampled
    assert 8 < len(logged["activations/0"][0].bucket) <= 32


def test_hunt_nan_names_the_step_and_layer_between_two_samples(folder):
    model = mlp()
    optimizer = sgd(model)
    with hooklog.watch(model, folder, config=CONFIGS / "hunt-nan.yaml"):
        train(model, 13, optimizer)
        with torch.no_grad():
            model[2].weight[0, 0] = math.nan
        train(model, 3, optimizer)
    run = hooklog.read(folder)
    assert [(finding.kind, finding.layer, finding.step) for finding in run.findings] == [("nonfinite", "2", 13)]
    assert {0, 10} <= run.scalars("update_ratio/2.weight").keys() & run.histograms("weights/2.weight").keys()


def _gpt2(transformers):
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=32, bos_token_id=0, eos_token_id=0)
    blocks = [f"h.{block}{part}" for block in range(2) for part in ("", ".attn", ".mlp")]
    return transformers.GPT2LMHeadModel(config), [f"transformer.{name}" for name in ("wte", "wpe", *blocks, "ln_f")]


def _llama(transformers):
    config = transformers.LlamaConfig(
        num_hidden_layers=2, hidden_size=16, intermediate_size=32, num_attention_heads=2, vocab_size=32
    )
    blocks = [f"layers.{block}{part}" for block in range(2) for part in ("", ".self_attn", ".mlp")]
    return transformers.LlamaForCausalLM(config), [f"model.{name}" for name in ("embed_tokens", *blocks, "norm")]


@pytest.mark.parametrize("build", [_gpt2, _llama])
def test_large_transformer_records_the_residual_stream_and_what_is_added_to_it(build, folder):
    model, layers = build(importlib.import_module("transformers"))
    optimizer, tokens = sgd(model), torch.randint(32, (4, 8))
    with hooklog.watch(model, folder, config=CONFIGS / "large-transformer.yaml", step=99) as watcher:
        for _ in range(3):
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
    logged = Logged(folder)
    assert watcher.layers == layers
    assert logged.steps() == [99, 100]
    assert logged.names("activations") == logged.names("grad_output_norm") == set(layers)
    assert logged.names("attention_max_logit") == {name for name in layers if name.endswith("attn")}
    assert logged.names("grad_norm") == {name for name, _ in model.named_parameters()} - {"lm_head.weight"}


@pytest.fixture(params=["pytorch_lightning", "lightning.pytorch"])
def command_line(request, monkeypatch):
    """Runs LightningCLI of one package with these arguments, and gives its Trainer."""
    monkeypatch.setattr(sys, "argv", ["train.py"])
    cli = importlib.import_module(f"{request.param}.cli")
    module = importlib.import_module(f"{request.param}.demos.boring_classes").BoringModel
    trainer = {"accelerator": "cpu", "max_epochs": 1, "enable_progress_bar": False, "enable_model_summary": False}

    def run(*arguments):
        arguments = list(map(str, arguments))
        return cli.LightningCLI(
            module, args=arguments, run="fit" in arguments, trainer_defaults=trainer, seed_everything_default=False
        ).trainer

    return run


def _config_under(command_line, init_args, *arguments):
    callback = {"class_path": "hooklog.lightning.HookLogCallback", "init_args": init_args}
    with open("cli.yaml", "w") as file:
        yaml.safe_dump({"trainer": {"callbacks": [callback]}}, file)
    return command_line("--config", "cli.yaml", *arguments).callbacks[0].config


def test_lightning_cli_trains_from_the_file_and_again_from_the_copy_that_it_saves(command_line):
    first = command_line("fit", "--config", CONFIGS / "lightning-cli.yaml").log_dir
    second = command_line("fit", "--config", f"{first}/config.yaml").log_dir
    assert first != second
    for logged in map(Logged, (first, second)):
        assert logged.steps() == logged.steps("update_ratio") == [0, 19, 39, 59]
        assert logged.names("val_activations") == {"layer"}


def test_lightning_cli_takes_every_option_directly_or_under_config(command_line):
    options = {
        **yaml.safe_load((CONFIGS / "defaults.yaml").read_text()),
        **{"every": 10, "budget": 0.01, "histogram_values": None, "record": "weights", "exclude": "*.norm"},
        **{"include": ["**.attn", "1.10", "type:Linear", "os.path", 0], "diagnose": {"dead_units": 0.9, "patience": 3}},
    }
    assert _config_under(command_line, options) == hooklog.Config(**options)
    assert _config_under(command_line, {"config": {"every": 10}}) == hooklog.Config(every=10)


def test_lightning_cli_leaves_unnamed_options_to_the_file_and_the_trainer(command_line):
    assert _config_under(command_line, {"bins": 8}).every_is_default
    path = CONFIGS / "hunt-nan.yaml"
    chosen = _config_under(command_line, {"config": str(path), "bins": 8}, "--trainer.callbacks.every=7")
    assert chosen == resolve(path, {"bins": 8, "every": 7})


@pytest.mark.parametrize("filters", ["layer", 0, ["layer"], ["type:Linear", "re:^lay", "1.10", 0]])
def test_lightning_cli_writes_filters_so_that_they_load_again(command_line, filters, capsys):
    options = {"include": filters, "diagnose": {"patience": 3}}
    with pytest.raises(SystemExit, match="0"):
        _config_under(command_line, options, "--print_config")
    with open("printed.yaml", "w") as file:
        file.write(capsys.readouterr().out)
    assert command_line("--config", "printed.yaml").callbacks[0].config == hooklog.Config(**options)
