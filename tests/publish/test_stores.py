"""Runs on object stores, which cannot append, may allow no deleting, and are reached through thread pools."""

import errno
import os
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from support import Logged, mlp, run_python, sgd, train
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from torch.utils.tensorboard import SummaryWriter

import hooklog
from hooklog.sinks.event_file import MAX_REWRITTEN_BYTES


class Bucket(LocalFileSystem):
    """A local folder that hooklog takes for an object store."""

    protocol = "bucket"
    forbids, uploads = frozenset(), None

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("bucket://")

    def _open(self, path, mode="rb", **options):
        if mode == "wb":
            self.uploads.append(path)
            if "replacing" in self.forbids and os.path.exists(path):
                raise PermissionError(errno.EACCES, "Access Denied")
        return super()._open(path, mode, **options)

    def rm(self, path, **options):
        if "deleting" in self.forbids:
            raise PermissionError(errno.EACCES, "Access Denied")
        super().rm(path, **options)


@pytest.fixture
def url(folder, monkeypatch):
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    monkeypatch.setattr(Bucket, "uploads", [])
    return f"bucket://{folder}"


def live_steps(board, tag):
    """Through the loader that TensorBoard uses for every URL but gs://."""
    board.AddRunsFromDirectory("run").Reload()
    (run,) = (run for run, tags in board.Runs().items() if tag in tags["tensors"])
    return [event.step for event in board.Tensors(run, tag)]


@pytest.mark.parametrize("given", ["the writer", "its URL", "its URL, before the writer is made"])
def test_tensorboard_follows_both_the_users_curves_and_ours(url, given):
    model, board = mlp(), EventMultiplexer()
    optimizer = sgd(model)
    writer = None if "before" in given else SummaryWriter(url)
    with hooklog.watch(model, writer if given == "the writer" else url, every=2, strict=True) as watcher:
        writer = writer or SummaryWriter(url)
        for step in range(6):
            train(model, 1, optimizer)
            writer.add_scalar("mine", 1.0, step)
            writer.flush()
            watcher.flush()
            assert live_steps(board, "mine") == live_steps(board, "overview/loss") == list(range(step + 1))
    writer.close()
    assert watcher.log_dir == url and hooklog.read(url).steps == [0, 2, 4]
    assert list(hooklog.read(url).scalars("mine")) == list(range(6))


def test_a_run_beside_the_users_writer_is_seen_by_the_next_job(url):
    for expected in (None, "already holds steps"):
        model = mlp()
        with SummaryWriter(url) as writer, hooklog.watch(model, writer) as watcher:
            if expected is None:
                train(model, 2)
                continue
            with pytest.warns(hooklog.HookLogWarning, match=expected):
                train(model, 1)
                watcher.flush()


def test_frequent_small_writes_make_few_files_and_small_uploads(url, folder):
    model, board = mlp(), EventMultiplexer(tensor_size_guidance={"scalars": 0})
    optimizer = sgd(model)
    with hooklog.watch(model, url, every=10_000, strict=True, diagnose=False) as watcher:
        for _ in range(100):
            train(model, 20, optimizer)
            watcher.flush()
            board.AddRunsFromDirectory("run").Reload()
    sizes = [file.stat().st_size for file in Path(folder).iterdir()]
    assert Bucket.uploads.count(str(min(Path(folder).iterdir()))) == 1  # the one with the sample
    assert 2 < len(sizes) <= sum(sizes) // MAX_REWRITTEN_BYTES + 2 and max(sizes) < 1.1 * MAX_REWRITTEN_BYTES
    assert live_steps(board, "overview/loss") == list(hooklog.read(url).scalars("overview/loss")) == list(range(2000))


@pytest.mark.parametrize("forbids", [{"deleting"}, {"deleting", "replacing"}], ids=["deleting", "or replacing"])
def test_a_bucket_that_keeps_all_it_is_given(url, folder, monkeypatch, forbids):
    monkeypatch.setattr(Bucket, "forbids", forbids)
    model = mlp()
    for first in (0, 20):
        with hooklog.watch(model, url, every=10, step=first, strict=True, diagnose=False) as watcher:
            for _ in range(20):
                train(model, 1)
                watcher.flush()
    assert list(Logged(folder)["overview/loss"]) == list(range(40)) and hooklog.read(url).steps == [0, 10, 20, 30]
    assert len(Bucket.uploads) < 60  # it stops asking to replace


@pytest.mark.slow
def test_the_write_at_exit_comes_before_thread_pools_shut_down():
    code = """
        import concurrent.futures, os, threading, time
        import fsspec, hooklog
        from fsspec.implementations.local import LocalFileSystem
        from support import mlp, train

        pool = concurrent.futures.ThreadPoolExecutor(1)

        class Store(LocalFileSystem):
            _strip_protocol = classmethod(lambda _, path: path.removeprefix("store://"))

            def _open(self, *given, **options):
                time.sleep(0.1)
                return pool.submit(super()._open, *given, **options).result()

        def job(name, scheme="store://", before=lambda: None):
            model = mlp()
            hooklog.watch(model, f"{scheme}{os.getcwd()}/{name}", every=5)
            before()
            train(model, 9)
            return model

        fsspec.register_implementation("store", Store)
        kept = [job("kept")]
        (thread := threading.Thread(target=lambda: kept.append(job("threaded")))).start()
        thread.join()
        threading.Thread(target=job, args=("outliving", "", threading.main_thread().join)).start()
        job("freed")
    """
    assert "HookLogWarning" not in run_python(code).stderr
    for name in ("kept", "threaded", "outliving", "freed"):
        assert list(Logged(name)["overview/loss"]) == list(range(9)), name
