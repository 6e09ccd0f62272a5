"""Are trainable layers with dropout trained in eval mode?"""

from collections.abc import Iterator

from torch import nn

from hooklog.check.results import Result, found, not_decided, passed
from hooklog.core.model import roles
from hooklog.core.model.selection import ROOT, walk
from hooklog.problems import listed


def silenced_dropouts(model: nn.Module) -> list[str]:
    """After a backward pass: the layers whose dropout is off, although the weights around it have gradients."""
    entries = list(walk(model))
    modules = {name: module for name, module, *_ in entries}
    parents = {name: parent for name, _, parent, _ in entries}

    def around(name: str) -> Iterator[nn.Module]:
        while name in modules:
            yield modules[name]
            name = parents[name]

    return [
        name or ROOT
        for name, module in modules.items()
        if not module.training and _has_dropout(module) and _trains(around(name))
    ]


def _has_dropout(module: nn.Module) -> bool:
    """A layer that calls a functional dropout keeps its rate as an attribute. A model may keep its layers' too."""
    if roles.is_dropout(module):
        return _is_a_rate(getattr(module, "p", getattr(module, "drop_prob", None)))
    if any(map(roles.is_dropout, module.modules())) or getattr(module, "num_layers", None) == 1:
        return False
    return any("dropout" in name and _is_a_rate(value) for name, value in vars(module).items())


def _is_a_rate(value: object) -> bool:
    return isinstance(value, float) and 0 < value < 1


def _trains(enclosing: Iterator[nn.Module]) -> bool:
    """By the nearest module that has weights. A frozen backbone is rightly in eval mode, even with adapters in it."""
    for module in enclosing:
        if sizes := [
            (one.numel(), one.grad is not None) for one in module.parameters() if not nn.parameter.is_lazy(one)
        ]:
            trained = sum(size for size, is_trained in sizes if is_trained)
            # An adapter's own dropout stands beside the frozen layer that it adapts.
            return trained > (0 if roles.adapted_by(module) else sum(size for size, _ in sizes) / 2)
    return False


def check(layers: list[str], learns_from_rollouts: bool) -> Result:
    """`layers` have been silenced in each of the first steps."""
    if not layers:
        return passed()
    if learns_from_rollouts:
        return not_decided(f"dropout is off in {listed(layers)}, which a policy that learns from its rollouts may want")
    return found(
        layers[0],
        f"The model trains with {listed(layers)} in eval mode, so the dropout there is off. from_pretrained() returns "
        "a model in eval mode, and Lightning keeps the mode that it finds. Call train() on it, or set the rate to 0.",
    )
