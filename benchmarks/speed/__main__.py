"""Time hooklog beside other tools, on the CPU. Keep the machine quiet meanwhile."""

import argparse
import logging

import torch

from hooklog.core.reduce import kernels

from . import probes
from .compare import compare
from .profile import profile
from .workloads import WORKLOADS

default_parts = [*WORKLOADS, "unsampled", "growth", "budget", "profile"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=default_parts, help=f"default: {' '.join(default_parts)}")
parser.add_argument("--seconds", type=float, default=90, help="at least, for each workload (default: 90)")
parser.add_argument("--no-peers", action="store_true", help="leave out torchinstruments and wandb")
arguments = parser.parse_args()
others = {
    "unsampled": probes.unsampled,
    "profile": profile,
    "growth": lambda: probes.growth(arguments.seconds),
    "budget": lambda: probes.budget(arguments.seconds),
}
if unknown := set(arguments.parts) - {*WORKLOADS, *others}:
    parser.error(f"no such part: {', '.join(unknown)}. Choose from {', '.join([*WORKLOADS, *others])}.")

logging.getLogger("hooklog").setLevel(logging.ERROR)
built = "built" if kernels.ARE_BUILT else "NOT BUILT"
print(f"torch {torch.__version__}, CPU, {torch.get_num_threads()} threads, C kernels {built}")
for part in arguments.parts:
    if part in WORKLOADS:
        compare(WORKLOADS[part], arguments.seconds, peers=not arguments.no_peers)
    else:
        others[part]()
