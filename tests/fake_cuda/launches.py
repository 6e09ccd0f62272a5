"""Record the stand-in's operations, and say how many launches CUDA would make of each.

A launch is a kernel or a copy that the host queues. The counts are lower bounds: a reduction that spans several
thread blocks also queues a memset, and when it does so depends on the GPU.
"""

from contextlib import contextmanager
from math import ceil
from typing import NamedTuple

from . import listening

# From ATen's MultiTensorApply.cuh, ForeachReduceOp.cu and Shape.cu, for CUDA 12. For CUDA 13 the batches are larger.
CHUNK_VALUES, CHUNKS_IN_A_BATCH, TENSORS_IN_A_BATCH = 65_536, 320, 110
NORMS_FINISHED_AT_ONCE = 400
INPUTS_OF_A_CAT = 128


class Operand(NamedTuple):
    is_written: bool
    count: int
    item_bytes: int


class Operation(NamedTuple):
    name: str
    operands: list[Operand]

    @property
    def launches(self):
        inputs = [operand.count for operand in self.operands if operand.count and not operand.is_written]
        if self.name == "_foreach_norm":
            # It zeroes a buffer, sums the chunks of each batch into that, and then joins each tensor's sums.
            return 1 + _batches(inputs) + ceil(len(inputs) / NORMS_FINISHED_AT_ONCE)
        if self.name == "cat":
            return ceil(len(inputs) / INPUTS_OF_A_CAT)
        return int(any(operand.count for operand in self.operands))

    @property
    def bytes_moved(self):
        """`index_select` reads only what it writes."""
        touched = [operand for operand in self.operands if operand.is_written or self.name != "index_select"]
        return sum(operand.count * operand.item_bytes for operand in touched)


def _batches(sizes):
    """A batch ends when it has its fill of tensors or of chunks. A tensor may span two."""
    batches = tensors = chunks = 0
    for size in sizes:
        full, chunks = divmod(chunks + ceil(size / CHUNK_VALUES), CHUNKS_IN_A_BATCH)
        batches, tensors = batches + full, int(chunks > 0) if full else tensors + 1
        if tensors == TENSORS_IN_A_BATCH:
            batches, tensors, chunks = batches + 1, 0, 0
    return batches + (chunks > 0)


def _parse(line):
    name, *operands = line.split()
    fields = (operand.split(",") for operand in operands)
    return Operation(name, [Operand(kind == "w", int(count), int(size)) for kind, count, size in fields])


@contextmanager
def recording():
    """Gives a list that gains each operation on the device, from any thread."""
    operations = []
    with listening("operation", lambda line: operations.append(_parse(line))):
        yield operations
