"""Options: their defaults, their checks and their YAML form. No torch."""

from hooklog.config.options import Config, Filter, refuse_unknown
from hooklog.config.sources import ConfigSource, resolve
from hooklog.config.thresholds import Thresholds

__all__ = ["Config", "ConfigSource", "Filter", "Thresholds", "refuse_unknown", "resolve"]
