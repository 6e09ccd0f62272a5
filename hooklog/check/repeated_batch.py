"""Does the same batch come several times over, in a run whose batches otherwise change?"""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hooklog.check.arguments import is_plain
from hooklog.check.results import Result, found, not_checked, not_decided, passed

_MOST_VALUES = 2**16
# Two runs of one batch each may be two phases of full-batch training.
_LEAST_RUNS = 3


class Batch(NamedTuple):
    """What went into one backward pass."""

    step: int
    digest: bytes
    rows: int
    is_the_last_object: bool
    """The model was given the very tensor of the pass before."""
    follows_a_rollout: bool
    """The model has run without gradients since the pass before."""


def digest_of(tensors: Iterable[Tensor]) -> bytes:
    """Empty where there is no tensor to read."""
    digest, plain = hashlib.sha256(), list(filter(is_plain, tensors))
    for tensor in plain:
        values = tensor.detach().flatten()[:: tensor.numel() // _MOST_VALUES | 1].cpu()
        digest.update(repr(tensor.shape).encode())
        digest.update(values.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes())
    return digest.digest() if plain else b""


def check(batches: Sequence[Batch], is_supervised: bool) -> Result:
    """A short data set comes round again each epoch, so only repeats in a row count."""
    if len(batches) < 2 * _LEAST_RUNS or not all(batch.digest for batch in batches):
        return not_checked(f"it takes the tensors of {2 * _LEAST_RUNS} batches")
    runs = [list(run) for _, run in itertools.groupby(batches, key=lambda batch: batch.digest)]
    if len(runs) == 1:
        return not_decided("every step has the same batch, as in full-batch training")
    longest = max(map(len, runs))
    # The first and the last run may be cut short. Repeats by chance have no one length.
    if longest == 1 or any(len(run) != longest for run in runs[1:-1]):
        return passed()
    repeats = f"each batch comes {longest} times"
    if len(runs) < _LEAST_RUNS:
        return not_decided(f"one batch comes {longest} times, and the steps are too few to tell more")
    if any(batch.is_the_last_object for run in runs for batch in run[1:]):
        return not_decided(f"{repeats}, as one tensor that the loop uses again")
    if not is_supervised or all(run[0].follows_a_rollout for run in runs[1:]):
        return not_decided(f"{repeats}, as in PPO's epochs")
    if all(run[0].step == run[-1].step for run in runs) and longest == 2:
        return not_decided(f"{repeats} within a step, as under sharpness-aware minimisation")
    return found(
        "input",
        f"Each batch comes {longest} times in a row: the first {len(batches)} hold only "
        f"{len({batch.digest for batch in batches})} different ones. If the loader has {longest} workers, they all "
        "give the same data. Split an IterableDataset by get_worker_info(), and seed each worker apart.",
    )
