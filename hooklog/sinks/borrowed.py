"""Write through a SummaryWriter of the user's, without getting in its way.

Its parts are private. Where one is not found, events go through its public calls alone.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from hooklog.sinks.event_file import framed


def can_carry(writer: Any) -> bool:
    """Only torch's takes TensorBoard's own events. The thread of tensorboardX's would die of one."""
    return any(base.__module__.startswith("torch.") for base in type(writer._get_file_writer()).__mro__)


def write(writer: Any, events: Sequence[bytes]) -> None:
    file_writer = writer.file_writer
    background = getattr(getattr(file_writer, "event_writer", None), "_async_writer", None)
    with _fast_checksum(getattr(background, "_writer", None)):
        for event in map(event_pb2.Event.FromString, events):
            if background is None:
                file_writer.add_event(event, event.step, event.wall_time)
            else:
                # MLflow's autolog wraps the public call, and on this thread would start a run for each event.
                file_writer.event_writer.add_event(event)
            _wait_until_drained(background)
        writer.flush()


@contextmanager
def _fast_checksum(records: Any) -> Iterator[None]:
    """The writer's own checksum is pure Python, and would hold the GIL for 0.2 ms a layer. The bytes are the same."""
    file = getattr(records, "_writer", None) if type(records) is RecordWriter else None
    if file is None or "write" in vars(records):
        yield
        return
    records.write = lambda data: file.write(framed(data))
    try:
        yield
    finally:
        vars(records).pop("write", None)


def _wait_until_drained(background: Any) -> None:
    """The writer's queue holds ten events and then blocks the user's own logging. So does a waiting `flush`."""
    queue, thread = getattr(background, "_byte_queue", None), getattr(background, "_worker", None)
    if queue is None or thread is None:
        return
    while queue.unfinished_tasks and thread.is_alive():
        with queue.all_tasks_done:
            if queue.unfinished_tasks:
                queue.all_tasks_done.wait(0.05)
