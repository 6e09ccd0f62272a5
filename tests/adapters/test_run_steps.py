"""Where `hooklog run` begins, how it numbers steps, and what it says at the end."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import TESTS, Logged, assert_same_figures, run_python
from test_run import ENVIRONMENT, PRELUDE, python, write

import hooklog

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def launcher():
    command = [sys.executable, TESTS / "scripts" / "launches.py", "hooklog.lightning", "transformers.trainer"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT
    ) as process:
        yield process


@pytest.fixture
def run(launcher):
    def launch(script, *flags, arguments=(), status=0, log_dir="run"):
        """What it wrote to stderr."""
        write("train.py", PRELUDE, *([script] if isinstance(script, str) else script))
        command = ["run", *(["--log-dir", log_dir] if log_dir else []), *flags, "train.py", *arguments]
        print(json.dumps([str(Path.cwd()), command]), file=launcher.stdin, flush=True)
        code, said = int(launcher.stdout.readline()), Path("stderr").read_text()
        assert code == status, said
        return said

    return launch


def losses(prefix=""):
    return Logged("run")[f"overview/{prefix}loss"]


ACTOR_AND_CRITIC = """
    for _ in range(3):
        for name, loss in (("critic", 40), ("actor", 1)):
            y = model[name](torch.randn(8, 6)).mean()
            optimizers[name].zero_grad()
            (y - y.detach() + loss).backward()
            optimizers[name].step()
"""
PARTS = """
    parts = {"actor": mlp(), "critic": mlp()}
"""
MODEL = """
    model = nn.ModuleDict(parts)
"""
OPTIMIZERS = """
    optimizers = {name: torch.optim.SGD(part.parameters(), 0.01) for name, part in parts.items()}
"""


def test_the_first_step_has_the_losses_and_layers_of_all_its_optimizers(run):
    assert "Warning" not in run([PARTS, MODEL, OPTIMIZERS, ACTOR_AND_CRITIC])
    assert losses() == {0: 41, 1: 41, 2: 41} and Logged("run").steps() == [0]
    assert {"actor.0.weight", "critic.0.weight"} <= Logged("run").names("grad_norm")


def test_a_model_put_together_after_its_optimizers_has_no_part_of_a_first_step(run):
    assert "Warning" not in run([PARTS, OPTIMIZERS, MODEL, ACTOR_AND_CRITIC])
    assert losses() == {1: 41, 2: 41} and Logged("run").steps() == [1]


def test_a_first_step_that_accumulates_inside_a_compiled_function(run):
    script = """
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters())
        loss_of = torch.compile(lambda batch: model(batch).square().mean(), backend="aot_eager", fullgraph=True)
        for _ in range(3):
            loss_of(torch.randn(8, 6)).backward()
        optimizer.step()
    """
    assert "Warning" not in run(script)
    assert {step: one.num for step, one in Logged("run")["activations/0"].items()} == {0: 3 * 8 * 16}


def test_an_optimizer_that_never_steps_leaves_no_run(run):
    script = """
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters())
        model(torch.randn(8, 6)).sum().backward()
    """
    assert "found nothing to watch" in run(script, log_dir=None) and not Path("runs").exists()


def test_a_watcher_that_the_script_puts_on_a_part_is_the_only_one(run):
    script = """
        import hooklog
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters())
        hooklog.watch(model[2], "own")
        model(torch.randn(8, 6)).sum().backward()
        optimizer.step()
    """
    assert "watches its model itself" in run(script, log_dir=None)
    assert Logged("own").steps() == [0] and not Path("runs").exists()


RESUMABLE = """
    import os, sys
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
    kind, way = sys.argv[1:]
    model = mlp()
    optimizer = getattr(torch.optim, kind)(model.parameters(), lr=1e-3)
    if way == "distributed":
        get_optimizer_state_dict(model, optimizer)
    if os.path.exists("saved.pt"):
        saved = torch.load("saved.pt", weights_only=False)
        if way == "pickle":
            model, optimizer = saved
        elif way == "distributed":
            set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(*saved))
        else:
            optimizer.load_state_dict(saved[1].state_dict())
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.randn(8, 6)).square().mean().backward()
        optimizer.step()
    torch.save((model, optimizer), "saved.pt")
"""


@pytest.mark.parametrize("way", ["state_dict", "pickle"])
def test_a_script_resumes_from_its_restored_optimizers_count(run, way):
    said = [run(RESUMABLE, "--every", "4", arguments=["AdamW", way]) for _ in range(2)]
    assert "Warning" not in said[1] and "from step 5" in said[1]
    assert list(losses()) == list(range(10)) and hooklog.read("run").steps == [0, 4, 5, 8]


def test_the_update_that_a_distributed_checkpoint_makes_is_no_step(run):
    said = [run(RESUMABLE, "--every", "4", arguments=["AdamW", "distributed"]) for _ in range(2)]
    # AdamW itself counts that update.
    assert list(losses()) == [0, 1, 2, 3, 4, 6, 7, 8, 9, 10] and hooklog.read("run").steps == [0, 4, 6, 8]
    assert "HookLogWarning" not in "".join(said)


def test_an_optimizer_with_no_count_needs_the_flag_and_the_warning_says_so(run):
    run(RESUMABLE, arguments=["SGD", "state_dict"])
    assert "Warning" not in run(RESUMABLE, "--first-step", "5", arguments=["SGD", "state_dict"])
    assert list(hooklog.read("run").scalars("overview/loss")) == list(range(10))
    said = run(RESUMABLE, arguments=["SGD", "state_dict"])
    assert said.count("already holds steps") == 1 and "--first-step N" in said and "step=" not in said


def test_the_flag_wins_over_the_optimizers_count(run):
    run(RESUMABLE, arguments=["AdamW", "state_dict"], log_dir="earlier")
    run(RESUMABLE, "--first-step", "0", arguments=["AdamW", "state_dict"])
    assert list(losses()) == list(range(5))


def test_the_last_line_names_the_findings_and_the_run_even_after_an_exception(run):
    script = """
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters())
        nn.init.constant_(model[2].bias, float("nan"))
        model(torch.randn(8, 6)).sum().backward()
        optimizer.step()
        raise ValueError
    """
    after_the_traceback = run(script, status=1, log_dir="my run").partition("\nValueError\n")[2]
    last = [line for line in after_the_traceback.splitlines() if line.startswith("hooklog")][-1]
    folder = Path("my run").resolve()
    assert (
        last
        == f"hooklog: 1 finding in 1 sample: nonfinite in 2 at step 0. Read the run with: hooklog report '{folder}'"
    )


def test_models_that_several_threads_train_each_get_all_their_steps(run):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        def trial(loss):
            model = mlp()
            optimizer = torch.optim.SGD(model.parameters())
            for _ in range(20):
                optimizer.zero_grad()
                y = model(torch.randn(8, 6)).mean()
                (y - y.detach() + loss).backward()
                optimizer.step()
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(trial, range(6)))
    """
    assert "Warning" not in run(script)
    curves = [points for tag, points in Logged("run").values.items() if tag.startswith("overview/") and "loss" in tag]
    assert sorted(curves, key=lambda points: points[0]) == [dict.fromkeys(range(20), loss) for loss in range(6)]


def test_the_search_for_models_keeps_hold_of_nothing(run):
    """accelerate's `prepare` makes an optimizer inside `tuple(generator)`, which fails if the tuple is referred to."""
    script = """
        import gc, weakref
        gc.disable()
        model, bystander = mlp(), torch.zeros(1)
        (optimizer,) = tuple(torch.optim.SGD(one.parameters()) for one in [model])
        for _ in range(2):
            model(torch.randn(8, 6)).mean().backward()
            optimizer.step()
        bystander = weakref.ref(bystander)
        assert bystander() is None
    """
    assert "Warning" not in run(script) and list(losses()) == [0, 1]


LIGHTNING = """
    import sys, lightning.pytorch as pl
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.lr, self.batch_size = mlp(), 0.01, 4
        def training_step(self, batch):
            return self.net(batch).square().mean()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)
        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.linspace(-1, 1, 288).view(48, 6), self.batch_size)
    def trainer_of(*callbacks, **options):
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
        return pl.Trainer(callbacks=list(callbacks), log_every_n_steps=5, **{"max_epochs": 1, **quiet, **options})
    model = Module()
"""


def test_a_lightning_script_is_recorded_as_by_the_callback_and_keeps_no_trace_of_it(run):
    script = """
        from hooklog.lightning import HookLogCallback
        trainer = trainer_of(*[HookLogCallback(log_dir="own") for _ in sys.argv[1:]])
        before = list(trainer.callbacks)
        trainer.fit(model)
        assert trainer.callbacks == before
        assert sys.argv[1:] or "HookLog" not in str(torch.load(trainer.checkpoint_callback.best_model_path))
    """
    assert "HookLogWarning" not in run([LIGHTNING, script])
    assert "watches its model itself" in run([LIGHTNING, script], arguments=["own"], log_dir=None)
    assert Logged("run").steps() == [0, 4, 9] and not Path("runs").exists()
    assert_same_figures(Logged("run"), Logged("own"))


def test_a_tuners_trials_before_the_fit_leave_nothing(run):
    script = """
        trainer = trainer_of()
        if sys.argv[1:]:
            tuner = pl.tuner.Tuner(trainer)
            tuner.lr_find(model, max_lr=1e6, num_training=30, early_stop_threshold=None, update_attr=False)
            tuner.scale_batch_size(model, max_trials=2)
            model.batch_size = 4
            trainer = trainer_of()
        trainer.fit(model)
    """
    said = run([LIGHTNING, script], arguments=["tune"])
    run([LIGHTNING, script], log_dir="plain")
    assert "no findings in 3 samples" in said and "HookLogWarning" not in said and list(losses()) == list(range(12))
    assert_same_figures(Logged("run"), Logged("plain"))


def test_a_second_trainer_does_not_hide_the_first_ones_steps(run):
    script = """
        trainer = trainer_of()
        trainer.fit(model)
        trainer.fit_loop.max_epochs = 2
        trainer.fit(model)
        trainer_of(limit_train_batches=3).fit(model)
    """
    assert "HookLogWarning" not in run([LIGHTNING, script])
    assert list(losses()) == list(range(24)) and list(losses("model.")) == [0, 1, 2]


def test_a_trainers_model_is_watched_without_its_copy_though_the_optimizer_came_first(run):
    script = """
        import copy
        model.head, model.net_ema = nn.Linear(1, 1).requires_grad_(False), copy.deepcopy(model.net)
        optimizer = torch.optim.SGD(model.net.parameters())
        model.configure_optimizers = lambda: optimizer
        model.training_step = lambda batch: (model.net(batch) - model.net_ema(batch).detach()).sum()
        trainer_of().fit(model)
    """
    assert run([LIGHTNING, script]).count("hooklog: watching") == 1
    assert Logged("run").names("activations") == {"net.0", "net.1", "net.2"} and Logged("run").steps() == [0, 4, 9]


def test_a_transformers_script_is_sampled_at_a_divisor_of_its_interval(run):
    script = """
        import os, transformers as hf
        class Model(nn.Linear):
            def forward(self, batch):
                return {"loss": super().forward(batch).square().mean()}
        options = {"max_steps": 65, "logging_steps": 60, "save_steps": 65, "report_to": "none", "use_cpu": True}
        data = [{"batch": row} for row in torch.randn(32, 6)]
        arguments = hf.TrainingArguments("out", **options)
        hf.Trainer(model_init=lambda: Model(6, 1), args=arguments, train_dataset=data).train()
        assert not any("hooklog" in name for name in os.listdir("out/checkpoint-65"))
    """
    assert "HookLogWarning" not in run(script)
    assert Logged("run").steps() == [1, 30, 60] and list(losses()) == list(range(1, 66))


@pytest.mark.parametrize("name", ["OPTIMIZER_INIT", "OPTIMIZER_SETSTATE"])
def test_a_release_of_torch_without_a_function_that_it_wraps(name):
    write("train.py", "from support import mlp, train; train(mlp(), 3)")
    code = f"""
        import sys, hooklog.cli
        from hooklog.core import patches
        patches.{name}.path += "_gone"
        patches.{name}.name += "_gone"
        patches.{name}._attribute += "_gone"
        sys.exit(hooklog.cli.main(["run", "--every", "1", "--log-dir", "run", "train.py"]))
    """
    said = run_python(code).stderr
    assert said.count("HookLogWarning") == 1 and "this release of torch has no torch.optim.Optimizer" in said
    assert Logged("run").steps() == ([1, 2] if name == "OPTIMIZER_INIT" else [0, 1, 2])


def test_a_script_whose_import_of_hooklog_is_what_imports_torch():
    write("train.py", "from hooklog import Watcher; from support import mlp, train; train(mlp(), 1)")
    assert "Warning" not in python("-m", "hooklog", "run", "train.py", check=True).stderr
    assert hooklog.read("runs").steps == [0]
