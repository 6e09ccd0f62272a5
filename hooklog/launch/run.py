"""The one run that `hooklog run` writes: its folder, its models' names, and what is printed about them."""

import dataclasses
import re
import shlex
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from hooklog import lifetime
from hooklog.config import Config
from hooklog.core.model import topology
from hooklog.core.model.selection import unwrap
from hooklog.core.steps.numbering import StepEnd, Steps
from hooklog.errors import ConfigError
from hooklog.launch import discovery
from hooklog.launch.discovery import Found
from hooklog.outbox import Outbox
from hooklog.problems import Problems, listed
from hooklog.session import Session
from hooklog.sinks.tensorboard import UNDECIDED

_OVERWRITES = (
    "{folder} already holds steps, and this run starts from {step}, so TensorBoard will hide them. To resume, {how}. "
    "For a new run, give another --log-dir."
)
_BY_FLAG = "give `hooklog run` the step that the script goes on from, as --first-step N"
_BY_TRAINER = "have the script give its Trainer a checkpoint"


class LaunchedRun:
    """Makes the sessions of the models that the script trains, in its own loop or with a Trainer."""

    def __init__(self, config: Config, log_dir: str | None) -> None:
        self.config, self._log_dir = config, log_dir
        self.has_found = False
        """A model has trained, whoever watches it."""
        self._outboxs: list[Outbox] = []
        self._prefixes: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._used_prefixes: set[str] = set()
        self._written_prefixes: set[str] = set()
        self._has_mentioned_the_script = False
        self._lock = threading.RLock()

    @property
    def has_begun(self) -> bool:
        return bool(self._outboxs)

    def note_the_scripts_own(self, parameters: set[int]) -> None:
        own = (model for session, model in lifetime.watched() if not session.outbox.is_launched)
        if not all(parameters.isdisjoint(discovery.parameters_in(model)) for model in own):
            self.leave_to_the_script()

    def leave_to_the_script(self) -> None:
        if not self._has_mentioned_the_script:
            self.has_found = self._has_mentioned_the_script = True
            say("the script watches its model itself, so the settings of `hooklog run` do not apply to it.")

    def name_all(self, models: Sequence[nn.Module], has_company: bool) -> None:
        """A run's first model has no prefix, if it is alone."""
        with self._lock:
            is_alone = len(models) == 1 and not (self._used_prefixes or has_company)
            for model in map(unwrap, models):
                if model not in self._prefixes:
                    self._name(model, "" if is_alone else discovery.name_of(model))

    def _name(self, model: nn.Module, name: str) -> None:
        prefix, count = name, 1
        while prefix in self._used_prefixes:
            count += 1
            prefix = f"{name}_{count}"
        self._used_prefixes.add(prefix)
        self._prefixes[model] = prefix

    @contextmanager
    def watching(self, model: nn.Module, problems: Problems) -> Iterator[None]:
        """Settings that do not fit a script's only model are an error. Among several they may be meant for another."""
        self.has_found = True
        try:
            yield
        except ConfigError as error:
            if not (name := self._prefixes[unwrap(model)]):
                raise
            problems.warn(("refused", name), f"{name} is not watched: {error}")

    def new_session(self, found: Found, steps: Steps, optimizers: Sequence[Any] = (), start: int = 0) -> Session:
        """It writes nothing until `open`."""
        copies = [f"re:^{re.escape(name)}$" for name in found.copies]
        config = dataclasses.replace(
            self.config,
            exclude=[*(self.config.exclude or ()), *copies],  # type: ignore[misc]
            start=max(self.config.start, start),
        )
        return Session(found.model, config, UNDECIDED, steps, optimizers)

    def open(
        self,
        session: Session,
        found: Found,
        step: int,
        resumes: bool,
        is_under_way: bool = False,
        loggers: Sequence[Any] = (),
        ends: StepEnd = StepEnd.OPTIMIZER,
    ) -> None:
        model, outbox = unwrap(found.model), session.outbox
        with self._lock:
            if self._prefixes[model] in self._written_prefixes and not resumes:
                # A second Trainer counts from the start again, which would hide the first one's steps.
                self._name(model, discovery.name_of(model))
            prefix = self._prefixes[model]
            config = dataclasses.replace(outbox.config, prefix=self.config.tag_prefix + (prefix and f"{prefix}."))
            try:
                folder = self._outboxs[0].log_dir if self._outboxs else self._log_dir
                outbox.open(config, folder, loggers, step if is_under_way else None)
            except BaseException:
                session.close(unattended=True)
                raise
            self._outboxs.append(outbox)
            self._written_prefixes.add(prefix)
        say(
            f"watching {type(model).__name__}{prefix and f' as {prefix}'} ({len(session.selection.layers):,} layers)"
            + (f" from step {step:,}" if resumes else "")
            + (f", without {', '.join(found.copies)}." if found.copies else ".")
        )
        if outbox.holds_earlier_steps and not resumes:
            how = _BY_TRAINER if ends is StepEnd.TRAINER else _BY_FLAG
            session.problems.warn("overwrite", _OVERWRITES.format(folder=outbox.log_dir, step=step, how=how))

    def say_what_was_found(self) -> None:
        """After the sessions have closed. It never says that a run is healthy: most bugs leave no finding."""
        if not self._outboxs or (folder := self._outboxs[0].log_dir) is None:
            return
        findings = sorted((one for outbox in self._outboxs for one in outbox.totals.findings), key=lambda one: one.step)
        samples = _counted(sum(outbox.sample_count for outbox in self._outboxs), "sample")
        if findings:
            named = (f"{one.kind}{one.layer and f' in {one.layer}'} at step {one.step:,}" for one in findings)
            outcome = f"{_counted(len(findings), 'finding')} in {samples}: {listed(named)}"
        else:
            outcome = f"no findings in {samples}" if self.config.diagnose else f"{samples}, with diagnose off"
        say(f"{outcome}. Read the run with: hooklog report {shlex.quote(folder)}")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def say(text: str) -> None:
    if not topology.rank_and_world()[0]:
        print(f"hooklog: {text}", file=sys.stderr)
