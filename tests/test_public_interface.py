"""What programs and stored runs rely on. A release may add to what is pinned here, and never change or remove it."""

import argparse
import dataclasses
import importlib
import inspect
import json
import re
import shutil

import numpy as np
import pytest
from fixtures import stored_run
from support import EVERYTHING, TESTS, Logged, train

import hooklog
from hooklog import cli
from hooklog.config import Thresholds, resolve
from hooklog.schema import documents

STORED = TESTS / "fixtures" / "format-1"

SIGNATURES = {
    "hooklog:watch": "(model, writer=None, *, optimizer=None, scaler=None, step=0, manual_step=False, config=None, "
    "**options)",
    "hooklog:tap": "(name, tensor)",
    "hooklog:read": "(directory)",
    "hooklog:diff": "(a, b, *, tolerance=0.001, strict=False)",
    "hooklog:replay": "(model, bad_step, micro_batch=None)",
    "hooklog:Finding": "(kind, layer, step, message)",
    "hooklog:Watcher.step": "(self)",
    "hooklog:Watcher.sample_next": "(self)",
    "hooklog:Watcher.capture": "(self, label)",
    "hooklog:Watcher.on_finding": "(self, fn)",
    "hooklog:Watcher.on_sample": "(self, fn)",
    "hooklog:Watcher.configure": "(self, **options)",
    "hooklog:Watcher.flush": "(self)",
    "hooklog:Watcher.close": "(self)",
    "hooklog:Watcher.state_dict": "(self)",
    "hooklog:Watcher.load_state_dict": "(self, state)",
    "hooklog:Run.scalars": "(self, tag)",
    "hooklog:Run.histograms": "(self, tag)",
    "hooklog:Run.to_pandas": "(self)",
    "hooklog:Run.to_html": "(self)",
    "hooklog:Run.heatmap": "(self, metric='activation_std', *, scale=None, relative=False)",
    "hooklog.lightning:HookLogCallback": "(config=None, *, validation=False, **options)",
    "hooklog.lightning:HookLogCallback.on_finding": "(self, fn)",
    "hooklog.transformers:HookLogCallback": "(config=None, **options)",
    "hooklog.transformers:HookLogCallback.on_finding": "(self, fn)",
}


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def methods_of(kind):
    return {path.partition(".")[2] for path in SIGNATURES if path.startswith(f"hooklog:{kind}.")}


def test_names():
    errors = {"BadStepError", "ConfigError", "HookLogError", "HookLogWarning", "RunError"}
    assert public(hooklog) >= {"watch", "tap", "read", "diff", "Config", "Diff", "Finding", "Run", "Watcher", *errors}
    assert all(getattr(hooklog, name) for name in (*public(hooklog), "__version__"))
    assert public(hooklog.Watcher) >= {"layers", "findings", "checks", "log_dir", *methods_of("Watcher")}
    attributes = {"path", "layers", "parameters", "steps", "findings", "bad_steps", "tags", "catalog"}
    assert public(hooklog.read(STORED)) >= attributes | methods_of("Run")


@pytest.mark.parametrize("path", SIGNATURES)
def test_signature(path):
    module, _, names = path.partition(":")
    found = importlib.import_module(module)
    for name in names.split("."):
        found = getattr(found, name)
    pinned = re.findall(r"[(* ](\w+)", SIGNATURES[path])
    parameters = [
        parameter
        for parameter in inspect.signature(found).parameters.values()
        if parameter.name in pinned or parameter.kind != parameter.KEYWORD_ONLY or parameter.default is parameter.empty
    ]
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    assert str(bare) == SIGNATURES[path]


def test_what_an_except_clause_or_a_warning_filter_catches():
    assert issubclass(hooklog.ConfigError, ValueError) and issubclass(hooklog.RunError, ValueError)
    assert issubclass(hooklog.HookLogError, RuntimeError) and issubclass(hooklog.HookLogWarning, UserWarning)


def test_options_and_their_defaults():
    released = {
        "every": 50,
        "start": 0,
        "min_seconds": None,
        "budget": None,
        "include": None,
        "exclude": None,
        "record": ("activations", "gradients"),
        "histogram_values": 8192,
        "bins": 64,
        "tails": "fold",
        "prefix": "",
        "diagnose": True,
        "flight_recorder": 0,
        "enabled": True,
        "strict": False,
    }
    assert {name: getattr(hooklog.Config(), name) for name in released} == released


def test_kinds_of_finding_and_names_of_thresholds():
    shared = {"dead_units", "saturation", "vanishing_gradient", "exploding_gradient", "exploding_activation"}
    assert set(documents.KINDS) >= shared | {"nonfinite", "no_gradient", "not_updated"}
    thresholds = {field.name for field in dataclasses.fields(Thresholds)}
    assert thresholds >= shared | {"dead_units_rise", "fp16_limit", "patience"}


@pytest.mark.parametrize("module", ["hooklog.lightning", "hooklog.transformers"])
def test_a_callback_has_no_watcher_before_training(module):
    callback = importlib.import_module(module).HookLogCallback({"bins": 8}, every=3)
    assert (callback.watcher, callback.config) == (None, hooklog.Config(bins=8, every=3))


def test_the_key_under_which_lightning_checkpoints_hold_the_state():
    from hooklog.lightning import HookLogCallback

    assert HookLogCallback().state_key == "HookLogCallback[]"
    assert HookLogCallback(prefix="gen").state_key == "HookLogCallback[gen.]"


def test_commands_and_flags():
    def flags(parser):
        return {flag for action in parser._actions for flag in action.option_strings} - {"-h", "--help"}

    parser = cli._parser()
    (commands,) = (action.choices for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    assert flags(parser) >= {"--version"}
    released = {
        "report": {"--json", "--check", "--all", "--step", "--markdown", "--html"},
        "diff": {"--json", "--tolerance", "--strict"},
        "demo": {"--lightning", "--fault", "--serve", "--port", "--steps", "--log-dir"},
    }
    assert {name: flags(commands[name]) & released[name] for name in released} == released


# What version 0.1.0 stored.


def check_figures(run):
    figures = stored_run.expected()
    assert [tag for tag in run.tags if tag in figures] == sorted(figures)
    for tag, points in figures.items():
        if not next(iter(points.values())).dim():
            numbers = {step: value.item() for step, value in points.items()}
            assert run.scalars(tag) == pytest.approx(numbers, rel=1e-6, abs=0), tag
            continue
        assert run.histograms(tag).keys() == points.keys(), tag
        for step, histogram in run.histograms(tag).items():
            values = np.sort(points[step].numpy(), axis=None)
            assert (histogram.min, histogram.max) == pytest.approx((values[0], values[-1]), rel=1e-9, abs=0), tag
            # A value that lies on an edge may round to either side of it on another machine.
            slack, below = 1e-9 * np.abs(values).max(), histogram.counts.cumsum()
            assert (values.searchsorted(histogram.edges[1:] - slack) <= below).all(), tag
            assert (below <= values.searchsorted(histogram.edges[1:] + slack, side="right")).all(), tag
            assert histogram.total == len(values), tag


def stored_state():
    return json.loads((STORED / "state.json").read_text())


def documents_in(folder):
    texts = {tag: points for tag, points in Logged(folder).values.items() if tag.startswith("hooklog/")}
    return {tag: documents.decode(points[max(points)]) for tag, points in texts.items()}


def test_the_stored_run_reads_back_whole():
    run = hooklog.read(STORED)
    check_figures(run)
    assert run.tags == sorted(stored_run.expected())
    assert run.steps == stored_run.SAMPLED
    assert run.layers == ["gen.fc", "gen.relu", "gen.head", "gen.tiny"]
    assert run.parameters == ["gen.fc.weight", "gen.fc.bias", "gen.head.weight", "gen.head.bias"]
    assert [(finding.kind, finding.layer, finding.step) for finding in run.findings] == [("dead_units", "gen.relu", 0)]
    assert list(map(dataclasses.asdict, run.findings)) == stored_state()["findings"]


def test_the_report_of_the_stored_run(capsys):
    assert cli.main(["report", str(STORED), "--json", "--check"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report.keys() == {"run", "steps", "findings", "layers"}
    assert report["findings"] == stored_state()["findings"]


def test_the_stored_config_means_the_same():
    assert resolve(STORED / "config.yaml", {}) == hooklog.Config(
        every=2,
        record=EVERYTHING,
        exclude="spare",
        bins=16,
        tails="keep",
        prefix="gen",
        diagnose={"dead_units": 0.7},
        strict=True,
    )


def test_training_resumes_from_the_stored_state_into_the_stored_run(folder):
    shutil.copytree(STORED / "run", folder)
    model = stored_run.Network().float()
    with hooklog.watch(model, folder, config=STORED / "config.yaml") as watcher:
        watcher.load_state_dict(stored_state())
        assert watcher.state_dict() == stored_state()
        train(model, 2, batch=(32, 4))
    run = hooklog.read(folder)
    assert run.steps == [0, 2, 3, 4]
    assert run.findings == watcher.findings == hooklog.read(STORED).findings


def test_this_version_still_writes_the_stored_tags_and_documents(tmp_path):
    shutil.copy(STORED / "config.yaml", tmp_path)
    stored_run.write(tmp_path)
    check_figures(hooklog.read(tmp_path))
    stored, written = documents_in(STORED / "run"), documents_in(tmp_path / "run")
    assert all(written[tag].keys() >= fields.keys() for tag, fields in stored.items())
    assert written["hooklog/gen.layers"] == stored["hooklog/gen.layers"]
    assert written["hooklog/gen.format"]["version"] == 1
