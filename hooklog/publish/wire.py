"""Events and their entries, in protobuf's wire format.

A sample has thousands of entries, and joining their bytes takes a fraction of the time that setting fields does.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import repeat

import numpy as np
from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2

from hooklog.publish.histograms import Histogram

# The range in which float32 keeps three digits or more.
_LEAST, _MOST = 1e-41, float(np.finfo(np.float32).max)

# A key is a field's number times 8, plus 1 for a double, 2 for bytes or 5 for a float.
_SUMMARY, _ENTRY, _TAG, _SIMPLE_VALUE, _HISTO = b"\x2a", b"\x0a", b"\x0a", b"\x15", b"\x2a"
_MIN, _MAX, _NUM, _SUM, _SUM_SQUARES, _BUCKET_LIMIT, _BUCKET = 0x09, 0x11, 0x19, 0x21, 0x29, b"\x32", b"\x3a"
_float, _keyed_doubles = struct.Struct("<f").pack, struct.Struct("<" + "Bd" * 5).pack


def event(step: int, wall_time: float, entries: Sequence[bytes]) -> bytes:
    head: bytes = event_pb2.Event(step=step, wall_time=wall_time).SerializeToString()
    return head + _field(_SUMMARY, b"".join(entries))


def scalars(stem: str, values: Mapping[str, float]) -> list[bytes]:
    """Each is tagged with `stem` and its name."""
    return [
        head + _float(value)
        if _LEAST <= abs(value) <= _MOST or not value or not math.isfinite(value)
        # An ordinary scalar is float32, which would turn this into 0 or inf.
        else _tensor(stem + name, "scalars", dtype=types_pb2.DT_DOUBLE, double_val=[value])
        for head, (name, value) in zip(map(_scalar_head, repeat(stem), values), values.items())
    ]


def histogram(tag: str, fitted: Histogram, count: int, total: float, squares: float) -> bytes:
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
