"""Carry each rank's report to rank 0 through the c10d store.

A collective on the training's group from one rank alone corrupts the others' gradients, and a new group would
need every rank to call `watch`. The store needs neither: a rank registers, then leaves numbered messages.

A store can outlive an elastic restart, and nodes do not agree on the number of restarts. So each rank registers
an address that no earlier process had, and leaves its messages there.

A rank may hold a sample whose step has ended: its copy is still on the device, or it awaits another optimizer. Only its
next step hands that over, and its next step may be waiting for rank 0. So it says that it holds one, and rank 0 then
puts its own report off where it would otherwise wait, and give up.
"""

import contextlib
import pickle
import time
import uuid
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hooklog.problems import Problems
from hooklog.publish.ranks import expected_ranks
from hooklog.stats.records import Report

WAIT_SECONDS = 10.0
HELD_SECONDS = 1.0
"""How long rank 0 waits for a sample that a rank says it holds."""
# A rank renews its word at each step. Once rank 0 is this far ahead of it, the rank has stopped.
_STEPS_OF_TRUST = 3
CLOSING_SECONDS = 3.0
"""How long rank 0, as it closes, waits for the other ranks' word on their last losses."""
_UNREAD_BYTES = 64 * 2**20
# A TCPStore drops a client that sends over 8 MB under one key.
_PIECE_BYTES = 4 * 2**20


def pack(message: object) -> bytes:
    """With many ranks most of a report is names and flags of live units, which shrink to almost nothing."""
    return zlib.compress(pickle.dumps(message), 1)


def unpack(data: bytes) -> Any:
    return pickle.loads(zlib.decompress(data))


class Leeway(NamedTuple):
    """Lets `collect` put a report off."""

    own_step: int
    """How far rank 0 has come."""
    seconds: float
    """How long to wait first."""


@dataclass
class _Inbox:
    """What rank 0 has received from one other rank."""

    address: str | None = None
    """None until the rank has registered."""
    reports: deque[Report] = field(default_factory=lambda: deque(maxlen=64))
    next_number: int = 0
    next_incident: int = 0
    closed: bool = False
    silent: bool = False
    """It let a wait run out, and is not waited for again until it speaks."""


class Exchange:
    """One watcher's end of the store: other ranks send their reports through it, and rank 0 collects them."""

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
        self._found: dict[int, Report] = {}
        """For the report that has been put off."""
        self._put_off_key, self._has_put_off = f"{key}/put_off", rank == 0
        self.note_caught_up()  # an earlier attempt may have left the key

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

    def say_held(self, step: int | None) -> None:
        """This rank has come to `step`, and still holds a sample. None if it holds none."""
        with contextlib.suppress(RuntimeError):  # rank 0 has taken the store with it
            self._store.set(f"{self._address}/held", str(-1 if step is None else step))

    def wait_for_rank_0(self) -> None:
        """When all ranks flush, rank 0's may have returned before this rank's began. It then writes a moment later."""
        deadline = time.monotonic() + 2 * HELD_SECONDS
        with contextlib.suppress(RuntimeError):
            while self._store.check([self._put_off_key]) and time.monotonic() < deadline:
                time.sleep(0.02)

    def note_caught_up(self) -> None:
        if self._has_put_off:
            self._has_put_off = False
            self._store.delete_key(self._put_off_key)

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

    def collect(self, own: Report, is_hurried: Callable[[], bool], leeway: Leeway | None) -> dict[int, Report] | None:
        """The other ranks' reports of the same step, as far as they come in time. None means: ask again later."""
        found, expected = self._found, expected_ranks(own, self.world)
        waiting, began, pause = [rank for rank in self._inboxes if rank not in found], time.monotonic(), 0.001
        while True:
            # A rank that has sent nothing yet may be slow to start, or be known by a dead attempt's address.
            self._take_registrations([rank for rank in waiting if not self._inboxes[rank].next_number])
            waiting = [rank for rank in waiting if self._inboxes[rank].address or rank in expected]
            waiting = [rank for rank in waiting if self._still_awaited(rank, own, found)]
            if leeway and time.monotonic() - began >= leeway.seconds and self._is_held(own, waiting, leeway.own_step):
                if not self._has_put_off:
                    self._has_put_off = True
                    self._store.set(self._put_off_key, "")
                return None
            # On a device, ranks may hand a step over a boundary apart.
            patience = WAIT_SECONDS if is_hurried() else max(WAIT_SECONDS, 3 * own.facts.seconds)
            if not waiting or time.monotonic() - began > patience:
                break
            time.sleep(pause := min(2 * pause, 0.05))
        for rank in waiting:
            self._inboxes[rank].silent = True
        self._found = {}
        return found

    def _is_held(self, own: Report, ranks: Iterable[int], own_step: int) -> bool:
        keys = (f"{address}/held" for rank in ranks if (address := self._inboxes[rank].address))
        steps = (int(self._store.get(key)) for key in keys if self._store.check([key]))
        return any(step >= own.facts.step and own_step < step + _STEPS_OF_TRUST for step in steps)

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
        self._store.set(f"{self._key}/incidents", "")

    def share_folder(self, location: str) -> None:
        self._store.set(f"{self._key}/folder", location)

    def folder_of_rank_0(self) -> str | None:
        return self._store.get(key).decode() if self._store.check([key := f"{self._key}/folder"]) else None

    def wait_for_closes(self) -> None:
        deadline = time.monotonic() + CLOSING_SECONDS
        self._take_registrations([rank for rank, inbox in self._inboxes.items() if not inbox.address])
        for inbox in self._inboxes.values():
            while inbox.address and not (inbox.closed or inbox.silent) and time.monotonic() < deadline:
                if not self._fetch(inbox):
                    time.sleep(0.01)

    def collect_incidents(self) -> list[Any]:
        """One flag spares rank 0 a question to each rank, every time that nothing has happened."""
        if not self._store.check([flag := f"{self._key}/incidents"]):
            return []
        self._store.delete_key(flag)
        self._take_registrations([rank for rank, inbox in self._inboxes.items() if not inbox.next_number])
        incidents = []
        for inbox in self._inboxes.values():
            while inbox.address and (data := self._take(f"{inbox.address}/incident/{inbox.next_incident}")):
                inbox.next_incident += 1
                incidents.append(unpack(data))
        return incidents
