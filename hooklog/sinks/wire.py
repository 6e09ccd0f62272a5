"""Events and their entries, in protobuf's wire format.

A sample has thousands of entries, and joining their bytes takes a fraction of the time that setting fields does.
"""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import numpy as np
from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2

from hooklog.sinks.histograms import Buckets

# The range in which float32 keeps three digits or more.
_LEAST, _MOST = 1e-41, float(np.finfo(np.float32).max)

# A key is a field's number times 8, plus 1 for a double, 2 for bytes or 5 for a float.
_SUMMARY, _ENTRY, _TAG, _SIMPLE_VALUE, _HISTO = b"\x2a", b"\x0a", b"\x0a", b"\x15", b"\x2a"
_MIN, _MAX, _NUM, _SUM, _SUM_SQUARES, _BUCKET_LIMIT, _BUCKET = 0x09, 0x11, 0x19, 0x21, 0x29, b"\x32", b"\x3a"
_float, _keyed_doubles = struct.Struct("<f").pack, struct.Struct("<" + "Bd" * 5).pack


def event(step: int, wall_time: float, entries: Sequence[bytes]) -> bytes:
    head: bytes = event_pb2.Event(step=step, wall_time=wall_time).SerializeToString()
    return head + _field(_SUMMARY, b"".join(entries))


def scalars(stem: str, values: Mapping[str, float]) -> bytes:
    """The scalars' entries, joined. Each is tagged with `stem` and its name."""
    sizes = [*map(abs, filter(None, values.values()))]
    if sizes and not _LEAST <= min(sizes) <= max(sizes) <= _MOST:
        return b"".join(_scalar(stem, name, value) for name, value in values.items())
    blank, pack = _layout(stem, tuple(values))
    fields = [*blank]
    fields[1::2] = values.values()
    return pack(*fields)


def _scalar(stem: str, name: str, value: float) -> bytes:
    if _LEAST <= abs(value) <= _MOST or not value or not math.isfinite(value):
        return _scalar_head(stem, name) + _float(value)
    # An ordinary scalar is float32, which would turn this into 0 or inf.
    return _tensor(stem + name, "scalars", dtype=types_pb2.DT_DOUBLE, double_val=[value])


@lru_cache(maxsize=128)
def _layout(stem: str, names: tuple[str, ...]) -> tuple[list[bytes | float], Callable[..., bytes]]:
    """Each step has much the same names, so all but the values is worked out once."""
    heads = [_scalar_head(stem, name) for name in names]
    pack = struct.Struct("<" + "".join(f"{len(head)}sf" for head in heads)).pack
    fields: list[bytes | float] = [0.0] * (2 * len(heads))
    fields[::2] = heads
    return fields, pack


def histogram(tag: str, fitted: Buckets, count: int, total: float, squares: float) -> bytes:
    low, high, limits, counts = fitted
    size = _varint(len(limits))
    figures = _keyed_doubles(_MIN, low, _MAX, high, _NUM, count, _SUM, total, _SUM_SQUARES, squares)
    body = b"".join((figures, _BUCKET_LIMIT, size, limits, _BUCKET, size, counts))
    return _field(_ENTRY, _tag(tag) + _field(_HISTO, body))


def text(tag: str, content: str) -> bytes:
    shape = {"dim": [{"size": 1}]}
    return _tensor(tag, "text", dtype=types_pb2.DT_STRING, tensor_shape=shape, string_val=[_utf8(content)])


def _tensor(tag: str, plugin: str, **tensor: object) -> bytes:
    entry = summary_pb2.Summary.Value(tensor=tensor, metadata={"plugin_data": {"plugin_name": plugin}})
    return _field(_ENTRY, _tag(tag) + entry.SerializeToString())


@lru_cache(maxsize=2**16)
def _scalar_head(stem: str, name: str) -> bytes:
    return _field(_ENTRY, _tag(stem + name) + _SIMPLE_VALUE + _float(0))[:-4]


@lru_cache(maxsize=2**14)
def _tag(tag: str) -> bytes:
    return _field(_TAG, _utf8(tag))


def _utf8(content: str) -> bytes:
    return content.encode(errors="replace")


def _field(key: bytes, content: bytes) -> bytes:
    return key + _varint(len(content)) + content


@lru_cache(maxsize=4096)
def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
