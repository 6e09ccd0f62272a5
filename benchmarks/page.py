"""How large `hooklog report --html` makes a large run, and how long the page takes to write and to open.

python benchmarks/page.py

Figures are noisy and histograms all differ, so that the run compresses no better than a real one.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import hooklog

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "view"))
from handmade import Handmade
from serving import chromium

OF_LAYERS = [f"activation_{figure}" for figure in ("std", "rms", "mean", "min", "max")] + ["grad_output_norm"]
SHARES = ["activation_zeros", "dead_units"]


def write_run(folder, layers, samples):
    names = [f"model.layers.{depth // 20}.part_{chr(97 + depth % 20)}" for depth in range(layers)]
    parameters = [f"{name}.{own}" for name in names for own in ("weight", "bias")]
    file, random = Handmade(folder, names, parameters), np.random.default_rng(0)
    tags = [f"{metric}/{name}" for metric in OF_LAYERS for name in names] + [f"grad_norm/{name}" for name in parameters]
    shares = [f"{metric}/{name}" for metric in SHARES for name in names]
    for sample in range(samples):
        values = dict(zip(tags, np.exp(random.normal(scale=0.3, size=len(tags))).tolist()))
        values |= dict(zip(shares, (random.random(len(shares)) / 5).tolist()))
        if sample % max(1, samples // 50) == 0:
            values |= {f"activations/{name}": (np.sort(random.normal(size=65)), random.random(64)) for name in names}
        file.step(50 * sample, values)
        for step in range(50 * sample, 50 * sample + 50):
            file.step(step, {"overview/loss": 2 + random.random()})
    file.finding("saturation", names[layers // 2], 50 * (samples // 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=600)
    parser.add_argument("--samples", type=int, default=1000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_run(Path(folder) / "run", options.layers, options.samples)
        path, started = Path(folder) / "page.html", time.perf_counter()
        path.write_text(hooklog.read(folder).to_html(), encoding="utf-8")
        print(f"{path.stat().st_size / 1e6:.2f} MB, read and written in {time.perf_counter() - started:.0f} s")
        with chromium() as browser:
            page, started = browser.new_page(viewport={"width": 1440, "height": 900}), time.perf_counter()
            page.goto(path.as_uri())
            page.wait_for_selector(".cells canvas")
            print(f"opened in {time.perf_counter() - started:.1f} s")
            print(page.locator(".caveats").text_content())


if __name__ == "__main__":
    main()
