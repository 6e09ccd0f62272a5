"""Each exception of the rules on gradients, by name. Beside what it excuses stands what it must not excuse."""

import pytest
import torch
from scripted import ROWS, Shows, found, table
from torch import nn

import hooklog

LAYERS = {"a": "Linear", "b": "Linear", "c": "Linear", "head": "Linear"}


def gradients(*norms, **outputs):
    return {name: Shows(outputs.get(name, 1.0), norm) for name, norm in zip(LAYERS, norms)}


def in_a_weight(own, others=0.1):
    return {name: Shows(weight_gradient=own if name == "a" else others) for name in LAYERS}


def places(given, kind):
    assert {found[0] for found in given} <= {kind}
    return [found[1:] for found in given]


EVEN = gradients(0.1, 0.1, 0.1, 0.1)
FAINT_FIRST = gradients(0.003, 0.003, 0.1, 0.1)


@table(
    ("samples", "expected"),
    {
        "the loss pulls far harder": ([EVEN, gradients(5, 5, 5, 5)], ("head", 50)),
        "a hard batch late in training": ([EVEN, *[gradients(*[1e-3] * 4)] * 8, EVEN], None),
        "a hard batch after a resume": ([gradients(*[1e-3] * 4), EVEN], None),
        "one layer's leaps": ([EVEN, gradients(5, 5, 0.1, 0.1)], ("c", 50)),
        "from the first sample": ([gradients(5, 5, 0.1, 0.1)], ("c", 0)),
        "a faint last layer": ([gradients(0.5, 0.5, 0.01, 0.01)], None),
        "a last layer that turns faint": ([EVEN, gradients(0.1, 0.1, 0.1, 0.001)], None),
        "a normalisation of small values": ([gradients(5, 5, 0.1, 0.1, a=0.02, b=0.02)], None),
        "faint layers catch up together": ([FAINT_FIRST, gradients(1, 0.1, 0.1, 0.1)], None),
        "not once they have settled": ([*[FAINT_FIRST] * 3, gradients(1, 0.1, 0.1, 0.1)], ("b", 150)),
        "nor one alone": ([FAINT_FIRST, gradients(0.3, 0.003, 0.1, 0.1)], ("b", 50)),
        "a layer wakes from zero": ([gradients(0, 0.1, 0.1, 0.1), gradients(0.3, 0.1, 0.1, 0.1)], None),
        "growth with depth": ([gradients(200, 20, 1, 0.1)], ("a", 0)),
        "growth that small outputs account for": ([gradients(200, 20, 1, 0.1, a=0.01)], None),
        "one weight's leaps": ([in_a_weight(0.1), in_a_weight(10)], ("a", 50)),
        "all weights' leap": ([in_a_weight(0.1), in_a_weight(10, 5)], None),
        "one weight's was always the largest": ([in_a_weight(2), in_a_weight(10)], None),
        "one weight's from the first sample": ([in_a_weight(2000)], ("a", 0)),
        "the other weights' are faint": ([in_a_weight(10, 1e-4)], None),
    },
)
def test_exploding_gradient(folder, samples, expected):
    assert places(found(folder, samples, **LAYERS), "exploding_gradient") == [expected] * bool(expected)


def branch(norm):
    return gradients(0.1, norm, 0.1, 0.1)


def trunk(norm):
    return gradients(norm, norm, 0.1, 0.1)


@table(
    ("samples", "expected"),
    {
        "the trunk's falls and stays": ([EVEN, trunk(3e-4), trunk(3e-4)], ("c", 50)),
        "it falls for one sample": ([EVEN, trunk(3e-4), EVEN], None),
        "it falls beyond doubt": ([gradients(0.1, 0.1, 0.1, 0.1, a=1e-9), trunk(1e-6)], ("c", 50)),
        "a branch's falls as far": ([EVEN, branch(3e-4), branch(3e-4)], None),
        "a branch's falls much further": ([EVEN, branch(3e-5), branch(3e-5)], ("c", 50)),
        "a branch's falls beyond doubt, once": ([EVEN, branch(1e-7), EVEN], None),
        "the first layers' is faint": ([trunk(1e-8)], ("c", 0)),
        "it began at zero": ([trunk(0), trunk(1e-8)], None),
        "large values have small gradients": ([gradients(3e-6, 3e-6, 0.1, 0.1, a=20, b=20)] * 2, None),
    },
)
def test_vanishing_gradient(folder, samples, expected):
    assert places(found(folder, samples, **LAYERS), "vanishing_gradient") == [expected] * bool(expected)


@table(
    ("sample", "frozen", "expected"),
    {
        "one layer on a frozen trunk": (gradients(0, 1e-8, 0.1, 0.1), ["a"], None),
        "two layers on a frozen trunk": (gradients(0, 1e-8, 1e-8, 0.1), ["a"], ("head", 0)),
        "one layer with no trunk": (gradients(1e-8, 0.1, 0.1, 0.1), [], ("b", 0)),
    },
)
def test_an_adapter_may_start_with_a_faint_gradient(folder, sample, frozen, expected):
    assert places(found(folder, [sample], frozen, **LAYERS), "vanishing_gradient") == [expected] * bool(expected)


REPEATED = torch.randn(32).expand(ROWS, 32)


@table(
    ("kind", "before", "own", "blamed"),
    {
        "code of the user's own": ("Custom", Shows(gradient=5), Shows(), "own"),
        "a library's plain layer": ("transformers.models.LlamaRMSNorm", Shows(gradient=5), Shows(), "before"),
        "it scales the forward pass alike": ("transformers.utils.Conv1D", Shows(1, 50), Shows(0.01), "before"),
        "it shrinks the forward pass alike": ("transformers.utils.Conv1D", Shows(1, 1e-8), Shows(0.01), "own"),
        "it ignores its input": ("transformers.utils.Conv1D", Shows(1, 1e-8), Shows(REPEATED), "own"),
        "its output is constant": ("transformers.utils.Conv1D", Shows(0.0, 1e-8), Shows(0.0), "before"),
        "it was given the same for each example": (
            "transformers.utils.Conv1D",
            Shows(REPEATED, 1e-8),
            Shows(REPEATED),
            "before",
        ),
    },
)
def test_who_is_blamed_for_a_change_in_the_gradient(folder, kind, before, own, blamed):
    given = found(folder, [{"before": before, "own": own}] * 2, before="Linear", own=kind, head="Linear")
    assert [layer for _, layer, _ in given] == [blamed]


@pytest.mark.parametrize(("steps_apart", "is_found"), [(1, False), (10, True)])
def test_layers_behind_a_zero_initialised_one_get_time_to_wake(folder, steps_apart, is_found):
    given = found(folder, [trunk(0)] * 3, steps_apart=steps_apart, **LAYERS)
    assert given == [("no_gradient", "c", 0)] * is_found


@table(
    ("kind", "later", "expected"),
    {
        "a normalisation of rows that begin at zero": ("LayerNorm", 0.1, []),
        "rows that stay at zero": ("LayerNorm", 50, [("exploding_gradient", 0)]),
        "another layer": ("Linear", 0.1, [("exploding_gradient", 0)]),
    },
)
def test_a_huge_gradient_in_the_first_sample(folder, kind, later, expected):
    samples = [gradients(50, 0.1, 0.1, 0.1), gradients(later, 0.1, 0.1, 0.1)]
    given = found(folder, samples, **{**LAYERS, "b": kind})
    assert [(kind, step) for kind, _, step in given] == expected


def test_a_tensor_that_blocks_hand_on_is_not_blamed_on_the_last(folder):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.out = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x, bias):
            hidden = self.fc(x + bias).tanh()
            hidden.register_hook(lambda gradient: gradient * (1e4 if step == 5 and self is model["second"] else 1))
            return self.out(hidden), bias

    model = nn.ModuleDict({"bias": nn.Linear(8, 8), "first": Block(), "second": Block(), "head": nn.Linear(8, 1)})
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    with hooklog.watch(model, folder, every=1, include="**", strict=True) as watcher:
        for step in range(6):  # noqa: B007
            optimizer.zero_grad()
            x = torch.randn(32, 8)
            x, _ = model["second"](*model["first"](x, model["bias"](x)))
            model["head"](x).square().mean().backward()
            optimizer.step()
    assert [(one.kind, one.layer, one.step) for one in watcher.findings] == [("exploding_gradient", "second.fc", 5)]
