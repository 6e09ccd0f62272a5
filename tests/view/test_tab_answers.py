"""The Layers tab leads to the cause, and never to a cell that misleads."""

import json
import re
import shutil

import pytest
from handmade import Handmade
from playwright.sync_api import expect
from question_runs import ADD_A_ROW, BLOCKS, SPIKE, write_runs
from resuming import Training
from serving import REMOTE_RUNS, tensorboard, wait_until
from tab_driver import Tab
from torch import nn

import hooklog
from hooklog.cli import main
from hooklog.schema.documents import KIND_TABLE
from hooklog.schema.metrics import BY_NAME

pytestmark = pytest.mark.slow

NONFINITE, MISSING = "#e11d62", None
LOADERS = {"default loader": "--load_fast=true", "python loader": "--load_fast=false"}
one_loader = pytest.mark.parametrize("board", ["default loader"], indirect=True)


@pytest.fixture(scope="module", params=LOADERS)
def board(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    files = write_runs(root)
    flags = LOADERS[request.param], "--reload_interval=1", "--samples_per_plugin=scalars=40"
    with tensorboard(root, *flags, before=ADD_A_ROW + REMOTE_RUNS) as board:
        for file in files:
            board.wait_for(file.folder.name, "done")
        yield board


@pytest.fixture
def tab(page, board):
    tab = Tab(page, board)
    tab.choose("Run", "spike")
    return tab


def refresh_until(tab, condition, what):
    wait_until(lambda: tab.page.clock.fast_forward(6000) or condition(), what)


@one_loader
def test_the_address_holds_the_view_and_back_works(page, board):
    tab = Tab(page, board, inside_tensorboard=True)
    tab.choose("Run", "own tags")
    tab.choose("Run", "flight")
    tab.choose("Metric", "grad_norm")
    tab.find("#filter").press_sequentially("bias")
    tab.point("click", 1, 1, 2, 4)

    def expect_the_view():
        tab.expect_selected("2", 10)
        tab.expect_rows(["0.bias", "2.bias"])
        for control, value in (("#run", "flight"), ("#metric", "grad_norm"), ("#filter", "bias")):
            expect(tab.find(control)).to_have_value(value)

    expect_the_view()
    address = page.url
    page.reload()
    expect_the_view()
    page.evaluate("history.back()")
    expect(tab.find(".cursor")).to_have_count(0)
    for control, value in (("#filter", ""), ("#metric", "activation_std"), ("#run", "own tags")):
        page.evaluate("history.back()")
        expect(tab.find(control)).to_have_value(value)
    page.goto("about:blank")
    page.goto(address)
    expect_the_view()


def test_a_live_run_that_resumes_shows_only_what_went_on(page, board):
    page.clock.install()
    training = Training(board.log_dir / "resumed").until(4).save().until(10, nan_at=6)
    training.watcher.close()
    wait_until(lambda: "resumed" in board.ask("runs")["runs"], "the run")
    tab = Tab(page, board)
    tab.choose("Run", "resumed")
    refresh_until(tab, lambda: tab.find(".axis span").count() == 10, "the first ten steps")
    assert tab.cells(3, 10)[0][6:] == [NONFINITE] * 4
    expect(tab.find(".finding .step")).to_have_text(["step 6"])

    training.resume().until(8).watcher.flush()
    refresh_until(tab, lambda: tab.find(".axis span").count() == 8 and not tab.find(".finding").count(), "the resume")
    assert not {NONFINITE, MISSING} & {cell for row in tab.cells(3, 8) for cell in row}
    assert "Non-finite values" not in tab.find("#metric option").all_text_contents()

    training.until(10, nan_at=9).close()
    refresh_until(tab, lambda: tab.find(".axis span").count() == 10, "the second NaN")
    expect(tab.find(".finding .step")).to_have_text(["step 9"])
    assert [cell == NONFINITE for cell in tab.cells(3, 10)[0]] == [False] * 9 + [True]


@pytest.mark.parametrize("name", ["rolled back", "one step undone", "copied", "own tags"])
def test_the_tab_reads_a_run_as_read_does(board, name):
    run, shown = hooklog.read(board.log_dir / name), board.ask("run", run=name)
    assert shown["findings"] == [vars(finding) for finding in run.findings]
    assert [entry["name"] for entry in shown["layers"] + shown["parameters"]] == run.layers + run.parameters
    metrics = [metric["name"] for metric in shown["metrics"]]
    curves = board.ask("curves", run=name, metric=metrics, name=run.layers + run.parameters)
    stored = {tag for tag, owner in run.catalog.owned.items() if owner.metric.name in metrics} - {*run.catalog.curves}
    assert {tag: curve["steps"] for tag, curve in curves.items()} == {tag: list(run.scalars(tag)) for tag in stored}
    assert "loss_weights" not in metrics and "total" not in run.parameters


def test_a_finding_between_samples_opens_in_the_flight_metric(tab):
    tab.choose("Run", "flight in a layer")
    tab.find(".finding").click()
    expect(tab.find("#metric")).to_have_value("flight_activation_norm")
    expect(tab.frame.get_by_role("status")).to_have_text("2, step 13, NaN or inf")
    expect(tab.find(".remark")).to_be_hidden()


def test_a_finding_on_the_input_opens_the_first_layer_that_shows_it(tab):
    tab.choose("Run", "flight")
    expect(tab.find(".finding code")).to_have_text("input")
    expect(tab.find(".finding .kind")).to_have_attribute("title", KIND_TABLE["nonfinite"].meaning)
    tab.find(".finding").click()
    expect(tab.find("#metric")).to_have_value("flight_activation_norm")
    expect(tab.find("#metric")).to_have_attribute("title", BY_NAME["flight_activation_norm"].meaning)
    expect(tab.frame.get_by_role("status")).to_have_text("0, step 14, NaN or inf")
    expect(tab.find(".remark")).to_contain_text("The heatmap has no row for input")


@one_loader
def test_a_finding_on_the_loss_marks_its_step_and_lists_the_changes(tab):
    tab.choose("Curve", "KL")
    tab.find(".finding").click()
    expect(tab.find(".remark")).to_contain_text("no row for loss")
    expect(tab.find(".corner select")).to_have_value("loss")
    expect(tab.find(".changes h2 .note")).to_have_text(f"step {SPIKE}")
    expect(tab.find(".change code").first).to_have_text("head")
    expect(tab.find(".guide")).to_be_visible()
    expect(tab.find(".cursor")).to_have_count(0)


@one_loader
def test_a_new_row_of_the_table_shows_with_its_meaning(tab):
    tab.choose("Run", "new row")
    tab.choose("Metric", "wobble")
    expect(tab.find("#metric")).to_have_attribute("title", "How much the layer shakes.")
    assert tab.tooltip(0, 2, 1, 3) == ["attn", "step 2", "50"]


def test_a_finding_on_a_thinned_step_says_so(tab, board):
    tab.choose("Run", "remote thinned")
    kept = board.ask("curves", run="remote thinned", metric="activation_std", name="a")["activation_std/a"]["steps"]
    step = next(step for step in (100, 101) if step not in kept)
    tab.find(".finding", has_text=f"step {step}").click()
    expect(tab.find(".remark")).to_contain_text(f"hooklog report RUN --step {step}")
    tab.expect_selected("a", step)
    expect(tab.find(".cursor")).to_have_count(0)


@one_loader
def test_a_folded_block_shows_the_layer_that_is_unlike_its_siblings(page, board, tab):
    names = [f"blocks.{block}.{part}" for block in range(4) for part in "abc"] + [f"head{index}" for index in range(14)]
    file = Handmade(board.log_dir / "folded", names)
    values = {f"activation_std/{name}": 0.01 if "blocks" in name else 1.6 for name in names}
    file.step(0, values | {"activation_std/blocks.2.b": 1.6, "done": 1})
    board.wait_for("folded", "done")
    page.reload()
    tab.choose("Run", "folded")
    tab.frame.get_by_role("button", name="Fold", exact=True).click()
    assert tab.tooltip(2, 0, 18, 1) == ["blocks.2.b", "step 0", "1.6"]
    expect(tab.find(".label.odd")).to_have_text("blocks.2b ×160")


@one_loader
def test_two_runs_stand_on_one_axis_and_have_a_difference(tab):
    tab.choose("Run", "short")
    tab.choose("Compare with", "longer")
    ticks = [tab.find(".axis").nth(panel).locator("span").all_text_contents() for panel in range(2)]
    assert ticks[0] == ticks[1] != []
    short, longer = (tab.cells(2, 15, panel)[1][1::2] for panel in range(2))  # every tenth step up to 60
    assert short == [short[0]] * 4 + [MISSING] * 3
    assert longer[:2] == short[:2] and longer[2:] == [longer[2]] * 5 and longer[2] != short[2]
    tab.frame.get_by_label("Difference").check()
    expect(tab.find(".panel h3")).to_have_text(["longer ÷ short"])
    assert tab.tooltip(1, 1, 2, 2) == ["head", "step 20", "×4", "short: 2", "longer: 8"]
    assert tab.tooltip(1, 0, 2, 2)[2] == "×1"


@one_loader
@pytest.mark.parametrize("run", ["two watchers", "two optimizers"])
def test_each_network_of_a_gan_has_its_own_gradient_flow(tab, run):
    tab.choose("Run", run)
    expect(tab.find(".network")).to_have_count(2)
    for name in ("gen", "disc"):
        ends = tab.frame.get_by_role("img", name=f"against depth in {name}").get_by_text(f"{name}.")
        expect(ends).to_have_text([f"{name}.z_first", f"{name}.a_last"])


@one_loader
def test_the_filter_matches_what_include_would(tab, tmp_path):
    def block():
        attention = nn.ModuleDict({"qkv": nn.Linear(1, 1), "out": nn.Linear(1, 1)})
        return nn.ModuleDict({"attn": attention, "norm": nn.LayerNorm(1)})

    blocks = nn.Sequential(*(block() for _ in range(4)))
    model = nn.ModuleDict({"stem": nn.Linear(1, 1), "blocks": blocks, "head": nn.Linear(1, 1)})
    for pattern in (
        "blocks.*.norm",
        "**.out",
        "type:nn.LayerNorm",
        "type:Linear",
        r"re:[13]\.attn\.",
        "blocks.[02].n*",
    ):
        with hooklog.watch(model, tmp_path / "run", include=pattern) as watcher:
            tab.find("#filter").fill(pattern)
            tab.expect_rows(watcher.layers)
    tab.find("#filter").fill("blocks.*.attn")
    tab.expect_rows([name for name in BLOCKS if "attn" in name])
    tab.find("#filter").fill("re:(")
    expect(tab.frame.get_by_text("no regular expression")).to_be_visible()


def test_a_click_on_a_loss_spike_lists_what_the_report_does(tab, board, capsys):
    """TensorBoard keeps 40 of the 2,000 losses here."""
    expect(tab.find(".strip .range")).to_have_text("1 to 9")
    strip, cells = tab.find(".strip").bounding_box(), tab.find(".cells").bounding_box()
    assert (strip["x"], strip["width"]) == (cells["x"], cells["width"]) and strip["y"] < cells["y"]
    tab.find(".strip").click(position={"x": (SPIKE / 100 + 0.5) / 20 * strip["width"] + 3, "y": 20})
    expect(tab.find(".changes h2 .note")).to_have_text(f"step {SPIKE}")
    main(["report", str(board.log_dir / "spike"), "--json", "--step", str(SPIKE)])
    ranked = [change["name"] for change in json.loads(capsys.readouterr().out)["changes"]]
    assert ranked == ["head", "blocks.1.attn.out", "blocks.1.norm"]
    expect(tab.find(".change:not(.origin) code")).to_have_text(ranked)
    tab.find(".change.origin").click()
    expect(tab.frame.get_by_role("status")).to_have_text(f"blocks.1.attn.out, step {SPIKE}, 20")


@one_loader
def test_the_strip_has_each_curve_of_the_model_or_the_users_loss(tab):
    expect(tab.find(".corner option")).to_have_text(["Loss", "Gradient norm", "Stepped gradient norm", "KL"])
    tab.choose("Curve", "stepped_grad_norm")
    expect(tab.find(".strip .range")).to_have_text("0.5 to 0.5")
    tab.choose("Curve", "KL")
    expect(tab.find(".strip .range")).to_have_text("0.25 to 0.25")
    tab.choose("Run", "own tags")
    expect(tab.find(".corner option")).to_have_text(["train/loss"])
    expect(tab.find(".strip .range")).to_have_text("2.72 to 2.72")


@one_loader
def test_the_colours_can_be_clipped_and_the_steps_zoomed(tab):
    tab.find("#filter").fill("re:stem|head|blocks.[01]")
    expect(tab.find(".label")).to_have_count(8)
    tab.choose("Scale", "linear")
    assert len(set(tab.cells(8, 20)[0])) == 1
    tab.frame.get_by_label("Clip outliers").check()
    assert len(set(tab.cells(8, 20)[0])) == 20
    expect(tab.find(".ramp span").last).to_have_text("≥2")
    tab.frame.get_by_label("Highest colour").fill("1.5")
    tab.page.keyboard.press("Enter")
    assert tab.cells(8, 20)[0][10:] == ["#fde725"] * 10

    box, mouse = tab.find(".cells").bounding_box(), tab.page.mouse
    mouse.move(box["x"] + box["width"] * 5.5 / 20, box["y"] + 9)
    mouse.down()
    mouse.move(box["x"] + box["width"] * 8.5 / 20, box["y"] + 9, steps=2)
    mouse.up()
    expect(tab.find(".axis span")).to_have_text(["500", "600", "700", "800"])
    assert tab.tooltip(0, 0, 8, 4) == ["stem", "step 500", "1.25"] and not tab.find(".cursor").count()
    tab.frame.get_by_role("button", name="All steps").click()
    assert tab.tooltip(0, 19, 8, 20)[1] == "step 1900"


@one_loader
def test_a_selection_stays_only_in_a_run_that_has_its_layer(tab):
    tab.point("click", 0, 0, len(BLOCKS), 20)
    tab.choose("Run", "short")
    tab.expect_selected("stem", 0)
    tab.choose("Run", "remote thinned")
    expect(tab.frame.get_by_text("Click a cell")).to_be_visible()


def test_a_deleted_run_is_noticed(page, board):
    page.clock.install()
    tab = Tab(page, board)
    tab.choose("Run", "doomed")
    shutil.rmtree(board.log_dir / "doomed")
    refresh_until(tab, tab.frame.get_by_text("The run doomed is not here").count, "the notice")
    expect(tab.find("main")).to_be_hidden()
    tab.choose("Run", "short")
    tab.expect_rows(["stem", "head"])


@one_loader
def test_a_small_screen_has_room_for_the_heatmap_and_findings_wrap_in_the_text_tab(page, board):
    page.set_viewport_size({"width": 1280, "height": 720})
    tab = Tab(page, board, inside_tensorboard=True)
    tab.choose("Run", "spike")
    assert tab.find(".toolbar").bounding_box()["height"] < 60
    assert tab.find(".cells").bounding_box()["height"] > 400
    tab.find(".finding").click()
    expect(tab.find(".change")).to_have_count(4)
    assert tab.find("aside").evaluate("aside => aside.scrollWidth <= aside.clientWidth")

    page.goto("about:blank")
    page.goto(f"{board.url}#text&tagFilter=finding.nonfinite&regexInput=flight")
    prose = page.get_by_text(re.compile("^nonfinite in input at step 14")).first
    box = prose.bounding_box()
    assert box["x"] + box["width"] <= 1280


@one_loader
@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_reference_line_has_the_contrast_that_wcag_asks_of_graphics(page, board, theme):
    def luminance(element, style):
        color = element.evaluate("(element, style) => getComputedStyle(element)[style]", style)
        channels = [((int(part) / 255 + 0.055) / 1.055) ** 2.4 for part in re.findall(r"\d+", color)]
        return 0.05 + sum(weight * part for weight, part in zip((0.2126, 0.7152, 0.0722), channels))

    page.emulate_media(color_scheme=theme)
    tab = Tab(page, board)
    tab.choose("Run", "copied")
    line, paper = luminance(tab.find(".flow .line.earlier"), "stroke"), luminance(tab.find("body"), "backgroundColor")
    assert max(line / paper, paper / line) >= 3
