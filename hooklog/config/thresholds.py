"""How far a figure must go before it is a finding. docs/findings.md says how each rule uses them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from hooklog.config import checks

_SHARE = {"check": checks.share}
_FACTOR = {"check": checks.number(lambda value: value > 1, "a factor above 1")}


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """Set through `diagnose={"dead_units": 0.9}`."""

    dead_units: float = field(default=0.7, metadata=_SHARE)
    """Share of a layer's units that are off."""

    dead_units_rise: float = field(default=0.35, metadata=_SHARE)
    """Rise in that share between two samples, which counts a little short of `dead_units`."""

    saturation: float = field(default=0.75, metadata=_SHARE)
    """Share of a tanh's or sigmoid's values within 0.01 of its ends."""

    vanishing_gradient: float = field(default=1e4, metadata=_FACTOR)
    """Factor by which the gradient shrinks on its way back to the first layers."""

    exploding_gradient: float = field(default=30.0, metadata=_FACTOR)
    """Factor by which a gradient exceeds its own history or the layers after it. Over the whole depth, its square."""

    exploding_activation: float = field(default=30.0, metadata=_FACTOR)
    """Factor by which an output exceeds its own history or the layers before it. Over the whole depth, its square."""

    fp16_limit: float = field(default=0.5, metadata=_SHARE)
    """Share of the largest float16 value that a float16 output may reach."""

    attention_logit: float = field(default=100.0, metadata=_FACTOR)
    """Size of an attention logit, once the entropy has collapsed. Otherwise ten times this."""

    starved_experts: float = field(default=0.5, metadata=_SHARE)
    """Share of a router's experts that get under a tenth of an even load."""

    patience: int = field(default=2, metadata={"check": checks.whole(1)})
    """Samples in a row before `no_gradient` and `not_updated` are reported."""


def check_thresholds(given: Mapping[Any, Any]) -> dict[str, Any]:
    known = {entry.name: entry.metadata["check"] for entry in fields(Thresholds)}
    for name in given:
        if name not in known:
            raise checks.unknown("threshold", name, known)
    return {name: known[name](f"diagnose.{name}", value) for name, value in given.items()}
