"""The background thread and its queue."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from hooklog.problems import Problems

STALL_SECONDS = 15.0
_POLLS = 100
_RETRY_SECONDS = 0.1
_THREAD_NAME = "hooklog"
_STALLED = (
    f"nothing could be written for {STALL_SECONDS:.0f} s, so flush or close gave up waiting. "
    "{count} samples or fewer are not on disk; they follow if the disk recovers."
)


class Worker:
    """A background thread that runs queued tasks in order, and counts the bytes that they hold."""

    def __init__(self, problems: Problems, stalled: str = _STALLED) -> None:
        self._problems, self._stalled = problems, stalled
        # SimpleQueue is safe to call from a finalizer, which may interrupt another call to it.
        self._tasks: queue.SimpleQueue[tuple[Callable[[], None], int] | None] = queue.SimpleQueue()
        self._bytes_in = self._bytes_out = self._finished = 0
        self._stalled_at: int | None = None
        self._retry: Callable[[], None] | None = None
        self.seconds = 0.0
        """CPU time used, for `budget`."""
        self.is_awaited = False
        # A daemon, so that a stalled disk cannot keep the process alive. Exit waits for it through `drain`.
        self._thread = threading.Thread(target=self._run, name=_THREAD_NAME, daemon=True)
        self._thread.start()

    @property
    def backlog_bytes(self) -> int:
        return self._bytes_in - self._bytes_out

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit(self, task: Callable[[], None], size: int = 0) -> None:
        self._bytes_in += size
        self._tasks.put((task, size))

    def retry_soon(self, task: Callable[[], None]) -> None:
        """From the thread itself. The task runs once the queue has been empty for a moment."""
        self._retry = task

    def drain(self) -> None:
        """Wait for all tasks, for as long as they make progress."""
        if is_background():
            return  # the collector freed a model on this thread
        # Not an Event: a signal handler that closes could interrupt a wait while it holds the Event's lock.
        done: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.submit(partial(done.put, None))
        was_awaited, self.is_awaited = self.is_awaited, True
        try:
            while True:
                before = self._finished
                if self._arrives(done, 1 if self._stalled_at == before else STALL_SECONDS):
                    return
                if self._finished == before:
                    self._stalled_at = before
                    self._problems.warn(self._stalled, self._stalled.format(count=self._tasks.qsize()))
                    return
        finally:
            self.is_awaited = was_awaited

    def _arrives(self, done: queue.SimpleQueue[None], seconds: float) -> bool:
        # After a close from a signal handler, the thread has ended and takes no more tasks.
        for _ in range(_POLLS):
            with contextlib.suppress(queue.Empty):
                if self._thread.is_alive():
                    done.get(timeout=seconds / _POLLS)
                return True
        return False

    def stop(self) -> None:
        self._tasks.put(None)

    def join(self, seconds: float) -> None:
        if not is_background():
            self._thread.join(seconds)

    def _next(self) -> tuple[Callable[[], None], int] | None:
        if (retry := self._retry) is None:
            return self._tasks.get()
        try:
            return self._tasks.get(timeout=_RETRY_SECONDS)
        except queue.Empty:
            self._retry = None
            return retry, 0

    def _run(self) -> None:
        while (entry := self._next()) is not None:
            started = time.thread_time()
            try:
                entry[0]()
            except Exception as error:
                self._problems.fail("working in the background", error)
            self._bytes_out += entry[1]
            del entry
            self._finished += 1
            self.seconds += time.thread_time() - started


def is_background() -> bool:
    return threading.current_thread().name == _THREAD_NAME
