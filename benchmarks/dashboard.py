"""How long the Layers tab takes from a click on its name to a drawn heatmap.

python benchmarks/dashboard.py

The clock starts once TensorBoard has loaded the run, and each repeat has a new browser profile.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "view"))
from handmade import Handmade
from serving import chromium, tensorboard

METRICS = [f"activation_{figure}" for figure in ("std", "mean", "min", "max", "zeros")] + ["grad_output_norm"]
HISTOGRAM = ([edge / 8 for edge in range(65)], [10.0] * 64)
PARTS = {"heatmap": ".cells canvas", "gradient flow": ".flow svg", "loss": ".strip path"}
LOADERS = {"default": "--load_fast=true", "python": "--load_fast=false"}
ON_SCREEN = """async (part) => {
  const nextFrame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  while (!document.querySelector("iframe[src*=hooklog]")?.contentDocument?.querySelector(part)) {
    await nextFrame();
  }
  await nextFrame();
}"""


def write_run(folder, layers, samples):
    names = [f"blocks.{depth // 10}.layer{depth % 10}" for depth in range(layers)]
    file = Handmade(folder, names)
    tags = [f"{metric}/{name}" for metric in METRICS for name in names]
    random = np.random.default_rng(0)
    logarithms = random.normal(size=len(tags))
    for sample in range(samples):
        logarithms += random.normal(scale=0.05, size=len(tags))
        file.step(50 * sample, dict(zip(tags, np.exp(logarithms).tolist())))
        for step in range(50 * sample, 50 * sample + 50):
            file.step(step, {"overview/loss": 1 / (step + 1)})
        # TensorBoard keeps 100 histograms of a tag; more would only make the file larger.
        if sample % max(1, samples // 100) == 0:
            file.step(50 * sample, {f"activations/{name}": HISTOGRAM for name in names})
    file.step(0, {"done": 1})


def open_tab(browser, board, screenshot):
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    page.set_default_timeout(300_000)
    page.goto(board.url, wait_until="networkidle")
    # Found beforehand: searching TensorBoard's large page takes Playwright seconds.
    box = page.get_by_role("tab", name="Layers").bounding_box()
    started = time.perf_counter()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    times = []
    for part in PARTS.values():
        page.evaluate(ON_SCREEN, part)
        times.append(time.perf_counter() - started)
    if screenshot:
        page.screenshot(path=screenshot)
    page.close()
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=1000)
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--loader", choices=LOADERS, default="default")
    parser.add_argument("--screenshot", metavar="PNG")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_run(Path(folder) / "run", options.layers, options.samples)
        with tensorboard(folder, LOADERS[options.loader]) as board, chromium() as browser:
            board.wait_for("run", "done")
            results = [open_tab(browser, board, options.screenshot) for _ in range(options.repeats)]
    print(f"{options.layers:,} layers × {options.samples:,} samples, {options.loader} loader")
    for part, times in zip(PARTS, zip(*results)):
        print(f"{part}: median {statistics.median(times):.2f} s, {min(times):.2f} to {max(times):.2f} s")


if __name__ == "__main__":
    main()
