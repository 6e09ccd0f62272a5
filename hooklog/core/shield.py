"""The one door through which PyTorch enters hooklog during a pass."""

from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

from hooklog.core import internals
from hooklog.problems import Problems

Given = TypeVar("Given")


class Shield:
    """Keeps hooklog's failures from the model and its tensor operations from the model's dispatch modes."""

    def __init__(self, problems: Problems) -> None:
        self.problems = problems
        self.seconds = 0.0
        """Time spent on the training thread, for `budget`."""

    @internals.never_compiled
    def run(self, doing: str, work: Callable[[Given], None], given: Given) -> None:
        started = perf_counter()
        try:
            if internals.dispatch_modes():
                # Selective checkpointing would replay one of our ops as the model's own, and corrupt gradients.
                with internals.without_dispatch_modes():
                    work(given)
            else:
                work(given)
        except Exception as error:
            self.problems.fail_now(doing, error)
        finally:
            self.seconds += perf_counter() - started
