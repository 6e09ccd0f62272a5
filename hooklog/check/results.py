"""The list of checks, and what each of them can come to."""

from typing import NamedTuple

PASSED, FOUND, NOT_DECIDED, NOT_CHECKED = "passed", "found", "not decided", "not checked"

KIND_OF = {
    "later_tokens": "leak",
    "other_examples": "leak",
    "padding": "leak",
    "eval_dropout": "eval_mismatch",
    "eval_inputs": "eval_mismatch",
    "first_loss": "bad_start",
    "unfilled_buffers": "bad_start",
    "added_tokens": "bad_start",
    "checkpoint": "bad_start",
    "repeated_batch": "repeated_batch",
    "same_positions": "collapse",
    "train_mode": "wrong_mode",
}
"""Each check, with the kind of finding that it makes."""


class Result(NamedTuple):
    """The outcome of one check. Where the status is `FOUND`, the detail is the finding's message."""

    status: str
    detail: str = ""
    layer: str = ""


class CannotRunError(Exception):
    """An experiment cannot be made on this model or batch. Its text is the reason that the user reads."""


def found(layer: str, message: str) -> Result:
    return Result(FOUND, message, layer)


def passed(note: str = "") -> Result:
    return Result(PASSED, note)


def not_decided(reason: str) -> Result:
    return Result(NOT_DECIDED, reason)


def not_checked(reason: str) -> Result:
    return Result(NOT_CHECKED, reason)
