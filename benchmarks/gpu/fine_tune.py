"""Fine-tune pretrained distilgpt2 on `cuda` through each way of reading a tensor, and check what hooklog promises.

usage: python -m benchmarks.gpu.fine_tune FOLDER. It downloads the model. With no GPU it runs on the stand-in for CUDA.
The exit status is 1 if any check is missed.
"""

import importlib.util
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np

import hooklog

from . import machine

PATHS = ("torch", "triton")
# The two paths read the very same tensors, and so do the stand-in and the CPU. A GPU's kernels round in their own way.
MOST_ON_EQUAL_TENSORS, MOST_FROM_A_GPU = 1e-3, 0.05
# Shares are compared by their difference. Each of two draws is within 0.02 of the truth.
SHARES, MOST_BETWEEN_SHARES = ("activations", "activation_zeros", "dead_units"), 0.04


def train(here, kernels, folder):
    command = [sys.executable, "-m", "benchmarks.gpu.trainer", here.device, kernels, folder]
    # On `cuda`, transformers would download kernels of its own, and the CPU's run would be of other code.
    environment = {**here.environment(), "USE_HUB_KERNELS": "NO"}
    done = subprocess.run(command, cwd=machine.ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-6000:])
    result = json.loads(done.stdout.splitlines()[-1])
    print(f"{folder.name}: loss {result['losses'][0]:.4f} to {result['losses'][-1]:.4f}", flush=True)
    return result


def cumulative_shares(histogram, edges):
    return np.interp(edges, histogram.edges, np.cumsum([0, *histogram.counts]) / sum(histogram.counts))


def difference(tag, run, reference):
    """The greatest over all steps."""
    metric, _, name = tag.partition("/")
    if metric == "activations":
        pairs = zip(run.histograms(tag).values(), reference.histograms(tag).values(), strict=True)
        gaps = (cumulative_shares(own, other.edges) - cumulative_shares(other, other.edges) for own, other in pairs)
        return max(np.abs(gap).max() for gap in gaps)
    found, wanted = run.scalars(tag), reference.scalars(tag)
    if list(found) != list(wanted):
        return math.inf
    if metric in SHARES:
        sizes = dict.fromkeys(wanted, 1)
    else:  # a mean may lie at 0, so it is held to the spread
        sizes = reference.scalars(f"activation_std/{name}" if metric == "activation_mean" else tag)
    return max(abs(found[step] - wanted[step]) / (abs(sizes[step]) or 1) for step in wanted)


def compare(run, reference, most):
    """Prints the greatest difference in each metric, and gives whether all are within their limits."""
    if run.tags != reference.tags:
        print(f"  only one has: {sorted(set(run.tags) ^ set(reference.tags))}")
        return False
    worst = {}
    for tag in reference.tags:
        metric = tag.partition("/")[0]
        worst[metric] = max((difference(tag, run, reference), tag), worst.get(metric, (0, "")))
    limits = {metric: MOST_BETWEEN_SHARES if metric in SHARES else most for metric in worst}
    for metric, (value, tag) in worst.items():
        print(f"  {value:8.1e} {'' if value <= limits[metric] else 'MISSED':6} {tag}")
    return all(value <= limits[metric] for metric, (value, _) in worst.items())


def opens_in_the_layers_tab(folder, name):
    """In a real TensorBoard and Chromium. It leaves a picture in the folder."""
    sys.path.append(str(machine.ROOT / "tests" / "view"))
    from serving import chromium, tensorboard
    from tab_driver import Tab

    with tensorboard(folder) as board, chromium() as browser:
        for path in (*PATHS, "cpu"):
            board.wait_for(path, "overview/grad_norm")
        page = browser.new_page(viewport={"width": 1300, "height": 1400})
        tab = Tab(page, board, inside_tensorboard=True)
        tab.find("#run").select_option(name)
        tab.settle()
        page.screenshot(path=folder / f"{name}.png")
        rows = tab.find(".label .name").count()
        return rows > 0 and tab.cells(rows=1, columns=1) != [[None]]


def main(folder):
    here, folder = machine.find(), Path(folder).resolve()
    if here.device != "cuda":
        sys.exit(f"This needs a GPU or the stand-in, and has {here.name}.")
    if folder.exists() and any(folder.iterdir()):
        sys.exit(f"{folder} is not empty. Name a new folder.")
    print(f"On {here.name}.")
    unwatched = train(here, "unwatched", folder / "unwatched")
    results = {path: train(here, path, folder / path) for path in PATHS}
    train(here._replace(device="cpu"), "default", folder / "cpu")
    runs = {name: hooklog.read(folder / name) for name in (*PATHS, "cpu")}
    print(f"{len(runs['cpu'].tags)} tags at steps {runs['cpu'].steps}.\nThe kernel against PyTorch's operations:")
    checks = {"the two paths agree": compare(runs["triton"], runs["torch"], MOST_ON_EQUAL_TENSORS)}
    most = MOST_FROM_A_GPU if here.is_gpu else MOST_ON_EQUAL_TENSORS
    for path, result in results.items():
        print(f"{path} against the CPU:", *result["waits"], *result["findings"], sep="\n  ")
        checks[f"{path}: agrees with the CPU"] = compare(runs[path], runs["cpu"], most)
        checks[f"{path}: no sync or race"] = not result["waits"]
        checks[f"{path}: the same weights as unwatched"] = result["weights"] == unwatched["weights"]
        if importlib.util.find_spec("playwright"):
            checks[f"{path}: opens in the Layers tab"] = opens_in_the_layers_tab(folder, path)
    print(*(f"{'met' if is_met else 'MISSED':6} {check}" for check, is_met in checks.items()), sep="\n")
    if not importlib.util.find_spec("playwright"):
        print(f"The Layers tab was not checked, which takes playwright. To look: tensorboard --logdir {folder}")
    return not all(checks.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
