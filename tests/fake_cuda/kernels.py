"""The few kernels that only CUDA has, and Triton's interpreter on the stand-in's memory."""

import ctypes
import importlib.util
from functools import partial

import torch

aten = torch.ops.aten
_registry = torch.library.Library("aten", "IMPL")


def _softmax(operation, scores, dim, half_to_float):
    """CUDA's softmax can widen as it goes, and autocast relies on that."""
    scores = scores.float() if half_to_float else scores
    return operation.out(scores, dim, False, out=scores.new_empty(scores.shape))


def _softmax_backward(operation, gradient, output, dim, input_dtype):
    result = output.new_empty(output.shape)
    operation.out(gradient, output, dim, output.dtype, **{operation.out._schema.arguments[-1].name: result})
    return result.to(input_dtype)


def _histc(values, bins=100, min=0, max=0):
    """CUDA's counts integers too."""
    return torch.histc(values.double(), bins, min, max, out=values.new_empty(bins, dtype=torch.float64)).to(
        values.dtype
    )


def _interpret_triton_in_place(library):
    """The interpreter would copy each argument to the host and back, and each of those copies is a sync."""
    from triton.runtime.interpreter import GridExecutor

    def note_kernel(self, arguments, *_):
        if tensors := [given._cdata for given in arguments if isinstance(given, torch.Tensor) and given.is_cuda]:
            pointers = (ctypes.c_void_p * len(tensors))(*tensors)
            library.note_kernel(self.fn.__name__.encode(), pointers, ctypes.c_size_t(len(tensors)))

    GridExecutor._init_args_hst = lambda self, args, kwargs: (list(args), kwargs)
    GridExecutor._restore_args_dev = note_kernel


def install(library):
    for name in ("_softmax", "_log_softmax"):
        _registry.impl(name, partial(_softmax, getattr(aten, name)), "CUDA")
        backward = f"{name}_backward_data"
        _registry.impl(backward, partial(_softmax_backward, getattr(aten, backward)), "CUDA")
    _registry.impl("histc", _histc, "CUDA")
    if importlib.util.find_spec("triton"):
        _interpret_triton_in_place(library)
