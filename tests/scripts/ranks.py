"""Scenarios for real processes over gloo. Run under torchrun with a folder and scenario names.

Each rank leaves its warnings and results in `<folder>/<scenario>.<rank>.json`.
"""

import json
import math
import os
import sys
import time
import warnings
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest import mock

import syncs
import torch
import torch.distributed as dist
from support import EVERYTHING, sgd, unit, x
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import hooklog
from hooklog import outbox
from hooklog.outbox import Outbox
from hooklog.publish import exchange

# On a GPU all ranks share one, which gloo allows.
DEVICE = os.environ.get("HOOKLOG_TEST_DEVICE", "cpu")
OPTIONS = {"every": 1, "record": EVERYTHING, "strict": True}
# Steps, micro-batches, rows, features.
DATA = torch.randn(3, 2, 8, 6, generator=torch.Generator().manual_seed(1)).to(DEVICE)


def build():
    """Three outputs, so that FSDP2's shards are uneven and, on four ranks, one is empty."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 2400), nn.ReLU(), nn.Linear(2400, 8), nn.Tanh(), nn.Linear(8, 3))
    model[0].bias.data[:600] = -50
    return model.to(DEVICE)


def fit(model, part=0, parts=1, quietly=lambda last: nullcontext(), data=DATA):
    # On CUDA the default is `foreach`, which refuses a model that is only in part tensor parallel.
    optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
    for micro_batches in data:
        optimizer.zero_grad()
        for index, batch in enumerate(micro_batches, 1):
            with quietly(index == len(micro_batches)):
                (model(batch.chunk(parts)[part]).square().mean() / len(micro_batches)).backward()
        optimizer.step()


def mine():
    return dist.get_rank(), dist.get_world_size()


def mesh(*shape, names=None):
    return init_device_mesh(DEVICE, shape or (dist.get_world_size(),), mesh_dim_names=names)


def sharded(model, on):
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=on)
    return model


def ddp(folder):
    model = DistributedDataParallel(build())
    with hooklog.watch(model, folder, **OPTIONS) as watcher:
        fit(model, *mine(), lambda last: nullcontext() if last else model.no_sync())
    unwatched = DistributedDataParallel(build())
    fit(unwatched, *mine(), lambda last: nullcontext() if last else unwatched.no_sync())
    identical = all(map(torch.equal, model.parameters(), unwatched.parameters()))
    return {"log_dir": watcher.log_dir, "identical": identical, "findings": len(watcher.findings)}


def ddp_bypassed(folder, watches_the_wrapper=True):
    model = nn.Sequential(nn.Linear(6, 16), nn.Linear(16, 3)).to(DEVICE)
    watcher = None if watches_the_wrapper else hooklog.watch(model, folder, **OPTIONS)
    wrapper = DistributedDataParallel(model)
    with watcher or hooklog.watch(wrapper, folder, **OPTIONS) as watcher:
        fit(wrapper.module, *mine())
    return [[found.kind, found.layer, found.step] for found in watcher.findings]


def ddp_bypassed_and_made_after_watch(folder):
    return ddp_bypassed(folder, watches_the_wrapper=False)


def ddp_wrapped_after_watch(folder):
    model = build()
    with hooklog.watch(model, folder, **OPTIONS):
        fit(DistributedDataParallel(model, gradient_as_bucket_view=True), *mine())


def ddp_compiled(folder):
    model = DistributedDataParallel(build())
    with hooklog.watch(model, folder, every=2, strict=True):
        fit(torch.compile(model, backend="aot_eager"), *mine())


def fsdp2(folder):
    model = sharded(build(), mesh())
    with hooklog.watch(model, folder, **OPTIONS):
        fit(model, *mine(), lambda last: nullcontext(model.set_requires_gradient_sync(last)))


def fsdp2_sharded_after_watch(folder):
    model = build()
    with hooklog.watch(model, folder, **OPTIONS):
        fit(sharded(model, mesh()), *mine())


def hsdp(folder):
    model = sharded(build(), mesh(2, 2, names=("replicate", "shard")))
    with hooklog.watch(model, folder, **OPTIONS):
        fit(model, *mine())


def split(model, on, local_output):
    return parallelize_module(model, on, {"0": ColwiseParallel(use_local_output=local_output), "2": RowwiseParallel()})


def tensor_parallel(folder, local_output=False):
    model = split(build(), mesh(), local_output)
    with hooklog.watch(model, folder, **OPTIONS):
        fit(model)


def tensor_parallel_plain_outputs(folder):
    tensor_parallel(folder, local_output=True)


def fsdp2_with_tensor_parallel(folder):
    both = mesh(2, 2, names=("data", "tensor"))
    model = sharded(split(build(), both["tensor"], local_output=False), both["data"])
    with hooklog.watch(model, folder, **OPTIONS):
        fit(model, both["data"].get_local_rank(), 2)


def fsdp1(folder, use_orig_params=False):
    model = FullyShardedDataParallel(build(), device_id=torch.device(DEVICE), use_orig_params=use_orig_params)
    with hooklog.watch(model, folder, **OPTIONS):
        fit(model, *mine())


def fsdp1_with_original_parameters(folder):
    fsdp1(folder, use_orig_params=True)


def one_and_five(folder):
    model = DistributedDataParallel(unit().to(DEVICE))
    with hooklog.watch(model, folder, strict=True):
        model(x((1, 5)[dist.get_rank()]).to(DEVICE)).sum().backward()
        sgd(model).step()


def nan_on_the_last_rank(folder, **options):
    data = DATA.clone()
    data[1, 0, -1, 0] = math.nan
    model = DistributedDataParallel(build())
    with hooklog.watch(model, folder, **{"every": 1, "strict": True, **options}) as watcher:
        fit(model, *mine(), data=data)
    return [[found.kind, found.layer, found.step] for found in watcher.findings]


def flight_recorder(folder):
    return nan_on_the_last_rank(folder, every=50, flight_recorder=4)


def incident_before_an_older_sample(folder):
    """Rank 0 hears of step 1's NaN while it still waits for step 0's figures, which are finite."""
    held, send, send_incident = [], exchange.Exchange.send, exchange.Exchange.send_incident

    def send_both(self, incident):
        send_incident(self, incident)
        send(self, held.pop())

    with mock.patch.multiple(
        exchange.Exchange, send=lambda _, report: held.append(report) or True, send_incident=send_both
    ):
        return flight_recorder(folder)


def scaler_overflow(folder):
    model, scaler = DistributedDataParallel(unit().to(DEVICE)), torch.amp.GradScaler(DEVICE)
    optimizer = sgd(model, 0)
    with hooklog.watch(model, folder, strict=True, diagnose=False):
        for values in ((1, 1e36), (1, 5), (7, 7)):
            optimizer.zero_grad()
            scaler.scale(model(x(values[dist.get_rank()]).to(DEVICE)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()


def capture_on_every_rank(folder):
    model = DistributedDataParallel(build())
    with hooklog.watch(model, folder, strict=True) as watcher:
        fit(model, *mine())
        with torch.no_grad(), watcher.capture("val"):
            model(DATA[0, 0])


class Lone(nn.Sequential):
    """Ranks pair their watchers by class and count. This one's count is apart from the other scenarios'."""


def impatient():
    return mock.patch.object(exchange, "WAIT_SECONDS", 0.5)


def only_rank_0_watches(folder, wrap=DistributedDataParallel):
    model = wrap(Lone(*build()))
    with impatient(), hooklog.watch(model, folder, **OPTIONS) if dist.get_rank() == 0 else nullcontext():
        fit(model, *mine())


def only_rank_0_watches_fsdp2(folder):
    only_rank_0_watches(folder, lambda model: sharded(model, mesh()))


def large_message(folder):
    """12 MB from each rank, where a TCPStore takes at most 8 MB under one key."""
    model = DistributedDataParallel(nn.Linear(6, 3000).to(DEVICE))
    with hooklog.watch(model, folder, histogram_values=None, strict=True):
        model(torch.randn(1000, 6, device=DEVICE)).sum().backward()
        sgd(model).step()


def only_rank_1_watches(folder):
    model = DistributedDataParallel(build())
    with impatient(), hooklog.watch(model, folder, prefix="lone", **OPTIONS) if dist.get_rank() else nullcontext():
        fit(model, *mine())


def unrelated_models(folder):
    """As the stages of a pipeline are."""
    model = build()
    with hooklog.watch(model, folder, **OPTIONS):
        fit(model, *mine())


def clock_options(folder):
    try:
        hooklog.watch(build(), folder, min_seconds=1)
    except hooklog.ConfigError as error:
        return str(error)


def slow_to_start(folder):
    """Rank 1 is not heard of until rank 0 has a sample to pool, as when `watch` comes before the process group."""
    model, join, collect = DistributedDataParallel(build()), Outbox._join_ranks, exchange.Exchange.collect
    collecting = Path(f"{folder}.collecting")

    def join_late(self):
        while dist.get_rank() and not collecting.exists():
            time.sleep(0.02)
        time.sleep(0.3 * dist.get_rank())
        join(self)

    with mock.patch.object(Outbox, "_join_ranks", join if dist.get_rank() == 0 else lambda _: None):
        watcher = hooklog.watch(model, folder, **OPTIONS)
    with (
        mock.patch.object(Outbox, "_join_ranks", join_late),
        mock.patch.object(exchange.Exchange, "collect", lambda *given: collecting.touch() or collect(*given)),
        watcher,
    ):
        fit(model, *mine())


def elastic_restart(folder):
    """The store still holds what the last attempt left unread, and each node has counted other restarts."""
    model = DistributedDataParallel(build())
    before = outbox._watchers_made.copy()
    with (
        mock.patch.object(exchange.Exchange, "collect", lambda *_: {}),
        warnings.catch_warnings(record=True),
        hooklog.watch(model, f"{folder}.before", **OPTIONS),
    ):
        fit(model, *mine(), data=DATA * 2)
    dist.barrier()
    model = DistributedDataParallel(build())
    with (
        mock.patch.object(outbox, "_watchers_made", before.copy()),
        mock.patch.dict(os.environ, TORCHELASTIC_RESTART_COUNT=str(dist.get_rank())),
        hooklog.watch(model, folder, **OPTIONS),
    ):
        fit(model, *mine())


def lagging_rank(folder):
    """Rank 1's background thread is held up until rank 0 has written all its steps."""
    exchange.WAIT_SECONDS, send, done = 0.5, exchange.Exchange.send, Path(f"{folder}.done")

    def send_late(self, report):
        while report.facts.step and not done.exists():
            time.sleep(0.02)
        return send(self, report)

    model = DistributedDataParallel(build())
    with hooklog.watch(model, folder, **OPTIONS) as watcher:
        exchange.Exchange.send = send_late
        fit(model, *mine(), data=DATA[:1])
        watcher.flush()
        dist.barrier()
        fit(model, *mine(), data=DATA[1:])
    done.touch()
    exchange.Exchange.send = send


def dead_rank(folder):
    """It must come last: rank 1 ends without a word, before its last sample is sent."""
    exchange.WAIT_SECONDS = 0.5
    model = DistributedDataParallel(build())
    with hooklog.watch(model, folder, **OPTIONS) as watcher:
        fit(model, *mine(), data=DATA[:2])
        watcher.flush()
        dist.barrier()
        if dist.get_rank() == 1:
            exchange.Exchange.send = lambda *_: time.sleep(600)
        fit(model, *mine(), data=DATA[2:])
        dist.barrier()
        if dist.get_rank() == 1:
            os._exit(0)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
    root, *names = sys.argv[1:]
    for name in names:
        dist.barrier()
        with warnings.catch_warnings(record=True) as caught, ExitStack() as stack:
            warnings.simplefilter("always")
            if DEVICE == "cuda":
                stack.enter_context(syncs.none_from_hooklog())
            result = globals()[name](f"{root}/{name}")
        said = [str(warning.message) for warning in caught if warning.category is hooklog.HookLogWarning]
        Path(root, f"{name}.{dist.get_rank()}.json").write_text(json.dumps({"warnings": said, "result": result}))
