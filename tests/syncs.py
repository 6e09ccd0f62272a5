"""Notice each time the host waits for a CUDA device, and tell hooklog's waits from those of the loop around it."""

import sys
import threading
import time
import traceback
import warnings
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from unittest import mock

import fake_cuda
import torch

import hooklog

HOOKLOG, TORCH = (f"{Path(package.__file__).parent}/" for package in (hooklog, torch))
TORCHS_WARNING = "called a synchronizing CUDA operation"

MAY_WAIT = {"watch", "flush", "close", "state_dict", "check"}
"""The functions of hooklog's that are documented to wait. `check` is the Triton kernel's, at its first use."""
# hooklog wraps or calls these parts of torch on the loop's behalf, so what they do is the loop's own.
LOOPS_FILES = ("nn/modules/", "autograd/graph.py", "optim/", "_dynamo/convert_frame.py", "_dynamo/output_graph.py")
LOOPS_FUNCTIONS = {"step", "unscale_", "multi_head_attention_forward"}


def caller_in_hooklog():
    """The line of hooklog's that is now calling torch, unless it is allowed to wait."""
    calls = [
        (frame.f_code.co_filename, frame.f_code.co_name, line) for frame, line in traceback.walk_stack(sys._getframe())
    ]
    if any(file.startswith(HOOKLOG) and function in MAY_WAIT for file, function, _ in calls):
        return None
    for file, function, line in calls:
        if file.startswith(TORCH):
            if file.removeprefix(TORCH).startswith(LOOPS_FILES) or function in LOOPS_FUNCTIONS:
                return None
        # A function mode only hands on its caller's operation.
        elif file != __file__ and "fake_cuda" not in Path(file).parts and function != "__torch_function__":
            return f"{file}:{line}" if file.startswith(HOOKLOG) else None
    return None


@contextmanager
def _noting_calls(owner, name, note):
    stock = getattr(owner, name)

    @wraps(stock)
    def noted(*arguments, **options):
        note(name)
        return stock(*arguments, **options)

    with mock.patch.object(owner, name, torch.compiler.disable(noted)):
        yield


@contextmanager
def through_torchs_warnings(note):
    """The way on a real GPU. Torch's own check passes over an explicit `synchronize`."""

    def show(warning, stock=warnings._showwarnmsg):
        if TORCHS_WARNING in str(warning.message):
            note("a synchronizing operation")
        else:
            stock(warning)

    with ExitStack() as stack:
        for owner in (torch.cuda, torch.cuda.Event, torch.accelerator):
            stack.enter_context(_noting_calls(owner, "synchronize", note))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("always", f".*{TORCHS_WARNING}")
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        # Unlike `showwarning`, this stays in force inside a test's own `catch_warnings`.
        stack.enter_context(mock.patch.object(warnings, "_showwarnmsg", torch.compiler.disable(show)))
        stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("warn")
        yield


@contextmanager
def hooklogs_waits():
    """Gives a list that gains a line for each sync of hooklog's and, on the stand-in, each race between streams.

    They are not raised as they happen, since hooklog would catch the error.
    """
    found = []

    def note(cause):
        if place := caller_in_hooklog():
            found.append(f"{cause} at {place}")

    def note_sleep(_):
        # Polling in a loop is a wait too, except on hooklog's own threads.
        if not threading.current_thread().name.startswith("hooklog"):
            note("sleep")

    with ExitStack() as stack:
        stack.enter_context(_noting_calls(time, "sleep", note_sleep))
        if fake_cuda.is_installed():
            stack.enter_context(fake_cuda.listening("sync", note))
            stack.enter_context(fake_cuda.listening("race", lambda name: found.append(f"a race in {name}")))
        else:
            stack.enter_context(through_torchs_warnings(note))
        yield found


@contextmanager
def none_from_hooklog():
    with hooklogs_waits() as found:
        yield found
    assert not found, "\n".join(["hooklog waited for the device, or raced with it:", *sorted(set(found))])
