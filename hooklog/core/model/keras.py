"""Keras 3 on the torch backend. Its layers are modules, but it keeps them and their weights in lists of its own."""

import sys
from typing import Any

from torch import nn

from hooklog.config import Config
from hooklog.core import internals
from hooklog.errors import ConfigError


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, internals.loaded_class("keras.src.layers.layer", "Layer"))


def layers_in(layer: Any) -> dict[str, nn.Module | None]:
    if _wraps_torch(layer):
        return {"module": layer.module}
    inner = layer.layers if hasattr(layer, "fit") else layer._flatten_layers(include_self=False, recursive=False)
    return {child.name: child for child in inner if type(child).__name__ != "InputLayer"}


def weights_of(layer: Any) -> dict[str, str]:
    """The layer's own weights by name, with the key of each in `table_of` the layer or of one around it."""
    return {} if _wraps_torch(layer) else {variable.name: variable.path for variable in layer._trainable_variables}


def table_of(module: nn.Module) -> nn.Module | None:
    """The child, if any, whose parameters are all the weights in a Keras layer and below it."""
    return internals.children_of(module).get("_torch_params")


def has_channels_last(layer: Any) -> bool:
    return bool(getattr(layer, "data_format", sys.modules["keras"].config.image_data_format()) == "channels_last")


def _wraps_torch(layer: Any) -> bool:
    return type(layer).__name__ == "TorchModuleWrapper"


def check(model: Any, config: Config) -> None:
    if not model.built:
        raise ConfigError("This Keras model has no weights yet. Call it on one batch before you watch it.")
    # Keras scales the loss where no hook can see the factor.
    is_scaled = type(getattr(model, "optimizer", None)).__name__ == "LossScaleOptimizer"
    wants_gradients = config.flight_recorder or any("gradient" in row for row in config.record)
    if wants_gradients and (is_scaled or model.dtype_policy.name == "mixed_float16"):
        raise ConfigError(
            "Under Keras's loss scaling, gradients would be recorded too large. Use mixed_bfloat16, or pass "
            "record=['activations', 'weights'] and no flight_recorder."
        )
