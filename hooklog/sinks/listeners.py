"""The user's own `on_sample` functions. Samples wait here for the training thread."""

import threading
from collections import deque
from collections.abc import Callable

from hooklog.sinks.sink import Delivery

SampleListener = Callable[[int, dict[str, float]], object]


class ListenerSink:
    """Queues each sample's scalars on the background thread, and gives them to `on_sample` on the training thread."""

    def __init__(self) -> None:
        self.listeners: list[SampleListener] = []
        self.waiting: deque[tuple[int, dict[str, float]]] = deque()
        self._announcing = threading.Lock()

    def __str__(self) -> str:
        return "on_sample"

    def write(self, delivery: Delivery) -> None:
        for entry in delivery.entries if self.listeners else ():
            if entry.is_sample:
                tagged = (
                    (stem + name, value) for stem, named in entry.scalars.items() for name, value in named.items()
                )
                self.waiting.append((entry.step, {tag: float(value) for tag, value in tagged}))

    def announce(self) -> None:
        """On the training thread. A listener that flushes or closes comes back here, and must finish first."""
        if not self._announcing.acquire(blocking=False):
            return
        try:
            while self.waiting:
                step, scalars = self.waiting.popleft()
                for listener in tuple(self.listeners):
                    listener(step, dict(scalars))
        finally:
            self._announcing.release()

    def close(self) -> None:
        pass
