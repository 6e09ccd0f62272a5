"""The `hooklog` command. Each subcommand imports what it needs, so that `report` never loads torch."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Sequence

from hooklog.documents import KINDS
from hooklog.errors import ConfigError, HookLogWarning, RunError
from hooklog.version import VERSION

_FOUND, _FAILED, _INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    try:
        arguments = _parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        status: int = arguments.command(arguments)
    except (RunError, ConfigError, ImportError, OSError) as error:
        print(f"hooklog: error: {error}", file=sys.stderr)
        return _FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hooklog", description="Per-layer activation histograms and gradient norms in TensorBoard."
    )
    parser.add_argument("--version", action="version", version=f"hooklog {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    report = commands.add_parser("report", help="print a run's findings and a table of its layers")
    report.add_argument("run", metavar="RUN", help="the run's folder or URL, or a folder with one run below it")
    report.add_argument("--json", action="store_true", help="print JSON")
    report.add_argument("--check", action="store_true", help="exit with 1 if the run has a finding")
    report.set_defaults(command=_report)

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


def _report(arguments: argparse.Namespace) -> int:
    from hooklog.view import report
    from hooklog.view.run import read

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", HookLogWarning)
        run = read(arguments.run)
    for warning in caught:
        print(f"hooklog: warning: {warning.message}", file=sys.stderr)
    _print(report.as_json(run) if arguments.json else report.as_text(run))
    return _FOUND if arguments.check and run.findings else 0


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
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
