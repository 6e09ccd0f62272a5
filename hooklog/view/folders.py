"""Finds the runs in a folder, on disk or behind a URL."""

import io
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

from hooklog.errors import RunError
from hooklog.schema import tags
from hooklog.schema.names import printable
from hooklog.sinks.folders import OWN_SUBFOLDER

# What sets a hooklog run apart from any other folder of event files, found without parsing them.
_MARK = f'"document": "{tags.FORMAT}"'.encode()
_CHUNK_BYTES = 1 << 20
_MOST_LISTED = 20
_OWN_NAME = re.compile(r"events\.out\.tfevents\.\d+\..*\.hooklog\d+(\.part\d+)?")
_COMPARED_BYTES = 1 << 16


@dataclass(frozen=True)
class StoredFile:
    """One event file, on a disk or on a store."""

    folder: str
    name: str
    size: int
    open: Callable[[], IO[bytes]]

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.name}"

    @property
    def run(self) -> str:
        """On an object store, hooklog's files may lie in a subfolder of the folder that the user's own writer has."""
        parent, name = os.path.split(self.folder)
        return parent or os.curdir if name == OWN_SUBFOLDER else self.folder

    @property
    def is_named_by_hooklog(self) -> bool:
        return bool(_OWN_NAME.fullmatch(self.name))


def find_run(location: str) -> list[StoredFile]:
    """The event files, oldest first, of the run that is `location` or is alone below it."""
    root, runs = find_runs(location)
    if len(runs) > 1:
        listed = "".join(f"\n  {printable(files[0].run)}" for files in runs[:_MOST_LISTED])
        more = f"\n  and {len(runs) - _MOST_LISTED} more" if len(runs) > _MOST_LISTED else ""
        raise RunError(f"{root} holds {len(runs)} hooklog runs. Name one of them:{listed}{more}")
    return runs[0]


def find_runs(location: str) -> tuple[str, list[list[StoredFile]]]:
    """The folder, and the event files of the run that it is, or else of each run below it."""
    if "://" in location:
        root, files = _files_at_url(location if location.endswith(("://", ":///")) else location.rstrip("/"))
    else:
        root = os.path.normpath(os.path.expanduser(location))
        if os.path.isfile(root) and _is_event_file(os.path.basename(root)):
            root = os.path.dirname(root) or os.curdir
        files = _files_on_disk(root)
    folders: dict[str, list[StoredFile]] = defaultdict(list)
    for file in sorted(files, key=_age):
        folders[file.run if file.folder != root else root].append(file)

    if any(map(_has_mark, folders.get(root, []))):
        return root, [without_copies(folders[root])]
    if runs := [folder for folder in folders if folder != root and any(map(_has_mark, folders[folder]))]:
        return root, [without_copies(folders[run]) for run in sorted(runs, key=_in_natural_order)]
    reason = "hooklog has written nothing to its event files" if folders else "it has no event files"
    raise RunError(f"{root} holds no hooklog run: {reason}. Give the folder that hooklog.watch wrote to.")


def without_copies(files: list[StoredFile]) -> list[StoredFile]:
    """A backup or a half-finished download would read as a resume from the start, and hide the steps that it lacks."""
    if len(files) == 1 or all(file.is_named_by_hooklog for file in files):
        return files
    heads: dict[str, bytes] = {}
    for file in sorted(files, key=lambda file: (-file.size, not file.name.startswith("events."), len(file.name))):
        with file.open() as stream:
            head = stream.read(_COMPARED_BYTES)
        if not any(other.startswith(head) for other in heads.values()):
            heads[file.name] = head
    return [file for file in files if file.name in heads]


def _files_on_disk(root: str) -> Iterator[StoredFile]:
    if not os.path.isdir(root):
        raise _not_a_folder(root, exists=os.path.exists(root))
    seen = {os.path.realpath(root)}
    for folder, children, names in os.walk(root, followlinks=True):
        # A link such as `latest` is not a second run, and a link to a parent must not loop.
        for child in sorted(children, key=lambda name: os.path.islink(os.path.join(folder, name))):
            target = os.path.realpath(os.path.join(folder, child))
            if target in seen:
                children.remove(child)
            seen.add(target)
        yield from _among(folder, names)


def files_in(folder: str) -> list[StoredFile]:
    """The event files in one folder on disk, oldest first."""
    return sorted(_among(folder, os.listdir(folder)), key=_age)


def _among(folder: str, names: list[str]) -> Iterator[StoredFile]:
    for name in names:
        path = os.path.join(folder, name)
        if _is_event_file(name) and os.path.isfile(path):
            yield StoredFile(folder, name, os.path.getsize(path), partial(_open_on_disk, path))


def _open_on_disk(path: str) -> IO[bytes]:
    return open(path, "rb", buffering=_CHUNK_BYTES)


def _files_at_url(url: str) -> tuple[str, Iterator[StoredFile]]:
    try:
        import fsspec

        filesystem, root = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise RunError(f"Cannot open {url}: {error}") from error
    # Remote listings are cached, and a live run has grown since the last one.
    filesystem.invalidate_cache()
    if _is_event_file(root.rpartition("/")[2]) and filesystem.isfile(root):
        url, root = url.rpartition("/")[0], root.rpartition("/")[0]
    if not filesystem.isdir(root):
        raise _not_a_folder(url, exists=filesystem.exists(root))
    return url, _files_in_store(filesystem, root, url)


def _files_in_store(filesystem: Any, root: str, url: str) -> Iterator[StoredFile]:
    for path, details in filesystem.find(root, detail=True).items():
        below, _, name = ("/" + path.removeprefix(root).lstrip("/")).rpartition("/")
        if _is_event_file(name):
            opener = _fetched if details["size"] <= _CHUNK_BYTES else _streamed
            yield StoredFile(url + below, name, details["size"], partial(opener, filesystem, path))


def _fetched(filesystem: Any, path: str) -> IO[bytes]:
    """A live run's latest file may be replaced by a longer one at any time, which fails a read in pieces."""
    return io.BytesIO(filesystem.cat_file(path))


def _streamed(filesystem: Any, path: str) -> IO[bytes]:
    stream: IO[bytes] = filesystem.open(path, "rb")
    return stream


def _not_a_folder(location: str, exists: bool) -> RunError:
    problem = "is a file, and no event file" if exists else "does not exist"
    return RunError(f"{location} {problem}. Give the folder that hooklog.watch wrote to.")


def _is_event_file(name: str) -> bool:
    return "tfevents" in name


def _age(file: StoredFile) -> list[str]:
    """Names begin with the time and end with a counter."""
    return _in_natural_order(file.name)


def _in_natural_order(name: str) -> list[str]:
    """10 must follow 9."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _has_mark(file: StoredFile) -> bool:
    with file.open() as stream:
        tail = b""
        while chunk := stream.read(_CHUNK_BYTES):
            if _MARK in tail + chunk:
                return True
            tail = chunk[-len(_MARK) :]
    return False
