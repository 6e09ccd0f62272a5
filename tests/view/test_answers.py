"""The report fits one screen and finds a spike's cause, and the diff finds where two runs part."""

import math
import os
import subprocess
import sys

import pytest
import torch
from handmade import Handmade
from question_runs import ADD_A_ROW, SPIKE, write_new_row, write_spike
from support import EVERYTHING
from torch import nn

import hooklog
from hooklog.schema import metrics


def train(folder, steps=9, at_step=lambda model, step: None, lr=0.01, width=8, **options):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU()) for _ in range(4))
    model = nn.Sequential(nn.Linear(8, width), nn.Sequential(*blocks), nn.Linear(width, 2))
    optimizer, data = torch.optim.SGD(model.parameters(), lr=lr), torch.randn(64, 8)
    with hooklog.watch(model, folder, **{"every": 2, "diagnose": False, **options}):
        for step in range(steps):
            at_step(model, step)
            optimizer.zero_grad()
            (model(data) - 1).square().mean().backward()
            optimizer.step()
    return folder


def scale_block_2(model, step):
    if step == 6:
        for parameter in model[1][2][0].parameters():
            parameter.data *= 100


def test_blocks_fold_and_the_odd_layer_is_named(command, folder):
    run = hooklog.read(train(folder, at_step=scale_block_2, record=EVERYTHING))
    report = command("report", folder)
    stds = sorted(run.scalars(f"activation_std/1.{block}.1")[8] for block in range(4))
    (row,) = (line for line in report.splitlines() if line.startswith("1.*.1 LayerNorm 4"))
    assert f" {(stds[1] + stds[2]) / 2:.3g} " in row
    assert report.partition("Unlike their siblings:\n")[2].startswith("1.2.0 ")
    assert f" {run.scalars('update_ratio/2.weight')[8]:.3g}\n" in report
    assert all(f"\n{layer} " in command("report", folder, "--all") for layer in run.layers)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name_of",
    [
        lambda index: f"base_model.model.{'very_long_' * 12}.h.{index // 30}.part{index % 30}.default",
        lambda index: f"layer{index}",
        lambda index: "层" * 70 + "".join(chr(97 + int(digit)) for digit in str(index)),
    ],
    ids=["long names", "numbered names", "nothing repeats"],
)
@pytest.mark.parametrize("flags", [(), ("--step", 1)])
def test_any_model_fits_one_screen(command, tmp_path, name_of, flags):
    names = list(map(name_of, range(900)))
    file = Handmade(tmp_path / ("deep" * 40))
    layers = [{"name": name, "class": f"AVeryLongClassName{index % 70}"} for index, name in enumerate(names)]
    file.document("layers", {"layers": layers, "parameters": [{"name": name, "layer": name} for name in names]})
    scalars = [metric for metric in metrics.BY_NAME.values() if metric.kind != "histogram" and metric.is_sampled]
    for step in (0, 1):
        values = {
            f"{one.name}/{name}": 1e-11 * 9 ** (at % 9 * step) for one in scalars for at, name in enumerate(names)
        }
        file.step(step, values | {f"overview/{name}": 1 for name in [*metrics.OF_MODEL, *names[:20]]})
    for name in names[:50]:
        file.finding("saturation", name, 1, "It looks wrong. " * 90)
    report = command("report", file.folder, *flags)
    assert "50 findings" in report and "more, which --all lists" in report


def test_a_spike_shows_in_the_sparkline_and_the_flight_recorder_explains_it(command, tmp_path):
    write_spike(tmp_path)
    report = command("report", tmp_path, "--step", SPIKE)
    (loss,) = (line for line in report.splitlines() if line.startswith("loss"))
    assert loss.count("█") == 1 and f"peak 9 at step {SPIKE}" in loss and "\nstepped gradient norm ▁" in report
    assert "By the flight recorder, against the 5 steps before it." in report
    assert "head activation norm 1 50 ×50\nblocks.1.attn.out activation norm 1 20 ×20\n" in report
    assert "It begins in blocks.1.attn.out" in report
    assert "This is the next sample, 300" in command("report", tmp_path, "--step", 250)
    assert "nothing to compare" in command("report", tmp_path, "--step", 0)
    assert "It holds steps 0 to 1999" in command("report", tmp_path, "--step", 2000, status=2)


def test_a_spike_shows_where_the_loss_stays_high_after_it(command, tmp_path):
    file = Handmade(tmp_path)
    for step in range(480):
        file.step(step, {"overview/loss": 0.001 if step < 242 else 48 if step == 243 else 2.3})
    assert "▁█▆" in command("report", tmp_path)


def test_rounding_makes_no_bumps_in_a_sparkline(command, tmp_path):
    file = Handmade(tmp_path)
    for step in range(10):
        file.step(step, {"overview/stepped_grad_norm": 0.25 + step % 2 * 1e-7})
    report = command("report", tmp_path)
    assert "▁▁▁" in report and "█" not in report


def test_a_new_row_of_the_table_shows_in_read_the_report_and_the_diff(command, tmp_path, monkeypatch):
    monkeypatch.setitem(metrics.BY_NAME, "wobble", None)  # so that it is taken out again
    exec(ADD_A_ROW)
    a, b = write_new_row(tmp_path / "a").folder, write_new_row(tmp_path / "b", last=1).folder
    assert hooklog.read(a).heatmap("wobble").axes[0].get_title("left") == "Wobble"
    report = command("report", a, "--step", 2)
    assert "attn wobble 1 50 ×50" in report
    assert report.endswith("stem Linear 2 2\nhead Linear 2 2\n\nlayer class step wobble\nattn Linear 2 50")
    assert "wobble is 50 in A and 1 in B" in command("diff", a, b, status=1)


def test_logged_values_have_sparklines_and_make_no_runs_differ(command, tmp_path):
    for name, seconds in (("a", 3), ("b", 4)):
        file = Handmade(tmp_path / name, ["gen.fc"], prefix="gen.")
        file.step(0, {"activation_std/gen.fc": 1, "overview/gen.grad_norm": 1, "overview/gen.loss": 1})
        file.step(1, {f"overview/gen.Timer{index}": seconds for index in range(9)})
    titles = [line.split()[0] for line in command("report", file.folder).splitlines() if "▁" in line]
    assert titles == ["gen.loss", "gen.gradient", "gen.Timer0", "gen.Timer1", "gen.Timer2"]
    assert "and 6 more curves" in command("report", file.folder) and "Timer8" in command("report", file.folder, "--all")
    assert hooklog.read(file.folder).steps == [0] and hooklog.diff(tmp_path / "a", tmp_path / "b").agree


def test_the_changed_layer_of_real_training_ranks_first(command, folder):
    run = hooklog.read(train(folder, at_step=scale_block_2))
    report = command("report", folder, "--step", 6, "--json")
    first, stds = report["changes"][0], run.scalars("activation_std/1.2.0")
    assert (first["layer"], first["value"], first["usual"]) == ("1.2.0", stds[6], sorted(stds.values())[1])
    assert {row["step"] for row in report["layers"]} == {6}
    assert "changes" not in command("report", folder, "--json")


def test_a_terminal_without_unicode_gets_the_same_screen(tmp_path):
    write_spike(tmp_path)
    program = [sys.executable, "-m", "hooklog", "report", tmp_path]
    output = subprocess.run(program, capture_output=True, text=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert "@" in output.stdout and "\\u" not in output.stdout


def test_equal_runs_agree_whatever_they_recorded(command, tmp_path):
    a, b = train(tmp_path / "a"), train(tmp_path / "b", steps=13, every=4, exclude="0", record=EVERYTHING)
    found = command("diff", a, b, "--json")
    assert (found["step"], found["layer"], found["steps"], found["largest"]) == (None, None, [0, 4, 8], [])
    assert found["settings"]["every"] == {"a": 2, "b": 4} and found["layers"]["0"] == {"a": "Linear [64, 8]", "b": None}
    assert "The runs agree." in command("diff", a, b)


def test_the_first_step_and_layer_are_named(command, tmp_path):
    a, b = train(tmp_path / "a"), train(tmp_path / "b", at_step=scale_block_2)
    found = hooklog.diff(hooklog.read(a), b)
    assert (found.step, found.layer, found.agree, found.first.metric) == (6, "1.2.0", False, "activation_std")
    assert found.first.b == pytest.approx(100 * found.first.a) and found.first.size == pytest.approx(0.99)
    assert [one.size for one in found.largest] == sorted((one.size for one in found.largest), reverse=True)
    assert "The runs part at step 6, in 1.2.0" in command("diff", a, b, status=1)
    assert command("diff", a, b, "--json", status=1).items() >= {"step": 6, "layer": "1.2.0"}.items()


def test_a_gradient_alone_is_traced_back_to_where_it_is_born(command, tmp_path):
    def triple(model, step):
        if step == 4:
            model[1][2][1].register_full_backward_hook(lambda _, gradients, __: (3 * gradients[0],))

    found = hooklog.diff(train(tmp_path / "a"), train(tmp_path / "b", at_step=triple))
    assert (found.step, found.layer, found.first.metric, found.origin.layer) == (4, "0", "grad_output_norm", "1.2.0")


def test_a_frozen_layer_differs(tmp_path):
    frozen = train(tmp_path / "b", steps=1, at_step=lambda model, _: model[2].requires_grad_(False))
    first = hooklog.diff(train(tmp_path / "a", steps=1), frozen).first
    assert (first.layer, first.metric, first.b, first.size) == ("2", "grad_norm", None, math.inf)


def test_the_tolerance_decides_and_the_setting_is_named(command, tmp_path):
    a, b = train(tmp_path / "a"), train(tmp_path / "b", lr=0.01001)
    assert "optimizer.lr 0.01 0.01001" in command("diff", a, b, "--tolerance", 0.1)
    assert command("diff", a, b, "--tolerance", 0, "--json", status=1)["step"] == 2
    assert "from 0 up" in command("diff", a, b, "--tolerance", "nan", status=2)
    with pytest.raises(ValueError, match="from 0 up"):
        hooklog.diff(a, b, tolerance=-1)


def test_nan_differs_from_a_number_and_not_from_nan(command, tmp_path):
    def poison(model, step):
        if step == 4:
            model[1][1][0].bias.data[0] = math.nan

    a, b, c = (train(tmp_path / "a"), *(train(tmp_path / name, at_step=poison) for name in "bc"))
    found = command("diff", a, b, "--json", status=1)
    assert (found["step"], found["layer"], found["largest"][0]["size"]) == (4, "1.1.0", "inf")
    assert "1.1.0" in command("diff", a, b, status=1) and hooklog.diff(b, c).agree


def test_the_loss_tells_the_step_between_samples(tmp_path):
    for name in "ab":
        file = Handmade(tmp_path / name, ["fc"])
        for step in range(11):
            value = 2 if name == "b" and step >= 7 else 1
            file.step(step, {"overview/loss": value} | ({} if step % 5 else {"activation_std/fc": value}))
    found = hooklog.diff(tmp_path / "a", tmp_path / "b")
    assert (found.step, found.layer, found.loss_step) == (10, "fc", 7)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"start": 9, "steps": 11}, "no sampled step in common"), ({"prefix": "gen"}, "no layer in common")],
)
def test_runs_with_nothing_in_common_exit_with_2(command, tmp_path, options, reason):
    assert reason in command("diff", train(tmp_path / "a"), train(tmp_path / "b", **options), status=2)
