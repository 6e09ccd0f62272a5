"""A case builds a model, calls `watch(model)` once, trains, and returns an error, where lower is better.

No fault is planted in a tensor: a run has only the bug, or the bad record, that its source describes. What counts as
the right finding is model-labelled.
"""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import NamedTuple

BUGS, HEALTHY = {}, {}


class Bug(NamedTuple):
    train: Callable
    source: str
    cause: str
    kind: str
    layers: str
    """Globs of those that a right finding may name."""
    says: str
    """Words that its message must hold, where one kind has several causes."""

    def is_named_by(self, finding):
        is_there = any(fnmatchcase(finding.layer, pattern) for pattern in self.layers.split())
        return finding.kind in self.kind.split() and is_there and self.says in finding.message


def bug(report, cause, kind, layers="*", says=""):
    def register(train):
        BUGS[train.__name__] = Bug(train, f"https://github.com/{report}", cause, kind, layers, says)

    return register


def healthy(train):
    HEALTHY[train.__name__] = train
