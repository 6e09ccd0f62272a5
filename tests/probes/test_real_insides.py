"""Models from transformers, against the attention weights and router logits that they give themselves."""

import copy

import pytest
import torch
import transformers as hf
from insides import check, entropy, record, routing_figures
from support import on_each_device

pytestmark = pytest.mark.slow
HAS_EXPERT_KERNELS = int(hf.__version__.split(".")[0]) >= 5
"""Before that, each mixture loops over its experts in its own way."""

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 32}
TEXT = {**SMALL, "vocab_size": 50, "initializer_range": 0.3, "pad_token_id": 0}
DECODER = {**TEXT, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4, "vocab_size": 50, "dropout_rate": 0}
MIXTURE = {**DECODER, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}

ATTENDING = {
    "gpt2": ({**TEXT, "attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}, "h.{}.attn"),
    "llama": (DECODER, "layers.{}.self_attn"),
    "mistral": ({**DECODER, "sliding_window": 4}, "layers.{}.self_attn"),
    "mixtral": (DECODER, "layers.{}.self_attn"),
    "bert": ({**TEXT, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}, "encoder.layer.{}.attention.self"),
    "vit": ({**SMALL, "image_size": 12, "patch_size": 4, "initializer_range": 0.3}, None),
    "t5": (T5, "encoder.block.{}.layer.0.SelfAttention"),
}


def build(kind, options, **how):
    return hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **options), **how).train()


def batch(kind):
    if kind == "vit":
        return {"pixel_values": torch.randn(2, 3, 12, 12)}
    tokens = {
        "input_ids": torch.randint(3, 50, (2, 10)),
        "attention_mask": (torch.arange(10) < torch.tensor([[10], [6]])),
    }
    return tokens | ({"decoder_input_ids": torch.randint(50, (2, 7))} if kind == "t5" else {})


def own_figures(model, inputs, monkeypatch):
    """By the module that ran each softmax. The entropy is that of the weights which the model returns."""
    eager, running, peaks, softmax = copy.deepcopy(model), [], {}, torch.nn.functional.softmax
    for part in eager.modules():
        if isinstance(part, hf.PreTrainedModel):
            part.set_attn_implementation("eager")
    for name, module in eager.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: running.append(name))
        module.register_forward_hook(lambda *_: (running.pop(), None)[1])

    def noting(logits, *others, **options):
        if logits.dim() == 4:
            peaks[running[-1]] = logits.amax(-1).detach()
        return softmax(logits, *others, **options)

    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "softmax", noting)
        output = eager(**inputs, output_attentions=True)
    decoded = zip(output.get("decoder_attentions", ()), output.get("cross_attentions", ()))
    weights = [*(output.get("attentions") or output.encoder_attentions), *(own for pair in decoded for own in pair)]
    figures = {}
    for (name, peak), own in zip(peaks.items(), weights, strict=True):
        entropies = entropy(own.detach()).masked_fill(peak < -1e30, torch.nan).transpose(0, 1).flatten(1)
        figures[name] = {
            "attention_max_logit": peak.max().item(),
            "attention_entropy": entropies.nanmean().item(),
            "attention_min_head_entropy": entropies.nanmean(1).min().item(),
        }
    return figures


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ATTENDING)
@on_each_device
def test_attention(folder, monkeypatch, kind, implementation):
    options, pattern = ATTENDING[kind]
    try:
        model, inputs = build(kind, options, attn_implementation=implementation), batch(kind)
    except ValueError:
        pytest.skip(f"this release of transformers has no {implementation} for {kind}")
    logged, expected = record(folder, model, lambda: model(**inputs)[0]), own_figures(model, inputs, monkeypatch)
    assert logged.names("attention_entropy") == set(expected) and len(expected) == (6 if kind == "t5" else 2)
    assert pattern is None or pattern.format(1) in expected
    assert bool(logged.names("router_load")) == (kind == "mixtral")
    for name, figures in expected.items():
        check(logged, name, figures)


MIXTURES = {
    "mixtral": {**DECODER, "num_local_experts": 8},
    "qwen3_moe": {**MIXTURE, "num_experts": 16, "head_dim": 8},
    "gpt_oss": {**MIXTURE, "num_local_experts": 8, "head_dim": 8},
}


@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"] if HAS_EXPERT_KERNELS else [None])
@pytest.mark.parametrize("kind", MIXTURES)
def test_routing(folder, kind, experts):
    if kind == "gpt_oss" and not experts:
        pytest.skip("what this release of transformers calls its router's logits are the weights after top-k")
    model, inputs = build(kind, MIXTURES[kind], **{"experts_implementation": experts} if experts else {}), batch(kind)
    logged = record(folder, model, lambda: model(**inputs)[0])
    names = sorted(logged.names("router_load"))
    mixture = "block_sparse_moe" if kind == "mixtral" and not experts else "mlp"
    assert [name.split(".")[:3] for name in names] == [["layers", "0", mixture], ["layers", "1", mixture]]
    for name, logits in zip(names, model(**inputs, output_router_logits=True).router_logits, strict=True):
        check(logged, name, routing_figures(logits.softmax(-1), logits.topk(2).indices))


def test_choosing_a_group_first_is_not_counted(folder):
    options = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
    model, given = build("deepseek_v3", MIXTURE | LATENT | options | {"num_key_value_heads": 4}), []
    mixture, inputs = model.layers[1].mlp, batch("deepseek_v3")
    if HAS_EXPERT_KERNELS:
        mixture.experts.register_forward_pre_hook(lambda _, args: given.append(args[1]))
    else:
        mixture.gate.register_forward_hook(lambda _, args, output: given.append(output[0]))
    logged = record(folder, model, lambda: model(**inputs)[0])
    (name,) = logged.names("router_load")
    assert list(logged[f"router_load/{name}"][0].bucket) == given[0].flatten().bincount(minlength=16).tolist()


@pytest.mark.skipif(not HAS_EXPERT_KERNELS, reason="a loop over the experts breaks the graph")
def test_a_compiled_mixtral_gives_the_same_figures(tmp_path):
    torch.compiler.reset()
    model, inputs = build("mixtral", MIXTURES["mixtral"], experts_implementation="batched_mm"), batch("mixtral")
    compiled = torch.compile(model, backend="aot_eager")
    found, wanted = (
        record(tmp_path / name, model, lambda run=run: run(**inputs, use_cache=False)[0])
        for name, run in (("compiled", compiled), ("eager", model))
    )
    assert found.scalars() == pytest.approx(wanted.scalars(), rel=1e-4) and len(found.names("router_load")) == 2
