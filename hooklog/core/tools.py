"""The parts that every sample of one watcher shares."""

from dataclasses import dataclass

from hooklog.config import Config
from hooklog.core.leaf_hooks import LeafHooks
from hooklog.core.measure import Measure
from hooklog.core.selection import Selection
from hooklog.core.shield import Shield
from hooklog.core.topology import Topology
from hooklog.core.transfer import Transfer
from hooklog.problems import Problems


@dataclass(frozen=True)
class Tools:
    config: Config
    problems: Problems
    shield: Shield
    selection: Selection
    topology: Topology
    transfer: Transfer
    measure: Measure
    leaf_hooks: LeafHooks
