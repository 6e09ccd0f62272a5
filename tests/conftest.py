import gc
import os

import pytest

# Before any tracker is imported: nothing may leave the machine.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")

# Starting a pool of compilers, and building vector code, would take Inductor longer than the tests.
os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", TORCHINDUCTOR_VEC_ISA_OK="0")

pytest.register_assert_rewrite("support", "cases")
pytest_plugins = ["devices"]


def pytest_collection_modifyitems(items):
    """The browser's tests are slow. Started last, they would leave the other worker idle."""
    items.sort(key=lambda item: item.path.parent.name != "view")


@pytest.fixture(autouse=True, scope="session")
def own_inductor_cache(tmp_path_factory):
    """A graph that another process cached may be for other vector instructions, or from an older hooklog."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor"))


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Each full collection would otherwise go through the millions of objects of all the libraries imported so far."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    """Triton reports frozen objects as leaks."""
    gc.unfreeze()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder and seed, and leaves no watcher behind for the next."""
    import torch

    from hooklog import lifetime

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HOOKLOG_DISABLE", raising=False)
    monkeypatch.delenv("HOOKLOG_KERNELS", raising=False)
    # transformers 4 leaves a Trainer's precision here, and every later Trainer takes it up.
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield
    lifetime.close_all()


@pytest.fixture(params=["C kernels", "no kernels"])
def either_build(request, monkeypatch):
    """hooklog as it installs with a C compiler, and without one."""
    if request.param == "no kernels":
        from hooklog.core.reduce import kernels

        monkeypatch.setattr(kernels, "reader", kernels.no_reader)
        monkeypatch.setattr("hooklog.sinks.histograms.USES_KERNEL", False)


@pytest.fixture
def folder(tmp_path):
    return str(tmp_path / "run")
