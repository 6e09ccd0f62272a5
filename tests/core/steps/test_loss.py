"""The loss of every step, what the user logs, learning rates, and the norm that the optimizer was given."""

import math

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytest import approx
from support import Logged, has_hooks, here, mlp, on_each_device, sgd, train, unit, x
from torch import nn
from torch.utils.checkpoint import checkpoint

import hooklog
from hooklog.lightning import HookLogCallback

pytestmark = on_each_device


def losses(folder, prefix=""):
    return Logged(folder)[f"overview/{prefix}loss"]


def still(model, kind=torch.optim.SGD, **options):
    return kind(model.parameters(), lr=0.0, **options)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_every_step_has_the_sum_of_its_backwards(folder, set_to_none):
    model, expected = mlp(), {}
    optimizer = sgd(model)
    with hooklog.watch(model, folder, every=4):
        for step in range(11):
            optimizer.zero_grad(set_to_none)
            parts = [model(torch.randn(4, 6)).square().mean() / 3 for _ in range(3)]
            parts[0].backward()
            torch.autograd.backward(parts[1:])
            optimizer.step()
            expected[step] = sum(parts).item()
    assert losses(folder) == approx(expected) and hooklog.read(folder).steps == [0, 4, 8]


def test_it_is_on_disk_after_flush_with_no_hook_left(folder):
    model = mlp()
    with hooklog.watch(model, folder) as watcher:
        train(model, 3)
        watcher.flush()
        assert list(losses(folder)) == [0, 1, 2] and not has_hooks(model)


@pytest.mark.parametrize("way", ["plain", "fused", "unscale_ and a plain step"])
def test_it_is_unscaled(folder, way):
    model, scaler = unit(), torch.amp.GradScaler(here(), growth_interval=2)
    optimizer = still(model, torch.optim.AdamW, fused=way == "fused")
    with hooklog.watch(model, folder, every=3):
        for step in range(6):
            optimizer.zero_grad()
            scaler.scale(model(x(step + 1)).sum()).backward()
            if "unscale_" in way:
                scaler.unscale_(optimizer)
                optimizer.step()
            else:
                scaler.step(optimizer)
            scaler.update()
    assert losses(folder) == {step: step + 1 for step in range(6)}
    assert Logged(folder)["overview/stepped_grad_norm"] == {0: 1, 3: 4}


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_backward_that_feeds_no_update_is_left_out(folder, set_to_none):
    model, other = unit(), unit()
    optimizer = still(model)
    with hooklog.watch(model, folder, every=3):
        for _ in range(4):
            model(x(100)).sum().backward()
            optimizer.zero_grad(set_to_none)
            torch.autograd.grad(model(x(200)).sum(), model.weight)
            model(x(2)).sum().backward()
            other(x(300)).sum().backward()
            optimizer.step()
    assert losses(folder) == dict.fromkeys(range(4), 2)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("extra", ["accumulated", "thrown away", "another model's"])
def test_one_more_backward_now_and_then(folder, extra, set_to_none):
    model, other = unit(), unit()
    optimizer = still(model)
    with hooklog.watch(model, folder):
        for step in range(9):
            optimizer.zero_grad(set_to_none)
            if step % 4 == 3:
                (other if extra == "another model's" else model)(x(100)).sum().backward()
                if extra == "thrown away":
                    optimizer.zero_grad(set_to_none)
            model(x(2)).sum().backward()
            optimizer.step()
    assert losses(folder) == {step: 102 if extra == "accumulated" and step % 4 == 3 else 2 for step in range(9)}


def test_a_gradient_clipped_between_micro_batches_still_counts(folder):
    model = unit()
    optimizer = still(model)
    with hooklog.watch(model, folder):
        for _ in range(2):
            optimizer.zero_grad()
            for value in (3, 4):
                model(x(value)).sum().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    assert losses(folder) == {0: 7, 1: 7}


@pytest.mark.parametrize("watchers", [1, 2])
def test_two_networks_that_take_turns(folder, watchers):
    critic, maker = unit(), unit()
    both, for_critic, for_maker = nn.ModuleList([critic, maker]), still(critic), still(maker)
    models = {"": both} if watchers == 1 else {"critic": critic, "maker": maker}
    opened = [hooklog.watch(model, folder, every=3, prefix=name) for name, model in models.items()]
    for step in range(5):
        for_critic.zero_grad()
        critic(maker(x(step + 1)).detach()).sum().backward()
        for_critic.step()
        for_maker.zero_grad()
        (100 * critic(maker(x(step + 1)))).sum().backward()
        for_maker.step()
    for watcher in opened:
        watcher.close()
    for prefix, factor in ({"": 101} if watchers == 1 else {"critic.": 1, "maker.": 100}).items():
        assert losses(folder, prefix) == {step: factor * (step + 1) for step in range(5)}


def test_a_new_optimizer_goes_on_with_one_loss_for_each_step(folder):
    model = unit()
    optimizers = [still(model), still(model)]
    with hooklog.watch(model, folder):
        for step in range(8):
            model.zero_grad()
            model(x(step + 1)).sum().backward()
            optimizers[step // 4].step()
    assert losses(folder) == {step: step + 1 for step in range(8)}


def test_heads_that_take_turns_on_a_frozen_trunk(folder):
    model = nn.ModuleList([unit().requires_grad_(False), unit(), unit()])
    optimizer = still(model)
    with hooklog.watch(model, folder):
        for step in range(6):
            optimizer.zero_grad()
            model[1 + step % 2](model[0](x(step + 1))).sum().backward()
            optimizer.step()
    assert losses(folder) == {step: step + 1 for step in range(6)}


def test_a_checkpoint_s_inner_backward_is_not_a_loss(folder):
    model = unit()
    optimizer = still(model)
    with hooklog.watch(model, folder):
        for _ in range(2):
            checkpoint(model, x(5).requires_grad_(), use_reentrant=True).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert losses(folder) == {0: 5, 1: 5}


def test_a_backward_from_a_whole_tensor_gives_no_loss(folder):
    model = mlp()
    with hooklog.watch(model, folder):
        model(torch.randn(4, 6)).backward(torch.ones(4, 3))
        model(torch.randn(4, 6)).sum().backward()
        sgd(model).step()
    assert Logged(folder)["overview/grad_norm"] and not losses(folder)


def test_updates_by_hand_and_the_user_s_counter(folder):
    model, step = unit(), 0
    with hooklog.watch(model, folder, manual_step=True, step=lambda: 10 * step) as watcher:
        for step in range(4):
            model(x(step + 1)).sum().backward()
            model.weight.grad = None
            watcher.step()
    assert losses(folder) == {0: 1, 10: 2, 20: 3, 30: 4}


def test_log(folder):
    model = unit()
    optimizer = still(model)
    with hooklog.watch(model, folder, prefix="gen") as watcher:
        for step in range(3):
            optimizer.zero_grad()
            loss = model(x(1)).sum()
            loss.backward()
            counter = torch.tensor(step)
            watcher.log("train/count", counter)
            counter += 50
            for value in (1, np.float32(2), torch.tensor([6.0], dtype=torch.bfloat16)):
                watcher.log("mean", value)
            if step:
                watcher.log("loss", 7 * loss)
            optimizer.step()
        watcher.log("final", 0.5)
    run = hooklog.read(folder)
    assert run.scalars("overview/gen.train/count") == {0: 0, 1: 1, 2: 2}
    assert run.scalars("overview/gen.mean") == {0: 3, 1: 3, 2: 3}
    assert run.scalars("overview/gen.loss") == {0: 1, 1: 7, 2: 7}
    assert run.scalars("overview/gen.final") == {3: 0.5} and run.steps == [0]


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [("", 1, "name"), ("grad_norm", 1, "another name"), ("a", torch.ones(2), "mean"), ("a", "1", "a number")],
)
def test_log_refuses(folder, name, value, said):
    with hooklog.watch(mlp(), folder) as watcher, pytest.raises(hooklog.ConfigError, match=said):
        watcher.log(name, value)


def test_under_lightning_with_accumulation_and_clipping(folder):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = unit()

        def training_step(self, batch):
            return self.net(batch).sum()

        def on_train_batch_end(self, outputs, batch, index):
            if index % 2:
                callback.watcher.log("batch", index)

        def configure_optimizers(self):
            return still(self)

    callback = HookLogCallback(every=2, log_dir=folder)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    options = {"accelerator": here(), "devices": 1, "accumulate_grad_batches": 2, "gradient_clip_val": 2}
    trainer = pl.Trainer(max_epochs=1, callbacks=[callback], **options, **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader([x(value) for value in range(1, 7)]))
    logged = Logged(folder)
    assert losses(folder) == {0: 1.5, 1: 3.5, 2: 5.5} and logged["overview/batch"] == {0: 1, 1: 3, 2: 5}
    assert logged["overview/stepped_grad_norm"] == approx({0: 1.5, 2: 2}) and logged["overview/grad_norm"][2] == 5.5


def test_learning_rates_are_those_that_the_update_used(folder):
    model = nn.Sequential(unit(), unit(), unit())
    first = torch.optim.SGD([{"params": model[0].parameters()}, {"params": model[1].parameters(), "lr": 2**-9}], 2**-4)
    second = torch.optim.Adam(model[2].parameters(), torch.tensor(2**-12))
    schedule = torch.optim.lr_scheduler.ExponentialLR(first, 0.5)
    with hooklog.watch(model, folder, every=2):
        for _ in range(3):
            model.zero_grad()
            model(x(1)).sum().backward()
            first.step(), second.step(), schedule.step()
    logged = Logged(folder)
    assert logged["overview/learning_rate"] == {0: 2**-4, 2: 2**-6}
    assert logged["overview/learning_rate.0.1"] == {0: 2**-9, 2: 2**-11}
    assert logged["overview/learning_rate.1.0"] == {0: 2**-12, 2: 2**-12}


@pytest.mark.parametrize("where", ["the loop", "through .data", "a pre-hook", "the closure"])
def test_the_stepped_norm_follows_a_change_of_the_gradients(folder, where):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.0, momentum=0.9, nesterov=True, foreach=True)

    def divide(*_):
        for parameter in model.parameters():
            (parameter.grad.data if ".data" in where else parameter.grad).div_(4)

    def closure():
        optimizer.zero_grad()
        model(x(3)).sum().backward()
        if where != "a pre-hook":
            divide()

    if where == "a pre-hook":
        optimizer.register_step_pre_hook(divide)
    with hooklog.watch(model, folder, every=1):
        for _ in range(2):
            optimizer.step(closure if where == "the closure" else closure())
    logged, norm = Logged(folder), math.hypot(3, 1)
    assert logged["overview/grad_norm"] == approx({0: norm, 1: norm})
    assert logged["overview/stepped_grad_norm"] == approx({0: norm / 4, 1: norm / 4})
    assert len(optimizer._optimizer_step_pre_hooks) == (where == "a pre-hook")


def test_the_stepped_norm_of_master_weights(folder):
    model = unit()
    master = nn.Parameter(model.weight.detach().clone())
    optimizer = torch.optim.SGD([master], 0.1)
    with hooklog.watch(model, folder, optimizer=optimizer):
        model(x(3)).sum().backward()
        master.grad = model.weight.grad / 2
        optimizer.step()
    assert Logged(folder)["overview/stepped_grad_norm"] == {0: 1.5} and losses(folder) == {0: 3}
