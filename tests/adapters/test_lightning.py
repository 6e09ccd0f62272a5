"""The callback, under both Lightning packages."""

import copy
import importlib
import pickle
from pathlib import Path

import pytest
import torch
from support import EVERYTHING, Logged, assert_same_figures, gradient_norms, has_hooks, mlp, run_python, sgd, unit
from torch.utils.data import DataLoader

import hooklog
from hooklog.lightning import HookLogCallback

pytestmark = pytest.mark.filterwarnings("ignore:.*(workers|logging interval|LeafSpec|exists and is not empty)")
DATA = torch.randn(96, 6, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=["pytorch_lightning", "lightning.pytorch"])
def pl(request):
    return importlib.import_module(request.param)


def module_of(pl, net=None, **methods):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net or mlp()

        def training_step(self, batch):
            loss = self.net(batch).square().mean()
            self.log("loss", loss)
            return loss

        def validation_step(self, batch):
            self.log("val_loss", self.net(batch).mean())

        def configure_optimizers(self):
            return sgd(self)

    return type("Module", (Module,), methods)()


@pytest.fixture
def fit(device):
    def fit(pl, module, callback, folder, data=DATA, batch_size=8, validation=None, resume=None, **options):
        logger = pl.loggers.TensorBoardLogger(folder, name="", version="") if folder else False
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
        defaults = {"max_epochs": 1, "limit_val_batches": 2 * (validation is not None), **quiet}
        trainer = pl.Trainer(
            accelerator=device, devices=1, logger=logger, callbacks=[callback], **{**defaults, **options}
        )
        trainer.fit(module, DataLoader(data, batch_size), validation, ckpt_path=resume)
        return trainer

    return fit


@pytest.mark.parametrize("accumulate", [1, 3])
def test_both_adapters_give_the_same_figures(fit, pl, device, tmp_path, accumulate):
    module, options = module_of(pl), {"every": 1, "record": EVERYTHING, "strict": True}
    model = torch.nn.ModuleDict({"net": copy.deepcopy(module.net)}).to(device)
    fit(
        pl,
        module,
        HookLogCallback(**options),
        tmp_path / "lightning",
        accumulate_grad_batches=accumulate,
        gradient_clip_val=0.01,
    )
    optimizer = sgd(model)
    with hooklog.watch(model, tmp_path / "plain", **options):
        for index, batch in enumerate(DATA.to(device).split(8), 1):
            (model.net(batch).square().mean() / accumulate).backward()
            if index % accumulate == 0:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
                optimizer.step()
                optimizer.zero_grad()
    logged = Logged(tmp_path / "lightning")
    assert logged.steps() == list(range(12 // accumulate)) and len(logged.files) == 1 and not has_hooks(module)
    assert_same_figures(logged, Logged(tmp_path / "plain"))
    assert all(map(torch.equal, module.parameters(), model.cpu().parameters()))


@pytest.mark.parametrize(
    ("options", "interval", "expected"),
    [({}, 4, [0, 3, 7, 11]), ({"every": 8}, 4, [0, 7]), ({"every": 5}, 1, [0, 5, 10]), ({"start": 5}, 4, [7, 11])],
)
def test_samples_fall_where_the_trainer_logs(fit, pl, folder, options, interval, expected):
    fit(
        pl,
        module_of(pl),
        HookLogCallback(**options),
        folder,
        batch_size=4,
        accumulate_grad_batches=2,
        log_every_n_steps=interval,
    )
    logged = Logged(folder)
    assert logged.steps() == expected and set(expected[1:]) <= set(logged["loss"])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_mixed_precision(fit, pl, device, folder, precision, fused):
    module = module_of(
        pl,
        unit(),
        training_step=lambda self, batch: self.net(batch).sum(),
        configure_optimizers=lambda self: torch.optim.AdamW(self.parameters(), fused=fused),
    )
    # On a CPU the Trainer's own "16-mixed" would turn into bfloat16.
    scaler = torch.amp.GradScaler(device, init_scale=2.0**16) if precision == "16-mixed" else None
    plugin = pl.plugins.MixedPrecision(precision, device, scaler)
    fit(pl, module, HookLogCallback(every=1, strict=True), folder, torch.full((4, 1), 0.5), 1, plugins=[plugin])
    logged, first = Logged(folder), int(precision == "16-mixed")
    assert logged["grad_norm/net.weight"] == dict.fromkeys(range(first, 4), 0.5)
    assert logged["grad_output_norm/net"] == dict.fromkeys(range(first, 4), 1)
    assert logged["overview/overflow_steps"].get(3, 0) == first


def test_manual_optimization_with_two_optimizers(fit, pl, folder):
    used = {}

    def training_step(self, batch, index):
        for name, optimizer in zip(("critic", "generator"), self.optimizers()):
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(
                    self.net.critic(self.net.generator(batch)).mean() * (1 if name == "critic" else -3)
                )
                norms = gradient_norms(self.net[name])
                used.update({(f"grad_norm/net.{name}.{key}", index): norm for key, norm in norms.items()})
                optimizer.step()
        self.log("loss", 1.0)

    module = module_of(
        pl,
        torch.nn.ModuleDict({"generator": mlp(6, 8, 4), "critic": mlp(4, 8, 1)}),
        training_step=training_step,
        configure_optimizers=lambda self: [sgd(self.net.critic), sgd(self.net.generator)],
    )
    module.automatic_optimization = False
    trainer = fit(pl, module, HookLogCallback(strict=True), folder, log_every_n_steps=4)
    logged = Logged(folder)
    assert trainer.global_step == 24 and logged.steps() == [0, *logged["loss"]] == [0, 3, 7, 11]
    written = {key: value for key, value in logged.scalars().items() if key[0].startswith("grad_norm/")}
    assert written == pytest.approx({key: norm for key, norm in used.items() if key[1] in (0, 3, 7, 11)})


def test_validation_and_sanity_passes_stay_apart(fit, pl, folder):
    validation = DataLoader(torch.full((10, 6), 1000.0), 5)
    callback = HookLogCallback(every=1, validation=True, diagnose=False)
    fit(pl, module_of(pl), callback, folder, validation=validation, val_check_interval=6, accumulate_grad_batches=2)
    logged = Logged(folder)
    assert {histogram.num for histogram in logged["activations/net.4"].values()} == {16 * 3}
    assert {step: histogram.num for step, histogram in logged["val_activations/net.4"].items()} == dict.fromkeys(
        logged["val_loss"], 15
    )


def test_a_frozen_part_of_training_step_is_recorded(fit, pl, folder):
    def training_step(self, batch):
        with torch.no_grad():
            features = self.net[0].eval()(batch)
        return self.net[2](features).mean()

    fit(pl, module_of(pl, training_step=training_step), HookLogCallback(diagnose=False), folder)
    assert Logged(folder).names("activations") == {"net.0", "net.2"}


def test_resuming_goes_on_from_the_checkpoint(fit, pl, folder):
    def dying():
        module = module_of(pl)
        torch.nn.init.constant_(module.net[0].bias, -20)
        return module

    first, second, heard = HookLogCallback(), HookLogCallback(), []
    fit(pl, dying(), first, folder, batch_size=16, log_every_n_steps=3).save_checkpoint("last.ckpt")
    second.on_finding(heard.append)
    fit(pl, dying(), second, folder, batch_size=16, log_every_n_steps=3, max_epochs=2, resume="last.ckpt")
    assert hooklog.read(folder).steps == [0, 2, 5, 6, 8, 11]
    assert second.watcher.findings == first.watcher.findings != [] and not heard


def test_without_a_logger_it_announces_a_folder(fit, pl, capsys):
    callback = HookLogCallback()
    fit(pl, module_of(pl, training_step=lambda self, batch: self.net(batch).mean()), callback, None)
    assert callback.watcher.log_dir in capsys.readouterr().err and Logged(callback.watcher.log_dir).steps() == [0]
    assert pickle.loads(pickle.dumps(callback)).config.every_is_default


def test_an_exception_loses_no_sample(fit, pl, folder):
    module = module_of(
        pl, training_step=lambda self, batch, index: self.net(batch).mean() / (3 - index if index < 3 else None)
    )
    with pytest.raises(TypeError):
        fit(pl, module, HookLogCallback(every=1), folder)
    assert Logged(folder).steps() == [0, 1, 2, 3] and not has_hooks(module)


def test_bad_settings_raise_before_training(fit, pl):
    with pytest.raises(hooklog.ConfigError, match="Did you mean 'validation'"):
        HookLogCallback(validaton=True)
    with pytest.raises(hooklog.ConfigError, match=r"net\.0"):
        fit(pl, module_of(pl), HookLogCallback(include="nett"), None)
    assert not Path("runs").exists()


def test_a_compiled_module(fit, pl, tmp_path):
    torch.compiler.reset()
    module = module_of(pl, training_step=lambda self, batch: self.net(batch).square().mean())
    compiled = torch.compile(copy.deepcopy(module), backend="aot_eager", fullgraph=True)
    for name, each in (("eager", module), ("compiled", compiled)):
        fit(pl, each, HookLogCallback(every=4, strict=True), tmp_path / name)
    assert_same_figures(Logged(tmp_path / "compiled"), Logged(tmp_path / "eager"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("present", "absent"), [("pytorch_lightning", "lightning"), ("lightning.pytorch", "pytorch_lightning")]
)
def test_either_package_alone(present, absent):
    code = f"""
        import sys
        sys.modules["{absent}"] = None
        import {present} as pl
        from hooklog.lightning import HookLogCallback
        print(isinstance(HookLogCallback(), pl.Callback))
    """
    assert run_python(code).stdout.strip() == "True"


def manual(pl, training_step, net=None, **methods):
    module = module_of(pl, net or unit(), training_step=training_step, **methods)
    module.automatic_optimization = False
    return module


@pytest.mark.parametrize(("every", "steps"), [(1, [3, 7, 11]), (6, [3, 11])])
def test_accumulating_by_hand_is_one_step(fit, pl, folder, every, steps):
    def training_step(self, batch, index):
        self.manual_backward(self.net(batch).sum())
        if index % 4 == 3:
            self.optimizers().step()
            self.optimizers().zero_grad()

    data = torch.tensor([[1.0], [2], [3], [4]] * 3)
    fit(pl, manual(pl, training_step), HookLogCallback(every=every, strict=True), folder, data, 1)
    logged = Logged(folder)
    assert logged["grad_norm/net.weight"] == dict.fromkeys(steps, 10)
    assert logged["grad_output_norm/net"] == dict.fromkeys(steps, 2)


def test_several_updates_in_one_batch_are_not_pooled(fit, pl, folder):
    def training_step(self, batch):
        for piece in batch.split(1):
            self.optimizers().zero_grad()
            self.manual_backward(self.net(piece).sum())
            self.optimizers().step()

    fit(pl, manual(pl, training_step), HookLogCallback(strict=True), folder, torch.tensor([[2.0], [5], [7]]))
    logged = Logged(folder)
    assert logged["grad_norm/net.weight"] == logged["activation_max/net"] == {0: 2}
    assert logged["grad_output_norm/net"] == {0: 1}


def test_a_generator_that_steps_every_fifth_batch_has_its_figures(fit, pl, folder):
    def training_step(self, batch, index):
        for name, optimizer in zip(("critic", "generator") if index % 5 == 0 else ("critic",), self.optimizers()):
            optimizer.zero_grad()
            self.manual_backward(self.net[name](batch).sum())
            optimizer.step()

    net = torch.nn.ModuleDict({"critic": unit(), "generator": unit()})
    module = manual(pl, training_step, net, configure_optimizers=lambda self: [sgd(part, 0) for part in net.values()])
    fit(pl, module, HookLogCallback(strict=True), folder, torch.arange(1.0, 26)[:, None], 1, log_every_n_steps=10)
    assert Logged(folder)["grad_norm/net.generator.weight"] == {0: 1, 10: 11, 20: 21}


@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_a_training_step_that_returns_none(fit, pl, folder):
    def training_step(self, batch, index):
        return None if index % 2 else self.net(batch).sum()

    module = module_of(pl, unit(), training_step=training_step)
    fit(pl, module, HookLogCallback(every=1, strict=True), folder, torch.arange(1.0, 5)[:, None], 1)
    assert Logged(folder)["grad_norm/net.weight"] == {0: 1, 2: 3}


def test_log_dir_wins_over_the_logger(fit, pl, tmp_path):
    fit(pl, module_of(pl), HookLogCallback(log_dir=tmp_path / "own"), tmp_path / "logger", log_every_n_steps=6)
    logger = Logged(tmp_path / "logger")
    assert Logged(tmp_path / "own").steps() == [0, 5, 11] and "loss" in logger and not logger.steps()
    with pytest.raises(hooklog.ConfigError, match="log_dir must be a folder"):
        HookLogCallback(log_dir=3)


def test_configure_keeps_to_the_steps_that_the_trainer_logs(fit, pl, folder):
    callback, changes = HookLogCallback(strict=True), {2: {"include": "net.0"}, 4: {"every": 1}, 6: {"every": 6}}

    def on_train_batch_end(self, outputs, batch, index):
        if index in changes:
            callback.watcher.configure(**changes[index])

    fit(pl, module_of(pl, on_train_batch_end=on_train_batch_end), callback, folder, log_every_n_steps=2)
    logged = Logged(folder)
    assert list(logged["activations/net.0"]) == [0, 1, 3, 5, 6, 11] and list(logged["activations/net.2"]) == [0, 1]
