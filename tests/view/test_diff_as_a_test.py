"""`hooklog diff` names the layer that a refactor changed, and says what it could not compare."""

import pytest
import torch
from handmade import Handmade
from torch import nn
from transformer import at, train_gpt

import hooklog


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return train_gpt(tmp_path_factory.mktemp("old"), steps=21, every=10)


def new(folder, change=lambda job: None, when=0, **options):
    return train_gpt(folder, **{"steps": 21, "every": 10, "at_step": at(when, change), **options})


def setting(path, **values):
    return lambda job: vars(job.model.get_submodule(path)).update(values)


def by_hand(job):
    for block in job.model.body.h:
        block.attn.by_hand = True


@pytest.mark.parametrize(
    ("change", "layer", "after"),
    [
        (setting("body.h.0.attn", scale=0.3), "body.h.0.attn.out", "body.h.0.attn.qkv"),
        (setting("body.h.2.attn", scale=0.18), "body.h.2.attn.out", "body.h.2.attn.qkv"),
        (setting("body.h.1.ln_2", eps=4e-5), "body.h.1.ln_2", "body.h.1.attn.out"),
        (lambda job: by_hand(job) or setting("norm", eps=1e-4)(job), "norm", "body.h.2"),
    ],
    ids=["first scale", "last scale", "epsilon", "behind other rounding"],
)
def test_a_small_change_is_named_where_it_begins(old, folder, change, layer, after):
    found = hooklog.diff(old, new(folder, change))
    assert (found.agree, found.step, found.layer, found.after) == (False, 0, layer, after)
    assert not found.starting_weights and f"The runs part at step 0, in {layer}:" in str(found)


def test_a_change_below_the_tolerance_is_pointed_out_and_rounding_is_not(old, tmp_path):
    faint = hooklog.diff(old, new(tmp_path / "faint", setting("body.h.1.ln_2", eps=1.3e-5)), tolerance=0.5)
    assert faint.agree and faint.first is None and faint.faint.layer == "body.h.1.ln_2"
    assert "Within the tolerance they begin to differ at step 0, in body.h.1.ln_2" in str(faint)
    rounded = hooklog.diff(old, new(tmp_path / "rounded", by_hand, steps=1))
    assert rounded.agree and rounded.faint is None and not hooklog.diff(old, tmp_path / "rounded", tolerance=0).agree


def test_noise_does_not_take_the_blame_for_a_later_fault(old, folder):
    def noise_and_then_a_fault(job, step):
        if step == 0:
            job.model.body.embed.register_forward_hook(lambda _, __, output: output * (1 + 2e-5))
        if step == 10:
            job.model.body.h[2].mlp[0].weight.data *= 2

    found = hooklog.diff(old, train_gpt(folder, 21, at_step=noise_and_then_a_fault, every=10), tolerance=0.02)
    assert (found.step, found.layer) == (10, "body.h.2.mlp.0")


def test_other_starting_weights_are_said_to_be_so(old, tmp_path):
    found = hooklog.diff(old, new(tmp_path / "seed", seed=1))
    assert found.starting_weights and "Their starting weights already differ at step 0" in str(found)
    runs = [
        new(
            tmp_path / str(factor),
            lambda job, by=factor: job.model.body.h[1].ln_1.weight.data.mul_(by),
            steps=1,
            record=["activations", "weights"],
        )
        for factor in (1, 2)
    ]
    assert hooklog.diff(*runs).starting_weights == ["body.h.1.ln_1.weight"]


def test_any_one_parameter_that_starts_otherwise_is_named(old, folder):
    for name in ("body.h.0.attn.out.weight", "body.h.1.ln_1.weight", "body.h.2.mlp.2.bias"):
        changed = new(f"{folder}/{name}", lambda job, name=name: job.model.get_parameter(name).data.mul_(1.1), steps=1)
        assert hooklog.diff(old, changed).starting_weights == [name]


def test_another_update_is_not_put_on_the_first_layer(old, folder):
    text = str(hooklog.diff(old, new(folder, optimizer={"betas": (0.5, 0.999)})))
    assert "step 10, already in the first layer" in text and "in an update since the sample before" in text


def renamed(folder):
    torch.manual_seed(0)
    model = nn.Sequential()
    for name in ("stem", folder.name):
        model.add_module(name, nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with hooklog.watch(model, folder):
        model(torch.randn(8, 4)).sum().backward()
        optimizer.step()
    return folder


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda old, path: (old, new(path / "b", steps=11)), "1 sample that only A has: 20"),
        (lambda old, path: (old, new(path / "b", steps=25)), "the loss of 4 steps that only B has: from 21 to 24"),
        (lambda old, path: (renamed(path / "fc"), renamed(path / "head")), "1 layer that only B has: head"),
        (
            lambda old, path: (old, new(path / "b", optimizer={"weight_decay": 0.0101})),
            "weight_decay (0.01 in A, 0.0101",
        ),
        (
            lambda old, path: (old, new(path / "b", record="activations")),
            "figures that only A recorded: grad_output_norm",
        ),
    ],
    ids=["truncated", "longer", "renamed", "weight decay", "less recorded"],
)
def test_what_was_not_compared_is_printed_and_fails_a_strict_diff(command, old, tmp_path, make, words):
    a, b = make(old, tmp_path)
    assert words in command("diff", a, b).partition("Not compared:")[2]
    assert "do not agree strictly" in command("diff", a, b, "--strict", status=1)
    assert hooklog.diff(a, b).agree and not hooklog.diff(a, b, strict=True).agree


def test_equal_runs_pass_strictly_and_a_diff_reads_as_the_command_prints(old, tmp_path, capsys):
    assert hooklog.diff(old, new(tmp_path / "same", bins=8), strict=True).agree
    found = hooklog.diff(old, new(tmp_path / "other", setting("norm", eps=1)))
    assert hooklog.cli.main(["diff", str(old), str(tmp_path / "other")]) == 1
    assert capsys.readouterr().out == f"{found}\n" and repr(found) == "<Diff: The runs part at step 0, in norm>"


@pytest.mark.parametrize(
    "later",
    [{(1, "activation_std/a"): 2}, {(0, "grad_output_norm/b"): 2}],
    ids=["the next sample's first layer", "that step's gradient"],
)
def test_what_a_faint_change_grows_into_is_not_taken_for_the_cause(tmp_path, later):
    for name, changed in (("a", {}), ("b", {(0, "activation_std/b"): 1.00002, **later})):
        file = Handmade(tmp_path / name, "ab")
        for step in (0, 1):
            tags = [f"{metric}/{layer}" for metric in ("activation_std", "grad_output_norm") for layer in "ab"]
            file.step(step, {tag: changed.get((step, tag), 1) for tag in tags})
    first = hooklog.diff(tmp_path / "a", tmp_path / "b").first
    assert (first.step, first.layer, first.metric) == (0, "b", "activation_std")
