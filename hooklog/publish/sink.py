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


class Sink:
    def __init__(self, destination: Any, problems: Problems) -> None:
        self._problems = problems
        self._writer: Any = None
        self._file: event_file.EventFile | None = None
        if destination is None:
            destination = announced_run_folder()
        if isinstance(destination, str | os.PathLike):
            self.folder = Folder(os.fspath(destination))
            self.folder.check_writable()
            self._file = event_file.share(self.folder)
        else:
            self._writer = destination
            self.folder = Folder(os.fspath(destination._get_file_writer().get_logdir()))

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
        if self._file is not None:
            self._file.release()
        self._writer = self._file = None
