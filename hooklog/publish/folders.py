"""A run's folder: on a local disk, or anywhere that fsspec reaches."""

import os
import shlex
import sys
import tempfile
import time
from typing import Any

from hooklog.errors import ConfigError

_SNIFFED_BYTES = 4 * 2**20


class Folder:
    def __init__(self, location: str) -> None:
        self.location = location
        self._remote: Any = None
        if "://" in location and not location.startswith("file://"):
            self._remote, self._path = _open_remote(location)
            self.identity = location.rstrip("/")
        else:
            # Absolute, so that a later chdir does not move the run.
            self.identity = self._path = os.path.realpath(os.path.expanduser(location.removeprefix("file://")))

    def check_writable(self) -> None:
        try:
            self.create()
            if self._remote is None:
                tempfile.TemporaryFile(dir=self._path).close()
            else:
                probe = f".hooklog-{os.getpid()}"
                self.append(probe, b"\n")
                self.remove(probe)
        except Exception as error:
            raise ConfigError(f"Cannot write to the folder {self.location}: {error}. Choose another.") from error

    def create(self) -> None:
        (self._remote or os).makedirs(self._path, exist_ok=True)

    def append(self, name: str, data: bytes) -> None:
        with self._open(name, "ab") as file:
            file.write(data)

    def remove(self, name: str) -> None:
        (os.remove if self._remote is None else self._remote.rm)(f"{self._path}/{name}")

    def still_holds(self, name: str) -> bool:
        return bool((os.path if self._remote is None else self._remote).exists(f"{self._path}/{name}"))

    def mentions(self, text: str) -> bool:
        """Whether the start of an event file here holds this text."""
        try:
            paths = os.listdir(self._path) if self._remote is None else self._remote.ls(self._path, detail=False)
            for name in (path.rpartition("/")[2] for path in paths if "tfevents" in path):
                with self._open(name, "rb") as file:
                    if text.encode() in file.read(_SNIFFED_BYTES):
                        return True
        except OSError:
            pass  # only a warning depends on this
        return False

    def _open(self, name: str, mode: str) -> Any:
        return (open if self._remote is None else self._remote.open)(f"{self._path}/{name}", mode)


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
