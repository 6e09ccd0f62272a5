"""Are tokens that were added to an embedding frozen copies of each other?"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from hooklog.check.arguments import is_plain
from hooklog.check.operations import Lookup
from hooklog.check.results import CannotRunError, Result, found, not_checked, not_decided, passed
from hooklog.check.subject import Subject
from hooklog.core.model import roles

# Rows are copies within this share of a usual row's length. transformers starts new ones at the mean, with faint noise.
_COPY = 1e-3
# Added tokens have the highest ids, so this many of the batch's highest are compared, and so many of the table's rows.
_HIGHEST, _MOST_ROWS = 64, 4096
# Exchanging two tokens that the model cannot tell apart moves no output by more than this share of the outputs' spread.
_NO_EFFECT = 0.02


def highest_tokens(tensors: Iterable[Tensor]) -> set[int]:
    """Among a call's arguments."""
    return {token for ids in filter(_may_be_tokens, tensors) for token in ids.unique()[-_HIGHEST:].tolist()}


def _may_be_tokens(tensor: Tensor) -> bool:
    is_integer = tensor.dtype in (torch.int64, torch.int32) and is_plain(tensor) and tensor.dim() > 0
    return is_integer and not bool((tensor.diff() == 1).all())


def check(subject: Subject, later_tokens: set[int]) -> Result:
    """`later_tokens` are the highest of the batches after the first."""
    lookups = subject.base.lookups
    if not lookups:
        return not_checked("the model has no embedding")
    names, modules = subject.replay.names, subject.replay.module.modules()
    adapted = {names.get(id(base)) for module in modules if (base := roles.adapted_by(module)) is not None}
    result = passed()
    for lookup in lookups:
        table = lookup.table
        if table.requires_grad or not isinstance(table, nn.Parameter) or len(table) < 3 or lookup.layer in adapted:
            continue
        least = _COPY * float(table[:: len(table) // _MOST_ROWS + 1].float().norm(dim=1).median())
        if tokens := _copies_in_use(lookup, later_tokens, least):
            return _judge(subject, lookup, tokens)
        if (table[-1].float() - table[-2].float()).norm() <= least:
            result = not_decided(f"the last rows of {lookup.layer} are frozen copies, and not in use so far")
    return result


def _copies_in_use(lookup: Lookup, later_tokens: set[int], least: float) -> list[int]:
    """Words that a table of word vectors lacks may share one vector on purpose. They are strewn all over it."""
    seen = {token for token in later_tokens | highest_tokens([lookup.ids]) if 0 <= token < len(lookup.table)}
    used = torch.tensor(sorted(seen)[-_HIGHEST:], dtype=torch.long, device=lookup.table.device)
    rows = lookup.table[used].float()
    for row in rows.flip(0):
        tokens = used[(rows - row).norm(dim=1) <= least].tolist()
        if len(tokens) > 1:
            rest = lookup.table[tokens[0] :][:_MOST_ROWS].float()
            return tokens if ((rest - row).norm(dim=1) <= least).float().mean() > 0.5 else []
    return []


def _judge(subject: Subject, lookup: Lookup, tokens: list[int]) -> Result:
    """A model may put vectors of its own in such tokens' places, as for an image or a soft prompt."""
    first, second = tokens[:2]

    # The highest ordinary token makes way. A low one may be padding, and a mask holds those numbers too.
    ordinary = lookup.ids[lookup.ids < first]
    replaced = int(ordinary.max()) if ordinary.numel() else first

    def output_with(token: int) -> Tensor:
        def put_in(_: str, tensor: Tensor) -> Tensor:
            return tensor.masked_fill(tensor == replaced, token) if _may_be_tokens(tensor) else tensor

        made = subject.replay.run(put_in)
        if not any((one.ids == token).any() for one in made.lookups if one.layer == lookup.layer):
            raise CannotRunError(f"token {token} could not be put into the batch")
        return subject.graded.take(made).float()

    before, after = output_with(first), output_with(second)
    if before.shape != after.shape or (after - before).abs().max() > _NO_EFFECT * before.std():
        return not_decided(f"tokens {first} and {second} have the same frozen row, but the model tells them apart")
    return found(
        lookup.layer,
        f"Tokens {', '.join(map(str, tokens[:8]))} are in the first batches, and their rows are frozen copies of each "
        "other, so the model cannot learn to tell them apart. Train the embedding and the output layer too: with "
        "peft, name them in modules_to_save, or give trainable_token_indices.",
    )
