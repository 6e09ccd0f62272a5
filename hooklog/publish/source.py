"""Which code made a run: the script's name, its commit, and the versions of the libraries that it has loaded."""

import os
import platform
import subprocess
import sys
from functools import cache
from typing import Any

_LIBRARIES = ("torch", "lightning", "pytorch_lightning", "transformers", "accelerate", "peft", "deepspeed", "keras")
_GIT_SECONDS = 2


def describe_source() -> dict[str, Any]:
    """Arguments and folders are left out, since they may hold a token or a person's name."""
    main = sys.modules.get("__main__")
    path, module = getattr(main, "__file__", None) or "", getattr(getattr(main, "__spec__", None), "name", "")
    # A notebook's kernel or a library's trainer is not the user's code, which then lies in the working folder.
    is_installed = not os.path.isfile(path) or "-packages" in path
    commit, is_modified = _commit_of(os.path.realpath(os.curdir if is_installed else os.path.dirname(path)))
    script = module.removesuffix(".__main__") or os.path.basename(path) or None
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    versions = {"python": platform.python_version()} | {name: str(found) for name, found in loaded.items() if found}
    return {"script": script, "commit": commit, "modified": is_modified, "versions": versions}


@cache
def _commit_of(folder: str) -> tuple[str | None, bool]:
    """The commit that is checked out, and whether a tracked file differs from it."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--no-ahead-behind", "-uno"]
    try:
        done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None, False
    lines = done.stdout.decode(errors="replace").splitlines()
    commit = next((line.split()[-1] for line in lines if line.startswith("# branch.oid ")), "")
    return (commit, any(not line.startswith("#") for line in lines)) if commit.isalnum() else (None, False)
