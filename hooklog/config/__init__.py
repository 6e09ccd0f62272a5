"""Options: their defaults, their checks and their YAML form. No torch."""

from hooklog.config.options import Config, Filter, Options, refuse_unknown
from hooklog.config.sources import ConfigSource, resolve
from hooklog.config.thresholds import Thresholds

__all__ = ["Config", "ConfigSource", "Filter", "Options", "Thresholds", "refuse_unknown", "resolve"]
