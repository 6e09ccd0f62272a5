"""Every private PyTorch call that hooklog makes, but for those into torch.compile, which `dynamo` has.

Each is looked up once. Where a release lacks one, a harmless stand-in takes its place and `MISSING` says what
is lost, which every watcher turns into a warning.
"""

import contextlib
import ctypes
import functools
import importlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter, methodcaller
from types import FunctionType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

Function = TypeVar("Function", bound=Callable[..., Any])

MISSING: dict[str, str] = {}


def find(path: str, loses: str, stand_in: Any = None) -> Any:
    module, _, attributes = path.partition(":")
    try:
        found = importlib.import_module(module)
        for attribute in attributes.split("."):
            found = getattr(found, attribute)
    except (ImportError, AttributeError):
        MISSING[path.replace(":", ".")] = loses
        return stand_in
    return found


class Patch:
    """Our own function in place of one of PyTorch's, for a while. It calls `stock`, which stays valid afterwards."""

    def __init__(self, path: str, loses: str, replacement: Any) -> None:
        module, _, attributes = path.partition(":")
        owner, _, self._name = attributes.rpartition(".")
        self.stock: Any = find(path, loses)
        self._owner = self.stock and (find(f"{module}:{owner}", loses) if owner else sys.modules[module])
        self._replacement, self._is_applied = replacement, False

    def apply(self) -> None:
        if self._owner and not self._is_applied:
            self.stock, self._is_applied = getattr(self._owner, self._name), True
            setattr(self._owner, self._name, self._replacement)

    def undo(self) -> None:
        # Another library may have wrapped ours since. Ours then stays, and passes calls through.
        if self._is_applied and getattr(self._owner, self._name) is self._replacement:
            self._is_applied = False
            setattr(self._owner, self._name, self.stock)


# Autograd.

_NO_GRADIENTS = "gradients are not recorded"
backward_id: Callable[[], int] = find("torch._C:_current_graph_task_id", _NO_GRADIENTS, lambda: -1)
"""The backward that this thread is running, or -1."""
_queue_callback = find("torch.autograd:Variable._execution_engine.queue_callback", _NO_GRADIENTS)
SEES_BACKWARD = _NO_GRADIENTS not in MISSING.values()

RUN_BACKWARD = "torch.autograd:_engine_run_backward"
"""Both `backward` and `autograd.grad` go through it. Its keyword `accumulate_grad` tells them apart."""

_forward_ad_enabled = find(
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


def in_reentrant_checkpoint() -> bool:
    """Its first forward runs without gradients, as validation does, but also without forward-mode AD."""
    return not _forward_ad_enabled() and not torch.is_inference_mode_enabled()


base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")


node_number: Callable[[Any], int] = methodcaller("_sequence_nr")
"""Nodes of the graph are numbered as they are made."""


def node_shape(node: Any, output: int) -> tuple[int, ...]:
    """The shape of a tensor that this node's forward made. Empty where it is not known."""
    try:
        return tuple(node._input_metadata[output].shape)
    except (AttributeError, RuntimeError):
        return ()


def is_registered_op(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("torch._ops.")


def version_of(tensor: Tensor) -> int:
    """Goes up with every in-place change. A tensor made under `inference_mode` keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def gradient_marks(slots: Sequence[Any]) -> list[tuple[int, int] | None]:
    """The id and version of the gradient of the parameter in each slot. This may run at every step."""
    gradients = [slot.module()._parameters[slot.attribute].grad for slot in slots]
    return [None if grad is None else (id(grad), grad._version) for grad in gradients]


def hook_leaf(leaf: Tensor, key: int, hook: Callable[[Tensor], None]) -> bool:
    """`Tensor.register_hook` at a fraction of the cost. False where it may never fire.

    `swap_tensors` leaves a table of hooks that autograd no longer reads, and nothing tells it from a live one.
    """
    hooks = leaf._backward_hooks
    if hooks is None:
        leaf._backward_hooks = _OwnHooks({key: hook})
        return True
    hooks[key] = hook
    return type(hooks) is _OwnHooks


class _OwnHooks(OrderedDict[int, Any]):
    """A table that hooklog has just made."""


def unhook_leaf(leaf: Tensor, key: int) -> None:
    hooks = leaf._backward_hooks
    # An empty dict would still cost every later backward a trip into Python.
    if hooks is not None and hooks.pop(key, None) is not None and not hooks and type(hooks) is _OwnHooks:
        leaf._backward_hooks = None


# Tracing and transforms.

_transform = find("torch._C:_functorch.peek_interpreter_stack", "vmap may cause warnings", lambda: None)
is_batched: Callable[[Tensor], bool] = find(
    "torch._C:_functorch.is_legacy_batchedtensor", "vectorised jacobians may cause warnings", lambda _: False
)
_jit_trace = find("torch._C:_get_tracing_state", "jit.trace may cause warnings", lambda: False)
_SELECTIVE = "selective checkpointing must not be used with hooklog"
dispatch_modes: Callable[[], int] = find("torch._C:_len_torch_dispatch_stack", _SELECTIVE, lambda: 0)
without_dispatch_modes = find("torch.utils._python_dispatch:_disable_current_modes", _SELECTIVE, contextlib.nullcontext)
_FUNCTION_MODES = "a torch function mode sees hooklog's operations"
function_modes: Callable[[], int] = find("torch._C:_len_torch_function_stack", _FUNCTION_MODES, lambda: 0)
without_function_modes = find("torch._C:DisableTorchFunction", _FUNCTION_MODES, contextlib.nullcontext)
_NO_OPERATIONS = "attention and routing are not recorded"
function_mode_stack: Callable[[], list[Any]] = find(
    "torch.overrides:_get_current_function_mode_stack", _NO_OPERATIONS, list
)
_pop_mode, _push_mode = (find(f"torch.overrides:{name}", _NO_OPERATIONS) for name in ("_pop_mode", "_push_mode"))
SEES_OPERATIONS = _NO_OPERATIONS not in MISSING.values()
is_surely: Callable[[Any], bool] = find(
    "torch.fx.experimental.symbolic_shapes:statically_known_true", _NO_OPERATIONS, bool
)
"""Whether a condition on sizes holds, with no guard added where they are symbolic."""
_FakeTensor = find("torch._subclasses.fake_tensor:FakeTensor", "fake tensors may cause warnings", ())
_HAS_CUDA: bool = torch.backends.cuda.is_built()


def set_function_modes(modes: Sequence[Any]) -> None:
    for _ in function_mode_stack():
        _pop_mode()
    for mode in modes:
        _push_mode(mode)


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

_foreach_norm = find("torch:_foreach_norm", "parameter norms are not batched")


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


# Modules.


def shared_with_replicas(module: nn.Module) -> object:
    """An object that a module has in common with its shallow copies, such as DataParallel's, and with no other."""
    return module.__dict__.get("_forward_hooks")


def has_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    return _as_dict(module._modules)


def parameters_of(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return _as_dict(module._parameters)


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    return _as_dict(module._buffers)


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
        code = frame.f_code
        count += "_global_optimizer_post_hooks" in code.co_names and code.co_filename.endswith("optimizer.py")
        frame = frame.f_back
    return count


def parameter_ids(*optimizers: Any) -> set[int]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return {id(parameter) for group in groups for parameter in group["params"]}


def state_names(optimizer: Any) -> Iterable[object]:
    """Those of the buffers that it keeps for a parameter."""
    first = next(iter(getattr(optimizer, "state", {}).values()), ())
    return first if isinstance(first, dict) else ()


def step_pre_hooks(optimizer: object) -> dict[int, Any] | None:
    return getattr(optimizer, "_optimizer_step_pre_hooks", None)


_scale_of = find("torch.amp:GradScaler._get_scale_async", "gradients under a GradScaler are left out")


def loss_scale(scaler: Any) -> Tensor | None:
    """The scale, with no sync. `update()` changes this tensor in place."""
    return None if _scale_of is None else _scale_of(scaler)


def found_inf(scaler: Any, optimizer: object) -> list[Tensor]:
    states = getattr(scaler, "_per_optimizer_states", {})
    return list(states[id(optimizer)]["found_inf_per_device"].values()) if id(optimizer) in states else []


# Frames that Dynamo must leave alone.

NO_COMPILE = "layers inside torch.compile are not recorded"
_eval_frame = find("torch._C:_dynamo.eval_frame", NO_COMPILE)
_set_strategy = getattr(_eval_frame, "set_code_exec_strategy", None)
_skip_code = None if _set_strategy else find("torch._C:_dynamo.eval_frame.skip_code", NO_COMPILE)


def never_compiled(function: Function) -> Function:
    """Dynamo may inline this function, but never compiles it, or what it calls, as a frame of its own."""
    return _skip(function if _skip_code is None else _with_dynamo_off(function), "SKIP")


def _with_dynamo_off(function: Function) -> Function:
    """torch 2.6 can skip a frame, but not what it calls."""

    @functools.wraps(_skip(function, "SKIP"))
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        prior = _eval_frame.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            _eval_frame.set_eval_frame(prior)

    return cast(Function, call)


def transparent_to_dynamo(function: Function) -> Function:
    """As `never_compiled`, but what it calls is compiled as if its own caller had called that."""
    return _skip(function, "DEFAULT")


def _skip(function: Function, callees: str) -> Function:
    if _set_strategy is not None and isinstance(function, FunctionType):
        actions = _eval_frame._FrameAction
        _set_strategy(function.__code__, _eval_frame._FrameExecStrategy(actions.SKIP, getattr(actions, callees)))
    elif _skip_code is not None and isinstance(function, FunctionType):
        _skip_code(function.__code__)
    return function


# Distributed.

_ONE_RANK = "ranks are not pooled"
default_store = find("torch.distributed.distributed_c10d:_get_default_store", _ONE_RANK)
running_ddp: Callable[[], Any] = find(
    "torch.nn.parallel:DistributedDataParallel._get_active_ddp_module", _ONE_RANK, lambda: None
)
if not torch.distributed.is_available():
    MISSING.pop("torch.distributed.distributed_c10d._get_default_store", None)


def ignored_by_ddp(model: object) -> Iterable[str]:
    return getattr(model, "_ddp_params_and_buffers_to_ignore", ())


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
