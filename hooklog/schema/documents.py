"""The text that a run holds under `hooklog/`: Markdown for people that ends in JSON for programs.

Each JSON object names its own `document`, so a reader never has to take a tag apart:

    format      {"version": 1, "hooklog": "0.1.0", "prefix": "gen."}
    layers      {"prefix": "", "layers": [{"name", "class", "shape", "ranks"?}, ...],
                 "parameters": [{"name", "layer", "shape", "tied"?}, ...]}
    settings    {"options": {...}}
    optimizers  {"optimizers": [{"class", "groups": [{...}]}]}
    source      {"script", "commit", "modified", "versions": {...}}
    start       {"step", "weights": {name: [norm, sum]}}
    batch       {"prefix", "step", "tensors": [{"of", "name", "shape", "dtype", ...}]}
    metrics     {"prefix", "metrics": [{"name"}]}, of the user's own
    finding     {"kind", "layer", "step", "message"}
    bad_step    {"step", "kind", "examples", "path", "rank", "message", "prefix"}

Names include the prefix, as tags do. Layers stand in execution order, and each `layers` document repeats
all that its writer has seen, since the latest point is the one that TensorBoard always keeps. `ranks` lists
the ranks behind a layer's figures where those are not all of them. `tied` lists the other layers that hold a parameter.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from hooklog.schema import metrics, tags
from hooklog.schema.names import as_plain_markdown, printable

FORMAT_VERSION = 1


class FindingKind(NamedTuple):
    """What a kind of finding means, and where the Layers tab can show it."""

    meaning: str
    shown_by: tuple[str, ...]
    """The metrics in which it can be seen, the best first."""
    curves: tuple[str, ...] = ()
    """The curves of the whole model in which it can be seen, where it names no layer."""


_OUTPUTS = (metrics.ACTIVATION_STD, metrics.FLIGHT_ACTIVATION_NORM)
_GRADIENTS = (metrics.GRAD_OUTPUT_NORM, metrics.GRAD_NORM, metrics.FLIGHT_GRAD_OUTPUT_NORM)

KIND_TABLE = {
    "nonfinite": FindingKind(
        "NaN or inf was born in the input, a parameter, a forward or a backward.",
        (*_OUTPUTS, *_GRADIENTS, metrics.WEIGHT_NORM),
    ),
    "dead_units": FindingKind(
        "Most features or channels are off for a whole step.", (metrics.DEAD_UNITS, metrics.ACTIVATION_ZEROS)
    ),
    "saturation": FindingKind("A tanh, a sigmoid or a recurrent layer is stuck at its ends.", _OUTPUTS),
    "vanishing_gradient": FindingKind("The gradient fades with depth, or falls far below its own history.", _GRADIENTS),
    "exploding_gradient": FindingKind("The gradient grows with depth, or leaps above its own history.", _GRADIENTS),
    "exploding_activation": FindingKind(
        "An output grows with depth, leaps above its own history, or nears the float16 limit.", _OUTPUTS
    ),
    "no_gradient": FindingKind("A trainable parameter gets no gradient, or only zeros.", (metrics.GRAD_NORM,)),
    "not_updated": FindingKind(
        "A parameter has a gradient and belongs to no optimizer.", (metrics.UPDATE_RATIO, metrics.GRAD_NORM)
    ),
    "attention_collapse": FindingKind(
        "An attention's logits have grown until its weights are one-hot, or to a size at which runs diverge.",
        (metrics.ATTENTION_MAX_LOGIT, metrics.ATTENTION_ENTROPY),
    ),
    "router_collapse": FindingKind(
        "A router has come to starve most of its experts.", (metrics.ROUTER_IDLE_EXPERTS, metrics.ROUTER_MAX_LOAD)
    ),
    "loss_spike": FindingKind("The loss leaps far above its recent history.", _GRADIENTS[::-1]),
    "stalled": FindingKind(
        "The weights have stopped moving.", (metrics.UPDATE_RATIO,), (metrics.LEARNING_RATE, metrics.STEPPED_GRAD_NORM)
    ),
    "stale_gradient": FindingKind(
        "Gradients are not cleared between updates.", (metrics.GRAD_NORM,), (metrics.TOTAL_GRAD_NORM,)
    ),
    "wrong_loss": FindingKind("A loss is given what its documentation rules out, or broadcasts.", _OUTPUTS),
    "wrong_targets": FindingKind(
        "The targets are all ignored, out of range, shifted wrongly, mostly padding, or never the end of text.",
        _OUTPUTS,
    ),
    "discarded_gradient": FindingKind(
        "Most backward passes of each update are cleared before it.", (metrics.GRAD_NORM,)
    ),
    "underflow": FindingKind("Float16 gradients flush to zero.", _GRADIENTS),
    "collapse": FindingKind(
        "An output no longer depends on the example or the position, or units are copies of each other.", _OUTPUTS
    ),
    "input_scale": FindingKind(
        "The model's input is far from unit scale or hardly varies, and nothing normalises it.", _OUTPUTS
    ),
    "wrong_mode": FindingKind("A model trains in eval mode.", _OUTPUTS),
    "running_stats": FindingKind("A normalisation's running statistics are non-finite, or fit no batch.", _OUTPUTS),
    "optimizer_reset": FindingKind(
        "An optimizer's state was lost part-way.", (metrics.UPDATE_RATIO, metrics.GRAD_NORM)
    ),
    "leak": FindingKind("An output depends on later tokens, on another example, or on masked padding.", _OUTPUTS),
    "eval_mismatch": FindingKind(
        "Dropout stays on in eval mode, or evaluation's inputs are scaled unlike training's.", _OUTPUTS
    ),
    "bad_start": FindingKind(
        "The model starts from unfit weights, an unfilled buffer, frozen new tokens or an unloaded checkpoint.",
        _OUTPUTS,
    ),
    "repeated_batch": FindingKind("Each batch comes several times in a row.", _OUTPUTS),
    "replica_drift": FindingKind("Data-parallel ranks' copies of a parameter have parted.", (metrics.GRAD_NORM,)),
}
KINDS = tuple(KIND_TABLE)

_OPEN, _CLOSE = "```json\n", "\n```"


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a network: its `kind`, where it starts, and the first step to show it."""

    kind: str
    layer: str
    step: int
    message: str

    def __str__(self) -> str:
        return printable(f"{self.kind} in {self.layer} at step {self.step}: {self.message}")


def encode(document: str, fields: dict[str, Any], prose: str = "") -> str:
    """The text of one document, with a line for each field and for each item of a list."""
    lines = []
    for key, value in {"document": document, **fields}.items():
        if isinstance(value, list) and value:
            items = ",\n".join(f"    {json.dumps(item)}" for item in value)
            lines.append(f'  "{key}": [\n{items}\n  ]')
        else:
            lines.append(f'  "{key}": {json.dumps(value)}')
    # A backtick in a name could close the fence.
    body = "{\n" + ",\n".join(lines).replace("`", "\\u0060") + "\n}"
    # A fence that starts mid-line is inline code, which wraps. A block's long line would widen the prose too.
    return (f"{prose}\n\nAs " if prose else "") + _OPEN + body + _CLOSE


def decode(text: str) -> dict[str, Any] | None:
    """The fields of a document, or None for text that is not one."""
    _, fence, body = text.rpartition(_OPEN)
    try:
        fields = json.loads(body.removesuffix(_CLOSE)) if fence else None
    except (ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) and "document" in fields else None


def encode_finding(finding: Finding) -> str:
    return encode(tags.FINDING, asdict(finding), prose=as_plain_markdown(str(finding)))
