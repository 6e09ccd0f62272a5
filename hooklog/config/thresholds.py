"""How far a figure must go before it is a finding. docs/findings.md says how each rule uses them."""

import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, fields
from typing import Any

from hooklog.config import checks
from hooklog.errors import ConfigError
from hooklog.patterns import name_test
from hooklog.schema.documents import KINDS

_SHARE = {"check": checks.share}
_FACTOR = {"check": checks.number(lambda value: value > 1, "a factor above 1")}


def _muted(name: str, value: object) -> tuple[str, ...]:
    entries = value if isinstance(value, Sequence | Set) and not isinstance(value, str) else [value]
    checked = []
    for entry in () if value is None else entries:
        if not isinstance(entry, str):
            raise checks.refuse(name, entry, "a kind such as 'dead_units', or 'dead_units:blocks.*' with no space")
        kind, colon, pattern = (part.strip() for part in entry.partition(":"))
        if kind not in KINDS:
            raise checks.unknown("kind of finding", kind, KINDS)
        try:
            name_test(pattern)
        except re.error as error:
            raise ConfigError(f"{name}: {pattern!r} is not a regular expression: {error}.") from None
        checked.append(kind + colon + pattern)
    return tuple(checked)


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

    loss_spike: float = field(default=6.0, metadata=_FACTOR)
    """Factor by which a loss lies further above the recent median than any recent loss did."""

    collapse: float = field(default=0.02, metadata=_SHARE)
    """Share of its size by which an output must vary over a batch."""

    input_scale: float = field(default=25.0, metadata=_FACTOR)
    """Root mean square of the model's input."""

    patience: int = field(default=2, metadata={"check": checks.whole(1)})
    """Samples in a row before `no_gradient` and `not_updated` are reported."""

    ignore: tuple[str, ...] = field(default=(), metadata={"check": _muted})
    """Findings that are not wanted: "kind", or "kind:pattern" for those in layers whose names match."""

    def mutes(self, kind: str, layer: str, prefix: str) -> bool:
        patterns = [pattern for muted, _, pattern in (entry.partition(":") for entry in self.ignore) if muted == kind]
        segments = layer.split(".")
        names = [stem + ".".join(segments[:end]) for stem in ("", prefix) for end in range(1, len(segments) + 1)]
        return any(not pattern or any(map(name_test(pattern), names)) for pattern in patterns)


def check_thresholds(given: Mapping[Any, Any]) -> dict[str, Any]:
    known = {entry.name: entry.metadata["check"] for entry in fields(Thresholds)}
    for name in given:
        if name not in known:
            raise checks.unknown("threshold", name, known)
    return {name: known[name](f"diagnose.{name}", value) for name, value in given.items()}
