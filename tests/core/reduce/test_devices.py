"""The torch path on a simulated device: no host sync, few operations, true figures. test_gpu.py has a real one."""

import json

import cases
import pytest
import torch
from support import EVERYTHING, TESTS, Logged, assert_same_figures, run_python

pytestmark = pytest.mark.slow

SCENARIOS = {
    "control": ("control", {}),
    "default": ("training", {"options": {"every": 2}, "steps": 7}),
    "everything": ("training", {"options": {"every": 1, "record": EVERYTHING}, "steps": 4, "micro_batches": 2}),
    "many calls": ("training", {"options": {}, "steps": 1, "micro_batches": 300, "rows": 2}),
    "operations": ("operations", {}),
    "values": ("values", {}),
    "values, as on MPS": ("values", {"lacks": ["float64", "out="]}),
    "traffic": ("traffic", {}),
    "hang": ("hang", {}),
    "insides": ("insides", {}),
    "flight": ("flight", {}),
    "equal weights": ("equal_weights", {}),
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


def test_the_simulation_catches_each_kind_of_wait(simulated):
    assert simulated[1]["control"] == {
        "item": ["_local_scalar_dense"],
        "cpu": ["blocking copy"],
        "event": ["Event.synchronize"],
        "stream": ["Stream.synchronize"],
        "device": ["synchronize"],
        "polling": ["sleep"],
    }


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
    assert counts["unsampled"] == {"mul": 1}  # the copy of the loss
    # Five outputs and the input: five ops each, which give the outputs' units too. One for three gradients' units.
    # Five output gradients: one each. Three for all parameters: their gradients, those that the optimizer is given,
    # and their values, which tell where a NaN was born. The loss, and a corner of the last output. Then the packing
    # and the copy.
    assert counts["sampled"] == {
        "aminmax": 6,
        "var_mean": 6,
        "mul": 6 + 1,
        "clone": 1,
        "index_select": 6,
        "linalg_vector_norm": 6 + 3,
        "_foreach_norm": 5 + 3,
        "cat": 1,
        "_to_copy": 1,
    }


@pytest.mark.parametrize("layer", ["linear", "conv"])
def test_a_bfloat16_output_and_its_gradient_take_few_passes(simulated, layer):
    launches, passes = simulated[1]["traffic"][layer]
    # Six passes for the output and two for its gradient. One of the launches packs the figures.
    assert launches == {"linear": 9, "conv": 11}[layer] and passes == pytest.approx(8, abs=0.02)


@pytest.mark.parametrize(("name", "has_float64"), [("values", True), ("values, as on MPS", False)])
def test_values_on_a_device(simulated, name, has_float64):
    assert simulated[1][name]["waits"] == []
    cases.check(simulated[0] / name, cases.all_cases(with_float64=has_float64), may_estimate=cases.HARD)


def test_attention_and_routing_never_wait(simulated):
    device, host = (Logged(simulated[0] / "insides" / name) for name in ("device", "host"))
    assert simulated[1]["insides"] == [] and "router_max_load/model" in host and "attention_entropy/model" in host
    assert_same_figures(device, host)


def test_close_gives_up_on_a_device_that_hangs(simulated):
    (message,) = simulated[1]["hang"]
    assert "has not delivered" in message and Logged(simulated[0] / "hang").steps() == [0, 1]


def test_a_device_that_traces_is_refused(folder):
    """`lazy` is the part of XLA's machinery that comes with torch."""
    code = """
        import sys, pytest, torch, torch._lazy.ts_backend, hooklog
        from support import mlp, warns_once

        torch._lazy.ts_backend.init()
        with pytest.raises(hooklog.ConfigError, match="lazy devices"):
            hooklog.watch(mlp().to("lazy"), sys.argv[1])
        model = mlp()
        with warns_once("lazy devices"), hooklog.watch(model, sys.argv[1], manual_step=True, record="activations"):
            model.to("lazy")(torch.randn(8, 6).to("lazy"))
    """
    run_python(code, folder)
    assert not Logged(folder).steps()


def test_the_flight_recorder_never_waits(simulated):
    assert simulated[1]["flight"] == {"waits": [], "findings": [["nonfinite", "2", 7]]}


def test_weights_and_their_gradients_cross_together_and_stay_apart(simulated):
    assert simulated[1]["equal weights"] == {"1": [], "2": [["collapse", "0"]]}
