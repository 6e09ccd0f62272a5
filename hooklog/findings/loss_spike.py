"""The loss leaps far above its recent history."""

import re
from dataclasses import replace

from hooklog.findings.loss_history import Leap
from hooklog.findings.trace import LOSS, Symptom
from hooklog.schema.documents import Finding

KIND = "loss_spike"

_MOST_LISTED = 10
# The list lives in the message, because that is what a checkpoint keeps of a finding.
_LATER = re.compile(r" Later spikes: (\d+), (?:the last \d+ )?at steps? ([\d, ]+)\.$")


def describe(spike: Leap, has_flight_recorder: bool) -> Symptom:
    layers = "flight_recorder=20 would show its layers."
    if has_flight_recorder:
        layers = f"The flight_ tags have the layers up to step {spike.step}."
    return Symptom(KIND, LOSS, -1, f"{story(spike)} {layers}", spike.began)


def leap_in_words(spike: Leap) -> str:
    rise = f"leapt to {spike.loss:.3g}"
    if spike.began != spike.step:
        rise = f"began to climb, and reached {spike.loss:.3g} at step {spike.step},"
    return f"The loss {rise} from a usual {spike.usual:.3g}, with noise up to {spike.most:.3g}."


def story(spike: Leap) -> str:
    parts = [leap_in_words(spike)]
    if spike.was_back_at_once and spike.began == spike.step:
        parts.append("It was back at once, so look at that step's batch.")
    else:
        if spike.peak[0] != spike.step:
            parts.append("It peaked at {1:.3g} at step {0}.".format(*spike.peak))
        if spike.after:
            parts.append("At step {} it was {:.3g}.".format(*spike.after[-1]))
        parts.append(
            f"Look at the learning rate and at the batches of step {spike.began} and the one before, and try "
            "gradient clipping."
        )
    return " ".join(parts)


def added_to(symptom: Symptom, leap: Leap) -> Symptom:
    """The symptom stands in for the spike, whose step is the exact one."""
    note = f"The loss leapt from a usual {leap.usual:.3g} to {leap.loss:.3g} at step {leap.step}."
    return symptom._replace(message=f"{symptom.message} {note}")


def split_off_later(message: str) -> tuple[str, str]:
    """The message proper, and the list of later spikes at its end."""
    first = _LATER.sub("", message)
    return first, message[len(first) :]


def with_another(first: Finding, step: int) -> Finding:
    """A run's first spike, with one more counted and listed after it."""
    listed = _LATER.search(first.message)
    count, steps = (int(listed[1]), [*map(int, listed[2].split(","))]) if listed else (0, [])
    if step <= max([first.step, *steps]):
        return first
    count, steps = count + 1, [*steps, step][-_MOST_LISTED:]
    which = f"the last {len(steps)} at steps" if count > len(steps) else "at steps" if count > 1 else "at step"
    later = f" Later spikes: {count}, {which} {', '.join(map(str, steps))}."
    return replace(first, message=_LATER.sub("", first.message) + later)
