"""Fine-tune pretrained distilgpt2 in bf16 under each path, and compare their event files. It downloads the model.

usage: python -m benchmarks.gpu.fine_tune FOLDER. With no GPU, Triton's interpreter runs the kernel.
"""

import os
import sys
import warnings
from pathlib import Path

import numpy as np
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
os.environ["TRITON_INTERPRET"] = str(int(DEVICE == "cpu"))  # before anything imports Triton

import transformers  # noqa: E402

import hooklog  # noqa: E402

NAME, STEPS, EVERY, BATCH = "distilbert/distilgpt2", 9, 4, (2, 32)


def fine_tune(path, folder):
    os.environ["HOOKLOG_KERNELS"] = path
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME).to(DEVICE).train()
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids[0].to(DEVICE)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 5e-5, fused=True), []
    with hooklog.watch(model, folder / path, every=EVERY, strict=True):
        for _ in range(STEPS):
            starts = torch.randint(len(tokens) - BATCH[1], BATCH[:1])
            batch = torch.stack([tokens[start : start + BATCH[1]] for start in starts])
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = model(batch, labels=batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    print(f"{path}: loss {losses[0]:.4f} to {losses[-1]:.4f}")
    return hooklog.read(folder / path)


def difference(tag, kernel, plain):
    """Relative. A mean may lie at 0, so it is held to the spread."""
    found, wanted = kernel.scalars(tag), plain.scalars(tag)
    assert list(found) == list(wanted), f"{tag} has other steps"
    sizes = plain.scalars(tag.replace("activation_mean/", "activation_std/"))
    return max(abs(found[step] - wanted[step]) / (abs(sizes[step]) or 1) for step in wanted)


def main(folder):
    warnings.filterwarnings("error", ".*Triton kernel is not used", hooklog.HookLogWarning)
    kernel, plain = (fine_tune(path, Path(folder)) for path in ("triton", "torch"))
    assert kernel.tags == plain.tags
    worst = {}
    for tag in plain.tags:
        metric = tag.partition("/")[0]
        if metric == "activations":
            pairs = zip(kernel.histograms(tag).values(), plain.histograms(tag).values(), strict=True)
            own = max(
                np.abs(shares(found, wanted.edges) - shares(wanted, wanted.edges)).max() for found, wanted in pairs
            )
        else:
            own = difference(tag, kernel, plain)
        worst[metric] = max(own, worst.get(metric, 0))
    print(f"{len(plain.tags)} tags at steps {plain.steps}. The greatest difference in each metric:")
    print(*(f"{metric:20} {value:.1e}" for metric, value in worst.items()), sep="\n")
    print(f"To see both in the Layers tab: tensorboard --logdir {folder}")


def shares(histogram, edges):
    return np.interp(edges, histogram.edges, np.cumsum([0, *histogram.counts]) / sum(histogram.counts))


main(*sys.argv[1:])
