"""Which gradient: unscaled, accumulated, before clipping, and as its own optimizer used it."""

import copy
import gc
import math
import weakref

import pytest
import torch
from support import (
    EVERYTHING,
    Logged,
    Reference,
    cpu_only,
    gradient_norms,
    has_hooks,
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

import hooklog

pytestmark = on_each_device

approx = pytest.approx


def scaled_step(model, optimizer, scaler, *values, clip=None):
    optimizer.zero_grad()
    for value in values:
        scaler.scale(model(x(value)).sum()).backward()
    if clip:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), clip)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clip", [None, 0.1])
def test_a_scalers_factor_is_taken_out(folder, fused, clip):
    model = unit()
    optimizer, scaler = (
        torch.optim.AdamW(model.parameters(), fused=fused),
        torch.amp.GradScaler(here(), growth_interval=1),
    )
    with hooklog.watch(model, folder, every=1, record=EVERYTHING, strict=True):
        for _ in range(3):
            scaled_step(model, optimizer, scaler, 1, clip=clip)
    logged = Logged(folder)
    assert scaler.get_scale() == 65536 * 8
    assert logged["grad_norm/weight"] == logged["grad_output_norm/model"] == {0: 1, 1: 1, 2: 1}
    assert logged["grads/weight"][2].max == logged["grad_outputs/model"][2].max == 1


@pytest.mark.parametrize("fused", [False, True])
def test_a_skipped_step_is_counted_and_replaced(folder, fused):
    model = unit()
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=fused), torch.amp.GradScaler(here())
    with hooklog.watch(model, folder, every=4, record=EVERYTHING, diagnose=False, strict=True):
        for value in (1e35, 2, 3, 4, 5):
            scaled_step(model, optimizer, scaler, value)
    logged = Logged(folder)
    assert logged["activation_max/model"][0] == approx(1e35)
    # A fused optimizer leaves its verdict on the device, from where it may reach the host a step late.
    later = logged.steps()[1]
    assert later in ([1, 2] if fused and here() != "cpu" else [1])
    assert logged["activations/model"][later].num == 1 and logged.steps() == [0, later, 4]
    assert logged["grad_norm/weight"] == {later: later + 1, 4: 5}
    assert list(logged["grad_output_norm/model"]) == list(logged["update_ratio/weight"]) == [later, 4]
    assert logged["overview/overflow_steps"] == {0: 1, later: 1, 4: 1}


def test_a_run_that_always_overflows_still_shows_its_activations(folder):
    model = unit()
    optimizer, scaler = sgd(model), torch.amp.GradScaler(here())
    with hooklog.watch(model, folder), torch.autocast(here(), torch.float16):
        for _ in range(101):
            scaled_step(model, optimizer, scaler, 1e6)
    logged = Logged(folder)
    assert logged["activation_nonfinite/model"] == dict.fromkeys([*range(33), 50, 100], 1)
    assert not logged.names("grad_norm")


def test_micro_batches_are_accumulated_and_pooled(folder):
    model = unit()
    with hooklog.watch(model, folder):
        for value in (1, 2, 3, 4):
            model(x(value)).sum().backward()
        sgd(model).step()
    logged = Logged(folder)
    assert (logged["grad_norm/weight"], logged["grad_output_norm/model"]) == ({0: 10}, {0: 2})
    assert (logged["activations/model"][0].num, logged["activation_mean/model"][0]) == (4, 2.5)


def test_the_norm_is_from_before_clipping(folder):
    model = mlp()
    with hooklog.watch(model, folder):
        model(torch.randn(8, 6)).sum().backward()
        total = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        sgd(model).step()
    assert Logged(folder)["overview/grad_norm"][0] == approx(total.item()) and total > 1


def test_a_discarded_backward_does_not_count(folder):
    model = unit()
    with hooklog.watch(model, folder):
        model(x(7)).sum().backward()
        model.zero_grad()
        model(x(1)).sum().backward()
        sgd(model).step()
    assert Logged(folder)["grad_norm/weight"] == {0: 1}


def test_a_backward_that_reaches_only_a_parameter_counts(folder):
    model = unit()
    with hooklog.watch(model, folder):
        model(x(1)).sum().backward()
        (4 * model.weight).sum().backward()
        sgd(model).step()
    assert Logged(folder)["grad_norm/weight"] == {0: 5}


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("clock", [None, "generator"])
def test_a_gan_gives_each_parameter_its_own_optimizers_gradient(folder, every, clock):
    def run(watched):
        torch.manual_seed(0)
        gan = nn.ModuleDict({"generator": mlp(3, 16, 6), "critic": mlp(6, 16, 1)})
        optimizers = {name: torch.optim.Adam(part.parameters(), 0.01) for name, part in gan.items()}
        scaler, used = torch.amp.GradScaler(here(), growth_interval=1), {}
        watcher = hooklog.watch(gan, folder, every=every, optimizer=optimizers.get(clock), strict=True, enabled=watched)
        for step in range(7):
            for name, sign in (("critic", 1), ("generator", -1)):
                optimizers[name].zero_grad()
                fake = gan.generator(torch.randn(8, 3))
                loss = sign * gan.critic(fake if name == "generator" else fake.detach()).mean()
                scaler.scale(loss).backward()
                for key, norm in gradient_norms(gan[name]).items():
                    used[f"grad_norm/{name}.{key}", step] = norm / scaler.get_scale()
                scaler.step(optimizers[name])
                scaler.update()
        watcher.close()
        return used, list(gan.parameters())

    (used, watched), (_, unwatched) = run(True), run(False)
    assert all(map(torch.equal, watched, unwatched))
    written = {key: value for key, value in Logged(folder).scalars().items() if key[0].startswith("grad_norm/")}
    assert written == approx({key: norm for key, norm in used.items() if key[1] % every == 0}, rel=1e-5)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_muon_beside_adamw(folder):
    model = mlp()
    matrices, rest = ([p for p in model.parameters() if (p.dim() == 2) == wanted] for wanted in (True, False))
    optimizers, expected = [torch.optim.Muon(matrices), torch.optim.AdamW(rest)], {}
    with hooklog.watch(model, folder, every=2, record=EVERYTHING, strict=True) as watcher:
        for step in range(5):
            model.zero_grad()
            model(torch.randn(8, 6)).square().mean().backward()
            before = copy.deepcopy(model.state_dict())
            expected["overview/grad_norm", step] = nn.utils.clip_grad_norm_(model.parameters(), 1e-3).item()
            for optimizer in optimizers:
                optimizer.step()
            for name, after in model.state_dict().items():
                expected[f"update_ratio/{name}", step] = ((after - before[name]).norm() / before[name].norm()).item()
        assert not has_hooks(model)
    written = Logged(folder).scalars()
    assert {key: written.get(key) for key in expected if key[1] % 2 == 0} == approx(
        {key: value for key, value in expected.items() if key[1] % 2 == 0}, rel=1e-4
    )
    assert not watcher.findings


@pytest.mark.parametrize("old_one_lives", [False, True])
def test_a_new_optimizer_takes_over_as_the_clock(folder, old_one_lives):
    model = mlp()
    with hooklog.watch(model, folder, every=4):
        old = sgd(model)
        train(model, 2, old)
        old = old if old_one_lives else None
        train(model, 8, torch.optim.Adam(model.parameters()))
    assert Logged(folder).steps() == [0, 4, 8]


def test_an_optimizer_that_calls_super_step_is_one_step(folder):
    class Clamped(torch.optim.SGD):
        def step(self):
            super().step()
            self.param_groups[0]["params"][0].data.fill_(3)

    model = unit()
    sgd(model)  # puts the hooks' wrapper on SGD.step as well
    optimizer = Clamped(model.parameters())
    with hooklog.watch(model, folder, every=1, record=EVERYTHING) as watcher:
        train(model, 3, optimizer, batch=(1, 1))
    assert watcher.state_dict()["step"] == 3 and Logged(folder)["update_ratio/weight"] == {0: 2, 1: 0, 2: 0}


def test_steps_go_on_after_one_that_raised(folder):
    model = unit()
    optimizer = sgd(model)
    with hooklog.watch(model, folder, every=1):
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        train(model, 2, optimizer, batch=(1, 1))
    assert Logged(folder).steps() == [0, 1]


def test_another_models_optimizer_is_no_clock(folder):
    model, other = mlp(), mlp()
    with hooklog.watch(model, folder, every=1):
        train(other, 3)
        train(model, 2)
    assert Logged(folder).steps() == [0, 1]


def test_a_straight_through_hook_of_the_users(folder):
    model = nn.Sequential(unit(), nn.Hardtanh())
    model[1].register_full_backward_hook(lambda module, grad_input, grad_output: (grad_output[0] * 3,))
    with hooklog.watch(model, folder):
        model(x(5)).sum().backward()
        sgd(model).step()
    logged = Logged(folder)
    assert (logged["grad_output_norm/1"][0], logged["grad_output_norm/0"][0]) == (1, 3)
    assert logged["grad_norm/0.weight"][0] == model[0].weight.grad.item() == 15


def test_a_frozen_parameter_appears_once_it_trains(folder):
    model = mlp().requires_grad_(False)
    model[4].requires_grad_()
    optimizer = sgd(model)
    with hooklog.watch(model, folder, every=1):
        train(model, 2, optimizer)
        train(model.requires_grad_(), 1, optimizer)
    logged = Logged(folder)
    assert list(logged["grad_norm/0.weight"]) == [2] and list(logged["activations/0"]) == [0, 1, 2]


@cpu_only("the stand-in has no sparse tensors")
def test_a_sparse_gradient_has_the_norm_of_the_dense_one(folder):
    model = nn.Embedding(1000, 4, sparse=True, max_norm=1.0)
    twin, indices = copy.deepcopy(model), torch.tensor([3, 3, 3, 7])
    with hooklog.watch(model, folder, record=EVERYTHING, strict=True):
        for each in (model, twin):
            each(indices).sum().backward()
            sgd(each).step()
    logged = Logged(folder)
    assert logged["grad_norm/weight"][0] == approx(twin.weight.grad.to_dense().norm().item())
    assert (logged["grads/weight"][0].num, logged["grads/weight"][0].bucket[0]) == (4000, 3992)
    assert not model.weight.grad.is_coalesced() and torch.equal(model.weight, twin.weight)


def test_an_output_that_two_backwards_reach_gets_no_norm(folder):
    model = unit()
    with warns_once("several backwards"), hooklog.watch(model, folder, every=1):
        for _ in range(2):
            output = model(x(1)).sum()
            (3 * output).backward(retain_graph=True)
            (-3 * output).backward()
            sgd(model).step()
    logged = Logged(folder)
    assert logged["grad_norm/weight"] == {0: 0, 1: 0} and "grad_output_norm/model" not in logged


@pytest.mark.parametrize("of_parameters", [False, True])
def test_autograd_grad_passes_are_ignored(folder, of_parameters):
    model, data = mlp(activation=nn.Tanh), torch.randn(8, 6, requires_grad=True)
    with hooklog.watch(model, folder, strict=True):
        output = model(data)
        wrt = list(model.parameters()) if of_parameters else [data]
        penalty = torch.autograd.grad(100 * output.square().sum(), wrt, create_graph=True)[0].square().sum()
        seen = []
        output.register_hook(seen.append)
        (output.sum() + penalty).backward()
        sgd(model).step()
    logged = Logged(folder)
    assert logged["grad_output_norm/4"][0] == approx(seen[0].norm().item())
    assert logged["overview/grad_norm"][0] == approx(math.hypot(*gradient_norms(model).values()))


@pytest.mark.usefixtures("either_build")
@pytest.mark.parametrize("rows", [8, 2000])
def test_a_vectorised_jacobian_leaves_the_step_whole(folder, rows):
    model, inputs = mlp(), torch.randn(rows, 6, requires_grad=True)
    twin = copy.deepcopy(model)
    with hooklog.watch(model, folder, strict=True) as watcher:
        reference, output = Reference(twin, watcher.layers), model(inputs)
        torch.autograd.grad(output, inputs, torch.randn(3, *output.shape), is_grads_batched=True, retain_graph=True)
        output.square().sum().backward()
        sgd(model).step()
    twin(inputs).square().sum().backward()
    reference.check(Logged(folder))


def test_gradients_assigned_from_autograd_grad(folder):
    model = unit()
    with hooklog.watch(model, folder):
        (model.weight.grad,) = torch.autograd.grad(model(x(6)).sum(), [model.weight])
        sgd(model).step()
    assert Logged(folder)["grad_norm/weight"] == {0: 6}


def test_lbfgs_is_one_step_with_its_last_gradient(folder):
    model, data, norms = mlp(), torch.randn(8, 6), []
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4)

    def closure():
        optimizer.zero_grad()
        loss = model(data).square().mean()
        loss.backward()
        norms.append(gradient_norms(model)["0.weight"])
        return loss

    with hooklog.watch(model, folder, every=1):
        optimizer.step(closure)
    assert len(norms) > 1 and Logged(folder)["grad_norm/0.weight"] == {0: approx(norms[-1])}


def test_gradients_kept_outside_grad(folder):
    model = unit()
    model.weight.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
    with warns_once("nothing in .grad"), hooklog.watch(model, folder, every=1):
        train(model, 3, batch=(1, 1))
    logged = Logged(folder)
    assert not logged.names("grad_norm") and logged.names("overview") == {"learning_rate"}
    assert logged.steps("grad_output_norm") == [0, 1, 2]


def test_gradients_used_up_with_no_optimizer_are_one_warning(folder):
    model = unit()
    model.weight.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
    with warns_once("nothing in .grad"), hooklog.watch(model, folder):
        for _ in range(30):
            model(x(1)).sum().backward()


def test_optimizers_that_step_inside_the_backward(folder):
    model, used = mlp(), {}
    for name, parameter in model.named_parameters():

        def step(parameter, name=name, optimizer=torch.optim.SGD([parameter], 0.1)):  # noqa: B008
            used.setdefault(name, []).append(parameter.grad.norm().item())
            optimizer.step()
            optimizer.zero_grad()

        parameter.register_post_accumulate_grad_hook(step)
    with hooklog.watch(model, folder, every=2, strict=True):
        for _ in range(5):
            model(torch.randn(8, 6)).sum().backward()
    logged = Logged(folder)
    for name, norms in used.items():
        assert logged[f"grad_norm/{name}"] == approx({step: norms[step] for step in (0, 2, 4)})


@pytest.mark.parametrize("scale", [1e-30, 1e25])
@pytest.mark.parametrize("batch", [(8, 6), (3000, 6)])
def test_norms_at_the_ends_of_float32(folder, scale, batch):
    model, data = mlp(), torch.randn(batch)
    twin = copy.deepcopy(model).double()
    with hooklog.watch(model, folder) as watcher:
        (model(data).sum() * scale).backward()
        sgd(model, 0).step()
    reference = Reference(twin, watcher.layers)
    (twin(data.double()).sum() * scale).backward()
    logged = Logged(folder)
    assert logged["grad_output_norm/1"][0] == approx(math.sqrt(reference.squares["1"]), rel=1e-3, abs=0)
    assert logged["grad_norm/0.weight"][0] == approx(gradient_norms(twin)["0.weight"], rel=1e-3, abs=0)


def test_no_tensor_or_graph_outlives_its_hook(folder):
    model, storages = mlp(6, 2000, 3), []
    model[0].register_forward_hook(lambda _, __, output: storages.append(weakref.ref(output.untyped_storage())))
    gc.disable()
    try:
        with hooklog.watch(model, folder, record=EVERYTHING):
            model(torch.randn(4, 5, 6))
            loss = model(torch.randn(4, 5, 6)).sum()
            assert [storage() for storage in storages] == [None, None]
            loss.backward()
    finally:
        gc.enable()


def test_a_capture_under_a_scaler_leaves_gradients_out(folder):
    model = unit()
    optimizer, scaler = sgd(model), torch.amp.GradScaler(here())
    with hooklog.watch(model, folder) as watcher:
        with watcher.capture("whole"):
            scaled_step(model, optimizer, scaler, 2)
        with warns_once("may or may not have been scaled"), watcher.capture("part"):
            model(x(2)).sum().backward()
    logged = Logged(folder)
    assert logged["whole_grad_norm/weight"] == {1: 2} and not logged.names("part_grad_norm")
