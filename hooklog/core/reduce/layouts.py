"""Turn a tensor of any dtype and layout into plain real chunks of bounded size."""

import math
import threading
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor, nn

from hooklog.core import internals
from hooklog.core.reduce import devices

# On a CPU a chunk stays in cache between passes. On a device larger ones save launches.
_HOST_CHUNK = 2**20
_DEVICE_CHUNK_BYTES = 2**24

_WIDE = (torch.float64, torch.int32, torch.int64, torch.uint32, torch.uint64)
NARROW_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
PLAIN_FLOATS = (*NARROW_FLOATS, torch.float64)
ORDINARY_TYPES = (Tensor, nn.Parameter)


def has_values(tensor: Tensor) -> bool:
    if tensor.dtype is torch.bool or tensor.is_meta:
        return False
    return type(tensor) in ORDINARY_TYPES or not (internals.is_fake(tensor) or torch.nn.parameter.is_lazy(tensor))


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def is_freed(tensor: Tensor) -> bool:
    """FSDP and offloading free a tensor's storage. Most operations would then crash the process, and not raise."""
    is_ordinary = type(tensor) in ORDINARY_TYPES and (tensor.is_cpu or tensor.is_cuda) and is_dense(tensor)
    return is_ordinary and tensor.numel() > 0 and not tensor.untyped_storage().nbytes()


def require_storage(tensor: Tensor) -> None:
    if is_freed(tensor):
        raise RuntimeError("the tensor's storage has been freed")


def can_be_sliced(tensor: Tensor) -> bool:
    return is_dense(tensor) and not is_freed(tensor)


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """Ragged dimensions are -1."""
    if tensor.is_nested:
        return (tensor.size(0), *[-1] * (tensor.dim() - 1))
    return tuple(tensor.shape)


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dense_parts(tensor: Tensor) -> tuple[list[Tensor], int]:
    """Strided tensors that hold its values, and how many more zeros it stands for."""
    if tensor.is_nested:
        packed = tensor.layout is torch.jagged and tensor.is_contiguous()
        return ([tensor.values()] if packed else list(tensor.unbind())), 0
    if tensor.layout is torch.strided:
        by_channel = tensor.is_quantized and tensor.qscheme() != torch.per_tensor_affine
        return [tensor.dequantize() if by_channel else tensor], 0
    if tensor.is_mkldnn:
        return [tensor.to_dense()], 0
    values = _summed_entries(tensor) if tensor.is_sparse else tensor.values()
    return [values], tensor.numel() - values.numel()


def _summed_entries(sparse: Tensor) -> Tensor:
    """A sparse tensor's values, with those at a repeated index added up."""
    indices, values = internals.raw_entries(sparse)
    if sparse.is_coalesced() or not values.numel():
        return values
    if sparse.is_cpu:
        return sparse.coalesce().values()
    # `coalesce` would wait to learn how many entries remain. Here the spare rows stay, as zeros.
    sizes = sparse.shape[: len(indices)]
    keys = sum((row * math.prod(sizes[axis + 1 :]) for axis, row in enumerate(indices)), indices[0] * 0)
    keys, order = keys.sort()
    first_of_its_key = torch.searchsorted(keys, keys)
    return torch.zeros_like(values).index_add_(0, first_of_its_key, values.index_select(0, order))


def is_one_chunk(tensor: Tensor) -> bool:
    """The common case, which needs neither `dense_parts` nor `chunks`."""
    return tensor.dtype in NARROW_FLOATS and is_dense(tensor) and 0 < tensor.numel() <= _HOST_CHUNK


def chunks(dense: Tensor) -> Iterator[Tensor]:
    """Views that cover the tensor once, so that no scratch copy grows with it."""
    size = dense.numel()
    limit = _HOST_CHUNK if dense.is_cpu else _DEVICE_CHUNK_BYTES // max(4, 2 * dense.element_size())
    if dense.is_complex():
        limit //= 4
    if size <= limit:
        if size:
            yield dense
        return
    dense = in_memory_order(dense)
    if dense.is_contiguous():
        yield from dense.view(-1).split(limit)
    elif (row := size // len(dense)) <= limit:
        yield from dense.split(limit // row)
    else:
        for index in range(len(dense)):
            yield from chunks(dense[index])


def for_probes(tensor: Tensor) -> Tensor:
    """The tensor made dense, in a dtype that every operation takes. Most tensors come back as they are."""
    devices.refuse_traced(tensor)
    require_storage(tensor)
    if tensor.is_nested:
        parts = dense_parts(tensor)[0]
        tensor = parts[0] if len(parts) == 1 else torch.cat([part.reshape(-1) for part in parts])
    elif not is_dense(tensor):
        tensor = tensor.to_dense()
    is_odd = tensor.is_quantized or tensor.is_complex() or tensor.is_floating_point()
    return real(tensor) if is_odd and tensor.dtype not in PLAIN_FLOATS else tensor


def pieces(*alike: Tensor) -> Iterator[list[Tensor]]:
    """Tensors of one shape, cut in the same places, each piece as `real` gives it. An empty tensor is one piece."""
    first = alike[0]
    limit = _HOST_CHUNK // 4 if first.is_cpu else 2 * _HOST_CHUNK * 4 // max(4, first.element_size())
    if first.numel() <= limit:
        yield [*map(real, alike)]
        return
    rows = limit // (first.numel() // len(first))
    for parts in zip(*(one.split(rows) if rows else one.unbind() for one in alike)):
        yield from pieces(*parts)


def real(chunk: Tensor) -> Tensor:
    """The values that a chunk stands for, as float32 or float64. The result may be the chunk itself."""
    if chunk.dtype is torch.float32:
        return chunk.resolve_neg()
    if chunk.is_quantized:
        return chunk.dequantize()
    if chunk.is_complex():
        return chunk.to(torch.complex128 if devices.has_float64(chunk.device) else torch.complex64).abs()
    is_wide = chunk.dtype in _WIDE and devices.has_float64(chunk.device)
    return chunk.to(torch.float64 if is_wide else torch.float32).resolve_neg()


class Scratch(threading.local):
    """Room for one converted chunk. A fresh allocation for each would fragment the heap until it held them all."""

    def __init__(self) -> None:
        self._room: Tensor | None = None

    def flat(self, chunk: Tensor) -> Tensor:
        """`real`, in one dimension and in any order. The next call may overwrite the result."""
        chunk = in_memory_order(chunk)
        if chunk.dtype is torch.float32 and chunk.is_contiguous() and not chunk.is_neg():
            return chunk.view(-1)
        if not chunk.is_cpu or chunk.is_quantized or chunk.is_complex():
            return real(chunk).reshape(-1)
        if self._room is None:
            with torch.inference_mode(False):
                self._room = torch.empty(_HOST_CHUNK, dtype=torch.float64, device="cpu")
        flat = self._room.view(torch.float64 if chunk.dtype in _WIDE else torch.float32)[: chunk.numel()]
        flat.view(chunk.shape).copy_(chunk)
        return flat


def in_memory_order(dense: Tensor) -> Tensor:
    """Channels-last and transposed tensors are contiguous in this order, and flatten with no copy."""
    if dense.is_contiguous():
        return dense
    strides = dense.stride()
    return dense.permute(sorted(range(dense.dim()), key=lambda axis: -strides[axis]))
