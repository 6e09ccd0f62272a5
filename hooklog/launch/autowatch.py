"""Start a watcher on each model as its optimizer first steps."""

import dataclasses
import re
import sys
import weakref
from typing import Any

from torch import nn

from hooklog import lifetime
from hooklog.config import Config
from hooklog.core.model import topology
from hooklog.core.steps import updates
from hooklog.core.steps.numbering import StepEnd, Steps
from hooklog.errors import ConfigError
from hooklog.launch import discovery
from hooklog.problems import Problems
from hooklog.session import Session
from hooklog.watcher import Watcher, is_enabled

# A search reads every object in the process, and some loops make a new optimizer at each step.
MAX_SEARCHES = 32


class AutoWatch:
    def __init__(self, config: Config, log_dir: str | None) -> None:
        self._config, self._log_dir = config, log_dir
        self._problems = Problems(config.strict)
        self._has_stepped: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._prefixes: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._used_prefixes: set[str] = set()
        self._first: Watcher | None = None
        self._searches = 0
        self.has_found = not is_enabled(config)
        if is_enabled(config):
            updates.listen(self)

    def add(self, optimizer: Any) -> None:
        self._has_stepped.setdefault(optimizer, False)

    def update_begins(self, update: updates.Update) -> None:
        if not self._has_stepped.get(update.optimizer):
            self._has_stepped[update.optimizer] = True
            try:
                self._watch_what_it_trains(update.optimizer)
            except ConfigError:
                raise
            except Exception as error:
                self._problems.fail_now("looking for a model to watch", error)
            self._problems.deliver()

    def update_ended(self, update: updates.Update) -> None:
        pass

    def scaler_unscales(self, scaler: Any) -> None:
        pass

    def _watch_what_it_trains(self, optimizer: Any) -> None:
        taken = {key for model in lifetime.watched_models() for key in discovery.parameters_in(model)}
        trained = set(discovery.trained_by(optimizer))
        if trained & taken and not self.has_found:
            self.has_found = True
            _say("the script watches its model itself, so the settings of `hooklog run` do not apply to it.")
        if trained <= taken:
            return
        self._searches += 1
        if self._searches > MAX_SEARCHES:
            self._problems.warn("searches", f"models are looked for behind the first {MAX_SEARCHES} optimizers only.")
            return
        census = discovery.take_census(list(self._has_stepped), taken)
        # The script's own watcher may be on a part of a model. That model is then the script's to watch.
        models = [found for found in census.models if taken.isdisjoint(found.trained)]
        is_alone = len(models) == 1 and not (self._used_prefixes or taken)
        for found in models:
            if found.model not in self._prefixes:
                self._prefixes[found.model] = self._unused("" if is_alone else discovery.name_of(found.model))
            # Another optimizer's model may be between a forward and its backward. It waits for its own update.
            if found.trained & trained:
                self.has_found = True
                try:
                    self._watch(found, optimizer, census)
                except ConfigError as error:
                    if is_alone:
                        raise
                    name = self._prefixes[found.model]
                    self._problems.warn(("refused", name), f"{name} is not watched: {error}")

    def _unused(self, name: str) -> str:
        prefix, count = name, 1
        while prefix in self._used_prefixes:
            count += 1
            prefix = f"{name}_{count}"
        self._used_prefixes.add(prefix)
        return prefix

    def _watch(self, found: discovery.Found, optimizer: Any, census: discovery.Census) -> None:
        config, prefix, step = self._config, self._prefixes[found.model], census.step
        copies = [f"re:^{re.escape(name)}$" for name in found.copies]
        config = dataclasses.replace(
            config,
            prefix=config.tag_prefix + (f"{prefix}." if prefix else ""),
            exclude=[*(config.exclude or ()), *copies],  # type: ignore[misc]
            # This step's passes are over. Its update still counts, which tells the order of several optimizers.
            start=max(config.start, step + 1),
        )
        folder = self._log_dir if self._first is None else self._first.log_dir
        steps, loggers = Steps(StepEnd.OPTIMIZER, step), getattr(census.trainer, "loggers", ())
        watcher = Watcher(session := Session(found.model, config, folder, steps, [optimizer], loggers=loggers))
        if self._config.start <= step + 1:
            # An optimizer that is given a closure has yet to run this step's last micro-batch.
            session.stepper.sample_next(may_be_this_step=False)
        self._first = self._first or watcher
        _say(
            f"watching {type(found.model).__name__}{f' as {prefix}' if prefix else ''} ({len(watcher.layers):,} layers)"
            + (f", without {', '.join(found.copies)}." if found.copies else ".")
        )


def _say(text: str) -> None:
    if not topology.rank_and_world()[0]:
        print(f"hooklog: {text}", file=sys.stderr)
