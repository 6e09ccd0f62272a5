"""The wheel, and hooklog as it is without its extras."""

import configparser
import email
import importlib
import os
import pkgutil
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest
from support import ROOT, run_python

import hooklog

pytestmark = pytest.mark.slow

OPTIONAL = ["lightning", "pytorch_lightning", "transformers", "accelerate", "matplotlib", "pandas", "sklearn", "tqdm"]
COMPILED = sysconfig.get_config_var("EXT_SUFFIX")


def build_wheel(source, **environment):
    """From a copy, since setuptools leaves files beside the source and would pack stale ones."""
    for name in ("hooklog", "tests"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", f"*{COMPILED}"))
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check"]
    built = subprocess.run(command, cwd=source, capture_output=True, text=True, env={**os.environ, **environment})
    assert built.returncode == 0, built.stdout + built.stderr
    (path,) = source.glob("dist/*.whl")
    return zipfile.Path(path)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("source"))


@pytest.fixture
def wheel_with_no_compiler(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("source"), CC="no-such-compiler")


def about(wheel, name):
    return (wheel / f"hooklog-{hooklog.__version__}.dist-info" / name).read_text(encoding="utf-8")


def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    packed = {name for name in wheel.root.namelist() if ".dist-info" not in name and not name.endswith("/")}
    files = (path for path in (ROOT / "hooklog").rglob("*.*") if path.suffix not in (".pyc", ".c", ".h"))
    assert packed == {path.relative_to(ROOT).as_posix() for path in files}
    assert {"hooklog/py.typed", "hooklog/view/dashboard/static/index.js"} <= packed
    assert {f"hooklog/core/_kernels{COMPILED}", f"hooklog/sinks/_histograms{COMPILED}"} <= packed
    assert any(name.endswith("/LICENSE") for name in wheel.root.namelist())


def test_the_wheel_declares_the_command_and_the_tab(wheel):
    from tensorboard.plugins.base_plugin import TBLoader

    entries = configparser.ConfigParser()
    entries.read_string(about(wheel, "entry_points.txt"))
    assert pkgutil.resolve_name(entries["console_scripts"]["hooklog"])(["--version"]) == 0
    assert issubclass(pkgutil.resolve_name(entries["tensorboard_plugins"]["hooklog"]), TBLoader)


def test_the_wheel_requires_nothing_that_belongs_to_an_extra(wheel):
    metadata = email.message_from_string(about(wheel, "METADATA"))
    assert {"lightning", "transformers", "notebook", "demo"} <= set(metadata.get_all("Provides-Extra"))
    required = {line.partition(">=")[0] for line in metadata.get_all("Requires-Dist") if "extra ==" not in line}
    assert required == {"torch", "tensorboard", "numpy", "PyYAML", "google-crc32c"}


@pytest.mark.parametrize("build", ["wheel", "wheel_with_no_compiler"])
def test_the_quick_start_runs_from_the_wheel_with_no_extra(build, request, tmp_path):
    request.getfixturevalue(build).root.extractall(tmp_path / "site")
    code = f"""
        import sys
        sys.modules.update(dict.fromkeys({OPTIONAL}))
        sys.path.insert(0, {str(tmp_path / "site")!r})
        # An editable install would supply whatever the wheel lacks.
        sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
        import torch, hooklog, hooklog.cli, hooklog.core.reduce.kernels
        assert hooklog.__file__.startswith(sys.path[0]) and hooklog.core.reduce.kernels.ARE_BUILT == {build == "wheel"}
        model = torch.nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters())
        hooklog.watch(model)
        for _ in range(51):
            model(torch.randn(8, 4)).sum().backward()
            optimizer.step()
    """
    assert "Warning" not in run_python(code).stderr
    assert hooklog.read("runs").steps == [0, 50]


@pytest.mark.parametrize(
    ("extra", "absent", "command"),
    [
        ("lightning", ["lightning.pytorch", "pytorch_lightning"], "pip install pytorch-lightning"),
        ("transformers", ["transformers.trainer_callback"], "pip install transformers accelerate"),
    ],
)
def test_a_callback_names_its_missing_extra(extra, absent, command, monkeypatch):
    monkeypatch.delitem(sys.modules, f"hooklog.{extra}", raising=False)
    for module in absent:
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"{command}.*{extra}"):
        importlib.import_module(f"hooklog.{extra}")


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded Python")
def test_the_kernels_leave_the_gil_off():
    code = "import sys, hooklog.core._kernels, hooklog.sinks._histograms; print(sys._is_gil_enabled())"
    assert run_python(code).stdout.split() == ["False"]


def test_reading_a_run_imports_no_framework():
    code = f"""
        import sys, hooklog
        frameworks = ["torch", "lightning", "pytorch_lightning"]
        hooklog.read({str(ROOT / "tests" / "fixtures" / "format-1")!r})
        print([name for name in frameworks if name in sys.modules])
        import hooklog.lightning  # the control
        print([name for name in frameworks if name in sys.modules] == frameworks)
    """
    assert run_python(code).stdout.split() == ["[]", "True"]
