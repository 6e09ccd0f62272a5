"""A stand-in for CUDA: two `cuda` devices inside a CPU build of torch. docs/testing.md says what it models.

`install` must run before torch is imported, and holds for the rest of the process.
"""

import ctypes
import os
import sys
from contextlib import contextmanager
from pathlib import Path

from . import build

STARTUP = Path(__file__).parent / "startup"
"""With this folder on PYTHONPATH, every new interpreter installs the stand-in."""
NEVER = 2**62

_Listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


class State(ctypes.Structure):
    """`State` of state.h."""

    _fields_ = (
        ("device_bytes", ctypes.c_long),
        ("peak_device_bytes", ctypes.c_long),
        ("pinned_bytes", ctypes.c_long),
        ("sync_debug_mode", ctypes.c_long),
        ("capturing_stream", ctypes.c_long),
        ("capture_is_invalid", ctypes.c_long),
        ("polls_until_done", ctypes.c_long),
        ("on_sync", ctypes.c_void_p),
        ("on_race", ctypes.c_void_p),
        ("on_operation", ctypes.c_void_p),
    )


library = state = None


def is_installed():
    return library is not None


def install():
    """Raises `build.CannotBuild` where the stand-in cannot be had."""
    global library, state
    if is_installed():
        return
    built = build.library()
    if "torch" in sys.modules:
        raise RuntimeError("torch has been imported already, and has settled that there is no CUDA")
    os.environ["TRITON_INTERPRET"] = "1"  # no other way runs a kernel here
    library = ctypes.CDLL(str(built))
    library.shared_state.restype = ctypes.POINTER(State)
    state = library.shared_state().contents

    from . import torch_cuda

    torch_cuda.install(library, state)


def pinned_bytes():
    """What live tensors hold of pinned memory."""
    return state.pinned_bytes


@contextmanager
def lagging(polls):
    """The device is so far behind that an event is done only at this poll of it. Otherwise that is the second."""
    with _setting("polls_until_done", polls):
        yield


@contextmanager
def listening(subject, listener):
    """Call `listener` with a line of text at each "sync", "race" or "operation", on the thread that causes it."""
    import torch

    callback = _Listener(torch.compiler.disable(lambda text: listener(text.decode())))
    with _setting(f"on_{subject}", ctypes.cast(callback, ctypes.c_void_p).value):
        yield


@contextmanager
def _setting(name, value):
    before = getattr(state, name)
    setattr(state, name, value)
    try:
        yield
    finally:
        setattr(state, name, before)
