"""How long hooklog.read takes, by size and kind of run.

python benchmarks/reading.py
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import hooklog

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "view"))
from handmade import Handmade

HISTOGRAM = ([edge / 8 for edge in range(65)], [10.0] * 64)

# Name, layers, steps, and what is recorded for each layer at each step.
CASES = [
    ("scalars, 1,000 to an event", 1000, 1000, {"activation_std": 1.5}),
    ("scalars, 1,000 to an event", 1000, 4000, {"activation_std": 1.5}),
    ("scalars, one to an event", 1, 1_000_000, {"activation_std": 1.5}),
    ("4 scalars to each histogram", 200, 1000, {
        "activations": HISTOGRAM,
        **dict.fromkeys(("activation_std", "activation_mean", "activation_min", "activation_max"), 1.5),
    }),
]  # fmt: skip


def measure(folder, expected):
    started = time.perf_counter()
    run = hooklog.read(folder)
    opened = time.perf_counter()
    values = sum(len((run.histograms if tag.startswith("activations/") else run.scalars)(tag)) for tag in run.tags)
    assert values == expected, f"read {values} of {expected} values"
    return opened - started, time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    print("| run | values | MB | `read` | and every tag taken out |\n| --- | --- | --- | --- | --- |")
    for title, layers, steps, recorded in CASES:
        with tempfile.TemporaryDirectory() as folder:
            names = [f"blocks.{depth}.fc" for depth in range(layers)]
            file = Handmade(folder, names)
            values = {f"{metric}/{name}": value for name in names for metric, value in recorded.items()}
            for step in range(steps):
                file.step(step, values)
            count = steps * len(values)
            opened, total = map(statistics.median, zip(*(measure(folder, count) for _ in range(repeats))))
            size = file.path.stat().st_size / 1e6
            print(f"| {title} | {count:,} | {size:.0f} | {opened:.1f} s | {total:.1f} s |", flush=True)


if __name__ == "__main__":
    main()
