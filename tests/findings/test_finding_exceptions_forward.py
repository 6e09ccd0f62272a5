"""Each exception of the rules on outputs, by name. Beside what it excuses stands what it must not excuse."""

import pytest
import torch
from scripted import ROWS, Shows, at_ends, findings, found, off, table


def rising(*shares, **options):
    return [off(share, **options) for share in shares]


@table(
    ("kind", "outputs", "step"),
    {
        "most units are off": ("ReLU", rising(0.8), 0),
        "three units are too few": ("ReLU", rising(1, units=3), None),
        "four values for each unit are too few": ("ReLU", rising(0.9, rows=4, firing=1), None),
        "unless all of many units are off": ("ReLU", rising(1, rows=4), 0),
        "but not all of a few": ("ReLU", rising(1, rows=4, units=8), None),
        "a sparse code": ("ReLU", rising(0.8, 0.8, 0.8, firing=0.1), None),
        "no sparse code leaves next to no unit on": ("ReLU", rising(0.995, units=200, firing=0.02), 0),
        "a smooth activation has no sparse code": ("GELU", rising(0.8, 0.8, firing=0.1), 0),
        "a sparse code does not rise": ("ReLU", rising(0.35, 0.55, 0.75, 0.75, firing=0.1), 100),
        "nor does it leap back up": ("ReLU", rising(0.55, 0.3, 0.75, firing=0.1), 100),
        "a very sparse code may": ("ReLU", rising(0.35, 0.55, 0.75, 0.75, rows=200, firing=0.03), None),
        "silence by chance in a small batch": ("ReLU", rising(0.8, 0.8, rows=8, firing=0.25), None),
        "units that fire seldom need a second sample": ("ReLU", rising(0.8, 0.1, firing=0.3), None),
        "busy units that take turns are no sparse code": ("ReLU", [off(0.65, first=75), off(0.75)], 50),
        "a few units that take turns": ("ReLU", [off(0.9, 0.3), off(0.9, 0.3, first=5)], 0),
        "turns within what a leap left": ("ReLU", [*rising(0.1, 0.1), off(0.68, 0.3), off(0.68, 0.3, first=4)], 100),
        "wide turns after a leap": ("ReLU", [*rising(0.1, 0.1), off(0.68, 0.3), off(0.68, 0.3, first=30)], None),
        "narrow turns with no leap": ("ReLU", [off(0.72, 0.3), off(0.72, 0.3, first=6)], None),
        "units that are on or off by a toss": ("ReLU", rising(0.75, 0.75, units=16, firing=0.95), None),
        "no toss comes as a leap": ("ReLU", rising(0.1, 0.1, 0.75, units=16, firing=0.95), 100),
        "a share below the threshold": ("ReLU", rising(0.65, 0.65), None),
        "a leap to that share": ("ReLU", rising(0.1, 0.1, 0.65, 0.65), 100),
        "such a leap that passes": ("ReLU", rising(0.1, 0.1, 0.65, 0.1), None),
        "such a leap in the first steps": ("ReLU", rising(0.1, 0.65, 0.65), None),
        "a share that creeps past the threshold": ("ReLU", rising(0.5, 0.55, 0.6, 0.65, 0.69, 0.75), None),
        "one that rises fast": ("ReLU", rising(0.3, 0.3, 0.4, 0.5, 0.59, 0.75), 250),
        "one that leaps to where it once was": ("ReLU", rising(0.55, 0.55, 0.55, 0.55, 0.2, 0.75), 250),
    },
)
def test_dead_units(folder, kind, outputs, step):
    samples = [{"fc": Shows(torch.randn(output.shape)), "act": Shows(output)} for output in outputs]
    expected = [] if step is None else [("dead_units", "act", step)]
    assert found(folder, samples, fc="Linear", act=kind, head="Linear") == expected


@table(
    ("shares", "step"),
    {
        "units that come back": ((0.3, 0.6, 0.75, 0.75, 0.6, 0.4), None),
        "units that stay off": ((0.3, 0.6, 0.75, 0.75, 0.75, 0.75), 50),
        "nearly all units": ((0.3, 0.6, 0.9), 20),
        "a leap": ((0.3, 0.3, 0.75), 20),
    },
)
def test_dead_units_in_the_first_steps(folder, shares, step):
    samples = [{"act": Shows(output)} for output in rising(*shares)]
    given = found(folder, samples, steps_apart=10, fc="Linear", act="ReLU", head="Linear")
    assert given == ([] if step is None else [("dead_units", "act", step)])


def before_a_relu(output, has_gradient=True):
    """Where the layer's output is not positive, no gradient comes back."""
    return Shows(output - 0.1 * output.any(), 1e-3 * has_gradient * (output > 0))


@table(
    ("sample", "layers"),
    {
        "a functional relu follows": ({"fc": before_a_relu(off(0.9))}, ["fc"]),
        "all of its units are off": ({"fc": Shows(-torch.rand(ROWS, 32) - 0.1, 0.0)}, ["fc"]),
        "the model's output": ({"head": before_a_relu(off(0.9))}, []),
        "a zero-initialised layer": ({"fc": Shows(0.0, 0.0)}, []),
        "a layer that is cut off from the loss": ({"fc": before_a_relu(off(0.9), has_gradient=False)}, []),
        "the activation is named": ({"fc": before_a_relu(off(0.9)), "act": Shows(off(0.9))}, ["act"]),
        "the first of two is named": ({"first": before_a_relu(off(0.9)), "fc": before_a_relu(off(0.9))}, ["first"]),
    },
)
def test_units_of_a_linear_layer_that_are_never_positive(folder, sample, layers):
    given = found(folder, [sample], first="Linear", fc="Linear", act="ReLU", head="Linear")
    assert [layer for kind, layer, _ in given if kind == "dead_units"] == layers


@table(
    ("kind", "outputs", "step"),
    {
        "most values are at the ends": ("Tanh", [at_ends(0.8)], 0),
        "all are at the lower end": ("Tanh", [-at_ends(1).abs()], 0),
        "a few values": ("Tanh", [at_ends(1, count=8)], None),
        "a slow rise": ("Tanh", [*map(at_ends, (0.6, 0.7, 0.8))], None),
        "a slow rise that goes on": ("Tanh", [*map(at_ends, (0.6, 0.8, 0.9))], 100),
        "a sudden rise": ("Tanh", [*map(at_ends, (0.4, 0.8))], 50),
        "a leap to below the threshold": ("Tanh", [*map(at_ends, (0.1, 0.1, 0.65))], 100),
        "such a leap in the first steps": ("Tanh", [*map(at_ends, (0.1, 0.65))], None),
        "a rise to the same share": ("Tanh", [*map(at_ends, (0.4, 0.4, 0.65))], None),
        "zeros of a plain tanh": ("Tanh", [at_ends(0.4, zeros=0.5)], None),
        "an LSTM's shut gates": ("LSTM", [at_ends(0.4, zeros=0.5)], 0),
        "a GRU's shut gates": ("GRU", [at_ends(0.4, zeros=0.5)], 0),
        "an LSTM whose outputs are small": ("LSTM", [at_ends(0.05, zeros=0.9)], None),
    },
)
def test_saturation(folder, kind, outputs, step):
    samples = [{"act": Shows(output)} for output in outputs]
    expected = [] if step is None else [("saturation", "act", step)]
    assert found(folder, samples, fc="Linear", act=kind, head="Linear") == expected


def sizes(*outputs, pull=0.1):
    return {name: Shows(output, pull) for name, output in zip(("a", "b", "c", "head"), outputs)}


def with_outliers(size):
    return torch.randn(ROWS, 32).index_fill(1, torch.tensor(0), size)


SMALL = sizes(0.1, 0.1, 0.1, 0.1)


@table(
    ("samples", "layer"),
    {
        "one layer leaps from a settled size": ([*[SMALL] * 3, sizes(0.1, 5, 0.1, 0.1)], "b"),
        "it had not settled": ([SMALL, sizes(0.1, 5, 0.1, 0.1)], None),
        "its size had swung": ([SMALL, sizes(0.1, 0.5, 0.1, 0.1), SMALL, sizes(0.1, 5, 0.1, 0.1)], None),
        "the head grows into its targets": ([*[SMALL] * 3, sizes(0.1, 0.1, 0.1, 5)], None),
        "many layers grow in learning": ([*[SMALL] * 3, sizes(0.6, 5, 5, 0.1)], None),
        "many grow far, and the loss lets go": ([sizes(1, 1, 1, 1), sizes(9, 60, 60, 1, pull=0.05)], None),
        "many grow far, and the loss pulls on": ([sizes(1, 1, 1, 1), sizes(9, 60, 60, 1, pull=0.12)], "a"),
        "a few huge values": ([sizes(1, 1, 1, 1), sizes(1, with_outliers(1000), 1, 1)], None),
        "far above all before it": ([sizes(1, 50, 1, 1)], "b"),
        "it got there slowly": ([sizes(1, size, 1, 1) for size in (10, 20, 50)], None),
        "a float16 output near its limit": ([sizes(1, with_outliers(-40_000).half(), 1, 1)], "b"),
        "a float16 mask": ([sizes(1, with_outliers(-65_504).half(), 1, 1)], None),
    },
)
def test_exploding_activation(folder, samples, layer):
    given = found(folder, samples, a="Linear", b="Linear", c="Linear", head="Linear")
    assert [found[:2] for found in given] == ([("exploding_activation", layer)] if layer else [])


@table(
    ("kind", "output", "is_found"),
    {
        "a frozen layer": ("Linear", 500.0, True),
        "a table of positions": ("Positions", 500.0, False),
        "indices": ("Linear", torch.arange(2048).view(ROWS, 32), False),
    },
)
def test_a_large_output_with_no_gradient(folder, kind, output, is_found):
    given = found(folder, [{"b": Shows(output)}], frozen=("a", "b"), a="Linear", b=kind, head="Linear")
    assert given == [("exploding_activation", "b", 0)] * is_found


def test_a_finding_that_waited_for_a_second_sample_has_the_figures_of_the_first(folder):
    samples = [{"act": Shows(output)} for output in rising(0.1, 0.1, 0.62, 0.68, units=32 * 25)]
    (finding,) = findings(folder, samples, fc="Linear", act="ReLU", head="Linear")
    assert finding.step == 100 and finding.message.startswith("62% of its units")


def alike(share, size=1.0):
    """An output that varies over the batch by this share of its size."""
    return {"head": Shows(size * (1 + share * torch.randn(ROWS, 32)))}


@table(
    ("samples", "is_found"),
    {
        "it varied, and stays constant": ([alike(0.5), alike(0.005), alike(0.005)], True),
        "for one sample": ([alike(0.5), alike(0.005), alike(0.5), alike(0.005)], False),
        "it never varied much": ([alike(0.035), alike(0.005), alike(0.005)], False),
        "it has learnt a large mean": ([alike(0.5, 0.02), alike(0.005, 2), alike(0.005, 2)], False),
        "a value head": ([{"head": Shows(one["head"].output[:, :1])} for one in map(alike, (0.5, 1e-3, 1e-3))], False),
    },
)
def test_collapse(folder, samples, is_found):
    assert found(folder, samples, fc="Linear", head="Linear") == [("collapse", "head", 50)] * is_found


FAINT = {"fc": Shows(torch.randn(ROWS, 32).half(), 1e-6), "head": Shows(gradient=1e-6)}


@pytest.mark.parametrize(("loss", "is_found"), [(0.9, True), (0.01, False), (0.0, False)])
def test_float16_gradients_may_vanish_with_the_loss(folder, loss, is_found):
    given = found(folder, [{}, FAINT], losses=[1.0, loss], fc="Linear", head="Linear")
    assert given == [("underflow", "fc", 50)] * is_found
