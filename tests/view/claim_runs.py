"""Runs on which the Layers tab could easily state a guess as a fact."""

import copy

import torch
from handmade import Handmade
from question_runs import write_batch
from resuming import Training
from torch import nn
from torch.nn import functional as F
from transformer import at, scale_qkv, train_gpt

import hooklog

OUTLIER, SPIKES = 1510, range(100, 4000, 300)
LONG_NAME = "2026-12-01_language-model_baseline_lr=0.0003_batch=64_seed="


def write_long_run(folder):
    file = Handmade(folder, ["a", "b"])
    for step in range(3000):
        values = {"activation_std/a": 1 + step / 3000, "activation_std/b": 500 if step == OUTLIER else 1}
        file.step(step, values | {"activations/b": ([0, 1], [4])})
    file.finding("exploding_activation", "b", OUTLIER)
    return file


def write_resumed_run(folder):
    """It stops soon after the resume, so that TensorBoard's places for its points stay part empty."""
    for number, steps in enumerate((range(5000), range(4000, 4020))):
        file = Handmade(folder, number=number, version=None)
        file.document("format", {"version": 1, "prefix": ""}, steps[0])
        file.layers(["a"], step=steps[0])
        for step in steps:
            loss = 10 + step / 1000 if step in SPIKES else 1
            file.step(step, {"overview/loss": loss} | ({} if step % 4 else {"activation_std/a": 1}))
    return file


class Mixture(nn.Module):
    """Its own `forward` chooses. From step 5 on, expert 3 of 6 takes `share` of the tokens and expert 4 the rest."""

    def __init__(self, share):
        super().__init__()
        self.gate, self.experts = nn.Linear(8, 6), nn.ModuleList(nn.Linear(8, 8) for _ in range(6))
        self.favoured = 50 * F.one_hot(3 + (torch.arange(100) >= 100 * share).long(), 6)

    def forward(self, x, step):
        weights, chosen = (self.gate(x) + self.favoured * (step >= 5)).softmax(-1).topk(1)
        gates = x.new_zeros(len(x), 6).scatter(1, chosen, weights)
        return sum(gates[:, index, None] * expert(x) for index, expert in enumerate(self.experts))


def train_mixture(folder, share):
    torch.manual_seed(0)
    model = Mixture(share)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    with hooklog.watch(model, folder, every=10, record=["activations", "routing"]):
        for step in range(61):
            optimizer.zero_grad()
            model(torch.randn(100, 8), step).square().mean().backward()
            optimizer.step()


def train_gan_with_a_copy(folder):
    torch.manual_seed(0)
    name = "a_block_with_quite_a_long_name"
    gen, disc = (nn.ModuleDict({name: nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth)))}) for depth in (6, 3))
    gan = nn.ModuleDict({"gen": gen, "disc": disc, "ema": copy.deepcopy(gen)})
    optimizers = [torch.optim.SGD(network.parameters(), lr=0.01) for network in (gen, disc)]
    with hooklog.watch(gan, folder, every=1, diagnose=False):
        for _ in range(2):
            gan.zero_grad()
            disc[name](gen[name](torch.randn(8, 4))).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()


def write_steady(folder, steps, outlier=None):
    file = Handmade(folder, ["a", "b"])
    for step in steps:
        values = {"activation_std/a": 1 + step / 1e4, "activation_std/b": 1e6 if step == outlier else 2}
        file.step(step, values | {"dead_units/a": 0.3, "activations/b": ([0, 1], [4]), "overview/loss": 1})
    return file


def write_findings(folder):
    file = write_steady(folder, range(0, 50, 10))
    for step, (kind, layer) in enumerate(
        [("saturation", "a"), ("input_scale", "input"), ("loss_spike", "loss"), ("optimizer_reset", "model")]
    ):
        file.finding(kind, layer, 10 * step, f"{'Here is the evidence. ' * 12}Try remedy {step}.")
    return file


def write_incidents(folder):
    file = Handmade(folder, ["a"])
    for step in (*range(10, 14), *range(500, 504)):
        file.step(step, {"flight_activation_norm/a": 1})
    return file


def write_thinned_runs(root):
    files = [
        write(root / f"{place}{name}")
        for place in ("", "remote ")
        for name, write in (("long", write_long_run), ("resumed", write_resumed_run))
    ]
    for file in files:
        file.step(0, {"done": 1})
    return files


def write_runs(root):
    """Each run ends with the tag `done`."""

    def stop_the_rate(job):
        job.optimizer.param_groups[0]["lr"] = 0

    train_gpt(root / "healthy", 11, 24, record=["activations", "gradients", "attention"])
    train_gpt(root / "qkv", 11, 24, at(6, scale_qkv(7)))
    train_gpt(root / "stale", 7, 1, at(0, lambda job: setattr(job, "clears", False)))
    train_gpt(root / "stalled", 141, 1, at(10, stop_the_rate), every=20)
    Training(root / "nan", every=10).until(51, nan_at=44).close()
    train_mixture(root / "router", 0.85)
    train_mixture(root / "one expert", 1)
    train_gan_with_a_copy(root / "gan")
    files = [Handmade(folder, version=None, name="z.tfevents") for folder in root.iterdir()]
    write_batch(batch := Handmade(root / "batch", ["fc"]))
    files += [
        write_steady(root / "every 50", range(0, 1500, 50), outlier=500),
        write_steady(root / "every 64", range(0, 1500, 64)),
        write_steady(root / f"{LONG_NAME}1", range(0, 50, 2)),
        write_steady(root / f"{LONG_NAME}2", range(0, 1001, 50)),
        write_findings(root / "findings"),
        batch,
        write_incidents(root / "incidents"),
    ]
    for file in files:
        file.step(0, {"done": 1})
    return files
