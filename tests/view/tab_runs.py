"""The runs that the tests of the Layers tab look at."""

import math

import torch
from handmade import Handmade
from torch import nn

import hooklog

LAYERS = [
    "stem",
    "blocks.0.fc",
    "blocks.0.act",
    "blocks.0",
    "blocks.1.fc",
    "blocks.1.act",
    "blocks.1",
    "head",
]
PARAMETERS = ["head.weight", "stem.weight", "stem.bias", "blocks.0.fc.weight", "blocks.1.fc.weight"]
STEPS = range(0, 100, 10)
MARKUP = "<img src=x onerror=alert(1)>/ &amp; 层"
MARKUP_RUN = "<b>a&b #1?"


def write_network(folder, sick):
    file = Handmade(folder, LAYERS, PARAMETERS)
    for step in STEPS:
        values = {f"activation_std/{name}": 1.0 for name in LAYERS}
        values |= {f"grad_output_norm/{name}": 4.5e-12 * 10**depth for depth, name in enumerate(LAYERS)}
        values |= {f"grad_norm/{name}": 2.0 for name in PARAMETERS if name != "blocks.0.fc.weight"}
        values |= {f"activations/{name}": ([0, 0, 1, 2 + step], [50, 30, 20]) for name in LAYERS}
        values |= {"weights/stem.weight": ([-700, 700], [64]), "activation_std/stem": 0.01}
        values["dead_units/blocks.1.act"] = 0.84 if sick and step >= 50 else 0.19
        if sick and step >= 50:
            values["activation_std/blocks.1.fc"] = 100
            values["activation_std/blocks.1.act"] = 0
        if sick and step == 20:
            del values["activation_std/blocks.0"]
        if sick and step >= 80:
            values["activation_nonfinite/head"] = 3
            values["grad_output_norm/stem"] = math.inf
        if sick and step == 90:
            del values["activation_std/head"]
        file.step(step, values)
    if sick:
        file.finding("nonfinite", "stem", 80)
        file.finding("dead_units", "blocks.1.act", 50, "84% of its units are off.")
        file.finding("no_gradient", "blocks.0.fc", 60)
    return file


def write_long_run(folder):
    """More of everything than TensorBoard keeps, with late layers whose tags keep other steps."""
    file = Handmade(folder)
    for step in range(300):
        file.layers(["z", "late", "a"] if step == 299 else ["a"], step=step)
        starts = {"z": (0, 1), "a": (2, 2), "late": (7, 3)}
        values = {f"activation_std/{name}": value for name, (start, value) in starts.items() if step >= start}
        file.step(step, values | ({"activation_nonfinite/z": 1} if step == 201 else {}))
        if step < 120:
            file.finding("saturation", f"layer{step}", step)
    return file


def write_deep_run(folder):
    names = [f"layer{depth}" for depth in range(1500)]
    file = Handmade(folder, names)
    file.step(0, {f"activation_std/{name}": 1000 if name == "layer777" else 1 for name in names})
    return file


def write_resumed_run(folder):
    file = Handmade(folder, ["fc"])
    for step, value in [(0, 1), (10, 1), (20, 1), (30, 1), (10, 2), (15, 2)]:
        file.step(step, {"activation_std/fc": value, "activations/fc": ([0, value], [4])})
    return file


def train(folder):
    """Real training, in which the ReLU is switched off at step 20."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with hooklog.watch(model, folder, every=5, strict=True):
        for step in range(50):
            if step == 20:
                nn.init.constant_(model[0].bias, -100)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(torch.randn(64, 8)), torch.randn(64, 2)).backward()
            optimizer.step()
    (path,) = folder.iterdir()
    # A later file, so that TensorBoard reaches its `done` after the whole run.
    return Handmade(folder, version=None, name=f"{path.name}.later")


def write_runs(root):
    """Each run ends with the tag `done`. The last, `sick`, is the one that the tab opens."""
    markup = Handmade(root / MARKUP_RUN, [MARKUP, "__proto__"])
    markup.step(
        0,
        {
            f"activation_std/{MARKUP}": 1,
            f"activations/{MARKUP}": ([3, 3], [1]),
            "activation_std/__proto__": 2,
        },
    )
    markup.finding("saturation", MARKUP, 0, MARKUP)
    files = [
        markup,
        train(root / "trained"),
        Handmade(root / "foreign", version=None),
        Handmade(root / "future", version=2),
        Handmade(root / "unsampled"),
        write_long_run(root / "remote long"),
        write_deep_run(root / "deep"),
        write_resumed_run(root / "resumed"),
        write_network(root / "live", sick=False),
        write_network(root / "healthy", sick=False),
        write_network(root / "sick", sick=True),
    ]
    for file in files:
        file.step(0, {"done": 1})
    return files
