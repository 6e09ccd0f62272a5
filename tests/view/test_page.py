"""`hooklog report --html`, opened from disk with no server, and the same page in a notebook."""

import base64
import json
import math
import zlib
from pathlib import Path

import numpy as np
import pytest
from handmade import Handmade
from playwright.sync_api import expect
from tab_driver import Tab
from transformer import at, scale_qkv, train_gpt

import hooklog

pytestmark = pytest.mark.slow

MARKUP = "</script><img src=x onerror=alert(1)><!-- &amp; \"'层"


@pytest.fixture
def show(page, command):
    """Nothing but the file itself may be asked for."""
    asked = []
    page.on("request", lambda request: request.url.startswith("data:") or asked.append(request.url))

    def open_page(run, *flags):
        assert "Wrote page.html" in command("report", run, "--html", "page.html", *flags)
        page.goto("about:blank")
        page.goto(Path("page.html").resolve().as_uri())
        return Tab(page)

    yield open_page
    assert {Path(url).name for url in asked} <= {"page.html"}


@pytest.fixture(scope="module")
def sick(tmp_path_factory):
    return hooklog.read(train_gpt(tmp_path_factory.mktemp("sick"), 12, at_step=at(8, scale_qkv(1))))


def test_the_page_opens_on_the_first_finding_and_has_the_true_figures(show, sick):
    tab, layer, rows = show(sick.path), "body.h.1.attn.qkv", len(sick.layers)
    tab.expect_selected(layer, 8)
    expect(tab.find("h1 .note")).to_have_text("1 finding in 6 samples of 12 steps.")
    expect(tab.find(".verdict")).to_have_text(sick.findings[0].message)
    expect(tab.find(".detail figcaption").first).to_have_text("Histogramstep 8")
    expect(tab.find(".about")).to_contain_text("torch")
    expect(tab.find(".caveats p")).to_have_count(0)
    losses = sick.scalars("overview/loss").values()
    expect(tab.find(".strip .range")).to_have_text(f"{min(losses):.3g} to {max(losses):.3g}")
    for metric in ("activation_std", "activation_min", "grad_output_norm"):
        tab.choose("Metric", metric)
        for row in (0, sick.layers.index(layer), rows - 1):
            stored = sick.scalars(f"{metric}/{sick.layers[row]}")[8]
            assert float(tab.tooltip(row, 4, rows, 6)[2]) == float(f"{stored:.3g}")
    for pattern in ("h.*.qkv", "re:q.v", "*qkv*"):
        tab.find("#filter").fill(pattern)
        tab.expect_rows([f"body.h.{block}.attn.qkv" for block in range(3)])
    assert str(Path(sick.path).parent) not in Path("page.html").read_text(encoding="utf-8")
    expect(show(sick.path, "--step", 8).find(".origin code")).to_have_text(layer)


def test_the_users_text_stays_text_and_extreme_values_stay_true(show, tmp_path):
    values = [-1e-60, 0, 999.7, 3e200, math.inf, math.nan]
    file = Handmade(tmp_path / "<b>run", [MARKUP])
    for step, value in enumerate(values):
        file.step(step, {f"activation_mean/{MARKUP}": value, "overview/loss": value})
    file.finding("saturation", MARKUP, 0, MARKUP)
    tab = show(file.folder)
    tab.expect_rows([MARKUP])
    expect(tab.find(".verdict")).to_have_text(MARKUP)
    assert tab.page.title() == "hooklog report of <b>run" and not tab.find("img").count()
    assert [tab.tooltip(0, step, 1, 6)[2] for step in range(6)] == ["-1e-60", "0", "1000", "3e200", "inf", "NaN or inf"]


def test_a_large_run_is_thinned_to_fit_and_keeps_its_outlier(show, tmp_path, monkeypatch):
    """benchmarks/page.py has the full size. This is a tenth of the layers, with a tenth of the room."""
    monkeypatch.setattr("hooklog.view.page.contents._MOST_BYTES", 350_000)
    monkeypatch.setattr("hooklog.view.page.contents._HISTOGRAM_BYTES", 70_000)
    names, random = [f"layer{depth}" for depth in range(60)], np.random.default_rng(0)
    tags = [f"activation_{figure}/{name}" for figure in ("std", "rms", "min", "max", "mean") for name in names]
    file = Handmade(tmp_path / "run", names)
    for step in range(1000):
        values = dict(zip(tags, np.exp(random.normal(0, 0.3, len(tags))).tolist()))
        if step % 40 == 0:
            values |= {f"activations/{name}": (sorted(random.normal(size=33)), random.random(32)) for name in names}
        file.step(step, values | ({"activation_std/layer7": 1e4} if step == 777 else {}))
    file.finding("saturation", "layer41", 333)
    tab = show(file.folder)
    contents = base64.b64decode(tab.find("#contents").text_content())
    header = json.JSONDecoder().raw_decode(zlib.decompress(contents)[4:].decode("latin-1"))[0]
    steps = header["grids"][0]["steps"]
    assert 300_000 < len(contents) <= 350_000 and {0, 333, 777, 999} <= set(steps)
    expect(tab.find(".caveats")).to_contain_text(f"holds {len(steps)} of 1,000 samples")
    expect(tab.find(".caveats")).to_contain_text("of 60 layers")
    expect(tab.find(".ramp span").last).to_have_text("10000")
    expect(tab.find(".detail figcaption").first).to_contain_text("Histogram")
    tab.point("click", 1, 0, 60, 1)
    expect(tab.find(".detail")).to_contain_text("leaves out this layer's histograms")


def test_a_run_with_no_sample_still_gives_its_finding(show, tmp_path):
    Handmade(tmp_path).finding("stalled", "model", 0, "No optimizer has stepped.")
    expect(show(tmp_path).find(".app > .notice")).to_contain_text("No optimizer has stepped.")


def test_no_file_is_lost_to_a_slip(command, sick):
    Path("train.py").write_text("print(1)")
    assert "would be lost" in command("report", sick.path, "--html", "train.py", status=2)
    assert "is a folder" in command("report", sick.path, "--html", ".", status=2)
    assert "has no step 99" in command("report", sick.path, "--html", "a.html", "--step", 99, status=2)
    for _ in range(2):
        command("report", sick.path, "--html", "new/folder/page", "--check", status=1)
    assert Path("train.py").read_text() == "print(1)" and Path("new/folder/page").read_text("utf-8") == sick.to_html()


def test_a_run_shows_the_page_in_a_notebook(page, sick):
    from IPython.core.formatters import DisplayFormatter

    shown, _ = DisplayFormatter().format(sick)
    page.set_content(f"<body><h1>A notebook</h1>{shown['text/html']}{shown['text/html']}</body>")
    for frame in (page.frame_locator("iframe").first, page.frame_locator("iframe").last):
        expect(frame.locator(".verdict")).to_have_text(sick.findings[0].message)
        frame.get_by_label("Metric").select_option("grad_norm")
        expect(frame.locator(".label.selected .name")).to_have_text("body.h.1.attn.qkv.weight")
    assert shown["text/plain"].startswith("Run(") and page.url == "about:blank"


def test_the_loss_of_a_run_with_one_sample_is_wide_enough_to_read(show, folder):
    tab = show(train_gpt(folder, 12, blocks=1, every=50))
    expect(tab.find(".axis span")).to_have_text(["0"])
    line, cells = tab.find(".strip path").first.bounding_box(), tab.find(".cells").bounding_box()
    assert 0.4 * cells["width"] < line["width"] < 0.55 * cells["width"]
