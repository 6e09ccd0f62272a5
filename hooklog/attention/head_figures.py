"""Reduce one attention to three figures for each head, from a few drawn queries. The whole matrix is never built."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

ROWS = 64
# At most this many logits, or values of the keys as float32, are worked on at once.
_VALUES = 2**21
# Additive masks hold -1e4 or less. A row with no logit above this is fully masked.
_MASKED = -5e3

_Figures = tuple[Tensor, Tensor]
"""The greatest logit and the entropy of each row."""


def of_query_and_key(
    rows: Tensor, query: Tensor, key: Tensor, mask: Tensor | None, scale: float | None, shift: int | None, window: int
) -> Tensor:
    """Query `i` sees keys up to `i + shift`, and only the last `window` of those. None and 0 set no such limits."""
    floor = _MASKED if mask is not None and mask.is_floating_point() else -torch.finfo(torch.float32).max
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    length, keys = query.shape[-2], key.shape[-2]
    if mask is not None and max(query.dim(), key.dim()) > 3:
        # A mask broadcasts from the right, so one of three axes is one for each head, as ALiBi's is.
        mask = mask[(None,) * (4 - mask.dim())]
    query, key = _with_heads(query), _with_heads(key)
    # `broadcast_shapes` is written in Python, and takes as long as a pass over the logits.
    leading = query.shape[:-3]
    leading = leading if leading == key.shape[:-3] else torch.broadcast_shapes(leading, key.shape[:-3])
    heads = max(query.shape[-3], key.shape[-3])
    query, key = _batched(query, (*leading, heads)), _batched(key, (*leading, key.shape[-3]))
    if mask is not None:
        mask = _with_heads(mask)
        mask = _batched(mask.expand(*mask.shape[:-2], length, keys), (*leading, mask.shape[-3]))

    def hidden_from(some_rows: Tensor) -> Tensor | None:
        if shift is None:
            return None
        places, last = torch.arange(keys, device=rows.device), some_rows[:, None] + shift
        return _additive((places <= last) & (places > last - window) if window else places <= last)

    def logits(examples: slice, some: slice, rows: Tensor, hidden: Tensor | None) -> Tensor:
        drawn = _wide(query[examples, some].index_select(2, rows)).mul_(scale)
        own = _for_heads(key[examples], some, heads)
        # The heads that share a key are multiplied as one.
        grouped = drawn.reshape(*own.shape[:2], -1, drawn.shape[-1])
        found = _times_keys(grouped, own).view(*drawn.shape[:3], keys)
        if mask is not None:
            part = _for_heads(mask[examples], some, heads).index_select(2, rows)
            found.add_(_additive(part) if part.dtype is torch.bool else part)
        return found if hidden is None else found.add_(hidden)

    def figures_of(rows: Tensor) -> _Figures:
        blocks = _blocks(len(query), heads, keys * max(len(rows), key.shape[-1]), heads // key.shape[1])
        hidden = hidden_from(rows)
        return _in_order([_by_row(logits(*block, rows, hidden)) for block in blocks], heads)

    device = query.device.type
    is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    with torch.autocast(device, enabled=False) if is_cast else nullcontext():
        return _by_head(*_few_at_a_time(figures_of, rows, keys), floor, length)


def of_logits(rows: Tensor, logits: Tensor, peaks: Tensor | None, heads: int) -> Tensor:
    """`peaks` were subtracted from the rows. `heads` says how many a first axis of three holds for each example."""
    length, keys = logits.shape[-2:]
    logits = logits.unflatten(0, (-1, heads)) if logits.dim() == 3 else _with_heads(logits)
    logits = _batched(logits, logits.shape[:-2])
    heads = logits.shape[1]

    def figures_of(rows: Tensor) -> _Figures:
        figures = []
        for block in _blocks(len(logits), heads, keys * len(rows)):
            drawn = _wide(logits[block].index_select(2, rows))
            if peaks is not None:
                drawn += peaks.reshape(-1, heads, length, 1)[block].index_select(2, rows)
            figures.append(_by_row(drawn))
        return _in_order(figures, heads)

    return _by_head(*_few_at_a_time(figures_of, rows, keys), _MASKED, length)


def _times_keys(queries: Tensor, keys: Tensor) -> Tensor:
    """Very many keys are widened a piece at a time. The host's heap reuses small pieces best."""
    count, width = keys.shape[-2:]
    if count * width <= _VALUES:
        return queries @ _wide(keys).contiguous().mT
    most = max(1, _VALUES // (16 * width if keys.is_cpu else width))
    logits = queries.new_empty((*queries.shape[:-1], count))
    for at in range(0, count, most):
        logits[..., at : at + most] = queries @ _wide(keys[:, :, at : at + most]).contiguous().mT
    return logits


def _few_at_a_time(figures_of: Callable[[Tensor], _Figures], rows: Tensor, keys: int) -> _Figures:
    """With very many keys, even one head's drawn logits would be too large."""
    if keys * len(rows) <= _VALUES:
        return figures_of(rows)
    # Small results that stayed alive between the large temporaries would keep the heap from reusing their memory.
    few, table = max(1, _VALUES // (4 * keys)), None
    for at in range(0, len(rows), few):
        figures = torch.stack(figures_of(rows[at : at + few]))
        table = figures.new_empty((*figures.shape[:-1], len(rows))) if table is None else table
        table[..., at : at + few] = figures
        del figures
    assert table is not None
    return table[0], table[1]


def _blocks(examples: int, heads: int, values_in_a_head: int, group: int = 1) -> list[tuple[slice, slice]]:
    """Several whole examples at a time, or else some heads. Those of a `group` share a key."""
    room = max(1, _VALUES // values_in_a_head)
    if step := room // heads:
        return [(slice(start, start + step), slice(0, heads)) for start in range(0, examples, step)]
    step = next(size for size in range(room, 0, -1) if heads % size == 0 and (size % group == 0 or group % size == 0))
    return [(slice(at, at + 1), slice(head, head + step)) for at in range(examples) for head in range(0, heads, step)]


def _additive(allowed: Tensor) -> Tensor:
    """A mask is shared by many heads, and adding it is ten times as quick as filling by it."""
    return torch.full_like(allowed, -math.inf, dtype=torch.float32).masked_fill_(allowed, 0)


def _for_heads(tensor: Tensor, some: slice, heads: int) -> Tensor:
    group = heads // tensor.shape[1]
    return tensor[:, some.start // group : -(-some.stop // group)]


def _by_row(logits: Tensor) -> _Figures:
    """Each row's greatest logit, and its entropy. This overwrites the logits."""
    peaks = logits.amax(-1, keepdim=True)
    # The weight at this bound is as good as 0, yet its product with the logit is neither NaN nor a slow subnormal.
    # Powers of 2 take half the time of `exp`.
    weights = logits.sub_(peaks).mul_(1 / math.log(2)).clamp_(min=-60).exp2()
    totals = weights.sum(-1)
    entropies = totals.log().addcdiv_(weights.mul_(logits).sum(-1), totals, value=-math.log(2))
    return peaks.reshape(-1, peaks.shape[-2]), entropies.flatten(0, 1)


def _in_order(blocks: list[_Figures], heads: int) -> _Figures:
    """The blocks' greatest logits and entropies, each shaped (examples, heads, rows)."""
    peaks, entropies = (_joined(parts, 0).reshape(-1, heads, parts[0].shape[-1]) for parts in zip(*blocks))
    return peaks, entropies


def _by_head(peaks: Tensor, entropies: Tensor, floor: float, length: int) -> Tensor:
    """Rows of the greatest logit, the sum of entropies and the number of queries, as if all had been drawn."""
    masked, weight = peaks <= floor, length / peaks.shape[-1]
    return torch.stack(
        [
            peaks.masked_fill(masked, -math.inf).amax((0, 2)),
            entropies.masked_fill(masked, 0).sum((0, 2)) * weight,
            (~masked).sum((0, 2), dtype=peaks.dtype) * weight,
        ]
    )


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(tuple(parts), axis)


def _with_heads(tensor: Tensor) -> Tensor:
    """Three axes are taken for a batch with one head."""
    return tensor if tensor.dim() > 3 else tensor.view(*[1] * (3 - tensor.dim()), *tensor.shape)[:, None]


def _batched(tensor: Tensor, leading: tuple[int, ...]) -> Tensor:
    whole = tensor if tensor.shape[:-2] == leading else tensor.expand(*leading, *tensor.shape[-2:])
    return whole.flatten(0, -4) if whole.dim() > 4 else whole


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.float64 else tensor.float()
