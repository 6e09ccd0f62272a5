"""Find objects that nothing of hooklog's refers to: a parameter knows neither its module nor its optimizer."""

import gc
from functools import partial
from itertools import chain, compress, starmap
from typing import Any, TypeVar

Instance = TypeVar("Instance")


def instances_of(base: type[Instance]) -> list[Instance]:
    """Every instance in the process, by type alone, since `isinstance` would wake lazy proxies. This is slow.

    `tuple(generator)` raises SystemError if anything else refers to the tuple as it grows. So the list of all objects
    is filled, searched and emptied in one call into C, during which no other thread runs. It holds the iterators that
    hold it, and unless it were emptied it would outlive the call.
    """
    everything: list[Any] = []
    fill = map(everything.extend, starmap(gc.get_objects, [()]))
    search = compress(everything, map(partial(type.__subclasscheck__, base), map(type, everything)))
    empty = starmap(everything.clear, [()])
    return list(chain(filter(None, fill), search, filter(None, empty)))
