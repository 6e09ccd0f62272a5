"""Print one line for each case, and the totals."""

import argparse
import dataclasses
import logging
import statistics

import torch

from . import faults, healthy, held_out, varied
from .harness import Fault, run_fault, run_healthy

SETS = {
    "faults": faults.CASES + varied.FAULTS,
    "healthy": healthy.CASES + varied.HEALTHY,
    "held-out": held_out.CASES,
}
HELD_OUT_SEED = 1000


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.findings")
    parser.add_argument("--set", choices=SETS, action="append", help="by default, all")
    parser.add_argument("--match", default="", help="only cases whose name holds this")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--offline", action="store_true", help="skip the pretrained models")
    parser.add_argument("--check", action="store_true", help="with check=True")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("hooklog").setLevel(logging.ERROR)
    totals = []
    for name in arguments.set or SETS:
        seed = arguments.seed + (HELD_OUT_SEED if name == "held-out" else 0)
        cases = [case for case in SETS[name] if arguments.match in case.name]
        if arguments.check:
            cases = [dataclasses.replace(case, options={**case.options, "check": True}) for case in cases]
        planted = [_fault(case, seed) for case in cases if isinstance(case, Fault)]
        sound = [
            _healthy(case, seed)
            for case in cases
            if not isinstance(case, Fault) and not (case.downloads and arguments.offline)
        ]
        if planted:
            right, extra = sum(run.is_right for run in planted), sum(run.extra > 0 for run in planted)
            totals.append(f"{name}: {right} of {len(planted)} faults named in time; {extra} gave more than one finding")
        if sound:
            totals.append(
                f"{name}: {sum(not run.is_right for run in sound)} of {len(sound)} healthy runs gave a finding"
            )
    print("", *totals, sep="\n")


def _fault(case, seed):
    outcome = run_fault(case, seed)
    verdict = "MISS " if not outcome.is_right else "EXTRA" if outcome.extra else "ok   "
    _show(f"{verdict} {case.kind} in {case.layer} at {case.at}: {case.name}", outcome, verdict.strip() != "ok")
    return outcome


def _healthy(case, seed):
    outcome = run_healthy(case, seed)
    tenth = max(1, len(outcome.losses) // 10)
    losses = f"loss {outcome.losses[0]:.3g} to {statistics.mean(outcome.losses[-tenth:]):.3g}"
    _show(f"{'ok   ' if outcome.is_right else 'FALSE'} {case.name}, every={case.every}: {losses}", outcome, True)
    return outcome


def _show(line, outcome, with_findings):
    print(line, *(f"        {found}" for found in outcome.findings if with_findings), sep="\n", flush=True)


if __name__ == "__main__":
    main()
