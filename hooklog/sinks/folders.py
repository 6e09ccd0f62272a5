"""A run's folder: on a local disk, or anywhere that fsspec reaches."""

import contextlib
import os
import re
import shlex
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Iterable
from typing import Any

from hooklog.errors import ConfigError

_SNIFFED_BYTES = 4 * 2**20
# Object stores only pretend to append: gs:// replaces the object, and s3:// uploads it again.
_STORES_THAT_APPEND = ("memory", "sftp", "ssh", "smb", "hdfs")
PART = ".part"
"""In the name of a file that only continues another, where a store cannot append."""
OWN_SUBFOLDER = "hooklog-events"
"""Where hooklog's files go when another writer has the run's folder, and TensorBoard could follow only one of them."""


class Folder:
    """The few file operations that a run needs, alike on a disk and on a store."""

    def __init__(self, location: str) -> None:
        self._given = location
        self._remote: Any = None
        self.can_append = True
        self.has_one_live_file = False
        """TensorBoard never returns to a file here once it has seen one with a later name."""
        if "://" in location and not location.startswith("file://"):
            self._remote, self._path = _open_remote(location)
            self.identity = location.rstrip("/")
            self.can_append = location.partition("://")[0] in _STORES_THAT_APPEND
            self.has_one_live_file = not location.startswith("gs://")
        else:
            # Absolute, so that a later chdir does not move the run.
            self.identity = self._path = _resolved(location)

    @property
    def location(self) -> str:
        """The folder as the user spelled it, for as long as that leads here."""
        try:
            return self._given if self._remote is not None or _resolved(self._given) == self._path else self._path
        except OSError:  # the working directory has been deleted
            return self._path

    @property
    def is_remote(self) -> bool:
        return self._remote is not None

    def subfolder(self, name: str) -> "Folder":
        return Folder(f"{self.identity}/{name}")

    def check_writable(self) -> None:
        try:
            self.create()
            if self._remote is None:
                tempfile.TemporaryFile(dir=self._path).close()
            else:
                probe = f".hooklog-{uuid.uuid4().hex}"
                self.put(probe, b"\n")
                with contextlib.suppress(Exception):  # many buckets allow no deleting, and a run needs none
                    self.remove(probe)
        except Exception as error:
            raise ConfigError(f"Cannot write to the folder {self.location}: {error}. Choose another.") from error

    def create(self) -> None:
        (self._remote or os).makedirs(self._path, exist_ok=True)

    def append(self, name: str, data: bytes) -> None:
        # Some stores append only to a file that exists.
        with self._open(name, "ab" if self._remote is None or self.still_holds(name) else "wb") as file:
            file.write(data)

    def put(self, name: str, data: bytes) -> None:
        with self._open(name, "wb") as file:
            file.write(data)

    def remove(self, name: str) -> None:
        (os.remove if self._remote is None else self._remote.rm)(f"{self._path}/{name}")

    def still_holds(self, name: str) -> bool:
        return bool((os.path if self._remote is None else self._remote).exists(f"{self._path}/{name}"))

    def event_files(self) -> dict[str, int]:
        """The sizes of the folder's event files, by name. A file's later parts count as its own."""
        try:
            if self._remote is None:
                found = {file.name: file.stat().st_size for file in os.scandir(self._path) if "tfevents" in file.name}
            else:
                self._remote.invalidate_cache(self._path)
                found = {file["name"].rpartition("/")[2]: file["size"] for file in self._remote.ls(self._path, True)}
        except Exception:
            return {}  # no write should fail for want of a listing
        sizes: Counter[str] = Counter()
        for name, size in found.items():
            if "tfevents" in name:
                sizes[re.sub(rf"{re.escape(PART)}\d+$", "", name)] += size
        return sizes

    def mentions(self, text: str, names: Iterable[str]) -> bool:
        """Whether the start of one of these files holds this text."""
        for name in names:
            with contextlib.suppress(OSError), self._open(name, "rb") as file:
                if text.encode() in file.read(_SNIFFED_BYTES):
                    return True
        return False

    def _open(self, name: str, mode: str) -> Any:
        return (open if self._remote is None else self._remote.open)(f"{self._path}/{name}", mode)


def _resolved(location: str) -> str:
    return os.path.realpath(os.path.expanduser(location.removeprefix("file://")))


def announced_run_folder(parent: str = "runs") -> str:
    """A folder named for this moment that no other run has taken."""
    stem = os.path.join(parent, time.strftime("%Y-%m-%d_%H-%M-%S"))
    attempt = 1
    while True:
        path = stem if attempt == 1 else f"{stem}_{attempt}"
        try:
            os.makedirs(path)
        except FileExistsError:
            attempt += 1
        except OSError as error:
            raise ConfigError(f"Cannot create the folder {path}: {error}. Pass a folder to write to.") from error
        else:
            print(
                f"hooklog: writing to {path}. View it with: tensorboard --logdir {shlex.quote(parent)}",
                file=sys.stderr,
            )
            return path


def _open_remote(url: str) -> tuple[Any, str]:
    try:
        import fsspec

        system, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise ConfigError(
            f"Cannot write to {url}: {error}. A URL needs fsspec and its package for that store."
        ) from error
    return system, path.rstrip("/")
