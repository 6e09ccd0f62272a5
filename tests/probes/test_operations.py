"""Looking inside a model keeps the promises: the same training, nothing on other steps, each pass counted once."""

import copy
import gc
import sys
import weakref

import pytest
import torch
from insides import BOTH, Block, Mixer, attention_figures, by_hand, check, dispatched_top_2, record
from support import (
    HAS_FSDP2,
    TESTS,
    Logged,
    assert_same_figures,
    here,
    on_each_device,
    python_path,
    random_states,
    run_python,
    sgd,
    warns_once,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import hooklog


def blocks():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, batch_first=True)
    return nn.Sequential(Block(), Block(lambda q, k, v: (q @ k.mT / 8**0.5).softmax(-1) @ v), layer)


X = torch.randn(3, 12, 16, generator=torch.Generator().manual_seed(1)).requires_grad_()


def assert_same(logged, expected):
    assert logged.names("attention_entropy") == {"0.attn", "1.attn", "2.self_attn"}
    assert_same_figures(logged, expected)
    for name in ("0.moe", "1.moe"):
        found, wanted = (
            {step: list(histogram.bucket) for step, histogram in run[f"router_load/{name}"].items()}
            for run in (logged, expected)
        )
        assert found == wanted and sum(found[0]) == 72


@on_each_device
def test_training_is_the_same_bit_for_bit(folder):
    def trained(enabled):
        model = blocks().extend([Block(by_hand, dispatched_top_2), nn.TransformerEncoderLayer(16, 2, 16)])
        optimizer = sgd(model)
        with hooklog.watch(model, folder, record=BOTH, every=1, strict=True, enabled=enabled):
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.randn(2, 70, 16)).square().mean().backward()
                optimizer.step()
        return model.state_dict(), random_states()

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)
    assert len(Logged(folder).names("attention_entropy")) == 5


def test_no_mode_is_on_outside_a_sampled_forward(folder):
    def mix(*parts):
        modes.append(torch._C._len_torch_function_stack())
        if len(modes) == 3:
            raise KeyError
        return F.scaled_dot_product_attention(*parts)

    model, modes, stock = Mixer(mix), [], torch.overrides.has_torch_function
    with pytest.raises(KeyError), torch.device("cpu"):
        record(folder, model, lambda: model(X), steps=3, every=2)
    assert modes == [2, 1, 2] and not torch._C._len_torch_function_stack()
    assert torch.overrides.has_torch_function is stock


def test_no_tensor_is_kept(folder):
    def mix(query, key, value):
        logits = query @ key.mT
        weights, kept = logits.softmax(-1), weakref.ref(logits)
        del logits
        alive.append(kept() is not None)
        return weights @ value

    model, alive = Mixer(mix), []
    gc.disable()
    try:
        record(folder, model, lambda: model(X))
    finally:
        gc.enable()
    assert alive == [False]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("whole", [False, True])
@on_each_device
def test_recomputation_counts_once(tmp_path, reentrant, whole):
    def run(x):
        for part in [model] if whole else model:
            x = checkpoint(part, x, use_reentrant=reentrant)
        return x

    model, x = blocks(), X.detach().to(here()).requires_grad_()
    assert_same(record(tmp_path / "a", model, lambda: run(x)), record(tmp_path / "b", model, lambda: model(x)))


@on_each_device
def test_only_training_passes_and_captures_count(folder):
    model, x, other = blocks().eval(), X.to(here()), 3 * torch.randn(2, 5, 16)
    with hooklog.watch(model, folder, record=BOTH, flight_recorder=2, strict=True) as watcher:
        with torch.no_grad():
            model(other)
        model(other)
        model(x).sum().backward()
        sgd(model, 0.0).step()
        with watcher.capture("val"), torch.no_grad():
            model[0](other)
    logged = Logged(folder)
    check(logged, "0.attn", attention_figures(model[0].attn.logits(x)))
    captured = attention_figures(model[0].attn.logits(other))
    check(logged, "0.attn", {f"val_{metric}": value for metric, value in captured.items()}, step=1)


def compiled(model, how):
    options = {"backend": "inductor" if how == "inductor" else "aot_eager", "fullgraph": True}
    if how in ("blocks", "checkpointed blocks"):
        model[0].compile(**options)
        model[1], model[2] = torch.compile(model[1], **options), torch.compile(model[2], **options)
    if how == "checkpointed blocks":
        return lambda x: checkpoint(model, x, use_reentrant=False)
    if how == "checkpoint inside":
        return torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), **options)
    if how == "function":
        return torch.compile(lambda x: model(x), **options)
    return model if how == "blocks" else torch.compile(model, dynamic=how == "dynamic", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", ["model", "function", "blocks", "dynamic", "checkpointed blocks", "checkpoint inside", "inductor"]
)
def test_compiled_code_gives_the_same_figures(tmp_path, how):
    torch.compiler.reset()
    model = blocks()
    plain = copy.deepcopy(model)
    run, options = compiled(model, how), {"steps": 3, "every": 2}
    logged = record(tmp_path / "compiled", model, lambda: run(X), **options)
    assert_same(logged, record(tmp_path / "eager", plain, lambda: plain(X), **options))


@pytest.mark.slow
def test_an_unsampled_step_runs_the_unwatched_graph(folder):
    def backend(module, _):
        graphs.append([str(node.target) for node in module.graph.nodes if node.op.startswith("call")])
        return module

    torch.compiler.reset()
    model, graphs = nn.Sequential(Block(), Block()), []
    run = torch.compile(model, backend=backend, fullgraph=True)
    run(X)
    logged = record(folder, model, lambda: run(X), steps=5, every=2)
    assert len(graphs) == 2 and logged.steps("attention_entropy") == [0, 2, 4]
    assert sum(logged["router_load/1.moe"][4].bucket) == 72


@pytest.mark.slow
def test_a_graph_break_in_a_router_is_one_warning(folder):
    torch.compiler.reset()
    model = nn.Sequential(Block(route=dispatched_top_2), Block(route=dispatched_top_2))
    run = torch.compile(model, backend="aot_eager")
    with warns_once("torch.compile ran 0.moe"):
        logged = record(folder, model, lambda: run(X), steps=2)
    check(logged, "0.attn", attention_figures(model[0].attn.logits(X)))


@pytest.mark.slow
@pytest.mark.skipif(not HAS_FSDP2, reason="this torch cannot run FSDP2 on a CPU")
def test_ranks_pool_to_the_joined_batch(tmp_path):
    code = """
        import os, sys, torch
        from insides import record
        from test_operations import X, blocks
        from torch.distributed.fsdp import fully_shard

        rank = 0 if os.fork() else 1
        torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
        mine = X.split([1, 2])[rank].detach()
        wrapped = torch.nn.parallel.DistributedDataParallel(blocks(), find_unused_parameters=True)
        record(f"{sys.argv[1]}/ddp", wrapped, lambda: wrapped(mine))
        sharded = blocks()
        for part in (sharded[0].moe.gate, *sharded, sharded):
            fully_shard(part)
        record(f"{sys.argv[1]}/fsdp2", sharded, lambda: sharded(mine))
        torch.distributed.barrier()
        os._exit(0)
    """
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    run_python(code, tmp_path, PYTHONPATH=python_path(TESTS, TESTS / "probes"), GLOO_SOCKET_IFNAME=loopback)
    model = blocks()
    expected = record(tmp_path / "one", model, lambda: model(X))
    for name in ("ddp", "fsdp2"):
        assert_same(Logged(tmp_path / name), expected)


def test_a_live_run_can_turn_them_on_and_off(folder):
    model = blocks()
    optimizer = sgd(model, 0.0)
    with hooklog.watch(model, folder, every=1, strict=True) as watcher:
        for rows in (["attention"], ["routing"], ["activations"], BOTH):
            model(X).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            watcher.configure(record=rows)
    assert [Logged(folder).steps(name) for name in ("attention_entropy", "router_load", "activations")] == [
        [1],
        [2],
        [0, 3],
    ]
