"""Builds the C kernels. All other metadata is in setup.cfg."""

import sys

from setuptools import Extension, setup

kernels = Extension(
    "hooklog.core._kernels",
    ["hooklog/core/_kernels.c"],
    depends=["hooklog/core/_kernels.h"],
    # Below -O3, GCC leaves the loops scalar.
    extra_compile_args=[] if sys.platform == "win32" else ["-O3"],
    # With no compiler the install goes on, and hooklog uses PyTorch's operations.
    optional=True,
)
setup(ext_modules=[kernels])
