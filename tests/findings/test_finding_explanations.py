"""One cause is one finding: when a trouble explains another, and for how long."""

import torch
from scripted import Shows, at_ends, findings, found, off, table

LAYERS = {"fc1": "Linear", "act1": "ReLU", "fc2": "Linear", "act2": "ReLU", "fc3": "Linear", "act3": "ReLU"}
LAYERS |= {"fc4": "Linear", "tanh": "Tanh", "head": "Linear"}


def sample(*shares, **others):
    """Takes the share of dead units in each rectifier."""
    rectifiers = {f"act{at}": Shows(off(share, units=32)) for at, share in enumerate((*shares, 0, 0, 0)[:3], 1)}
    return {**rectifiers, "tanh": Shows(at_ends(0)), **others}


WELL, DEAD = sample(), sample(0.9)
STUCK = {"tanh": Shows(at_ends(0.9))}
SLOWLY = [sample(0, share) for share in (0.3, 0.6, 0.9)]


@table(
    ("samples", "steps_apart", "layers"),
    {
        "a sudden change just after is an echo": ([DEAD, sample(0.9, 0.9)], 50, ["act1"]),
        "one that comes later is new": ([*[DEAD] * 3, sample(0.9, 0.9)], 50, ["act1", "act2"]),
        "a trouble that cannot follow is new": ([DEAD, sample(0.9, **STUCK)], 50, ["act1", "tanh"]),
        "unless the whole network is upset": ([sample(0.9, 0.9, 0.9), sample(0.9, 0.9, 0.9, **STUCK)], 50, ["act1"]),
        "a slow change follows a trouble of a few samples ago": ([DEAD, WELL, *SLOWLY], 100, ["act1"]),
        "or of a few steps ago": ([DEAD, *[WELL] * 5, *SLOWLY], 10, ["act1"]),
        "but not one that is over": ([DEAD, *[WELL] * 5, *SLOWLY], 50, ["act1", "act2"]),
        "a doubtful layer that fell with a sick one": ([WELL, WELL, sample(0.65, 0.9)], 50, ["act1"]),
        "two doubtful layers wait": ([WELL, WELL, sample(0.65, 0.65)], 50, []),
        "an old trouble confirms no doubtful layer": ([*[DEAD] * 4, sample(0.9, 0.65)], 50, ["act1"]),
        "large values that only pin a tanh": ([WELL, sample(fc4=Shows(100), **STUCK)], 50, ["tanh"]),
        "large values further up": ([WELL, sample(fc2=Shows(100), **STUCK)], 50, ["fc2"]),
    },
)
def test_what_explains_what(folder, samples, steps_apart, layers):
    assert [layer for _, layer, _ in found(folder, samples, steps_apart=steps_apart, **LAYERS)] == layers


def test_only_layers_with_the_same_trouble_are_listed_with_a_finding(folder):
    first, _ = findings(folder, [sample(0.9, 0.9, **STUCK)], **LAYERS)
    assert first.message.endswith("It also shows in act2.")


def test_the_flight_recorder_repeats_no_cause_that_a_sample_has_given(folder):
    steep = sample(fc1=Shows(gradient=1e3))
    options = {"flight_recorder": 5, "every": 4}
    given = found(folder, [*[WELL] * 4, sample(0.9), steep], steps_apart=1, options=options, **LAYERS)
    assert given == [("dead_units", "act1", 4)]


def at_every_layer(*norms):
    return {name: Shows(gradient=norm) for name, norm in zip("abcde", norms)}


@table(
    ("last", "is_found"),
    {
        "it grows in one layer": (at_every_layer(5, 5, 0.1, 0.1, 0.1), True),
        "it builds up through the depth": (at_every_layer(8, 2.7, 0.9, 0.3, 0.1), False),
        "it builds up very far": (at_every_layer(100, 10, 1, 0.3, 0.1), True),
        "the loss pulls far harder": (at_every_layer(5, 5, 5, 5, 5), True),
        "it grows a little": (at_every_layer(1, 1, 0.1, 0.1, 0.1), False),
    },
)
def test_a_spike_between_samples(folder, last, is_found):
    options = {"flight_recorder": 5, "every": 100}
    given = found(folder, [*[{}] * 5, last], steps_apart=1, options=options, **dict.fromkeys("abcde", "Linear"))
    assert [(kind, step) for kind, _, step in given] == [("exploding_gradient", 5)] * is_found


def test_a_gradient_that_is_back_at_its_first_size_is_no_spike(folder):
    samples = [{}, *[at_every_layer(*[1e-4] * 5)] * 21, at_every_layer(0.1, 0.1, 1e-4, 1e-4, 1e-4)]
    options = {"flight_recorder": 5, "every": 100}
    assert not found(folder, samples, steps_apart=1, options=options, **dict.fromkeys("abcde", "Linear"))


def test_a_masks_minus_infinity_is_not_blamed_for_a_nan_that_it_does_not_feed(folder):
    mask, nan = torch.randn(64, 32).index_fill(1, torch.tensor(0), -torch.inf), torch.full((64, 32), torch.nan)
    given = found(folder, [{"a": Shows(mask), "c": Shows(nan)}], **dict.fromkeys("abcd", "Linear"))
    assert given == [("nonfinite", "c", 0)]
