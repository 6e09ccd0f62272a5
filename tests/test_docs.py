"""The README and docs/: their examples run, their links lead somewhere, and their tables are complete."""

import ast
import dataclasses
import json
import re
import textwrap
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import yaml
from support import ROOT, mlp, sgd, train
from torch.utils.data import DataLoader, TensorDataset

import hooklog
from hooklog.config import resolve
from hooklog.lightning import HookLogCallback
from hooklog.schema import metrics

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def text_of(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix != ".ipynb":
        return text
    return "\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown")


def blocks(page, language):
    """Each is padded to its own line, so that an error points into the page."""
    text = text_of(page)
    found = (match for match in FENCED.finditer(text) if match[1] == language)
    return ["\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2]) for match in found]


def each(paths):
    return pytest.mark.parametrize("page", paths, ids=lambda path: path.name)


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return sgd(self)


def what_the_reader_has():
    """The names that an example may use without defining them, and an earlier run in runs/exp1."""
    earlier = mlp()
    with hooklog.watch(earlier, "runs/exp1", every=1):
        train(earlier, 3)
    model = Classifier()
    return {
        "torch": torch,
        "hooklog": hooklog,
        "model": model,
        "optimizer": sgd(model),
        "loader": DataLoader(TensorDataset(torch.randn(32, 6), torch.randint(3, (32,))), batch_size=8),
        "loss_fn": torch.nn.functional.cross_entropy,
    }


@each([page for page in PAGES if blocks(page, "python")])
def test_examples_run(page):
    namespace = {"__name__": "__main__", **what_the_reader_has()}
    for code in blocks(page, "python"):
        exec(compile(code, str(page), "exec"), namespace)


@each([page for page in PAGES if blocks(page, "yaml")])
def test_config_examples_load(page):
    for block in blocks(page, "yaml"):
        content = yaml.safe_load(block)
        if "trainer" in content:
            for callback in content["trainer"]["callbacks"]:
                assert callback["class_path"] == "hooklog.lightning.HookLogCallback"
                HookLogCallback(**callback.get("init_args", {}))
        else:
            Path(page.name).write_text(block, encoding="utf-8")
            assert resolve(page.name, {}) == hooklog.Config(**content)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each(PAGES + NOTEBOOKS)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", FENCED.sub("", text_of(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_nothing_installs_hooklog_by_its_bare_name():
    """It is not on PyPI, where the name could be anyone's."""
    by_name = re.compile(r"""pip3? install (-\S+ )*["']?hooklog(?![\w/-]|(\[[\w,]+\])? *@)""")
    assert by_name.search(" ".join(["pip", "install", '"hooklog[demo]"']))
    files = [*PAGES, *NOTEBOOKS, *ROOT.glob("configs/*"), *ROOT.glob("hooklog/**/*.py")]
    assert not [path for path in files if by_name.search(text_of(path))]


def test_the_architecture_names_only_files_that_exist():
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", text_of(ROOT / "docs/architecture.md")))
    assert len(named) > 40
    assert not [name for name in named if not (ROOT / "hooklog" / name).exists() and not (ROOT / name).exists()]


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.+?\]\((docs/.+?)\) \|", text_of(ROOT / "README.md"), re.M)
    assert sorted(ROOT / page for page in listed) == PAGES[1:]


def test_the_table_of_options_has_each_one_with_its_default():
    section = text_of(ROOT / "docs/options.md").partition("\n## Options\n")[2].partition("\n## ")[0]
    rows = {name: ast.literal_eval(value) for name, value in re.findall(r"^\| `(\w+)` \| `(.+?)` \|", section, re.M)}
    assert list(rows) == [field.name for field in dataclasses.fields(hooklog.Config)]
    assert hooklog.Config(**rows) == hooklog.Config()


def test_the_table_of_tags_has_each_metric_under_its_record_row():
    listed, record = [], None
    section = text_of(ROOT / "docs/tags.md").partition("\n## Tags\n")[2].partition("\n#")[0]
    for row, tag, kind in re.findall(r"^\|([^|]*)\| `(\w+/\w+)` \| (\w+) \|", section, re.M):
        record = row.strip(" `") or record
        listed.append((record, tag, kind))
    spelling = {"layer": "{}/L", "parameter": "{}/P", "model": "overview/{}"}
    assert sorted(listed) == sorted(
        (
            row.record or "any",
            spelling[row.subject].format(row.name),
            "histogram" if row.kind == "histogram" else "scalar",
        )
        for row in metrics.TABLE
    )
