"""Time hooklog beside other tools, on the CPU. Keep the machine quiet meanwhile."""

import argparse
import logging
import time

import torch

from hooklog.core.reduce import kernels

from . import compare, probes
from .profile import profile
from .workloads import WORKLOADS

default_parts = [*WORKLOADS, "attention", "unsampled", "growth", "budget", "profile"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=default_parts, help=f"default: {' '.join(default_parts)}")
parser.add_argument("--seconds", type=float, default=90, help="at least, for each workload (default: 90)")
parser.add_argument("--rounds", type=int, help="at least, for each workload (default: 60, and 300 for the MLP)")
parser.add_argument("--cpu-time", action="store_true", help="for a busy machine: CPU time, with torch on one thread")
parser.add_argument("--no-peers", action="store_true", help="leave out torchinstruments and wandb")
arguments = parser.parse_args()
others = {
    "attention": lambda: probes.attention(arguments.seconds, arguments.rounds or 60),
    "unsampled": probes.unsampled,
    "profile": lambda: profile(arguments.seconds / 4),
    "growth": lambda: probes.growth(arguments.seconds),
    "budget": lambda: probes.budget(arguments.seconds),
}
if unknown := set(arguments.parts) - {*WORKLOADS, *others}:
    parser.error(f"no such part: {', '.join(unknown)}. Choose from {', '.join([*WORKLOADS, *others])}.")

logging.getLogger("hooklog").setLevel(logging.ERROR)
if arguments.cpu_time:
    torch.set_num_threads(1)
    compare.clock = time.process_time
built = "built" if kernels.ARE_BUILT else "NOT BUILT"
print(f"torch {torch.__version__}, CPU, {torch.get_num_threads()} threads, C kernels {built}")
for part in arguments.parts:
    if part in WORKLOADS:
        compare.compare(WORKLOADS[part], arguments.seconds, not arguments.no_peers, arguments.rounds)
    else:
        others[part]()
