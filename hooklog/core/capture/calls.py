"""What the hooks tell a sample: a `Call` from eager code, an `Event` from inside a compiled graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from hooklog.core.capture.outputs import inputs_of, named_tensors
from hooklog.core.capture.passes import Verdict
from hooklog.probes.probe import Source
from hooklog.stats.ledger import Placement
from hooklog.stats.records import Layer

GRADIENT_OF = {Source.OUTPUT: Source.OUTPUT_GRADIENT, Source.INPUT: Source.INPUT_GRADIENT}


@dataclass(slots=True, eq=False)
class Call:
    """One eager call of a module. Listeners get the same object on the way in and on the way out."""

    layer: Layer
    recorded: bool
    training: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None
    pre_hook: RemovableHandle | None = None
    has_scope: bool = False

    def inputs(self) -> list[Tensor]:
        return inputs_of(self.args, self.kwargs)

    def outputs(self) -> list[Tensor]:
        return [tensor for _, tensor in named_tensors(self.output)[0]]


class Event(NamedTuple):
    """A tensor that a compiled graph has recorded."""

    kind: Source
    layer: Layer
    suffix: str
    tensor: Tensor | None
    placement: Placement | None
    verdict: Verdict
    """The verdict on the outermost call within the graph."""
    begins_pass: bool


class CallListener(Protocol):
    """A sample, as the hooks see it."""

    records_operations: bool

    @property
    def is_running(self) -> bool: ...
    @property
    def may_record(self) -> bool: ...
    def has_seen(self, name: str) -> bool: ...
    def enter(self, call: Call) -> None: ...
    def leave(self, call: Call, outputs: list[tuple[str, Tensor]]) -> None: ...
    def compiled(self, event: Event) -> None: ...
    def operation(
        self, kind: Source, layer: Layer, has_output: bool, read: Callable[[], Tensor | None], judged: Verdict | None
    ) -> None: ...
