"""Trace a fault back to the layer where it starts. Samples and the flight recorder share this."""

from collections.abc import Sequence

from hooklog.figures.records import Layer


def gradient_origin(
    last_affected: str, consumer: tuple[str, Layer] | None, consumer_is_odd: bool = False
) -> tuple[str, str]:
    """The layer to name, and the place in words.

    A backward meets a fault first at the output of `last_affected`, so it arose in the layer that ran next or
    in code between the two. PyTorch's own layers only pass gradients on, unless their forward is odd as well.
    """
    if consumer is None:
        return last_affected, f"in the loss or other code after {last_affected}"
    name, layer = consumer
    if layer.stock and not consumer_is_odd:
        return last_affected, f"between {last_affected} and {name} (a function or hook on that output)"
    return name, f"in the backward of {name}, or in code between {last_affected} and it"


def forward_origin(poisoned: Sequence[bool], nonfinite: Sequence[bool]) -> int | None:
    """The position where NaN or +inf first shows, or of the -inf that led straight up to it."""
    position = next((index for index, flag in enumerate(poisoned) if flag), None)
    while position and nonfinite[position - 1]:
        position -= 1
    return position
