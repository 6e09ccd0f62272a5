"""The one door through which the training loop enters hooklog."""

import inspect
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

from hooklog.core import internals
from hooklog.problems import Problems


class Guard:
    """Keeps hooklog's failures from the loop, and its tensor operations from the loop's modes and CUDA graphs."""

    interruptions = 0
    """How often Ctrl-C has landed in hooklog's own code, where it may leave a sample half updated."""

    def __init__(self, problems: Problems) -> None:
        self.problems = problems
        self.seconds = 0.0
        """Time spent on the training thread, for `budget`."""
        self.is_shut = False
        self._postponed: Callable[[], None] | None = None
        self._may_postpone = True

    @internals.never_compiled
    def run(self, doing: str, work: Callable[..., Any], *arguments: Any) -> Any:
        started = perf_counter() - self.seconds  # so that a run inside another is not counted twice
        try:
            if self.is_shut or (internals.HAS_CUDA and internals.is_capturing()):
                return None
            if internals.dispatch_modes():
                # Selective checkpointing would replay one of our ops as the model's own, and corrupt gradients.
                with internals.without_function_modes(), internals.without_dispatch_modes():
                    return work(*arguments)
            if internals.function_modes():
                with internals.without_function_modes():
                    return work(*arguments)
            return work(*arguments)
        except Exception as error:
            self.problems.fail_now(doing, error)
        except BaseException:
            Guard.interruptions += 1
            raise
        finally:
            self.seconds = perf_counter() - started
            if self._postponed is not None and self._depth() == 1:
                postponed, self._postponed, self._may_postpone = self._postponed, None, False
                postponed()

    def postpone(self, work: Callable[[], None]) -> bool:
        """If a signal handler or the collector has interrupted `run` on this thread, do `work` once that ends.

        Only closing is postponed, so this happens once.
        """
        if is_interrupted := self._may_postpone and self._depth() > 0:
            self._postponed = work
        return is_interrupted

    def _depth(self) -> int:
        return running_guards().count(self)


_RUN = inspect.unwrap(Guard.run).__code__


def running_guards() -> list[Guard | None]:
    """The guard of each `run` that this thread is inside."""
    return [frame.f_locals.get("self") for frame in internals.frames_from(sys._getframe()) if frame.f_code is _RUN]
