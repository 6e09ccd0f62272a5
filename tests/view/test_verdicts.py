"""What the report says of a run as a whole: what was checked, what made it, and how it stands in a sweep."""

import math
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from handmade import Handmade
from markdown_it import MarkdownIt
from question_runs import TARGETS, write_batch
from torch import nn
from torch.utils.tensorboard import SummaryWriter
from transformer import at, scale_qkv, train_gpt

import hooklog
from hooklog.publish.source import _commit_of, describe_source


@pytest.mark.parametrize(
    ("options", "start", "unseen"),
    [
        ({"steps": 12}, "No findings. That is from 6 samples of 12 steps.", "attention and routing (not recorded)"),
        ({"steps": 12, "every": 50}, "Too few samples to judge", "the layers between samples"),
        (
            {"steps": 1, "diagnose": False},
            "Nothing was looked for, since diagnose was off.",
            "any bug of a kind that has no rule",
        ),
        ({"steps": 12, "diagnose": {"ignore": "loss_spike"}}, "No findings.", "the muted loss_spike"),
        (
            {"steps": 12, "exclude": "head", "record": "activations"},
            "No findings.",
            "exclude=head; gradients, attention",
        ),
    ],
)
def test_a_run_without_findings_says_what_was_checked(command, folder, options, start, unseen):
    train_gpt(folder, blocks=1, **options)
    verdict = command("report", folder).split("\n\n")[1].replace("\n", " ")
    assert verdict.startswith(start) and unseen in verdict.partition("Not checked:")[2]
    assert f"**{start}" in command("report", folder, "--markdown")
    assert command("report", folder, "--json", "--all")["verdict"].startswith(start)
    assert all("healthy" not in command("report", folder, *flags) for flags in ([], ["--markdown"]))


def test_nan_is_mentioned_where_no_rule_looked(command, folder):
    train_gpt(folder, at_step=at(4, scale_qkv(0, math.nan)), diagnose=False)
    assert "But NaN or inf is in" in command("report", folder)


def test_captures_have_a_table_each(command, tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0.1), torch.randn(8, 4)
    for name, steps in (("alone", 0), ("trained", 1)):
        with hooklog.watch(model, tmp_path / name) as watcher:
            for _ in range(steps):
                model(inputs).sum().backward()
                optimizer.step()
            for label, scale in (("calib", 1), ("val", 9)):
                with watcher.capture(label), torch.no_grad():
                    model(scale * inputs)
        report, std = command("report", tmp_path / name), model[0](9 * inputs).std(correction=0).item()
        assert re.search(rf"latest val capture:\nlayer class step std.*\n0 Linear \d {std:.3g} ", report)
        assert "latest calib capture" in report and ("Captures are not judged" in report) == (not steps)
        (first, _) = command("report", tmp_path / name, "--json", "--all")["captures"]["val"]
        assert first["activation_std"] == pytest.approx(std)


def test_a_curve_that_says_nothing_gets_no_row(command, tmp_path):
    def decay_and_clip(job, step):
        job.optimizer.param_groups[0]["lr"] /= 2
        if step == 0:
            job.optimizer.register_step_pre_hook(
                lambda *_: nn.utils.clip_grad_norm_(job.model.parameters(), 0.1) and None
            )

    def rows(report):
        return re.findall(r"^([a-z ]+) [▁-█]", report, re.MULTILINE)

    plain = command("report", train_gpt(tmp_path / "plain", blocks=1))
    assert rows(plain) == ["loss", "gradient norm"] and "The learning rate stays at 0.002." in plain
    busy = command("report", train_gpt(tmp_path / "busy", blocks=1, at_step=decay_and_clip))
    assert rows(busy) == ["loss", "gradient norm", "stepped gradient norm", "learning rate"]


@pytest.mark.parametrize("tag", ["eval/loss", "val_loss", "Loss/validation"])
def test_the_evaluation_loss_is_shown(command, folder, tag):
    with SummaryWriter(folder) as writer:
        train_gpt(writer, blocks=1)
        for step, loss in enumerate([3, 1.5, 2]):
            writer.add_scalar(tag, loss, 3 * step)
            writer.add_scalar("val_loss_weight", loss, step)
    report = command("report", folder)
    assert (
        re.search(rf"\nloss .*\n{tag} \S+ 3 to 2, lowest 1.5 at step 3\n", report) and "val_loss_weight" not in report
    )


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, text=True).stdout.strip()


def test_a_run_knows_its_script_commit_and_versions(command, tmp_path, monkeypatch):
    def report(name):
        _commit_of.cache_clear()
        return command("report", train_gpt(tmp_path / name, steps=1, blocks=1)).splitlines()[1]

    Path("project").mkdir()
    script = Path("project/train.py")
    script.write_text("print(1)\n")
    main = type(sys)("__main__")
    main.__file__ = str(script)
    monkeypatch.setitem(sys.modules, "__main__", main)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    versions = f"python {platform.python_version()}, torch {torch.__version__}"
    assert report("no repository").startswith(f"train.py, {versions}")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Begin"]):
        git("-C", "project", *arguments)
    commit = git("-C", "project", "rev-parse", "HEAD")[:12]
    assert report("clean").startswith(f"train.py, commit {commit}, {versions}")
    script.write_text("print(2)\n")
    assert report("edited").startswith(f"train.py, commit {commit} with local changes, {versions}")
    monkeypatch.setenv("PATH", "")
    _commit_of.cache_clear()
    assert describe_source()["commit"] is None


def test_markdown_keeps_the_users_text_as_text(tmp_path, capsys):
    name = "``` <img src=x> [a](b) *c* _d_ | @e \x1b"
    for run in ("one `", "two | <b>"):
        file = Handmade(tmp_path / run, [name])
        file.step(0, {f"activation_std/{name}": 1})
        file.finding("saturation", name, 0, f"Look at {name}.")
    for folder, tags in (
        (file.folder, {"ul", "li", "code", "pre", "details", "summary"}),
        (tmp_path, {"code", "table", "thead", "tbody", "tr", "th", "td"}),
    ):
        assert hooklog.cli.main(["report", str(folder), "--markdown"]) == 0
        page = MarkdownIt().enable("table").render(capsys.readouterr().out)
        assert set(re.findall(r"<(\w+)", page)) == {"h3", "p", "strong", *tags}
        assert "``` &lt;img src=x&gt; [a](b) *c* _d_ | @e \\x1b" in page.replace("<!---->", "")


def test_escape_codes_reach_no_terminal(tmp_path, capsys, caplog):
    for name in "ab":
        model = nn.Sequential()
        model.add_module(f"\x1b[2J{name}", nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        nn.init.constant_(model[0].weight, math.nan)
        with hooklog.watch(model, tmp_path / f"\x1b{name}"):
            model(torch.randn(8, 4)).sum().backward()
            optimizer.step()
    runs = [str(tmp_path / f"\x1b{name}") for name in "ab"]
    for arguments in (
        ["diff", *runs],
        ["diff", str(tmp_path), runs[0]],
        ["report", str(tmp_path)],
        ["report", runs[0], "--all"],
    ):
        hooklog.cli.main(arguments)
        printed = "".join(capsys.readouterr())
        assert "\x1b" not in printed and r"\x1b" in printed
    assert r"nonfinite in \x1b[2Ja" in caplog.text and "\x1b" not in "".join(caplog.messages)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    train_gpt(root / "run2", 12, 1, optimizer={"lr": 0.001})
    train_gpt(root / "run10" / "version_0", 12, 1, at(8, scale_qkv(0)), optimizer={"lr": 0.003})
    train_gpt(root / "run11", 3, 1, optimizer={"lr": 0.001, "weight_decay": 0.1})
    return root


def test_a_sweep_has_a_row_for_each_run(command, sweep):
    heading, *rows = command("report", sweep).split("\n\n")[1].splitlines()
    assert heading == "run lr weight_decay last step last loss peak grad max output first finding"
    assert [row.split()[:3] for row in rows] == [
        ["run2", "0.001", "0.01"],
        ["run10/version_0", "0.003", "0.01"],
        ["run11", "0.001", "0.1"],
    ]
    assert rows[0].endswith("none in 6 samples of 12 steps") and rows[2].endswith("too few samples to judge (2)")

    run, entry = hooklog.read(sweep / "run10"), command("report", sweep, "--json", "--check", status=1)["runs"][1]
    largest = max(
        abs(value)
        for end in ("min", "max")
        for layer in run.layers
        for value in run.scalars(f"activation_{end}/{layer}").values()
    )
    figures = [run.scalars("overview/loss")[11], max(run.scalars("overview/grad_norm").values()), largest]
    assert [entry[key] for key in ("last_loss", "peak_grad_norm", "largest_activation")] == figures
    assert entry["settings"] == {"optimizer.lr": 0.003, "optimizer.weight_decay": 0.01}
    assert entry["findings"] == [vars(finding) for finding in run.findings]
    assert (
        " ".join(f"{figure:.4g}" for figure in figures) + " step 8: exploding_activation in body.h.0.attn.qkv"
        in rows[1]
    )


def test_a_sweep_passes_only_if_every_run_was_read_and_has_no_finding(command, tmp_path):
    for name in "ab":
        Handmade(tmp_path / name, ["fc"]).step(0, {"activation_std/fc": 1})
    assert "2 runs, none with findings" in command("report", tmp_path, "--check")
    assert "--step takes one run" in command("report", tmp_path, "--step", 0, status=2)
    assert "--html takes one run" in command("report", tmp_path, "--html", "page.html", status=2)
    Handmade(tmp_path / "c", version=2)
    report = command("report", tmp_path, "--check", status=2)
    assert "1 unreadable" in report and "\na 0 " in report and "Upgrade hooklog" in report.replace("\n", " ")


def test_the_latest_batch_and_the_latest_words_of_a_finding_are_shown(command, tmp_path):
    file = Handmade(tmp_path, ["fc"])
    write_batch(file)
    assert "data, labels" not in command("report", tmp_path)
    for message in ("It leapt.", "It leapt. Later spikes: 1."):
        file.finding("loss_spike", "loss", 5, message)
    report = command("report", tmp_path)
    assert (
        "given at step 5:\nmodel argument 0 8 × 4 float32, from -2.5 to 3, mean 0.1, std 1.2, 3 non-finite\n" in report
    )
    assert f"\ncross_entropy target {TARGETS}\n" in report and "Later spikes: 1." in report
    assert [(tensor["step"], tensor["name"]) for tensor in hooklog.read(tmp_path).batch] == [(5, "0"), (5, "target")]


def test_hooklogs_own_subfolder_is_part_of_the_run_around_it(tmp_path):
    Handmade(tmp_path / "run", version=None).step(0, {"eval/loss": 2})
    Handmade(tmp_path / "run" / "hooklog-events", ["fc"], number=1).step(0, {"activation_std/fc": 1})
    for location in (tmp_path, tmp_path / "run", f"file://{tmp_path}/run"):
        run = hooklog.read(location)
        assert run.tags == ["activation_std/fc", "eval/loss"] and run.path.endswith("/run")
