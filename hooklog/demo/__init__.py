"""`hooklog demo`: train a small CNN on scikit-learn's digits, and record it."""

import logging
import os
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from hooklog.errors import ConfigError
from hooklog.schema.documents import Finding

# Those that `faults` can plant in a CNN. That module needs torch, and the command's help does not.
KINDS = (
    "nonfinite", "dead_units", "saturation", "vanishing_gradient", "exploding_gradient", "exploding_activation",
    "no_gradient", "not_updated",
)  # fmt: skip
_STEPS = 400
_FAILED = 2


def run(
    lightning: bool = False,
    fault: str | None = None,
    serve: bool = False,
    port: int | None = None,
    steps: int | None = None,
    log_dir: str | None = None,
) -> int:
    """Train, print the findings and how to open the run, and return an exit status."""
    if fault is not None and fault not in KINDS:
        raise ConfigError(f"There is no fault {fault!r}. The kinds are {', '.join(KINDS)}.")
    if (advice := _missing_packages(lightning)) is not None:
        print(f"hooklog: error: {advice}", file=sys.stderr)
        return _FAILED

    from hooklog.demo.task import Task

    if lightning:
        from hooklog.demo.trainer import train
    else:
        from hooklog.demo.loop import train

    folder = log_dir or _new_folder("_".join(filter(None, ["demo", "lightning" if lightning else None, fault])))
    task = Task(steps or _STEPS, fault, folder)
    if task.fault is not None:
        print(f"At step {task.fault_step}, {task.fault.story}.", flush=True)
    with _findings_unlogged():
        findings = train(task)
    print(f"Accuracy on held-out digits: {task.accuracy():.1%}")
    _print_findings(findings, fault)
    print(f"Open the run:  tensorboard --logdir {shlex.quote(folder)}")
    print(f"Or read it:    hooklog report {shlex.quote(folder)}", flush=True)
    if serve:
        from hooklog.demo.serving import serve_run

        return serve_run(folder, port)
    return 0


def _missing_packages(lightning: bool) -> str | None:
    missing = [name for name, module in (("scikit-learn", "sklearn"), ("tqdm", "tqdm")) if not find_spec(module)]
    extras = ["demo"] if missing else []
    if lightning and not (find_spec("pytorch_lightning") or find_spec("lightning")):
        missing.append("pytorch-lightning")
        extras.append("lightning")
    if not missing:
        return None
    return (
        f"The demo needs {' and '.join(missing)}. Run: pip install {' '.join(missing)} "
        f'(or, in a clone: pip install ".[{",".join(extras)}]").'
    )


def _new_folder(name: str) -> str:
    folder = stem = os.path.join("runs", f"{name}_{time.strftime('%Y-%m-%d_%H-%M-%S')}")
    attempt = 1
    while os.path.exists(folder):
        attempt += 1
        folder = f"{stem}_{attempt}"
    return folder


@contextmanager
def _findings_unlogged() -> Iterator[None]:
    """They are printed after training, where they do not tear the progress bar."""
    logger = logging.getLogger("hooklog")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _print_findings(findings: list[Finding], fault: str | None) -> None:
    for finding in findings:
        print(f"Finding: {finding}")
    if not findings:
        hint = "Try --fault dead_units to see one." if fault is None else "The fault needs more --steps to show."
        print(f"No findings. {hint}")
