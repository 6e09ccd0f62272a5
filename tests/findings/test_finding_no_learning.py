"""Loops that run and teach little or nothing, beside the healthy ones that look like them."""

import copy

import pytest
import torch
from planting import Training, network
from scripted import table
from support import mlp, sgd
from torch import nn
from torch.nn import functional as F

import hooklog


def accumulate(model, passes, clears=True, batch=lambda: torch.randn(8, 6)):
    for at in range(passes):
        if clears or not at:
            model.zero_grad()
        model(batch()).square().mean().backward()


def add_up_by_hand(model):
    totals = [0] * len(parameters := list(model.parameters()))
    for _ in range(4):
        accumulate(model, 1, batch=lambda: 1 + 0.1 * torch.randn(8, 6))
        totals = [total + parameter.grad for total, parameter in zip(totals, parameters)]
    for total, parameter in zip(totals, parameters):
        parameter.grad.copy_(total)


ONE_BATCH = torch.randn(8, 6)


@table(
    ("passes", "is_found"),
    {
        "cleared before each micro-batch": (lambda model: accumulate(model, 4), True),
        "cleared once": (lambda model: accumulate(model, 4, clears=False), False),
        "two passes, as in sharpness-aware training": (lambda model: accumulate(model, 2), False),
        "several passes over one batch": (lambda model: accumulate(model, 4, batch=ONE_BATCH.clone), False),
        "an attack": (lambda model: accumulate(model, 4, batch=lambda: torch.randn(8, 6).requires_grad_()), False),
        "gradients that are added up by hand": (add_up_by_hand, False),
    },
)
def test_discarded_gradient(folder, passes, is_found):
    model = mlp(6, 16, 4)
    optimizer = sgd(model, 1e-3)
    with hooklog.watch(model, folder, every=2, strict=True) as watcher:
        for _ in range(3):
            passes(model)
            optimizer.step()
    assert [(found.kind, found.step) for found in watcher.findings] == [("discarded_gradient", 0)] * is_found
    assert not is_found or "3 of 4 backward passes" in watcher.findings[0].message


@pytest.mark.parametrize("trains_a_prompt", [False, True])
def test_nothing_is_trainable(folder, trains_a_prompt):
    model, prompt = network().requires_grad_(False), torch.zeros(64, requires_grad=True)
    training = Training(folder, model, parameters=[*model.parameters(), *[prompt] * trains_a_prompt])
    training.preprocess = lambda inputs: inputs + prompt
    assert training.until(1).found() == [("stalled", "model", 0)] * (not trains_a_prompt)


def surrogate(out):
    """Its value is 0, and its gradient is not."""
    return (out - out.detach())[:, 0].mul(torch.randn(64)).mean()


@table(
    ("loss", "one_batch", "is_found"),
    {
        "a reference that is the model": (lambda out, step: -F.logsigmoid(surrogate(out)), False, True),
        "one batch over and over": (lambda out, step: -F.logsigmoid(surrogate(out)), True, False),
        "a surrogate that is always 0": (lambda out, step: surrogate(out), False, False),
        "rounded to 16 bits": (lambda out, step: -F.logsigmoid(surrogate(out).bfloat16()), False, False),
        "a floor that the loss has reached": (lambda out, step: surrogate(out) + max(0.1, 1 - step / 5), False, False),
        "the first steps of a warm-up": (lambda out, step: surrogate(out) + 0.69 - 1e-3 * (step > 35), False, False),
    },
)
def test_a_loss_that_keeps_one_value(folder, loss, one_batch, is_found):
    training, batch = Training(folder, rate=1e-4), torch.rand(64, 64)
    training.loss = lambda out, y: loss(out, training.step)
    training.preprocess = lambda inputs: batch if one_batch else inputs
    assert training.until(61).found() == [("stalled", "model", 0)] * is_found
    assert not is_found or "0.693147, which is ln 2" in training.message()


@table(
    ("factor", "epoch", "is_found"),
    {
        "a warm-up in steps, stepped by epochs": (lambda count: count / 500, 12, True),
        "the same, stepped by steps": (lambda count: count / 500, 1, False),
        "a warm-up over five epochs": (lambda count: count / 5, 12, False),
        "a rate that triples in each epoch": (lambda count: 1e-3 * 3**count, 12, False),
        "a slow decay": (lambda count: 1 - count / 500, 12, False),
    },
)
def test_a_warm_up_that_is_stepped_once_an_epoch(folder, factor, epoch, is_found):
    training = Training(folder)
    schedule = torch.optim.lr_scheduler.LambdaLR(training.optimizer, factor)
    while training.step < 36:
        training.until(training.step + epoch)
        schedule.step()
    assert training.found() == [("stalled", "model", 0)] * is_found


@table(
    ("preprocess", "first", "is_found"),
    {
        "divided by 255 twice": (lambda x: (x / 255 - 0.45) / 0.225, nn.Identity(), True),
        "cast to integers": (lambda x: (0.9 * x).long().float(), nn.Identity(), True),
        "a batch norm mends it": (lambda x: (x / 255 - 0.45) / 0.225, nn.BatchNorm1d(64), False),
        "each batch repeats an example of its own": (lambda x: x[:1].expand_as(x), nn.Identity(), False),
        "one feature varies": (
            lambda x: torch.ones_like(x).index_copy(1, torch.tensor(0), x[:, 20:21]),
            nn.Identity(),
            False,
        ),
    },
)
def test_an_input_that_hardly_varies(folder, preprocess, first, is_found):
    training = Training(folder, nn.Sequential(copy.deepcopy(first), nn.Linear(64, 10)))
    training.preprocess = preprocess
    assert training.until(11).found() == [("input_scale", "input", 0)] * is_found


@pytest.mark.parametrize("validates", [True, False])
def test_a_model_that_is_validated_before_its_first_step_and_left_in_eval_mode(folder, validates):
    training = Training(folder, nn.Sequential(nn.Dropout(0.1), nn.Linear(64, 10)))
    training.model.eval()
    if validates:
        with torch.no_grad():
            training.model(torch.rand(4, 64))
    assert training.until(12).found() == [("wrong_mode", "0", 0)] * validates


class Block(nn.Module):
    def __init__(self, spare):
        super().__init__()
        self.fc, self.spare = nn.Linear(64, 64), copy.deepcopy(spare)

    def forward(self, x):
        used = self.spare["used"](x) if isinstance(self.spare, nn.ModuleDict) else 0
        return x + self.fc(x) + used


@table(
    ("spare", "is_found"),
    {
        "a layer of a numbered block": (nn.LayerNorm(64), True),
        "a whole list of layers": (nn.ModuleList([nn.LayerNorm(64)]), True),
        "a table of positions": (nn.Parameter(torch.zeros(8, 64)), True),
        "a lone token": (nn.Parameter(torch.zeros(1, 1, 64)), False),
        "one of several heads": (nn.ModuleDict({key: nn.Linear(64, 64) for key in ("used", "idle")}), False),
    },
)
def test_what_may_go_unused_is_told_by_what_it_is(folder, spare, is_found):
    found = Training(folder, nn.Sequential(Block(spare), nn.Linear(64, 10)), every=1).until(10).found()
    assert [kind for kind, _, _ in found] == ["no_gradient"] * is_found


@pytest.mark.parametrize("are_side_by_side", [True, False])
def test_the_gradient_of_an_expert_may_fall(folder, are_side_by_side):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.head, self.weight = nn.Linear(64, 64), nn.Linear(64, 10), 1.0
            self.parts = nn.ModuleList(nn.Linear(64, 64) for _ in range(2))

        def forward(self, x):
            x = self.stem(x)
            first = x + self.weight * self.parts[0](x)
            return self.head(first + self.parts[1](x if are_side_by_side else first))

    training = Training(folder, Branches()).until(15)
    training.model.weight = 1e-5
    assert [kind for kind, _, _ in training.until(31).found()] == ["vanishing_gradient"] * (not are_side_by_side)
