"""Under DeepSpeed ZeRO-3, indexing a module's table of parameters gathers that parameter from all ranks."""

from collections import OrderedDict

import pytest
import torch
from support import EVERYTHING, Logged, mlp, run_python, sgd

import hooklog


def test_no_table_of_parameters_is_indexed(folder):
    class Gathering(OrderedDict):
        def __getitem__(self, key):
            looked_up.append(key)
            return super().__getitem__(key)

    def lookups(enabled):
        looked_up.clear()
        with hooklog.watch(model, folder, every=2, record=EVERYTHING, flight_recorder=2, enabled=enabled):
            for _ in range(3):
                model(torch.randn(8, 6)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        return len(looked_up)

    model, looked_up = mlp(), []
    optimizer = sgd(model)
    for module in model.modules():
        module._parameters = Gathering(module._parameters)
    assert lookups(True) == lookups(False) > 0


@pytest.mark.slow
def test_watching_a_part_of_a_sharded_model_gathers_nothing(folder):
    pytest.importorskip("deepspeed")
    code = """
        import os, sys, deepspeed, torch, hooklog
        from torch import nn

        deepspeed.comm.torch.build_shm_op = lambda: None
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        limits = ("param_persistence_threshold", "prefetch_bucket_size", "max_reuse_distance")
        zero = {"stage": 3, "reduce_bucket_size": 10**5, **{f"stage3_{limit}": 0 for limit in limits}}
        config = {"train_batch_size": 4, "zero_optimization": zero, "zero_allow_untested_optimizer": True}

        def gathered_half_way(enabled):
            body, counts = nn.Sequential(*(nn.Linear(64, 64) for _ in range(20))), []
            model = nn.Sequential(body, nn.Linear(64, 1))
            engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config)
            body[10].register_forward_hook(lambda *_: counts.append(sum(p.numel() > 0 for p in model.parameters())))
            with hooklog.watch(body, sys.argv[1], every=2, enabled=enabled):
                for _ in range(5):
                    engine.backward(engine(torch.randn(4, 64)).square().mean())
                    engine.step()
            return counts

        plain = gathered_half_way(False)
        assert gathered_half_way(True) == plain and max(plain) < 10, plain
    """
    ranks = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    run_python(code, folder, DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", **ranks)
    assert Logged(folder).steps() == [0, 2, 4] and len(Logged(folder)["overview/loss"]) == 5
