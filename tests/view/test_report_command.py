"""The hooklog command."""

import json
import math
import subprocess
import sys
from types import SimpleNamespace

import pytest
from handmade import Handmade

import hooklog
from hooklog.cli import main


@pytest.fixture
def file(tmp_path):
    file = Handmade(tmp_path, ["stem", "head"], ["stem.weight", "stem.bias", "unused.weight"])
    file.step(0, {"activation_std/stem": 1, "activation_std/head": 7})
    file.step(
        50,
        {
            "activation_std/stem": 2,
            "activation_zeros/stem": 0.25,
            "grad_output_norm/stem": 4.5e-12,
            "grad_norm/stem.weight": 3,
            "grad_norm/stem.bias": 4,
            "grad_norm/unused.weight": 1,
            "activation_nonfinite/head": 128,
            "grad_output_norm/head": math.nan,
        },
    )
    return file


def test_the_report_has_findings_and_a_table(file, capsys):
    file.finding("nonfinite", "head", 50, "NaN was born here.")
    assert main(["report", str(file.folder)]) == 0
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        f"{file.folder}: 2 layers, 2 sampled steps from 0 to 50",
        "",
        "1 finding:",
        "step 50: nonfinite in head",
        "NaN was born here.",
        "",
        "Each layer at its latest sample:",
        "layer class step std zeros non-finite output grad param grad",
        "stem Linear 50 2 25% - 4.5e-12 5",
        "! head Linear 50 - - 128 nan -",
        "unused - 50 - - - - 1",
    ]


def test_json_is_strict(file, capsys):
    file.finding("nonfinite", "head", 50, "NaN.")
    assert main(["report", str(file.folder), "--json"]) == 0
    report = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert report["steps"] == [0, 50]
    assert report["findings"] == [{"kind": "nonfinite", "layer": "head", "step": 50, "message": "NaN."}]
    stem, head, _ = report["layers"]
    assert (stem["name"], stem["shape"], stem["grad_norm"]) == ("stem", [8, 16], 5)
    assert (head["activation_std"], head["grad_output_norm"]) == (None, "nan")


def test_check_fails_only_on_a_finding(file, capsys):
    assert main(["report", str(file.folder), "--check"]) == 0
    assert "No findings." in capsys.readouterr().out
    file.finding("dead_units", "stem", 50)
    assert main(["report", str(file.folder), "--check"]) == 1


def test_names_cannot_command_the_terminal(tmp_path, capsys):
    name = "\x1b[2Jtap\nname"
    file = Handmade(tmp_path, [name])
    file.step(0, {f"activation_std/{name}": 1})
    file.finding("saturation", name, 0)
    main(["report", str(tmp_path)])
    assert capsys.readouterr().out.count(r"\x1b[2Jtap\nname") == 2


def test_damage_is_a_one_line_warning(file, capsys):
    file.path.write_bytes(file.path.read_bytes() + bytes(40))
    assert main(["report", str(file.folder)]) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("hooklog: warning:") and "is damaged" in line


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["report", "no/such/folder", "--check"], "does not exist"),
        ([], "COMMAND"),
        (["demo", "--fault", "gremlins"], "dead_units"),
        (["demo", "--steps", "0"], "at least 1"),
        (["demo", "--port", "70000"], "from 0 to 65535"),
    ],
)
def test_errors_exit_with_2_and_a_reason(arguments, reason, capsys):
    assert main(arguments) == 2
    output = capsys.readouterr()
    assert reason in output.err
    assert output.out == ""


def test_demo_gets_its_arguments(monkeypatch):
    calls = []
    demo = SimpleNamespace(run=lambda **options: calls.append(options) or 3)
    monkeypatch.setitem(sys.modules, "hooklog.demo", demo)
    assert main(["demo"]) == 3
    main(["demo", "--lightning", "--fault=saturation", "--serve", "--port=0", "--steps=9", "--log-dir=out"])
    assert calls == [
        {"lightning": False, "fault": None, "serve": False, "port": None, "steps": None, "log_dir": None},
        {"lightning": True, "fault": "saturation", "serve": True, "port": 0, "steps": 9, "log_dir": "out"},
    ]


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"hooklog {hooklog.__version__}\n"


def test_the_report_does_not_import_torch(file):
    file.finding("dead_units", "stem", 50)
    command = [sys.executable, "-X", "importtime", "-m", "hooklog", "report", "--check", str(file.folder)]
    result = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 1
    assert "numpy" in imported  # the control: imports are seen
    assert not imported & {"torch", "pandas", "matplotlib"}
