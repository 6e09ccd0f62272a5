"""The loss leaps far above its recent history."""

from hooklog.findings.loss_history import Leap
from hooklog.findings.trace import LOSS, Symptom

KIND = "loss_spike"


def describe(spike: Leap, has_flight_recorder: bool) -> Symptom:
    peak, after = max([spike.loss, *spike.after]), spike.after
    if after and max(after) <= 2 * spike.most:
        outcome = "It was back at once, so look at that step's batch."
    else:
        outcome = f"It peaked at {peak:.3g}" + (f" and was {after[-1]:.3g} after {len(after)} steps" if after else "")
        outcome += ". Look at that step's batch and learning rate, and try gradient clipping."
    where = (
        "The flight_ tags have that step's layers."
        if has_flight_recorder
        else "flight_recorder=20 would show its layers."
    )
    message = f"The loss leapt to {spike.loss:.3g} from a usual {spike.usual:.3g}, and at most {spike.most:.3g} lately."
    return Symptom(KIND, LOSS, -1, f"{message} {outcome} {where}", spike.step)


def added_to(symptom: Symptom, leap: Leap) -> Symptom:
    """The symptom stands in for the spike, whose step is the exact one."""
    note = f"The loss leapt from a usual {leap.usual:.3g} to {leap.loss:.3g} at step {leap.step}."
    return symptom._replace(message=f"{symptom.message} {note}")
