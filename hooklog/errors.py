"""What hooklog raises and warns with."""

from typing import Any


class HookLogWarning(UserWarning):
    """Something was left out of the record, or failed inside hooklog. Training goes on."""


class HookLogError(RuntimeError):
    """One of hooklog's own failures, raised under `strict=True`."""


class BadStepError(RuntimeError):
    """Raised by the optimizer's step under `stop_on_bad_step=True`, before the update.

    Attributes:
        step: The step's number.
        kind: `"nonfinite"` or `"loss_spike"`.
        examples: Places in this rank's batch, worst first.
        path: The file that holds this rank's batch. None if it was not written.
    """

    def __init__(
        self, message: str, step: int, kind: str, examples: list[int] | None = None, path: str | None = None
    ) -> None:
        super().__init__(message)
        self.step, self.kind, self.examples, self.path = step, kind, examples or [], path

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.step, self.kind, self.examples, self.path)


class ConfigError(ValueError):
    """A setting that cannot work. It is raised before any hook is attached."""


class RunError(ValueError):
    """A folder that cannot be read as one hooklog run."""
