"""Attention in pretrained models, which this downloads: how close drawn queries come, and that nothing is found.

usage: python -m benchmarks.attention
"""

import pydoc_data.topics
import tempfile
from unittest import mock

import numpy as np
import torch
import transformers as hf

import hooklog
from hooklog.attention import head_figures as attention

TEXT = " ".join(pydoc_data.topics.topics["execmodel"].split())
MODELS = {
    "distilbert/distilgpt2": (hf.AutoModelForCausalLM, 1024),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (hf.AutoModelForCausalLM, 512),
    "google-bert/bert-base-uncased": (hf.AutoModelForMaskedLM, 512),
    "google-t5/t5-small": (hf.AutoModelForSeq2SeqLM, 512),
}


def figures(run, metric):
    named = (tag for tag in (f"{metric}/{layer}" for layer in run.layers) if tag in run.tags)
    return np.array([list(run.scalars(tag).values()) for tag in named])


def captured(model, tokens, rows=attention.ROWS):
    """Each layer's greatest logit and entropy."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(attention, "ROWS", rows):
        watcher = hooklog.watch(model, folder, record="attention", strict=True)
        with watcher, watcher.capture("val"), torch.no_grad():
            model(tokens, labels=tokens)
        return [figures(hooklog.read(folder), f"val_attention_{name}")[:, 0] for name in ("max_logit", "entropy")]


def fine_tuned(model, tokens):
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4, fused=True)
    with tempfile.TemporaryDirectory() as folder:
        with hooklog.watch(model, folder, record="attention", every=1, strict=True) as watcher:
            for batch in tokens[:, :384].split(48, 1):
                model(batch, labels=batch).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        return [finding.kind for finding in watcher.findings], hooklog.read(folder)


def entropies_of_own_weights(name, tokens):
    model = hf.AutoModel.from_pretrained(name, attn_implementation="eager", dtype=torch.float32)
    model = model.encoder if model.config.is_encoder_decoder else model
    with torch.no_grad():
        weights = model(tokens, output_attentions=True).attentions
    return np.array([torch.special.entr(own.double()).sum(-1).mean().item() for own in weights])


print("| model | tokens | max logit | drawn ÷ true: median, least | entropy off by | ", end="")
print("at 64 tokens, by | least head's entropy | findings |\n" + "| --- " * 8 + "|")
for name, (kind, length) in MODELS.items():
    torch.manual_seed(0)
    model = kind.from_pretrained(name, dtype=torch.float32)
    tokens = hf.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[:, :length]
    (peaks, entropies), (true_peaks, true_entropies) = captured(model, tokens), captured(model, tokens, length)
    own, ratios = entropies_of_own_weights(name, tokens[:, :64]), peaks / true_peaks
    short = np.abs(captured(model, tokens[:, :64])[1][: len(own)] - own).max()
    found, run = fine_tuned(model, tokens)
    print(
        f"| {name} | {tokens.shape[1]} | {true_peaks.max():.0f} | {np.median(ratios):.2f}, {ratios.min():.2f} "
        f"| {np.abs(entropies - true_entropies).max():.2f} | {short:.0e} "
        f"| {figures(run, 'attention_min_head_entropy').min():.4f} | {found or 'none'} |",
        flush=True,
    )
