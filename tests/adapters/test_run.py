"""`hooklog run`, on scripts that do not mention hooklog."""

import copy
import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from support import EVERYTHING, TESTS, Logged, assert_same_figures, mlp, python_path, sgd, train, warns_once
from torch import nn

import hooklog
from hooklog.cli import main
from hooklog.core.steps import updates
from hooklog.launch.autowatch import MAX_SEARCHES, AutoWatch
from hooklog.launch.run import LaunchedRun

COMMAND = ["-m", "hooklog", "run"]
ENVIRONMENT = {**os.environ, "PYTHONPATH": python_path(TESTS), "OMP_NUM_THREADS": "1"}
PRELUDE = """
import torch
from torch import nn
torch.manual_seed(0)
def mlp():
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
"""


def write(path, *parts):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(map(textwrap.dedent, parts)))


def python(*arguments, check=False):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=ENVIRONMENT, timeout=400)
    assert not check or done.returncode == 0, done.stderr
    return done


REPORTS_ITS_SETTING = """
import atexit, pickle, sys
import neighbour
class Own: pass
print(__name__, __file__, __package__, sys.argv, sys.path, sorted(set(globals()) - {"__annotations__"}))
print([name for name in ("torch", "numpy") if name in sys.modules])
atexit.register(lambda: print(pickle.loads(pickle.dumps(Own())).__class__))
"""


@pytest.mark.parametrize("start", [["job/__main__.py"], ["job"], ["-m", "module"]])
def test_a_script_finds_itself_where_python_would_put_it(start):
    for path in ("job/__main__.py", "module.py"):
        write(path, REPORTS_ITS_SETTING)
    write("neighbour.py" if "-m" in start else "job/neighbour.py", "")
    arguments = [*start, "--every", "x y", "-m", "--", "--l", "-h", "--version"]
    plain, watched = python(*arguments, check=True), python(*COMMAND, "--every", "3", *arguments, check=True)
    assert watched.stdout == plain.stdout and "Own" in plain.stdout
    assert "found nothing to watch" in watched.stderr and not Path("runs").exists()


@pytest.mark.parametrize("ending", ["raise SystemExit(7)", "open('absent')", "raise KeyboardInterrupt", "1 +"])
def test_a_script_ends_as_it_would_under_python(ending):
    write("train.py", ending)
    plain, watched = python("train.py"), python(*COMMAND, "train.py")
    assert plain.returncode and (watched.returncode, watched.stderr) == (plain.returncode, plain.stderr)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a script"),
        (["absent.py"], "There is no script absent.py"),
        (["--config", "absent.yaml", "train.py"], "Cannot read the config file"),
        (["--log-dir", "train.py/run", "train.py"], "Cannot write to the folder"),
    ],
)
def test_a_bad_command_is_refused_before_the_script_starts(arguments, message, capsys):
    write("train.py", "raise AssertionError")
    assert main(["run", *arguments]) == 2 and message in capsys.readouterr().err


@pytest.mark.slow
def test_it_records_what_watch_would_and_leaves_training_unchanged():
    loop = """
        import copy, os, sys
        os.chdir("elsewhere")
        model = mlp()
        average = copy.deepcopy(model)
        optimizer = torch.optim.AdamW(model.parameters())
        if sys.argv[1:]:
            import hooklog
            hooklog.watch(model, "own", config="../all.yaml", every=1)
        for _ in range(6):
            optimizer.zero_grad()
            batch = torch.randn(8, 6)
            (model(batch) - average(batch).detach() - 1).square().mean().backward()
            optimizer.step()
        print([parameter.tolist() for parameter in model.parameters()], torch.rand(1).item())
    """
    write("elsewhere/empty", "")
    write("train.py", PRELUDE, loop)
    write("all.yaml", json.dumps({"record": EVERYTHING, "every": 100, "strict": True}))
    watched = python(*COMMAND, "--config", "all.yaml", "--every", "1", "--log-dir", "run", "train.py", check=True)
    own = python(*COMMAND, "train.py", "watch", check=True)
    assert watched.stdout == own.stdout == python("train.py").stdout
    assert watched.stderr.splitlines() == [
        "hooklog: watching Sequential (3 layers).",
        f"hooklog: no findings in 6 samples. Read the run with: hooklog report {Path('run').resolve()}",
    ]
    assert "watches its model itself" in own.stderr and not Path("elsewhere/runs").exists()
    assert Logged("run").steps() == [0, 1, 2, 3, 4, 5]
    assert_same_figures(Logged("run"), Logged("elsewhere/own"))


@pytest.mark.slow
def test_ctrl_c_keeps_what_was_recorded():
    loop = """
        import time
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            model(torch.randn(8, 6)).sum().backward()
            optimizer.step()
        print(flush=True)
        time.sleep(300)
    """
    write("train.py", "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)", PRELUDE, loop)
    command = [sys.executable, *COMMAND, "--every", "1", "train.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=ENVIRONMENT) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
    assert process.returncode == -signal.SIGINT and hooklog.read("runs").steps == [0, 1, 2]


@pytest.mark.slow
def test_under_torchrun_the_ranks_are_pooled_in_one_run():
    loop = """
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(mlp())
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(5):
            model(torch.randn(8, 6)).sum().backward()
            optimizer.step()
    """
    write("train.py", PRELUDE, loop)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = python(*launcher, *local, *COMMAND, "--every", "2", "train.py", check=True)
    (run,) = Path("runs").iterdir()
    assert {step: histogram.num for step, histogram in Logged(run)["activations/0"].items()} == dict.fromkeys(
        [0, 2, 4], 2 * 8 * 16
    )
    assert done.stderr.count("hooklog: watching") == done.stderr.count("hooklog report") == 1
    assert "HookLogWarning" not in done.stderr


@pytest.fixture
def auto(folder, monkeypatch):
    """What `hooklog run` sets up, in this process."""
    started = []

    def start(*optimizers, **options):
        config = hooklog.Config(**{"every": 1, "strict": True, "diagnose": False, **options})
        started.append(AutoWatch(LaunchedRun(config, folder)))
        for optimizer in optimizers:
            started[-1].add(optimizer)

    yield start
    for listener in started:
        updates.stop_listening(listener)


def written(folder):
    hooklog.lifetime.close_all()
    return Logged(folder)


def layers_of(*prefixes):
    return {f"{prefix}{index}" for prefix in prefixes for index in range(3)}


@pytest.mark.slow
def test_several_models_are_named_as_the_script_names_them():
    loop = """
        def main():
            generator, critic = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 6)), mlp()
            optimizers = [torch.optim.SGD(model.parameters()) for model in (generator, critic)]
            for _ in range(3):
                fake = generator(torch.randn(8, 2))
                critic.zero_grad()
                critic(fake.detach()).mean().backward()
                optimizers[1].step()
                generator.zero_grad()
                (-critic(fake).mean()).backward()
                print(generator[0].weight.grad.norm().item())
                optimizers[0].step()
        main()
    """
    write("train.py", PRELUDE, loop)
    done = python(*COMMAND, "--every", "1", "train.py", check=True)
    (run,) = Path("runs").iterdir()
    logged, norms = Logged(run), [float(line) for line in done.stdout.split()]
    assert logged.names("activations") == layers_of("generator.", "critic.") and "Warning" not in done.stderr
    assert logged["grad_norm/generator.0.weight"] == pytest.approx(dict(enumerate(norms)))


def test_two_optimizers_of_one_model_make_one_step(auto, folder, tmp_path):
    def fit(model, optimizers):
        torch.manual_seed(1)
        for _ in range(4):
            model.zero_grad()
            model(torch.randn(8, 6)).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()

    model = mlp(6, 16, 3)
    twin = copy.deepcopy(model)
    with hooklog.watch(twin, tmp_path / "own", every=1, record=EVERYTHING, diagnose=False):
        fit(twin, [sgd(twin[0]), sgd(twin[2])])
    optimizers = [sgd(model[0]), sgd(model[2])]
    auto(*optimizers, record=EVERYTHING)
    fit(model, optimizers)
    assert_same_figures(written(folder), Logged(tmp_path / "own"))


class Holder(nn.Module):
    def __init__(self, **modules):
        super().__init__()
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, batch):
        return sum(module(batch) for module in self.children())


def frozen(*widths):
    return mlp(*widths).requires_grad_(False)


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        (lambda: {"slow": frozen(6, 16, 3)}, [""]),
        (lambda: {"teacher": frozen(6, 40, 3)}, [""]),
        (lambda: {"trunk": frozen(6, 40, 3)}, ["net.", "trunk."]),
        (lambda: {"head": mlp(6, 5, 3), "net_target": frozen(6, 16, 3)}, ["net.", "head."]),
    ],
    ids=["a copy", "a teacher", "a frozen trunk", "a target network"],
)
def test_copies_inside_a_model_are_left_alone_and_frozen_parts_are_not(auto, folder, others, expected):
    model = Holder(net=mlp(6, 16, 3), **others())
    auto()
    train(model, 3)
    assert written(folder).names("activations") == layers_of(*expected)


def test_a_model_is_watched_once_however_many_modules_hold_it(auto, folder):
    model = mlp(6, 16, 3)
    holders = [Holder(model=model), nn.DataParallel(model), Holder(first=model[0])]
    auto()
    train(holders[0], 3)
    assert written(folder).names("activations") == layers_of("")


@pytest.mark.slow
def test_later_models_get_prefixes_of_their_own_up_to_a_limit(auto, folder):
    auto()
    with warns_once(f"first {MAX_SEARCHES} optimizers"):
        for _ in range(MAX_SEARCHES + 2):
            train(nn.Linear(6, 1), 2)
    names = written(folder).names("activations")
    assert {"model", "Linear.model", "Linear_2.model"} <= names and len(names) == MAX_SEARCHES


def test_a_filter_that_matches_nothing_raises_for_one_model_and_warns_among_several(auto, folder):
    auto(include="type:Tanh")
    with pytest.raises(hooklog.ConfigError, match="matches no layer"):
        train(mlp(), 1)
    with warns_once("Sequential is not watched"):
        train(mlp(), 2)
    train(mlp(6, 4, 3, activation=nn.Tanh), 2)
    assert written(folder).names("activations") == {"Sequential_2.1"}


def test_a_first_step_that_overflows_still_starts_the_watch(auto, folder):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = sgd(model)
    auto(optimizer, every=100)
    for factor in (float("inf"), 1, 1):
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(8, 6)).mean() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert written(folder)["grad_norm/4.bias"] == pytest.approx({1: 3**-0.5})


@pytest.mark.slow
def test_a_lightning_script_keeps_its_own_axis_when_it_resumes():
    loop = """
        import sys, pytorch_lightning as pl
        class Module(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = mlp()
            def training_step(self, batch):
                return self.net(batch).square().mean()
            def validation_step(self, batch):
                self.net(batch[:1])
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())
        data = torch.utils.data.DataLoader(torch.randn(32, 6), 4)
        trainer = pl.Trainer(max_epochs=len(sys.argv), accumulate_grad_batches=2, val_check_interval=2, logger=False)
        trainer.fit(Module(), data, data, ckpt_path=(sys.argv[1:] or [None])[0])
        trainer.save_checkpoint("last.ckpt")
    """
    write("train.py", PRELUDE, loop)
    for resume in ([], ["last.ckpt"]):
        done = python(*COMMAND, "--every", "2", "--log-dir", "run", "train.py", *resume, check=True)
        assert "HookLogWarning" not in done.stderr
    counts = {step: histogram.num for step, histogram in Logged("run")["activations/net.0"].items()}
    assert counts == dict.fromkeys([0, 2, 4, 6], 8 * 16)


@pytest.mark.slow
def test_a_transformers_script_keeps_its_own_axis():
    loop = """
        import json, torch, transformers as hf
        model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2))
        data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (32, 8))]
        arguments = hf.TrainingArguments("out", max_steps=4, logging_steps=1, report_to="none", use_cpu=True)
        trainer = hf.Trainer(model, arguments, train_dataset=data)
        trainer.train()
        json.dump(trainer.state.log_history, open("history.json", "w"))
    """
    write("train.py", loop)
    python(*COMMAND, "--every", "1", "--log-dir", "run", "train.py", check=True)
    history = json.loads(Path("history.json").read_text())
    norms = {entry["step"]: entry["grad_norm"] for entry in history[:4]}
    assert Logged("run")["overview/grad_norm"] == pytest.approx(norms, rel=1e-4) and list(norms) == [1, 2, 3, 4]
