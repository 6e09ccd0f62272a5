"""Compile the stand-in against the installed torch, without importing torch. It is kept until either changes."""

import hashlib
import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

SOURCES = Path(__file__).parent
CACHE = SOURCES.parents[1] / "build" / "fake_cuda"
TORCH = Path(importlib.util.find_spec("torch").origin).parent
_ABOUT_TORCH = runpy.run_path(str(TORCH / "version.py"))
TORCH_VERSION = _ABOUT_TORCH["__version__"]
IS_SUPPORTED = sys.platform == "linux" and not any(_ABOUT_TORCH.get(backend) for backend in ("cuda", "hip", "xpu"))


class CannotBuild(Exception):
    """The message is one line, and `details` has the compiler's output."""

    def __init__(self, reason, details=""):
        super().__init__(reason)
        self.details = details


def library():
    """The path of the built library."""
    if not IS_SUPPORTED:
        raise CannotBuild(f"the CUDA stand-in needs Linux and a CPU build of torch, and this is torch {TORCH_VERSION}")
    command = [os.environ.get("CXX", "g++"), "-std=c++20", "-O1", "-w", "-shared", "-fPIC", SOURCES / "backend.cpp"]
    command += [f"-I{TORCH}/include", f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu"]
    sources = [path.read_text() for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")])]
    digest = hashlib.sha256(repr([TORCH_VERSION, command, sources]).encode()).hexdigest()
    built = CACHE / f"{digest[:16]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "lock"):
        if not built.exists():
            _compile(command, built)
    return built


def _compile(command, built):
    unfinished = built.with_suffix(".part")
    try:
        subprocess.run([*command, "-o", unfinished], check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise CannotBuild(f"the CUDA stand-in needs a C++ compiler, and {command[0]} was not found") from None
    except subprocess.CalledProcessError as error:
        raise CannotBuild(f"the CUDA stand-in does not build against torch {TORCH_VERSION}", error.stderr) from None
    unfinished.rename(built)
