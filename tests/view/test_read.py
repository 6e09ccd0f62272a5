"""hooklog.read gives back all that was written, whatever state the files are in."""

import math
import sys

import fsspec
import pytest
from handmade import Handmade

import hooklog
from hooklog import Finding, HookLogWarning, RunError


def test_nothing_is_subsampled(tmp_path):
    file = Handmade(tmp_path, ["fc"])
    for step in range(1500):
        file.step(step, {"activation_std/fc": step / 4, "activations/fc": ([0, 1], [step + 1])})
    run = hooklog.read(tmp_path)
    assert run.steps == list(range(1500))
    assert run.scalars("activation_std/fc") == {step: step / 4 for step in range(1500)}
    assert [histogram.total for histogram in run.histograms("activations/fc").values()] == [*range(1, 1501)]


def test_values_beyond_float32_and_nonfinite_ones_survive(tmp_path):
    file = Handmade(tmp_path, ["fc"])
    for step, value in enumerate([1.0, 1e-60, 1e50, math.inf, math.nan]):
        file.step(step, {"grad_output_norm/fc": value})
    *values, last = hooklog.read(tmp_path).scalars("grad_output_norm/fc").values()
    assert values == [1.0, 1e-60, 1e50, math.inf]
    assert math.isnan(last)


def test_a_histogram_keeps_its_spike(tmp_path):
    Handmade(tmp_path, ["relu"]).step(3, {"activations/relu": ([0, 0, 0.5, 4], [70, 20, 10])})
    histogram = hooklog.read(tmp_path).histograms("activations/relu")[3]
    assert histogram.edges.tolist() == [0, 0, 0.5, 4]
    assert histogram.counts.tolist() == [70, 20, 10]
    assert (histogram.min, histogram.max, histogram.total) == (0, 4, 100)


def test_what_the_user_logged_with_a_summary_writer_is_readable(tmp_path):
    import numpy as np
    from torch.utils.tensorboard import SummaryWriter

    Handmade(tmp_path, ["fc"]).step(0, {"activation_std/fc": 1})
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("train/loss", 0.5, 7)
        writer.add_scalar("lr", 0.25, 8, new_style=True)
        writer.add_histogram("mine", np.array([1.0, 2.0, 2.0, 9.0]), 9)
        writer.add_text("hooklog/note", "not a document")
        writer.add_scalars("both", {"a": 1.0})  # makes a folder of event files below the run
    run = hooklog.read(tmp_path)
    assert run.tags == ["activation_std/fc", "lr", "mine", "train/loss"]
    assert (run.scalars("train/loss"), run.scalars("lr")) == ({7: 0.5}, {8: 0.25})
    histogram = run.histograms("mine")[9]
    assert (histogram.min, histogram.max, histogram.total) == (1, 9, 4)
    assert (run.layers, run.steps) == (["fc"], [0])


def test_captures_and_the_flight_recorder_are_not_sampled_steps(tmp_path):
    file = Handmade(tmp_path, ["fc"])
    file.step(0, {"activation_std/fc": 1})
    file.step(7, {"val_activation_std/fc": 1})
    file.step(8, {"flight_grad_output_norm/fc": 1, "overview/dropped_steps": 1})
    file.step(10, {"activation_nonfinite/fc": 128})
    file.step(20, {"overview/grad_norm": 1})
    assert hooklog.read(tmp_path).steps == [0, 10, 20]


def test_layers_follow_the_latest_document_and_strays_go_last(tmp_path):
    file = Handmade(tmp_path, ["z", "old", "a"])
    file.layers(["z", "m/<b>:1", "a"], ["a.weight", "a.inner.weight", "z.weight"], step=5)
    file.step(5, {"activation_std/stray": 1, "activation_std/m/<b>:1": 1, "grad_norm/a.weight": 1})
    run = hooklog.read(tmp_path)
    assert run.layers == ["z", "m/<b>:1", "a", "old", "stray"]
    assert run.parameters == ["z.weight", "a.weight", "a.inner.weight"]


def test_several_models_share_a_run(tmp_path):
    Handmade(tmp_path, ["gen.b", "gen.a"], prefix="gen.").finding("dead_units", "gen.a", 4)
    Handmade(tmp_path, ["disc.b", "disc.a"], prefix="disc.").finding("dead_units", "disc.a", 9)
    run = hooklog.read(tmp_path)
    assert run.layers == ["disc.b", "disc.a", "gen.b", "gen.a"]
    assert [finding.layer for finding in run.findings] == ["gen.a", "disc.a"]


def test_findings_are_earliest_first_and_said_once(tmp_path):
    first = Handmade(tmp_path, ["a", "b"])
    first.finding("saturation", "a", 30, "First `word`.")
    first.finding("nonfinite", "b", 10)
    first.text("hooklog/finding.broken", '```json\n{"document": "finding", "step": "?"}\n```')
    Handmade(tmp_path, number=1).finding("saturation", "a", 90, "Again.")
    assert hooklog.read(tmp_path).findings == [
        Finding("nonfinite", "b", 10, "It looks wrong."),
        Finding("saturation", "a", 30, "First `word`."),
    ]


def test_a_resume_replaces_later_steps_of_every_tag(tmp_path):
    before, after = Handmade(tmp_path, ["a", "b"], number=9), Handmade(tmp_path, ["a", "b"], number=10)
    for step in (0, 10, 20, 30):
        before.step(step, {"activation_std/a": 1, "activation_std/b": 1, "activations/a": ([0, 1], [1])})
    after.step(10, {"activation_std/a": 2, "activations/a": ([0, 1], [2])})
    run = hooklog.read(tmp_path)
    assert run.scalars("activation_std/a") == {0: 1, 10: 2}
    assert {step: found.total for step, found in run.histograms("activations/a").items()} == {0: 1, 10: 2}
    assert list(run.scalars("activation_std/b")) == [0]


def test_a_file_cut_at_any_byte_gives_its_whole_records_without_a_warning(tmp_path):
    file = Handmade(tmp_path, ["fc"])
    file.step(0, {"activation_std/fc": 1})
    whole = file.path.stat().st_size
    file.step(1, {"activation_std/fc": 2})
    Handmade(tmp_path, number=1).step(2, {"activation_std/fc": 3})
    content = file.path.read_bytes()
    for size in range(whole, len(content)):
        file.path.write_bytes(content[:size])
        assert hooklog.read(tmp_path).scalars("activation_std/fc") == {0: 1, 2: 3}


@pytest.mark.parametrize(("damaged_byte", "steps"), [(20, [0, 2]), (6, [0])], ids=["data", "length"])
def test_damage_is_left_out_and_named(tmp_path, damaged_byte, steps):
    file = Handmade(tmp_path, ["fc"])
    file.step(0, {"activation_std/fc": 1})
    start = file.path.stat().st_size
    file.step(1, {"activation_std/fc": 2})
    file.step(2, {"activation_std/fc": 3})
    content = bytearray(file.path.read_bytes())
    content[start + damaged_byte] ^= 0x40
    file.path.write_bytes(content)
    with pytest.warns(HookLogWarning, match=f"is damaged at byte {start}"):
        assert hooklog.read(tmp_path).steps == steps


def test_the_only_run_below_a_folder_is_found(tmp_path):
    Handmade(tmp_path / "logs" / "version_0", ["fc"])
    Handmade(tmp_path / "logs" / "other", version=None).step(0, {"loss": 1})
    (tmp_path / "logs" / "latest").symlink_to("version_0")
    (tmp_path / "logs" / "loop").symlink_to(tmp_path)
    assert hooklog.read(tmp_path).path == str(tmp_path / "logs" / "version_0")


def test_several_runs_are_listed(tmp_path):
    Handmade(tmp_path / "a")
    Handmade(tmp_path / "deep" / "b")
    with pytest.raises(RunError, match="holds 2 hooklog runs") as caught:
        hooklog.read(tmp_path)
    assert str(caught.value).split()[-2:] == [str(tmp_path / "a"), str(tmp_path / "deep" / "b")]


def test_what_is_not_a_run_says_why(tmp_path):
    with pytest.raises(RunError, match="does not exist"):
        hooklog.read(tmp_path / "absent")
    with pytest.raises(RunError, match="holds no hooklog run: it has no event files"):
        hooklog.read(tmp_path)
    file = Handmade(tmp_path, version=None)
    with pytest.raises(RunError, match="hooklog has written nothing to its event files"):
        hooklog.read(tmp_path)
    with pytest.raises(RunError, match="hooklog has written nothing to its event files"):
        hooklog.read(file.path)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(RunError, match="is a file"):
        hooklog.read(tmp_path / "notes.txt")


def test_a_newer_format_says_to_upgrade(tmp_path):
    Handmade(tmp_path, ["fc"], version=2)
    with pytest.raises(RunError, match=r"hooklog 9\.9\.9 in format 2.*Upgrade hooklog"):
        hooklog.read(tmp_path)


def test_urls_are_read(tmp_path):
    file = Handmade(tmp_path / "run", ["fc"])
    file.step(4, {"activation_std/fc": 2})
    url = f"memory://{tmp_path.name}"
    with fsspec.open(f"{url}/run/{file.path.name}", "wb") as copy:
        copy.write(file.path.read_bytes())
    for location in (url, f"{url}/run/", tmp_path.as_uri()):
        run = hooklog.read(location)
        assert run.scalars("activation_std/fc") == {4: 2}
        assert run.path == location.rstrip("/").removesuffix("/run") + "/run"
    assert hooklog.read(f"{url}/run/{file.path.name}").steps == hooklog.read(file.path).steps == [4]
    with pytest.raises(RunError, match="does not exist"):
        hooklog.read(f"{url}/absent")
    with pytest.raises(RunError, match="Cannot open nonsense://run"):
        hooklog.read("nonsense://run")


def test_an_unknown_tag_names_near_ones(tmp_path):
    Handmade(tmp_path, ["fc"]).step(0, {"grad_norm/fc.weight": 1, "activations/fc": ([0, 1], [1])})
    run = hooklog.read(tmp_path)
    with pytest.raises(RunError, match=r"Did you mean 'grad_norm/fc\.weight'"):
        run.scalars("grad_norm/fc")
    with pytest.raises(RunError, match=r"Read it with Run\.histograms"):
        run.scalars("activations/fc")
    with pytest.raises(RunError, match=r"Run\.tags lists"):
        run.histograms("?")


def test_to_pandas_has_a_row_for_each_scalar_in_execution_order(tmp_path):
    file = Handmade(tmp_path, ["z", "a"])
    assert hooklog.read(tmp_path).to_pandas().shape == (0, 5)
    file.step(5, {"activation_std/a": 1, "activation_std/z": 2, "loss": 3})
    frame = hooklog.read(tmp_path).to_pandas()
    assert list(frame.columns) == ["tag", "metric", "name", "step", "value"]
    assert frame.values.tolist() == [
        ["activation_std/z", "activation_std", "z", 5, 2],
        ["activation_std/a", "activation_std", "a", 5, 1],
        ["loss", "loss", "", 5, 3],
    ]


@pytest.mark.parametrize(("package", "method"), [("pandas", "to_pandas"), ("matplotlib", "heatmap")])
def test_a_missing_package_is_named(tmp_path, monkeypatch, package, method):
    Handmade(tmp_path, ["fc"]).step(0, {"activation_std/fc": 1})
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf'pip install {package}`, or `pip install "\.\[notebook\]"'):
        getattr(hooklog.read(tmp_path), method)()
