"""What an opt-in feature is given of a session. Its package is imported only when its option is on."""

from dataclasses import dataclass

from hooklog.config import Config
from hooklog.core.guard import Guard
from hooklog.core.model.selection import Selection
from hooklog.core.model.topology import Topology
from hooklog.core.steps.clock import Clock
from hooklog.core.steps.numbering import Steps
from hooklog.core.steps.recorder import Recorder
from hooklog.core.steps.schedule import Schedule
from hooklog.core.steps.stepper import Stepper
from hooklog.outbox import Outbox

forced: set[str] = set()
"""Features that a command has turned on for every watcher in the process, the script's own too."""


@dataclass(frozen=True)
class SessionParts:
    """The parts of one watcher that a feature may use. The feature itself is an `Observer` of the steps."""

    config: Config
    steps: Steps
    selection: Selection
    topology: Topology
    clock: Clock
    schedule: Schedule
    recorder: Recorder
    stepper: Stepper
    outbox: Outbox
    guard: Guard
