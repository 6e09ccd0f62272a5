"""`hooklog demo`, through the command's own entry point."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import urllib.parse
import urllib.request

import pytest

import hooklog
from hooklog.cli import main

pytestmark = pytest.mark.slow

PLANTED = {
    "nonfinite": "conv2",
    "dead_units": "relu2",
    "saturation": "tanh",
    "vanishing_gradient": "conv3",
    "exploding_gradient": "conv3",
    "exploding_activation": "conv2",
    "no_gradient": "conv1",
    "not_updated": "head",
}

in_both_loops = pytest.mark.parametrize("loop", [[], ["--lightning"]], ids=["plain", "lightning"])


@in_both_loops
def test_the_healthy_demo_learns_and_prints_how_to_open_its_run(capsys, loop):
    assert main(["demo", "--steps", "200", *loop]) == 0
    printed = capsys.readouterr()
    (folder,) = shlex.split(re.search("tensorboard --logdir (.+)", printed.out)[1])
    run = hooklog.read(folder)
    losses = run.scalars("loss")
    assert "No findings" in printed.out
    assert not run.findings
    assert "200/200" in printed.out + printed.err
    assert losses[max(losses)] < losses[min(losses)] / 4
    assert len(losses) == 20
    assert losses.keys() <= run.histograms("activations/conv1").keys()


@in_both_loops
@pytest.mark.parametrize(("kind", "layer"), PLANTED.items())
def test_each_fault_gives_its_finding_alone(folder, capsys, loop, kind, layer):
    assert main(["demo", "--fault", kind, "--steps", "40", "--log-dir", folder, *loop]) == 0
    (finding,) = hooklog.read(folder).findings
    assert (finding.kind, finding.layer) == (kind, layer)
    assert 20 <= finding.step <= 22
    assert str(finding) in capsys.readouterr().out


@pytest.mark.parametrize(
    ("hidden", "flags", "advice"),
    [
        (["sklearn"], [], 'pip install scikit-learn (or, in a clone: pip install ".[demo]")'),
        (["pytorch_lightning", "lightning"], ["--lightning"], "pip install pytorch-lightning"),
    ],
)
def test_a_missing_package_is_named(monkeypatch, capsys, hidden, flags, advice):
    for package in hidden:
        monkeypatch.setitem(sys.modules, package, None)
    assert main(["demo", *flags]) == 2
    assert advice in capsys.readouterr().err
    assert not os.path.exists("runs")


def test_the_demo_runs_with_only_the_lightning_package(folder):
    program = "import sys; sys.modules['pytorch_lightning'] = None; from hooklog.cli import main; sys.exit(main())"
    subprocess.run(
        [sys.executable, "-c", program, "demo", "--lightning", "--steps", "3", "--log-dir", folder],
        check=True,
        capture_output=True,
    )
    assert list(hooklog.read(folder).steps) == [0, 1, 2]


def test_serve_opens_the_layers_tab_on_loopback_and_ends_with_the_command(folder):
    command = [sys.executable, "-m", "hooklog", "demo", "--serve", "--port", "0", "--steps", "3", "--log-dir", folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env={**os.environ, "BROWSER": "true"}) as demo:
        try:
            address = next(found[0] for line in demo.stdout if (found := re.search(r"http://\S+", line)))
            parts = urllib.parse.urlsplit(address)
            assert (parts.hostname, parts.fragment) == ("127.0.0.1", "hooklog")
            # A proxy in the environment must not be asked about loopback.
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(f"http://{parts.netloc}/data/plugins_listing") as response:
                assert "hooklog" in json.load(response)
        finally:
            demo.terminate()
    assert demo.returncode == 0
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((parts.hostname, parts.port))


def test_serve_on_a_port_in_use_says_so(folder, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert main(["demo", "--serve", "--port", port, "--steps", "1", "--log-dir", folder]) == 2
    assert re.search(f"TensorBoard stopped: .*{port}", capsys.readouterr().err)
