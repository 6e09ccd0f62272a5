"""The experiments leave training, and what is recorded of it, as they would be without them."""

import math
import random
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from checking import WIDTH, Attention, Function, Gpt, checked, class_loss, named, text, token_loss, vectors
from support import (
    EVERYTHING,
    HAS_FSDP2,
    LOOPBACK,
    Logged,
    assert_same_figures,
    has_hooks,
    random_states,
    run_python,
    warns_once,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import hooklog


class Tally:
    def __init__(self):
        self.calls = 0


class Restless(nn.Module):
    """Changes all that a forward can, in any mode, and lets each of those bear on its output."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(3, WIDTH, max_norm=0.5), nn.BatchNorm1d(WIDTH)
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.register_buffer("small", torch.ones(1))
        self.register_buffer("large", torch.ones(2**20 + 1))
        self.plain, self.calls, self.history, self.tally = torch.ones(1), 0, [], Tally()
        self.own, self.numpy = torch.Generator().manual_seed(1), np.random.default_rng(1)

    def forward(self, x):
        self.small.mul_(1.01), self.large[:2].add_(0.01), self.plain.add_(0.01), self.history.append(1)
        self.calls, self.tally.calls, self.made_later = self.calls + 1, self.tally.calls + 1, True
        self.gain.data = self.gain.data * 0.99
        norm = self.norm
        x = nn.functional.batch_norm(x.mT, norm.running_mean, norm.running_var, norm.weight, norm.bias, True).mT
        drawn = random.random() + np.random.rand() + self.numpy.random() + torch.rand((), generator=self.own)
        state = self.small + self.large[0] + self.plain + self.calls + self.tally.calls + len(self.history)
        hooklog.tap("state", x)
        return x * self.gain * state / 50 + drawn * torch.randn_like(x) / 9 + self.table(torch.arange(3)).sum(0)


def train(folder, make, around_the_update=False, **options):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    model = make()
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-3), []
    with hooklog.watch(model, folder, strict=True, **options) as watcher:
        for _ in range(5):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=around_the_update):
                losses.append(token_loss(model, *text()))
                losses[-1].backward()
                optimizer.step()
    modes = torch.tensor([module.training for module in model.modules()])
    gradients = [parameter.grad for parameter in model.parameters()]
    state = [*model.state_dict().values(), *gradients, modes, *losses, *random_states()]
    return watcher, [*state, torch.tensor([random.random(), np.random.rand()])]


def leaking():
    model = Gpt(Attention(lambda length: None), positions=nn.Dropout(0.1))
    model.norm.eval()
    return model


def checkpointed():
    block = Function(lambda m, x: checkpoint(m.inner, x, use_reentrant=False), inner=Attention(lambda _: None))
    return Gpt(block)


@pytest.mark.parametrize("around_the_update", [False, True])
@pytest.mark.parametrize("make", [lambda: Gpt(Restless()), leaking, checkpointed])
def test_training_is_the_same_bit_for_bit(make, around_the_update):
    _, expected = train("off", make, around_the_update, enabled=False)
    watcher, actual = train("on", make, around_the_update, check=True)
    assert watcher._session.features["check"].checks.passes >= 5
    assert all(torch.equal(one, other) for one, other in zip(actual, expected, strict=True))


@pytest.mark.parametrize("make", [lambda: Gpt(Restless()), leaking])
def test_the_extra_passes_are_in_no_figure(make):
    options = {"record": [*EVERYTHING, "attention"], "flight_recorder": 3}
    train("plain", make, every=1, **options)
    train("checked", make, check=True, **options)
    assert_same_figures(Logged("checked"), Logged("plain"), rel=0, abs=0)


def test_on_a_device_the_leak_is_found_and_its_generator_is_put_back(cuda, waits):
    def run(folder, **options):
        with torch.device(cuda):
            return train(folder, leaking, **options)

    (_, expected), (watcher, actual) = run("off", enabled=False), run("on", check=True)
    assert named(watcher) == [("leak", "blocks.1")]
    assert all(torch.equal(one, other) for one, other in zip(actual, expected, strict=True))
    assert waits, "the docs say that it waits"
    waits.clear()


def test_another_watcher_takes_no_notice_of_them():
    def run(folder, check):
        torch.manual_seed(0)
        model = leaking()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with hooklog.watch(model.blocks, folder, every=1, strict=True), hooklog.watch(model, f"{folder}2", check=check):
            for _ in range(5):
                optimizer.zero_grad()
                token_loss(model, *text()).backward()
                optimizer.step()
        return Logged(folder)

    assert_same_figures(run("beside", True), run("alone", False), rel=0, abs=0)


def test_the_first_twenty_steps_are_sampled_and_then_nothing_is_attached():
    model, attached = nn.Linear(WIDTH, 3), []
    watcher, _ = checked(model, vectors, class_loss, 52, after_step=lambda _: attached.append(has_hooks(model)))
    assert Logged(watcher.log_dir).steps() == [*range(20), 50]
    assert not any(attached[22:49]) and not nn.Module.train.__module__.startswith("hooklog")


def test_a_users_hook_sees_each_extra_pass_in_eval_mode():
    model, modes = leaking(), []
    model.head.register_forward_hook(lambda module, *_: modes.append(module.training))
    watcher, _ = checked(model, text, token_loss)
    assert modes == [True] * 3 + [False] * watcher._session.features["check"].checks.passes


@pytest.mark.parametrize(
    ("error", "reason"), [(torch.OutOfMemoryError("no room"), "out of memory"), (KeyError("a"), "raised KeyError")]
)
def test_an_experiment_that_cannot_run_is_not_checked(error, reason, capsys):
    def only_trains(m, x):
        m.calls += 1
        if not m.training:
            raise error
        return x

    model = Gpt(Function(only_trains, calls=0))
    watcher, results = checked(model, text, token_loss, steps=5)
    assert not watcher.findings and model.blocks[1].calls == 5 and model.training
    assert results["later_tokens"].status == "not checked" and reason in results["later_tokens"].detail
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize("reason", ["sharded", "talks to other ranks"])
def test_nothing_is_asked_of_other_ranks(reason, monkeypatch):
    def gathers(_, x):
        dist.all_reduce(x.detach().clone())
        return x

    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = Gpt(Function(gathers))
        if reason == "sharded":
            if not HAS_FSDP2:
                pytest.skip("FSDP2 does not run on this torch's CPU")
            from torch.distributed.fsdp import fully_shard

            fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (1,)))
        watcher, results = checked(model, text, token_loss)
    finally:
        dist.destroy_process_group()
    assert (
        not watcher.findings and reason in results["later_tokens"].detail and results["first_loss"].status == "passed"
    )


def test_an_input_that_cannot_be_varied_is_not_checked():
    class Opaque:
        x = torch.randn(4, WIDTH)

    model = Function(lambda m, given: m.head(given.x), head=nn.Linear(WIDTH, 3))
    _, results = checked(model, lambda: (Opaque(), torch.arange(4) % 3), class_loss)
    assert results["other_examples"].status == "not checked" and "varied" in results["other_examples"].detail


def test_a_forward_that_has_changed_its_arguments_is_not_replayed():
    class Scales(nn.Linear):
        def forward(self, x):
            x = x / 2
            return self.inner(x) + self.bias + self.weight.sum()

    model = Scales(3, 3)
    model.inner = nn.Linear(WIDTH, 3)
    _, results = checked(model, vectors, lambda model, x, y: class_loss(model.forward, x, y))
    assert ".forward() directly" in results["other_examples"].detail


@pytest.mark.parametrize("inside", [False, True])
def test_a_compiled_model_is_checked_without_compiling_again(inside):
    def graphs(**options):
        torch.compiler.reset()
        made, gpt = [], leaking()
        nn.init.normal_(gpt.head.weight, std=10)
        model = Function(lambda m, *batch: token_loss(m.gpt, *batch), gpt=gpt) if inside else gpt
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        with hooklog.watch(model, str(options), strict=True, **options) as watcher:
            compiled = torch.compile(model, backend=lambda graph, _: made.append(graph) or graph, fullgraph=True)
            for _ in range(4):
                optimizer.zero_grad()
                (compiled(*text()) if inside else token_loss(compiled, *text())).backward()
                optimizer.step()
        return len(made), [(kind, layer.removeprefix("gpt.")) for kind, layer in named(watcher)]

    count, findings = graphs(check=True)
    assert {("leak", "blocks.1"), ("bad_start", "loss")} <= set(findings) and count == graphs(every=1)[0]


def test_a_scripted_part_is_put_back_in_train_mode():
    model = Gpt(torch.jit.script(nn.Dropout(0.1)))
    with warns_once("TorchScript"):
        checked(model, text, token_loss)
    assert model.blocks[1].training


def test_bad_steps_can_be_kept_at_the_same_time():
    model, steps = leaking(), iter(range(9))

    def loss(model, ids, targets):
        return token_loss(model, ids, targets) * (math.nan if next(steps) == 4 else 1)

    watcher, _ = checked(model, text, loss, steps=5, keep_bad_steps=True)
    assert named(watcher)[0] == ("leak", "blocks.1")
    assert len(hooklog.read(watcher.log_dir).bad_steps) == 1


def test_a_finding_can_be_muted():
    assert not checked(leaking(), text, token_loss, diagnose={"ignore": "leak:blocks.*"})[0].findings


def test_the_batch_is_printed_and_not_stored(capsys):
    ids = torch.tensor([[5, 6, 7, 8, 9, 10, 11, 12, 13]])

    class Letters:
        def decode(self, tokens):
            return "secret"[tokens[0] % 6] + "-token"

    model = Gpt()
    model.tokenizer = Letters()
    targets = ids[:, 1:].masked_fill(ids[:, 1:] < 8, -100)
    watcher, _ = checked(model, lambda: (ids[:, :-1], targets), token_loss)
    rows = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().err.splitlines() if line.strip()}
    assert rows["token"][:2] == ["'t-token'", "'s-token'"] and rows["target"][:3] == ["-", "-", "'c-token'"]
    assert all(b"-token" not in path.read_bytes() for path in Logged(watcher.log_dir).files)


@pytest.mark.slow
def test_the_package_is_not_imported_unless_asked_for():
    code = """
        import sys, hooklog, hooklog.cli, hooklog.launch.autowatch, support
        with hooklog.watch(model := support.mlp(), "run"):
            support.train(model, 2)
        print([name for name in sys.modules if name.startswith("hooklog.check")])
    """
    assert run_python(code).stdout.strip() == "[]" and "hooklog.check" in sys.modules
