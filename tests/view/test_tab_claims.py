"""The Layers tab claims only what a run shows, and keeps what the user has chosen."""

import re
from itertools import combinations, pairwise
from urllib.parse import quote

import pytest
from claim_runs import LONG_NAME, OUTLIER, SPIKES, write_runs, write_thinned_runs
from handmade import Handmade
from playwright.sync_api import expect
from question_runs import TARGETS
from serving import REMOTE_RUNS, tensorboard, wait_until
from tab_driver import Tab

pytestmark = pytest.mark.slow

HIGHEST = "#fde725"
# The whole of the run "long" is then too much to read, as that of a large model would be.
FEWER_VALUES = "import hooklog.view.dashboard.on_disk as on_disk; on_disk.MOST_VALUES = 8000\n"


@pytest.fixture(scope="module", params=["--load_fast=true", "--load_fast=false"])
def board(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    files = (write_runs(root) if request.param.endswith("true") else []) + write_thinned_runs(root)
    with tensorboard(root, request.param, "--reload_interval=1", before=FEWER_VALUES + REMOTE_RUNS) as board:
        for file in files:
            board.wait_for(file.folder.name, "done")
        yield board


one_loader = pytest.mark.parametrize("board", ["--load_fast=true"], indirect=True)


@pytest.fixture
def show(page, board):
    def open_tab(run, **choices):
        page.goto("about:blank")
        address = "&".join(f"layers.{key}={quote(str(value))}" for key, value in {"run": run, **choices}.items())
        return Tab(page, board, address=address)

    page.set_viewport_size({"width": 1280, "height": 656})  # what TensorBoard leaves of 720
    return open_tab


def zoom(tab, first, last):
    for label, step in (("Last step", last), ("First step", first)):
        tab.frame.get_by_label(label).fill(str(step))
        tab.page.keyboard.press("Enter")


def fold(tab, times=1):
    for _ in range(times):
        tab.frame.get_by_role("button", name="Fold", exact=True).click()


@one_loader
def test_an_origin_needs_evidence(show):
    tab = show("stale")
    tab.find(".finding", has_text="stale gradient").click()
    expect(tab.find(".corner select")).to_have_value("grad_norm")
    expect(tab.find(".changes")).to_be_hidden()
    tab = show("nan")
    tab.find(".finding").click()
    expect(tab.find(".changes")).to_contain_text("Step 44 was not sampled")
    assert tab.find(".change").count() and not tab.find(".origin").count()
    for run, step, origins in (
        ("healthy", 2, []),
        ("healthy", 10, []),
        ("nan", 50, []),
        ("qkv", 6, ["body.h.7.attn.qkv"]),
    ):
        tab = show(run, step=step, changes="true")
        expect(tab.find(".changes")).to_contain_text("before it")
        assert tab.find(".origin code").all_text_contents() == origins


def test_a_resumed_loss_keeps_its_spikes_or_says_that_it_may_not(show, board):
    curve = board.ask("overview", run="resumed", tag="overview/loss", **{"from": 0, "to": 5000})
    assert [step for step, loss in zip(curve["steps"], curve["values"]) if loss > 1] == list(SPIKES)
    tab = show("resumed")
    expect(tab.find(".strip .range")).to_have_text("1 to 13.7")
    expect(tab.find(".strip .note, .caveats p")).to_have_count(0)
    tab = show("remote resumed")
    expect(tab.find(".strip .note")).to_contain_text("a spike may be missing")
    expect(tab.find(".caveats")).to_contain_text("an outlier may be missing")
    expect(tab.find(".checked")).to_contain_text("at least")


def test_a_zoom_shows_every_sample_or_says_that_it_cannot(show):
    tab = show("long", relative="true")
    expect(tab.find(".caveats")).to_contain_text("Zoom in to fewer steps")
    zoom(tab, OUTLIER - 10, OUTLIER + 10)
    expect(tab.find(".caveats p")).to_have_count(0)
    assert [tab.tooltip(1, column, 2, 21)[1] for column in range(21)] == [
        f"step {OUTLIER + at}" for at in range(-10, 11)
    ]
    assert tab.tooltip(1, 10, 2, 21)[2] == "500 (×500)" and tab.tooltip(0, 0, 2, 21)[2] == "1.5 (×1.5)"
    tab.point("click", 1, 10, 2, 21)
    expect(tab.find(".detail figcaption")).to_have_text([f"Histogramstep {OUTLIER}", "Over time", "Activation std500"])
    tab.page.keyboard.press("Enter")
    expect(tab.find(".origin code")).to_have_text("b")

    tab = show("long")
    tab.find(".finding").click()
    expect(tab.find(".cursor")).to_be_visible()
    expect(tab.find(".reading")).to_have_text("500")

    tab = show("remote long", **{"from": OUTLIER - 10, "to": OUTLIER + 10})
    expect(tab.find(".caveats")).to_contain_text("an outlier may be missing here. hooklog report reads them all")


@one_loader
def test_folded_rows_are_calm_and_name_the_first_layer_that_is_far_off(show):
    tab = show("healthy")
    fold(tab, 2)
    expect(tab.find(".label.folded")).to_have_count(24)
    assert {tab.tooltip(1 + block, column, 27, 6)[0] for block in (0, 9) for column in range(6)} == {
        "body.h.0",
        "body.h.9",
    }
    for metric in ("activation_std", "activation_max", "grad_output_norm", "grad_norm"):
        tab.choose("Metric", metric)
        expect(tab.find(".label.odd")).to_have_count(0)
    tab = show("qkv")
    fold(tab, 2)
    expect(tab.find(".label.odd")).to_have_text(re.compile(r"^body.h.7attn.qkv ×1\d\d$"))
    assert [tab.tooltip(8, column, 27, 6)[0] for column in range(6)] == ["body.h.7"] * 3 + ["body.h.7.attn.qkv"] * 3
    tab.choose("Metric", "grad_output_norm")
    expect(tab.find(".label.odd .name")).to_have_text(["body.h.7"])


@one_loader
def test_layers_without_kin_do_not_fold(show):
    tab = show("gan")
    expect(tab.find(".label")).not_to_have_count(0)
    assert not [
        title for title in tab.find(".bracket").evaluate_all("all => all.map(one => one.title)") if "." not in title
    ]
    tab = show("nan")
    expect(tab.frame.get_by_role("button", name="Fold", exact=True)).to_have_attribute("aria-disabled", "true")


@one_loader
def test_a_collapsed_router_opens_on_its_load_with_a_bar_for_each_expert(show):
    tab = show("router")
    tab.find(".finding", has_text="router collapse").click()
    expect(tab.find(".finding[aria-current=true] code")).to_have_text("gate")
    expect(tab.find("#metric")).to_have_value("router_idle_experts")
    tab.expect_selected("model", 10)
    expect(tab.find(".remark")).to_be_hidden()
    expect(tab.find(".picker select")).to_have_value("router_load/model")
    for run, shares in (("router", [0, 0, 0, 1, 15 / 85, 0]), ("one expert", [0, 0, 0, 1, 0, 0])):
        tab = show(run, metric="router_max_load", name="model", step=10)
        chart = tab.frame.get_by_role("img", name="Histogram", exact=True)
        expect(chart).to_contain_text("85%" if run == "router" else "100%")
        *tops, base = map(float, re.findall(r"V([\d.]+)", chart.locator(".bars").get_attribute("d")))
        assert [(base - top) / (base - min(tops)) for top in tops] == pytest.approx(shares, abs=0.01)


@one_loader
def test_a_stalled_run_opens_on_its_learning_rate(show):
    tab = show("stalled")
    tab.find(".finding", has_text="stalled").click()
    expect(tab.find(".corner select")).to_have_value("learning_rate")
    expect(tab.find(".strip .range")).to_have_text("0 to 0.002")
    expect(tab.find(".changes")).to_be_hidden()


@one_loader
def test_all_findings_are_counted_and_the_open_one_is_whole_in_sight(show):
    tab = show("findings")
    expect(tab.find(".count")).to_have_text("4 findings")
    for index in range(4):
        expect(tab.find(".finding").nth(index)).to_be_in_viewport(ratio=1)
        tab.find(".finding").nth(index).click()
        expect(tab.find(".verdict")).to_have_text(re.compile(f"Try remedy {index}.$"))
        expect(tab.find(".verdict")).to_be_in_viewport(ratio=1)
        expect(tab.find(".finding[aria-current=true] .step")).to_have_text([f"step {10 * index}"])


@one_loader
def test_a_run_without_findings_is_not_called_healthy(show):
    expect(show("healthy").find(".checked")).to_contain_text(
        "No findings. That is from 6 samples of 11 steps. Not checked: routing"
    )
    expect(show("gan").find(".checked")).to_have_text(re.compile("^Nothing was looked for, since diagnose was off"))


@one_loader
def test_the_side_panel_says_what_the_loss_was_given(show):
    expect(show("batch").find(".about dd").last).to_have_text(TARGETS)


@one_loader
def test_an_attention_has_no_false_shape_and_a_share_is_typed_in_percent(show):
    tab = show("healthy", metric="attention_entropy", name="body.h.0.attn", step=0)
    expect(tab.find(".detail dd")).to_have_text(["SelfAttention"])
    tab = show("every 50", metric="dead_units")
    tab.frame.get_by_label("Highest colour").fill("60")
    tab.page.keyboard.press("Enter")
    expect(tab.find(".ramp span").last).to_have_text("60%")
    tab.page.reload()
    expect(tab.frame.get_by_label("Highest colour")).to_have_value("60")


@one_loader
def test_two_unlike_runs_are_compared_honestly(show):
    tab = show("every 50", other="every 64", difference="true")
    expect(tab.find(".caveats")).to_contain_text("share only 1 of their 30 and 24 sampled steps")

    tab = show(f"{LONG_NAME}1", other=f"{LONG_NAME}2")
    ticks = [
        (int(tick.text_content()), tick.evaluate("tick => parseFloat(tick.style.left)"))
        for tick in tab.find(".axis").first.locator("span").all()
    ]
    slopes = [(right[1] - left[1]) / (right[0] - left[0]) for left, right in pairwise(ticks)]
    assert len(slopes) > 1 and slopes == pytest.approx([slopes[0]] * len(slopes), rel=0.01)
    assert sum(cell is not None for cell in tab.cells(2, 20)[0]) == 1  # 50 of 1,000 steps
    for shown in (tab.find(".panel h3"), tab.find("#run option:checked, #other option:checked")):
        expect(shown).to_have_text(["…batch=64_seed=1", "…batch=64_seed=2"])


@one_loader
def test_the_clip_outlasts_a_zoom_and_the_side_panel_follows_it(show):
    tab = show("every 50", clip="true", name="b", step=500)
    expect(tab.find(".ramp span").last).to_have_text("≥2")
    zoom(tab, 500, 500)
    expect(tab.find(".axis span")).to_have_text(["500"])
    expect(tab.find(".ramp span").last).to_have_text("≥2")
    zoom(tab, 400, 600)
    for name in ("Activation std", "Histogram over time"):
        steps = tab.frame.get_by_role("img", name=name).locator("text:not([x='39'])")
        expect(steps.first).to_have_text("400")
        expect(steps.last).to_have_text("600")


@one_loader
def test_folds_outlast_a_visit_to_another_tab(page, board):
    tab = Tab(page, board, inside_tensorboard=True)
    tab.choose("Run", "qkv")
    fold(tab, 2)
    expect(tab.find(".label.folded")).to_have_count(24)
    for name in ("Text", "Layers"):
        page.get_by_role("tab", name=name).click()
        page.wait_for_url(re.compile("#text" if name == "Text" else "#hooklog"))
    page.reload()
    expect(tab.find(".label.folded")).to_have_count(24)


@one_loader
def test_a_filter_gets_what_was_meant(show):
    tab = show("stale")
    attention = ["body.h.0.attn.qkv", "body.h.0.attn.out"]
    for pattern, meant, rows in [
        ("*attn*", "**.*attn*", attention),
        ("h.*.attn", "**.h.*.attn", attention),
        ("type:GPT2Attention", "**.attn", attention),
        ("*ATTN*qkv", "re:(?i)ATTN.*qkv", attention[:1]),
        ("type:gelu", "type:GELU", ["body.h.0.mlp.1"]),
    ]:
        tab.find("#filter").fill(pattern)
        expect(tab.find(".caveats")).to_contain_text(f"These rows match {meant}")
        tab.expect_rows(rows)
    recorded = show("healthy", filter="type:SelfAttention")
    assert [recorded.tooltip(row, 0, 48, 6)[0] for row in (0, 47)] == ["body.h.0.attn.qkv", "body.h.23.attn.out"]
    expect(recorded.find(".caveats p")).to_have_count(0)
    tab.find("#filter").fill("type:Decoder")
    expect(tab.find(".map .notice")).to_contain_text("recorded layers alone: Linear, LayerNorm")


@one_loader
def test_a_gan_with_a_copy_has_two_flows_whose_labels_stand_clear(show):
    tab = show("gan")
    expect(tab.find(".network h3")).to_have_text(["gen", "disc"])
    boxes = tab.find(".network text").evaluate_all("all => all.map(one => one.getBoundingClientRect().toJSON())")
    for one, other in combinations(boxes, 2):
        assert any(
            a[far] <= b[near]
            for a, b in ((one, other), (other, one))
            for far, near in (("right", "left"), ("bottom", "top"))
        )


@one_loader
def test_the_flight_view_shows_the_gap_between_two_incidents(show):
    tab = show("incidents")
    expect(tab.find(".gap")).to_have_text(["486 steps not shown"])
    assert [cell is None for cell in tab.cells(1, 9)[0]] == [False] * 4 + [True] + [False] * 4


@one_loader
def test_a_refresh_leaves_the_focus_where_it_is(page, board, show):
    page.clock.install()
    tab = show("findings", step=40, changes="true")
    file = Handmade(board.log_dir / "findings", version=None)
    file.step(50, {"activation_std/a": 9, "activation_std/b": 2})
    wait_until(lambda: page.clock.fast_forward(6000) or tab.find(".axis span").count() == 6, "the new step")
    tab = show("findings", step=50, changes="true")
    for count, control in enumerate([tab.find(".finding").nth(1), tab.find(".change").first], 5):
        control.focus()
        control.evaluate("control => control.classList.add('old')")
        file.finding("saturation", f"layer{count}", 50)
        wait_until(lambda: page.clock.fast_forward(6000) or not tab.find(".old").count(), "the refresh")
        expect(control).to_be_focused()
        expect(tab.find(".finding").nth(count - 1)).to_be_in_viewport(ratio=0.9)
