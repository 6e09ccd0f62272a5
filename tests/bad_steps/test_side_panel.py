"""The Layers tab's side panel, as the one-file report holds it."""

import sys
from pathlib import Path

import pytest
from planted import STEP, Job, with_huge_inputs, with_nans
from playwright.sync_api import expect
from support import TESTS

sys.path.append(str(TESTS / "view"))
from serving import chromium


@pytest.mark.slow
def test_the_side_panel_lists_each_bad_step(folder):
    run = Job().watched(folder, {STEP: with_huge_inputs, STEP + 3: with_nans}, every=3, stop_on_bad_step=True)
    Path("page.html").write_text(run.to_html(), encoding="utf-8")
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1300, "height": 900})
        page.goto(Path("page.html").resolve().as_uri())
        panel = page.get_by_label("Bad steps")
        for kept in run.bad_steps:
            order = ", ".join(map(str, kept.examples))
            expect(panel).to_contain_text(f"{kept.message} Worst first: {order}. bad_steps/step-{kept.step}.pt")
        panel.get_by_role("button").last.click()
        expect(page.locator(".changes h2")).to_contain_text(f"step {STEP + 3}")
