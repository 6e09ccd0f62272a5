"""The copies between devices that `nn.DataParallel` makes through bindings which a CPU build lacks."""

import torch


def _scatter(tensor, devices, chunk_sizes, dim, streams):
    chunks = tensor.chunk(len(devices), dim) if chunk_sizes is None else tensor.split(chunk_sizes, dim)
    scattered = []
    for chunk, device, stream in zip(chunks, devices, streams or [None] * len(devices)):
        with torch.cuda.stream(stream):
            scattered.append(chunk.to(f"cuda:{device}", non_blocking=True))
    return scattered


def _gather(tensors, dim, destination):
    device = "cpu" if destination == -1 else f"cuda:{destination}"
    return torch.cat([tensor.to(device) for tensor in tensors], dim)


def _broadcast_coalesced(tensors, devices, buffer_size):
    return [[tensor.to(f"cuda:{device}") for tensor in tensors] for device in devices]


def install():
    vars(torch._C).update(_scatter=_scatter, _gather=_gather, _broadcast_coalesced=_broadcast_coalesced)
    torch.cuda.nccl.is_available = lambda tensors: False
