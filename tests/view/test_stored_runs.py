"""A stored run reads true after a resume, beside other writers, and on any store."""

import math
import multiprocessing
import os
import shutil
import signal
import sys
import warnings
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from handmade import Handmade, frame
from resuming import Training, found
from support import mlp, sgd, train, warns_once
from torch.utils.tensorboard import SummaryWriter

import hooklog
from hooklog.sinks.sink import Delivery


@pytest.fixture(params=["a new watcher", "the same watcher", "the same watcher, as 0.1.0 wrote it"])
def new_watcher(request, monkeypatch):
    if "0.1.0" in request.param:
        monkeypatch.setattr("hooklog.publish.publisher.Delivery", lambda *fields: Delivery(*fields[:-1], attempt=0))
    return request.param == "a new watcher"


@pytest.mark.parametrize("options", [{}, {"every": 5, "flight_recorder": 4, "prefix": "gen_"}], ids=["", "flight"])
def test_nothing_of_the_abandoned_steps_remains(folder, new_watcher, options):
    training = Training(folder, **options).until(4).save().until(12, nan_at=6)
    training.watcher.flush()
    assert found(hooklog.read(folder).findings) == [("nonfinite", 6)]
    run = training.resume(new_watcher).until(8).close()
    assert run.steps == ([0, 4, 5] if options else list(range(8)))
    assert run.findings == training.watcher.findings == []
    assert not [tag for tag in run.tags if "nonfinite" in tag]
    assert not options or list(run.scalars("flight_activation_norm/gen_0")) == [2, 3]
    assert all(map(math.isfinite, run.to_pandas().value))


@pytest.mark.parametrize("new_watcher", [True, False])
@pytest.mark.parametrize("again_at", [4, 6, 9])
@pytest.mark.parametrize("flight_recorder", [0, 3])
def test_an_abandoned_finding_hides_no_later_one(folder, new_watcher, again_at, flight_recorder):
    training = Training(folder, flight_recorder=flight_recorder).until(4).save().until(12, nan_at=6)
    run = training.resume(new_watcher).until(11, nan_at=again_at).close()
    assert found(run.findings) == found(training.watcher.findings) == [("nonfinite", again_at)]
    assert list(run.scalars("activation_nonfinite/0")) == list(range(again_at, 11))
    if flight_recorder:
        assert list(run.scalars("flight_activation_norm/0")) == [3, *range(max(4, again_at - 3), again_at + 1)]


def test_a_counter_that_goes_back_is_a_resume(folder):
    model = mlp()
    optimizer = sgd(model, 0)
    now = 0
    with hooklog.watch(model, folder, every=1, step=lambda: now) as watcher:
        for now, value in [(0, 1), (1, 1), (2, math.nan), (3, math.nan), (1, 1), (2, 1)]:  # noqa: B007
            optimizer.zero_grad()
            weights = [parameter.detach().clone() for parameter in model.parameters()]
            model(torch.randn(8, 6) * value).sum().backward()
            optimizer.step()
            for parameter, before in zip(model.parameters(), weights):
                parameter.data.copy_(before)
    run = hooklog.read(folder)
    assert run.steps == [0, 1, 2] and run.findings == watcher.findings == []


@pytest.mark.parametrize("is_cured", [False, True])
def test_a_new_folder_has_the_troubles_that_still_hold(tmp_path, is_cured):
    training, heard = Training(tmp_path / "first"), []
    training.model[0].bias.data[:15] = -100
    training.until(4).save().resume(folder=tmp_path / "second").watcher.on_finding(heard.append)
    if is_cured:
        training.model[0].bias.data[:15] = 0
    run = training.until(8).close()
    (earlier,) = hooklog.read(tmp_path / "first").findings
    assert run.findings == ([] if is_cured else [earlier]) and not heard


def test_a_resume_leaves_another_model_and_the_users_curves_alone(tmp_path):
    first = Handmade(tmp_path, ["gen_a"], prefix="gen_")
    Handmade(tmp_path, ["a"]).finding("saturation", "a", 20)
    for step in (0, 10, 20):
        first.step(step, {"activation_std/gen_a": 1, "activation_nonfinite/gen_a": 1})
        first.step(step, {"activation_std/a": 1, "activation_mean/a": 1})
        first.step(step, {"accuracy": 1})
    Handmade(tmp_path, ["gen_a"], prefix="gen_", number=1).step(10, {"activation_std/gen_a": 2})
    run = hooklog.read(tmp_path)
    assert list(run.scalars("activation_nonfinite/gen_a")) == [0] and found(run.findings) == [("saturation", 20)]
    assert list(run.scalars("activation_std/a")) == list(run.scalars("accuracy")) == [0, 10, 20]


def test_a_resume_drops_the_abandoned_values_of_any_curve(tmp_path):
    first = Handmade(tmp_path, ["a"])
    for step in range(9):
        first.step(step, {"overview/loss": 1, "overview/accuracy": 1, "overview/overflow_steps": 1})
        first.step(step, {"activation_std/a": 1})
    Handmade(tmp_path, ["a"], number=1).step(4, {"activation_std/a": 2})
    run = hooklog.read(tmp_path)
    # What was logged at the checkpoint's own step, such as a validation, describes the weights that go on.
    assert [max(run.scalars(f"overview/{name}")) for name in ("loss", "accuracy", "overflow_steps")] == [4, 4, 3]


def test_watching_again_goes_on_with_the_steps(folder):
    model = mlp()
    hooklog.watch(model, folder)
    train(model, 60)
    with hooklog.watch(model, folder, every=1):
        train(model, 2)
    assert hooklog.read(folder).steps == [0, 50, 60, 61]


@pytest.mark.slow
def test_a_second_lightning_fit_repeats_no_finding(folder):
    import pytorch_lightning as pl

    from hooklog.lightning import HookLogCallback

    class Dead(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()
            self.net[0].bias.data[:15] = -100

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return sgd(self)

    callback, heard, module = HookLogCallback(every=1), [], Dead()
    callback.on_finding(heard.append)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(default_root_dir=folder, max_epochs=1, callbacks=[callback], accelerator="cpu", **quiet)
    for trainer.fit_loop.max_epochs in (1, 2):
        trainer.fit(module, torch.randn(3, 32, 6))
    run = hooklog.read(folder)
    assert run.steps == list(range(6)) and found(heard) == found(run.findings) == [("dead_units", 0)]


def test_log_dir_still_leads_to_the_run_after_a_chdir(tmp_path, monkeypatch):
    model = mlp()
    with hooklog.watch(model, "runs/a") as watcher:
        monkeypatch.chdir("runs")
        train(model, 1)
    assert Path(watcher.log_dir) == tmp_path.resolve() / "runs/a" and hooklog.read(watcher.log_dir).steps == [0]


@pytest.mark.parametrize("shares_the_file", [False, True])
def test_the_users_tags_are_not_taken_for_hooklogs(folder, shares_the_file):
    model, writer = mlp(), SummaryWriter(folder)
    optimizer = sgd(model)
    own = ["grad_norm/total", "loss_weights/kl", "weight_norm/0.weight", "overview/my_grad_norm", "activations/0/size"]
    with hooklog.watch(model, writer if shares_the_file else folder, every=5):
        for step in range(12):
            train(model, 1, optimizer)
            for tag in own:
                writer.add_scalar(tag, 1.0, step)
    writer.close()
    run = hooklog.read(folder)
    assert run.steps == [0, 5, 10] and run.layers == ["0", "1", "2", "3", "4"]
    assert run.parameters == [name for name, _ in model.named_parameters()]
    assert not {"loss_weights", "weight_norm"} & run.catalog.metrics.keys()
    assert all(len(run.scalars(tag)) == 12 for tag in own)


def test_stray_copies_and_foreign_records_change_nothing(folder):
    before = Training(folder).until(20).close().to_pandas()
    (path,) = Path(folder).iterdir()
    data = path.read_bytes()
    path.with_name(f"{path.name}.bak").write_bytes(data[: len(data) // 3])
    path.with_name(f".{path.name}.Xq3").write_bytes(data[: len(data) // 2])
    shutil.copy(path, path.with_name(f"{path.name} (1)"))
    path.with_name("x.tfevents").write_bytes(frame(b"\xff\xff\xff"))
    Handmade(folder, version=None, name="z.tfevents").step(3, {"activation_std/0": 99, "activation_std/1": 99})
    assert hooklog.read(folder).to_pandas().equals(before)


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_two_jobs_in_one_folder_are_warned(folder):
    fork = multiprocessing.get_context("fork")
    together, warned = fork.Barrier(2), fork.Value("i", 0)

    def job():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            training = Training(folder)
            for end in (2, 4, 6):
                together.wait(60)
                training.until(end).watcher.flush()
            training.watcher.close()
        with warned.get_lock():
            warned.value += any("another process is writing" in str(warning.message) for warning in caught)

    jobs = [fork.Process(target=job) for _ in range(2)]
    for action in ("start", "join"):
        for process in jobs:
            getattr(process, action)()
    assert warned.value == 2
    with warns_once("written at the same time"):
        hooklog.read(folder)


class ObjectStore(MemoryFileSystem):
    """As gs:// does, it takes an append for a new object."""

    protocol = "objects"
    uploaded = 0

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.removeprefix("objects://").strip("/")

    def _open(self, path, mode="rb", **options):
        if mode != "rb" and "hooklog" in path and self.exists(path):
            ObjectStore.uploaded += self.size(path)  # as s3:// would
        return super()._open(path, mode.replace("a", "w"), **options)


@pytest.mark.parametrize("is_borrowed", [False, True])
def test_a_store_that_cannot_append_loses_nothing_and_uploads_nothing_twice(tmp_path, is_borrowed):
    fsspec.register_implementation("objects", ObjectStore, clobber=True)
    url = f"objects://{tmp_path.name}/run"
    training = Training(SummaryWriter(url) if is_borrowed else url)
    run = training.until(4).save().until(12, nan_at=6).resume().until(12).close()
    assert run.steps == list(range(12)) and not run.findings and ObjectStore.uploaded == 0


def test_a_writer_of_another_library_is_given_no_event(folder):
    """tensorboardX has SummaryWriter's methods and event classes of its own."""

    class Foreign:
        def _get_file_writer(self):
            return self

        def get_logdir(self):
            return folder

    assert Training(Foreign()).until(3).close().steps == [0, 1, 2]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGUSR1")
def test_close_from_a_signal_handler_at_any_line_of_a_flush(tmp_path):
    def interrupted_at(line):
        training, lines = Training(tmp_path / str(line)).until(2), iter(range(10**6))
        signal.signal(signal.SIGUSR1, lambda *_: training.watcher.close())

        def trace(frame, event, _):
            if frame.f_code.co_filename.endswith(("worker.py", "outbox.py", "threading.py")):
                if event == "line" and next(lines) == line:
                    os.kill(os.getpid(), signal.SIGUSR1)
                return trace

        sys.settrace(trace)
        try:
            training.watcher.flush()
        finally:
            sys.settrace(None)
        assert training.close().steps == [0, 1]  # a wait that ran out would have warned
        return next(lines) > line

    handler, line = signal.getsignal(signal.SIGUSR1), 0
    try:
        while interrupted_at(line):
            line += 1
    finally:
        signal.signal(signal.SIGUSR1, handler)
    assert line > 10
