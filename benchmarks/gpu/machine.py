"""What this machine can run a check on: a GPU, else the tests' stand-in for CUDA, else the CPU."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "tests"))

import fake_cuda  # noqa: E402


class Machine(NamedTuple):
    device: str
    is_gpu: bool
    name: str

    def environment(self):
        """For a new interpreter that is to run on the device, from a checkout that may not be installed."""
        startup = [fake_cuda.STARTUP] if self.device == "cuda" and not self.is_gpu else []
        paths = [*startup, ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
        return {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "TRITON_INTERPRET": "0" if self.is_gpu else "1",
        }


def find():
    import torch

    if torch.cuda.is_available():
        return Machine("cuda", True, torch.cuda.get_device_name())
    try:
        fake_cuda.build.library()
    except fake_cuda.build.CannotBuild as error:
        return Machine("cpu", False, f"the CPU, since {error}")
    return Machine("cuda", False, "the stand-in for CUDA")
