"""The Layers tab, in Chromium, against a real TensorBoard under each of its loaders."""

import re
import urllib.error
from itertools import pairwise

import pytest
from handmade import Handmade
from playwright.sync_api import expect
from serving import REMOTE_RUNS, tensorboard, wait_until
from tab_driver import Tab
from tab_runs import LAYERS, MARKUP, MARKUP_RUN, write_runs

import hooklog

pytestmark = pytest.mark.slow

LOWEST, HIGHEST, NONFINITE, ZERO, MISSING = "#440154", "#fde725", "#e11d62", "#000000", None
KEPT = 40

LOADERS = {
    "default loader": ["--load_fast=true"],
    "python loader behind a prefix": ["--load_fast=false", "--path_prefix=/some/where"],
}
# For what happens in the browser alone.
one_loader = pytest.mark.parametrize("board", ["default loader"], indirect=True)


@pytest.fixture(scope="module", params=LOADERS)
def board(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    files = write_runs(root)
    flags = [*LOADERS[request.param], "--reload_interval=1", f"--samples_per_plugin=scalars={KEPT}"]
    with tensorboard(root, *flags, before=REMOTE_RUNS) as board:
        for file in files:
            board.wait_for(file.folder.name, "done")
        yield board


@pytest.fixture
def tab(page, board):
    return Tab(page, board)


def test_tensorboard_has_the_tab_and_lends_it_its_theme(page, board):
    addresses = []
    page.on("request", lambda request: request.frame.parent_frame and addresses.append(request.url))
    page.emulate_media(color_scheme="light")
    tab = Tab(page, board, inside_tensorboard=True)
    tab.expect_rows(LAYERS)
    expect(tab.find("#run")).to_have_value("sick")
    assert "foreign" not in tab.find("#run option").all_text_contents()
    expect(tab.find("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.locator("app-header-dark-mode-toggle button").click()
    page.get_by_role("menuitem", name="Dark").click()
    expect(tab.find("body")).to_have_css("background-color", "rgb(38, 40, 44)")
    assert addresses and all(address.startswith(board.url) for address in addresses)

    tab.frame.get_by_label("Live").uncheck()
    with page.expect_request("**/hooklog/runs*"):
        page.locator(".reload-button").click()


def test_cells_show_values_and_faults(tab):
    cells = tab.cells()
    assert cells[0] == [LOWEST] * 10
    assert cells[4][5:] == [HIGHEST] * 5
    assert cells[5][5:] == [ZERO] * 5
    assert cells[3][2] is MISSING
    assert cells[7][7:] == [cells[1][0], NONFINITE, NONFINITE]
    expect(tab.find(".ramp span")).to_have_text(["0.01", "0.1", "1", "10", "100"])
    assert tab.tooltip(4, 5) == ["blocks.1.fc", "step 50", "100"]
    assert tab.tooltip(3, 2) == ["blocks.0", "step 20", "no value"]
    assert tab.tooltip(7, 8) == ["head", "step 80", "holds NaN or inf", "1 over the finite values"]

    tab.choose("Metric", "grad_output_norm")
    assert tab.tooltip(0, 0)[2] == "4.5e-12"
    assert tab.tooltip(0, 8)[2] == "inf"
    tab.choose("Metric", "activation_nonfinite")
    assert [tab.tooltip(7, column)[2] for column in (7, 8, 9)] == ["0", "3", "3"]


@one_loader
def test_scales(tab):
    tab.choose("Scale", "linear")
    assert tab.cells()[5][5] == LOWEST
    tab.choose("Metric", "dead_units")
    expect(tab.find("#scale")).to_have_value("linear")
    expect(tab.find(".ramp span").last).to_have_text("100%")
    tab.frame.get_by_label("Relative to start").check()
    assert tab.tooltip(0, 9, 1)[2] == "84% (+65%)"
    tab.choose("Metric", "activation_std")
    expect(tab.find("#scale")).to_have_value("log")
    cells = tab.cells()
    assert cells[0] == cells[1] == [cells[4][0]] * 10
    assert cells[4][5] == "#803a06"
    assert tab.tooltip(4, 5)[2] == "100 (×100)"


def test_a_finding_leads_to_its_layer_step_and_metric(tab):
    expect(tab.find(".finding .step")).to_have_text(["step 50", "step 60", "step 80"])
    tab.find("#filter").fill("head")
    tab.find(".finding").first.click()
    tab.expect_selected("blocks.1.act", 50)
    expect(tab.find("#metric")).to_have_value("dead_units")
    expect(tab.find(".label.selected .name")).to_have_text("blocks.1.act")
    expect(tab.find(".verdict")).to_have_text("84% of its units are off.")

    tab.find(".finding").nth(1).click()
    expect(tab.find(".label.selected .name")).to_have_text("blocks.0.fc.weight")
    tab.expect_rows(["stem.weight", "stem.bias", "blocks.0.fc.weight", "blocks.1.fc.weight", "head.weight"])
    assert tab.cells(rows=5)[2] == [MISSING] * 10

    tab.find(".finding").last.click()
    expect(tab.find("#metric")).to_have_value("grad_output_norm")
    tab.expect_selected("stem", 80)
    expect(tab.find(".flow path.nonfinite")).to_have_count(1)


def test_the_tab_and_read_agree_on_real_training(tab, board):
    run = hooklog.read(board.log_dir / "trained")
    assert (run.layers, run.steps) == (["0", "1", "2"], list(range(0, 50, 5)))
    tab.choose("Run", "trained")
    tab.expect_rows(run.layers)
    assert float(tab.tooltip(2, 1, 3)[2]) == pytest.approx(run.scalars("activation_std/2")[5], rel=0.01)
    assert tab.cells(rows=3)[1][4:] == [ZERO] * 6
    expect(tab.find(".finding .message")).to_have_text([finding.message for finding in run.findings])
    tab.find(".finding", has_text="dead units").click()
    tab.expect_selected("1", 20)
    expect(tab.find(".detail dd")).to_have_text(["ReLU", "64 × 32"])
    expect(tab.frame.get_by_role("img", name="Histogram", exact=True)).to_contain_text("100%")


def test_a_click_opens_the_layer(tab):
    expect(tab.find(".chart-key span")).to_have_text(["step 90", "step 0"])
    tab.point("click", 0, 3)
    tab.expect_selected("stem", 30)
    expect(tab.find(".detail dd")).to_have_text(["Linear", "8 × 16", "16 × 4", "16 × 4"])
    expect(tab.find(".detail figcaption")).to_have_text(
        [
            "Histogramstep 30",
            "Over time",
            "Activation std0.01",
            "Output gradient norm4.5e-12",
            "weight: gradient norm2",
            "bias: gradient norm2",
        ]
    )
    # The spike at zero, and the 30% spread over 0 to 1 that overlaps its bin of 32 / 56.
    histogram = tab.frame.get_by_role("img", name="Histogram", exact=True)
    expect(histogram).to_contain_text("67%")
    tab.find(".picker select").select_option("weights/stem.weight")
    expect(histogram).to_contain_text("-500")

    expect(tab.find(".chart-key span").first).to_have_text("step 30")
    heights = re.findall(r",([\d.]+)", tab.find(".flow path.line.run-0").get_attribute("d"))
    drops = [float(a) - float(b) for a, b in pairwise(heights)]
    assert drops == pytest.approx([100 / 7] * 7, abs=0.2)  # a decade a layer is a straight line


@one_loader
def test_folding_and_filtering_keep_faults_in_sight(tab):
    tab.frame.get_by_role("button", name="Fold", exact=True).click()
    tab.expect_rows(["stem", "blocks.0", "blocks.1", "head"])
    assert tab.cells(rows=4)[2][5] == HIGHEST
    assert tab.tooltip(2, 5, 4)[0] == "blocks.1.fc"
    tab.frame.get_by_role("button", name="Unfold blocks.1").click()
    tab.expect_rows(["stem", "blocks.0", *LAYERS[4:]])
    tab.find("#filter").fill("linear FC")
    tab.expect_rows(["blocks.0.fc", "blocks.1.fc"])
    tab.find("#filter").fill("[nothing")
    expect(tab.frame.get_by_text("No name or class matches")).to_be_visible()
    tab.find("#filter").fill("head")
    assert tab.cells(rows=1)[0][9] == NONFINITE


@one_loader
def test_the_keyboard_is_enough(tab):
    press = tab.page.keyboard.press
    tab.find(".finding").last.focus()
    for key in ("Tab", "ArrowDown", "ArrowDown", "Home", "ArrowRight"):
        press(key)
    tab.expect_selected("blocks.0.fc", 10)
    expect(tab.frame.get_by_role("status")).to_have_text("blocks.0.fc, step 10, 1")
    press("-")
    press("-")
    tab.expect_rows(["stem", "blocks", "head"])
    press("+")
    press("+")
    tab.expect_rows(LAYERS)
    press("Escape")
    expect(tab.find(".cursor")).to_have_count(0)
    press("/")
    tab.page.keyboard.type("stem")
    tab.expect_rows(["stem"])


@one_loader
def test_two_runs_share_one_scale(tab):
    tab.choose("Run", "healthy")
    expect(tab.find(".checked")).to_contain_text("No findings. That is from 10 samples of 91 steps.")
    assert tab.cells()[1][0] == HIGHEST
    tab.choose("Compare with", "sick")
    expect(tab.find(".panel h3")).to_have_text(["healthy", "sick"])
    healthy, sick = tab.cells(panel=0), tab.cells(panel=1)
    assert healthy[1][0] == sick[1][0] != HIGHEST
    assert sick[4][9] == HIGHEST
    tab.point("click", 4, 9)
    expect(tab.find(".curves figure").first.locator(".reading")).to_have_text(["1", "100"])
    tab.choose("Metric", "activation_nonfinite")
    expect(tab.find(".panel").first).to_contain_text("did not record this metric")


def test_new_steps_arrive_and_the_selection_stays(page, board):
    page.clock.install()
    tab = Tab(page, board)
    tab.choose("Run", "live")
    tab.point("click", 1, 4)
    tab.find("#filter").fill("blocks")
    file = Handmade(board.log_dir / "live", version=None)
    file.step(100, {"activation_std/blocks.0.fc": 64})
    file.finding("exploding_activation", "blocks.0.fc", 100)
    wait_until(lambda: page.clock.fast_forward(6000) or tab.find(".finding").count(), "the new finding")
    assert tab.tooltip(0, 10, 6, 11) == ["blocks.0.fc", "step 100", "64"]
    tab.expect_selected("blocks.0.fc", 40)
    expect(tab.find("#filter")).to_be_focused()


def test_thinning_loses_no_finding_and_no_order_and_fakes_no_gap(tab):
    tab.choose("Run", "remote long")
    tab.expect_rows(["z", "late", "a"])
    expect(tab.find(".finding")).to_have_count(120)
    first, late, _ = tab.cells(rows=3, columns=300)
    marked = [step for step, cell in enumerate(first) if cell == NONFINITE]
    assert marked == list(range(marked[0], marked[-1] + 1)) and len(marked) < 20
    assert tab.tooltip(0, marked[len(marked) // 2], 3, 300)[:2] == ["z", "step 201"]
    assert set(late[75:]) == {HIGHEST}
    tab.point("click", 1, 0, 3, 1)
    readings = []
    for _ in range(10):
        tab.page.keyboard.press("ArrowRight")
        readings.append(tab.frame.get_by_role("status").text_content())
    assert any("TensorBoard dropped this one" in reading for reading in readings)


@one_loader
def test_one_sick_layer_shows_among_more_layers_than_pixels(tab):
    tab.choose("Run", "deep")
    height = int(tab.find(".cells canvas").get_attribute("height"))
    (row, *_) = [row for row, cell in enumerate(tab.cells(rows=height, columns=1)) if cell == [HIGHEST]]
    tab.point("click", row + 0.5, 0, height, 1)
    tab.expect_selected("layer777", 0)
    tab.frame.get_by_label("Tall rows").check()
    tab.find(".heatmap").press("ArrowDown")
    expect(tab.find(".label.selected .name")).to_have_text("layer778")
    expect(tab.find(".cursor")).to_be_in_viewport()


def test_names_stay_text(tab):
    tab.choose("Run", MARKUP_RUN)
    tab.expect_rows([MARKUP, "__proto__"])
    tab.find(".finding").click()
    tab.expect_selected(MARKUP, 0)
    expect(tab.find(".detail figure")).to_have_count(3)
    assert tab.tooltip(0, 0, 2, 1)[0] == MARKUP
    assert tab.find("img").count() == 0


@one_loader
def test_empty_and_error_states_say_what_to_do(tab):
    alert = tab.frame.get_by_role("alert")
    tab.choose("Run", "unsampled")
    expect(tab.frame.get_by_text("appears after the first sampled step")).to_be_visible()
    tab.choose("Run", "future")
    expect(alert).to_contain_text("Upgrade hooklog")
    tab.page.route("**/hooklog/runs*", lambda route: route.abort())
    tab.choose("Run", "sick")
    expect(alert).to_contain_text("TensorBoard does not answer")
    tab.page.unroute("**/hooklog/runs*")
    tab.frame.get_by_role("button", name="Retry").dispatch_event("click")
    tab.expect_rows(LAYERS)
    expect(alert).to_be_hidden()


def test_a_resume_replaces_later_steps(board):
    curves = board.ask("curves", run="resumed", metric="activation_std", name="fc")
    assert curves == {"activation_std/fc": {"steps": [0, 10, 15], "values": [1, 2, 2]}}
    assert board.ask("histograms", run="resumed", tag="activations/fc")["steps"] == [0, 10, 15]


def test_bad_queries_get_400_and_the_reason(board):
    for route, query, reason in [
        ("run", {}, "needs a value for 'run'"),
        ("run", {"run": ["sick", "healthy"]}, "must give 'run' once"),
        ("run", {"run": "foreign"}, "no hooklog run named 'foreign'"),
        ("grid", {"run": "sick", "metric": "activations"}, "It has: activation_std, dead_units"),
        ("curves", {"run": "sick", "metric": "loss", "name": "stem"}, "not one of hooklog's metrics"),
        ("curves", {"run": "absent", "metric": "grad_norm", "name": "stem"}, "no hooklog run named"),
        ("histograms", {"run": "sick", "tag": ""}, "has no histogram ''"),
    ]:
        with pytest.raises(urllib.error.HTTPError) as caught:
            board.ask(route, **query)
        with caught.value as response:
            assert (response.code, response.headers.get_content_type()) == (400, "text/plain")
            assert reason in response.read().decode()


def test_without_runs_or_torch_the_tab_is_inactive_and_says_what_to_do(page, tmp_path):
    Handmade(tmp_path, version=None).text("notes", "Not hooklog's.")
    with tensorboard(tmp_path, before="import sys; sys.modules['torch'] = None") as board:
        wait_until(lambda: board.get("data/plugins_listing")["text"]["enabled"], "the run to load")
        assert board.get("data/plugins_listing")["hooklog"]["enabled"] is False
        expect(Tab(page, board).frame.get_by_text("Call hooklog.watch(model)")).to_be_visible()
