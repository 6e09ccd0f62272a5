"""What a run says of each step whose batch it has kept."""

from dataclasses import dataclass

from hooklog.schema.names import printable

FOLDER = "bad_steps"


@dataclass(frozen=True)
class BadStep:
    """A step whose loss was non-finite or spiked, and the file that holds its batch.

    Attributes:
        kind: `"nonfinite"` or `"loss_spike"`, as for a finding.
        examples: Places in the batch, worst first. They count on through the step's micro-batches.
        path: The file, for `torch.load(path, weights_only=True)` or `hooklog.replay`.
        rank: The rank whose batch it is.
        message: What sets those examples apart, in words.
        prefix: That of the watcher, with its dot.
    """

    step: int
    kind: str
    examples: list[int]
    path: str
    rank: int = 0
    message: str = ""
    prefix: str = ""

    def __str__(self) -> str:
        return printable(f"{self.kind} at step {self.step}: {self.message} The batch is in {self.path}.")
