"""The first batch as the loss meets it, for the user to read. It holds their data, so it goes to the terminal only."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from hooklog.check import places
from hooklog.check.arguments import is_plain
from hooklog.check.losses import LossCall
from hooklog.core import internals
from hooklog.core.reduce import layouts
from hooklog.view import text

_MOST_INPUTS, _WIDEST_TOKEN = 6, 12
# A long example is shown by its start, by the place where its targets begin, and by where they end.
_SHOWN, _BEFORE = 14, 3
_HEADS = ("position", "token", "target", "mask")
_HOLDERS = ("data_collator", "datamodule")


def find_tokenizer(model: nn.Module, frame: FrameType | None) -> Any:
    """A Trainer's, which is among the callers, or that of a LightningModule."""
    callers = (
        frame.f_locals.get("self") for frame in internals.frames_from(frame) if "self" in frame.f_code.co_varnames
    )
    for owner in (model, *callers):
        own = getattr(owner, "__dict__", {})
        for table in (own, *(getattr(own.get(name), "__dict__", {}) for name in _HOLDERS)):
            for candidate in (table.get("processing_class"), table.get("tokenizer")):
                if callable(getattr(candidate, "decode", None)):
                    return candidate
    return None


def lines(inputs: Mapping[str, Tensor], embedded: Sequence[Tensor], loss: LossCall | None, tokenizer: Any) -> list[str]:
    named = list(inputs.items())[:_MOST_INPUTS]
    if loss is not None:
        named.append((f"target of {loss.function}", loss.target))
    shown = text.table([[name, *_outline(tensor)] for name, tensor in named], left=4) if named else []
    given = [tensor for tensor in inputs.values() if is_plain(tensor) and not tensor.is_floating_point()]
    given = [tensor for tensor in given if not _are_labels(tensor, loss)]
    tokens = [ids.cpu().long() for ids in (*embedded, *given) if ids.dim() == 2 and ids.max() > 1]
    mask = next((tensor.cpu() for name, tensor in inputs.items() if "mask" in name and is_plain(tensor)), None)
    return shown + _example(tokens, mask, loss, tokenizer)


def _are_labels(given: Tensor, loss: LossCall | None) -> bool:
    """A model that computes its own loss is given its labels too, and they would agree with the targets best of all."""
    return loss is not None and torch.equal(given.flatten().cpu(), loss.target.flatten().cpu())


def _outline(tensor: Tensor) -> list[str]:
    outline = [str(layouts.shape_of(tensor)), layouts.dtype_name(tensor.dtype)]
    if not is_plain(tensor):
        return [*outline, ""]
    digits = ".3g" if tensor.is_floating_point() else ".0f"
    values = tensor if tensor.dtype in (torch.int64, torch.float64) else tensor.float()
    return [*outline, f"{values.min().item():{digits}} to {values.max().item():{digits}}"]


def _example(tokens: list[Tensor], mask: Tensor | None, loss: LossCall | None, tokenizer: Any) -> list[str]:
    if not tokens:
        return []
    ignored = -100 if loss is None else loss.ignore_index
    readings = list(_readings(tokens, loss))
    if not (readings or tokenizer):
        return []
    # Of several ways to line the targets up, the right one agrees most with the next tokens or with their own.
    ids, targets = max(readings, key=_agreement) if readings else (tokens[0], None)
    row = 0 if targets is None else int((targets != ignored).any(1).int().argmax())
    rows = [[str(at) for at in range(ids.shape[1])], [_word(token, tokenizer) for token in ids[row].tolist()]]
    heads, anchors = list(_HEADS[:2]), [0]
    if targets is not None:
        # Labels of another kind than the tokens, such as tags, are no words.
        decoder = tokenizer if loss is not None and loss.input.shape[loss.class_axis or 0] > ids.max() else None
        words = ["-" if target == ignored else _word(target, decoder) for target in targets[row].tolist()]
        heads, rows = [*heads, "target"], [*rows, words + ["-"] * (ids.shape[1] - len(words))]
        counted = (targets[row] != ignored).nonzero().flatten().tolist() or [ids.shape[1] - 1]
        anchors += [counted[0] - _BEFORE, counted[-1] - _BEFORE]
    if mask is not None and mask.shape == ids.shape:
        heads, rows = [*heads, "mask"], [*rows, [f"{value:g}" for value in mask[row].tolist()]]
    title = f"example {row}" + (", with - where the loss ignores the target:" if targets is not None else ":")
    return ["", title, *_strips(heads, rows, anchors)]


def _readings(tokens: list[Tensor], loss: LossCall | None) -> Iterator[tuple[Tensor, Tensor]]:
    if loss is None or loss.class_axis is None:
        return
    targets = loss.target.cpu()
    for ids in (ids for given in tokens for ids in (given, given.T)):
        for numbers in places.of_positions(targets.shape, *ids.shape):
            if numbers.numel() == targets.numel():
                yield ids, targets.flatten()[numbers.flatten().argsort()].view(len(ids), -1)


def _agreement(reading: tuple[Tensor, Tensor]) -> tuple[bool, int]:
    ids, targets = reading
    shifted = ((ids[:, ahead:], targets[:, : ids.shape[1] - ahead]) for ahead in (1, 2, 0))
    shares = [
        float((one[:, : other.shape[1]] == other).sum() / (other >= 0).sum().clamp(min=1)) for one, other in shifted
    ]
    best = next((at for at, share in enumerate(shares) if share > 0.5), len(shares))
    return best < len(shares), -best


def _word(token: int, tokenizer: Any) -> str:
    # A tokenizer may not know an id that the model has a row for.
    with suppress(Exception):
        if tokenizer is not None:
            return text.clipped(repr(tokenizer.decode([token])), _WIDEST_TOKEN)
    return str(token)


def _strips(heads: list[str], rows: list[list[str]], anchors: list[int]) -> list[str]:
    """As many columns as fit on a line, from each anchor on."""
    length, anchors = len(rows[0]), sorted({max(0, anchor) for anchor in anchors})
    widths = [max(text.width_of(row[at]) for row in rows) + 1 for at in range(length)]
    for each in range(_SHOWN * 2, 0, -1):
        columns = sorted({at for anchor in anchors for at in range(anchor, min(length, anchor + each))})
        if sum(widths[at] for at in columns) + 2 * len(anchors) <= text.WIDTH - _WIDEST_TOKEN:
            break
    strips = []
    for head, row in zip(heads, rows):
        gaps = ("… " if at and at - 1 not in columns else "" for at in columns)
        cells = (gap + row[at] + " " * (widths[at] - text.width_of(row[at])) for gap, at in zip(gaps, columns))
        strips.append(f"{head:<9}{''.join(cells)}".rstrip())
    return strips
