"""What hooklog raises and warns with."""


class HookLogWarning(UserWarning):
    """Something was left out of the record, or failed inside hooklog. Training goes on."""


class HookLogError(RuntimeError):
    """One of hooklog's own failures, raised under `strict=True`."""


class ConfigError(ValueError):
    """A setting that cannot work. It is raised before any hook is attached."""


class RunError(ValueError):
    """A folder that cannot be read as one hooklog run."""
