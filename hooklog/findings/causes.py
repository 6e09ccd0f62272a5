"""One cause is one finding: of all that a sample shows, pick out what is new and explained by nothing else."""

from collections.abc import Sequence

from hooklog.findings.trace import Symptom
from hooklog.problems import listed

_FORWARD = {"dead_units", "saturation", "exploding_activation", "collapse"}
_BACKWARD = {"vanishing_gradient", "exploding_gradient", "no_gradient", "stalled"}
_CAN_CAUSE = {
    "exploding_activation": _FORWARD | _BACKWARD,
    "exploding_gradient": _FORWARD | _BACKWARD,
    "dead_units": {"dead_units", "exploding_activation", "collapse"} | _BACKWARD,
    "saturation": _FORWARD | _BACKWARD,
    "vanishing_gradient": {"vanishing_gradient", "no_gradient"},
    "attention_collapse": {"attention_collapse", "collapse", "vanishing_gradient", "exploding_gradient"},
    "router_collapse": {"router_collapse"},
    "no_gradient": {"vanishing_gradient", "no_gradient", "stalled"},
    "collapse": _FORWARD | _BACKWARD,
}
# What a mistake in the loop, the data or the model explains, for as long as it is there.
_UPSET_ALL = ("stale_gradient", "wrong_loss", "wrong_targets", "wrong_mode", "input_scale", "collapse", "underflow")
_EXPLAINS = {**dict.fromkeys(_UPSET_ALL, _FORWARD | _BACKWARD), "optimizer_reset": _FORWARD | {"exploding_gradient"}}

# For this many samples after a finding, all that it can cause is taken for its echo.
_ECHO_SAMPLES = 2
# Figures near a threshold come and go. A trouble is over once it has stayed away for this long, by both counts.
_CALM_SAMPLES, _CALM_STEPS = 5, 200
# Once a trouble has shown in this many layers' outputs, the whole network is upset, and may lurch any way.
_WIDESPREAD = 3

_Key = tuple[str, str]


class Causes:
    """Remembers which troubles are under way, and what each of them explains."""

    def __init__(self) -> None:
        self._sample = 0
        self._reported_at: dict[str, int] = {}
        """By kind."""
        self._lasting: dict[str, tuple[int, int]] = {}
        """The kinds of trouble under way, each with the sample and step that last showed it."""
        self._standing: set[str] = set()
        self._upset_layers: set[str] = set()
        self._explained: set[_Key] = set()
        self._unconfirmed: dict[_Key, Symptom] = {}
        """As the last sample showed them."""

    def adopt(self, kind: str, layer: str, step: int) -> bool:
        """Take in a finding made elsewhere. False if its cause has been reported already."""
        symptom = Symptom(kind, layer, 0, "", sudden=True)
        is_new = _key(symptom) not in self._explained and not self._follows(symptom)
        self._explain(symptom, step)
        self._reported_at[kind] = self._sample
        return is_new

    def new_among(self, symptoms: Sequence[Symptom], step: int, mistakes: Sequence[Symptom]) -> list[Symptom]:
        self._sample += 1
        self._forget_what_is_over(step)
        # An optimizer's reset upsets the next steps only. The other mistakes are made anew at each step.
        standing = (m for m in mistakes if m.kind != "optimizer_reset" or step - (m.since or 0) <= _CALM_STEPS)
        self._standing = {kind for mistake in standing if mistake.upsets for kind in _EXPLAINS.get(mistake.kind, ())}
        for symptom in symptoms:
            if _key(symptom) in self._explained:
                self._explain(symptom, step)
        waiting, self._unconfirmed = self._unconfirmed, {}
        firm = {found.kind for found in symptoms if not found.tentative and _key(found) not in self._explained}
        new = []
        for symptom in _causes_first(symptoms):
            key = _key(symptom)
            if key in self._explained:
                continue
            if not self._follows(symptom):
                # A layer that changed at the same moment as a plainly sick one needs no second look.
                if symptom.tentative and key not in waiting and not (symptom.sudden and symptom.kind in firm):
                    self._unconfirmed[key] = symptom._replace(since=step)
                    continue
                self._reported_at[symptom.kind] = self._sample
                first = waiting.get(key, symptom)
                new.append(first._replace(message=first.message + self._elsewhere(symptom, symptoms)))
            self._explain(symptom, step)
        return new

    def _elsewhere(self, found: Symptom, symptoms: Sequence[Symptom]) -> str:
        alike = (other for other in symptoms if other.kind == found.kind and other.layer != found.layer)
        layers = [other.layer for other in alike if _key(other) not in self._explained]
        return f" It also shows in {listed(layers)}." if layers else ""

    def _explain(self, symptom: Symptom, step: int) -> None:
        self._explained.add(_key(symptom))
        self._lasting[symptom.kind] = (self._sample, step)
        if symptom.kind in _FORWARD:
            self._upset_layers.add(symptom.layer)

    def _forget_what_is_over(self, now: int) -> None:
        self._lasting = {
            kind: (sample, step)
            for kind, (sample, step) in self._lasting.items()
            if self._sample - sample <= _CALM_SAMPLES or now - step <= _CALM_STEPS
        }
        if not self._lasting:
            self._upset_layers.clear()

    def _follows(self, symptom: Symptom) -> bool:
        """An earlier finding explains it."""
        if len(self._upset_layers) >= _WIDESPREAD or symptom.kind in self._standing:
            return True
        fresh = (cause for cause, sample in self._reported_at.items() if self._sample - sample <= _ECHO_SAMPLES)
        return any(symptom.kind in _CAN_CAUSE.get(cause, ()) for cause in (fresh if symptom.sudden else self._lasting))


def _key(symptom: Symptom) -> _Key:
    return symptom.kind, symptom.layer


def _causes_first(symptoms: Sequence[Symptom]) -> list[Symptom]:
    """The forward pass in execution order, and then the backward pass, which it explains."""
    forward = sorted(
        (symptom for symptom in symptoms if symptom.kind in _FORWARD),
        key=lambda found: (found.kind == "collapse", found.position),
    )
    # Huge values that only pin the next activation function are that function's finding.
    pinned = {symptom.position for symptom in forward if symptom.kind in ("dead_units", "saturation")}
    for index, symptom in enumerate(forward):
        if symptom.kind == "exploding_activation" and pinned & {symptom.position, symptom.position + 1}:
            forward.append(forward.pop(index))
            break
    return forward + [symptom for symptom in symptoms if symptom.kind not in _FORWARD]
