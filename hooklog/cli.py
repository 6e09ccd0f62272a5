"""The `hooklog` command. Each subcommand imports what it needs, so that `report` and `diff` never load torch."""

import argparse
import contextlib
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from hooklog.demo import KINDS
from hooklog.errors import ConfigError, HookLogWarning, RunError
from hooklog.schema.names import printable
from hooklog.version import VERSION

if TYPE_CHECKING:
    from hooklog.view.folders import StoredFile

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
        _complain("error", error)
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
    run.add_argument("--first-step", type=_whole_number(0), metavar="N", help="number the script's first step N")
    run.add_argument("--config", metavar="FILE", help="a YAML file of options")
    run.add_argument("--trackers", metavar="NAMES", help="also send to the script's own run of wandb or mlflow")
    flag: dict[str, Any] = {"action": "store_const", "const": True}
    run.add_argument("--keep-bad-steps", help="save the batch of a step whose loss is non-finite or spikes", **flag)
    run.add_argument("--stop-on-bad-step", help="also stop before that step's update, and save the weights", **flag)
    run.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as with python -m")
    run.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]", help="what you would give to python")
    run.set_defaults(command=_run)

    check = commands.add_parser("check", help="look for bugs in a script's first steps", allow_abbrev=False)
    check.add_argument("--steps", type=_whole_number(1), default=20, metavar="N", help="end the script after N (20)")
    check.add_argument("--json", action="store_true", help="print JSON, and send the script's own output to stderr")
    check.add_argument("--log-dir", metavar="DIR", help="where to write, in place of a new folder under runs/")
    check.add_argument("--config", metavar="FILE", help="a YAML file of options")
    check.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as with python -m")
    check.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]", help="what you would give python")
    check.set_defaults(command=_check)

    report = commands.add_parser("report", help="print a run's findings, curves and layers, or a row for each run")
    report.add_argument("run", metavar="RUN", help="a run's folder or URL, or a folder with runs below it")
    form = report.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--markdown", action="store_true", help="print Markdown, for a pull request")
    form.add_argument("--html", metavar="FILE", help="write one page that needs no server, network or hooklog")
    report.add_argument("--check", action="store_true", help="exit with 1 if a run has a finding")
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
    diff.add_argument("--strict", action="store_true", help="also exit with 1 if anything could not be compared")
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

    names = ("every", "trackers", "keep_bad_steps", "stop_on_bad_step")
    options = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    script = arguments.script[arguments.script[:1] == ["--"] :]
    config = resolve(arguments.config, options)
    return Launch(script, arguments.is_module, config, arguments.log_dir, arguments.first_step).run


def _check(arguments: argparse.Namespace) -> Callable[[], int]:
    from hooklog.config import resolve
    from hooklog.launch.check import CheckCommand, leave_in_the_end

    script = arguments.script[arguments.script[:1] == ["--"] :]
    config = resolve(arguments.config, {"check": True, "start": 0})
    command = CheckCommand(script, arguments.is_module, config, arguments.log_dir, arguments.steps, arguments.json)

    def run() -> int:
        try:
            outcome = command.check()
        except KeyboardInterrupt:
            return _INTERRUPTED
        if outcome.text:
            _print(outcome.text)
        status = _FAILED if outcome.has_failed else _FOUND if outcome.has_findings else 0
        leave_in_the_end(status)
        return status

    return run


def _complain(level: str, problem: object) -> None:
    lines = map(printable, str(problem).split("\n"))
    print(f"hooklog: {level}:", "\n".join(lines), file=sys.stderr)


@contextlib.contextmanager
def _warnings_as_lines() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", HookLogWarning)
        yield
    for warning in caught:
        _complain("warning", warning.message)


def _report(arguments: argparse.Namespace) -> int:
    from hooklog.view import report
    from hooklog.view.events import StoredRun
    from hooklog.view.folders import find_runs

    root, runs = find_runs(arguments.run)
    if len(runs) > 1:
        return _report_sweep(arguments, root, runs)
    with _warnings_as_lines():
        run = StoredRun(runs[0])
    if arguments.html is None:
        form = report.as_json if arguments.json else report.as_markdown if arguments.markdown else report.as_text
        _print(form(run, arguments.step, whole=arguments.all))
    else:
        from hooklog.view.page.document import write_page

        report.check_step(run, arguments.step)
        size = write_page(run, arguments.html, arguments.step)
        _print(printable(f"Wrote {arguments.html}, {size / 1e6:.1f} MB."))
    return _FOUND if arguments.check and run.catalog.findings else 0


def _report_sweep(arguments: argparse.Namespace, root: str, runs: "list[list[StoredFile]]") -> int:
    from hooklog.view import sweep

    if arguments.step is not None or arguments.html is not None:
        flag = "--step" if arguments.html is None else "--html"
        raise RunError(f"{flag} takes one run, and {root} holds {len(runs)}. Name one, such as {runs[0][0].run}.")
    with _warnings_as_lines():
        rows = sweep.read_sweep(root, runs)
    form = sweep.as_markdown if arguments.markdown else sweep.as_text
    _print(sweep.as_json(root, rows) if arguments.json else form(root, rows, whole=arguments.all))
    if any(row.error for row in rows):
        return _FAILED
    return _FOUND if arguments.check and any(row.findings for row in rows) else 0


def _diff(arguments: argparse.Namespace) -> int:
    from hooklog.view import compare, diff_report

    tolerance = compare.TOLERANCE if arguments.tolerance is None else arguments.tolerance
    with _warnings_as_lines():
        found = compare.diff(arguments.a, arguments.b, tolerance=tolerance, strict=arguments.strict)
    _print(diff_report.as_json(found) if arguments.json else str(found))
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
