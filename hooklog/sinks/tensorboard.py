"""TensorBoard's event files: those of a SummaryWriter that the user lent, or a file of hooklog's own."""

import os
import time
from collections.abc import Sequence
from typing import Any

from hooklog.config import Config, checks
from hooklog.problems import Problems
from hooklog.schema import tags
from hooklog.sinks import borrowed, event_file, wire
from hooklog.sinks.events import events_of
from hooklog.sinks.folders import Folder, announced_run_folder
from hooklog.sinks.sink import Delivery


def check_destination(destination: object) -> None:
    is_path = isinstance(destination, str | os.PathLike) and os.fspath(destination)
    if not (destination is None or is_path or hasattr(destination, "_get_file_writer")):
        raise checks.refuse("writer", destination, "a SummaryWriter, a folder or a URL")


def _is_original(name: str) -> bool:
    """A writer's names end in a counter, and a backup's in `.bak` or the like."""
    return name.startswith("events.") and name[-1].isdigit()


class TensorBoardSink:
    def __init__(self, destination: Any, config: Config, problems: Problems) -> None:
        self._problems, self._bins, self._folds_tails = problems, config.bins, config.tails == "fold"
        # Every earlier or rival writer of the same tags has put this in its file.
        self._mark = tags.tag(tags.TEXT, tags.FORMAT, config.tag_prefix)
        self._documents: dict[str, str] = {}
        self._documents_are_in: tuple[int, int] | None = None
        self._writer: Any = None
        self._file: event_file.EventFile | None = None
        if destination is None:
            destination = announced_run_folder()
        if isinstance(destination, str | os.PathLike):
            self.folder = Folder(os.fspath(destination))
            self.folder.check_writable()
            self._file = event_file.share(self.folder)
        else:
            self.folder = Folder(os.fspath(destination._get_file_writer().get_logdir()))
            if self.folder.can_append and borrowed.can_carry(destination):
                self._writer = destination
            else:
                self._use_own_file()
        self._found = self.folder.event_files()
        self._has_written = False
        self.holds_earlier_steps = self.folder.mentions(self._mark, self._found)

    def __str__(self) -> str:
        return self.folder.location

    def _look_for_a_rival(self) -> None:
        changed = (name for name, size in self.folder.event_files().items() if size != self._found.get(name))
        others = [name for name in changed if f".{event_file.this_process()}." not in name and _is_original(name)]
        if self.folder.mentions(self._mark, others):
            self._problems.warn(
                "rival",
                f"another process is writing the same tags to {self.folder.location}, so one run will hide the other. "
                "Give each job a folder of its own.",
            )

    def _generation(self) -> int:
        """Changes whenever the next write starts a new file."""
        if self._writer is not None and self._writer.file_writer is None:
            self._problems.warn(
                "writer closed",
                "the SummaryWriter was closed while hooklog still had samples for it. They go to a new event file "
                "in the same folder. Close the watcher before the writer to keep one file.",
            )
            self._use_own_file()
        if self._file is None:
            return -1
        if self._file.has_vanished():
            self._problems.warn(
                "vanished",
                f"the event file in {self.folder.location} has gone, with the steps in it. A new one is started.",
            )
        return self._file.generation

    def write(self, delivery: Delivery) -> None:
        # A new file must stand on its own, and readers take a new format document as the start of a resumed run.
        if (place := (self._generation(), delivery.attempt)) != self._documents_are_in:
            self._documents, self._documents_are_in = {}, place
        texts = [wire.text(tag, text) for tag, text in delivery.documents.items() if self._documents.get(tag) != text]
        events = [wire.event(delivery.step, time.time(), texts)] if texts else []
        for entry in delivery.entries:
            events += events_of(entry, self._bins, self._folds_tails)
        self._append(events)
        self._documents = dict(delivery.documents)

    def _append(self, events: Sequence[bytes]) -> None:
        if not self._has_written:
            self._has_written = True
            self._look_for_a_rival()
        if self._file is not None:
            self._file.write(events)
            return
        try:
            borrowed.write(self._writer, events)
        except Exception:
            if self._writer.file_writer is not None:
                self._use_own_file()  # a SummaryWriter never recovers
                raise
            self._generation()
            self._append(events)

    def _use_own_file(self) -> None:
        self._writer, self._file = None, event_file.share(self.folder)

    def close(self) -> None:
        self._writer = self._file = None
        if self._has_written:
            self._look_for_a_rival()
