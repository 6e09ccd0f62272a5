"""Numbers, names, tables and sparklines for a terminal."""

import json
import textwrap
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from hooklog.schema import metrics
from hooklog.schema.metrics import Metric
from hooklog.schema.names import printable
from hooklog.view.figures import Points, Steps

WIDTH, HEIGHT = 120, 60
_BARS = "▁▂▃▄▅▆▇█"
# For a terminal or a pipe that cannot encode them. Each stand-in is one column wide too.
TO_ASCII = str.maketrans(f"{_BARS}…×÷", "_.-=+*#@~x/")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def figure(metric: Metric, value: float | None, digits: int = 3) -> str:
    if value is None:
        return "-"
    if metric.base == metrics.ACTIVATION_NONFINITE or metric.kind == "index":
        return f"{value:.0f}"
    return f"{value:.{max(0, digits - 3)}%}" if metric.kind == "share" else f"{value:.{digits}g}"


def factor(value: float, usual: float) -> str:
    if not value or not usual:
        return "from 0" if value else "to 0"
    sign, size = ("×", value / usual) if value >= usual else ("÷", usual / value)
    return f"{sign}{float(f'{size:.3g}'):g}"


def as_json(fields: dict[str, Any]) -> str:
    """JSON has no NaN or inf, and null already means "not recorded". So they become strings."""
    return json.dumps(json.loads(json.dumps(fields), parse_constant=lambda word: str(float(word))), indent=2)


def width_of(text: str) -> int:
    return len(text) if text.isascii() else sum(1 + (unicodedata.east_asian_width(one) in "WF") for one in text)


def shortened(name: str, most: int) -> str:
    """The end of a long name tells layers apart, so the start is what gets cut."""
    name = printable(name)
    if width_of(name) <= most:
        return name
    name = name[-most:]
    while width_of(name) >= most:
        name = name[1:]
    return f"…{name}"


def clipped(line: str, most: int = WIDTH) -> str:
    return shortened(printable(line)[::-1], most)[::-1]


def wrapped(message: str, indent: str = "") -> list[str]:
    return textwrap.wrap(printable(message), WIDTH, initial_indent=indent, subsequent_indent=indent)


def table(cells: Sequence[Sequence[str]], left: int, name_column: int | None = None) -> list[str]:
    """The first `left` columns stand left. Names are shortened to fit the screen, if their column is given."""
    rows = [list(map(printable, row)) for row in cells]
    widths = [max(map(width_of, column)) for column in zip(*rows)]
    if name_column is not None and (excess := sum(widths) + 2 * (len(widths) - 1) - WIDTH) > 0:
        widths[name_column] = max(12, widths[name_column] - excess)
        for row, name in zip(rows, _fitted([row[name_column] for row in rows], widths[name_column])):
            row[name_column] = name
        widths[name_column] = max(width_of(row[name_column]) for row in rows)

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - width_of(cell))
        return cell + gap if column < left else gap + cell

    return ["  ".join(padded(*entry) for entry in enumerate(row)).rstrip() for row in rows]


def _fitted(names: list[str], most: int) -> list[str]:
    """Names that share their start lose the same part of it, and so stay aligned."""
    longest = max(names, key=width_of)
    head = longest[: longest.find(".", width_of(longest) - most) + 1]
    following = longest.removeprefix(head).partition(".")[0]
    others = [name for name in names if not name.startswith(head)]
    if not any(name.split(".")[head.count(".") :][:1] == [following] for name in others):
        return [shortened(f"…{name[len(head) :]}" if head and name not in others else name, most) for name in names]

    # The start tells them apart, as with an encoder's and a decoder's blocks. So the middle goes.
    def without_middle(name: str) -> str:
        start = clipped(name.partition(".")[0], most // 3)
        return name if width_of(name) <= most else start + shortened(name, most - width_of(start))

    return list(map(without_middle, names))


def cut_to(lines: list[str], most: int | None, rest: str) -> list[str]:
    """`rest` says what stands for the others, with `{}` for their number."""
    if most is None or len(lines) <= most:
        return lines
    return [*lines[: most - 1], rest.format(len(lines) - most + 1)]


def sparkline(points: Points, first: int, last: int, width: int) -> str:
    """A place shows its greatest value, since a mean would hide a spike. `!` is NaN or inf."""
    steps, values = points
    finite = np.isfinite(values)
    is_log = finite.any() and values[finite].min() > 0 and values[finite].max() > 30 * values[finite].min()
    with np.errstate(invalid="ignore", divide="ignore"):
        heights = np.log(values) if is_log else values
    low, high = (heights[finite].min(), heights[finite].max()) if finite.any() else (0, 0)
    # A norm that is clipped at every step differs only by rounding.
    varies = high - low > 1e-4 * abs(high)
    places, line = place_of(steps, first, last, width), [" "] * width
    for place in np.unique(places):
        own = heights[places.searchsorted(place) : places.searchsorted(place, "right")]
        level = (own.max() - low) / (high - low) if varies else 0
        bar = _BARS[round(level * (len(_BARS) - 1))] if np.isfinite(own).all() else "!"
        end = places[-1] + 1
        line[place:end] = bar * (end - place)  # a sample stands until the next
    return "".join(line)


def place_of(steps: Steps, first: int, last: int, width: int) -> Steps:
    return ((steps - first) / max(1, last - first) * (width - 1)).round().astype(np.int64)
