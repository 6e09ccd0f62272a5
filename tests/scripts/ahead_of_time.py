"""Build the Triton kernels for a GPU that is not there, from the very arguments that hooklog launches them with.

usage: ahead_of_time.py BACKEND ARCHITECTURE. The last line printed is JSON.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import cases
import torch
import triton
from triton.backends.compiler import GPUTarget

from hooklog.core.reduce import fused, self_check
from hooklog.core.reduce.draws import Draws
from hooklog.core.reduce.transfer import Transfer

backend, architecture = sys.argv[1:]
target = GPUTarget("cuda", int(architecture), 32) if backend == "cuda" else GPUTarget("hip", architecture, 64)
triton.runtime.driver.set_active(
    SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
)
built = {}


def build_without_launching(self, *arguments, run=triton.JITFunction.run, **options):
    kernel = run(self, *arguments, **{**options, "warmup": True})
    built[kernel.hash] = kernel


def read(tensor, axis):
    for describes in (True, False):
        for most in (100, 2**40):
            fused.Fused(Transfer(), Draws(), most).read(tensor, describes, axis, None if most == 100 else 0)


def spilled_bytes(kernel):
    """For each thread. The kernels call nothing and index no array, so only spilled registers need a stack."""
    cuobjdump = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([cuobjdump, "--dump-resource-usage", file.name], text=True)
    return sum(map(int, re.search(r"STACK:(\d+).*LOCAL:(\d+)", usage).groups()))


def lays_a_warp_down_a_column(kernel):
    return bool(re.search(r"threadsPerWarp = \[(32|64), 1\].*order = \[0, 1\]", kernel.asm["ttgir"]))


triton.JITFunction.run = build_without_launching
for dtype in (torch.float32, torch.bfloat16, torch.float16):
    for tensor, axis in self_check._cases(torch.device("cpu"), dtype):
        read(tensor, axis)
checked = len(built)

for case in cases.all_cases(with_float64=False).values():
    tensor = case.arrange(case.base)
    for axis in (None, *range(tensor.dim())) if tensor.dim() < 5 else ():
        read(tensor, axis)
fused.Fused(Transfer(), Draws(), 100).read(torch.empty(2**29 + 8)[:8].expand(2**33, 8), True, 1, None)

code = [kernel.asm["ptx" if backend == "cuda" else "amdgcn"] for kernel in built.values()]
wide_load = "ld.global.v4" if backend == "cuda" else "global_load_dwordx4"
results = {
    "checked at first use": checked,
    "binaries": sum(bool(kernel.asm["cubin" if backend == "cuda" else "hsaco"]) for kernel in built.values()),
    "with wide loads": sum(wide_load in text for text, own in zip(code, built.values()) if own.name == "read_tiles"),
    "with atomics": sum("tt.atomic" in kernel.asm["ttir"] for kernel in built.values()),
    "with uncoalesced loads": sum(map(lays_a_warp_down_a_column, built.values())),
}
if target.arch == 90:
    results["with spills"] = sum(spilled_bytes(kernel) > 0 for kernel in built.values())
print(json.dumps(results))
