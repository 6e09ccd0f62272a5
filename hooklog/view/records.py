"""The framing of an event file: each record is a length, its checksum, the data and the data's checksum."""

import struct
import warnings
from collections.abc import Iterator
from typing import IO

import google_crc32c

from hooklog.errors import HookLogWarning

_HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4


def records(stream: IO[bytes], size: int, name: str) -> Iterator[bytes]:
    """The intact records in the first `size` bytes.

    An unfinished last record is normal in a file that is being written, so only damage is warned about.
    """
    offset = 0
    damaged: list[int] = []
    while len(header := stream.read(_HEADER.size)) == _HEADER.size:
        length, expected = _HEADER.unpack(header)
        if _checksum(header[:8]) != expected:
            _warn(f"{name} is damaged at byte {offset}; the {size - offset} bytes from there are left out.")
            break
        end = offset + _HEADER.size + length + _CHECKSUM_BYTES
        if end > size:
            break
        data = stream.read(length)
        if _checksum(data) == int.from_bytes(stream.read(_CHECKSUM_BYTES), "little"):
            yield data
        else:
            damaged.append(offset)
        offset = end
    if damaged:
        _warn(f"{name} is damaged at byte {damaged[0]}; records left out for a bad checksum: {len(damaged)}.")


def _checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def _warn(message: str) -> None:
    warnings.warn(message, HookLogWarning, stacklevel=2)
