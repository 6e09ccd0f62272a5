"""`hooklog check`: run a script with `check=True` for a few steps, end it, and say what was found."""

import contextlib
import dataclasses
import multiprocessing
import os
import shlex
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from hooklog.config import Config
from hooklog.errors import ConfigError
from hooklog.launch import Launch
from hooklog.schema.documents import Finding

if TYPE_CHECKING:
    from hooklog.check.feature import Checker

# More would push the checks off the screen.
_MOST_FINDINGS = 6
_SECONDS_TO_EXIT = 10
# Few runs accumulate as many.
_MOST_BACKWARDS_IN_A_STEP = 1024
_TRAINED_NOTHING = (
    "The script trained nothing: no torch optimizer stepped the parameters of a module in this process. If it starts "
    "its own workers, run it under `torchrun -m hooklog check`. If it updates the weights by hand, call "
    "hooklog.watch(model, manual_step=True) in it."
)


class Outcome(NamedTuple):
    """What the command prints, and what decides its exit status."""

    text: str
    has_failed: bool
    has_findings: bool


class _EnoughSteps(SystemExit):
    """Ends the script. Its `except Exception` and `except KeyboardInterrupt` let this through."""


class _BackwardsWithNoStep:
    """Ends a script that would never come to its steps, as one that updates its weights by hand."""

    count = 0

    def call_begins(self, call: Any) -> None:
        pass

    def call_ended(self, call: Any) -> None:
        self.count += call.accumulates
        if self.count > _MOST_BACKWARDS_IN_A_STEP:
            raise _EnoughSteps

    def unhook(self, is_idle: bool) -> None:
        pass


class CheckCommand(Launch):
    """One `hooklog check` command."""

    def __init__(
        self, command: Sequence[str], is_module: bool, config: Config, log_dir: str | None, steps: int, as_json: bool
    ) -> None:
        super().__init__(command, is_module, config, log_dir)
        # Asking imports torch, which the script is to do first.
        if ("HOOKLOG_DISABLE" in os.environ or not config.enabled) and not self._is_enabled():
            raise ConfigError("hooklog is disabled, so it would check nothing. Unset HOOKLOG_DISABLE, or set enabled.")
        self._steps, self._as_json, self._process = steps, as_json, os.getpid()
        self._checkers: dict[Checker, object] = {}
        """Those whose model has trained, each with that model."""
        self._is_supervising, self._backwards = False, _BackwardsWithNoStep()

    def check(self) -> Outcome:
        with _stdout_to_stderr() if self._as_json else contextlib.nullcontext():
            try:
                failure = self._run_the_script()
            finally:
                if self._is_supervising and os.getpid() == self._process:
                    from hooklog import lifetime

                    lifetime.close_all()
                    self._supervise(False)
        checkers = [checker for checker in self._checkers if checker.parts.outbox.log_dir is not None]
        if not self._checkers:
            failure = failure or _TRAINED_NOTHING
        if os.environ.get("RANK", "0") != "0" or (self._checkers and not checkers):
            return Outcome("", bool(failure), False)
        findings = [finding for checker in checkers for finding in checker.parts.outbox.totals.findings]
        form = _as_json if self._as_json else _as_text
        return Outcome(form(checkers, findings, failure), bool(failure), bool(findings))

    def _run_the_script(self) -> str:
        """What went wrong, if anything did."""
        try:
            self.run()
        except BaseException as error:
            # A child that the script has forked ends as it would under python.
            if isinstance(error, KeyboardInterrupt) or os.getpid() != self._process:
                raise
            if not isinstance(error, SystemExit):
                sys.excepthook(type(error), error, error.__traceback__)
                return f"The script failed with {type(error).__name__}."
            if error.code:
                return f"The script exited with {error.code!r}."
        return ""

    def _notice_optimizers(self, torch: ModuleType) -> None:
        super()._notice_optimizers(torch)
        self._supervise(True)

    def _supervise(self, is_on: bool) -> None:
        from hooklog import features
        from hooklog.check import feature, loading
        from hooklog.core.capture import backward_calls

        self._is_supervising, feature.supervisor = is_on, self.at_boundary if is_on else None
        features.forced.add("check") if is_on else features.forced.discard("check")
        loading.notice(is_on)
        backward_calls.follow(self._backwards, is_on)

    def at_boundary(self, checker: "Checker") -> None:
        self._backwards.count = 0
        # A script of one or two steps must not free its model before the experiments.
        self._checkers.setdefault(checker, checker.parts.selection.model())
        if checker.steps >= self._steps:
            for one in self._checkers:
                one.finish()
            raise _EnoughSteps

    def _say_last_line(self, process: int) -> None:
        """The screen has said it."""


def leave_in_the_end(status: int) -> None:
    """Python waits at exit for the script's threads and workers, and a prefetcher that was cut off waits for ever."""

    def leave() -> None:
        threading.main_thread().join()
        time.sleep(_SECONDS_TO_EXIT)
        children = multiprocessing.active_children()
        if children or any(one is not threading.main_thread() and not one.daemon for one in threading.enumerate()):
            for child in children:
                child.terminate()
            os._exit(status)

    threading.Thread(target=leave, name="hooklog exit", daemon=True).start()


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """By the descriptor, so that it holds for C code and child processes too."""
    stream = sys.stdout
    stream.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        stream.flush()
        sys.stdout = stream
        os.dup2(saved, 1)
        os.close(saved)


def _as_text(checkers: "list[Checker]", findings: list[Finding], failure: str) -> str:
    from hooklog.view import text

    if not checkers:
        return "\n".join(text.wrapped(f"hooklog check: {failure}"))
    from hooklog.check import screen

    steps = text.count(max(checker.steps for checker in checkers), "step")
    count = text.count(len(findings), "finding") if findings else "no finding"
    lines = ["", *text.wrapped(f"hooklog check: {count} in {steps}. {failure}")]
    for finding in findings[:_MOST_FINDINGS]:
        lines += ["", text.clipped(f"{finding.kind} in {finding.layer} at step {finding.step}")]
        lines += text.wrapped(finding.message, "  ")
    if len(findings) > _MOST_FINDINGS:
        lines += ["", f"The report has {len(findings) - _MOST_FINDINGS:,} more."]
    for checker in checkers:
        lines += ["", text.clipped(f"Checks of {checker.title}"), *screen.of_checks(checker.results)]
    lines += screen.of_batch(checkers[0].checks.preview)
    read = f"hooklog report {shlex.quote(checkers[0].parts.outbox.log_dir or '')}"
    return "\n".join([*lines, "", f"A bug of another kind is usually missed. Read the figures with: {read}"])


def _as_json(checkers: "list[Checker]", findings: list[Finding], failure: str) -> str:
    """A file of this may be kept or shared, so the batch goes to the terminal."""
    from hooklog.view import text

    models = []
    for checker in checkers:
        from hooklog.check import screen

        if checker is checkers[0]:
            print(*screen.of_batch(checker.checks.preview), sep="\n", file=sys.stderr)
        fields = {"model": checker.model_name, "prefix": checker.parts.outbox.config.tag_prefix, "steps": checker.steps}
        models.append({**fields, "forward_passes": checker.checks.passes, "checks": screen.as_fields(checker.results)})
    return text.as_json(
        {
            "steps": max((checker.steps for checker in checkers), default=0),
            "error": failure or None,
            "log_dir": checkers[0].parts.outbox.log_dir if checkers else None,
            "findings": [dataclasses.asdict(finding) for finding in findings],
            "models": models,
        }
    )
