"""Where events go: a SummaryWriter that the user lent, or a file of hooklog's own."""

import os
from collections.abc import Sequence
from typing import Any

from hooklog.config import checks
from hooklog.problems import Problems
from hooklog.publish import borrowed, event_file
from hooklog.publish.folders import Folder, announced_run_folder


def check_destination(destination: object) -> None:
    is_path = isinstance(destination, str | os.PathLike) and os.fspath(destination)
    if not (destination is None or is_path or hasattr(destination, "_get_file_writer")):
        raise checks.refuse("writer", destination, "a SummaryWriter, a folder or a URL")


def _is_original(name: str) -> bool:
    """A writer's names end in a counter, and a backup's in `.bak` or the like."""
    return name.startswith("events.") and name[-1].isdigit()


class Sink:
    def __init__(self, destination: Any, problems: Problems, mark: str) -> None:
        """`mark` is text that every earlier or rival writer of the same tags has put in its file."""
        self._problems, self._mark = problems, mark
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
        self.holds_earlier_steps = self.folder.mentions(mark, self._found)

    def _look_for_a_rival(self) -> None:
        changed = (name for name, size in self.folder.event_files().items() if size != self._found.get(name))
        others = [name for name in changed if f".{event_file.this_process()}." not in name and _is_original(name)]
        if self.folder.mentions(self._mark, others):
            self._problems.warn(
                "rival",
                f"another process is writing the same tags to {self.folder.location}, so one run will hide the other. "
                "Give each job a folder of its own.",
            )

    def generation(self) -> int:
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

    def write(self, events: Sequence[bytes]) -> None:
        """When this returns the events are on disk."""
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
            self.generation()
            self.write(events)

    def _use_own_file(self) -> None:
        self._writer, self._file = None, event_file.share(self.folder)

    def close(self) -> None:
        self._writer = self._file = None
        if self._has_written:
            self._look_for_a_rival()
