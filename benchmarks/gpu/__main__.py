"""Run the CUDA tests, time GPT-2 small, and print one table. With no GPU, rehearse the same code at a tiny size.

Each part has its own process and its share of the time, so one that crashes or hangs costs only its own rows.
The exit status is 1 if a test or a part fails, or if hooklog syncs. A missed speed target is only marked.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from hooklog.core.reduce import kernels
from hooklog.version import VERSION

from .table import table
from .timing import MODES, PATHS

ROOT = Path(__file__).parents[2]
# A part may also use what those before it left over. `reduce-overhead` finds some of its kernels already compiled.
SHARES = {"tests": 0.24, "eager": 0.2, "compiled": 0.3, "reduce-overhead": 0.26}
NO_GPU = "No GPU was found, so this is a REHEARSAL on the CPU at a tiny size. Its times say nothing about a GPU."


def run(arguments, environment, deadline):
    """Its output, and why it failed if it did."""
    with tempfile.TemporaryFile("w+") as log:
        options = {"cwd": ROOT, "env": environment, "stdout": log, "stderr": log, "start_new_session": True}
        process = subprocess.Popen([sys.executable, *arguments], **options)
        try:
            failure = "failed" if process.wait(deadline - time.monotonic()) else ""
        except subprocess.TimeoutExpired:
            failure = "ran out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with its compile workers
                process.wait()
        log.seek(0)
        output = log.read()
    if failure:
        print(output[-6000:], file=sys.stderr)
    return output, failure


def versions(has_gpu):
    hardware = torch.cuda.get_device_name() if has_gpu else "no GPU"
    try:
        triton = importlib.import_module("triton").__version__
    except ImportError:
        triton = "not installed"
    built = "built" if kernels.ARE_BUILT else "not built"
    return f"hooklog {VERSION}, torch {torch.__version__}, Triton {triton}, {hardware}, C kernels {built}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit for all parts together (default: 9.5)")
    parser.add_argument("--batch", type=int, help="sequences (default: 8, or 2 on a GPU of under 30 GB)")
    parser.add_argument("--backend", default="inductor", help="for torch.compile (default: inductor)")
    arguments = parser.parse_args()
    if missing := [name for name in ("pytest", "transformers") if importlib.util.find_spec(name) is None]:
        parser.error(f"this needs {' and '.join(missing)}, and installs nothing itself")

    started, has_gpu = time.monotonic(), torch.cuda.is_available()
    batch = arguments.batch or (8 if has_gpu and torch.cuda.get_device_properties(0).total_memory > 30e9 else 2)
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "TRITON_INTERPRET": "0" if has_gpu else "1",
        "HOOKLOG_TEST_BACKEND": arguments.backend,
        "HF_HUB_OFFLINE": "1",
    }
    if not has_gpu:
        environment["OMP_NUM_THREADS"] = "1"  # at this size, threads only wait for each other
        print(NO_GPU, file=sys.stderr)
    deadline, rows, notes, failed = started, [], [], False
    for part in ("tests", *MODES):
        print(f"{time.monotonic() - started:4.0f} s  {part}", file=sys.stderr, flush=True)
        deadline += 60 * arguments.minutes * SHARES[part]
        if part == "tests":
            command = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--rehearse", "tests/core/reduce/test_gpu.py"]
        else:
            command = ["-m", "benchmarks.gpu.timing", part, str(batch), arguments.backend]
        output, failure = run(command, environment, deadline)
        failed |= bool(failure)
        if part == "tests":
            last_line = output.strip().rpartition("\n")[2]
            notes.append(f"Tests: {f'{failure.upper()}. ' if failure else ''}{last_line}")
            continue
        rows += [json.loads(line) for line in output.splitlines() if line.startswith('{"mode"')]
        notes += [f"{part}: {failure.upper()}, so rows are missing."] if failure else []

    model = f"GPT-2 small, bf16 autocast, {batch}×1024 tokens" if has_gpu else NO_GPU
    print(f"\n{versions(has_gpu)}\n{model}\n\n{table(rows, judges=has_gpu)}\n")
    print(*notes, f"Took {time.monotonic() - started:.0f} s.", sep="\n")
    return failed or any(row["syncs"] for row in rows if row["tool"] in PATHS)


sys.exit(main())
