"""Every private PyTorch call that hooklog makes, but for those into torch.compile, which `dynamo` has.

Each is looked up once. Where a release lacks one, a harmless stand-in takes its place and `MISSING` says what
is lost, which every watcher turns into a warning.
"""

import contextlib
import ctypes
import functools
import importlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from types import FrameType, FunctionType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

Function = TypeVar("Function", bound=Callable[..., Any])

MISSING: dict[str, str] = {}


def find(path: str, loses: str, stand_in: Any = None) -> Any:
    """`path` is `module:attribute`, or a module alone."""
    module, _, attributes = path.partition(":")
    try:
        found = importlib.import_module(module)
        return attrgetter(attributes)(found) if attributes else found
    except (ImportError, AttributeError):
        MISSING[path.replace(":", ".")] = loses
        return stand_in


# Autograd.

_NO_GRADIENTS = "the loss and gradients are not recorded"
backward_id: Callable[[], int] = find("torch._C:_current_graph_task_id", _NO_GRADIENTS, lambda: -1)
"""The backward that this thread is running, or -1."""
_queue_callback = find("torch.autograd:Variable._execution_engine.queue_callback", _NO_GRADIENTS)
SEES_BACKWARD = _NO_GRADIENTS not in MISSING.values()


_forward_ad_enabled = find(
    "torch._C:_is_fwd_grad_enabled",
    "activations under an outermost reentrant checkpoint are left out",
    lambda: True,
)


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when this backward ends: after DDP and FSDP have reduced, before the user can clip."""

    # DDP and FSDP reduce in callbacks that may be queued after this one. A second round follows them all.
    @never_compiled
    def requeue() -> None:
        _queue_callback(callback)

    _queue_callback(requeue)


def in_reentrant_checkpoint() -> bool:
    """A reentrant checkpoint's first forward has no gradients, like validation, but no forward-mode AD either."""
    return not _forward_ad_enabled() and not torch.is_inference_mode_enabled()


base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")


def compiles_autograd() -> bool:
    """Compiled autograd traces every hook that a backward would run."""
    return getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)


def node_shape(node: Any, output: int) -> tuple[int, ...]:
    """The shape of a tensor that this node's forward made. Empty where it is not known."""
    try:
        return tuple(node._input_metadata[output].shape)
    except (AttributeError, RuntimeError, TypeError):  # a nested tensor has no shape of plain ints
        return ()


def slice_start(node: Any) -> int:
    """Where the slice that this node's forward took begins. 0 where it is not known."""
    start = getattr(node, "_saved_start", 0)
    return start if isinstance(start, int) else 0


def is_registered_op(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("torch._ops.")


def version_of(tensor: Tensor) -> int:
    """Goes up with every in-place change. A tensor made under `inference_mode` keeps no count."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def hook_leaves(leaves: Mapping[str, Tensor], key: int, hook_for: Callable[[str], Any]) -> set[str]:
    """`Tensor.register_hook` at a fraction of the cost. The names that come back are those whose hook may never fire.

    `swap_tensors` leaves a table of hooks that autograd no longer reads, and nothing tells it from a live one.
    """
    doubtful = set()
    for name, leaf in leaves.items():
        if (hooks := leaf._backward_hooks) is None:
            hooks = leaf._backward_hooks = _OwnHooks()
        elif type(hooks) is not _OwnHooks:
            doubtful.add(name)
        hooks[key] = hook_for(name)
    return doubtful


class _OwnHooks(dict[int, Any]):
    """A table that hooklog has just made."""

    __slots__ = ()


def unhook_leaves(leaves: Iterable[Tensor], key: int, drops_tables: bool) -> None:
    """An empty table still costs each backward a trip into Python. Dropping it under a running one would crash."""
    for leaf in leaves:
        if (hooks := leaf._backward_hooks) is not None:
            hooks.pop(key, None)
            if drops_tables and not hooks and type(hooks) is _OwnHooks:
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
HAS_CUDA: bool = torch.backends.cuda.is_built()
_is_compiling = torch.compiler.is_compiling
_PIPELINE, _SHAPE_INFERENCE = "torch.distributed.pipelining.stage", ("_shape_inference", "_forward_metadata_inference")


def set_function_modes(modes: Sequence[Any]) -> None:
    for _ in function_mode_stack():
        _pop_mode()
    for mode in modes:
        _push_mode(mode)


def is_capturing() -> bool:
    """While a CUDA graph is captured nothing runs, and polling an event would abort the capture."""
    return HAS_CUDA and bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def is_transformed() -> bool:
    """Under `vmap` or `torch.func`, a tensor is no step's value."""
    return _transform() is not None


class _Aside(threading.local):
    """Tells whether this thread's module calls are hooklog's own, which no watcher records."""

    is_on = False
    """This thread runs the model for hooklog's own ends, and no watcher is to take notice."""


aside = _Aside()
DispatchMode = find("torch.utils._python_dispatch:TorchDispatchMode", "check=True runs no experiment", object)


def operands_of(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[tuple[Any, bool]]:
    """What a dispatched operator is given, each with whether the operator writes to it."""
    declared = getattr(getattr(operator, "_schema", None), "arguments", ())
    for at, argument in enumerate(declared):
        value = args[at] if at < len(args) else kwargs.get(argument.name)
        for member in value if isinstance(value, list | tuple) else [value]:
            yield member, argument.alias_info is not None and argument.alias_info.is_write


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def is_tracing() -> bool:
    """Whether a tensor is no step's value: under a transform, a trace, a pipeline's shape inference or `aside`."""
    if _transform() is not None or _jit_trace() or _is_compiling() or aside.is_on:
        return True
    return _PIPELINE in sys.modules and any(
        frame.f_code.co_name in _SHAPE_INFERENCE and frame.f_globals.get("__name__") == _PIPELINE
        for frame in frames_from(sys._getframe())
    )


tracing_context = find("torch._guards:TracingContext.try_get", "compiling a loss may cause warnings", lambda: None)
"""Not None while this thread compiles a graph. torch 2.6 does not count a backend's work as compiling."""


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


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


def outlines_of(references: Iterable[Callable[[], nn.Module | None]]) -> list[int]:
    """The ids of each module's class, children and parameters, all in one list that any change to them changes."""
    parts: list[object] = []
    for reference in references:
        if (module := reference()) is not None:
            parts += (type(module), *module._modules.values(), *module._parameters.values())
    return list(map(id, parts))


def parameter_of(module: nn.Module, name: str) -> nn.Parameter | None:
    """Not by indexing the table: DeepSpeed ZeRO-3 answers that by gathering the parameter from all ranks."""
    table = module._parameters
    return dict.get(table, name) if isinstance(table, dict) else _as_dict(table).get(name)


def parameter_in(slot: Any) -> nn.Parameter | None:
    """`parameter_of` for a slot, which has a weak reference to a `module` and an `attribute`."""
    try:
        return dict.get(slot.module()._parameters, slot.attribute)
    except (AttributeError, TypeError):
        return None if (module := slot.module()) is None else parameter_of(module, slot.attribute)


def parameters_in(slots: Mapping[str, Any]) -> dict[str, Tensor]:
    """The slots' parameters. A sample needs them all several times, and a call for each would be most of the cost."""
    try:
        get = dict.get
        return {
            name: found
            for name, slot in slots.items()
            if (found := get(slot.module()._parameters, slot.attribute)) is not None
        }
    except (AttributeError, TypeError):
        return {name: found for name, slot in slots.items() if (found := parameter_in(slot)) is not None}


def gradient_marks(slots: Iterable[Any]) -> list[tuple[int, int] | None]:
    """The id and version of each slot's gradient, as cheaply as can be. It raises for anything out of the ordinary."""
    marks: list[tuple[int, int] | None] = []
    for slot in slots:
        parameter: Any = dict.get(slot.module()._parameters, slot.attribute)
        marks.append(None if (gradient := parameter.grad) is None else (id(gradient), gradient._version))
    return marks


def _as_dict(table: Any) -> dict[str, Any]:
    """A TorchScript module's tables are only somewhat like dicts."""
    return table if isinstance(table, dict) else dict(table.items())


def is_redirected(module: nn.Module) -> bool:
    """To pass through DDP, Lightning calls the module with `training_step` in place of its `forward`."""
    return getattr(vars(module).get("forward"), "__name__", "") == "wrapped_forward"


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(getattr(module, "_backward_hooks", None))


# Optimizers and GradScaler.


def optimizer_steps_on_stack(on_any_thread: bool = False) -> int:
    """How many `Optimizer.step` calls are under way, by the frames of the wrapper that runs hooks."""
    tops = sys._current_frames().values() if on_any_thread else [sys._getframe()]
    codes = (frame.f_code for top in tops for frame in frames_from(top))
    return sum(
        "_global_optimizer_post_hooks" in code.co_names and code.co_filename.endswith("optimizer.py") for code in codes
    )


def parameter_ids(*optimizers: Any) -> set[int]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return {id(parameter) for group in groups for parameter in group["params"]}


def state_names(optimizer: Any) -> Iterable[object]:
    """The names of the buffers that an optimizer keeps for a parameter."""
    first = next(iter(getattr(optimizer, "state", {}).values()), ())
    return first if isinstance(first, dict) else ()


def step_pre_hooks(optimizer: object) -> dict[int, Any] | None:
    return getattr(optimizer, "_optimizer_step_pre_hooks", None)


_scale_of = find("torch.amp:GradScaler._get_scale_async", "gradients under a GradScaler are left out")


def loss_scale(scaler: Any) -> Tensor | None:
    """The scale, with no sync. `update()` changes this tensor in place."""
    return None if _scale_of is None else _scale_of(scaler)


def found_inf(scaler: Any, optimizer: object) -> list[Tensor]:
    states = scaler_states(scaler)
    return list(states[id(optimizer)]["found_inf_per_device"].values()) if id(optimizer) in states else []


def scaler_states(scaler: Any) -> dict[int, dict[str, Any]]:
    """By optimizer id, how far each has come in this step. `update()` starts a new table."""
    return getattr(scaler, "_per_optimizer_states", {})


# Frames that Dynamo must leave alone.

DYNAMO, INDUCTOR = "torch._dynamo", "torch._inductor"
NO_COMPILE = "layers inside torch.compile are not recorded"
_eval_frame = find("torch._C:_dynamo.eval_frame", NO_COMPILE)
_skip_code = getattr(_eval_frame, "skip_code", None) if torch.__version__ < "2.7" else None
"""torch 2.6 has this in place of strategies."""
_strategy_parts = [
    find(f"torch._C:_dynamo.eval_frame.{name}", NO_COMPILE)
    for name in ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction.SKIP", "_FrameAction.DEFAULT")
    if _skip_code is None
]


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
    if isinstance(function, FunctionType) and _skip_code is not None:
        _skip_code(function.__code__)
    elif isinstance(function, FunctionType) and not any(part is None for part in _strategy_parts):
        set_strategy, strategy, skip, default = _strategy_parts
        try:
            set_strategy(function.__code__, strategy(skip, skip if callees == "SKIP" else default))
        except TypeError:
            MISSING["torch._C._dynamo.eval_frame.set_code_exec_strategy"] = NO_COMPILE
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


def is_compiled_wrapper(module: nn.Module) -> bool:
    return isinstance(module, loaded_class("torch._dynamo.eval_frame", "OptimizedModule"))


def local_shard(dtensor: Any) -> Tensor:
    return dtensor._local_tensor  # type: ignore[no-any-return]


def awaited(tensor: Any) -> Tensor:
    """A collective's result. On a GPU this orders streams, and the host does not wait."""
    pending = loaded_class("torch.distributed._functional_collectives", "AsyncCollectiveTensor")
    return tensor.trigger_wait() if isinstance(tensor, pending) else tensor  # type: ignore[no-any-return]


FLAT_PARAMETER = "_flat_param"
"""Where FSDP1 keeps all the parameters inside a module, joined."""


_HIDING_MARKS = {
    "_fsdp_flattened": "FSDP1",
    "_is_flat_param": "FSDP1",
    "ds_id": "DeepSpeed",
    "_hp_mapping": "DeepSpeed",
}


def hidden_by(*parameters: Tensor) -> str | None:
    """The library that holds any of these parameters, or its gradient, in pieces that cannot be told from the whole."""
    marks = set().union(*map(vars, parameters))
    return next((library for mark, library in _HIDING_MARKS.items() if mark in marks), None)


def wrapped_optimizers(optimizer: object) -> Iterator[object]:
    """The optimizer itself, then those inside accelerate's and Lightning's wrappers."""
    for _ in range(8):
        yield optimizer
        optimizer = getattr(optimizer, "optimizer", None)
        if optimizer is None:
            return
