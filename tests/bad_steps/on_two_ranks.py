"""Run under torchrun by test_any_rank.py. Each case spoils a batch of rank 1's alone."""

import json
import logging
import sys
from pathlib import Path

import torch.distributed as dist
from planted import STEP, Job, with_huge_inputs, with_nans
from torch.nn.parallel import DistributedDataParallel

import hooklog
from hooklog.bad_steps import ballot

dist.init_process_group("gloo")
logging.getLogger("hooklog").setLevel(logging.ERROR)
root, rank, outcomes = Path(sys.argv[1]), dist.get_rank(), {}
CASES = {
    "nan": (with_nans, {}),
    "sampled nan": (with_nans, {"every": STEP}),
    "spike": (with_huge_inputs, {}),
    "kept nan": (with_nans, {"keep_bad_steps": True}),
    "kept spike": (with_huge_inputs, {"keep_bad_steps": True}),
    "stopped nan": (with_nans, {"stop_on_bad_step": True}),
    "stopped spike": (with_huge_inputs, {"stop_on_bad_step": True}),
}
for name, (spoil, options) in CASES.items():
    job = Job()
    job.forward = DistributedDataParallel(job.model)
    with hooklog.watch(job.forward, root / name, strict=True, **options) as watcher:
        job.run({STEP: spoil} if rank else {})
    weights = sum(one.sum().item() for one in job.model.parameters())
    outcomes[name] = {"stops": [(one.step, one.kind, one.examples) for one in job.errors], "weights": repr(weights)}
    outcomes[name]["findings"] = [str(one) for one in watcher.findings]
    dist.barrier()

ballot.JOIN_SECONDS = 0.3
for alone in range(2):
    try:
        hooklog.watch(Job().model, root / "alone", stop_on_bad_step=True, enabled=rank == alone)
    except hooklog.ConfigError as error:
        outcomes["alone"] = str(error)
    dist.barrier()

# Rank 1 leaves its loop early.
ballot.VOTE_SECONDS, job = 0.3, Job()
with hooklog.watch(job.model, root / "uneven", stop_on_bad_step=True, start=99):
    job.run({4: with_nans}, 2 if rank else 6)
    dist.barrier()
outcomes["uneven"] = len(job.errors)
(root / f"{rank}.json").write_text(json.dumps(outcomes))
dist.destroy_process_group()
