from hooklog.stats.summary import Array

def fit(
    draw: Array, low: float, high: float, finite: int, bins: int, fold: bool, tail_share: float, far: float, /
) -> tuple[float, float, bytes, bytes]:
    """The fields of a `Histogram`. `draw` is sorted float32, and its ends are overwritten with `low` and `high`."""
