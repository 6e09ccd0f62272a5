"""Print what hooklog finds in each case, and the totals. It exits with 1 on a miss or a false alarm."""

import argparse
import logging
import sys
import tempfile
import warnings
from functools import partial

import torch

import hooklog

from . import collapses, evaluation, nan, no_learning, unusual  # noqa: F401
from .cases import BUGS, HEALTHY

# These two kinds need a row that is off by default.
ROWS = {"attention_collapse": "attention", "router_collapse": "routing"}


def findings_of(train, seed, **options):
    torch.manual_seed(seed)
    watched = []
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        train(lambda model: watched.append((model, hooklog.watch(model, folder, strict=True, **options))))
        ((_, watcher),) = watched
        watcher.close()
    return watcher.findings


def show(is_right, verdict, name, findings):
    print(f"{'ok' if is_right else verdict:6}{name}", *(f"        {found}" for found in findings), sep="\n", flush=True)
    return is_right


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.findings.reported")
    parser.add_argument("--match", default="", help="only cases whose name holds this")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--every", type=int, default=50)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("hooklog").setLevel(logging.ERROR)
    named, quiet = [], []
    for seed in arguments.seeds:
        run = partial(findings_of, seed=seed, every=arguments.every)
        for name, bug in BUGS.items():
            if arguments.match in name:
                record = ["activations", "gradients", *filter(None, [ROWS.get(bug.kind)])]
                found = run(bug.train, record=record)
                named.append(show(found and bug.is_named_by(found[0]), "MISS", f"{name}, seed {seed}", found))
                found = run(partial(bug.train, fixed=True), record=record)
                quiet.append(show(not found, "FALSE", f"{name} fixed, seed {seed}", found))
        for name, train in HEALTHY.items():
            if arguments.match in name:
                quiet.append(show(not (found := run(train)), "FALSE", f"{name}, seed {seed}", found))
    print(f"\nThe first finding named the cause in {sum(map(bool, named))} of {len(named)} runs with a bug.")
    print(f"{len(quiet) - sum(quiet)} of {len(quiet)} fixed and healthy runs had a finding.")
    return 0 if all(named + quiet) else 1


if __name__ == "__main__":
    sys.exit(main())
