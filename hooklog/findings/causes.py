"""One cause is one finding: of all that a sample shows, pick out what is new and explained by nothing else."""

from collections.abc import Sequence

from hooklog.findings.trace import Symptom

_FORWARD = {"dead_units", "saturation", "exploding_activation"}
_BACKWARD = {"vanishing_gradient", "exploding_gradient", "no_gradient"}
_CAN_CAUSE = {
    "exploding_activation": _FORWARD | _BACKWARD,
    "exploding_gradient": _FORWARD | _BACKWARD,
    "dead_units": {"dead_units", "exploding_activation"} | _BACKWARD,
    "saturation": _FORWARD | _BACKWARD,
    "vanishing_gradient": {"vanishing_gradient", "no_gradient"},
    "no_gradient": {"vanishing_gradient", "no_gradient"},
}

# For this many samples after a finding, all that it can cause is taken for its echo.
_ECHO_SAMPLES = 2

_Key = tuple[str, str]


class Causes:
    def __init__(self) -> None:
        self._sample = 0
        self._reported_at: dict[str, int] = {}
        """By kind."""
        self._explained: set[_Key] = set()
        self._unconfirmed: dict[_Key, int] = {}

    def adopt(self, kind: str, layer: str) -> bool:
        """Take in a finding made elsewhere. False if its cause has been reported already."""
        is_new = (kind, layer) not in self._explained and not self._is_echo(kind)
        self._explained.add((kind, layer))
        self._reported_at[kind] = self._sample
        return is_new

    def new_among(self, symptoms: Sequence[Symptom], step: int) -> list[Symptom]:
        self._sample += 1
        lasting = {symptom.kind for symptom in symptoms if _key(symptom) in self._explained}
        waiting, self._unconfirmed = self._unconfirmed, {}
        new = []
        for symptom in _causes_first(symptoms):
            key = _key(symptom)
            if key in self._explained:
                continue
            if self._is_echo(symptom.kind) or (not symptom.sudden and _any_causes(lasting, symptom.kind)):
                self._explained.add(key)
            elif symptom.tentative and key not in waiting:
                self._unconfirmed[key] = step
            else:
                self._explained.add(key)
                self._reported_at[symptom.kind] = self._sample
                new.append(symptom._replace(since=waiting.get(key, symptom.since)))
        return new

    def _is_echo(self, kind: str) -> bool:
        fresh = {cause for cause, sample in self._reported_at.items() if self._sample - sample <= _ECHO_SAMPLES}
        return _any_causes(fresh, kind)


def _key(symptom: Symptom) -> _Key:
    return symptom.kind, symptom.layer


def _any_causes(causes: set[str], kind: str) -> bool:
    return any(kind in _CAN_CAUSE.get(cause, ()) for cause in causes)


def _causes_first(symptoms: Sequence[Symptom]) -> list[Symptom]:
    """The forward pass in execution order, and then the backward pass, which it explains."""
    forward = sorted((symptom for symptom in symptoms if symptom.kind in _FORWARD), key=lambda found: found.position)
    # Huge values that only pin the next activation function are that function's finding.
    pinned = {symptom.position for symptom in forward if symptom.kind != "exploding_activation"}
    for index, symptom in enumerate(forward):
        if symptom.kind == "exploding_activation" and pinned & {symptom.position, symptom.position + 1}:
            forward.append(forward.pop(index))
            break
    return forward + [symptom for symptom in symptoms if symptom.kind not in _FORWARD]
