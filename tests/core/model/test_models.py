"""Which model: awkward outputs, checkpoints, copies, transforms and passes that are not training."""

import copy
import dataclasses
import gc
import io
import pickle
import weakref
from collections import namedtuple
from functools import partial

import pytest
import torch
from support import (
    EVERYTHING,
    Logged,
    Reference,
    assert_same_figures,
    carries_hooks,
    has_hooks,
    mlp,
    on_each_device,
    run_python,
    sgd,
    train,
    unit,
    warns_once,
    x,
)
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import hooklog

approx = pytest.approx


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


@pytest.mark.parametrize("shape", [(8, 6), (4, 5, 6), (64, 50, 6)])
@pytest.mark.parametrize("norm", [nn.Identity, lambda: nn.LayerNorm(16)])
@on_each_device
def test_values_and_gradient_from_before_an_in_place_relu(folder, shape, norm):
    model, data = nn.Sequential(nn.Linear(6, 16), nn.ReLU(True), norm(), nn.Linear(16, 3)), torch.randn(shape)
    twin = copy.deepcopy(model).double()
    with hooklog.watch(model, folder, record=EVERYTHING, strict=True) as watcher:
        model(data).square().sum().backward()
        sgd(model).step()
    reference = Reference(twin, watcher.layers, in_place_safe=True)
    twin(data.double()).square().sum().backward()
    logged = Logged(folder)
    reference.check(logged)
    assert logged["inputs/1"][0].min == logged["activation_min/0"][0] < 0
    assert logged["grad_input_norm/1"][0] == approx(logged["grad_output_norm/0"][0])


def test_a_view_of_an_input_does_not_take_other_consumers_gradients(folder):
    model = nn.ModuleDict({"first": nn.Linear(6, 6), "flatten": nn.Flatten()})
    with hooklog.watch(model, folder):
        hidden = model.first(torch.randn(2, 3, 6))
        (model.flatten(hidden).sum() + 9 * hidden.sum()).backward()
        sgd(model).step()
    logged = Logged(folder)
    assert (logged["grad_output_norm/flatten"][0], logged["grad_output_norm/first"][0]) == (6, 60)


def test_a_view_of_an_input_changed_in_place_is_left_out_and_named(folder):
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Flatten(), nn.ReLU(True))
    with warns_once("1 gives or takes a view"), hooklog.watch(model, folder):
        train(model, 1, batch=(4, 2, 3))
    assert Logged(folder).names("grad_output_norm") == {"0", "2"}


@dataclasses.dataclass
class Fields:
    logits: torch.Tensor
    past_key_values: tuple = ()


def contains_itself(value):
    output = [value]
    output.append(output)
    return output


@pytest.mark.parametrize(
    ("wrap", "names"),
    [
        (lambda t: (t, None, [t + 1, (t + 2,)], "text"), {"1", "1:2.0", "1:2.1.0"}),
        (lambda t: {"a": t, "b": {"c": t + 1}, "past_key_values": (t,)}, {"1:a", "1:b.c"}),
        (lambda t: Fields(t, (t,)), {"1:logits"}),
        (lambda t: namedtuple("Pair", "left right")(t, t + 1), {"1:left", "1:right"}),
        (lambda t: nn.utils.rnn.pack_sequence([t]), {"1"}),
        (contains_itself, {"1"}),
        (lambda t: None, set()),
    ],
)
def test_one_stable_name_for_each_tensor(folder, wrap, names):
    model = nn.ModuleList([unit(), Apply(lambda *, data: wrap(data))])
    with hooklog.watch(model, folder, strict=True):
        model[1](data=model[0](x(1)))
    assert Logged(folder).names("activations") == {"0", *names}


def deep(value):
    for _ in range(5000):
        value = [value]
    return value


def doubling(value):
    for _ in range(7):
        value = [value] * 50
    return value


@pytest.mark.parametrize(
    ("wrap", "count"), [(lambda t: [t] * 5000, 256), (deep, 0), (lambda t: [t, doubling(None)], 1)]
)
def test_outputs_past_the_limits_are_cut_and_named(folder, wrap, count):
    model = Apply(wrap)
    with warns_once("more than 256 tensors"), hooklog.watch(model, folder):
        model(x(1))
    assert len(Logged(folder).names("activations")) == count


def test_a_layer_that_returns_its_parameter(folder):
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.ones(4))

        def forward(self):
            return self.table

    model = Positions()
    with hooklog.watch(model, folder):
        for factor in (3, 4):
            (factor * model()).sum().backward()
        sgd(model).step()
    assert Logged(folder)["grad_output_norm/model"] == {0: 10} and not has_hooks(model)


@on_each_device
def test_one_cell_called_five_times_and_tied_weights(folder):
    def run(model, dtype):
        hidden = torch.ones(4, 6, dtype=dtype)
        for _ in range(5):
            hidden = model.cell(hidden, hidden)
        model.head(hidden).sum().backward()

    model = nn.ModuleDict({"cell": nn.RNNCell(6, 6), "head": nn.Linear(6, 6)})
    model.head.weight, model["alias"] = model.cell.weight_hh, model.cell
    twin = copy.deepcopy(model).double()
    with hooklog.watch(model, folder) as watcher:
        run(model, torch.float32)
        sgd(model).step()
    reference = Reference(twin, watcher.layers)
    run(twin, torch.float64)
    reference.check(Logged(folder))


SAVED_OPS = [torch.ops.aten.addmm.default, torch.ops.aten.clone.default, torch.ops.aten.sum.default]
CHECKPOINTS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "selective": partial(
        checkpoint, use_reentrant=False, context_fn=partial(create_selective_checkpoint_contexts, SAVED_OPS)
    ),
}


class Blocks(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call, self.stem = call, nn.Linear(6, 16)
        self.blocks = nn.ModuleList(nn.Sequential(mlp(16, 16, 16), Apply(self.tapped)) for _ in range(2))

    @staticmethod
    def tapped(hidden):
        return hooklog.tap("inner", hidden.clone() * 2).tanh()

    def forward(self, data):
        data = self.stem(data)
        for block in self.blocks:
            data = self.call(block, data)
        return data


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("entry", ["call", "forward", "eval", "around the model"])
@pytest.mark.parametrize("kind", CHECKPOINTS)
@on_each_device
def test_checkpointing_gives_the_figures_of_the_plain_run(tmp_path, kind, entry):
    def run(call, folder):
        torch.manual_seed(0)
        around = entry == "around the model"
        model = Blocks((lambda block, data: block(data)) if around else call).train(entry != "eval")
        forward = partial(call, model) if around else model.forward if entry == "forward" else model
        with hooklog.watch(model, folder, strict=True, record=EVERYTHING):
            with torch.no_grad():
                forward(100 * torch.ones(3, 6))
            for _ in range(2):
                forward(torch.randn(8, 5, 6, requires_grad=True)).square().sum().backward()
            sgd(model).step()
        return [p.grad for p in model.parameters()]

    plain, checkpointed = (
        run(lambda block, data: block(data), tmp_path / "plain"),
        run(CHECKPOINTS[kind], tmp_path / "run"),
    )
    assert all(map(torch.equal, plain, checkpointed))
    assert_same_figures(Logged(tmp_path / "run"), Logged(tmp_path / "plain"))


@on_each_device
def test_modules_that_change_after_watch(folder):
    model = nn.Sequential(nn.LazyLinear(6), nn.ReLU(), nn.Linear(6, 3))
    with hooklog.watch(model, folder, every=2, record=EVERYTHING, strict=True, diagnose=False):
        optimizer = sgd(model)
        train(model, 1, optimizer)
        model[2] = nn.Sequential(nn.Linear(6, 3))
        nn.utils.parametrizations.weight_norm(model[0])
        model.double()
        optimizer = sgd(model)
        for _ in range(2):
            model(torch.randn(8, 6).double()).mean().backward()
            optimizer.step()
    logged = Logged(folder)
    assert {name: list(logged[f"activations/{name}"]) for name in logged.names("activations")} == {
        "0": [0, 2],
        "1": [0, 2],
        "2": [0],
        "2.0": [2],
    }
    assert list(logged["grad_norm/0.weight"]) == [0] and list(logged["grad_norm/2.0.weight"]) == [2]


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), torch.optim.swa_utils.AveragedModel],
    ids=["deepcopy", "pickle", "averaged"],
)
def test_a_copy_made_on_a_sampled_step_is_clean(folder, duplicate):
    model = mlp()
    with hooklog.watch(model, folder), hooklog.watch(model[0], folder, prefix="inner"):
        other = duplicate(model)
        assert not carries_hooks(other)
        other(torch.randn(100, 6)).sum().backward()
        train(model, 1)
    assert Logged(folder)["activations/4"][0].num == 8 * 3 and not has_hooks(model)


def test_a_parametrized_model_copies_clean_and_keeps_the_users_hooks(folder):
    model, calls = nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)), []
    handle = model.register_forward_hook(lambda *_: calls.append(1))
    with hooklog.watch(model, folder):
        other = copy.deepcopy(model)
        handle.remove()
        train(model, 1)
    assert len(other._forward_hooks) == 1 and "forward" not in vars(other) and not calls


@pytest.mark.slow
def test_a_saved_model_loads_without_hooklog(folder):
    model = mlp()
    with hooklog.watch(model, folder):
        model(torch.randn(8, 6)).sum().backward()
        torch.save(model, "model.pt")
    code = """
        import sys, torch
        sys.modules["hooklog"] = None
        print(torch.load("model.pt", weights_only=False)(torch.ones(6)).tolist())
    """
    assert run_python(code).stdout.strip() == str(model(torch.ones(6)).tolist())


def test_a_model_that_holds_its_watcher_can_be_saved(folder):
    model, buffer = mlp(), io.BytesIO()
    model.watcher = hooklog.watch(model, folder)
    torch.save(model, buffer)
    assert copy.deepcopy(model).watcher.log_dir is None


def test_a_data_parallel_replica_runs_its_own_weights(folder):
    model = unit()
    with hooklog.watch(nn.DataParallel(model), folder):
        replica = model._replicate_for_data_parallel()
        replica.weight, replica.bias = model.weight * 2, None
        assert replica(x(3)).item() == 6
    assert Logged(folder)["activation_max/model"] == {0: 6}


TRANSFORMS = {
    "vmap": lambda model, data: torch.vmap(model)(data),
    "grad": lambda model, data: torch.func.grad(lambda given: model(given).sum())(data),
    "vmap of grad": lambda model, data: torch.vmap(torch.func.grad(lambda given: model(given).sum()))(data),
    "trace": lambda model, data: torch.jit.trace(model, data, check_trace=False)(data),
    "export": lambda model, data: torch.export.export(model, (data,)).module()(data),
    "strict export": lambda model, data: torch.export.export(model, (data,), strict=True).module()(data),
    "fx": lambda model, data: torch.fx.symbolic_trace(model).code,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_are_unchanged_and_unrecorded(folder, name):
    model, data = mlp(), torch.randn(4, 6)
    expected = TRANSFORMS[name](model, data)
    with hooklog.watch(model, folder, strict=True):
        result = TRANSFORMS[name](model, data)
    assert result == expected if name == "fx" else torch.equal(result, expected)
    assert not Logged(folder).values
    assert torch.equal(torch.jit.script(model)(data), model(data))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_part_is_named(folder):
    model = nn.Sequential(torch.jit.script(nn.Linear(6, 6)), nn.Linear(6, 3))
    with warns_once("TorchScript"), hooklog.watch(model, folder):
        train(model, 1)
    logged = Logged(folder)
    assert logged.names("activations") == {"1"} and "grad_norm/0.weight" in logged


@pytest.mark.parametrize("training_mode", [True, False])
@on_each_device
def test_only_training_passes_are_recorded(folder, training_mode):
    model = unit()
    with hooklog.watch(model, folder):
        with torch.no_grad():
            model.train()(x(100))
        with torch.inference_mode():
            model.eval()(x(200))
        kept = model.eval()(x(300))
        model.train(training_mode)(x(1)).sum().backward()
        sgd(model).step()
    assert Logged(folder)["activation_max/model"] == {0: 1} and kept.item() == 300


@pytest.mark.parametrize("training_mode", [True, False])
def test_frozen_parts_inside_a_training_pass_are_recorded(folder, training_mode):
    class Probe(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = mlp().requires_grad_(False), nn.Linear(3, 2)

        def forward(self, data):
            with torch.no_grad():
                features = self.backbone.eval()(data)
            return self.head(features)

    model = Probe().train(training_mode)
    with hooklog.watch(model, folder, include="backbone.*"):
        train(model, 1)
    assert len(Logged(folder).names("activations")) == 5


def test_a_step_that_records_nothing_says_so(folder):
    model = nn.Sequential(unit())
    with warns_once("recorded no layer"), hooklog.watch(model, folder, every=1):
        for _ in range(2):
            model[0].forward(x(1)).sum().backward()
            sgd(model).step()


def test_a_model_that_no_optimizer_steps(folder):
    model = unit()
    with warns_once("manual_step"), hooklog.watch(model, folder):
        for _ in range(1100):
            model(x(1)).sum().backward()
        assert not has_hooks(model)
        train(model, 2, batch=(1, 1))
    logged = Logged(folder)
    assert logged.steps() == [1] and logged["overview/dropped_steps"] == {1: 1}


def test_a_dropped_model_is_freed_and_its_run_is_whole(folder):
    model = mlp()
    model[0].parent = [model]
    watcher = hooklog.watch(model, folder, every=1, record=EVERYTHING, flight_recorder=3)
    train(model, 3)
    references = [weakref.ref(model), weakref.ref(model[0].weight)]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert Logged(watcher.log_dir).steps() == [0, 1, 2]
