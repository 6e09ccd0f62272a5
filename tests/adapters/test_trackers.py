"""`on_sample`, and the real clients of W&B (offline) and MLflow (on SQLite)."""

import json
import math
import shutil
import struct
import sys
import threading
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from support import Logged, mlp, run_python, sgd, train, warns_once
from torch import nn
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

import hooklog
from hooklog.sinks.event_file import EventFile

# Without these a run starts a system monitor, which asks a cloud-metadata address.
OFFLINE = {"mode": "offline", "x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True}


def test_on_sample_gets_what_is_written_on_the_training_thread(folder):
    model, found, threads = mlp(), {}, set()
    with hooklog.watch(model, folder, every=2, prefix="m", flight_recorder=3) as watcher:

        @watcher.on_sample
        def keep(step, scalars):
            threads.add(threading.current_thread())
            found.update({(tag, step): value for tag, value in scalars.items()})

        train(model, 5)
        with watcher.capture("val"):
            model(torch.randn(2, 6))
    written = {key: value for key, value in Logged(folder).scalars().items() if key[1] in (0, 2, 4)}
    assert found == pytest.approx(written, rel=1e-6) and {type(value) for value in found.values()} == {float}
    assert threads == {threading.current_thread()}


def test_on_sample_may_stop_training(folder):
    model = mlp()
    with hooklog.watch(model, folder) as watcher:
        watcher.on_sample(lambda step, scalars: scalars["absent"])
        with pytest.raises(KeyError):
            train(model, 1)
            watcher.flush()
        with pytest.raises(hooklog.ConfigError, match="on_sample's argument"):
            watcher.on_sample(None)


@pytest.mark.parametrize("call", ["flush", "close"])
def test_on_sample_may_flush_or_close_however_many_samples_wait(folder, call):
    model, seen = nn.Linear(6, 1), []
    watcher = hooklog.watch(model, folder, every=1, diagnose=False)
    watcher.on_sample(lambda step, _: (getattr(watcher, call)(), seen.append(step)))
    moving, stock = threading.Event(), EventFile.write
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(EventFile, "write", lambda *given: (moving.wait(), stock(*given)))
        train(model, 400, sgd(model, 0))
        moving.set()
        watcher.flush()
    assert seen == list(range(400))


def test_a_tracker_that_cannot_work_is_refused(monkeypatch):
    with pytest.raises(hooklog.ConfigError, match="Did you mean 'wandb'"):
        hooklog.watch(mlp(), trackers="wanb")
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(hooklog.ConfigError, match="pip install mlflow"):
        hooklog.watch(mlp(), trackers=["mlflow"])


def sick():
    model = mlp()
    nn.init.constant_(model[0].bias, math.nan)
    return model


def lightning_fit(logger, callback):
    import pytorch_lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch):
            self.log("loss", loss := self.net(batch).square().mean())
            return loss

        def configure_optimizers(self):
            return sgd(self)

    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = pl.Trainer(logger=logger, callbacks=[callback], max_epochs=1, log_every_n_steps=3, **quiet)
    trainer.fit(Module(), DataLoader(torch.randn(36, 6), 4))


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    import mlflow

    path = tmp_path_factory.mktemp("mlflow") / "empty.db"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path.parent)
        mlflow.MlflowClient(f"sqlite:///{path}").search_experiments()
    return path


@pytest.fixture
def mlflow(empty_store, tmp_path, monkeypatch):
    import mlflow

    uri = f"sqlite:///{shutil.copy(empty_store, tmp_path)}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    mlflow.set_tracking_uri(uri)
    yield mlflow
    mlflow.end_run()


def all_runs(mlflow):
    client = mlflow.MlflowClient()
    return client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])


def in_mlflow(mlflow):
    (run,) = all_runs(mlflow)
    history = (
        point for key in run.data.metrics for point in mlflow.MlflowClient().get_metric_history(run.info.run_id, key)
    )
    return {(point.key, point.step): point.value for point in history}


@pytest.mark.slow
class TestMlflow:
    def test_it_gets_every_scalar_at_its_step_in_a_run_that_starts_after_watch(self, mlflow, folder):
        model = mlp()
        with hooklog.watch(model, folder, every=2, trackers=["mlflow"], strict=True), mlflow.start_run():
            for step in range(5):
                train(model, 1)
                mlflow.log_metric("user/own", step, step)
        own = {("user/own", step): step for step in range(5)}
        assert in_mlflow(mlflow) == pytest.approx(Logged(folder).scalars() | own, rel=1e-6)

    @pytest.mark.parametrize("every", [1, 50])
    def test_each_step_goes_to_the_run_that_was_active_at_it(self, mlflow, folder, every):
        model = mlp()
        optimizer = sgd(model)
        with warns_once("no run of it is active"), hooklog.watch(model, folder, every=every, trackers="mlflow"):
            with mlflow.start_run() as outer:
                train(model, 2, optimizer)
                with mlflow.start_run(nested=True) as inner:
                    train(model, 2, optimizer)
                train(model, 1, optimizer)
            train(model, 2, optimizer)
            with mlflow.start_run() as last:
                train(model, 2, optimizer)
        history = mlflow.MlflowClient().get_metric_history
        steps = [sorted(one.step for one in history(run.info.run_id, "overview/loss")) for run in (outer, inner, last)]
        assert steps == [[0, 1, 4], [2, 3], [7, 8]]

    def test_another_thread_trains_into_the_run_that_was_active_at_watch(self, mlflow, folder):
        model = mlp()
        with mlflow.start_run(), hooklog.watch(model, folder, every=1, trackers="mlflow", strict=True):
            (thread := threading.Thread(target=train, args=(model, 3))).start()
            thread.join()
        assert in_mlflow(mlflow) == pytest.approx(Logged(folder).scalars(), rel=1e-6) and in_mlflow(mlflow)

    def test_the_losses_of_many_steps_take_one_request(self, mlflow, folder, monkeypatch):
        model, batches = mlp(), []
        with mlflow.start_run(), hooklog.watch(model, folder, every=1000, trackers="mlflow", strict=True) as watcher:
            train(model, 1)
            watcher.flush()
            monkeypatch.setattr(mlflow.MlflowClient, "log_batch", lambda _, run, batch, **__: batches.append(batch))
            train(model, 100)
        assert sum(map(len, batches)) == 100 and len(batches) <= 2  # a slow machine may pass five seconds

    def test_it_gets_findings(self, mlflow, folder):
        model = sick()
        with mlflow.start_run(), hooklog.watch(model, folder, trackers="mlflow", strict=True) as watcher:
            train(model, 1)
        (finding,), (run,) = watcher.findings, all_runs(mlflow)
        assert run.data.tags["hooklog/finding.nonfinite.0"] == str(finding)

    def test_any_name_gets_a_key_of_its_own(self, mlflow, folder):
        names = ["a(1)", "a[1]", "a_1_", "/b//c/", "x" * 300 + "1", "x" * 300 + "2", "été", "rnn:1"]
        model = nn.Sequential()
        for name in names:
            model.add_module(name, nn.Linear(6, 6))
        with mlflow.start_run(), hooklog.watch(model, folder, trackers="mlflow", strict=True):
            train(model, 1)
        assert sorted(in_mlflow(mlflow).values()) == pytest.approx(sorted(Logged(folder).scalars().values()), rel=1e-6)

    @pytest.mark.slow
    def test_a_large_model_keeps_whole_metrics_under_the_limit(self, mlflow, folder):
        model = nn.Sequential(nn.Linear(6, 2), *(nn.Identity() for _ in range(1200)))
        options = {"trackers": "mlflow", "diagnose": False}
        with warns_once("at most 5,000 keys"), mlflow.start_run(), hooklog.watch(model, folder, **options):
            train(model, 1)
        logged, sent = Logged(folder), defaultdict(set)
        for metric, _, name in (key.partition("/") for key in all_runs(mlflow)[0].data.metrics):
            sent[metric].add(name)
        assert sent == {metric: logged.names(metric) for metric in sent} and sum(map(len, sent.values())) <= 5000
        assert {"overview", "grad_output_norm", "activation_std", "grad_norm"} <= sent.keys()

    def test_no_run_is_started_and_nothing_is_sent_unasked(self, mlflow, folder):
        model = mlp()
        with warns_once("no run of it is active"), hooklog.watch(model, folder, every=1, trackers="mlflow"):
            train(model, 3)
        assert not all_runs(mlflow)
        mlflow.pytorch.autolog()
        try:
            with mlflow.start_run(), SummaryWriter("lent") as writer, hooklog.watch(model, writer, every=1):
                train(model, 3)
        finally:
            mlflow.pytorch.autolog(disable=True)
        assert in_mlflow(mlflow) == {} and Logged("lent").steps() == [0, 1, 2]

    def test_a_service_that_hangs_and_then_fails_holds_up_nothing(self, mlflow, folder, monkeypatch):
        model, released, written = mlp(), threading.Event(), []

        def hang(*_, **__):
            assert released.wait(60)
            raise ConnectionError("no answer")

        monkeypatch.setattr(mlflow.MlflowClient, "log_batch", hang)
        with warns_once("no answer"), mlflow.start_run(), hooklog.watch(model, folder, trackers="mlflow") as watcher:
            watcher.on_sample(lambda step, _: written.append(step))
            while len(written) < 5:
                train(model, 1)
            released.set()
        assert Logged(folder).steps()[:5] == written[:5] == [0, 50, 100, 150, 200]

    def test_under_lightning_it_uses_the_trainers_logger(self, mlflow, folder):
        from pytorch_lightning.loggers import MLFlowLogger

        from hooklog.lightning import HookLogCallback

        callback, steps = HookLogCallback(log_dir=folder, trackers=["mlflow"], strict=True), []
        callback.on_sample(lambda step, _: steps.append(step))
        lightning_fit(MLFlowLogger(tracking_uri=mlflow.get_tracking_uri()), callback)
        sent = in_mlflow(mlflow)
        assert {key: sent[key] for key in sent if "/" in key[0]} == pytest.approx(Logged(folder).scalars(), rel=1e-6)
        assert steps == [0, 2, 5, 8] == [0, *sorted(step for key, step in sent if key == "loss")]

    @pytest.mark.slow
    def test_under_transformers_it_uses_the_trainers_run(self, mlflow, folder):
        from accelerate.state import AcceleratorState
        from test_transformers import trainer_for

        from hooklog.transformers import HookLogCallback

        callback, steps = HookLogCallback(log_dir=folder, trackers=["mlflow"], strict=True), []
        callback.on_sample(lambda step, _: steps.append(step))
        trainer = trainer_for(callback, report_to="none")
        # transformers knows only the full distribution of MLflow by name.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("transformers.integrations.integration_utils.is_mlflow_available", lambda: True)
            trainer.callback_handler.callbacks.insert(1, sys.modules["transformers.integrations"].MLflowCallback())
        trainer.train()
        AcceleratorState._reset_state(reset_partial_state=True)
        sent = in_mlflow(mlflow)
        assert [sent["overview/grad_norm", step] for step in steps[1:]] == pytest.approx(
            [sent["grad_norm", step] for step in (2, 4, 6)], rel=1e-4
        )


@pytest.fixture(scope="module")
def wandb(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("CACHE", "CONFIG", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(tmp_path_factory.mktemp("wandb")))
        import wandb

        yield wandb
        wandb.teardown()


def start(wandb):
    return wandb.init(dir=Path.cwd(), settings=wandb.Settings(**OFFLINE, silent=True, console="off"))


class Offline:
    """What an offline run would upload. Its file is a LevelDB log of protobuf records."""

    def __init__(self):
        from wandb.proto.wandb_internal_pb2 import Record

        (path,) = Path("wandb").glob("offline-run-*/*.wandb")
        data, at, record = path.read_bytes(), 7, b""
        self.rows, self.row_sizes, self.axes, self.summary = [], [], {}, {}
        while at + 7 <= len(data):
            if (left := -at % 32768) in range(1, 7):
                at += left
                continue
            size, kind = struct.unpack_from("<HB", data, at + 4)
            record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):
                self._read(Record.FromString(record))
                record = b""

    def _read(self, record):
        if record.HasField("history"):
            self.row_sizes.append(record.ByteSize())
            self.rows.append(self._values(record.history.item))
        self.summary |= self._values(record.summary.update)
        if record.metric.name:
            self.axes[record.metric.name] = record.metric.step_metric

    def _values(self, items):
        return {item.key or "#".join(item.nested_key): json.loads(item.value_json) for item in items}

    def scalars(self):
        """hooklog's, each at the step on the axis that is defined for it."""
        own = {key: axis for key, axis in self.axes.items() if axis.startswith("hooklog/")}
        points = [((key, row[own[key]]), row[key]) for row in self.rows for key in row if key in own]
        assert len(dict(points)) == len(points)
        return dict(points)


def of_samples(logged):
    return {key: value for key, value in logged.scalars().items() if key[1] in logged.steps() or "val_" in key[0]}


@pytest.mark.slow
class TestWandb:
    @pytest.mark.parametrize(
        ("logs_every", "step_of"),
        [(1, None), (1, lambda step: step), (7, None), (7, lambda step: 10 * step), (100, None)],
        ids=["each step", "each step, numbered", "seldom", "seldom, numbered", "never"],
    )
    @pytest.mark.parametrize("closes_first", [False, True])
    def test_no_sample_is_lost_and_the_users_steps_stay(self, wandb, folder, logs_every, step_of, closes_first):
        model, own = mlp(), {}
        with start(wandb) as run:
            watcher = hooklog.watch(model, folder, every=1, trackers=["wandb"], strict=True, diagnose=False)
            for step in range(1, 31):
                if step < 25:
                    train(model, 1)
                elif closes_first:
                    watcher.close()
                if step % logs_every == 0:
                    own[len(own) if step_of is None else step_of(step)] = step
                    run.log({"grad_norm/users": step}, step=step_of and step_of(step))
        watcher.close()
        sent = Offline()
        assert {row["_step"]: row["grad_norm/users"] for row in sent.rows if "grad_norm/users" in row} == own
        assert sent.scalars() == pytest.approx(of_samples(Logged(folder)), rel=1e-6)
        assert [row["hooklog/step"] for row in sent.rows if "hooklog/step" in row] == list(range(24))

    def test_histograms_have_equal_widths_and_the_right_counts(self, wandb, folder):
        model, values = nn.Identity(), torch.randn(5000).relu()
        options = {"trackers": "wandb", "manual_step": True, "bins": 1000, "strict": True}
        with start(wandb), hooklog.watch(model, folder, every=1, **options) as watcher:
            for tensor in (values, torch.zeros(7)):
                model(tensor)
                watcher.step()
        spread, constant = (
            [np.array(row[f"activations/model#{part}"]) for part in ("values", "bins")] for row in Offline().rows
        )
        assert len(spread[0]) == 512 and np.diff(spread[1]) == pytest.approx(values.max().item() / 512)
        assert spread[0].cumsum() == pytest.approx(np.histogram(values.numpy(), spread[1])[0].cumsum(), abs=25)
        assert constant[0].tolist() == [7] and constant[1][0] < 0 < constant[1][1]

    def test_no_row_is_too_large_for_the_service(self, wandb, folder):
        models = [nn.Sequential(*(nn.Identity() for _ in range(depth))) for depth in (600, 400)]
        options = {"trackers": "wandb", "manual_step": True, "bins": 512, "diagnose": False, "strict": True}
        with pytest.MonkeyPatch.context() as patch, start(wandb):
            patch.setattr("hooklog.sinks.tracker.MAX_KEYS", 10_000)
            for prefix, model in zip("ab", models):
                with hooklog.watch(model, folder, prefix=prefix, **options) as watcher:
                    model(torch.randn(3000) * 1e-7)
                    watcher.step()
        sent = Offline()
        totals = [sum(row[key]) for row in sent.rows for key in row if key.endswith("#values")]
        assert totals == pytest.approx([3000] * 1000) and 4e6 < max(sent.row_sizes) < 10e6 < sum(sent.row_sizes)

    def test_two_models_a_capture_and_a_finding_share_one_run(self, wandb, folder):
        models = {"gen": mlp(), "critic": sick()}
        with start(wandb):
            watchers = [hooklog.watch(models[name], folder, prefix=name, trackers="wandb") for name in models]
            for model in models.values():
                train(model, 2)
            with watchers[0].capture("val"):
                models["gen"](torch.randn(4, 6))
        sent, (finding,) = Offline(), watchers[1].findings
        expected = {key: value for key, value in of_samples(Logged(folder)).items() if math.isfinite(value)}
        assert {key: sent.scalars()[key] for key in expected} == pytest.approx(expected, rel=1e-6)
        assert ("val_activation_std/gen.0", 2) in expected and sent.axes["grad_norm/gen.0.bias"] == "hooklog/gen_step"
        assert sent.summary["hooklog/critic.finding.nonfinite.0"] == str(finding)

    def test_past_a_bound_the_oldest_waiting_samples_are_dropped(self, wandb, folder, monkeypatch):
        monkeypatch.setattr("hooklog.publish.relay.MAX_WAITING_VALUES", 200)
        model = mlp()
        with warns_once("misses the oldest"), start(wandb), hooklog.watch(model, folder, every=1, trackers="wandb"):
            train(model, 20)
        steps = [row["hooklog/step"] for row in Offline().rows]
        assert steps[-3:] == [17, 18, 19] and len(steps) < 10 and Logged(folder).steps() == list(range(20))

    def test_no_run_is_started(self, wandb, folder):
        model = mlp()
        with warns_once("no run of it is active"), hooklog.watch(model, folder, trackers="wandb"):
            train(model, 1)
        assert wandb.run is None and not Path("wandb").exists()

    def test_under_lightning_it_uses_the_trainers_logger(self, wandb, folder):
        from pytorch_lightning.loggers import WandbLogger

        from hooklog.lightning import HookLogCallback

        with start(wandb) as run:
            lightning_fit(WandbLogger(experiment=run), HookLogCallback(log_dir=folder, trackers="wandb", strict=True))
        sent = Offline()
        assert sent.scalars() == pytest.approx(of_samples(Logged(folder)), rel=1e-6)
        assert {row["_step"]: row["trainer/global_step"] for row in sent.rows if "loss" in row} == {0: 2, 1: 5, 2: 8}

    @pytest.mark.slow
    def test_an_unedited_script_that_never_finishes_its_run(self, wandb, folder):
        script = f"""
import wandb
from support import mlp, train
wandb.init(settings=wandb.Settings(**{OFFLINE}))
train(mlp(), 6)
wandb.log({{"accuracy": 1}})
"""
        Path("train.py").write_text(script)
        wandb.teardown()  # or the script would use this process's service, which outlives it
        command = ["run", "--every", "1", "--trackers", "wandb", "--log-dir", folder, "train.py"]
        done = run_python("import sys, hooklog.cli; sys.exit(hooklog.cli.main())", *command)
        assert Offline().scalars() == pytest.approx(of_samples(Logged(folder)), rel=1e-6)
        assert Logged(folder).steps() == [0, 1, 2, 3, 4, 5] and "HookLogWarning" not in done.stderr
