"""The parts that every sample of one watcher shares."""

from dataclasses import dataclass

from hooklog.config import Config
from hooklog.core.capture.leaf_hooks import LeafHooks
from hooklog.core.guard import Guard
from hooklog.core.model.selection import Selection
from hooklog.core.model.topology import Topology
from hooklog.core.reduce.measure import Measure
from hooklog.core.reduce.transfer import Transfer
from hooklog.problems import Problems


@dataclass(frozen=True)
class Tools:
    config: Config
    problems: Problems
    guard: Guard
    selection: Selection
    topology: Topology
    transfer: Transfer
    measure: Measure
    leaf_hooks: LeafHooks
