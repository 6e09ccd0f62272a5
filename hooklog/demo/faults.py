"""One way to break the demo's network for each kind of finding."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from hooklog.demo.network import Network


class Fault(NamedTuple):
    """A way to break the demo's network, with the sentence that announces it."""

    story: str
    plant: Callable[[Network], object]
    """Runs between two steps, with gradients off."""


def _corrupt_a_weight(network: Network) -> None:
    network.conv2.weight[0, 0, 0, 0] = math.nan


def _sink_biases(network: Network) -> None:
    assert network.conv2.bias is not None
    network.conv2.bias[4:] -= 20


def _scale_gradient(layer: nn.Module, factor: float) -> None:
    def hook(module: nn.Module, inputs: Any, output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient * factor)

    # First in line, so that hooks already there see the scaled gradient.
    layer.register_forward_hook(hook, prepend=True)


def _detach(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.detach()


def _replace_head(network: Network) -> None:
    network.head = nn.Linear(network.head.in_features, network.head.out_features)


FAULTS = {
    "nonfinite": Fault("one weight of conv2 becomes NaN", _corrupt_a_weight),
    "dead_units": Fault("most biases of conv2 drop far below zero", _sink_biases),
    "saturation": Fault("the weights that feed tanh grow 100-fold", lambda network: network.hidden.weight.mul_(100)),
    "vanishing_gradient": Fault(
        "a hook on conv3 starts to divide its gradient by a million",
        lambda network: _scale_gradient(network.conv3, 1e-6),
    ),
    "exploding_gradient": Fault(
        "a hook on conv3 starts to multiply its gradient by 10,000",
        lambda network: _scale_gradient(network.conv3, 1e4),
    ),
    "exploding_activation": Fault(
        "the weights of conv2 grow 1,000-fold", lambda network: network.conv2.weight.mul_(1000)
    ),
    "no_gradient": Fault(
        "a stray detach() appears after conv1", lambda network: network.relu1.register_forward_hook(_detach)
    ),
    "not_updated": Fault("the head is replaced, and the optimizer is not told", _replace_head),
}
