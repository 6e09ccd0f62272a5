"""A watched model is called, copied, converted and patched exactly as an unwatched one, on a sampled step too."""

import contextlib
import copy
import warnings
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from support import EVERYTHING, Logged, mlp, sgd, train, unit, x
from torch import nn
from torch.ao import quantization
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import hooklog

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def state_of(model):
    """Every attribute of every module, with tables as their contents, and each parameter's hooks."""
    return [
        {name: list(value) if isinstance(value, dict) else id(value) for name, value in vars(module).items()}
        for module in model.modules()
    ], [parameter._backward_hooks for parameter in model.parameters()]


def with_and_without(folder, run, **options):
    """`run` gets a function that watches a model, or does nothing."""
    results = []
    for enabled in (True, False):
        torch.manual_seed(0)
        with contextlib.ExitStack() as stack:

            def watch(model, enabled=enabled):
                stack.enter_context(hooklog.watch(model, folder, strict=True, enabled=enabled, **options))
                return model

            results.append(run(watch))
    return results


@pytest.mark.parametrize("compiled", [False, True])
def test_nothing_is_on_the_model_at_any_point_of_a_sampled_step(folder, compiled):
    model = mlp()
    forward = torch.compile(model, backend="eager") if compiled else model
    optimizer, before = sgd(model), state_of(model)
    with hooklog.watch(model, folder, every=1, record=EVERYTHING, flight_recorder=2, strict=True):
        for _ in range(2):
            assert state_of(model) == before
            loss = forward(torch.randn(8, 6)).sum()
            assert state_of(model) == before
            loss.backward()
            assert state_of(model) == before
            optimizer.step()
    assert Logged(folder).steps() == [0, 1]


def test_a_learner_made_from_the_modules_dict_runs_its_own_weights(folder):
    model = unit()
    with hooklog.watch(model, folder):
        learner = object.__new__(type(model))
        vars(learner).update(vars(model), _parameters={"weight": model.weight * 5, "bias": None})
        assert learner(x(1)).item() == 5


def test_a_class_patched_after_watch_runs_its_new_forward(folder):
    class Doubled(nn.Linear):
        def forward(self, data):
            return 2 * super().forward(data)

    model = nn.Sequential(unit())
    with hooklog.watch(model, folder):
        model[0].__class__ = Doubled
        assert model(x(3)).item() == 6
    assert Logged(folder)["activation_max/0"] == {0: 6}


def test_a_copy_keeps_a_wrapper_that_forwards_attributes(folder):
    model = mlp()
    with hooklog.watch(model, folder):
        other = copy.deepcopy(torch.compile(model, backend="eager"))
    assert next(iter(other.state_dict())) == "_orig_mod.0.weight"


@pytest.mark.filterwarnings("ignore::UserWarning:torch.ao")
@pytest.mark.parametrize("conversion", ["quantize", "fuse"])
def test_layers_converted_in_place_just_before_a_sample_are_recorded(folder, conversion):
    def run(watch):
        model = watch(mlp())
        optimizer = sgd(model)
        train(model, 2, optimizer)
        if conversion == "fuse":
            quantization.fuse_modules_qat(model, [["0", "1"]], inplace=True)
        else:
            model.qconfig = quantization.get_default_qat_qconfig("x86")
            quantization.prepare_qat(model, inplace=True)
        train(model, 2, optimizer)
        return [len(module._forward_hooks) for module in model.modules()], model[4].weight.tolist()

    watched, unwatched = with_and_without(folder, run, every=2)
    assert watched == unwatched
    logged = Logged(folder)
    assert list(logged["activations/4"]) == [0, 2]
    assert 2 in logged["activations/0.0" if conversion == "fuse" else "activations/0"]


def test_a_frozen_transformer_keeps_its_fused_path(folder):
    def run(watch):
        layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, norm_first=True).eval().requires_grad_(False)
        model = watch(nn.Sequential(layer, nn.Linear(32, 1)))
        train(model, 2, sgd(model[1]), batch=(4, 10, 32))
        return model[1].weight

    assert torch.equal(*with_and_without(folder, run))


def test_a_graph_module_is_recorded_in_a_process_that_has_compiled(folder):
    torch.compile(torch.sin, backend="eager")(torch.ones(1))
    model = torch.fx.symbolic_trace(mlp())
    with hooklog.watch(model, folder, every=1, strict=True):
        train(model, 3)
    assert list(Logged(folder)["activations/2"]) == [0, 1, 2]


def test_a_watched_model_can_be_scripted(folder):
    model, data = mlp(), torch.randn(4, 6)
    with hooklog.watch(model, folder):
        assert torch.equal(torch.jit.script(model)(data), model(data))


def test_a_watched_model_is_sent_to_another_process_without_a_word(folder):
    model = mlp()
    with hooklog.watch(model, folder), warnings.catch_warnings():
        warnings.simplefilter("error")
        model(torch.randn(8, 6)).sum().backward()
        assert ForkingPickler.dumps(model)


@pytest.fixture
def swapping():
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.usefixtures("swapping")
@pytest.mark.parametrize("hook_comes", ["before", "after"])
def test_swapping_parameters_leaves_the_users_hook_as_it_would_be(folder, hook_comes):
    def run(watch):
        model = watch(unit())
        for moment in ("before", "after"):
            if moment == hook_comes:
                model.weight.register_hook(lambda gradient: gradient * 3)
            if moment == "before":
                model.double().load_state_dict(model.state_dict())
        model(x(2).double()).sum().backward()
        sgd(model).step()
        return model.weight.grad.item()

    watched, unwatched = with_and_without(folder, run)
    logged = Logged(folder)
    assert watched == unwatched == logged["grad_norm/weight"][0] and logged["grad_output_norm/model"] == {0: 1}


@pytest.mark.parametrize("mode", [TorchDispatchMode, TorchFunctionMode])
def test_the_users_mode_sees_none_of_hooklogs_operations(folder, mode):
    def run(watch):
        seen = []

        def note(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

        method = "__torch_dispatch__" if mode is TorchDispatchMode else "__torch_function__"
        model = watch(mlp())
        optimizer = sgd(model)
        with type("Noting", (mode,), {method: note})():
            train(model, 5, optimizer)
        return seen

    watched, unwatched = with_and_without(folder, run, every=3, record=EVERYTHING)
    assert watched == unwatched and Logged(folder).steps("update_ratio") == [0, 3]


def test_what_the_users_own_hooks_return_is_the_layers_input_and_output(folder):
    model = unit()
    with hooklog.watch(model, folder, record=EVERYTHING):
        model.register_forward_pre_hook(lambda _, args: args[0] + 1)
        model.register_forward_hook(lambda _, __, output: output * 10)
        before = state_of(model)
        model(x(2))
        assert state_of(model) == before
    logged = Logged(folder)
    assert (logged["inputs/model"][0].max, logged["activation_max/model"]) == (3, {0: 30})


def test_a_forward_cut_short_by_ctrl_c_leaves_validation_out(folder):
    def interrupt(*_):
        handle.remove()
        raise KeyboardInterrupt

    model = nn.Sequential(unit(), nn.Identity())
    handle = model[1].register_forward_pre_hook(interrupt)
    with hooklog.watch(model, folder):
        with pytest.raises(KeyboardInterrupt):
            model(x(1))
        with torch.no_grad():
            model(x(1000))
        model(x(2)).sum().backward()
        sgd(model).step()
    assert Logged(folder)["activation_max/0"] == {0: 2}


def test_a_name_with_a_lone_surrogate_is_one_layer(folder):
    model = nn.Sequential()
    model.add_module("\udcff", unit())
    with hooklog.watch(model, folder):
        hooklog.tap("\udcfe", model(x(1)))
    assert hooklog.read(folder).layers == ["\\udcff", "\\udcfe"]
