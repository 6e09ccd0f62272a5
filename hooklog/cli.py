"""The `hooklog` command. Each subcommand imports what it needs, so that `report` and `diff` never load torch."""

import argparse
import contextlib
import math
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from hooklog.demo import KINDS
from hooklog.errors import ConfigError, HookLogWarning, RunError
from hooklog.version import VERSION

if TYPE_CHECKING:
    from hooklog.view.run import Run

_FOUND, _FAILED, _INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    try:
        arguments = _parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        outcome: int | Callable[[], int] = arguments.command(arguments)
    except (RunError, ConfigError, ImportError, OSError) as error:
        print(f"hooklog: error: {error}", file=sys.stderr)
        return _FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED
    # What a user's script raises is no error of this command's.
    return outcome() if callable(outcome) else outcome


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hooklog", description="Per-layer activation histograms and gradient norms in TensorBoard."
    )
    parser.add_argument("--version", action="version", version=f"hooklog {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="run an unedited script, and watch each model it trains", allow_abbrev=False)
    run.add_argument("--every", type=_whole_number(1), metavar="N", help="sample each multiple of this step (50)")
    run.add_argument("--log-dir", metavar="DIR", help="where to write, in place of a new folder under runs/")
    run.add_argument("--config", metavar="FILE", help="a YAML file of options")
    run.add_argument("--trackers", metavar="NAMES", help="also send to the script's own run of wandb or mlflow")
    run.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as with python -m")
    run.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]", help="what you would give to python")
    run.set_defaults(command=_run)

    report = commands.add_parser("report", help="print a run's findings, curves and layers on one screen")
    report.add_argument("run", metavar="RUN", help="the run's folder or URL, or a folder with one run below it")
    report.add_argument("--json", action="store_true", help="print JSON")
    report.add_argument("--check", action="store_true", help="exit with 1 if the run has a finding")
    report.add_argument("--all", action="store_true", help="give every layer and finding, however many lines it takes")
    report.add_argument("--step", type=_whole_number(0), metavar="N", help="look at this step, and rank what changed")
    report.set_defaults(command=_report)

    diff = commands.add_parser("diff", help="find the step and layer at which two runs part; exit with 1 if they do")
    diff.add_argument("a", metavar="A", help="a run's folder or URL")
    diff.add_argument("b", metavar="B", help="the run to compare it with")
    diff.add_argument("--json", action="store_true", help="print JSON")
    diff.add_argument(
        "--tolerance", type=_tolerance, metavar="T", help="the relative difference up to which figures agree (0.001)"
    )
    diff.set_defaults(command=_diff)

    demo = commands.add_parser("demo", help="train a small network and record it")
    demo.add_argument("--lightning", action="store_true", help="train with Lightning")
    demo.add_argument("--fault", choices=KINDS, metavar="KIND", help=f"plant a fault: {', '.join(KINDS)}")
    demo.add_argument("--serve", action="store_true", help="open the run in TensorBoard afterwards")
    demo.add_argument("--port", type=_whole_number(0, 65535), metavar="N", help="TensorBoard's port")
    demo.add_argument("--steps", type=_whole_number(1), metavar="N", help="how many steps to train")
    demo.add_argument("--log-dir", metavar="DIR", help="where to write the run")
    demo.set_defaults(command=_demo)
    return parser


def _whole_number(least: int, most: int | None = None) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least or (most is not None and int(text) > most):
            bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"must be a whole number {bounds}, not {text!r}")
        return int(text)

    return parse


def _tolerance(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number from 0 up, such as 0.01 for 1 in 100, not {text!r}")


def _run(arguments: argparse.Namespace) -> Callable[[], int]:
    from hooklog.config import resolve
    from hooklog.launch import Launch

    options = {name: value for name in ("every", "trackers") if (value := getattr(arguments, name)) is not None}
    script = arguments.script[arguments.script[:1] == ["--"] :]
    return Launch(script, arguments.is_module, resolve(arguments.config, options), arguments.log_dir).run


def _read(location: str) -> "Run":
    from hooklog.view.run import read

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", HookLogWarning)
        run = read(location)
    for warning in caught:
        print(f"hooklog: warning: {warning.message}", file=sys.stderr)
    return run


def _report(arguments: argparse.Namespace) -> int:
    from hooklog.view import report

    run, step = _read(arguments.run), arguments.step
    _print(report.as_json(run, step) if arguments.json else report.as_text(run, step, whole=arguments.all))
    return _FOUND if arguments.check and run.findings else 0


def _diff(arguments: argparse.Namespace) -> int:
    from hooklog.view import compare, diff_report

    tolerance = compare.TOLERANCE if arguments.tolerance is None else arguments.tolerance
    found = compare.diff(_read(arguments.a), _read(arguments.b), tolerance=tolerance)
    _print(diff_report.as_json(found) if arguments.json else diff_report.as_text(found))
    return 0 if found.agree else _FOUND


def _print(text: str) -> None:
    from hooklog.view.text import TO_ASCII

    encoding = sys.stdout.encoding or "utf-8"
    if not encoding.lower().startswith("utf"):
        text = text.translate(TO_ASCII)
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        # The reader was `head` or the like. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _demo(arguments: argparse.Namespace) -> int:
    from hooklog.demo import run

    return run(
        lightning=arguments.lightning,
        fault=arguments.fault,
        serve=arguments.serve,
        port=arguments.port,
        steps=arguments.steps,
        log_dir=arguments.log_dir,
    )
