"""What `make gpu-check` needs. This file imports only the standard library, so that it can name whatever is missing."""

import importlib
import importlib.metadata
import re
import shlex
import sys
from pathlib import Path

SETUP = Path(__file__).parents[2] / "setup.cfg"
# Each package, and the module that it brings.
NEEDS = {
    "torch": "torch",
    "tensorboard": "tensorboard",
    "numpy": "numpy",
    "PyYAML": "yaml",
    "google-crc32c": "google_crc32c",
    "triton": "triton",
    "transformers": "transformers",
    "accelerate": "accelerate",
    "pytorch-lightning": "pytorch_lightning",
    "lightning": "lightning",
    "scikit-learn": "sklearn",
    "pytest": "pytest",
    "pytest-timeout": "pytest_timeout",
    "pytest-xdist": "xdist",
    "hypothesis": "hypothesis",
}


def unmet():
    """The requirements that do not import, or are older than setup.cfg allows."""
    floors = dict(re.findall(r"^\s+([\w-]+)>=([\d.]+)$", SETUP.read_text(), re.MULTILINE))
    return [
        package + (f">={floors[package]}" if package in floors else "")
        for package, module in NEEDS.items()
        if not _is_met(package, module, floors.get(package, "0"))
    ]


def require():
    if missing := unmet():
        command = shlex.join([sys.executable, "-m", "pip", "install", *missing])
        sys.exit(f"gpu-check needs {', '.join(missing)}, and installs nothing itself. Run: {command}")


def _is_met(package, module, floor):
    try:
        importlib.import_module(module)
    except Exception:  # a broken installation can raise anything
        return False
    try:
        return _release(importlib.metadata.version(package)) >= _release(floor)
    except importlib.metadata.PackageNotFoundError:  # it came under another name, as Triton does with a nightly torch
        return True


def _release(version):
    return [int(number) for number in re.match(r"\d+(\.\d+)*", version)[0].split(".")]
