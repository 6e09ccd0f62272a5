"""Catch the gradient of a tensor as it is now, whatever is later done to it in place.

`register_full_backward_hook` raises on in-place layers and changes gradient bits, so hooks go on the graph.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hooklog.core import internals

Receiver = Callable[[Tensor | None], None]
"""Gets the gradient, or None where one flowed and cannot be told apart. It must never change it in place."""

# Compiled autograd has Dynamo trace every hook, and fails on one that it cannot. There the hooks do nothing.
_is_traced = torch.compiler.is_dynamo_compiling


def hook_gradient(tensor: Tensor, receive: Receiver, inputs: Callable[[], Sequence[Tensor]]) -> Any:
    """`inputs` gives the layer's inputs. A leaf outlives the graph, so for one this returns a handle to remove."""
    node = tensor.grad_fn
    if node is None:
        return tensor.register_hook(_LeafHook(receive))
    base = internals.base_of(tensor)
    if base is None or base.grad_fn is None or tensor.is_nested:
        node.register_prehook(partial(_from_node, receive, tensor.output_nr))
        return None

    # Changing a view in place reroutes the graph around the view's node. The base's node then has the same
    # gradient, unless the base is larger or came in from outside, where it collects other consumers' too.
    stands_in = base.numel() == tensor.numel() and not any(
        base is given or base is internals.base_of(given) for given in inputs()
    )
    witness = _version_witness(tensor)
    if witness is None:
        source = base if stands_in else tensor
        source.grad_fn.register_prehook(partial(_from_node, receive, source.output_nr))  # type: ignore[union-attr]
        return None
    shape = tensor.shape if stands_in and base.is_contiguous() and tensor.is_contiguous() else None
    view = _View(receive, witness, (tensor.output_nr, base.output_nr), stands_in, shape)
    node.register_prehook(view.from_view)
    base.grad_fn.register_prehook(view.from_base)
    return None


def _version_witness(tensor: Tensor) -> Tensor | None:
    """A tensor that shares this one's version counter, and none of its memory."""
    witness = tensor.detach()
    if type(witness) is Tensor and witness.layout is torch.strided:
        witness.data = witness.new_empty(0)
        return witness
    # While a graph is traced there is no memory to hold on to.
    return witness if torch.compiler.is_compiling() else None


class _LeafHook:
    """Passes a leaf's gradient on, and is left out when the leaf is saved."""

    __torch_unserializable__ = True

    def __init__(self, receive: Receiver) -> None:
        self._receive = receive

    @internals.never_compiled
    def __call__(self, gradient: Tensor | None) -> None:
        if not _is_traced() and gradient is not None:
            self._receive(gradient)


@internals.never_compiled
def _from_node(receive: Receiver, index: int, gradients: tuple[Tensor | None, ...]) -> None:
    if not _is_traced() and (gradient := gradients[index]) is not None:
        receive(gradient)


class _View:
    """Catches a view's gradient at its own node, or at its base's if the view was changed in place."""

    def __init__(
        self,
        receive: Receiver,
        witness: Tensor,
        indices: tuple[int, int],
        stands_in: bool,
        shape: torch.Size | None,
    ) -> None:
        self._receive, self._stands_in, self._shape = receive, stands_in, shape
        self._view_index, self._base_index = indices
        self._witness, self._version = witness, internals.version_of(witness)

    @internals.never_compiled
    def from_view(self, gradients: tuple[Tensor | None, ...]) -> None:
        gradient = None if _is_traced() else gradients[self._view_index]
        if gradient is not None and internals.version_of(self._witness) == self._version:
            self._receive(gradient)

    @internals.never_compiled
    def from_base(self, gradients: tuple[Tensor | None, ...]) -> None:
        gradient = None if _is_traced() else gradients[self._base_index]
        if gradient is None or internals.version_of(self._witness) == self._version:
            return
        if self._shape is not None and gradient.is_contiguous():
            gradient = gradient.view(self._shape)
        self._receive(gradient if self._stands_in else None)
