"""Attention and routing in the Layers tab."""

import pytest
import torch
from playwright.sync_api import expect
from probes.insides import Block, record
from serving import tensorboard
from tab_driver import Tab
from torch import nn


@pytest.mark.slow
def test_each_block_has_a_row_and_a_router_its_histogram(page, tmp_path):
    model = nn.Sequential(*(Block() for _ in range(11)))
    record(tmp_path / "run", model, lambda: model(torch.randn(4, 12, 16)), steps=3)
    with tensorboard(tmp_path) as board:
        board.wait_for("run", "router_entropy/10.moe")
        tab = Tab(page, board)
        for metric, part in (("attention_max_logit", "attn"), ("router_max_load", "moe")):
            tab.choose("Metric", metric)
            tab.expect_rows([f"{block}.{part}" for block in range(11)])
            assert all(all(row) for row in tab.cells(11, 3))
        tab.point("click", 2, 1, 11, 3)
        tab.expect_selected("2.moe", 1)
        expect(tab.find(".detail")).to_contain_text("Load by expert")
