"""Figures of precision, and the user's own metrics, in every view."""

from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect
from serving import tensorboard
from tab_driver import Tab
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import hooklog

RECORD = ["activations", "gradients", "precision"]


def tiny_mean(output):
    return output.mean() * 1e-9


def record(folder, steps=2, channel=1447, function=tiny_mean):
    """Layer 1 has one channel of about 30,000. Gives its output, which never changes."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2000), nn.Identity(), nn.LayerNorm(2000))
    model[1].bias.data[channel] = 30_000
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0), torch.randn(8, 4)
    with (
        SummaryWriter(folder) as writer,
        hooklog.watch(model, writer, every=1, record=RECORD, diagnose=False) as watcher,
    ):
        watcher.add_metric("drift", function)
        for step in range(steps):
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
            for tag in ("train/loss", "drift/total"):
                writer.add_scalar(tag, 1, step)
        with watcher.capture("val"), torch.no_grad():
            model(inputs)
    return model[:2](inputs).detach().double()


@pytest.mark.parametrize(("steps", "title"), [(2, "worst sample"), (0, "worst val capture")])
def test_the_report_lists_the_layers_nearest_to_trouble(command, folder, steps, title):
    output = record(folder, steps)
    peaks = output.abs().amax(0)
    ratio = (peaks.max() / peaks.quantile(0.5)).item()
    flushed = (output * 448 / peaks.max()).to(torch.float8_e4m3fn).eq(0).double().mean().item()
    report = command("report", folder)
    assert f"{title}:\nnearest float16's limit 1 {peaks.max():,.0f}, 46% of 65,504 step 0\n3 " in report
    assert f"\nworst outliers 1 channel 1447, {float(f'{ratio:.3g}'):g}× the median" in report
    assert f"\nmost lost in fp8 1 {100 * flushed:.3g}% flushed to 0" in report
    assert "channel 1447" in command("report", folder, "--markdown")
    assert "1447" in command("report", folder, "--all").split()
    first = command("report", folder, "--json")["precision"][0]
    assert first["capture"] == (None if steps else "val")
    assert first["outliers"][0] == {"layer": "1", "step": 0, "value": pytest.approx(ratio, rel=1e-4), "channel": 1447}


def test_a_users_metric_is_a_figure_of_layers_and_their_other_tags_are_not(command, tmp_path):
    output, run = record(tmp_path / "a"), hooklog.read(tmp_path / "a")
    assert run.layers == list("0123") and run.heatmap("drift").axes[0].get_title("left") == "drift"
    assert command("report", run.path).count(f"\n1 Linear 1 {tiny_mean(output):.3g}\n") == 1
    entries = command("report", run.path, "--json", "--all")
    assert (
        entries["layers"][1]["drift"]
        == entries["captures"]["val"][1]["drift"]
        == pytest.approx(tiny_mean(output).item())
    )
    record(tmp_path / "b", function=lambda output: 2 * tiny_mean(output))
    assert "in the first layer, 0:\ndrift is" in command("diff", run.path, tmp_path / "b", status=1)


def test_a_channel_must_be_the_same_in_a_diff(tmp_path):
    record(tmp_path / "a", function=torch.std)
    record(tmp_path / "b", channel=1448, function=torch.std)
    first = hooklog.diff(tmp_path / "a", tmp_path / "b", tolerance=0.9).largest[0]
    assert (first.metric, first.a, first.b) == ("activation_outlier_channel", 1447, 1448)


@pytest.mark.slow
def test_the_tab_and_the_page_show_both(page, tmp_path):
    def check(tab):
        expect(tab.find(".about")).to_contain_text("channel 1447, ")
        tab.choose("Metric", "activation_outlier_channel")
        assert tab.tooltip(1, 0, 4, 2) == ["1", "step 0", "1447"]
        tab.choose("Metric", "drift")
        tab.expect_rows(list("0123"))
        tab.point("click", 1, 0, 4, 2)
        assert float(tab.find(".reading").first.text_content()) == pytest.approx(tiny_mean(output).item(), rel=0.01)
        assert "drift (val)" in tab.find("#metric option").all_text_contents()

    output = record(tmp_path / "runs" / "run")
    with tensorboard(tmp_path / "runs") as board:
        board.wait_for("run", "val_drift/3")
        check(Tab(page, board))
    Path("page.html").write_text(hooklog.read(tmp_path / "runs").to_html(), encoding="utf-8")
    page.goto(Path("page.html").resolve().as_uri())
    check(Tab(page))


def test_a_run_of_precision_alone_has_no_empty_table(command, folder):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)) for _ in range(5)))
    model[3][0].bias.data[7] = 1000
    with hooklog.watch(model, folder, record="precision") as watcher, watcher.capture("val"), torch.no_grad():
        model(torch.randn(8, 64))
    report = command("report", folder)
    assert "worst outliers 3." in report and "latest val capture" not in report and "siblings" not in report
    assert "latest val capture" in command("report", folder, "--all")
