"""Which modules and parameters are recorded, and under what names. Everything here is held weakly."""

import difflib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hooklog.config import Config
from hooklog.core import internals
from hooklog.core.model import keras, roles
from hooklog.core.model.filters import Matcher
from hooklog.core.reduce import layouts
from hooklog.errors import ConfigError
from hooklog.problems import listed
from hooklog.stats.records import Layer, Parameter

MAX_LAYERS = 20_000
ROOT = "model"

_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")
_WRAPPERS_OF_MODULE = ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine")


def wrappers(module: nn.Module) -> Iterator[nn.Module]:
    """The module, then each one inside it down to the first that is no wrapper: compile, DDP, FSDP, Fabric."""
    while True:
        yield module
        children = internals.children_of(module)
        inner = next((children[key] for key in _WRAPPED if key in children), None)
        if "module" in children and any(base.__name__ in _WRAPPERS_OF_MODULE for base in type(module).__mro__):
            inner = children["module"]
        if inner is None:
            return
        module = inner


def unwrap(module: nn.Module) -> nn.Module:
    *_, innermost = wrappers(module)
    return innermost


@dataclass
class Member:
    """A module to hook: a layer to record, or one that only tells where a pass begins and ends."""

    module: "weakref.ref[nn.Module]"
    layer: Layer
    recorded: bool
    encloses: bool
    is_included: bool
    """The filters include what is inside the module."""


@dataclass(slots=True)
class Slot:
    """Where a parameter lives. It is looked up each time, since sharding and loading replace parameters."""

    module: "weakref.ref[nn.Module]"
    attribute: str
    layer: str
    name: str
    """A tied parameter has one slot, under its first name."""
    tied: tuple[str, ...] = ()
    """The other layers that hold the parameter."""

    get = internals.parameter_in


class Selection:
    """The modules to hook and the parameters to record, under the filters and as the model was last seen."""

    def __init__(self, model: nn.Module, config: Config) -> None:
        self.model = weakref.ref(model)
        self.members: list[Member] = []
        self.parameters: dict[str, Slot] = {}
        """The parameters to record."""
        self.all_parameters: dict[str, Slot] = {}
        self.scripted: list[str] = []
        self.version = 0
        self._described: dict[str, Parameter] = {}
        self._seen: list[weakref.ref[nn.Module]] = []
        self._outlines: list[int] = []
        if keras.is_layer(model):
            keras.check(model, config)
        self._take_filters(config)
        self._check_filters(model)
        self._select(model)
        if not self.layers and not self.parameters and (self._include or self._exclude):
            raise ConfigError("include and exclude leave nothing to record. Narrow exclude, or widen include.")

    def _take_filters(self, config: Config) -> None:
        self._include = [Matcher(source) for source in config.include or ()]  # type: ignore[union-attr]
        self._exclude = [Matcher(source) for source in config.exclude or ()]  # type: ignore[union-attr]

    def configure(self, config: Config) -> None:
        """The filters are not checked here: make a `Selection` with this config first."""
        self._take_filters(config)
        if (model := self.model()) is not None:
            self._select(model)

    @property
    def layers(self) -> list[str]:
        return [member.layer.name for member in self.members if member.recorded]

    def described_parameters(self) -> dict[str, Parameter]:
        """The recorded parameters that have values, with their shapes as first seen."""
        if len(self._described) < len(self.parameters):
            found = ((name, slot, slot.get()) for name, slot in self.parameters.items())
            self._described = {
                name: Parameter(slot.layer, tuple(parameter.shape), slot.tied)
                for name, slot, parameter in found
                if parameter is not None and layouts.has_values(parameter)
            }
        return self._described

    def live(self) -> dict[str, Tensor]:
        """All the model's parameters, recorded or not, by their slots' names."""
        return internals.parameters_in(self.all_parameters)

    def modules(self) -> Iterator[nn.Module]:
        return (module for reference in self._seen if (module := reference()) is not None)

    def holds_any(self, parameter_ids: set[int]) -> bool:
        """Whether the model now has one of these. Nothing changes, so a thread that trains another model may ask."""
        model = self.model()
        tables = (internals.parameters_of(module) for module in ([] if model is None else list(model.modules())))
        return any(not parameter_ids.isdisjoint(map(id, table.values())) for table in tables)

    def refresh(self) -> None:
        """Select again if a module or parameter has been added, replaced or wrapped."""
        if internals.outlines_of(self._seen) != self._outlines and (model := self.model()) is not None:
            self._select(model)

    def excludes_tap(self, name: str) -> bool:
        segments = name.split(".")
        enclosing = [".".join(segments[:end]) for end in range(1, len(segments) + 1)] if self._exclude else []
        return any(match.by_name(path) for match in self._exclude if match.by_name for path in enclosing)

    def _check_filters(self, model: nn.Module) -> None:
        if not self._include and not self._exclude:
            return
        named = [(name, module) for name, module, *_ in walk(model)]
        names = [name for name, _ in named if name]
        known = set(names)
        for option, matchers in (("include", self._include), ("exclude", self._exclude)):
            for match in matchers:
                if match.source in known or any(match(name, module) for name, module in named):
                    continue
                nearest = difflib.get_close_matches(str(match.source), names[:2000], n=3, cutoff=0.5)
                classes = dict.fromkeys(type(module).__name__ for _, module in named)
                raise ConfigError(
                    f"{option}={match} matches no layer. This model has names such as "
                    f"{listed(dict.fromkeys(nearest + names), 8)}, and classes such as {listed(classes, 6)}. "
                    "In a glob, * stays within one dotted segment and ** spans any number."
                )

    def _select(self, model: nn.Module) -> None:
        members: dict[int, Member] = {}
        chosen: dict[int, tuple[str, Slot]] = {}
        every: dict[int, Slot] = {}
        seen, scripted = [], []
        included: dict[str, bool] = {}
        excluded: dict[str, bool] = {}
        tables: dict[str, nn.Module] = {}
        for name, module, parent_name, in_list in walk(model):
            reference = weakref.ref(module)
            seen.append(reference)
            matches = any(match(name, module) for match in self._include)
            included[name] = matches or included.get(parent_name, not self._include)
            excluded[name] = excluded.get(parent_name) or any(match(name, module) for match in self._exclude)
            wanted = matches if self._include else in_list or _is_layer_by_default(module)
            is_weight_maker = "parametrizations" in name.split(".")
            shadowed = not name and ROOT in _children(module)
            recorded = wanted and not (excluded[name] or is_weight_maker or shadowed or is_table(module))
            if isinstance(module, torch.jit.ScriptModule):
                scripted += [name or ROOT] if recorded else []
            elif id(module) not in members or (recorded and not members[id(module)].recorded):
                encloses = module is model or not (roles.is_stock_leaf(module) or is_table(module))
                if recorded or encloses:
                    layer, is_included = roles.describe(name or ROOT, module), included[name] and not excluded[name]
                    members[id(module)] = Member(reference, layer, recorded, encloses, is_included)
            holder = module
            if keras.is_layer(module):
                holder = tables[name] = keras.table_of(module) or tables.get(parent_name, module)
            for own_name, key in _own_parameters(module).items():
                if (parameter := internals.parameter_of(holder, key)) is None:
                    continue
                path = printable(own_name if module is model else f"{name}.{own_name}")
                slot = every.setdefault(id(parameter), Slot(weakref.ref(holder), key, name or ROOT, path))
                if slot.module() is not holder and (name or ROOT) not in slot.tied:
                    slot.tied += (name or ROOT,)
                if included[name] and not excluded[name]:
                    chosen.setdefault(id(parameter), (path, slot))
        count = sum(member.recorded for member in members.values())
        if count > MAX_LAYERS:
            raise ConfigError(
                f"{count:,} layers are selected, and the limit is {MAX_LAYERS:,}. Narrow them with include."
            )
        self.members, self.parameters = list(members.values()), dict(chosen.values())
        self.all_parameters = {slot.name: slot for slot in every.values()}
        self.scripted, self._seen, self._outlines = scripted, seen, internals.outlines_of(seen)
        self._described = {}
        self.version += 1


def walk(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, bool]]:
    """Name, module, its parent's name and whether that is a ModuleList. A shared module comes under each name."""
    root_name = ROOT if _is_leaf(model) else ""
    stack: list[tuple[str, nn.Module, str, bool]] = [(root_name, model, "\0", False)]
    expanded = set()
    while stack:
        entry = stack.pop()
        yield entry
        name, module = entry[:2]
        if id(module) in expanded:
            continue
        expanded.add(id(module))
        stem = "" if module is model else f"{name}."
        is_list = isinstance(module, nn.ModuleList)
        for key, child in reversed(list(_children(module).items())):
            if child is not None:
                child = unwrap(child)
                stack.append((stem + printable(key), child, name, is_list and not roles.is_dropout(child)))


def _children(module: nn.Module) -> dict[str, nn.Module | None]:
    return keras.layers_in(module) if keras.is_layer(module) else internals.children_of(module)


def _own_parameters(module: nn.Module) -> dict[str, str]:
    """The names of a module's own parameters, each with its key in a table of parameters."""
    if keras.is_layer(module):
        return keras.weights_of(module)
    return {key: key for key, parameter in internals.parameters_of(module).items() if parameter is not None}


def printable(name: str) -> str:
    """A name taken from a file name can hold a lone surrogate, which no tag can."""
    return name.encode(errors="backslashreplace").decode()


def _is_leaf(module: nn.Module) -> bool:
    return all(child is None or key == "parametrizations" for key, child in _children(module).items())


def is_table(module: nn.Module) -> bool:
    """Whether the module is a container that is never called."""
    return type(module) in (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def _is_layer_by_default(module: nn.Module) -> bool:
    if _is_leaf(module):
        return not roles.is_dropout(module)
    return roles.adapted_by(module) is not None or bool(_own_parameters(module).keys() - {internals.FLAT_PARAMETER})
