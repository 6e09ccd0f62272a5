"""Time hooklog beside other tools. It uses CUDA where there is one. Keep the machine quiet meanwhile."""

import argparse
import logging

import torch

from hooklog.core import kernels

from . import probes
from .compare import compare
from .profile import profile
from .workloads import ANYWHERE, ON_A_GPU

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
workloads = {**ANYWHERE, **ON_A_GPU}
default_parts = [*ANYWHERE, *(ON_A_GPU if device.type == "cuda" else ()), "unsampled", "growth", "budget", "profile"]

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
if unknown := set(arguments.parts) - {*workloads, *others}:
    parser.error(f"no such part: {', '.join(unknown)}. Choose from {', '.join([*workloads, *others])}.")

logging.getLogger("hooklog").setLevel(logging.ERROR)
hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
print(f"torch {torch.__version__}, {hardware}, C kernels {'built' if kernels.ARE_BUILT else 'NOT BUILT'}")
for part in arguments.parts:
    if part in workloads:
        compare(workloads[part], device, arguments.seconds, peers=not arguments.no_peers)
    else:
        others[part]()
