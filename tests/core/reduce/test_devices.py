"""Devices that are neither a CPU nor CUDA."""

import json

import cases
import pytest
import torch
from support import TESTS, Logged, run_python

pytestmark = pytest.mark.slow


def test_a_device_with_no_float64_gives_true_figures_and_never_waits(folder):
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this release of torch cannot host a device written in Python")
    result = run_python(TESTS / "scripts" / "device_without_float64.py", folder)
    assert json.loads(result.stdout.splitlines()[-1]) == ["_local_scalar_dense"], "only the script's own is due"
    cases.check(folder, cases.all_cases(with_float64=False), may_estimate=cases.HARD)


def test_a_device_that_traces_is_refused(folder):
    """`lazy` is the part of XLA's machinery that comes with torch."""
    code = """
        import sys, pytest, torch, torch._lazy.ts_backend, hooklog
        from support import mlp, warns_once

        torch._lazy.ts_backend.init()
        with pytest.raises(hooklog.ConfigError, match="lazy devices"):
            hooklog.watch(mlp().to("lazy"), sys.argv[1])
        model = mlp()
        with warns_once("lazy devices"), hooklog.watch(model, sys.argv[1], manual_step=True, record="activations"):
            model.to("lazy")(torch.randn(8, 6).to("lazy"))
    """
    run_python(code, folder)
    assert not Logged(folder).steps()
