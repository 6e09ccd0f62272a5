"""What hooklog asks of a GPU, counted on the stand-in. docs/performance.md gives these figures."""

from collections import Counter

import cases
import pytest
import torch
from fake_cuda import launches
from support import EVERYTHING, mlp, sgd

import hooklog

pytestmark = pytest.mark.usefixtures("stand_in")


def launches_by_name(operations):
    counts = Counter()
    for operation in operations:
        counts[operation.name] += operation.launches
    return counts


def added_to_each_step(folder, steps, rows=64, micro_batches=1, **options):
    """The launches of a watched model with five outputs, less those of the same step unwatched."""

    def count(enabled):
        model, data = mlp().cuda(), torch.randn(rows, 6).cuda()
        optimizer = sgd(model, 0.01)
        with hooklog.watch(model, folder, strict=True, enabled=enabled, **options) as watcher:
            for _ in range(steps):
                with launches.recording() as operations:
                    optimizer.zero_grad()
                    for _ in range(micro_batches):
                        model(data).square().mean().backward()
                    optimizer.step()
                yield launches_by_name(operations)
                watcher.flush()

    return [watched - plain for watched, plain in zip(list(count(True)), list(count(False)))]


@pytest.mark.parametrize(
    ("sizes", "expected"), [([1], 3), ([1] * 110, 3), ([1] * 111, 4), ([1] * 401, 7), ([320 * 65_536, 1], 4)]
)
def test_a_batched_norm_is_at_least_three_launches(sizes, expected):
    tensors = [torch.empty(1, device="cuda").expand(size) for size in sizes]
    with launches.recording() as operations:
        torch._foreach_norm(tensors)
    assert launches_by_name(operations) == {"_foreach_norm": expected}


def test_launches_of_a_step(folder, kernels):
    *_, unsampled, sampled = added_to_each_step(folder, 9, rows=3000, every=2)
    assert unsampled == {"mul": 1}  # the copy of the loss
    # Three batched norms serve all parameters: of their gradients, of those that the optimizer is given, and of their
    # values, which tell where a NaN was born. Then the loss, a corner of the last output, the packing (one for each
    # of two dtypes, and one to join them) and the copy.
    shared = Counter({"_foreach_norm": 3 * 3, "mul": 1, "copy_": 1, "cat": 3, "copy_to_host": 1})
    if kernels == "triton":
        # Two for each of five outputs, their gradients and the input.
        own = Counter(dict.fromkeys(["read_tiles", "finish"], 5 + 5 + 1))
    else:
        # Five for each output and the input, which give the outputs' units too. One for three gradients' units, and a
        # batched norm for each of five gradients.
        own = Counter(dict.fromkeys(["aminmax", "var_mean", "mul", "index_select", "linalg_vector_norm"], 5 + 1))
        own += {"linalg_vector_norm": 3, "_foreach_norm": 5 * 3}
    assert sampled == shared + own


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"every": 2}, [1, 0, 1, 0]), ({"every": 1, "record": EVERYTHING, "micro_batches": 2}, [1, 1, 1, 1])],
)
def test_one_copy_to_the_host_for_each_sampled_step(folder, options, expected):
    assert [counts["copy_to_host"] for counts in added_to_each_step(folder, 4, **options)] == expected


@pytest.mark.parametrize(("layer", "shape", "expected"), [("linear", (2048, 3072), 10), ("conv", (8, 64, 96, 128), 12)])
def test_a_bfloat16_output_and_its_gradient_take_few_passes(folder, layer, shape, expected):
    case = cases.Case(torch.randn(shape).bfloat16().cuda(), layers=[layer])

    def cost(enabled):
        with cases.recording(folder, enabled=enabled) as record:
            record(case)
            with launches.recording() as operations:
                record(case)
        return launches_by_name(operations), sum(operation.bytes_moved for operation in operations)

    (watched, watched_bytes), (plain, plain_bytes) = cost(True), cost(False)
    # The packing and the copy to the host serve the whole step.
    assert sum(count for name, count in (watched - plain).items() if name not in ("cat", "copy_to_host")) == expected
    # Six passes for the output, and two for its gradient.
    assert (watched_bytes - plain_bytes) / case.base.nbytes == pytest.approx(8, abs=0.02)
