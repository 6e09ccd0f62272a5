"""Runs that raise the questions which the report and the tab must answer."""

import math
import shutil

import torch
from handmade import Handmade
from resuming import Training
from torch import nn

import hooklog

BLOCKS = [
    "stem",
    *(f"blocks.{block}.{part}" for block in range(4) for part in ("attn.qkv", "attn.out", "norm")),
    "head",
]
SPIKE = 1234
TARGETS = "8 int64, from 0 to 1200, 25% ignored, the commonest of 1,201 classes is 7, in 50%"
# As a program, since TensorBoard's process must run it too.
ADD_A_ROW = """
from hooklog.schema import metrics
metrics.BY_NAME["wobble"] = metrics.Metric(
    "wobble", "Wobble", "layer", "magnitude", metrics.Phase.FORWARD, "wobbles", "How much the layer shakes.")
"""


def write_new_row(folder, last=50):
    file = Handmade(folder, ["stem", "attn", "head"])
    for step, value in enumerate([1, 1, last]):
        file.step(step, {"activation_std/stem": 2, "activation_std/head": 2, "wobble/attn": value})
    return file


def write_spike(folder):
    """Sampled every 100 steps, with a loss at each step, and the flight recorder's rows before the loss's spike."""
    file = Handmade(folder)
    layers = [{"name": name, "class": "LayerNorm" if "norm" in name else "Linear"} for name in BLOCKS]
    file.document("layers", {"prefix": "", "layers": layers, "parameters": []})
    for step in range(2000):
        file.step(step, {"overview/loss": 9 if step == SPIKE else 2 - step / 2000})
        if step % 100 == 0:
            values = {f"activation_std/{name}": 1 + step / 2000 for name in BLOCKS}
            values |= {"activation_std/head": 1e9 if step == 300 else 2}
            file.step(step, values | {"overview/grad_norm": 1, "overview/stepped_grad_norm": 0.5})
        if SPIKE - 5 <= step <= SPIKE:
            grown = {"blocks.1.attn.out": 20, "blocks.1.norm": 3, "head": 50} if step == SPIKE else {}
            file.step(step, {f"flight_activation_norm/{name}": grown.get(name, 1) for name in BLOCKS})
    file.step(700, {"overview/KL": 0.25})
    file.finding("a_new_kind", "loss", SPIKE)
    return file


def write_batch(file):
    inputs = {"of": "model", "name": "0", "shape": [8, 4], "dtype": "float32", "min": -2.5, "max": 3, "nonfinite": 3}
    targets = {"of": "cross_entropy", "name": "target", "shape": [8], "dtype": "int64", "min": 0, "max": 1200}
    targets |= {"commonest": 7, "commonest_share": 0.5, "classes": 1201}
    for step, ignored in ((0, 0), (5, 0.25)):
        tensors = [inputs | {"mean": 0.1, "std": 1.2}, targets | {"ignored": ignored}]
        file.document("batch", {"prefix": "", "step": step, "tensors": tensors}, step)
        file.step(step, {"activation_std/fc": 1})


def write_pair(root):
    """The second is sampled half as often, for twice as long, and its head grows from step 20."""
    for name, steps in (("short", range(0, 40, 10)), ("longer", range(0, 80, 20))):
        file = Handmade(root / name, ["stem", "head"])
        for step in steps:
            head = 8 if name == "longer" and step >= 20 else 2
            file.step(step, {"activation_std/stem": 1, "activation_std/head": head})
        yield file


def write_thinned(folder):
    file = Handmade(folder, ["a", "b"])
    for step in range(600):
        file.step(step, {"activation_std/a": 1, "activation_std/b": 1})
        if 100 <= step < 110:
            file.finding("saturation" if step % 2 else "a_new_kind", f"a:{step}" if step > 101 else "a", step)
    return file


def train_gan(folder, apart):
    """With a watcher for each network, or one for both."""
    torch.manual_seed(0)
    gan = nn.ModuleDict({"gen": nn.Sequential(), "disc": nn.Sequential()})
    for network, last in zip(gan.values(), (4, 1)):
        network.add_module("z_first", nn.Linear(4, 4))
        network.add_module("a_last", nn.Linear(4, last))
    optimizers = [torch.optim.SGD(network.parameters(), lr=0.01) for network in gan.values()]
    watched = gan.items() if apart else [("", gan)]
    watchers = [hooklog.watch(model, folder, prefix=prefix, every=2, diagnose=False) for prefix, model in watched]
    for _ in range(5):
        gan.zero_grad()
        gan.disc(gan.gen(torch.randn(8, 4))).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
    for watcher in watchers:
        watcher.close()


def write_runs(root):
    """Each run ends with the tag `done`. The last, `spike`, is the one that the tab opens."""
    Training(root / "flight", every=10, flight_recorder=4).until(30, nan_at=14).close()
    weight = Training(root / "flight in a layer", every=10, flight_recorder=4).until(13)
    weight.model[2].bias.data[0] = math.nan
    weight.until(30).close()
    rolled_back = Training(root / "rolled back", prefix="gen_", flight_recorder=2).until(4).save()
    rolled_back.until(12, nan_at=5).resume(new_watcher=False).until(10, nan_at=8).close()
    undone = Training(root / "one step undone", flight_recorder=2).until(4).save().until(5, nan_at=4)
    undone.resume().until(8).close()
    Training(root / "copied").until(10).close()
    (original,) = (root / "copied").iterdir()
    shutil.copy(original, f"{original}.bak")
    with open(f"{original}.bak", "r+b") as copy:
        copy.truncate(original.stat().st_size // 2)
    train_gan(root / "two watchers", apart=True)
    train_gan(root / "two optimizers", apart=False)
    files = [Handmade(folder, version=None, name="z.tfevents") for folder in root.iterdir()]

    own_tags = Handmade(root / "own tags", ["fc"], ["fc.weight"])
    for step in range(3):
        own_tags.step(step, {"activation_std/fc": 1, "grad_norm/fc.weight": 1})
        for tag in ("grad_norm/total", "loss_weights/kl", "train/loss"):
            own_tags.step(step, {tag: math.e})
    doomed = Handmade(root / "doomed", ["fc"])
    doomed.step(0, {"activation_std/fc": 1})
    files += [
        own_tags,
        doomed,
        write_new_row(root / "new row"),
        *write_pair(root),
        write_thinned(root / "remote thinned"),
        write_spike(root / "spike"),
    ]
    for file in files:
        file.step(0, {"done": 1})
    return files
