"""Where every warning and failure goes, so that logging never kills a run."""

import os
import sys
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import FrameType

from hooklog.errors import HookLogError, HookLogWarning
from hooklog.schema.names import printable

_LIBRARY_FOLDERS = tuple(f"{os.sep}{name}{os.sep}" for name in ("torch", "contextlib.py"))
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_PACKAGE_FOLDER = os.path.dirname(__file__) + os.sep


class Problems:
    """Any thread may report. The training thread delivers, at a point where raising does no harm."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.waiting: deque[str | HookLogError] = deque()
        self.failures = 0
        self._causes: set[object] = set()

    def warn(self, cause: object, message: str) -> None:
        """Name something that is left out, once for each cause."""
        if cause not in self._causes:
            self._causes.add(cause)
            self.waiting.append(_for_a_terminal(message))

    def fail(self, doing: str, error: BaseException, outcome: str = "What it affects is left out.") -> None:
        """Report a failure of hooklog's own: a warning, or under `strict` an error at the next delivery."""
        # What is not supported is one cause, wherever it is met.
        cause = str(error) if isinstance(error, NotImplementedError) else (doing, type(error))
        if not self.strict:
            self.warn(cause, f"{_describe(doing, error)} {outcome} Training goes on; strict=True would raise this.")
        elif cause not in self._causes:
            self._causes.add(cause)
            failure = HookLogError(f"hooklog {_describe(doing, error)}")
            failure.__cause__ = error
            self.waiting.append(failure)

    def fail_now(self, doing: str, error: Exception, subject: str = "") -> None:
        """As `fail`, for the training thread, where `strict` raises on the spot. `subject` is the layer."""
        if isinstance(error, HookLogError | HookLogWarning):
            raise error
        self.failures += 1
        if self.strict:
            raise HookLogError(f"hooklog {_describe(f'{doing} of {subject}' if subject else doing, error)}") from error
        self.fail(doing, error, f"What it affects is left out{f', starting with {subject}' if subject else ''}.")

    @contextmanager
    def guard(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail_now(doing, error)

    def deliver(self) -> None:
        while self.waiting:
            problem = self.waiting.popleft()
            if isinstance(problem, HookLogError):
                raise problem
            warnings.warn(f"hooklog: {problem}", HookLogWarning, stacklevel=_depth_of_user_code())


def listed(names: Iterable[object], most: int = 3) -> str:
    """A few names for a message."""
    items = [printable(str(name)) for name in names]
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def users_line() -> str:
    """The innermost call under way that is in the user's own code, or else in a library other than torch."""
    frame: FrameType | None = sys._getframe(1)
    found = ""
    while frame is not None:
        path = frame.f_code.co_filename
        if not _is_library(path):
            line = f"{os.path.basename(path)}:{frame.f_lineno}"
            if "-packages" not in path and not path.startswith(("<frozen", _STANDARD_LIBRARY)):
                return line
            found = found or line
        frame = frame.f_back
    return found


def _describe(doing: str, error: BaseException) -> str:
    return _for_a_terminal(f"failed while {doing} ({type(error).__name__}: {error}).")


def _for_a_terminal(message: str) -> str:
    """A user's name may hold control codes. Line breaks stay, since the text of a library's error often has some."""
    return "\n".join(map(printable, message.split("\n")))


def _depth_of_user_code() -> int:
    depth, frame = 1, sys._getframe(1)
    while frame.f_back is not None and _is_library(frame.f_code.co_filename):
        depth, frame = depth + 1, frame.f_back
    return depth


@lru_cache(maxsize=256)
def _is_library(path: str) -> bool:
    return path.startswith(_PACKAGE_FOLDER) or any(folder in path + os.sep for folder in _LIBRARY_FOLDERS)
