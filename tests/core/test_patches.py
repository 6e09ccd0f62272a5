"""hooklog's replacements of torch's functions: beside other libraries' own, on a changed torch, and after close."""

import importlib
import itertools
import re
import threading
import warnings
from operator import attrgetter

import pytest
import torch
from support import ROOT, Logged, mlp, run_python, sgd, train, unit, warns_once, x
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import hooklog
from hooklog.core import internals, patches


def place_of(patch):
    module, _, path = patch.path.partition(":")
    owner, _, name = path.rpartition(".")
    return attrgetter(owner)(importlib.import_module(module)) if owner else importlib.import_module(module), name


def installed():
    return {patch.name: getattr(*place_of(patch), None) for patch in patches.TABLE}


def ours():
    return {name for name, function in installed().items() if getattr(function, "__module__", "").startswith("hooklog")}


@pytest.fixture(autouse=True)
def stock_torch(monkeypatch):
    torch.compiler.reset()
    before, missing = installed(), dict(internals.MISSING)
    yield
    hooklog.lifetime.close_all()
    for patch in patches.TABLE:
        if before[patch.name] is not None:
            setattr(*place_of(patch), before[patch.name])
    internals.MISSING.clear()
    internals.MISSING.update(missing)


def test_the_docs_list_every_patch():
    section = (ROOT / "docs/compatibility.md").read_text().partition("## What hooklog changes in PyTorch")[2]
    rows = [line for line in section.partition("\n## ")[0].splitlines() if line.startswith("| `")]
    listed = {name for row in rows for name in re.findall(r"`(torch\.[\w.]+)`", row.split("|")[1])}
    assert listed == {patch.name for patch in patches.TABLE}


def test_dynamo_is_left_alone_until_something_is_compiled(folder):
    before, model = installed(), mlp()
    with hooklog.watch(model, folder, every=2, record=["activations", "attention"]):
        train(model, 2)
        assert not [name for name in ours() if "_dynamo" in name or "_inductor" in name]
        train(torch.compile(model, backend="eager"), 2)
        assert "torch._dynamo.eval_frame._callback_from_stance" in ours() and "torch.compile" not in ours()
    assert installed() == before and Logged(folder).steps() == [0, 2]


def test_none_outlives_a_model_that_is_freed(folder):
    before, model = installed(), mlp()
    hooklog.watch(model, folder)
    train(model, 1)
    del model
    assert installed() == before


class Library:
    """Patches one function as graph viewers and profilers do."""

    def __init__(self, owner, name):
        self.owner, self.name, self.calls = owner, name, 0
        self.save()

    def save(self):
        self.saved = getattr(self.owner, self.name)

    def wrap(self):
        def wrapper(*args, inner=self.saved, **kwargs):
            self.calls += 1
            return inner(*args, **kwargs)

        setattr(self.owner, self.name, wrapper)

    def restore(self):
        setattr(self.owner, self.name, self.saved)


@pytest.mark.parametrize(
    "patch", [patches.MODULE_CALL, patches.RUN_BACKWARD, patches.SCALER_STEP], ids=attrgetter("name")
)
@pytest.mark.parametrize("on_a_thread", [False, True])
def test_another_library_may_save_wrap_and_restore_at_any_steps(tmp_path, patch, on_a_thread):
    stock = getattr(*place_of(patch))
    for moments in itertools.combinations_with_replacement(range(-1, 4), 3):
        model, library, folder = unit(), Library(*place_of(patch)), tmp_path / str(moments)
        optimizer, scaler = sgd(model, 0), torch.amp.GradScaler("cpu")

        def act(now, moments=moments, library=library):
            for moment, action in zip(moments, (library.save, library.wrap, library.restore)):
                if moment == now:
                    (thread := threading.Thread(target=action)).start() if on_a_thread else action()
                    on_a_thread and thread.join()

        act(-1)
        with warnings.catch_warnings(record=True) as caught, hooklog.watch(model, folder, every=2, strict=True):
            warnings.simplefilter("always")
            for step in range(8):
                optimizer.zero_grad()
                act(step)
                scaler.scale(model(x(step + 1)).sum()).backward()
                scaler.step(optimizer)
                scaler.update()
        setattr(*place_of(patch), stock)
        logged = Logged(folder)
        for tag in ("activation_max/model", "grad_norm/weight", "overview/loss"):
            assert all(value == step + 1 for step, value in logged[tag].items()), moments
        assert {histogram.num for histogram in logged["activations/model"].values()} == {1}, moments
        lost = {0, 2, 4, 6} - set(logged["grad_norm/weight"])
        assert len(lost) <= len({moment for moment in moments[1:] if moment >= 0}) and lost <= {0, 2}, moments
        assert all(patch.name in str(warning.message) for warning in caught) and (caught or not lost), moments


def test_a_wrapper_that_stays_around_hooklogs_costs_nothing(folder):
    model = mlp()
    with hooklog.watch(model, folder, every=2):
        (library := Library(nn.Module, "__call__")).wrap()
        train(model, 5)
    assert library.calls == 5 * 6
    assert {step: h.num for step, h in Logged(folder)["activations/4"].items()} == {0: 24, 2: 24, 4: 24}


def test_closing_while_another_thread_runs_its_optimizers_hooks(folder):
    inside, closed, failures = threading.Event(), threading.Event(), []
    handle = register_optimizer_step_post_hook(lambda *_: (inside.set(), closed.wait(10)))
    watcher = hooklog.watch(model := mlp(), folder)

    def other():
        try:
            train(mlp(), 1)
        except RuntimeError as error:
            failures.append(error)

    (thread := threading.Thread(target=other)).start()
    inside.wait(10)
    watcher.close()
    closed.set()
    thread.join()
    handle.remove()
    hooklog.watch(model, folder).close()
    assert not failures and not torch.optim.Optimizer.step.__globals__["_global_optimizer_post_hooks"]


# Those of a watcher. `hooklog run` and `hooklog check` apply the others.
OF_A_CHECK = patches.MODULE_TRAIN, patches.LOAD_STATE_DICT, patches.TO_EMPTY
OF_A_WATCHER = [patch for patch in patches.TABLE if not (patch.name.startswith("torch.optim") or patch in OF_A_CHECK)]


def everything_that_is_patched(folder):
    """Two steps, of which the first is sampled, with a scaler and attention, eager and compiled."""
    torch.compiler.reset()
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(4, 1, 4, dropout=0.0)
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
    with hooklog.watch(model, folder, record=["activations", "gradients", "attention"], enabled=bool(folder)):
        compiled = torch.compile(model.linear1, backend="eager")
        for _ in range(2):
            optimizer.zero_grad()
            scaler.scale(compiled(model(torch.randn(3, 2, 4))).square().mean()).backward()
            scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    return list(model.parameters())


@pytest.fixture(scope="module")
def unwatched_weights():
    return everything_that_is_patched(None)


@pytest.mark.slow
@pytest.mark.parametrize("patch", OF_A_WATCHER, ids=attrgetter("name"))
def test_a_name_that_a_release_drops_is_one_warning(folder, patch, monkeypatch, unwatched_weights):
    if patch.name not in installed() or installed()[patch.name] is None:
        pytest.skip("this release has no such function")
    # torch itself goes on calling the function, as if by its new name.
    monkeypatch.setattr(patch, "path", f"{patch.path}_of_old")
    monkeypatch.setattr(patch, "name", f"{patch.name}_of_old")
    monkeypatch.setattr(patch, "_attribute", patch.name.rpartition(".")[2])
    monkeypatch.setattr(patch, "_owner", None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert all(map(torch.equal, everything_that_is_patched(folder), unwatched_weights))
    said = [str(warning.message) for warning in caught if warning.category is hooklog.HookLogWarning]
    is_needed = patch is not patches.HAS_SIDE_EFFECTS or torch.__version__ < "2.13"
    assert sum(patch.name in message for message in said) == is_needed, said
    monkeypatch.undo()


@pytest.mark.parametrize(
    "patch", [patch for patch in OF_A_WATCHER if patch is not patches.MODULE_CALL], ids=attrgetter("name")
)
@pytest.mark.parametrize(
    ("args", "kwargs"), [((), {}), ((1, 2, 3, 4, 5, 6), {"new": 7}), ((), {"stock": 1})], ids=["none", "more", "named"]
)
def test_a_wrapper_passes_on_any_arguments(patch, args, kwargs):
    if installed()[patch.name] is None:
        pytest.skip("this release has no such function")
    hooklog.watch(mlp(), "run").close()  # which loads every wrapper
    setattr(*place_of(patch), lambda *given, **named: (given, named))
    patch.apply()
    try:
        assert patch.name in ours() and getattr(*place_of(patch))(*args, **kwargs) == (args, kwargs)
    finally:
        patch.undo()


def test_a_renamed_argument_turns_the_loss_off_with_one_warning(folder, monkeypatch):
    stock, model = torch.autograd._engine_run_backward, mlp()

    def backward(loss):
        """As a release would call it, whose keyword has another name."""
        torch.autograd._engine_run_backward((loss,), (torch.ones(()),), False, False, (), fills_grad=True)

    def renamed(*args, fills_grad):
        return stock(*args, allow_unreachable=True, accumulate_grad=fills_grad)

    monkeypatch.setattr(torch.autograd, "_engine_run_backward", renamed)
    optimizer = sgd(model)
    with warns_once("the loss is not recorded"), hooklog.watch(model, folder, every=1):
        for _ in range(3):
            optimizer.zero_grad()
            backward(model(torch.randn(8, 6)).square().mean())
            norm = model[0].weight.grad.norm().item()
            optimizer.step()
    logged = Logged(folder)
    assert logged["grad_norm/0.weight"][2] == pytest.approx(norm) and "overview/loss" not in logged


@pytest.mark.slow
def test_a_torch_without_what_skips_dynamos_frames(folder):
    code = """
        import sys, torch, torch._dynamo, hooklog
        from support import mlp, train

        vars(torch._C._dynamo.eval_frame).pop("_FrameAction" if torch.__version__ >= "2.7" else "skip_code")
        with hooklog.watch(model := mlp(), sys.argv[1], every=1, strict=True):
            train(model, 2)
    """
    assert run_python(code, folder).stderr.count("torch.compile are not recorded") == 1
    assert Logged(folder).steps() == [0, 1]


def test_a_call_that_began_before_the_wrapper_was_displaced_does_not_hide_that(folder):
    """As when one thread is entering the wrapper while another puts torch's own function back."""
    model, stock = mlp(), torch.nn.Module.__call__
    optimizer = sgd(model)
    with pytest.warns(hooklog.HookLogWarning, match="another library"), hooklog.watch(model, folder, every=1):
        wrapper, torch.nn.Module.__call__ = torch.nn.Module.__call__, stock
        wrapper(torch.nn.Identity(), 0)
        train(model, 3, optimizer)
    assert Logged(folder).steps() == [1, 2]
