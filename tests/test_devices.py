"""No host sync: on a simulated device everywhere, and on CUDA where there is one."""

import copy
import json
import math

import pytest
import torch
from support import EVERYTHING, TESTS, Logged, assert_same_figures, check_statistics, device_cases, mlp, run_python

import hooklog

SCENARIOS = {
    "control": ("control", {}),
    "default": ("training", {"options": {"every": 2}, "steps": 7}),
    "everything": ("training", {"options": {"every": 1, "record": EVERYTHING}, "steps": 4, "micro_batches": 2}),
    "many calls": ("training", {"options": {}, "steps": 1, "micro_batches": 300, "rows": 2}),
    "operations": ("operations", {}),
    "values": ("values", {}),
    "flight": ("flight", {}),
    "pinned": ("training", {"options": {"every": 1}, "steps": 12, "pinned": True}),
}

# The simulation cannot see inside a kernel. None of these reads a result on the host to size or steer its work.
MODEL_OPS = "addmm mm relu threshold_backward tanh tanh_backward pow mean div mul sum add_ ones_like"
HOOKLOG_OPS = """
    aminmax var_mean amax amin linalg_vector_norm _foreach_norm index_select clone cat stack _to_copy copy_ sub_
    arange sort add bitwise_and bitwise_xor __rshift__ remainder floor_divide
"""


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this release of torch cannot host a device written in Python")
    folder = tmp_path_factory.mktemp("simulated")
    result = run_python(TESTS / "scripts" / "simulated_device.py", folder, json.dumps(SCENARIOS))
    return folder, json.loads(result.stdout.splitlines()[-1])


def test_the_simulation_catches_item_and_cpu(simulated):
    assert simulated[1]["control"] == {"item": ["_local_scalar_dense"], "cpu": ["blocking copy"]}


@pytest.mark.parametrize("name", ["default", "everything", "many calls", "pinned"])
def test_the_training_thread_never_waits(simulated, name):
    folder, notes = simulated[0] / name, simulated[1][name]
    assert notes["waits"] == [] and notes["background_calls"] == 0
    assert set(notes["ops"]) <= {*MODEL_OPS.split(), *HOOKLOG_OPS.split()}
    device, host = Logged(folder / "device"), Logged(folder / "host")
    assert_same_figures(device, host, same_draws=name != "many calls")
    assert device["dead_units/1"][0] == device["dead_units/0"][0] >= 0.1


def test_one_copy_for_each_sampled_step(simulated):
    assert [simulated[1][name]["copies"] for name in ("default", "everything", "pinned")] == [4, 4, 12]


def test_device_operations_for_each_tensor(simulated):
    counts = simulated[1]["operations"]
    assert counts["unsampled"] == {}
    # Five outputs and the input: five ops each. One more for each of four layers' units, and three gradients'.
    # Five output gradients: one each. One for all parameters' gradients, and one for their values, which tells
    # where a NaN was born. Then the packing and the copy.
    assert counts["sampled"] == {
        "aminmax": 6,
        "var_mean": 6,
        "mul": 6,
        "index_select": 6,
        "linalg_vector_norm": 6 + 3,
        "amax": 4,
        "_foreach_norm": 5 + 2,
        "cat": 3,
        "_to_copy": 1,
    }


def check_device_cases(logged):
    for step, (name, tensor) in enumerate(device_cases().items()):
        finite = tensor[tensor.isfinite()].double()
        if name in ("huge", "tiny", "nan", "mask", "float64"):
            # Here the statistics come from the draw.
            peak = finite.abs().max()
            std = ((finite / peak).std() * peak).item()
            assert logged["activation_std/model"][step] == pytest.approx(std, rel=0.03, abs=0), name
            assert logged["activation_nonfinite/model"].get(step, 0) == tensor.numel() - len(finite), name
            assert logged["activations/model"][step].num == len(finite)
        else:
            check_statistics(logged, "model", tensor, step)
        norm = math.hypot(*finite.tolist())
        assert logged["grad_output_norm/model"][step] == pytest.approx(norm, rel=1e-3, abs=0), name


def test_values_on_a_device(simulated):
    assert simulated[1]["values"]["waits"] == []
    check_device_cases(Logged(simulated[0] / "values"))


def test_the_flight_recorder_never_waits(simulated):
    assert simulated[1]["flight"] == {"waits": [], "findings": [["nonfinite", "2", 7]]}


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def syncs_raise():
    def switch(on):
        torch.cuda.set_sync_debug_mode("error" if on else "default")

    yield switch
    switch(False)


@needs_cuda
@pytest.mark.parametrize("scaled", [False, True])
def test_cuda_never_syncs(tmp_path, syncs_raise, scaled):
    original, batches = mlp(6, 300, 40, 3), torch.randn(6, 64, 6)
    for device in ("cpu", "cuda"):
        model, data = copy.deepcopy(original).to(device), batches.to(device)
        optimizer, scaler = (
            torch.optim.SGD(model.parameters(), 0.01, fused=True),
            torch.amp.GradScaler(device, enabled=scaled),
        )
        with hooklog.watch(model, tmp_path / device, every=2, record=EVERYTHING, flight_recorder=3, strict=True):
            for step, batch in enumerate(data):
                syncs_raise(device == "cuda" and step > 0)
                optimizer.zero_grad()
                scaler.scale(model(batch).square().mean()).backward()
                scaler.step(optimizer)
                scaler.update()
            if device == "cuda":
                with pytest.raises(RuntimeError, match="synchroniz"):
                    data.sum().item()
            syncs_raise(False)
    assert_same_figures(Logged(tmp_path / "cuda"), Logged(tmp_path / "cpu"), rel=1e-3, abs=1e-4)


@needs_cuda
def test_values_on_cuda(folder):
    model = torch.nn.Identity()
    with hooklog.watch(model, folder, manual_step=True, every=1, strict=True, diagnose=False) as watcher:
        for tensor in device_cases().values():
            model(tensor.cuda().requires_grad_() * 1).backward(tensor.cuda().nan_to_num(0, 0, 0))
            watcher.step()
    check_device_cases(Logged(folder))


@needs_cuda
def test_cuda_graphs_give_no_stale_numbers(folder):
    model = mlp().cuda()
    compiled, optimizer = torch.compile(model, mode="reduce-overhead"), torch.optim.SGD(model.parameters(), 0.0)
    expected = {}
    with hooklog.watch(model, folder, every=2, strict=True):
        for step in range(12):
            optimizer.zero_grad()
            output = compiled(torch.randn(8, 6, device="cuda") * (step + 1))
            expected[step] = output.max().item()
            output.sum().backward()
            optimizer.step()
    assert Logged(folder)["activation_max/4"] == pytest.approx({step: expected[step] for step in range(0, 12, 2)})
