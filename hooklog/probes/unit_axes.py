"""Which axis of a layer's output holds its features or channels."""

from hooklog.stats.records import Layer

_MOST_SHAPES = 1000


class UnitAxes:
    """Remembers the shapes of one sample's outputs, since an activation has the units of the layer that fed it."""

    def __init__(self) -> None:
        self._by_shape: dict[tuple[int, ...], int] = {}

    def of(self, layer: Layer, shape: tuple[int, ...]) -> int | None:
        """None where it cannot be told. Three dimensions alone are ambiguous."""
        axis, rank = layer.unit_axis, len(shape)
        if axis is None:
            return None if rank < 2 else self._by_shape.get(shape, None if rank == 3 else 1)
        if rank < 2 or rank < -axis:
            return None
        if rank > 2 and len(self._by_shape) < _MOST_SHAPES:
            self._by_shape[shape] = axis
        return axis
