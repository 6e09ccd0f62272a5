"""The table that `make gpu-check` prints, in Markdown."""

from .timing import PATHS

MOST_FOR_A_SAMPLED_STEP, MOST_FOR_THE_DEFAULTS = 1.15, 0.005
COLUMNS = ("mode", "tool", "ms a step", "÷ unwatched", "at the defaults", "syncs added", "peak MB, used / reserved")
LEGEND = (
    "hooklog's step is a sampled one, with its hooks put on and taken off. The defaults' extra time is over 50 steps.\n"
    f"Targets: no sync, a sampled step within {MOST_FOR_A_SAMPLED_STEP} times an unwatched one, the defaults within "
    f"{MOST_FOR_THE_DEFAULTS:.1%}."
)


def table(rows, judges):
    """With `judges`, each figure of hooklog's that misses its target is marked."""
    lines = [COLUMNS, ["---"] * len(COLUMNS), *(cells(row, judges and row["tool"] in PATHS) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + f"\n\n{LEGEND}"


def cells(row, judges):
    def cell(value, form, most=None):
        missed = judges and most is not None and value is not None and value > most
        return "" if value is None else format(value, form) + (" MISSED" if missed else "")

    defaults = cell(row["defaults"], "+.2%", MOST_FOR_THE_DEFAULTS)
    return (
        row["mode"],
        row["tool"],
        cell(row["seconds"] * 1e3, ".1f"),
        cell(row["ratio"], ".3f", MOST_FOR_A_SAMPLED_STEP),
        defaults and f"{defaults} (± {row['doubt']:.2%})",
        cell(row["syncs"], "d", 0),
        " / ".join(f"{size / 2**20:.0f}" for size in row["peak"] or ()),
    )
