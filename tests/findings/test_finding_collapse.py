"""Attention and routers that collapse in real training, their mended twins, and models that were always sharp."""

import pytest
import torch
from planting import digits
from support import here, on_each_device
from torch import nn
from torch.nn import functional as F

import hooklog

pytestmark = on_each_device


def findings(folder, model, rate, steps, penalty=lambda: 0, **options):
    images, labels = digits(here())
    optimizer = torch.optim.Adam(model.parameters(), rate, betas=(0.9, 0.95))
    with hooklog.watch(model, folder, record=["attention", "routing"], every=25, strict=True, **options) as watcher:
        for rows in torch.randint(len(images), (steps, 64)):
            optimizer.zero_grad()
            (F.cross_entropy(model(images[rows]), labels[rows]) + penalty()).backward()
            optimizer.step()
    return watcher.findings


class RowAttention(nn.Module):
    def __init__(self, has_qk_norm):
        super().__init__()
        self.qkv, self.norm = (
            nn.Linear(32, 96),
            nn.RMSNorm(16, elementwise_affine=False) if has_qk_norm else nn.Identity(),
        )

    def forward(self, x):
        query, key, value = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return x + F.scaled_dot_product_attention(self.norm(query), self.norm(key), value).transpose(1, 2).flatten(2)


def transformer(has_qk_norm=False):
    blocks = [layer for _ in range(2) for layer in (nn.LayerNorm(32), RowAttention(has_qk_norm))]
    return nn.Sequential(nn.Unflatten(1, (8, 8)), nn.Linear(8, 32), *blocks, nn.Flatten(), nn.Linear(256, 10))


@pytest.mark.slow
def test_growing_logits_are_one_finding_and_qk_norm_mends_them(tmp_path):
    (finding,) = findings(tmp_path / "sick", transformer(), 0.2, 101)
    assert (finding.kind, finding.layer) == ("attention_collapse", "3") and "QK norm" in finding.message
    assert not findings(tmp_path / "mended", transformer(has_qk_norm=True), 0.2, 101)
    assert not findings(tmp_path / "lenient", transformer(), 0.2, 51, diagnose={"attention_logit": 1e9})


def test_attention_that_was_always_sharp_is_no_finding(folder):
    model = transformer()
    model[3].qkv.weight.data[:64] *= 40
    assert not findings(folder, model, 1e-3, 76)
    assert min(hooklog.read(folder).scalars("attention_max_logit/3").values()) > 1000


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.gate, self.experts = nn.Linear(64, 16), nn.Linear(16, 8), nn.Linear(16, 80)

    def forward(self, x):
        x = self.stem(x).relu()
        shares = self.gate(x).softmax(-1)
        chosen = F.one_hot(shares.argmax(-1), 8)
        self.imbalance = 8 * chosen.float().mean(0) @ shares.mean(0)
        return ((chosen * shares)[..., None] * self.experts(x).view(-1, 8, 10)).sum(1)


@pytest.mark.parametrize("is_root", [False, True])
def test_a_router_with_no_balancing_collapses(tmp_path, is_root):
    sick, mended = Mixture(), Mixture()
    (finding,) = findings(tmp_path / "sick", sick if is_root else nn.Sequential(sick), 0.01, 126)
    assert (finding.kind, finding.layer) == ("router_collapse", "gate" if is_root else "0")
    assert finding.step <= 50 and "load-balancing" in finding.message
    assert not findings(tmp_path / "mended", mended, 0.01, 126, lambda: mended.imbalance)


def test_a_router_that_was_always_selective_is_no_finding(folder):
    model = Mixture()
    model.gate.bias.data[2:] -= 20
    assert not findings(folder, model, 1e-4, 101)
    assert min(hooklog.read(folder).scalars("router_idle_experts/model").values()) >= 0.75
