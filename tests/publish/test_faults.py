"""Whatever goes wrong in logging, training neither stops nor waits, each cause warns once, and losses are counted."""

import errno
import gc
import itertools
import os
import random
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import fsspec
import pytest
import torch
from support import TESTS, Logged, assert_same_figures, has_hooks, mlp, run_python, sgd, train, warns_once
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import hooklog
from hooklog import lifetime
from hooklog.core.steps import recorder
from hooklog.publish import worker
from hooklog.sinks import folders


class Disk:
    """Stands between hooklog and its event file, and can stall or fill up."""

    def __init__(self, monkeypatch):
        self.moving, self.room = threading.Event(), None
        self.moving.set()
        monkeypatch.setattr(folders, "open", self.open, raising=False)

    def open(self, path, mode):
        file = open(path, mode)  # noqa: SIM115
        return file if mode == "rb" else DiskFile(self, file)


class DiskFile:
    def __init__(self, disk, file):
        self.disk, self.file = disk, file

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()

    def write(self, data):
        self.disk.moving.wait()
        self.file.write(data[: self.disk.room])
        if self.disk.room is not None:
            self.disk.room = 0
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.fixture
def disk(monkeypatch):
    disk = Disk(monkeypatch)
    yield disk
    disk.moving.set()


def dropped(logged):
    return max(logged["overview/dropped_steps"].values(), default=0)


@pytest.mark.slow
def test_a_model_that_the_collector_frees_does_not_wait_for_the_disk(folder, disk):
    model = mlp()
    model.owner = [model]
    hooklog.watch(model, folder, every=1)
    disk.moving.clear()
    train(model, 2)
    del model
    gc.collect()  # had it waited, it would have warned of a stall
    disk.moving.set()
    lifetime.close_all()
    assert Logged(folder).steps() == [0, 1]


def test_a_stalled_disk_costs_samples_and_no_time(folder, disk):
    model = mlp(6, 8192, 3)
    steps = 40 + recorder.MAX_BACKLOG_BYTES // (2 * 8192 * 16 * 4)
    disk.moving.clear()
    options = {"every": 1, "histogram_values": None, "diagnose": False}
    with warns_once("samples are waiting"), hooklog.watch(model, folder, **options):
        train(model, steps, sgd(model, 0), batch=(16, 6))  # had it waited for the disk, it would never return
        disk.moving.set()
    logged = Logged(folder)
    assert dropped(logged) >= 40 and len(logged.steps()) + dropped(logged) == steps


@pytest.mark.slow
def test_close_gives_up_on_a_disk_that_never_recovers(folder, disk, monkeypatch):
    monkeypatch.setattr(worker, "STALL_SECONDS", 0.2)
    model = mlp()
    disk.moving.clear()
    with warns_once("gave up waiting"), hooklog.watch(model, folder, every=1):
        train(model, 3)
    assert not has_hooks(model)


def test_a_full_disk_and_its_torn_record(folder, disk):
    model = mlp()
    optimizer = sgd(model)
    with warns_once("No space left"), hooklog.watch(model, folder, every=1) as watcher:
        for room, steps in ((None, 2), (100, 3), (None, 2)):
            disk.room = room
            train(model, steps, optimizer)
            watcher.flush()
    logged = Logged(folder)
    assert logged.steps() == [0, 1, 5, 6] and logged["overview/dropped_steps"] == {5: 3, 6: 3}
    assert len(logged.files) == 2 and hooklog.read(folder).steps == [0, 1, 5, 6]


def test_strict_raises_a_background_failure_on_the_training_thread(folder, disk):
    model = mlp()
    watcher = hooklog.watch(model, folder, strict=True)
    disk.room = 0
    with pytest.raises(hooklog.HookLogError, match="No space left"):
        train(model, 1)
        watcher.flush()


def test_a_deleted_folder_gets_a_new_file_that_stands_alone(folder):
    model = mlp()
    optimizer = sgd(model)
    with warns_once("has gone"), hooklog.watch(model, folder, every=1) as watcher:
        train(model, 2, optimizer)
        watcher.flush()
        shutil.rmtree(folder)
        train(model, 2, optimizer)
    run = hooklog.read(folder)
    assert run.steps == [2, 3] and run.layers == ["0", "1", "2", "3", "4"]


def test_a_writer_closed_under_us(folder):
    model, writer = mlp(), SummaryWriter(folder)
    optimizer = sgd(model)
    with warns_once("SummaryWriter was closed"), hooklog.watch(model, writer, every=1) as watcher:
        train(model, 2, optimizer)
        watcher.flush()
        writer.close()
        train(model, 2, optimizer)
    assert Logged(folder).steps() == [0, 1, 2, 3] and writer.file_writer is None


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_borrowed_writer_whose_disk_fails(folder, monkeypatch):
    model, writer = mlp(), SummaryWriter(folder)
    optimizer = sgd(model)

    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with warns_once("No space left"), hooklog.watch(model, writer, every=1) as watcher:
        train(model, 1, optimizer)
        watcher.flush()
        monkeypatch.setattr(writer.file_writer.event_writer._general_file_writer, "write", refuse)
        train(model, 3, optimizer)
    logged = Logged(folder)
    assert logged.steps() == [0, 2, 3] and dropped(logged) == 1


def test_a_stalled_borrowed_writer_keeps_room_for_the_users_own_logging(folder, monkeypatch):
    model, writer, moving = mlp(), SummaryWriter(folder), threading.Event()
    file = writer.file_writer.event_writer._general_file_writer
    monkeypatch.setattr(file, "write", lambda data, write=file.write: (moving.wait(), write(data)))
    with hooklog.watch(model, writer, every=1):
        train(model, 30)
        for step in range(8):
            writer.add_scalar("loss/train", 1.0, step)  # with its queue of ten full, this would never return
        moving.set()
    writer.close()
    logged = Logged(folder)
    assert len(logged.steps()) == 30 and len(logged["loss/train"]) == 8


def test_a_remote_folder(tmp_path):
    url = f"memory://{tmp_path.name}/run"
    for destination in (url, "local"):
        torch.manual_seed(0)
        model = mlp()
        with hooklog.watch(model, destination, every=1, strict=True):
            train(model, 3)
    fsspec.filesystem("memory").get(f"/{tmp_path.name}/run", "fetched", recursive=True)
    assert_same_figures(Logged("fetched"), Logged("local"))
    assert len(os.listdir("fetched")) == 1 and hooklog.read(url).steps == [0, 1, 2]


def test_a_sample_reaches_the_disk_with_no_flush(folder):
    model = mlp()
    with hooklog.watch(model, folder):
        train(model, 1)
        while not Logged(folder).steps():  # the test's timeout ends a wait in vain
            time.sleep(0.02)
        assert Logged(folder).steps() == [0]


@pytest.mark.usefixtures("either_build")
def test_out_of_memory_inside_a_hook(folder, monkeypatch):
    def run(**options):
        torch.manual_seed(0)
        model = mlp(6, 4000, 3)
        optimizer = sgd(model, 1e-4)
        with hooklog.watch(model, folder, every=1, diagnose=False, **options):
            train(model, 1, optimizer)
            with monkeypatch.context() as patch:
                patch.setattr("hooklog.core.reduce.draws.Draws.places", refuse)  # only large tensors are drawn from
                train(model, 2, optimizer, batch=(9, 6))  # a new size, whose places are not cached
            train(model, 1, optimizer)
        return model.state_dict()

    def refuse(*_):
        raise torch.OutOfMemoryError("out of memory")

    with warns_once("OutOfMemoryError"):
        torch.testing.assert_close(run(), run(enabled=False), rtol=0, atol=0)
    logged = Logged(folder)
    assert list(logged["activations/0"]) == [0, 3] and list(logged["activations/2"]) == [0, 1, 2, 3]
    assert dropped(logged) == 2
    with pytest.raises(hooklog.HookLogError, match="measuring a tensor of 0"):
        run(strict=True, step=4)


def test_a_forward_that_raises_does_not_spoil_the_step(folder):
    model = mlp()
    with hooklog.watch(model, folder, strict=True):
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.randn(8, 5))
        with torch.no_grad():
            model(torch.randn(100, 6))
        train(model, 1)
    assert Logged(folder)["activations/4"][0].num == 8 * 3


@pytest.mark.parametrize("seed", range(3))
def test_hooks_fired_from_several_threads(tmp_path, seed):
    """The threads give way to each other at random lines of hooklog's, which brings out a race at once."""
    batches, chance = torch.randn(4, 12, 8, 6), random.Random(seed)

    def give_way(frame, *_):
        if frame.f_globals.get("__name__", "").startswith("hooklog."):
            if chance.random() < 0.02:
                time.sleep(1e-4)
            return give_way

    def passes(model, some, tracer=None):
        sys.settrace(tracer)
        for batch in some:
            model(batch).square().sum().backward()

    for name in ("threads", "serial"):
        torch.manual_seed(0)
        model = mlp()
        with hooklog.watch(model, tmp_path / name, strict=True), ThreadPoolExecutor(4) as pool:
            if name == "threads":
                list(pool.map(partial(passes, model, tracer=give_way), batches))
            else:
                passes(model, batches.flatten(0, 1))
            sgd(model).step()
    assert_same_figures(Logged(tmp_path / "threads"), Logged(tmp_path / "serial"), same_draws=False)


EXIT_CODES = {"return": 0, "exception": 1, "interrupt": -signal.SIGINT, "kill": -9, "fork": 0, "multiprocessing": 0}


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    root = tmp_path_factory.mktemp("endings")
    result = run_python(TESTS / "scripts" / "endings.py", root, *EXIT_CODES)
    assert "HookLog" not in result.stderr, result.stderr
    return root, dict(zip(EXIT_CODES, map(int, result.stdout.split())))


@pytest.mark.slow
@pytest.mark.parametrize("ending", EXIT_CODES)
def test_every_finished_sample_is_on_disk_however_the_process_ends(ended, ending):
    folder, codes = ended[0] / ending, ended[1]
    assert codes[ending] == EXIT_CODES[ending]
    assert list(Logged(folder)["overview/grad_norm"]) == [0, 1, 2, 3, 4] and len(os.listdir(folder)) == 1


@pytest.mark.slow
def test_a_torch_that_lacks_private_calls_degrades_with_a_warning(folder):
    code = """
        import sys, torch, torch._dynamo
        import hooklog
        from support import mlp, train

        model, hidden = mlp(), {}
        owners = (torch._C, torch, torch._dynamo.eval_frame)
        for owner, name in zip(owners, ("_current_graph_task_id", "_foreach_norm", "_callback_from_stance")):
            hidden[owner, name] = vars(owner).pop(name)
        hooklog.watch(model, sys.argv[1], every=1, strict=True)
        for (owner, name), value in hidden.items():
            setattr(owner, name, value)
        train(model, 2)
    """
    said = run_python(code, folder).stderr
    for loss in ("gradients are not recorded", "norms are not batched", "torch.compile are not recorded"):
        assert said.count(loss) == 1, said
    logged = Logged(folder)
    assert logged.steps() == [0, 1] and not logged.names("grad_norm") and not logged.names("grad_output_norm")


def test_private_torch_calls_live_in_two_modules():
    package = Path(hooklog.__file__).parent
    users = {path.name for path in package.rglob("*.py") if "torch._" in path.read_text()}
    assert users == {"internals.py", "dynamo.py"}


def test_a_borrowed_writer_is_left_as_it_was(folder):
    model, writer = mlp(), SummaryWriter(folder)
    records = writer.file_writer.event_writer._async_writer._writer
    before = dict(vars(records))
    with hooklog.watch(model, writer) as watcher:
        train(model, 1)
        watcher.flush()
        assert vars(records) == before and Logged(folder).steps() == [0]


DAMAGE = [
    ("version", "2"),
    ("step", "15"),
    ("step", -3),
    ("step", torch.tensor(15)),
    ("dropped_steps", None),
    ("findings", None),
    ("findings", [{"kind": "nonfinite"}]),
]


@pytest.mark.parametrize(("key", "value"), DAMAGE)
def test_a_damaged_state_is_refused_and_the_run_goes_on(folder, key, value):
    model = mlp()
    with hooklog.watch(model, folder, every=1) as watcher:
        with pytest.raises(hooklog.ConfigError, match=f"damaged: its {key} must be"):
            watcher.load_state_dict({**watcher.state_dict(), key: value})
        train(model, 2)
    assert Logged(folder).steps() == [0, 1]


@pytest.mark.slow
def test_a_signal_handler_may_close_at_any_moment(tmp_path):
    def run(folder, moment):
        """The handler runs at the n-th call of a function of hooklog's during the second step."""
        model, calls = mlp(6, 3), itertools.count(1)
        optimizer, watcher = sgd(model), hooklog.watch(model, folder, every=1, record=["gradients"], strict=True)
        train(model, 1, optimizer)

        def handle(frame, *_):
            if frame.f_code.co_filename.startswith(package) and next(calls) == moment:
                sys.settrace(None)
                watcher.close()

        sys.settrace(handle)
        try:
            train(model, 1, optimizer)
        finally:
            sys.settrace(None)
        train(model, 1, optimizer)
        watcher.close()
        assert nn.Module.__call__ is call and not has_hooks(model)
        return next(calls), list(Logged(folder)["grad_norm/0.weight"])

    package, call = os.path.dirname(hooklog.__file__), nn.Module.__call__
    total, _ = run(tmp_path / "whole", 0)
    for moment in range(1, total, 3):
        assert run(tmp_path / str(moment), moment)[1] in ([0], [0, 1]), moment
