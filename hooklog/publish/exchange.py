"""Carry each rank's report to rank 0 through the c10d store.

A collective on the training's group from one rank alone corrupts the others' gradients, and a new group would
need every rank to call `watch`. The store needs neither: a rank registers, then leaves numbered messages.

A store can outlive an elastic restart, and nodes do not agree on the number of restarts. So each rank registers
an address that no earlier process had, and leaves its messages there.
"""

import pickle
import time
import uuid
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from hooklog.problems import Problems
from hooklog.publish.ranks import expected_ranks
from hooklog.stats.records import Report

WAIT_SECONDS = 10.0
_UNREAD_BYTES = 64 * 2**20
# A TCPStore drops a client that sends over 8 MB under one key.
_PIECE_BYTES = 4 * 2**20


def pack(message: object) -> bytes:
    """With many ranks most of a report is names and flags of live units, which shrink to almost nothing."""
    return zlib.compress(pickle.dumps(message), 1)


def unpack(data: bytes) -> Any:
    return pickle.loads(zlib.decompress(data))


@dataclass
class _Inbox:
    address: str | None = None
    """None until the rank has registered."""
    reports: deque[Report] = field(default_factory=lambda: deque(maxlen=64))
    next_number: int = 0
    next_incident: int = 0
    closed: bool = False
    silent: bool = False
    """It let a wait run out, and is not waited for again until it speaks."""


class Exchange:
    def __init__(self, store: Any, key: str, rank: int, world: int, problems: Problems) -> None:
        # The original keeps rank 0's server alive. A blocking call on it would stall the user's threads.
        # An older torch has no `clone`. Sharing is safe too, since only keys that exist are ever asked for.
        self._original, self._store = store, store.clone() if hasattr(store, "clone") else store
        self._key, self.rank, self.world, self._problems = key, rank, world, problems
        self._inboxes = {other: _Inbox() for other in range(1, world)} if rank == 0 else {}
        self._unread: deque[tuple[str, int]] = deque()
        self._sent = self._incidents_sent = 0
        self._address = f"{key}/{uuid.uuid4().hex}"
        self._store.set(f"{key}/rank/{rank}", self._address)

    def _take_registrations(self, ranks: Iterable[int]) -> None:
        """A registration is removed once it is read, so that a later attempt cannot take it for its own."""
        for rank in ranks:
            if self._store.check([key := f"{self._key}/rank/{rank}"]):
                self._inboxes[rank] = _Inbox(self._pop(key).decode())

    def send(self, report: Report) -> bool:
        """False if it had to be dropped."""
        while self._unread and not self._store.check([self._unread[0][0]]):
            self._unread.popleft()
        if sum(size for _, size in self._unread) > _UNREAD_BYTES // self.world:
            self._problems.warn("unread", f"rank 0 is not reading rank {self.rank}'s samples, so new ones are dropped.")
            return False
        self._post(report)
        return True

    def _post(self, message: Report | None) -> None:
        data, key = pack(message), f"{self._address}/{self._sent}"
        self._put(key, data)
        self._sent += 1
        self._unread.append((key, len(data)))

    def close(self) -> None:
        if not self.rank:
            return
        try:
            self._post(None)
            if not self._hears_of_rank_0():
                self._problems.warn("no rank 0", "only rank 0 writes, and it did not call watch. Nothing was written.")
        except RuntimeError:
            pass  # rank 0 has taken the store with it, so it is not waiting

    def _hears_of_rank_0(self) -> bool:
        deadline = time.monotonic() + WAIT_SECONDS
        while not (is_there := self._store.check([f"{self._key}/rank/0"])) and time.monotonic() < deadline:
            time.sleep(0.05)
        return bool(is_there)

    def collect(self, own: Report, is_hurried: Callable[[], bool]) -> dict[int, Report]:
        """The other ranks' reports of the same step, as far as they come in time."""
        found: dict[int, Report] = {}
        expected = expected_ranks(own, self.world)
        waiting, began, pause = list(self._inboxes), time.monotonic(), 0.001
        while True:
            # A rank that has sent nothing yet may be slow to start, or be known by a dead attempt's address.
            self._take_registrations([rank for rank in waiting if not self._inboxes[rank].next_number])
            waiting = [rank for rank in waiting if self._inboxes[rank].address or rank in expected]
            waiting = [rank for rank in waiting if self._still_awaited(rank, own, found)]
            # On a device, ranks may hand a step over a boundary apart.
            patience = WAIT_SECONDS if is_hurried() else max(WAIT_SECONDS, 3 * own.facts.seconds)
            if not waiting or time.monotonic() - began > patience:
                break
            time.sleep(pause := min(2 * pause, 0.05))
        for rank in waiting:
            self._inboxes[rank].silent = True
        return found

    def _still_awaited(self, rank: int, own: Report, found: dict[int, Report]) -> bool:
        inbox, step, label = self._inboxes[rank], own.facts.step, own.facts.label
        while True:
            for report in inbox.reports:
                if (report.facts.step, report.facts.label) == (step, label):
                    found[rank] = report
                    inbox.reports = deque(
                        (kept for kept in inbox.reports if kept is not report and kept.facts.step >= step),
                        maxlen=64,
                    )
                    return False
            if any(report.facts.step > step + (report.facts.label != label) for report in inbox.reports):
                return False
            if not self._fetch(inbox):
                return not (inbox.closed or inbox.silent)

    def _fetch(self, inbox: _Inbox) -> bool:
        message = inbox.address and self._take(f"{inbox.address}/{inbox.next_number}")
        if not message:
            return False
        inbox.next_number, inbox.silent = inbox.next_number + 1, False
        report = unpack(message)
        if report is None:
            inbox.closed = True
        else:
            inbox.reports.append(report)
        return True

    def _put(self, key: str, data: bytes) -> None:
        """The first piece goes last, and says how many there are."""
        first, *rest = (data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))
        for number, piece in enumerate(rest):
            self._store.set(f"{key}/{number}", piece)
        self._store.set(key, b"%d " % len(rest) + first)

    def _take(self, key: str) -> bytes | None:
        if not self._store.check([key]):
            return None
        count, _, first = self._pop(key).partition(b" ")
        return b"".join([first, *(self._pop(f"{key}/{number}") for number in range(int(count)))])

    def _pop(self, key: str) -> bytes:
        data: bytes = self._store.get(key)
        self._store.delete_key(key)
        return data

    def send_incident(self, incident: object) -> None:
        self._put(f"{self._address}/incident/{self._incidents_sent}", pack(incident))
        self._incidents_sent += 1

    def collect_incidents(self) -> list[Any]:
        self._take_registrations([rank for rank, inbox in self._inboxes.items() if not inbox.next_number])
        incidents = []
        for inbox in self._inboxes.values():
            while inbox.address and (data := self._take(f"{inbox.address}/incident/{inbox.next_incident}")):
                inbox.next_incident += 1
                incidents.append(unpack(data))
        return incidents
