"""A case builds a model, has it watched once, trains, and returns an error, where lower is better.

No fault is planted in a tensor: a run has only the bug, or the bad record, that its source describes. What counts as
the right finding is model-labelled.
"""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import NamedTuple

BUGS, HEALTHY, DOWNLOADS = {}, {}, set()


class Bug(NamedTuple):
    train: Callable
    source: str
    cause: str
    kind: str
    """Those that a right finding may have. Empty where hooklog has no rule for such a bug."""
    layers: str
    """Globs of those that a right finding may name."""
    says: str
    """Words that its message must hold, where one kind has several causes."""
    true_of_the_twin: str
    """Kinds of trouble that the fixed twin really has. The case says how that is known."""

    needs_check: bool
    """Only an experiment can show it."""

    def is_named_by(self, finding):
        is_there = any(fnmatchcase(finding.layer, pattern) for pattern in self.layers.split())
        return finding.kind in self.kind.split() and is_there and self.says in finding.message


def bug(report, cause, kind="", layers="*", says="", true_of_the_twin="", needs_check=False):
    def register(train):
        source = f"https://github.com/{report}"
        BUGS[train.__name__] = Bug(train, source, cause, kind, layers, says, true_of_the_twin, needs_check)

    return register


def healthy(train):
    HEALTHY[train.__name__] = train


def downloads(train):
    """A healthy run that loads a pretrained model by name."""
    DOWNLOADS.add(train.__name__)
    healthy(train)
