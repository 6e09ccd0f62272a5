"""Every private PyTorch call that hooklog makes.

Each is looked up once. Where a release lacks one, a harmless stand-in takes its place and `MISSING` says what
is lost, which every watcher turns into a warning.
"""

import contextlib
import ctypes
import importlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from operator import attrgetter
from types import FunctionType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

Function = TypeVar("Function", bound=Callable[..., Any])

MISSING: dict[str, str] = {}


def _find(path: str, loses: str, stand_in: Any = None) -> Any:
    module, _, attributes = path.partition(":")
    try:
        found = importlib.import_module(module)
        for attribute in attributes.split("."):
            found = getattr(found, attribute)
    except (ImportError, AttributeError):
        MISSING[path.replace(":", ".")] = loses
        return stand_in
    return found


# Autograd.

_NO_GRADIENTS = "gradients are not recorded"
backward_id: Callable[[], int] = _find("torch._C:_current_graph_task_id", _NO_GRADIENTS, lambda: -1)
"""The backward that this thread is running, or -1."""
_queue_callback = _find("torch.autograd:Variable._execution_engine.queue_callback", _NO_GRADIENTS)
SEES_BACKWARD = _NO_GRADIENTS not in MISSING.values()

_GRAD_PASSES = "autograd.grad passes count as backwards"
_current_node = _find("torch._C:_current_autograd_node", _GRAD_PASSES)
_will_execute = _find("torch._C:_will_engine_execute_node", _GRAD_PASSES)

_forward_ad_enabled = _find(
    "torch._C:_is_fwd_grad_enabled",
    "activations under an outermost reentrant checkpoint are left out",
    lambda: True,
)


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when this backward ends: after DDP and FSDP have reduced, before the user can clip."""

    # They reduce in callbacks of their own, which may be queued after this one. A second round follows them all.
    @never_compiled
    def requeue() -> None:
        _queue_callback(callback)

    _queue_callback(requeue)


def leaf_will_accumulate() -> bool:
    """From a leaf's hook: whether this is `backward`, which fills `.grad`, and not `autograd.grad`."""
    if _current_node is None or _will_execute is None:
        return True
    try:
        return bool(_will_execute(_current_node()))
    except RuntimeError:  # which is how it answers for `autograd.grad`
        return False


def in_reentrant_checkpoint() -> bool:
    """Its first forward runs without gradients, as validation does, but also without forward-mode AD."""
    return not _forward_ad_enabled() and not torch.is_inference_mode_enabled()


base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
version_of: Callable[[Tensor], int] = attrgetter("_version")
"""Goes up with every in-place change."""


def hook_leaf(leaf: Tensor, key: int, hook: Callable[[Tensor], None]) -> None:
    """`Tensor.register_hook`, but also for a frozen parameter, which may thaw within the step."""
    if leaf._backward_hooks is None:
        leaf._backward_hooks = OrderedDict()
    leaf._backward_hooks[key] = hook


def unhook_leaf(leaf: Tensor, key: int) -> None:
    hooks = leaf._backward_hooks
    # An empty dict would still cost every later backward a trip into Python.
    if hooks is not None and hooks.pop(key, None) is not None and not hooks:
        leaf._backward_hooks = None


# Tracing and transforms.

_transform = _find("torch._C:_functorch.peek_interpreter_stack", "vmap may cause warnings", lambda: None)
is_batched: Callable[[Tensor], bool] = _find(
    "torch._C:_functorch.is_legacy_batchedtensor", "vectorised jacobians may cause warnings", lambda _: False
)
_jit_trace = _find("torch._C:_get_tracing_state", "jit.trace may cause warnings", lambda: False)
_SELECTIVE = "selective checkpointing must not be used with hooklog"
dispatch_modes: Callable[[], int] = _find("torch._C:_len_torch_dispatch_stack", _SELECTIVE, lambda: 0)
without_dispatch_modes = _find(
    "torch.utils._python_dispatch:_disable_current_modes", _SELECTIVE, contextlib.nullcontext
)
_FakeTensor = _find("torch._subclasses.fake_tensor:FakeTensor", "fake tensors may cause warnings", ())
_HAS_CUDA: bool = torch.backends.cuda.is_built()


def is_capturing() -> bool:
    """While a CUDA graph is captured nothing runs, and polling an event would abort the capture."""
    return _HAS_CUDA and bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def is_transformed() -> bool:
    """Under `vmap` or `torch.func`, or in a capture, a tensor is no step's value."""
    return _transform() is not None or (_HAS_CUDA and is_capturing())


def is_tracing() -> bool:
    """Nor is it under `jit.trace` or `export`."""
    return is_transformed() or bool(_jit_trace()) or torch.compiler.is_compiling()


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, _FakeTensor)


# Kernels.

_foreach_norm = _find("torch:_foreach_norm", "parameter norms are not batched")


def norms(tensors: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    if _foreach_norm is None:
        return [torch.linalg.vector_norm(tensor, dtype=dtype) for tensor in tensors]
    return _foreach_norm(tensors, 2, dtype=dtype)  # type: ignore[no-any-return]


def address_of_parallel_for() -> int:
    """0 where it is not found, as before torch 2.10. The C kernels then keep to one thread."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0


def raw_entries(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a sparse tensor that may repeat an index."""
    return sparse._indices(), sparse._values()


# Modules. Hooks go straight into the tables under a key of hooklog's own: torch.compile then sees the same
# module on every sampled step, and attaching costs a tenth of `register_forward_hook`.

_BEFORE = ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs")
_AFTER = ("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
HOOK_TABLES = (*_BEFORE, *_AFTER)
REPLICATE = "_replicate_for_data_parallel"
HOOKS_MODULES = all(hasattr(nn.Identity(), table) for table in HOOK_TABLES)
if not HOOKS_MODULES:
    MISSING["torch.nn.Module._forward_hooks"] = "layers are not recorded"


def hook_module(state: dict[str, Any], key: int, before: Any, after: Any) -> None:
    """Both hooks get keyword arguments, and `after` runs even when `forward` raises."""
    if before is not None:
        state["_forward_pre_hooks"][key] = before
        state["_forward_pre_hooks_with_kwargs"][key] = True
    state["_forward_hooks"][key] = after
    state["_forward_hooks_with_kwargs"][key] = True
    state["_forward_hooks_always_called"][key] = True


def is_hooked_last(state: dict[str, Any], key: int) -> bool:
    before, after = state["_forward_pre_hooks"], state["_forward_hooks"]
    return next(reversed(after), None) == key and (key not in before or next(reversed(before)) == key)


def unhook_module(state: dict[str, Any], key: int) -> None:
    for table in HOOK_TABLES:
        state[table].pop(key, None)


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    return _as_dict(module._modules)


def parameters_of(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return _as_dict(module._parameters)


def contents_of(module: nn.Module) -> list[object]:
    return [*module._modules.values(), *module._parameters.values()]


parameter_table: Callable[[nn.Module], Any] = attrgetter("_parameters")


def _as_dict(table: Any) -> dict[str, Any]:
    """A TorchScript module's tables are only somewhat like dicts."""
    return table if isinstance(table, dict) else dict(table.items())


def is_redirected(module: nn.Module) -> bool:
    """To pass through DDP, Lightning calls the module with `training_step` in place of its `forward`."""
    return getattr(vars(module).get("forward"), "__name__", "") == "wrapped_forward"


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(getattr(module, "_backward_hooks", None))


# Optimizers and GradScaler.


def optimizer_steps_on_stack() -> int:
    """How many `Optimizer.step` calls this thread is inside, by the frames of the wrapper that runs hooks."""
    count, frame = 0, sys._getframe().f_back
    while frame is not None:
        count += "_global_optimizer_post_hooks" in frame.f_code.co_names
        frame = frame.f_back
    return count


_scale_of = _find("torch.amp:GradScaler._get_scale_async", "gradients under a GradScaler are left out")


def loss_scale(scaler: Any) -> Tensor | None:
    """The scale, with no sync. `update()` changes this tensor in place."""
    return None if _scale_of is None else _scale_of(scaler)


def found_inf(scaler: Any, optimizer: object) -> list[Tensor]:
    states = getattr(scaler, "_per_optimizer_states", {})
    return list(states[id(optimizer)]["found_inf_per_device"].values()) if id(optimizer) in states else []


# torch.compile.

_NO_COMPILE = "layers inside torch.compile are not recorded"
_eval_frame = _find("torch._C:_dynamo.eval_frame", _NO_COMPILE)
_set_strategy = _find("torch._C:_dynamo.eval_frame.set_code_exec_strategy", _NO_COMPILE)
_tracing_context = _find("torch._guards:TracingContext.try_get", _NO_COMPILE)
_dynamo_config = _find("torch._dynamo:config", _NO_COMPILE)
_compiled_frames = _find("torch._dynamo.convert_frame:input_codes", _NO_COMPILE)
keep_in_graph = _find("torch.fx.node:has_side_effect", _NO_COMPILE)
RECORDS_COMPILED = _NO_COMPILE not in MISSING.values()


@cache
def keep_in_inductor(op: object) -> None:
    """Inductor in torch 2.9 does not heed `keep_in_graph`, and drops any op whose result is unused."""
    if torch.__version__ < "2.13" and (kernel := _find("torch._inductor.ir:FallbackKernel", _NO_COMPILE)):
        has_side_effects = kernel.has_side_effects
        kernel.has_side_effects = lambda self: self.op_overload is op or has_side_effects(self)


def never_compiled(function: Function) -> Function:
    """Dynamo may inline this function, but never compiles it, or what it calls, as a frame of its own."""
    if _set_strategy is not None and isinstance(function, FunctionType):
        skip = _eval_frame._FrameAction.SKIP
        _set_strategy(function.__code__, _eval_frame._FrameExecStrategy(skip, skip))
    return function


def keep_uncompiled(module: nn.Module) -> None:
    """Past a graph break Dynamo runs PyTorch's own layers eagerly, unless they have hooks. Ours must not count."""
    forward = type(module).forward
    is_stock = getattr(forward, "__module__", "").startswith("torch.nn.") and isinstance(forward, FunctionType)
    if is_stock and not (module._forward_hooks or module._forward_pre_hooks):
        actions = _eval_frame._FrameAction
        _set_strategy(forward.__code__, _eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT))


def opaque_to_dynamo(function: Function) -> Function:
    """Dynamo puts one call to it in the graph, and AOTAutograd traces inside."""
    return cast(Function, torch.compiler.allow_in_graph(function))


def run_while_tracing(function: Function) -> Function:
    """Dynamo calls it for real, once, and keeps the result as a constant."""
    return cast(Function, torch.compiler.assume_constant_result(function))


def current_trace() -> Any:
    """An object that lives as long as one attempt to trace one frame."""
    return _tracing_context()


def has_compiled() -> bool:
    return RECORDS_COMPILED and bool(_compiled_frames.seen)


def shift_recompile_limits(by: int) -> None:
    if RECORDS_COMPILED:
        _dynamo_config.recompile_limit += by
        _dynamo_config.accumulated_recompile_limit += by


# Distributed.

_ONE_RANK = "ranks are not pooled"
default_store = _find("torch.distributed.distributed_c10d:_get_default_store", _ONE_RANK)
running_ddp: Callable[[], Any] = _find(
    "torch.nn.parallel:DistributedDataParallel._get_active_ddp_module", _ONE_RANK, lambda: None
)
if not torch.distributed.is_available():
    MISSING.pop("torch.distributed.distributed_c10d._get_default_store", None)


def loaded_class(module: str, name: str) -> Any:
    """A class for `isinstance`, without the cost of importing a package that the user has not."""
    return getattr(sys.modules.get(module), name, ())


def local_shard(dtensor: Any) -> Tensor:
    return dtensor._local_tensor  # type: ignore[no-any-return]


def awaited(tensor: Any) -> Tensor:
    """A collective's result. On a GPU this orders streams, and the host does not wait."""
    pending = loaded_class("torch.distributed._functional_collectives", "AsyncCollectiveTensor")
    return tensor.trigger_wait() if isinstance(tensor, pending) else tensor  # type: ignore[no-any-return]


FLAT_PARAMETER = "_flat_param"
"""Where FSDP1 keeps all the parameters inside a module, joined."""


def hidden_by(parameter: Tensor) -> str | None:
    """The library that holds this parameter or its gradient in pieces that cannot be told from the whole."""
    marks = vars(parameter)
    if "_fsdp_flattened" in marks or "_is_flat_param" in marks:
        return "FSDP1"
    return "DeepSpeed" if "ds_id" in marks or "_hp_mapping" in marks else None


def wrapped_optimizers(optimizer: object) -> Iterator[object]:
    """The optimizer itself, then those inside accelerate's and Lightning's wrappers."""
    for _ in range(8):
        yield optimizer
        optimizer = getattr(optimizer, "optimizer", None)
        if optimizer is None:
            return
