"""TensorBoard's event files: those of a SummaryWriter that the user lent, or a file of hooklog's own."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from hooklog.config import Config, checks
from hooklog.problems import Problems
from hooklog.schema import tags
from hooklog.sinks import borrowed, event_file, wire
from hooklog.sinks.events import events_of
from hooklog.sinks.folders import OWN_SUBFOLDER, Folder, announced_run_folder
from hooklog.sinks.sink import Delivery

UNDECIDED = object()
"""The destination of a session that `hooklog run` has started, until its model is seen to train."""


def check_destination(destination: object) -> None:
    is_unset = destination is None or destination is UNDECIDED
    if not (is_unset or _is_path(destination) or hasattr(destination, "_get_file_writer")):
        raise checks.refuse("writer", destination, "a SummaryWriter, a folder or a URL")


def check_log_dir(log_dir: object) -> None:
    if log_dir is not None and not _is_path(log_dir):
        raise checks.refuse("log_dir", log_dir, "a folder or a URL")


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and bool(os.fspath(value))


def _is_original(name: str) -> bool:
    """A writer's names end in a counter, and a backup's in `.bak` or the like."""
    return name.startswith("events.") and name[-1].isdigit()


class TensorBoardSink:
    """Writes the run's record as events, through the user's SummaryWriter or to a file of hooklog's own."""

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
        else:
            self.folder = Folder(os.fspath(destination._get_file_writer().get_logdir()))
            if self.folder.can_append and borrowed.can_carry(destination):
                self._writer = destination
        self._has_a_lender = not _is_path(destination)
        self._folders = [self.folder]
        if self.folder.has_one_live_file:
            self._folders.append(self.folder.subfolder(OWN_SUBFOLDER))
        self._found = [folder.event_files() for folder in self._folders]
        self._has_written = False
        if self._writer is None and not self.folder.has_one_live_file:
            # Another watcher of this folder may close before this one's first write.
            self._file = event_file.share(self.folder)
        self.holds_earlier_steps = any(
            folder.mentions(self._mark, found) for folder, found in zip(self._folders, self._found)
        )

    def __str__(self) -> str:
        return self.folder.location

    def _has_a_rival_in(self, folder: Folder, found: Mapping[str, int]) -> bool:
        changed = (name for name, size in folder.event_files().items() if size != found.get(name))
        others = [name for name in changed if f".{event_file.this_process()}." not in name and _is_original(name)]
        return folder.mentions(self._mark, others)

    def _look_for_a_rival(self) -> None:
        if any(map(self._has_a_rival_in, self._folders, self._found)):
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
            self._writer = None
        if self._writer is not None:
            return -1
        if self._file is None:
            self._file = event_file.share(self._folder_for_own_file())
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
        if events:
            self._append(events, any(entry.is_sample or entry.is_capture for entry in delivery.entries))
        self._documents = dict(delivery.documents)

    def _append(self, events: Sequence[bytes], has_a_sample: bool) -> None:
        if not self._has_written:
            self._has_written = True
            self._look_for_a_rival()
        if self._file is not None:
            self._file.write(events, has_a_sample)
            return
        try:
            borrowed.write(self._writer, events)
        except Exception:
            if self._writer.file_writer is not None:
                self._writer = None  # a SummaryWriter never recovers
                raise
            self._generation()
            self._append(events, has_a_sample)

    def _folder_for_own_file(self) -> Folder:
        """Chosen at the first write, since the user's own writer may be made after `watch`."""
        if not self.folder.has_one_live_file:
            return self.folder
        is_shared = self._has_a_lender or not all(map(event_file.is_own, self.folder.event_files()))
        # A resumed run stays where it was, or TensorBoard would show it as two.
        return self._folders[1] if is_shared or self._found[1] else self.folder

    def close(self) -> None:
        self._writer = self._file = None
        if self._has_written:
            self._look_for_a_rival()
