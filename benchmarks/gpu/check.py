"""Run the tests that take a device, time GPT-2 small, and print one table. With no GPU, rehearse at a tiny size.

Each part has its own process and its share of the time, so one that crashes or hangs costs only its own rows.
The exit status is 1 if a test or a part fails, or if hooklog syncs. A missed speed target is only marked.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time

import torch
import triton

from hooklog.core.reduce import kernels
from hooklog.version import VERSION

from . import machine
from .table import table
from .timing import PATHS

# A part may also use what those before it left over. `reduce-overhead` finds some of its kernels already compiled.
SHARES = {"tests": 0.33, "eager": 0.17, "compiled": 0.28, "reduce-overhead": 0.22}
MINUTES_ON_A_GPU, MINUTES_TO_REHEARSE = 9.5, 60
# Each has a CUDA context of its own, and imports torch and the Trainers again.
MOST_TEST_PROCESSES = 8
REHEARSAL = "No GPU was found, so this is a REHEARSAL at a tiny size on {}. Its times say nothing about a GPU."


def run(arguments, environment, deadline):
    """Its output, and why it failed if it did."""
    with tempfile.TemporaryFile("w+") as log:
        options = {"cwd": machine.ROOT, "env": environment, "stdout": log, "stderr": log, "start_new_session": True}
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


def versions(here):
    python, built = sys.version.split()[0], "built" if kernels.ARE_BUILT else "not built"
    libraries = f"Python {python}, torch {torch.__version__}, Triton {triton.__version__}"
    return f"hooklog {VERSION}, {libraries}, {here.name if here.is_gpu else 'no GPU'}, C kernels {built}"


def parse():
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=SHARES, default=list(SHARES), help="these share all the time")
    parser.add_argument("--minutes", type=float, help=f"for all parts together (default on a GPU: {MINUTES_ON_A_GPU})")
    parser.add_argument("--pytest", default="", metavar="TEXT", help="more arguments for pytest, such as a file")
    parser.add_argument("--batch", type=int, help="sequences (default: 8, or 2 on a GPU of under 30 GB)")
    parser.add_argument("--backend", help="for torch.compile (default: inductor, and aot_eager on the stand-in)")
    return parser.parse_args()


def pytest_command(here, more):
    processes = min(MOST_TEST_PROCESSES, len(os.sched_getaffinity(0)))
    options = [
        "-q",
        "--tb=short",
        "--show-capture=no",
        "--disable-warnings",
        "-p",
        "no:cacheprovider",
        "--continue-on-collection-errors",
        "--device",
        here.device,
    ]
    return ["-m", "pytest", *options, "-n", str(processes), "--dist", "loadfile", *shlex.split(more)]


def main():
    arguments, started, here = parse(), time.monotonic(), machine.find()
    is_large = here.is_gpu and torch.cuda.get_device_properties(0).total_memory > 30e9
    batch = arguments.batch or (8 if is_large else 2)
    backend = arguments.backend or ("inductor" if here.is_gpu or here.device == "cpu" else "aot_eager")
    seconds = 60 * (arguments.minutes or (MINUTES_ON_A_GPU if here.is_gpu else MINUTES_TO_REHEARSE))
    settings = {"HOOKLOG_TEST_BACKEND": backend, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    subject = f"GPT-2 small, bf16 autocast, {batch}×1024 tokens" if here.is_gpu else REHEARSAL.format(here.name)
    print(subject, file=sys.stderr)

    deadline, rows, notes, failed = started, [], [], False
    for part in arguments.parts:
        print(f"{time.monotonic() - started:4.0f} s  {part}", file=sys.stderr, flush=True)
        deadline += seconds * SHARES[part] / sum(map(SHARES.get, arguments.parts))
        if part == "tests":
            # pytest sets the stand-in up for itself.
            environment = {**here._replace(device="cpu").environment(), **settings}
            output, failure = run(pytest_command(here, arguments.pytest), environment, deadline)
            last_line = output.strip().rpartition("\n")[2]
            notes.append(f"Tests: {f'{failure.upper()}. ' if failure else ''}{last_line}")
        else:
            command = ["-m", "benchmarks.gpu.timing", part, str(batch), backend]
            output, failure = run(command, {**here.environment(), **settings}, deadline)
            rows += [json.loads(line) for line in output.splitlines() if line.startswith('{"mode"')]
            notes += [f"{part}: {failure.upper()}, so rows are missing."] if failure else []
        failed |= bool(failure)

    print(f"\n{versions(here)}\n{subject}\n\n{table(rows, judges=here.is_gpu)}\n")
    print(*notes, f"Took {time.monotonic() - started:.0f} s.", sep="\n")
    return failed or any(row["syncs"] for row in rows if row["tool"] in PATHS)
