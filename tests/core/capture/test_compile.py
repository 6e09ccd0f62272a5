"""torch.compile: one twin for each graph, no graph break, and eager's figures."""

import copy
from functools import partial

import pytest
import torch
import torch._inductor.config
from support import (
    EVERYTHING,
    Logged,
    assert_same_figures,
    here,
    mlp,
    on_each_device,
    sgd,
    train,
)
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import hooklog

pytestmark = pytest.mark.slow

LIMIT = "recompile_limit" if torch.__version__ >= "2.7" else "cache_size_limit"
needs_partitions = pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch does not split CUDA graphs")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    with torch._dynamo.config.patch(
        {LIMIT: 8, f"accumulated_{LIMIT}": 256, f"fail_on_{LIMIT.replace('size_', '')}_hit": True}
    ):
        yield


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(8, 16), nn.ReLU(inplace=True), nn.Linear(16, 8)

    def forward(self, hidden):
        return hidden + hooklog.tap("branch", self.down(self.act(self.up(hidden))) * 0.1)


class Net(nn.Module):
    def __init__(self, blocks=2, call=None):
        super().__init__()
        self.stem, self.call = nn.Linear(6, 8), call
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))

    def forward(self, data):
        hidden = self.stem(data)
        for block in self.blocks:
            hidden = block(hidden) if self.call is None else self.call(block, hidden)
        return hidden


def whole(model, compile_):
    return compile_(model)


def in_place(model, compile_):
    model.compile(**compile_.keywords)
    return model


def per_block(model, compile_):
    for block in model.blocks:
        block.compile(**compile_.keywords)
    return model


def wrapped_blocks(model, compile_):
    model.blocks = nn.ModuleList(map(compile_, model.blocks))
    return model


def function(model, compile_):
    return compile_(lambda data: model(data) * 1)


def run(
    model,
    prepare,
    folder,
    backend="aot_eager",
    sizes=(4,) * 5,
    watch_first=False,
    warm=False,
    compile_options=(),
    **options,
):
    """Train a copy, compiled if there is a backend and watched if there is a folder."""
    torch.compiler.reset()
    torch.manual_seed(0)
    model, counter = copy.deepcopy(model), CompileCounterWithBackend(backend)
    options = {"every": 2, "strict": True, "enabled": folder is not None, **options}
    watcher = hooklog.watch(model, folder, **options) if watch_first else None
    compile_ = partial(torch.compile, backend=counter, **{"fullgraph": True, **dict(compile_options)})
    forward = model if backend is None else prepare(model, compile_)
    if warm:
        forward(torch.ones(sizes[0], 3, 6)).sum().backward()
    optimizer = sgd(model)
    with watcher or hooklog.watch(forward if isinstance(forward, nn.Module) else model, folder, **options):
        for size in sizes:
            optimizer.zero_grad()
            forward(torch.randn(size, 3, 6)).square().mean().backward()
            optimizer.step()
    return [graph.code for graph in counter.graphs], list(model.parameters())


def check(tmp_path, model, prepare, **options):
    run(model, prepare, tmp_path / "eager", **{**options, "backend": None})
    plain_graphs, plain_parameters = run(model, prepare, None, **options)
    graphs, parameters = run(model, prepare, tmp_path / "compiled", **options)
    assert_same_figures(Logged(tmp_path / "compiled"), Logged(tmp_path / "eager"))
    assert all(
        map(torch.allclose if options.get("backend") == "inductor" else torch.equal, parameters, plain_parameters)
    )
    assert [code for code in graphs if "_observe" not in code] == plain_graphs
    assert len(graphs) == 2 * len(plain_graphs)


@pytest.mark.parametrize(
    "when", [{}, {"watch_first": True}, {"warm": True}], ids=["after compile", "before", "after a call"]
)
@pytest.mark.parametrize("prepare", [whole, in_place, per_block, function])
def test_one_twin_and_eagers_figures(tmp_path, prepare, when):
    check(tmp_path, Net(), prepare, **when)


@pytest.mark.parametrize("prepare", [per_block, wrapped_blocks])
def test_32_blocks_share_one_twin(tmp_path, prepare):
    check(tmp_path, Net(32), prepare)


@on_each_device
def test_every_record_row_in_a_sequential(tmp_path):
    check(tmp_path, mlp(), whole, record=EVERYTHING)


def test_inductor(tmp_path):
    check(tmp_path, Net(1), whole, backend="inductor")


def test_dynamic_shapes(tmp_path):
    check(tmp_path, Net(), whole, sizes=(4, 5, 7, 9, 11), compile_options={"dynamic": True})


@pytest.mark.parametrize("prepare", [whole, per_block], ids=["inside", "outside"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(tmp_path, prepare, reentrant):
    check(tmp_path, Net(call=partial(checkpoint, use_reentrant=reentrant)), prepare)


def test_a_graph_break_in_the_model(tmp_path):
    def call(block, hidden):
        torch._dynamo.graph_break()
        return block(hidden)

    check(tmp_path, Net(call=call), whole, compile_options={"fullgraph": False})


def test_twins_never_use_up_the_recompile_limit(tmp_path):
    sizes = [size for size in (2, 3, 4) for _ in range(2)]
    with torch._dynamo.config.patch({LIMIT: 3}):
        graphs, _ = run(Net(1), whole, tmp_path, sizes=sizes, compile_options={"dynamic": False})
    assert len(graphs) == 6


def test_the_flight_recorder_needs_only_the_twin(tmp_path):
    graphs, _ = run(Net(), whole, tmp_path, flight_recorder=3)
    assert len(graphs) == 1 and Logged(tmp_path).steps() == [0, 2, 4]


@pytest.mark.parametrize("scaled", [False, True])
@on_each_device
def test_a_compiled_train_step(tmp_path, scaled):
    def fit(folder, backend):
        torch.compiler.reset()
        torch.manual_seed(0)
        model, counter = Net(), CompileCounterWithBackend(backend)
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(here(), enabled=scaled)

        def step(data):
            scaler.scale(model(data).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        step = torch.compile(step, backend=counter) if backend else step
        with hooklog.watch(model, folder, every=2, strict=True, enabled=folder is not None):
            for _ in range(6):
                step(torch.randn(4, 6))
        return [graph.code for graph in counter.graphs]

    fit(tmp_path / "eager", None)
    plain, graphs = fit(None, "aot_eager"), fit(tmp_path / "compiled", "aot_eager")
    assert_same_figures(Logged(tmp_path / "compiled"), Logged(tmp_path / "eager"))
    assert {code for code in graphs if "_observe" not in code} <= set(plain)
    assert len(graphs) <= len(plain) + 1


def test_the_models_attribute_writes_survive(folder):
    class Counting(Net):
        calls = 0

        def forward(self, data):
            self.hidden = super().forward(data)
            self.calls += 1
            return self.hidden * 2

    model = Counting()
    compiled, optimizer = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True), sgd(model)
    with hooklog.watch(model, folder, every=2):
        for step in range(3):
            output = compiled(torch.randn(4, 6))
            assert model.calls == step + 1 and torch.equal(model.hidden * 2, output)
            output.sum().backward()
            optimizer.step()


@pytest.mark.parametrize("prepare", [whole, function, per_block])
@pytest.mark.parametrize("training_mode", [True, False])
def test_compiled_validation_is_left_out_unless_captured(folder, prepare, training_mode):
    model = Net()
    forward = prepare(model, partial(torch.compile, backend="aot_eager", fullgraph=True, dynamic=False))
    with hooklog.watch(model, folder, strict=True) as watcher:
        with torch.no_grad():
            forward(torch.randn(9, 6))
        model.eval()
        forward(torch.randn(4, 6) + 1000)
        with watcher.capture("val"), torch.no_grad():
            forward(torch.randn(9, 6))
        model.train(training_mode)
        (forward(torch.randn(4, 6)).sum() + forward(torch.randn(4, 6)).sum()).backward()
        sgd(model).step()
    logged = Logged(folder)
    assert (logged["activations/blocks.1.up"][0].num, logged["val_activations/blocks.1.up"][0].num) == (8 * 16, 9 * 16)
    assert logged["activation_max/stem"][0] < 10


def test_a_transformers_llama(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    def fit(folder, compiled):
        torch.manual_seed(0)
        config = LlamaConfig(
            vocab_size=50,
            hidden_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=16,
            use_cache=False,
        )
        model, tokens = LlamaForCausalLM(config), torch.randint(50, (2, 6))
        forward = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
        with hooklog.watch(forward, folder, strict=True):
            forward(input_ids=tokens, labels=tokens).loss.backward()
            sgd(model).step()
        return Logged(folder)

    assert_same_figures(fit(tmp_path / "compiled", True), fit(tmp_path / "eager", False))


@needs_partitions
def test_the_recording_op_stays_out_of_cuda_graphs():
    hooklog.watch  # noqa: B018 (loads the op)
    assert torch.Tag.cudagraph_unsafe in torch.ops.hooklog.record.default.tags


def test_the_trials_of_a_sweep_share_their_graphs(tmp_path):
    counter = CompileCounterWithBackend("eager")
    for trial in range(10):
        model = Net(1)
        with hooklog.watch(model, tmp_path / str(trial), strict=True):
            train(torch.compile(model, backend=counter), 2)
        assert "activations/blocks.0.up" in Logged(tmp_path / str(trial))
    assert counter.frame_count == 2


def test_an_unwatched_compiled_model_is_compiled_once(folder):
    model, counter = mlp(), CompileCounterWithBackend("eager")
    teacher, optimizer = torch.compile(mlp().requires_grad_(False), backend=counter), sgd(model)
    with hooklog.watch(model, folder, every=2, strict=True):
        for _ in range(4):
            teacher(torch.ones(4, 6))
            train(model, 1, optimizer)
    assert counter.frame_count == 1


def test_dynamos_settings_stay_the_users(folder):
    model, settings = Net(1), torch._dynamo.config.get_config_copy()
    with hooklog.watch(model, folder, every=2):
        train(torch.compile(model, backend="eager"), 2)
        assert torch._dynamo.config.get_config_copy() == settings
    assert torch._dynamo.config.get_config_copy() == settings


@pytest.mark.parametrize("sizes", [[4] * 8, [4, 5, 6, 7, 8, 9, 4, 5]], ids=["one shape", "many"])
def test_forbidding_recompiles_fails_only_where_it_would_unwatched(folder, sizes):
    model, warm_up = Net(1), 1 + (len(set(sizes)) > 1)
    compiled, optimizer = torch.compile(model, backend="eager"), sgd(model)
    with hooklog.watch(model, folder, every=3, strict=True):
        for step, size in enumerate(sizes):
            with torch.compiler.set_stance("fail_on_recompile" if step >= warm_up else "default"):
                train(compiled, 1, optimizer, (size, 6))
            if step >= 5:
                with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="recompile"):
                    compiled(torch.ones(2, 2, 6))
    assert list(Logged(folder)["activations/stem"]) == [0, 3, 6]


@needs_partitions
def test_under_cuda_graphs_no_output_is_kept_alive_to_be_recorded_last(folder, monkeypatch):
    from torch._inductor.scheduler import Scheduler

    def records(node):
        return "hooklog" in str(getattr(node.node, "op_overload", ""))

    class ScheduledError(Exception):
        pass

    def stop(scheduler):
        order.extend("record" if records(node) else "compute" for node in scheduler.nodes)
        raise ScheduledError

    # On a CPU no op can be in a CUDA graph. On a GPU every op but ours can.
    monkeypatch.setattr(Scheduler, "should_partition", lambda _, node, **__: records(node))
    monkeypatch.setattr(Scheduler, "compute_last_usage", stop)
    model, order = nn.Sequential(*(nn.Linear(6, 6) for _ in range(4))), []
    with (
        torch._inductor.config.patch({"cpp.vec_isa_ok": False, "fx_graph_cache": False}),
        hooklog.watch(model, folder),
        pytest.raises(Exception, match="ScheduledError"),
    ):
        torch.compile(model, mode="reduce-overhead")(torch.ones(8, 6))
    assert " ".join(order).count("compute record") == 4
