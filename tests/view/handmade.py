"""Writes runs in hooklog's stored format directly, so that a test can choose every value and fault."""

import struct
import time
from pathlib import Path

import google_crc32c
from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.event_pb2 import Event

from hooklog import Finding
from hooklog.schema import documents, tags


def frame(data):
    def checksum(part):
        crc = google_crc32c.value(part)
        return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)

    length = struct.pack("<Q", len(data))
    return length + checksum(length) + data + checksum(data)


class Handmade:
    """One event file. Each call appends one record, which is on disk when the call returns."""

    def __init__(self, folder, layers=(), parameters=(), *, number=0, prefix="", version=1, name=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.path = self.folder / (name or f"events.out.tfevents.1700000000.host.1.{number}")
        self.prefix = prefix
        if not self.path.exists():
            self._append(Event(file_version="brain.Event:2"))
        if version is not None:
            self.document(tags.FORMAT, {"version": version, "hooklog": "9.9.9", "prefix": prefix})
        if layers or parameters:
            self.layers(layers, parameters)

    def layers(self, layers, parameters=(), step=0):
        fields = {
            "prefix": self.prefix,
            "layers": [{"name": name, "class": "Linear", "shape": [8, 16]} for name in layers],
            "parameters": [{"name": name, "layer": name.rpartition(".")[0], "shape": [16, 4]} for name in parameters],
        }
        self.document(tags.LAYERS, fields, step)

    def document(self, name, fields, step=0):
        self.text(tags.tag(tags.TEXT, name, self.prefix), documents.encode(name, fields), step)

    def finding(self, kind, layer, step, message="It looks wrong."):
        text = documents.encode_finding(Finding(kind, layer, step, message))
        self.text(tags.finding_tag(kind, layer, self.prefix), text, step)

    def text(self, tag, text, step=0):
        event = Event(step=step)
        value = event.summary.value.add(tag=tag)
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = types_pb2.DT_STRING
        value.tensor.tensor_shape.dim.add(size=1)
        value.tensor.string_val.append(text.encode())
        self._append(event)

    def step(self, step, values):
        """`values` maps a tag to a number, or to the edges and counts of a histogram."""
        event = Event(step=step)
        add = event.summary.value.add
        for tag, content in values.items():
            if isinstance(content, tuple):
                edges, counts = content
                histogram = add(tag=tag).histo
                histogram.min, histogram.max, histogram.num = edges[0], edges[-1], sum(counts)
                histogram.bucket_limit.extend(edges[1:])
                histogram.bucket.extend(counts)
            elif 0 < abs(content) < 1e-38 or 3e38 < abs(content) < float("inf"):
                value = add(tag=tag)
                value.metadata.plugin_data.plugin_name = "scalars"
                value.tensor.dtype = types_pb2.DT_DOUBLE
                value.tensor.double_val.append(content)
            else:
                add(tag=tag, simple_value=content)
        self._append(event)

    def _append(self, event):
        event.wall_time = time.time()
        with self.path.open("ab") as file:
            file.write(frame(event.SerializeToString()))
