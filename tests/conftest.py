import os

import pytest

# Before any tracker is imported: nothing may leave the machine.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")

pytest.register_assert_rewrite("support", "cases")


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="with no GPU, run test_gpu.py on the CPU")


def pytest_collection_modifyitems(items):
    """The browser's tests are slow. Started last, they would leave the other worker idle."""
    items.sort(key=lambda item: item.path.parent.name != "view")


@pytest.fixture(autouse=True, scope="session")
def own_inductor_cache(tmp_path_factory):
    """A graph that another process cached may be for other vector instructions, or from an older hooklog."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor"))


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder and seed, and leaves no watcher behind for the next."""
    import torch

    from hooklog import lifetime

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HOOKLOG_DISABLE", raising=False)
    monkeypatch.delenv("HOOKLOG_KERNELS", raising=False)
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
