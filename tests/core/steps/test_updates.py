"""Figures belong to the update that was made, in loops with several backwards, optimizers or copies of the weights."""

import copy
import itertools
import math

import pytest
import torch
from support import (
    EVERYTHING,
    Logged,
    Reference,
    gradient_norms,
    here,
    mlp,
    on_each_device,
    sgd,
    train,
    unit,
    warns_once,
    x,
)
from torch import nn
from torch.nn.utils import prune
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import hooklog

pytestmark = on_each_device

approx = pytest.approx

CLEARING = {
    "to None": lambda model: model.zero_grad(),
    "in place": lambda model: model.zero_grad(set_to_none=False),
}
each_way_of_clearing = pytest.mark.parametrize("clear", CLEARING.values(), ids=CLEARING)


class OutputGradients:
    """The norm of each layer's output gradient in the latest backward, by ordinary hooks."""

    def __init__(self, model):
        self.latest = {}
        for name, layer in model.named_modules():
            if not list(layer.children()):
                layer.register_forward_hook(lambda _, __, output, name=name: self._follow(name, output))

    def _follow(self, name, output):
        if output.requires_grad:
            output.register_hook(lambda gradient: self.latest.update({name: gradient.norm().item()}))

    def of(self, part, step):
        found = self.latest.items()
        return {(f"grad_output_norm/{name}", step): norm for name, norm in found if name.startswith(part)}


def written(folder, metric):
    return {key: value for key, value in Logged(folder).scalars().items() if key[0].startswith(f"{metric}/")}


@each_way_of_clearing
@pytest.mark.usefixtures("either_build")
def test_a_discarded_backward_counts_in_no_figure(folder, clear):
    model = unit()
    with hooklog.watch(model, folder, record=EVERYTHING, strict=True):
        for factor in (100, 200, 3, 4):
            (factor * model(x(1))).sum().backward()
            if factor == 200:
                clear(model)
        sgd(model).step()
    logged = Logged(folder)
    assert (logged["grad_norm/weight"], logged["grad_output_norm/model"]) == ({0: 7}, {0: 5})
    assert logged["grad_outputs/model"][0].max == 4


def test_gradients_scaled_between_micro_batches_are_not_discarded(folder):
    model = unit()
    with hooklog.watch(model, folder, strict=True):
        for factor in (3, 4):
            (factor * model(x(1))).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
        sgd(model).step()
    assert Logged(folder)["grad_output_norm/model"] == {0: 5}


def test_a_step_on_cleared_gradients_has_no_gradient_figures(folder):
    model = unit()
    with hooklog.watch(model, folder, strict=True):
        model(x(7)).sum().backward()
        model.zero_grad()
        sgd(model).step()
    logged = Logged(folder)
    assert logged.steps() == [0] and not logged.names("grad_norm") and not logged.names("grad_output_norm")


def test_the_second_backward_through_one_output_counts_once_the_first_is_discarded(folder):
    model = unit()
    with hooklog.watch(model, folder, strict=True):
        output = model(x(1)).sum()
        (9 * output).backward(retain_graph=True)
        model.zero_grad()
        (2 * output).backward()
        sgd(model).step()
    assert Logged(folder)["grad_output_norm/model"] == {0: 2}


WAYS = itertools.product([1, 3], [None, "generator"], ["detached", "one forward", "frozen critic"])


@pytest.mark.slow
@each_way_of_clearing
@pytest.mark.parametrize(("every", "clock", "way"), [*WAYS, (3, None, "compiled")])
def test_each_network_of_a_gan_shows_the_backward_that_updated_it(folder, clear, every, clock, way):
    def run(gan, watched):
        torch.manual_seed(1)
        optimizers = {name: sgd(part) for name, part in gan.items()}
        parts = dict(gan.items())
        if watched and way == "compiled":
            parts = {name: torch.compile(part, backend="aot_eager") for name, part in gan.items()}
        seen, expected = None if watched else OutputGradients(gan), {}
        with hooklog.watch(gan, folder, every=every, optimizer=optimizers.get(clock), strict=True, enabled=watched):
            for step in range(6):
                fake = parts["generator"](torch.randn(8, 3))
                clear(gan.critic)
                parts["critic"](fake if way == "one forward" else fake.detach()).mean().backward(
                    retain_graph=way == "one forward"
                )
                optimizers["critic"].step()
                expected.update(seen.of("critic", step) if seen and step % every == 0 else {})
                clear(gan.generator)
                gan.critic.requires_grad_(way != "frozen critic")
                fake = fake if way == "one forward" else parts["generator"](torch.randn(8, 3))
                (-90 * parts["critic"](fake).mean()).backward()
                gan.critic.requires_grad_()
                optimizers["generator"].step()
                expected.update(seen.of("generator", step) if seen and step % every == 0 else {})
        return expected

    gan = nn.ModuleDict({"generator": mlp(3, 16, 6, activation=nn.Tanh), "critic": mlp(6, 16, 1, activation=nn.Tanh)})
    expected = run(copy.deepcopy(gan), False)
    run(gan, True)
    assert written(folder, "grad_output_norm") == approx(expected, rel=1e-5)
    assert Logged(folder).steps() == list(range(0, 6, every))


def test_sharpness_aware_minimisation_shows_its_second_backward(folder):
    model, data = mlp(), torch.randn(8, 6)
    seen, optimizer = OutputGradients(model), sgd(model)
    with hooklog.watch(model, folder, strict=True):
        model(data).square().mean().backward()
        for parameter in model.parameters():
            parameter.data += parameter.grad
        optimizer.zero_grad()
        model(data).square().mean().backward()
        optimizer.step()
    assert written(folder, "grad_output_norm") == approx(seen.of("", 0))


@pytest.mark.parametrize("way", ["frozen", "inputs="])
def test_an_attack_through_the_model_counts_in_no_figure(folder, way):
    model = nn.Sequential(unit().requires_grad_(False), unit())
    with hooklog.watch(model, folder, strict=True):
        data = x(50).requires_grad_()
        model[1].requires_grad_(way != "frozen")
        (100 * model.eval()(data)).sum().backward(inputs=None if way == "frozen" else [data])
        model[1].requires_grad_()
        model.train()(x(2)).sum().backward()
        sgd(model).step()
    logged = Logged(folder)
    assert written(folder, "grad_output_norm") == {("grad_output_norm/1", 0): 1}
    assert logged["activation_max/1"] == {0: 2}


@pytest.mark.parametrize("prompt_is_inside", [False, True])
def test_frozen_layers_that_pass_gradients_to_a_prompt_keep_their_figures(folder, prompt_is_inside):
    frozen, prompt = mlp().requires_grad_(False).eval(), nn.Embedding(8, 6)
    model = nn.ModuleDict({"frozen": frozen, **({"prompt": prompt} if prompt_is_inside else {})})
    seen, optimizer = OutputGradients(model), sgd(prompt)
    with hooklog.watch(model, folder, optimizer=optimizer, strict=True):
        frozen(prompt(torch.arange(8))).square().sum().backward()
        optimizer.step()
    assert written(folder, "grad_output_norm") == approx(seen.of("", 0)) and "activations/frozen.4" in Logged(folder)


@pytest.mark.parametrize("updates_first", [False, True])
def test_gradients_unscaled_before_a_plain_step(folder, updates_first):
    model = unit()
    optimizer, scaler = sgd(model), torch.amp.GradScaler(here(), growth_interval=1)
    with hooklog.watch(model, folder, every=1, strict=True):
        for value in (1, 2):
            optimizer.zero_grad()
            scaler.scale(model(x(value)).sum()).backward()
            scaler.unscale_(optimizer)
            for call in (scaler.update, optimizer.step) if updates_first else (optimizer.step, scaler.update):
                call()
    logged = Logged(folder)
    assert (logged["grad_norm/weight"], logged["grad_output_norm/model"]) == ({0: 1, 1: 2}, {0: 1, 1: 1})


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("copied", [["weight", "bias"], ["weight"]], ids=["all", "some"])
def test_master_weights_that_the_loop_copies_back(folder, every, copied):
    model, expected = nn.Linear(4, 2).bfloat16(), {}
    masters = {name: getattr(model, name).detach().float() for name in copied}
    optimizer = torch.optim.SGD([masters.get(name, own) for name, own in model.named_parameters()], 0.25)
    with hooklog.watch(model, folder, every=every, optimizer=optimizer, record=EVERYTHING, strict=True) as watcher:
        for step in range(12):
            model.zero_grad()
            model(torch.ones(1, 4).bfloat16()).sum().backward()
            before = model.weight.detach().float()
            for name, master in masters.items():
                master.grad = getattr(model, name).grad.float()
            optimizer.step()
            for name, master in masters.items():
                getattr(model, name).data.copy_(master)
            expected[step] = ((model.weight - before).norm() / before.norm()).item()
    logged, steps = Logged(folder), range(0, 12, every)
    assert logged["update_ratio/weight"] == approx({step: expected[step] for step in steps})
    assert logged["grad_output_norm/model"] == approx(dict.fromkeys(steps, math.sqrt(2))) and not watcher.findings


class Lending(torch.optim.Optimizer):
    """Its own `step` runs the hooks too."""

    param_groups = property(lambda self: self.optimizer.param_groups)

    def __init__(self, inner):
        self.optimizer, self.defaults = inner, {}
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = {}, {}
        self._patch_step_function()

    def step(self, closure=None):
        return self.optimizer.step(closure)


class Sharing:
    def __init__(self, inner):
        self.base, self.param_groups = inner, inner.param_groups

    def step(self):
        self.base.step()


@pytest.mark.parametrize("wrapper", [Lending, Sharing])
@pytest.mark.parametrize("is_given", [False, True])
def test_an_optimizer_that_wraps_another(folder, wrapper, is_given):
    model = unit()
    optimizer = wrapper(sgd(model))
    with hooklog.watch(model, folder, every=1, optimizer=optimizer if is_given else None, strict=True):
        for value in (1, 2, 3, 4):
            model.zero_grad()
            model(x(value)).sum().backward()
            optimizer.step()
    assert Logged(folder)["grad_norm/weight"] == {0: 1, 1: 2, 2: 3, 3: 4}


def test_an_optimizer_that_steps_between_scheduled_samples_gets_samples_of_its_own(folder):
    gan = nn.ModuleDict({"critic": unit(), "generator": unit()})
    optimizers = {name: sgd(part, 0) for name, part in gan.items()}
    with hooklog.watch(gan, folder, every=20, strict=True):
        for step in range(50):
            for name in ("critic", "generator") if step % 5 == 4 else ("critic",):
                optimizers[name].zero_grad()
                gan[name](x(step + 1)).sum().backward()
                optimizers[name].step()
    logged = Logged(folder)
    assert logged["grad_norm/generator.weight"] == {14: 15, 24: 25, 44: 45}
    assert list(logged["grad_norm/critic.weight"]) == [0, 14, 20, 24, 40, 44]


@pytest.mark.parametrize("change", ["prune", "new head", "made by the forward"])
def test_a_parameter_that_appears_just_before_a_sample_is_in_the_total(folder, change):
    def add_gain(module, _, output):
        module.gain = nn.Parameter(torch.ones(()))
        return output * module.gain

    model = mlp()
    optimizer = sgd(model)
    with hooklog.watch(model, folder, every=2, strict=True):
        train(model, 2, optimizer)
        with torch.no_grad():
            model(torch.randn(8, 6))
        if change == "prune":
            prune.l1_unstructured(model[0], "weight", 0.2)
        elif change == "new head":
            model.append(nn.Linear(3, 3))
            optimizer.add_param_group({"params": model[5].parameters()})
        else:
            model.register_forward_hook(add_gain)
        train(model, 1, optimizer)
    logged = Logged(folder)
    assert logged["overview/grad_norm"][2] == approx(math.hypot(*gradient_norms(model).values()))
    assert ("activations/5" in logged) == (change == "new head")


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_forward_inside_a_backward_is_recorded_once(folder, checkpointed):
    def run(model, data, call):
        with torch.no_grad():
            cached = model(data)
        cached.requires_grad_().square().mean().backward()

        def replay(_):
            with torch.enable_grad():
                for part, gradient in zip(data.chunk(2), cached.grad.chunk(2)):
                    (call(model, part) * gradient).sum().backward()

        loss = torch.zeros((), requires_grad=True)
        loss.register_hook(replay)
        loss.backward()

    model, data = mlp(), torch.randn(8, 6)
    twin = copy.deepcopy(model).double()
    with hooklog.watch(model, folder, strict=True) as watcher:
        run(model, data, lambda net, part: checkpoint(net, part, use_reentrant=False) if checkpointed else net(part))
        sgd(model).step()
    reference = Reference(twin, watcher.layers)
    twin(data.double()).square().mean().backward()
    reference.check(Logged(folder))


@pytest.mark.parametrize("compiled", [False, True])
def test_an_output_in_an_object_of_the_users_own_is_named(folder, compiled):
    class Box:
        def __init__(self, features):
            self.features = features

    class Boxing(nn.Linear):
        def forward(self, data):
            return Box(super().forward(data))

    model = nn.Sequential(nn.Linear(6, 6), Boxing(6, 3))

    def loss():
        return model(torch.ones(8, 6)).features.sum()

    with warns_once("1 returns an object"), hooklog.watch(model, folder):
        (torch.compile(loss, backend="aot_eager", fullgraph=True) if compiled else loss)().backward()
        sgd(model).step()
    assert Logged(folder).names("activations") == {"0"}


def test_gradients_made_under_inference_mode(folder):
    model = unit()
    optimizer = sgd(model)
    with hooklog.watch(model, folder, every=2, record=EVERYTHING, strict=True):
        for value in (2, 3, 4):
            optimizer.zero_grad()
            model(x(value)).sum().backward()
            with torch.inference_mode():
                model.weight.grad = model.weight.grad.clamp(-1, 1)
                optimizer.step()
    assert Logged(folder)["grad_norm/weight"] == {0: 2, 2: 4}


class Packed(torch.Tensor):
    """A wrapper, as quantized weights are, that supports only what a forward and backward need."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op not in (torch.ops.aten.detach.default, torch.ops.aten.t.default):
            raise NotImplementedError(op)
        result = op(*tree_map(lambda given: given.inner if isinstance(given, Packed) else given, args))
        return Packed(result) if op is torch.ops.aten.detach.default else result


def test_a_weight_that_cannot_be_read_costs_only_its_own_figures(folder):
    model = mlp()
    model[0].weight = nn.Parameter(Packed(model[0].weight.data), requires_grad=False)
    with warns_once("0.weight is a Packed"), hooklog.watch(model, folder, every=1, record=EVERYTHING, strict=True):
        train(model, 2)
    logged = Logged(folder)
    assert logged.names("weight_norm") == dict(model.named_parameters()).keys() - {"0.weight"}
    assert list(logged["overview/grad_norm"]) == [0, 1]


def test_taps_with_a_new_name_at_every_step_are_cut_off(folder):
    model = unit()
    optimizer = sgd(model, 0)
    with warns_once("new names"), hooklog.watch(model, folder, every=1):
        for step in range(110):
            hooklog.tap("steady", hooklog.tap(f"out_{step}", model(x(1)))).sum().backward()
            optimizer.step()
    logged = Logged(folder)
    assert len(logged.names("grad_output_norm")) == 102 and len(logged["activations/steady"]) == 110
