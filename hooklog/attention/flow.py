"""Tell attention and routing from what only looks like them, by following where tensors come from and go.

A softmax is attention if it takes a product of two activations, and its result multiplies another. A top-k or argmax
is a router if it chooses among a linear layer's outputs, and the choice then steers tokens to weights or picks among
computed outputs. The operations come one by one, from eager code or from a graph that Dynamo has traced.
"""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from torch import Tensor, nn

from hooklog.attention import operation_kinds as kinds
from hooklog.attention.sites import HANDED, Deliver, Scope, Site, dot_product, handed
from hooklog.core.internals import is_surely


@dataclass(slots=True, eq=False)
class _Found:
    """A choice that has yet to prove a router's. `deliver` is None once that is settled either way."""

    deliver: Callable[[], None] | None
    number: int
    width: Any
    earlier: "_Found | None"
    """An earlier choice from the same gate, since top-2 routing may be two argmaxes."""
    narrow: Callable[[Tensor], None] | None = None
    gate: tuple[Tensor, bool] | None = None


@dataclass(slots=True, frozen=True, eq=False)
class Tag:
    """What a tensor is derived from. Of an operation's operands, the one of the highest rank gives its tag."""

    rank: int
    source: int = 0
    """Which linear layer's call, counted from 1."""
    width: Any = 0
    held: Any = None
    """A gate's shares, the peaks subtracted from scores, or how to deliver an attention."""
    is_held: bool = False
    """Tensors derived from this one get it as their `held`. In its own tag it would never be freed."""
    found: _Found | None = None
    carries_tokens: bool = False


_PLAIN, _WEIGHT, _PROJECTED, _CHOSEN, _SCORES, _SOFTMAXED = (Tag(rank) for rank in range(6))


class Flow:
    """Tags each operation's result with what it derives from, and reports the attentions and routers so found."""

    def __init__(self, take: Callable[[Site, bool], Deliver]) -> None:
        """`take` is told whether the site must be read at once, since its tensors are large and may not be kept."""
        self._take = take
        self.scopes: list[Scope] = []
        self._tags: dict[int, tuple[weakref.ref[Tensor], Tag]] = {}
        self._undecided: deque[_Found] = deque()
        self._heads: dict[str, Any] = {}
        """The number of heads, by the length of an axis that joins examples and heads."""
        self._numbers = count(1)
        self.read: tuple[_Found, list[Any]] | None = None

    def calls(self, name: str) -> None:
        """Python may have read a choice, to call `experts[choice]`."""
        if self.read is not None:
            (found, numbers), self.read = self.read, None
            if name.rpartition(".")[2] in map(str, numbers):
                self._prove(found)

    def leave(self, has_ended_well: bool = True) -> None:
        scope = self.scopes.pop()
        kind = "hidden" if scope.has_hidden and not scope.has_attention else "" if scope.has_any else scope.expects
        if kind and has_ended_well:
            self._take(Site(kind), False)(scope)
        if self.scopes:
            self.scopes[-1].has_any |= scope.has_any or bool(kind)
        else:
            self._tags.clear()
            self._heads.clear()
            self.read = None
            self._give_up(0)

    def found(self, site: Site) -> None:
        self._deliver(self._take(site, False))

    def _deliver(self, attention: Deliver) -> None:
        scope = self.scopes[-1]
        scope.has_attention = scope.has_any = True
        attention(scope)

    def see(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if name == "scaled_dot_product_attention":
            return self.found(dot_product(*args, **kwargs))
        if name == HANDED:
            return self.found(handed(*args))
        operands = kinds.tensors_in((*args, *kwargs.values()))
        hides, forgets = kinds.nature(name)
        self.scopes[-1].has_hidden |= hides
        if forgets or not operands:
            return
        operands = operands[:1] if name in kinds.TAKE_ONE_OPERAND else operands
        tags, first = list(map(self._tag_of, operands)), operands[0]
        if name in ("item", "tolist", "index", "int") and tags[0].found and not isinstance(result, Tensor):
            self.read = tags[0].found, result if isinstance(result, list) else [result]
        results = [first] if name == "setitem" else kinds.tensors_in((result,))
        if not results:
            return
        # One plain loop, since this runs for every operation of the model.
        tag, holder, chosen, are_weights = tags[0], first, None, True
        for own, operand in zip(tags, operands):
            if (own.rank, own.source) > (tag.rank, tag.source):
                tag, holder = own, operand
            if own.found and (chosen is None or _precedence(own) > _precedence(chosen)):
                chosen = own
            are_weights &= own.rank == _WEIGHT.rank
        if chosen is not None:
            followed = self._follow(name, chosen, operands, tags)
            tag = followed if tag.rank == _CHOSEN.rank else tag
        if tag.is_held:
            tag = replace(tag, held=holder, is_held=False)
        if are_weights:
            pass
        elif name in kinds.LAYERS or name in kinds.PRODUCTS:
            tag = self._multiply(name, operands, tags, results[0])
        elif name in ("softmax", "sigmoid") and tag.rank == _PROJECTED.rank:
            tag = replace(tag, held=None, is_held=True)
        elif name == "softmax" and tag.rank == _SCORES.rank and first.dim() > 1:
            heads = self._heads.get(str(first.shape[0]), 1)
            site = Site("softmax", (first, tag.held), (kinds.dim_of(args, kwargs, 1), heads))
            tag = replace(_SOFTMAXED, held=self._take(site, True))
        elif name in ("sub", "isub") and len(tags) == 2 and tags[0].rank == tags[1].rank == _SCORES.rank:
            tag = replace(_SCORES, held=operands[1]) if kinds.is_a_value_for_each_row(operands[1], first) else tag
        elif name in kinds.CHOICES and tag.source and kinds.chooses(name, args, kwargs, tag.width):
            tag, results = self._choose(name, tag, first, results[-1]), results[name == "max" :]
        elif name in kinds.RESHAPES and first.dim() == 4 and results[0].dim() == 3:
            if is_surely(results[0].shape[0] == first.shape[0] * first.shape[1]):
                self._heads[str(results[0].shape[0])] = first.shape[1]
        elif name == "getitem" and tag.found and tag.found.narrow and kinds.takes_the_first(args[1], first):
            tag.found.narrow(results[0])
        elif tag.rank == _WEIGHT.rank:
            tag = _PLAIN
        for tensor in results:
            self._give(tensor, tag)

    def _tag_of(self, tensor: Tensor) -> Tag:
        entry = self._tags.get(id(tensor))
        if entry is None:
            return _WEIGHT if isinstance(tensor, nn.Parameter) else _PLAIN
        tag = entry[1]
        if tag.found is not None and not (tag.found.deliver or tag.found.narrow):
            # A second choice from the same gate may follow.
            return replace(tag, rank=_PROJECTED.rank, found=None, carries_tokens=False)
        return tag

    def _give(self, tensor: Tensor, tag: Tag) -> None:
        key, table = id(tensor), self._tags
        if tag is _PLAIN:
            table.pop(key, None)
        else:
            table[key] = weakref.ref(tensor, lambda _: table.pop(key, None)), tag

    def _multiply(self, name: str, operands: list[Tensor], tags: list[Tag], result: Tensor) -> Tag:
        factors = list(zip(operands, tags))[name in ("addmm", "baddbmm") :]
        if result.dim() and (name in kinds.LAYERS or any(_is_matrix(*factor) for factor in factors)):
            return Tag(_PROJECTED.rank, next(self._numbers), result.shape[1 if name.startswith("conv") else -1])
        for _, tag in factors:
            if tag.rank == _SOFTMAXED.rank:
                self._deliver(tag.held)
                # The same weights may multiply other values too.
                object.__setattr__(tag, "held", lambda _: None)
                return _PLAIN
        return _SCORES

    def _choose(self, name: str, tag: Tag, given: Tensor, indices: Tensor) -> Tag:
        scope, held, found = self.scopes[-1], tag.held, _Found(None, next(self._numbers), tag.width, tag.found)
        fits = held is not None and is_surely(held.shape[-1] == tag.width)
        earlier = tag.found and tag.found.gate
        gate, are_logits = found.gate = earlier or ((held, False) if fits else (given, True))

        def choose(chosen: Tensor) -> None:
            site = Site("choice", (gate, chosen), (are_logits,))
            found.deliver = lambda: self._take(site, False)(scope)

        def narrow(chosen: Tensor) -> None:
            if not chosen.is_floating_point():
                choose(chosen)
                found.narrow = None

        found.narrow = narrow if name in ("topk", "sort", "argsort") else None
        if "sort" not in name:
            choose(indices)
        self._undecided.append(found)
        self._give_up(8)
        return replace(tag, rank=_CHOSEN.rank, found=found, carries_tokens=False)

    def _give_up(self, most: int) -> None:
        """Forget all but the latest `most` undecided choices, since each keeps its tensors alive."""
        while len(self._undecided) > most:
            found = self._undecided.popleft()
            found.deliver = found.narrow = found.gate = None

    def _follow(self, name: str, tag: Tag, operands: list[Tensor], tags: list[Tag]) -> Tag:
        """One of the operands comes from a choice. The result's tag, if none outranks it."""
        assert tag.found is not None
        if name in ("eq", "ne") and len(operands) == 2 and kinds.are_labels(*operands[:: 1 if tags[1].found else -1]):
            return _PLAIN  # predictions are compared with labels
        foreign = [
            (tensor, own)
            for tensor, own in zip(operands, tags)
            if own.source != tag.source and tensor.is_floating_point() and tensor.dim() > 1
        ]
        has_weights = any(own is _WEIGHT for _, own in foreign)
        has_computed = any(own.rank > _WEIGHT.rank for _, own in foreign)
        has_experts = not name.startswith("conv") and any(own is _WEIGHT and of.dim() > 2 for of, own in foreign)
        if has_experts:
            routes = True
        elif name in kinds.SELECTS and foreign and foreign[0][0] is operands[0] and not has_weights:
            inner = operands[0].shape[:-1] if operands[0].dim() > 2 and has_computed else ()
            routes = any(is_surely(length == tag.found.width) for length in inner)
            tag, has_computed = replace(tag, carries_tokens=True), False
        elif tag.carries_tokens:
            is_written = name in kinds.WRITES and operands[0].dim() > 1
            routes = is_written or name in kinds.LAYERS or (has_weights and name in kinds.PRODUCTS)
        else:
            dispatches = name in kinds.PRODUCTS and bool(foreign) and not has_weights
            routes = dispatches or (name in kinds.WEIGHS and has_computed)
            tag = replace(tag, carries_tokens=bool(foreign) and name in kinds.WEIGHS)
        if routes:
            self._prove(tag.found)
        return _PLAIN if has_weights or has_computed else tag

    def _prove(self, found: _Found | None) -> None:
        while found is not None:
            deliver = found.deliver
            found.deliver = found.narrow = found.gate = None
            found = found.earlier
            if deliver is not None:
                self.scopes[-1].has_any = True
                deliver()


def _is_matrix(tensor: Tensor, tag: Tag) -> bool:
    """Whether the tensor is a linear layer's weight. One of more axes holds learned queries, or many experts."""
    return tag is _WEIGHT and tensor.dim() <= 2


def _precedence(tag: Tag) -> tuple[bool, int]:
    return tag.carries_tokens, tag.found.number if tag.found else 0
