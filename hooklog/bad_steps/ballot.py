"""Let all ranks agree, before each update, on whether to make it.

The votes go through the process group's store, like everything else of hooklog's. A collective would hang, or corrupt
gradients, if one rank stayed away. Here each question has one key for its answer, which is set once: by the last rank
to vote, or by the first to tire of waiting. So even a timeout is the same on every rank.
"""

import contextlib
import enum
import time
import uuid
from collections import Counter
from datetime import timedelta
from typing import Any

from hooklog.core import internals
from hooklog.core.model import topology
from hooklog.errors import ConfigError

JOIN_SECONDS = 30.0
VOTE_SECONDS = 120.0
_ABSENT = "absent"
# One counter holds a tally for each kind of vote.
_BITS = 16

# The n-th watcher that stops on one rank votes with the n-th on the others.
_made: Counter[str] = Counter()


class Vote(enum.IntEnum):
    """What a rank has found of its step. The greatest decides."""

    GOOD = 0
    GRADIENT = 1
    SPIKE = 2
    LOSS = 3


class Ballot:
    """One watcher's place in the vote."""

    def __init__(self, name: str) -> None:
        """Waits for the other ranks to make theirs."""
        self._rank, self._world = topology.rank_and_world()
        if not topology.is_distributed() or internals.default_store is None or self._world >= 2 ** (_BITS - 1):
            raise ConfigError(
                f"stop_on_bad_step needs the {self._world:,} ranks' process group, to stop them all at one step. Call "
                "watch after init_process_group, or use keep_bad_steps."
            )
        self._original = store = internals.default_store()
        self._store: Any = store.clone() if hasattr(store, "clone") else store
        _made[name] += 1
        self._key, self._number = self._meet(f"hooklog/ballot/{name}/{_made[name]}"), 0
        if self._key == _ABSENT:
            _made[name] -= 1
            raise ConfigError(
                f"stop_on_bad_step must be set on every rank, and not all {self._world:,} called watch with it within "
                f"{JOIN_SECONDS:.0f} s. Put a barrier before watch if one is slow, or use keep_bad_steps."
            )

    def _meet(self, place: str) -> str:
        """A store can outlive an elastic restart, so rank 0 hands each rank a key that no earlier attempt had."""
        store, key = self._store, f"{place}/{uuid.uuid4().hex}"
        if self._rank:
            store.set(f"{place}/{self._rank}", key)
            if (answer := self._answer(key, JOIN_SECONDS)) == _ABSENT:
                store.delete_key(f"{place}/{self._rank}")
            return answer
        asking, deadline = [f"{place}/{rank}" for rank in range(1, self._world)], time.monotonic() + JOIN_SECONDS
        while not (are_all_there := store.check(asking)) and time.monotonic() < deadline:
            time.sleep(0.01)
        answer = key if are_all_there else _ABSENT
        for one in filter(lambda one: store.check([one]), asking):
            address = store.get(one).decode()
            store.delete_key(one)
            store.compare_set(address, "", answer)
        return answer

    def _answer(self, key: str, seconds: float) -> str:
        with contextlib.suppress(RuntimeError):
            self._store.wait([key], timedelta(seconds=seconds))
        return str(self._store.compare_set(key, "", _ABSENT).decode())

    def cast(self, vote: Vote, seconds: float | None = None) -> Vote | None:
        """The greatest of all ranks' votes. None if one stayed away."""
        self._number += 1
        key = f"{self._key}/{self._number}"
        tally = self._store.add(key, 1 + (bool(vote) << _BITS * vote))
        if tally % 2**_BITS == self._world:
            self._store.compare_set(f"{key}/answer", "", str((tally.bit_length() - 1) // _BITS))
            # Every rank has read the answer before this one.
            for old in (f"{self._key}/{self._number - 1}", f"{self._key}/{self._number - 1}/answer"):
                self._store.delete_key(old)
        answer = self._answer(f"{key}/answer", seconds or VOTE_SECONDS)
        return None if answer == _ABSENT else Vote(int(answer))
