"""Builds the C kernels. All other metadata is in setup.cfg."""

import sys

from setuptools import Extension, setup

# Below -O3, GCC leaves the loops scalar. Fused multiply-adds would round differently from numpy.
FLAGS = [] if sys.platform == "win32" else ["-O3", "-ffp-contract=off"]


def extension(path, *headers):
    """With no compiler the install goes on, and hooklog uses PyTorch's and numpy's operations."""
    name = path.removesuffix(".c").replace("/", ".")
    return Extension(name, [path], depends=list(headers), extra_compile_args=FLAGS, optional=True)


setup(
    ext_modules=[
        extension("hooklog/core/_kernels.c", "hooklog/core/_kernels.h"),
        extension("hooklog/sinks/_histograms.c"),
    ]
)
