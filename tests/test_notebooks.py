"""Each notebook runs top to bottom in a kernel of its own, and what its text says holds."""

import json
import os
import re
import signal
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT

import hooklog

pytestmark = pytest.mark.slow

NOTEBOOKS = ROOT / "notebooks"
NAMES = ["1-one-line", "2-lightning", "3-sick-network", "4-which-gradient", "5-qk-norm"]


def load(name):
    return nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)


def boards():
    """Each TensorBoard that the kernel started leaves its pid and port in the kernel's own temporary folder."""
    return [json.loads(path.read_text()) for path in Path("scratch").glob(".tensorboard-info/*.info")]


@contextmanager
def executed(name):
    """Gives the notebook, and a function that evaluates an expression in its kernel."""
    notebook, scratch = load(name), Path("scratch").absolute()
    scratch.mkdir()
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "TMPDIR": str(scratch), "OMP_NUM_THREADS": "1"}
    environment["IPYTHONDIR"] = str(scratch)
    client = NotebookClient(notebook, timeout=300)

    def evaluate(expression):
        notebook.cells.append(nbformat.v4.new_code_cell(f"import json; print(json.dumps(({expression})))"))
        cell = client.execute_cell(notebook.cells[-1], len(notebook.cells) - 1)
        return json.loads("".join(output.text for output in cell.outputs))

    with client.setup_kernel(cwd=os.getcwd(), env=environment):
        try:
            for index, cell in enumerate(notebook.cells):
                client.execute_cell(cell, index)
            assert "HookLogWarning" not in nbformat.writes(notebook)
            assert pictures(notebook) == pictures(load(name))
            yield notebook, evaluate
        finally:
            for board in boards():
                with suppress(ProcessLookupError):
                    os.kill(board["pid"], signal.SIGTERM)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


def has_layers_tab(port):
    # A proxy in the environment must not be asked about loopback.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with opener.open(f"http://127.0.0.1:{port}/data/plugins_listing") as response:
            if json.load(response)["hooklog"]["enabled"]:
                return True
        time.sleep(0.2)
    return False


def test_every_notebook_is_tested_here():
    assert sorted(path.stem for path in NOTEBOOKS.glob("*.ipynb")) == NAMES


@pytest.mark.parametrize("name", NAMES)
def test_a_saved_notebook_is_small_and_reads_without_running(name):
    notebook = load(name)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert pictures(notebook) and len(nbformat.writes(notebook)) < 150_000
    for output in outputs(notebook):
        text = output.get("text") or output.data["text/plain"]
        assert not re.search(r"(^|\s)/\w+/", text), f"an absolute path in {text}"


def test_one_line():
    with executed("1-one-line") as (notebook, _):
        (board,) = boards()
        (frame,) = (output.data["text/html"] for output in outputs(notebook) if "text/html" in output.get("data", {}))
        assert "<iframe" in frame and f"port = {board['port']}" in frame
        assert has_layers_tab(board["port"])
    run = hooklog.read("runs")
    assert run.steps == list(range(0, 601, 50)) and not run.findings
    first, last = run.scalars("activation_std/fc1"), run.scalars("activation_std/head")
    assert last[0] < first[0] and last[600] > first[600]


def test_lightning():
    with executed("2-lightning") as (_, evaluate):
        clipped_to = evaluate("trainer.gradient_clip_val")
    run = hooklog.read("lightning_logs")
    assert run.steps[1:] == list(run.scalars("loss")) == list(range(9, 120, 10))
    assert list(run.scalars("val_activation_std/head")) == list(run.scalars("val_loss"))
    assert max(run.scalars("overview/grad_norm").values()) > 2 * clipped_to


def test_sick_network():
    with executed("3-sick-network") as (_, evaluate):
        kinds = evaluate("[[finding.kind for finding in run.findings] for run in (sigmoid, relu, healthy)]")
        scores = evaluate("sigmoid_accuracy, relu_accuracy, healthy_accuracy")
        dead = evaluate("list(relu.scalars('dead_units/act1').values())")
        worst, lowest = evaluate("bad_step.examples[:3], saved['losses'][21].item()")
    assert sorted(worst) == [7, 20, 50] and lowest < 0.1
    assert "vanishing_gradient" in kinds[0] and "dead_units" in kinds[1] and not kinds[2]
    assert scores[0] < 0.2 and scores[1] < 0.7 and scores[2] > 0.8
    assert dead[0] < 0.3 and dead[-1] > 0.7


def test_which_gradient():
    with executed("4-which-gradient") as (_, evaluate):
        compared = evaluate("compared.to_dict()")
        blocked, straight = evaluate("blocked.loc['1'].tolist(), straight.loc['1'].tolist()")
        in_place, copying = evaluate("[norms(run).to_numpy().tolist() for run in (in_place, copying)]")
        scaled, unscaled = evaluate("[run.scalars('activation_std/scores')[0] for run in runs.values()]")
        tags = evaluate("runs['scaled'].tags")
    assert len(compared["by hand"]) == 3 and compared["hooklog"] == pytest.approx(compared["by hand"], rel=1e-4)
    assert blocked[0] == 0 < blocked[1] and straight[0] == pytest.approx(straight[1]) == blocked[1]
    assert in_place == copying and in_place[1][0] / in_place[1][1] == pytest.approx(0.5**0.5, rel=0.1)
    assert unscaled / scaled == pytest.approx(32, rel=1e-3)
    assert "grad_output_norm/scores" in tags and "grad_output_norm/top_weight" not in tags


def test_qk_norm():
    with executed("5-qk-norm") as (_, evaluate):
        found = evaluate("[[[finding.kind, finding.layer] for finding in run.findings] for run in runs.values()]")
        logits = evaluate("[max(run.scalars('attention_max_logit/attn.0').values()) for run in runs.values()]")
        entropies = evaluate("[run.scalars('attention_entropy/attn.0')[300] for run in runs.values()]")
    assert found == [[["attention_collapse", "attn.0"]], []]
    assert logits[0] > 400 and logits[1] <= 4 and entropies[0] < 0.1 and entropies[1] > 0.5
