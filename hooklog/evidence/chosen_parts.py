"""The few parts of a model at which the rules look more closely."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from hooklog.core import internals
from hooklog.core.model import roles, topology
from hooklog.core.model.selection import Selection, Slot, is_table, walk
from hooklog.core.reduce import layouts
from hooklog.stats.records import Role

_FEW = 3


class ChosenParts:
    """The last layers, a few weights, the batch norms, and modules that the model keeps outside its tables."""

    def __init__(self, selection: Selection) -> None:
        self._selection, self._version = selection, 0
        self.ends: frozenset[str] = frozenset()
        """The last affine layer of each of the model's last few parts."""
        self.containers: frozenset[str] = frozenset()
        self.optional: tuple[str, ...] = ()
        self.end_tokens: tuple[int, ...] = ()
        self._weights: list[Slot] = []
        self._batch_norms: list[tuple[str, weakref.ref[Any]]] = []
        self._strays: list[tuple[str, weakref.ref[nn.Module]]] = []

    def refresh(self) -> None:
        selection = self._selection
        if self._version == selection.version:
            return
        self._version = selection.version
        recorded = [member for member in selection.members if member.recorded]
        affine = [member.layer.name for member in recorded if member.layer.role is Role.AFFINE]
        # A Sequential's parts are its layers, and it has only the one end.
        parts = {name.partition(".")[0].strip("0123456789"): name for name in affine}
        self.ends = frozenset(list(parts.values())[-_FEW:])
        matrices = [slot for slot in selection.parameters.values() if _is_trained_matrix(slot.get())]
        self._weights = matrices[:: max(1, len(matrices) // _FEW)][: _FEW + 1]
        self._batch_norms = [
            (member.layer.name, member.module) for member in recorded if _has_running_stats(member.module())
        ]
        self._read_structure()
        known = set(map(id, selection.modules()))
        self._strays = [
            (name, weakref.ref(stray))
            for member in selection.members
            if member.encloses and (module := member.module()) is not None
            for name, stray in _in_containers("" if module is selection.model() else f"{member.layer.name}.", module)
            if id(stray) not in known
        ]

    def _read_structure(self) -> None:
        model = self._selection.model()
        named = [] if model is None else [entry[:2] for entry in walk(model)]
        self.containers = frozenset(name for name, module in named if is_table(module))
        pretrained = [(name, module) for name, module in named if hasattr(type(module), "base_model_prefix")]
        # A transformers model computes its `pooler_output` for every head, and most heads do not use it.
        self.optional = tuple(
            f"{name}.pooler".lstrip(".") for name, module in pretrained if "pooler" in internals.children_of(module)
        )
        configs = (vars(module).get(key) for _, module in pretrained for key in ("config", "generation_config"))
        given = [getattr(config, "eos_token_id", None) for config in configs]
        tokens = (token for value in given for token in (value if isinstance(value, list | tuple) else [value]))
        self.end_tokens = tuple({token for token in tokens if isinstance(token, int)})

    @property
    def is_all_frozen(self) -> bool:
        if any(weight.requires_grad for weight in self.weights().values()):
            return False
        parameters = self._selection.live().values()
        return bool(parameters) and not any(parameter.requires_grad for parameter in parameters)

    @property
    def is_in_eval_mode(self) -> bool:
        return not getattr(self._selection.model(), "training", True)

    def weights(self) -> dict[str, Tensor]:
        return {slot.name: weight for slot in self._weights if (weight := slot.get()) is not None}

    def is_replicated(self, parameter: str) -> bool:
        return parameter not in internals.ignored_by_ddp(self._selection.model())

    def batch_norms(self, few: bool = False) -> Iterator[tuple[str, Any]]:
        for name, reference in self._batch_norms[: _FEW if few else None]:
            if _has_running_stats(module := reference()):
                yield name, module

    def modal_layers(self) -> tuple[str, ...]:
        """The layers that act otherwise in eval mode, and are in it."""
        model = self._selection.model()
        return tuple(
            name
            for name, module in (() if model is None else model.named_modules())
            if not module.training
            and (_has_running_stats(module) or (roles.is_dropout(module) and getattr(module, "p", None) != 0))
        )

    def strays(self) -> dict[str, list[nn.Parameter]]:
        """Modules that the model keeps in a plain list or dict, with those of their parameters that have gradients."""
        found = ((name, reference()) for name, reference in self._strays)
        trained = {name: [p for p in stray.parameters() if p.grad is not None] for name, stray in found if stray}
        return {name: parameters for name, parameters in trained.items() if parameters}


def _is_trained_matrix(parameter: Tensor | None) -> bool:
    return parameter is not None and parameter.requires_grad and layouts.has_values(parameter) and parameter.dim() > 1


def _has_running_stats(module: Any) -> bool:
    # Detection libraries' frozen batch norms have the buffers, and no momentum.
    variance = internals.buffers_of(module).get("running_var") if hasattr(module, "momentum") else None
    if variance is None or not layouts.has_values(variance):
        return False
    return layouts.can_be_sliced(variance) and topology.is_whole(variance)


def _in_containers(stem: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for attribute, value in vars(module).items():
        if isinstance(value, list | tuple | dict) and value and attribute != "_modules":
            members = value.items() if isinstance(value, Mapping) else enumerate(value)
            for (key, member), _ in zip(members, range(1000)):
                if isinstance(member, nn.Module):
                    yield f"{stem}{attribute}.{key}", member
