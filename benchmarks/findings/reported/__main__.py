"""Print what hooklog finds in each case, and the totals. It needs transformers, peft, Lightning and schedulefree.

It exits with 1 on a false alarm, or on a miss of a bug that hooklog has a rule for.
"""

import argparse
import importlib
import logging
import re
import sys
import tempfile
import warnings
from functools import partial

import torch
import transformers

import hooklog
from hooklog.check import loading

from . import (  # noqa: F401
    collapses,
    evaluation,
    images,
    labels,
    language_models,
    look_alikes,
    nan,
    no_learning,
    ordinary,
    rewards,
    unusual,
)
from .cases import BUGS, DOWNLOADS, HEALTHY

# These two kinds need a row that is off by default.
ROWS = {"attention_collapse": "attention", "router_collapse": "routing"}


class Watch:
    """What a case is given: it calls this with its model, or asks it for a Trainer's callback."""

    def __init__(self, folder, options):
        self._folder, self._options = folder, {"strict": True, **options}
        self._model = self._watcher = self._callback = None

    def __call__(self, model):
        self._model, self._watcher = model, hooklog.watch(model, self._folder, **self._options)

    def callback(self, library):
        self._callback = importlib.import_module(f"hooklog.{library}").HookLogCallback(
            log_dir=self._folder, **self._options
        )
        return self._callback

    def findings(self):
        watcher = self._watcher or self._callback.watcher
        watcher.close()
        return watcher.findings


def findings_of(train, seed, **options):
    torch.manual_seed(seed)
    loading.notice(options.get("check", False))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        train(watch := Watch(folder, options))
        return watch.findings()


def show(is_right, verdict, name, findings):
    print(f"{'ok' if is_right else verdict:8}{name}", *(f"          {one}" for one in findings), sep="\n", flush=True)
    return bool(is_right)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.findings.reported")
    parser.add_argument("--match", default="", help="only cases in whose name this regular expression is found")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--every", type=int, help="by default, hooklog's own")
    parser.add_argument("--offline", action="store_true", help="skip the pretrained models")
    parser.add_argument("--check", action="store_true", help="with check=True, as under hooklog check")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.disable(logging.WARNING)
    shared = {name: value for name in ("every", "check") if (value := getattr(arguments, name))}
    wanted = partial(re.search, arguments.match)
    named, without_a_rule, quiet = [], [], []
    for seed in arguments.seeds:
        run = partial(findings_of, seed=seed, **shared)
        for name in filter(wanted, BUGS):
            bug = BUGS[name]
            options = {"record": ["activations", "gradients", ROWS[bug.kind]]} if bug.kind in ROWS else {}
            found = run(bug.train, **options)
            is_named = found and bug.is_named_by(found[0])
            has_a_rule = bug.kind and (arguments.check or not bug.needs_check)
            show(is_named, "MISS" if has_a_rule else "no rule", f"{name}, seed {seed}", found)
            (named if has_a_rule else without_a_rule).append(bool(is_named if has_a_rule else found))
            found = run(partial(bug.train, fixed=True), **options)
            is_true = all(finding.kind in bug.true_of_the_twin.split() for finding in found)
            quiet.append(show(is_true, "FALSE", f"{name} fixed, seed {seed}", found))
        for name in filter(wanted, HEALTHY):
            if not (arguments.offline and name in DOWNLOADS):
                quiet.append(show(not (found := run(HEALTHY[name])), "FALSE", f"{name}, seed {seed}", found))
    print(f"\nThe first finding named the cause in {sum(named)} of {len(named)} runs with a bug that has a rule.")
    print(f"{sum(without_a_rule)} of {len(without_a_rule)} runs with a bug that has no rule had any finding.")
    print(f"{len(quiet) - sum(quiet)} of {len(quiet)} fixed and healthy runs had a false alarm.")
    return 0 if all(named + quiet) else 1


if __name__ == "__main__":
    sys.exit(main())
