"""`watcher.capture`: a sample of whatever runs inside a `with` block, written under a label."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hooklog.core.guard import Guard
from hooklog.core.steps.recorder import Recorder
from hooklog.core.steps.sample import Purpose, Sample


class Captures:
    """Opens and finishes one watcher's captures."""

    def __init__(self, recorder: Recorder, guard: Guard) -> None:
        self._recorder, self._guard = recorder, guard
        self._written_at: dict[str, int] = {}

    @contextmanager
    def record(self, label: str, step: Callable[[], int]) -> Iterator[None]:
        sample = self._guard.run("starting a capture", self._begin)
        try:
            yield
        finally:
            if sample in self._recorder.captures:
                self._guard.run("finishing a capture", self._end, sample, label, step)
                self._recorder.hand_over()
            if sample in self._recorder.captures:  # the block has ended inside a CUDA graph's capture
                self._recorder.drop_capture(sample)

    def _begin(self) -> Sample:
        sample = self._recorder.open(Purpose.CAPTURE, lambda: True, lambda: None)
        self._recorder.captures.append(sample)
        self._recorder.listen()
        return sample

    def _end(self, sample: Sample, label: str, current_step: Callable[[], int]) -> None:
        try:
            if not self._recorder.is_whole(sample) or sample.is_empty:
                return
            if self._written_at.get(label) == (step := current_step()):
                message = f"capture({label!r}) ran twice at step {step}. The first is kept."
                self._guard.problems.warn(("capture", label), message)
                return
            self._written_at[label] = step
            if self._recorder.has_room():
                self._recorder.finish(sample, step, label)
            else:
                self._recorder.count_dropped(step)
        finally:
            self._recorder.drop_capture(sample)
