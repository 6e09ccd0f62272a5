"""The report names an origin only on evidence, and folds only blocks that are built alike."""

import math

import pytest
import torch
from handmade import Handmade
from torch import nn
from transformer import at, scale_qkv, train_gpt

import hooklog


def origin(command, folder, step):
    found = command("report", folder, "--step", step, "--json")["origin"]
    assert ("It begins in" in command("report", folder, "--step", step)) == (found is not None)
    return found and found["layer"]


def test_no_step_of_a_healthy_run_has_an_origin(command, folder):
    train_gpt(folder, steps=121, every=20)
    assert [origin(command, folder, step) for step in (*range(0, 121, 20), 7, 23)] == [None] * 9
    assert "too few to tell a leap from ordinary growth" in command("report", folder, "--step", 20)
    assert "Only the flight recorder could tell" in command("report", folder, "--step", 23)


def test_an_origin_stands_at_its_own_step_alone(command, folder):
    train_gpt(folder, steps=15, at_step=at(10, scale_qkv(1)))
    assert [origin(command, folder, step) for step in (8, 9, 10, 12)] == [None, None, "body.h.1.attn.qkv", None]


@pytest.mark.parametrize(
    ("step", "expected"), [(10, "body.h.1.attn.qkv"), (9, None)], ids=["sampled", "between samples"]
)
def test_nan_has_an_origin_only_where_its_birth_was_sampled(command, folder, step, expected):
    train_gpt(folder, steps=13, at_step=at(step, scale_qkv(1, math.nan)))
    assert [origin(command, folder, asked) for asked in (9, 10, 12)] == [None, expected, None]
    assert expected or "The loss had gone wrong by step 9" in command("report", folder, "--step", 10)


def test_a_larger_loss_begins_in_no_layer_and_a_larger_gradient_does(command, tmp_path):
    def magnify(job):
        job.model.body.h[1].ln_2.register_full_backward_hook(lambda _, gradients, __: (1e4 * gradients[0],))

    scaled = train_gpt(tmp_path / "loss", 11, at_step=at(10, lambda job: setattr(job, "loss_scale", 1000)))
    assert origin(command, scaled, 10) is None
    assert "the cause lies in the loss" in command("report", scaled, "--step", 10).replace("\n", " ")
    assert origin(command, train_gpt(tmp_path / "hook", 11, at_step=at(10, magnify)), 10) == "body.h.1.attn.out"


def write_leap(folder, stds, gradients=(1, 1, 1, 1), loss=1):
    """Four layers are steady until step 50. `loss` is that of step 45."""
    file = Handmade(folder, "abcd")
    for step in range(51):
        values = {"overview/loss": loss if step == 45 else 1}
        for metric, last in (("activation_std", stds), ("grad_output_norm", gradients)) if step % 10 == 0 else ():
            values |= {f"{metric}/{name}": value if step == 50 else 1 for name, value in zip("abcd", last)}
        file.step(step, values)
    return file


def test_what_is_no_evidence_of_an_origin(command, tmp_path):
    assert origin(command, write_leap(tmp_path / "control", (1, 1, 50, 900)).folder, 50) == "c"
    assert origin(command, write_leap(tmp_path / "gradual", (1, 3, 9, 27)).folder, 50) is None
    assert origin(command, write_leap(tmp_path / "earlier", (1, 1, 50, 900), loss=9).folder, 50) is None
    assert origin(command, write_leap(tmp_path / "idle expert", (1, 1, 1, 1), (1, 0, 1, 1)).folder, 50) is None
    assert origin(command, write_leap(tmp_path / "outputs moved", (1, 1, 3, 3), (99, 99, 1, 1)).folder, 50) is None
    loop = write_leap(tmp_path / "loop", (1, 1, 50, 900))
    loop.finding("optimizer_reset", "model", 47)
    assert origin(command, loop.folder, 50) is None
    first = write_leap(tmp_path / "first", (50, 50, 50, 50)).folder
    assert "It begins in or before a:" in command("report", first, "--step", 50)


def rows_of(command, folder, model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with hooklog.watch(model, folder, diagnose=False):
        model(inputs).square().mean().backward()
        optimizer.step()
    table = command("report", folder).partition("\nlayer class")[2].partition("\n\n")[0]
    return [line.split()[0] for line in table.splitlines()[1:]]


def test_only_blocks_of_one_structure_fold(command, tmp_path):
    def block(inputs, outputs):
        return nn.Sequential(nn.Linear(inputs, outputs), nn.Tanh())

    layers = [nn.Linear(4, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 2)]
    mlp = rows_of(command, tmp_path / "mlp", nn.Sequential(nn.Sequential(*layers)), torch.randn(8, 4))
    assert mlp[:5] == [f"0.{index}" for index in range(5)]
    blocks = nn.Sequential(block(4, 8), block(8, 8), block(8, 8), block(8, 8), block(8, 2))
    rows = rows_of(command, tmp_path / "blocks", blocks, torch.randn(8, 4))
    assert [row for row in rows if row.endswith(".0")] == ["0.0", "*.0", "4.0"]


@pytest.mark.parametrize("block", [0, 1, 4, 11])
def test_the_first_layer_that_is_far_off_leads_and_no_other_block_is_named(command, folder, block):
    report = command("report", train_gpt(folder, 3, 12, at(2, scale_qkv(block))))
    named = [line.split()[0] for line in report.partition("Unlike their siblings:\n")[2].splitlines()]
    assert named[0] == f"body.h.{block}.attn.qkv"
    assert all(f"{name}.".startswith(f"body.h.{block}.") for name in named if name != "and")
    assert (
        all(f"\nbody.h.*.{name} " in report for name in ("ln_1", "ln_2", "mlp.0", "mlp.2"))
        and "\nbody.h.* Block 12" in report
    )


def test_a_table_that_must_be_cut_keeps_its_ends_and_its_findings(command, tmp_path):
    names = [first + second for first in "abcdefghij" for second in "abcdefghij"]
    file = Handmade(tmp_path, names)
    file.step(0, {f"activation_std/{name}": 1 for name in names})
    file.finding("saturation", "ff", 0)
    report = command("report", tmp_path)
    assert (
        all(row in report for row in ("\naa Linear", "\n! ff Linear", "\njj Linear", "more rows"))
        and "\nfe " not in report
    )


@pytest.mark.parametrize(
    ("stds", "expected"),
    [
        ([15, 1, 1, 1, 1], []),
        ([50, 1, 1, 1, 1], ["0"]),
        ([1, 1, 50, 2500, 2500], ["2"]),
        ([1, 1, 50, 2500, 1], ["2", "3"]),
        ([1, 3, 9, 27, 81], []),
    ],
    ids=["an ordinary first block", "a first block", "a change that lasts", "two faults", "steady growth"],
)
def test_which_blocks_are_unlike_their_siblings(command, tmp_path, stds, expected):
    names = [f"{block}.fc" for block in range(len(stds))]
    Handmade(tmp_path, names).step(0, {f"activation_std/{name}": std for name, std in zip(names, stds)})
    named = command("report", tmp_path).partition("Unlike their siblings:\n")[2].splitlines()
    assert [line.partition(".")[0] for line in named] == expected


def test_a_figure_that_always_swings_or_an_older_nan_gives_no_origin(command, tmp_path):
    swinging = Handmade(tmp_path / "swinging", "ab")
    for step, std in enumerate([1, 1, 1, 5, 1, 1, 50]):
        swinging.step(step, {"activation_std/a": 1, "activation_std/b": std})
    assert origin(command, swinging.folder, 6) is None
    broken = Handmade(tmp_path / "broken", "ab")
    for step, std in ((0, 1), (10, math.nan)):
        broken.step(step, {"activation_std/a": 1, "activation_std/b": std})
    assert origin(command, broken.folder, 10) == "b"
    broken.finding("nonfinite", "a", 7)
    assert origin(command, broken.folder, 10) is None


def test_a_cut_name_keeps_the_start_that_tells_it_from_another(command, tmp_path):
    names = [f"{side}.block.{'a_long_name.' * 9}fc" for side in ("encoder", "decoder")]
    Handmade(tmp_path, names).step(0, {f"activation_std/{name}": 1 for name in names})
    assert [row.partition("…")[0] for row in command("report", tmp_path).splitlines()[-2:]] == ["encoder", "decoder"]
