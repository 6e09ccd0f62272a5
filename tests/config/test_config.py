"""A bad setting raises at once and names its cause. A file as people type it means what a clean one does."""

import copy
import dataclasses
import pickle
import re
from collections import UserList
from pathlib import Path

import numpy as np
import pytest
import yaml
from support import Logged, has_hooks, mlp, train
from torch import nn

import hooklog
from hooklog import Config, ConfigError
from hooklog.config import Options, resolve
from hooklog.config.sources import MAX_FILE_BYTES

CLEAN = 'every: 20\nbudget: 0.01\ninclude: ["0"]\nrecord: [weights]\nstrict: true\n'
MEANT = Config(every=20, budget=0.01, include=["0"], record=["weights"], strict=True)


def saved(content):
    Path("hooklog.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return "hooklog.yaml"


def loaded(content, **options):
    return resolve(saved(content), options)


def refusal(*arguments, model=None, **options):
    """The message of a `watch` that has left no hook and no folder behind."""
    model, call = model or mlp(), nn.Module.__call__
    with pytest.raises(ConfigError) as caught:
        hooklog.watch(model, *arguments, **options)
    assert nn.Module.__call__ is call
    assert not Path("runs").exists()
    return str(caught.value)


def test_an_accepted_watch_leaves_what_a_refusal_must_not():
    model, call = mlp(), nn.Module.__call__
    hooklog.watch(model)
    assert nn.Module.__call__ is not call and Path("runs").exists()


# Options.


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("evry", "every"), ("Every", "every"), ("histogram_value", "histogram_values"), ("optimiser", "optimizer")],
)
def test_an_unknown_option_is_answered_with_the_nearest_name(typed, meant):
    assert refusal(**{typed: 1}).startswith(f"Unknown option {typed!r}. Did you mean {meant!r}?")


def test_an_unknown_option_is_refused_wherever_it_is_given():
    assert "Did you mean 'bins'?" in refusal(config={"bin": 8})
    assert "Unknown option '3'. The choices are: every, start," in refusal(config={3: 8})
    with pytest.raises(ConfigError, match="Did you mean 'bins'"):
        Config(bin=8)


@pytest.mark.parametrize(
    ("option", "value", "wanted"),
    [
        *(("every", value, "every must be a whole number from 1 up") for value in (0, -1, 2.5, True, None, "often")),
        *(("every", value, "a whole number") for value in (float("inf"), float("nan"), 10**400, [10], "5000%")),
        ("start", -1, "start must be a whole number from 0 up, not -1."),
        ("min_seconds", -1, "seconds from 0 up"),
        ("min_seconds", "5%", "seconds from 0 up"),
        *(("budget", value, "a share above 0 and at most 1") for value in (0, 5, "200%", "0,01", float("nan"))),
        ("include", 1.5, "a name glob"),
        ("include", [""], "a name glob"),
        ("include", nn.ReLU(), "a module class"),
        ("exclude", "re:(", "exclude: 're:(' is not a regular expression"),
        ("exclude", "re:a{99999999999}", "is not a regular expression"),
        ("include", ["0"] * 20_001, "more than 20,000 filters"),
        ("record", "gradient", "Did you mean 'gradients'?"),
        ("record", [], "one or more of activations"),
        ("record", None, "one or more of activations"),
        ("histogram_values", 1, "a whole number from 2"),
        ("bins", 5000, "from 2 to 4,096"),
        ("tails", "folded", "Did you mean 'fold'?"),
        ("prefix", 3, "text such as 'gen'"),
        ("prefix", "a\nb", "text such as 'gen'"),
        ("diagnose", 0.9, "true, false or a mapping of thresholds"),
        ("diagnose", {"dead_unit": 0.9}, "Did you mean 'dead_units'?"),
        ("diagnose", {"dead_units": 90}, "diagnose.dead_units must be a share"),
        ("flight_recorder", True, "a whole number from 0"),
        ("enabled", "maybe", "true or false"),
        ("strict", None, "true or false"),
        ("config", 3, "a hooklog.Config, a mapping or the path of a YAML file"),
        ("step", -1, "step must be a whole number"),
        ("optimizer", "adam", "an optimizer or a list of them"),
        ("scaler", 1024.0, "a torch.amp.GradScaler"),
        ("writer", 3, "a SummaryWriter, a folder or a URL"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_value_is_answered_with_the_right_form(option, value, wanted):
    assert wanted in refusal(**{option: value})


def test_values_from_other_libraries_mean_the_same():
    given = Config(every=np.int64(20), budget=np.float64(0.01), include=UserList([0]), record={"weights"}, strict="yes")
    assert given == MEANT and type(given.every) is int


@pytest.mark.parametrize("option", ["include", "exclude"])
@pytest.mark.parametrize("pattern", ["encoder.fx", "*.*.fc", "type:Conv2d", "re:^fc", nn.Conv2d, lambda *_: False])
def test_a_filter_that_matches_no_layer_is_answered_with_real_names(option, pattern):
    model = nn.ModuleDict({"encoder": nn.ModuleDict({"fc": nn.Linear(2, 2)}), "head": nn.Linear(2, 2)})
    message = refusal(model=model, **{option: ["head", pattern]})
    assert message.startswith(f"{option}=") and "matches no layer" in message
    assert all(name in message for name in ("encoder.fc", "head", "Linear"))


def test_filters_that_cancel_each_other_are_refused():
    assert "leave nothing to record" in refusal(include="0", exclude="type:Linear")


@pytest.mark.slow
def test_more_than_20_000_layers_are_refused_until_a_filter_narrows_them(folder):
    model = nn.ModuleList(nn.Identity() for _ in range(20_001))
    assert "20,001 layers are selected, and the limit is 20,000" in refusal(model=model)
    assert len(hooklog.watch(model, folder, exclude="0", start=1).layers) == 20_000


def test_a_folder_that_cannot_be_written_is_refused():
    Path("file").touch()
    assert refusal("file/run").startswith("Cannot write to the folder file/run")


def test_a_default_folder_that_cannot_be_made_is_refused():
    Path("runs").touch()
    model = mlp()
    with pytest.raises(ConfigError, match="Cannot create the folder runs"):
        hooklog.watch(model)
    assert not has_hooks(model)


def test_a_refused_watch_leaves_the_earlier_one_running(folder):
    model = mlp()
    with hooklog.watch(model, folder, every=1):
        with pytest.raises(ConfigError):
            hooklog.watch(model, folder, include="missing")
        train(model, 2)
    assert Logged(folder).steps() == [0, 1]


# Config.


@pytest.mark.parametrize("kind", ["object", "mapping", "text path", "Path"])
def test_options_beside_a_config_win(kind, folder):
    path = saved("every: 5\ninclude: 0\n")
    mapping = {"every": 5, "include": "0"}
    config = {"object": Config(**mapping), "mapping": mapping, "text path": path, "Path": Path(path)}[kind]
    model = mlp()
    with hooklog.watch(model, folder, config=config, every=2):
        train(model, 6)
    assert Logged(folder).steps() == [0, 2, 4]
    assert Logged(folder).names("activations") == {"0"}


@pytest.mark.parametrize(
    "duplicate",
    [lambda config: pickle.loads(pickle.dumps(config)), copy.deepcopy, lambda config: resolve(config, {"bins": 64})],
)
def test_a_copy_still_knows_whether_every_was_chosen(duplicate):
    for config, is_default in ((Config(include=nn.ReLU), True), (Config(every=50, diagnose={"patience": 3}), False)):
        assert duplicate(config) == config
        assert duplicate(config).every_is_default is is_default


def test_a_file_chooses_every_only_by_naming_it():
    assert loaded("bins: 8").every_is_default
    assert not loaded("every: 50").every_is_default


def test_the_keyword_arguments_are_the_fields_of_config():
    assert list(Options.__annotations__) == [field.name for field in dataclasses.fields(Config)]


# Files.

TYPED = {
    "clean": CLEAN,
    "BOM": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "Windows-1252": f"# café\n{CLEAN}".encode("cp1252"),
    "exponent": CLEAN.replace("0.01", "1e-2"),
    "percentage": CLEAN.replace("0.01", "1%"),
    "whole float": CLEAN.replace("20", "20.0"),
    "leading zero": CLEAN.replace("20", "020"),
    "quoted number": CLEAN.replace("20", '"20"'),
    "capitals": CLEAN.title(),
    "yes": CLEAN.replace("true", "yes"),
    "one string for a list": CLEAN.replace("[", "").replace("]", ""),
    "block list under tabs": CLEAN.replace(" [", "\n\t- ").replace("]", ""),
    "curly quotes": CLEAN.replace('"0"', "“0”"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "document marks": f"---\n{CLEAN}---\n",
    "pasted with its Markdown fence": f"```yaml\r\n{CLEAN}```\r\n",
    "blank and None": f"{CLEAN}exclude:\nmin-seconds: None\nprefix:\n",
    "alias": f"{CLEAN}start: &zero 0\nflight_recorder: *zero\n",
    "JSON": '{"every":20,"budget":1e-2,"include":[0],"record":"weights","strict":true}',
}


@pytest.mark.parametrize("form", TYPED)
def test_a_file_as_people_type_it_means_the_same(form):
    assert loaded(TYPED[form]) == MEANT


@pytest.mark.parametrize("content", ["", "\ufeff", "\r\n \r\n", "# nothing yet\n", "---\n", "{}", "null"])
def test_an_empty_file_gives_the_defaults(content):
    assert loaded(content) == Config()


def test_layer_names_that_look_like_other_things_stay_names():
    assert loaded("include: [1.10, 010, on, 1e3]").include == ("1.10", "010", "on", "1e3")


def test_thresholds_are_read_from_a_file():
    thresholds = loaded("diagnose:\n  Dead-Units: 90%\n  vanishing_gradient: 1e6\n").thresholds
    assert (thresholds.dead_units, thresholds.vanishing_gradient) == (0.9, 1e6)


def test_a_path_may_start_at_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert resolve(f"~/{saved(CLEAN)}", {}) == MEANT


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ("# note\r\nbins: 8\r\nevry: 5\r\n", 3, "Did you mean 'every'?"),
        ("bins: 8\ntrainer:\n  callbacks: [a]\n", 2, "Unknown option 'trainer'"),
        ("bins: 8\nevery: 0\n", 2, "every must be a whole number"),
        ("bins: 8\nevery:\n", 2, "every has no value"),
        ("```yaml\nbins: 8\ntails:\n```\n", 3, "tails has no value"),
        ("every: 5\nbins: 8\nEvery: 6\n", 3, "every is set twice"),
        ("record:\n  - weights\n  - update\n", 3, "Did you mean 'updates'?"),
        ("diagnose:\n  patience: 3\n  saturatoin: 0.5\n", 3, "Did you mean 'saturation'?"),
        ("include:\n  - a\n  - type: Linear\n", 3, "'type:Linear', with no space"),
        ("include:\n  type: Linear\n", 2, "'type:Linear' (no space)"),
        ("bins: 8\ninclude: *.attn\n", 2, "in quotes"),
        ('bins: 8\ninclude: "re:h\\.\\d"\n', 2, "in single quotes"),
        ("bins: 8\nrecord: [weights\n\nevery: 5\n", 4, "It begins on line 2"),
        ("every:5\nbins: 8\n", 1, "a colon and a space"),
        ("bins: 8\nevery = 5\nstart: 1\n", 2, "a colon and a space"),
        ("bins: 8\nevery 5", 2, "a colon and a space"),
        ("# note\n- every: 5\n", 2, "a line such as 'every: 50'"),
        ("every: 5\n  bins: 8\n", 2, "not valid YAML"),
        ("every: 5\n---\nbins: 8\n", 3, "a second document"),
        ("bins: 8\nevery: \x005\n", 2, "Save the file as UTF-8"),
        (CLEAN.encode("utf-16-le"), 1, "Save the file as UTF-8"),
    ],
)
def test_a_fault_in_a_file_is_named_with_its_line(content, line, cause):
    message = refusal(config=saved(content))
    assert message.startswith(f"hooklog.yaml, line {line}: ") and cause in message


def test_what_is_no_config_file_is_refused():
    assert "Cannot read the config file missing.yaml: No such file" in refusal(config="missing.yaml")
    assert "Cannot read the config file ." in refusal(config=".")
    assert "hooklog.yaml is not text" in refusal(config=saved(b"\x81\x8d\xff"))


CALL = "!!python/object/apply:os.mkdir [ran]"


@pytest.mark.parametrize("place", ["{}", "prefix: {}", "include:\n  - {}", "diagnose:\n  patience: {}", "? {}\n: 1"])
def test_python_tags_are_refused_and_never_run(place):
    assert "python/object/apply:os.mkdir is not allowed" in refusal(config=saved(place.format(CALL)))
    assert not Path("ran").exists()
    yaml.unsafe_load(place.format(CALL))
    assert Path("ran").exists(), "the control: a trusting loader runs it"


def test_a_tag_on_a_blank_value_is_refused_too():
    assert "is not allowed" in refusal(config=saved("include: !!python/name:os.getcwd"))


def test_an_oversized_file_is_refused_unparsed():
    padded = CLEAN.ljust(MAX_FILE_BYTES, "#")
    assert loaded(padded) == MEANT
    assert "is larger than 256 kB" in refusal(config=saved(padded + "#"))


def _laughs(levels, width):
    rows = (f"  - &n{level + 1} [{', '.join([f'*n{level}'] * width)}]" for level in range(levels))
    return "include:\n  - &n0 [a]\n" + "\n".join(rows)


BOMBS = {
    "open brackets": ("include: " + "[" * 200_000, "nested too deeply"),
    "closed brackets": ("include: " + "[" * 100_000 + "]" * 100_000, "nested too deeply"),
    "dashes": ("- " * 100_000, "nested too deeply"),
    "indents": ("".join(" " * depth + "a:\n" for depth in range(600)), "nested too deeply"),
    "wide aliases": (_laughs(30, 9), "more than 100 aliases"),
    "deep aliases": (_laughs(50, 2), "expected a plain value"),
    "one long text, many times": (f"include: [&a {'a' * 100_000}{',*a' * 19_000}]", "more than 100 aliases"),
    "a list inside itself": ("include: &a [*a]", "expected a plain value"),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_file_that_stands_for_a_huge_one_is_refused_after_little_work(bomb, monkeypatch):
    content, cause = BOMBS[bomb]
    composed, compose = [], yaml.BaseLoader.compose_node
    monkeypatch.setattr(yaml.BaseLoader, "compose_node", lambda *arguments: composed.append(1) or compose(*arguments))
    assert re.fullmatch(rf"hooklog.yaml, line \d+: {cause}.{{,80}}", refusal(config=saved(content)))
    assert 0 < len(composed) < 200
