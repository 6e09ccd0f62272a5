"""Attention's figures, against the whole matrix."""

import math

import pytest
import torch
from insides import Mixer, attention_figures, by_hand, check, entropy, record
from support import Logged, cpu_only, here, on_each_device, run_python, warns_once
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as fused

import hooklog

pytestmark = on_each_device


def causal():
    return torch.ones(12, 12, dtype=torch.bool).tril()


def window():
    return causal().triu(-2)


def padding():
    """The last sequence is empty, so all its rows are fully masked."""
    return (torch.arange(12) < torch.tensor([12, 5, 0])[:, None])[:, None, None]


def bias():
    return torch.linspace(-3, 3, 4 * 144).view(4, 12, 12)


def additive(allowed, low):
    return torch.zeros(allowed.shape).masked_fill(~allowed, low)


def joined_heads(query, key, value):
    query, key, value = (part.reshape(12, -1, 8) for part in (query, key, value))
    logits = torch.baddbmm(additive(causal(), -1e9), query, key.mT, alpha=8**-0.5)
    return torch.bmm(F.softmax(logits, dim=2), value).view(3, 4, -1, 8)


def shifted_einsum(query, key, value):
    logits = torch.einsum("bhid,bhjd->bhij", query * 8**-0.5, key)
    logits = (logits - logits.amax(-1, keepdim=True).detach()).masked_fill_(~window(), -math.inf)
    return torch.einsum("bhij,bhjd->bhid", nn.Softmax(-1)(logits).type_as(value), value)


WAYS = {
    "plain": (fused, {}),
    "causal": (lambda *qkv: fused(*qkv, is_causal=True), {"allowed": causal}),
    "scaled": (lambda q, k, v: fused(query=q, key=k, value=v, scale=30.0), {"scale": lambda: 30}),
    "window": (lambda *qkv: fused(*qkv, window()), {"allowed": window}),
    "padding": (lambda *qkv: fused(*qkv, attn_mask=padding()), {"allowed": padding}),
    "bias": (lambda *qkv: fused(*qkv, bias() + additive(padding(), -1e30)), {"allowed": padding, "bias": bias}),
    "by hand": (by_hand, {}),
    "by hand, padded": (lambda *qkv: by_hand(*qkv, additive(padding(), -1e4)), {"allowed": padding}),
    "joined heads": (joined_heads, {"allowed": causal}),
    "shifted einsum": (shifted_einsum, {"allowed": window}),
    "keys first": (lambda q, k, v: (k @ q.mT / 8**0.5).softmax(-2).mT @ v, {}),
}


@pytest.mark.parametrize("kind", WAYS)
def test_each_way_to_write_it(folder, kind):
    mix, truth = WAYS[kind]
    model, x = nn.Sequential(Mixer(mix)), torch.randn(3, 12, 16)
    logged = record(folder, model, lambda: model(x))
    assert logged.names("attention_entropy") == {"0"} and not logged.names("router_load")
    check(logged, "0", attention_figures(model[0].logits(x, **{name: make() for name, make in truth.items()})))


@pytest.mark.parametrize("values_at_once", [2**21, 400, 50])
@pytest.mark.parametrize("corner", ["upper", "lower"])
def test_grouped_keys_from_another_sequence(folder, monkeypatch, corner, values_at_once):
    monkeypatch.setattr("hooklog.attention.head_figures._VALUES", values_at_once)
    mask = {"is_causal": True} if corner == "upper" else {"attn_mask": causal_lower_right(5, 12)}
    model = Mixer(lambda *qkv: fused(*qkv, **mask, enable_gqa=True), heads=6, key_heads=2)
    x, context = torch.randn(3, 5, 16), torch.randn(3, 12, 16)
    expected = model.logits(x, context, causal()[:5] if corner == "upper" else causal()[7:])
    check(record(folder, model, lambda: model(x, context)), "model", attention_figures(expected))


@pytest.mark.parametrize("need_weights", [True, False])
def test_multihead_attention(folder, need_weights):
    model = nn.MultiheadAttention(16, 4, kdim=10, vdim=10, add_bias_kv=True).eval()
    x, context, ignored = 4 * torch.randn(5, 2, 16), torch.randn(12, 2, 10), ~padding()[:2, 0, 0]
    logged = record(folder, model, lambda: model(x, context, context, ignored, need_weights)[0])
    entropies = entropy(model(x, context, context, ignored, average_attn_weights=False)[1])
    query = F.linear(x, model.q_proj_weight).unflatten(-1, (4, 4))
    key = torch.cat([F.linear(context, model.k_proj_weight), model.bias_k.expand(1, 2, 16)]).unflatten(-1, (4, 4))
    logits = torch.einsum("ibhd,jbhd->bhij", query, key).masked_fill(F.pad(ignored, (0, 1))[:, None, None], -math.inf)
    expected = [logits.max().item() / 2, entropies.mean().item(), entropies.mean((0, 2)).min().item()]
    check(logged, "model", dict(zip(attention_figures(logits), expected)))


def test_micro_batches_of_other_lengths_pool_by_their_queries(folder):
    model, batches = Mixer(fused), [torch.randn(2, 64, 16), 3 * torch.randn(5, 7, 16)]
    logged = record(folder, model, lambda: sum(model(x).sum() for x in batches))
    check(logged, "model", attention_figures(*map(model.logits, batches)))


@pytest.mark.parametrize("mix", [fused, by_hand])
def test_a_long_sequence_gives_a_lower_bound(folder, mix):
    model, batches = Mixer(mix), [torch.randn(2, 700, 16), torch.randn(2, 30, 16)]
    logged = record(folder, model, lambda: sum(model(x).sum() for x in batches))
    expected = attention_figures(*map(model.logits, batches))
    assert 0.6 < logged["attention_max_logit/model"][0] / expected.pop("attention_max_logit") <= 1.0001
    check(logged, "model", expected, rel=0.03)


def test_autocast_does_not_round_the_figures(folder):
    model, x = Mixer(fused), torch.randn(3, 12, 16)
    with torch.autocast(here(), torch.bfloat16):
        logged, expected = record(folder, model, lambda: model(x)), attention_figures(model.logits(x))
    check(logged, "model", expected)


def test_what_only_looks_like_attention(folder):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.classes = nn.Linear(16, 16), nn.Parameter(torch.randn(5, 16))

        def forward(self, x):
            features = self.body(x)
            classifier, contrastive = (features @ self.classes.T).softmax(-1), (features @ features.mT).softmax(-1)
            soft_router = torch.einsum("bte,btd->bed", features.softmax(-1), x)
            return (classifier @ self.classes).sum() + contrastive.log().sum() + soft_router.sum()

    model = Heads()
    logged = record(folder, model, lambda: model(torch.randn(3, 12, 16)))
    assert not logged.names("attention_entropy")


def test_filters_apply_and_unrecorded_modules_keep_their_order(folder):
    model = nn.Sequential(*(nn.Sequential(Mixer(fused)) for _ in range(12)))
    record(folder, model, lambda: model(torch.randn(2, 4, 16)), include=r"re:^[1-9]\d*$", exclude="3")
    run, expected = hooklog.read(folder), [f"{index}.0" for index in range(1, 12) if index != 3]
    assert run.catalog.rows(run.catalog.metrics["attention_entropy"]) == expected


@torch.library.custom_op("elsewhere::flash_forward", mutates_args=())
def outside_kernel(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return fused(query, key, value, window().to(query.device)).contiguous()


outside_kernel.register_fake(lambda query, *_: query.new_empty(query.shape))


def flex(*parts):
    from torch.nn.attention.flex_attention import flex_attention

    return flex_attention(*parts, lambda score, _, __, i, j: torch.where((j <= i) & (j > i - 3), score, -math.inf))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("backend", [None, pytest.param("aot_eager", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kernel", [outside_kernel, pytest.param(flex, marks=pytest.mark.slow)], ids=["flash", "flex"])
@cpu_only("it compiles, and Dynamo cannot trace `unflatten` under a default device")
def test_a_kernel_that_cannot_be_seen_warns_until_it_is_handed_over(tmp_path, kernel, backend):
    def mix(*parts):
        if hands_over:
            hooklog.tap_attention(*parts[:2], window=3)
        return kernel(*(part.detach() for part in parts)) + parts[2]

    torch.compiler.reset()
    model, x, hands_over = nn.Sequential(Mixer(mix), Mixer(mix)), torch.randn(3, 12, 16), False
    run = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    with warns_once("the attention in 0 runs where hooklog cannot look"):
        assert not record(tmp_path / "unseen", model, lambda: run(x), steps=2).names("attention_entropy")
    hands_over = True
    logged = record(tmp_path / "handed", model, lambda: run(x))
    check(logged, "0", attention_figures(model[0].logits(x, allowed=window())))


@cpu_only("a default device turns the fused path off")
def test_a_frozen_encoder_keeps_its_fused_path_and_warns(folder):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 2)
    model = nn.Sequential(encoder.requires_grad_(False), nn.Linear(16, 2))
    encoder.eval()
    x, outputs = torch.randn(3, 12, 16), []
    with warns_once("the attention in 0.layers.0 runs"):
        record(folder, model, lambda: outputs.append(model(x)) or outputs[0])
    assert torch.equal(outputs[0], model(x))


@pytest.mark.slow
@cpu_only("the profiler follows the CPU's memory")
def test_scratch_memory_at_32768_tokens(folder):
    code = """
        import sys, torch, hooklog
        from torch.profiler import profile

        class Long(torch.nn.Module):
            def forward(self, query, key):
                hooklog.tap_attention(query, key, attn_mask=mask, window=4096)

        query, key = (torch.randn(1, 1, 32768, 128).bfloat16().expand(1, heads, -1, -1) for heads in (8, 2))
        model, mask = Long(), torch.zeros(32768).expand(1, 8, 32768, -1)
        with hooklog.watch(model, sys.argv[1], record="attention", manual_step=True, strict=True) as watcher:
            with profile(profile_memory=True) as seen:
                model(query, key)
            watcher.step()
        changes = [event for event in seen.profiler.kineto_results.events() if event.name() == "[memory]"]
        changes.sort(key=lambda event: event.start_ns())
        print(int(torch.tensor([event.nbytes() for event in changes]).cumsum(0).max()))
    """
    assert 8 * 2**20 < int(run_python(code, folder).stdout.split()[-1]) < 48 * 2**20
    assert 0 < Logged(folder)["attention_entropy/model"][0] < math.log(4096)
