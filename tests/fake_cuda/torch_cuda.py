"""`torch.cuda` for the stand-in. A CPU build lacks the bindings behind it, so this goes through `torch.accelerator`."""

import ctypes
import os
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import torch

# Dynamo lists torch's own functions as it is imported, and Inductor's CUDA graphs ask whether CUDA is built.
with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    import torch._dynamo
    import torch._inductor.cudagraph_trees

from . import data_parallel, kernels

STREAMS_PER_DEVICE, NO_STREAM = 16, -1
MEMORY = 2**31
# Libraries choose their kernels by these, which are about an H100's.
PROPERTIES = SimpleNamespace(
    name="stand-in",
    major=9,
    minor=0,
    total_memory=MEMORY,
    multi_processor_count=132,
    memory_clock_rate=2_600_000,
    memory_bus_width=5120,
)
SYNC_DEBUG_MODES = ["default", "warn", "error"]


def index_of(device=None):
    index = device if isinstance(device, int) or device is None else torch.device(device).index
    return torch.accelerator.current_device_index() if index is None else index


def number_of(stream):
    return stream.device_index * STREAMS_PER_DEVICE + stream.stream_id


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, torch.device("cuda", index_of(device)))

    def record_event(self, event=None):
        event = Event() if event is None else event
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)


def current_stream(device=None):
    own = torch.accelerator.current_stream(index_of(device))
    return Stream(stream_id=own.stream_id, device_index=own.device_index, device_type=own.device_type)


class Event(torch.Event):
    def __new__(cls, *_, **__):
        return super().__new__(cls, "cuda")


class OnDevice:
    """`torch.cuda.device`."""

    def __init__(self, device):
        self.idx = -1 if device is None else index_of(device)

    def __enter__(self):
        self._before = index_of()
        torch.accelerator.set_device_index(self.idx)

    def __exit__(self, *_):
        torch.accelerator.set_device_index(self._before)


@contextmanager
def on_stream(stream):
    with OnDevice(None if stream is None else stream.device):
        before = torch.cuda.current_stream()
        torch.accelerator.set_stream(before if stream is None else stream)
        try:
            yield
        finally:
            torch.accelerator.set_stream(before)


def _devices_and_streams():
    cuda_type = int(torch._C._autograd.DeviceType.CUDA.value)
    return {
        "device": OnDevice,
        "device_count": lambda: int(os.environ.get("FAKE_CUDA_DEVICES", 1)),
        "current_device": index_of,
        "set_device": lambda device: torch.accelerator.set_device_index(index_of(device)),
        "get_device_properties": lambda device=None: PROPERTIES,
        "get_device_capability": lambda device=None: (PROPERTIES.major, PROPERTIES.minor),
        "get_device_name": lambda device=None: PROPERTIES.name,
        "is_bf16_supported": lambda including_emulation=True: True,
        "Event": Event,
        "Stream": Stream,
        "stream": on_stream,
        "set_stream": lambda stream: torch.accelerator.set_stream(stream),
        "current_stream": current_stream,
        "default_stream": lambda device=None: Stream(stream_id=0, device_index=index_of(device), device_type=cuda_type),
        "synchronize": lambda device=None: torch._C._accelerator_synchronizeDevice(index_of(device)),
    }


def _graphs(state):
    class CUDAGraph:
        """What is captured runs at once, and cannot be replayed."""

        def capture_begin(self, *_, **__):
            state.capturing_stream, state.capture_is_invalid = number_of(torch.cuda.current_stream()), False

        def capture_end(self):
            state.capturing_stream = NO_STREAM
            if state.capture_is_invalid:
                raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    @contextmanager
    def graph(cuda_graph, pool=None, stream=None, **_):
        torch.cuda.synchronize()
        with on_stream(stream or Stream()):
            cuda_graph.capture_begin()
            try:
                yield
            finally:
                cuda_graph.capture_end()
        torch.cuda.synchronize()

    return {
        "CUDAGraph": CUDAGraph,
        "graph": graph,
        "is_current_stream_capturing": lambda: state.capturing_stream == number_of(torch.cuda.current_stream()),
    }


def _memory(state):
    return {
        "empty_cache": lambda: None,
        "mem_get_info": lambda device=None: (MEMORY, MEMORY),
        "memory_allocated": lambda device=None: state.device_bytes,
        "max_memory_allocated": lambda device=None: state.peak_device_bytes,
        "max_memory_reserved": lambda device=None: state.peak_device_bytes,
        "reset_peak_memory_stats": lambda device=None: setattr(state, "peak_device_bytes", state.device_bytes),
    }


def _random_numbers(library):
    """Both devices share one generator."""

    def get_rng_state(device="cuda"):
        rng_state = torch.get_rng_state()
        library.read_generator(ctypes.c_void_p(rng_state.data_ptr()))
        return rng_state

    def set_rng_state(rng_state, device="cuda"):
        library.write_generator(ctypes.c_void_p(rng_state.data_ptr()))

    def manual_seed(seed):
        set_rng_state(torch.Generator("cpu").manual_seed((int(seed) + 1_000_003) % 2**63).get_state())

    return {
        "get_rng_state": get_rng_state,
        "set_rng_state": set_rng_state,
        "get_rng_state_all": lambda: [get_rng_state()],
        "set_rng_state_all": lambda rng_states: set_rng_state(rng_states[0]),
        "manual_seed": manual_seed,
        "manual_seed_all": manual_seed,
    }


def _extend_storages(library):
    """A CPU build can neither make nor resize a storage on `cuda`. `deepcopy` does the first, and FSDP the second."""

    def __new__(cls, *arguments, device="cpu", **options):
        if device is not None and torch.device(device).type == "cuda":
            return torch.empty(arguments or 0, dtype=torch.uint8, device=device).untyped_storage()
        return torch._C.StorageBase.__new__(cls, *arguments, **options or {"device": device})

    def resize_(storage, size, stock=torch.UntypedStorage.resize_):
        if not storage.is_cuda:
            return stock(storage, size)
        library.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
        return storage

    torch.UntypedStorage.__new__, torch.UntypedStorage.resize_ = __new__, resize_


def install(library, state):
    process = os.getpid()

    def set_sync_debug_mode(mode):
        state.sync_debug_mode = SYNC_DEBUG_MODES.index(mode) if isinstance(mode, str) else mode

    vars(torch.cuda).update(
        **_devices_and_streams(),
        **_graphs(state),
        **_memory(state),
        **_random_numbers(library),
        _initialized=True,
        _lazy_init=lambda: None,
        _is_in_bad_fork=lambda: os.getpid() != process,
        init=lambda: None,
        is_available=lambda: True,
        get_sync_debug_mode=lambda: state.sync_debug_mode,
        set_sync_debug_mode=set_sync_debug_mode,
    )
    vars(torch.cuda.random).update(_random_numbers(library))
    torch.backends.cuda.is_built = lambda: True
    _extend_storages(library)
    kernels.install(library)
    data_parallel.install()
