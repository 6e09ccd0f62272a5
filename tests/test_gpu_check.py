"""`make gpu-check`, rehearsed with no GPU."""

import os
import subprocess
import sys

import pytest
from support import HAS_TRITON, ROOT, python_path, run_python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not HAS_TRITON, reason="needs Triton 3.3 or later"),
]
# What the other tests import, and the check does not list among its needs.
NOT_NEEDED = "playwright nbclient ipykernel wandb mlflow keras peft jsonargparse"


def hiding(modules):
    """A folder for PYTHONPATH, in which each module fails as if it were not installed."""
    for module in modules.split():
        with open(f"{module}.py", "w") as file:
            file.write(f"raise ModuleNotFoundError('No module named {module}', name='{module}')")
    return os.getcwd()


def gpu_check(arguments, *paths):
    """With no environment of the project's own, as on a machine that only has the dependencies."""
    command = [
        "make",
        "--no-print-directory",
        "gpu-check",
        "VENV=nowhere",
        f"PYTHON={sys.executable}",
        f"ARGS={arguments}",
    ]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": python_path(*paths)}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def rows_of(output):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line.startswith("|")][
        2:
    ]


def test_a_rehearsal_says_so_and_fills_the_table():
    result = gpu_check("--backend aot_eager --pytest='-n 0 tests/adapters/test_watch.py -k every_record_row'")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "REHEARSAL" in result.stdout and "Tests: 1 passed" in result.stdout and "MISSED" not in result.stdout
    tools = ["unwatched", "hooklog, torch path", "hooklog, Triton kernel"]
    hooks = ["one-read limit", "add_histogram hooks, one step on one sequence"]
    expected = {"eager": tools + hooks, "compiled": tools, "reduce-overhead": tools}
    rows = rows_of(result.stdout)
    assert [row[:2] for row in rows] == [[mode, tool] for mode, own in expected.items() for tool in own]
    assert all(bool(row[4]) == row[1].startswith("hooklog") and float(row[2]) and float(row[3]) for row in rows)
    if "on the stand-in" in result.stdout:
        assert {row[5] for row in rows if row[1].startswith("hooklog")} == {"0"}, "syncs are counted, and there is none"
    assert not (ROOT / "nowhere").exists()


@pytest.mark.parametrize(
    ("modules", "named"), [("google_crc32c", ["google-crc32c>="]), ("torch xdist", ["torch>=", "pytest-xdist"])]
)
def test_what_is_missing_is_named_first_in_one_line(modules, named):
    result = gpu_check("", hiding(modules))
    (line,) = [line for line in result.stderr.splitlines() if not line.startswith("make")]
    assert result.returncode and not result.stdout and "pip install" in line and all(name in line for name in named)


def test_its_tests_import_nothing_beyond_its_needs():
    code = f"""
        import sys, pytest

        sys.modules.update(dict.fromkeys({NOT_NEEDED.split()}))
        sys.exit(pytest.main(["--collect-only", "-q", "-p", "no:cacheprovider", "--device", "cpu", sys.argv[1]]))
    """
    assert "test_lightning.py::test_mixed_precision" in run_python(code, ROOT / "tests").stdout


def test_a_part_that_runs_out_of_time_is_a_failure():
    result = gpu_check("--minutes 0.001")
    assert result.returncode and result.stdout.count("RAN OUT OF TIME") == 4 and not rows_of(result.stdout)


def test_each_miss_is_marked():
    code = """
        from benchmarks.gpu.table import table

        row = dict(mode="eager", tool="hooklog, torch path", seconds=1, peak=[2**30, 2**31], doubt=0)
        met, missed = dict(ratio=1.14, defaults=0.004, syncs=0), dict(ratio=1.16, defaults=0.006, syncs=1)
        print(table([row | met, row | missed, row | missed | {"tool": "one-read limit"}], judges=True))
    """
    rows = rows_of(run_python(code, PYTHONPATH=python_path(ROOT)).stdout)
    assert [" ".join(row).count("MISSED") for row in rows] == [0, 3, 0] and rows[0][-1] == "1024 / 2048"


def test_a_subprocess_keeps_the_callers_python_path(tmp_path):
    (tmp_path / "vendored").mkdir()
    (tmp_path / "vendored" / "only_here.py").touch()
    code = "import os, support; os.chdir('/'); support.run_python('import only_here, cases')"
    run_python(code, PYTHONPATH=python_path(ROOT / "tests", "vendored"))
