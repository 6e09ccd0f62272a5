"""How this process relates to other ranks: which piece of a tensor it holds, and who trains on other data."""

import math
import os
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from hooklog.core import internals
from hooklog.core.model.deepspeed import DeepSpeed
from hooklog.core.model.instances import instances_of
from hooklog.core.reduce import devices, layouts
from hooklog.stats.ledger import Placement

PARTIAL = (
    "{name} involves a DTensor with a Partial placement, whose values only a collective could tell. "
    "Figures of such tensors are left out."
)


class PartialTensorError(ValueError):
    """A DTensor that is still a sum over ranks. Only a collective could tell its values."""


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def rank_and_world() -> tuple[int, int]:
    """Before the process group exists, a launcher's variables tell."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    rank, world = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(world)) if rank.isdigit() and world.isdigit() else (0, 1)


def is_dtensor(tensor: object) -> bool:
    return isinstance(tensor, internals.loaded_class("torch.distributed.tensor", "DTensor"))


def uses_fsdp2(modules: Iterable[nn.Module]) -> bool:
    """Told by the modules' classes: between a forward and its backward FSDP2's parameters may be plain tensors."""
    fully_sharded = internals.loaded_class("torch.distributed.fsdp", "FSDPModule")
    return any(isinstance(module, fully_sharded) for module in modules)


def is_whole(tensor: Tensor) -> bool:
    """Whether this rank holds all the tensor's values, where ordinary operations reach them."""
    if type(tensor) in layouts.ORDINARY_TYPES:
        return not internals.hidden_by(tensor)
    return tensor.device.type not in ("cpu", "cuda") and not is_dtensor(tensor)


def local(tensor: Tensor) -> tuple[Tensor, Placement | None]:
    """The detached values that this rank holds, and their place in the whole."""
    if type(tensor) is Tensor and not tensor.requires_grad:
        return tensor, None
    if type(tensor) in layouts.ORDINARY_TYPES:
        return tensor.detach(), None
    placement = None
    if is_dtensor(tensor):
        sharded: Any = tensor
        placement = _placement(sharded.device_mesh, sharded.placements)
        tensor = internals.local_shard(tensor)
    tensor = internals.awaited(tensor).detach()
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        tensor = tensor.as_subclass(Tensor)
    return tensor, placement


@lru_cache(maxsize=256)
def _placement(mesh: Any, placements: tuple[Any, ...]) -> Placement:
    if any(placement.is_partial() for placement in placements):
        raise PartialTensorError
    shard, shards, first_rank = 0, 1, dist.get_rank()
    for axis, (placement, position) in enumerate(zip(placements, mesh.get_coordinate())):
        first_rank -= dist.get_rank() - min(dist.get_process_group_ranks(mesh.get_group(axis)))
        if not placement.is_replicate():
            shard, shards = shard * mesh.size(axis) + position, shards * mesh.size(axis)
    return Placement(first_rank, shard, shards)


class Topology:
    """Finds the ranks with which this one pools its figures.

    That takes evidence of data parallelism, since pipeline stages can look alike and share nothing.
    """

    def __init__(self, wrappers: Sequence[nn.Module]) -> None:
        """The last of `wrappers` is the model itself."""
        devices.refuse_traced_model(wrappers[-1])
        self.deepspeed = DeepSpeed(wrappers[-1])
        self._ddp_ranks: frozenset[int] | None = None
        self._has_searched = False
        for wrapper in wrappers:
            if isinstance(wrapper, nn.parallel.DistributedDataParallel):
                self._note(wrapper)

    def look_for_wrappers(self) -> None:
        """Call inside a forward pass: users often wrap the model after `watch`."""
        self.deepspeed.look_for_engine()
        if self._ddp_ranks is None and (wrapper := internals.running_ddp()) is not None:
            self._note(wrapper)

    def _note(self, wrapper: Any) -> None:
        self._ddp_ranks = frozenset(dist.get_process_group_ranks(wrapper.process_group))

    def _search_for_ddp(self, model: nn.Module) -> None:
        """A wrapper that the loop bypasses is never seen running. This is slow, and done once."""
        for found in () if self._has_searched else instances_of(nn.parallel.DistributedDataParallel):
            if getattr(found, "module", None) is model:
                self._note(found)
        self._has_searched = True

    def describe(self, modules: Iterable[nn.Module]) -> tuple[frozenset[int] | None, bool]:
        """The ranks that train this model on other data, and whether it is tensor-parallel."""
        if not is_distributed():
            return None, False
        if (engine := self.deepspeed.engine) is not None:
            is_data_parallel = engine.dp_world_size == dist.get_world_size()
            return frozenset(range(dist.get_world_size())) if is_data_parallel else None, False
        modules = list(modules)
        parameters = [
            parameter
            for module in modules
            for parameter in internals.parameters_of(module).values()
            if parameter is not None
        ]
        if any(internals.hidden_by(parameter) == "FSDP1" for parameter in parameters):
            return frozenset(range(dist.get_world_size())), False
        uses_fsdp = uses_fsdp2(modules)
        if self._ddp_ranks is None and not uses_fsdp:
            self._search_for_ddp(modules[0])
        peers = self._ddp_ranks
        shardings = {
            (parameter.device_mesh, parameter.placements)  # type: ignore[attr-defined]
            for parameter in parameters
            if is_dtensor(parameter)
        }
        for mesh, placements in shardings:
            # FSDP2 shards along one axis of the mesh, after at most one that replicates. Any more is not its own.
            own_axes = 2 if mesh.ndim > 1 and placements[0].is_replicate() else 1
            if math.prod(mesh.shape[own_axes if uses_fsdp else 0 :]) > 1:
                return None, True
            peers = frozenset(mesh.mesh.flatten().tolist()) if uses_fsdp else peers
        return peers, False
