"""A pytest plugin that makes the device a parameter.

Registering `cuda` changes what every Trainer and fork in a process does, so each run of pytest serves one device.
`pytest` runs all tests on the CPU. `pytest --device cuda` runs those that take a device, on a GPU or on the stand-in.
"""

import re
from pathlib import Path

import fake_cuda
import pytest
from fake_cuda import build

PINNED_TORCH = re.search(r"^TORCH \?= (\S+)", (Path(__file__).parents[1] / "Makefile").read_text(), re.MULTILINE)[1]
TAKES_A_DEVICE = re.compile(
    r"on_each_device|(def \w+|usefixtures)\([^)]*\b(device|default_device|cuda|stand_in|two_gpus|kernels)\b(?!=)"
)
WHY_NO_CUDA = pytest.StashKey[str]()


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "cuda"],
        help="run only the tests that take a device, on this one. With a CPU build of torch, cuda is the stand-in",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only(reason): leaves one test of a module out of the run on cuda")
    if config.getoption("device") == "cuda" and (reason := _provide_cuda()):
        config.stash[WHY_NO_CUDA] = reason


def _provide_cuda():
    """Gives the reason if there is none to be had."""
    try:
        fake_cuda.install()
    except build.CannotBuild as error:
        if build.IS_SUPPORTED and build.TORCH_VERSION.partition("+")[0] == PINNED_TORCH:
            raise pytest.UsageError(f"{error}\n{error.details}") from None
        import torch

        return None if torch.cuda.is_available() else f"there is no GPU, and {error}"
    return None


def _device_of(config):
    return config.getoption("device") or "cpu"


def pytest_report_header(config):
    if _device_of(config) == "cpu":
        return "device: cpu. `--device cuda` runs the tests that take a device on a GPU, or on the stand-in"
    if WHY_NO_CUDA in config.stash:
        return None
    import torch

    return f"device: cuda ({torch.cuda.get_device_name()})"


def pytest_terminal_summary(terminalreporter, config):
    if WHY_NO_CUDA in config.stash:
        terminalreporter.line(f"The tests on cuda were skipped: {config.stash[WHY_NO_CUDA]}.")


def pytest_generate_tests(metafunc):
    """The device's name goes into the test's."""
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", [_device_of(metafunc.config)], indirect=True)


def pytest_ignore_collect(collection_path, config):
    """The other files import browsers and trackers, which a machine with a GPU need not have."""
    if config.getoption("device") and collection_path.match("test_*.py"):
        return not TAKES_A_DEVICE.search(collection_path.read_text(encoding="utf-8")) or None
    return None


def pytest_collection_modifyitems(config, items):
    def is_due(item):
        if _device_of(config) == "cpu" and "cuda" in item.fixturenames:
            return False
        takes_a_device = "device" in item.fixturenames and not item.get_closest_marker("cpu_only")
        return takes_a_device or not config.getoption("device")

    # A plain run sees every test, so it can tell that `pytest_ignore_collect` would pass over none with a device.
    for path in {item.path for item in items if "device" in item.fixturenames}:
        if not TAKES_A_DEVICE.search(path.read_text(encoding="utf-8")):
            raise pytest.UsageError(f"{path} must name `device`, or a fixture of devices.py, among a test's arguments")
    config.hook.pytest_deselected(items=[item for item in items if not is_due(item)])
    items[:] = filter(is_due, items)
    if WHY_NO_CUDA in config.stash:
        for item in items:
            item.add_marker(pytest.mark.skip(reason=config.stash[WHY_NO_CUDA]))


@pytest.fixture(scope="session")
def device_of_the_run(pytestconfig):
    """For a fixture that outlives a test. Its tests must take `device` too."""
    return _device_of(pytestconfig)


@pytest.fixture
def waits(device_of_the_run, isolated):
    """hooklog's syncs and races so far. Any that is still in the list when the test ends fails it."""
    if device_of_the_run == "cpu":
        yield []
        return
    import syncs

    with syncs.none_from_hooklog() as found:
        yield found


@pytest.fixture
def device(request, waits):
    """The run's device, as "cpu" or "cuda"."""
    import torch

    # Figures are held to float32's accuracy, and a GPU's convolutions would round to TensorFloat-32.
    torch.backends.cudnn.allow_tf32 = False
    # Watched and unwatched runs are compared bit for bit.
    torch.backends.cudnn.deterministic = True
    return request.param


@pytest.fixture
def default_device(device, monkeypatch):
    """Every tensor and module that the test makes lies on the device, with the values that it would have on the CPU."""
    import torch
    from host_draws import draw_on_the_host

    if device == "cpu":
        yield device
        return
    draw_on_the_host(monkeypatch, device)
    with torch.device(device):
        yield device


@pytest.fixture
def cuda(device):
    """For a test that means nothing on a CPU."""
    return device


@pytest.fixture
def stand_in(cuda):
    """For a test that steers or inspects the stand-in. Gives its module."""
    if not fake_cuda.is_installed():
        pytest.skip("this needs the stand-in, and the run has a real GPU")
    return fake_cuda


@pytest.fixture
def two_gpus(cuda, monkeypatch):
    """The stand-in shows one device unless asked, since Trainers use all that they see."""
    import torch

    monkeypatch.setenv("FAKE_CUDA_DEVICES", "2")
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return "cuda:0", "cuda:1"


@pytest.fixture(params=["torch", "triton"])
def kernels(request, cuda, monkeypatch):
    """Each way of reading a tensor on a GPU."""
    monkeypatch.setenv("HOOKLOG_KERNELS", request.param)
    return request.param
