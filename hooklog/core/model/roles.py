"""What a module's class says about its output."""

import re
from functools import lru_cache

from torch import nn

from hooklog.core import internals
from hooklog.core.model import keras
from hooklog.stats.records import Layer, Role

# Roles go by class name, anywhere in the bases, so that other libraries' versions are known too.
_KINDS: list[tuple[str, Role, int | None]] = [
    (r"Linear|Bilinear|Conv1D|\w*LayerNorm|\w*RMSNorm", Role.AFFINE, -1),
    (r"Conv(Transpose)?1d", Role.AFFINE, -2),
    (r"Conv(Transpose)?2d", Role.AFFINE, -3),
    (r"Conv(Transpose)?3d", Role.AFFINE, -4),
    (r"_BatchNorm|GroupNorm", Role.AFFINE, 1),
    (r"ReLU6?|ReLUSquaredActivation", Role.RECTIFIER, None),
    (r"GELU|SiLU|Mish|Hardswish|\w*GELU(Activation|Tanh)|SiLUActivation", Role.SMOOTH_RECTIFIER, None),
    (r"Tanh|LSTM(Cell)?|GRU(Cell)?|RNN(Cell)?", Role.TANH, None),
    (r"Sigmoid", Role.SIGMOID, None),
]
_KERAS_ACTIVATIONS = {
    "relu": Role.RECTIFIER,
    "gelu": Role.SMOOTH_RECTIFIER,
    "silu": Role.SMOOTH_RECTIFIER,
    "tanh": Role.TANH,
    "sigmoid": Role.SIGMOID,
}


def describe(name: str, module: nn.Module) -> Layer:
    kind: type = type(module)
    base = adapted_by(module)
    role, axis = _role_in_keras(module) if keras.is_layer(module) else _role_of(kind if base is None else type(base))
    if role is Role.TANH and getattr(module, "nonlinearity", "tanh") == "relu":
        role, axis = Role.RECTIFIER, -1
    # A leaf of transformers' own with a known role, such as an RMS norm or an activation, is as plain as torch's.
    is_plain = is_stock_leaf(module) or (role is not Role.OTHER and kind.__module__.startswith("transformers."))
    stock = is_plain and not internals.has_backward_hooks(module)
    return Layer(
        name, kind.__name__, role, axis, stock, module.num_embeddings if isinstance(module, nn.Embedding) else 0
    )


def adapted_by(module: nn.Module) -> nn.Module | None:
    """The layer that a PEFT adapter stands in for. The next layer gets the adapter's output, which no part returns."""
    return internals.children_of(module).get("base_layer")


def is_stock_leaf(module: nn.Module) -> bool:
    """Whether the module is PyTorch's own and has no children, so that it calls no other and holds no tap."""
    return type(module).__module__.startswith("torch.nn.modules.") and not internals.children_of(module)


def is_dropout(module: nn.Module) -> bool:
    return any(re.search("Dropout|^DropPath$|^StochasticDepth$", base.__name__) for base in type(module).__mro__)


def _role_in_keras(layer: nn.Module) -> tuple[Role, int | None]:
    """In Keras the activation is part of a layer, and channels come last by default."""
    applied = getattr(getattr(layer, "activation", None), "__name__", type(layer).__name__)
    role = _KERAS_ACTIVATIONS.get(applied.lower(), Role.OTHER)
    return role, -1 if keras.has_channels_last(layer) else 1


@lru_cache(maxsize=1024)
def _role_of(kind: type) -> tuple[Role, int | None]:
    for base in kind.__mro__:
        for pattern, role, axis in _KINDS:
            if re.fullmatch(pattern, base.__name__):
                return role, axis
    return Role.OTHER, None
