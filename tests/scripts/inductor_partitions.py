"""Train under `reduce-overhead` on the stand-in: Inductor's own CUDA code, in the partitions that it would capture.

Triton's interpreter runs the kernels. No graph is replayed, so each call of a partition is a capture, in which hooklog
records nothing. It takes a folder, and prints what it saw of each step as JSON.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from fake_cuda import torch_cuda
from support import mlp, sgd
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, config
from torch._inductor.runtime import triton_helpers
from triton.backends.compiler import GPUTarget

import hooklog

CAPTURES = []


def describe_a_gpu():
    """Inductor asks much more of a device than eager code does."""
    target = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    triton_helpers.set_driver_to_gpu = lambda: None
    vars(torch_cuda.PROPERTIES).update(
        gcnArchName="",
        warp_size=32,
        regs_per_multiprocessor=65_536,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        L2_cache_size=2**25,
        shared_memory_per_block_optin=2**17,
        shared_memory_per_multiprocessor=2**17,
    )


def bind_inductor_to_the_stand_in():
    """Dynamo took these from `torch.cuda` before the stand-in replaced them. A CPU build lacks the others."""
    for name in vars(CudaInterface).keys() & vars(torch.cuda).keys():
        if not name.startswith("_"):
            setattr(CudaInterface, name, staticmethod(getattr(torch.cuda, name)))
    for name in ("get_raw_stream", "exchange_device", "maybe_exchange_device"):
        setattr(CudaInterface, name, staticmethod(lambda _: 0))
    torch.cuda._DeviceGuard = torch.cuda.device
    torch._C._cuda_getCurrentRawStream = lambda _: 0
    torch._C._cuda_cudaCachingAllocator_is_enabled = lambda: True
    torch._C._dynamo.guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(
        size, stride, dtype=dtype, device="cuda"
    )
    config.compile_threads, config.shape_padding, config.force_disable_caches = 1, False, True
    compile_fx.cudagraphify = captured


def captured(partition, *_, **__):
    def run(inputs):
        CAPTURES.append(partition)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            return partition(inputs)

    return run


describe_a_gpu()
bind_inductor_to_the_stand_in()
model, steps = mlp().cuda(), []
optimizer, compiled = sgd(model, 0.0), torch.compile(model, mode="reduce-overhead")
with hooklog.watch(model, sys.argv[1], every=2, strict=True):
    for step in range(4):
        CAPTURES.clear()
        optimizer.zero_grad()
        output = compiled(torch.randn(8, 6, device="cuda") * (step + 1))
        output.square().sum().backward()
        optimizer.step()
        steps.append({"max": output.max().item(), "norm": 2 * output.norm().item(), "captures": len(CAPTURES)})
print(json.dumps(steps))
