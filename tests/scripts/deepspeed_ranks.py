"""Train under each of DeepSpeed's ZeRO stages. Run under torchrun with a folder."""

import os
import sys

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
from ranks import DATA, OPTIONS, build, mine
from support import warns_once

import hooklog

CASES = {f"stage{stage}": {"zero_optimization": {"stage": stage, "reduce_bucket_size": 10**5}} for stage in range(4)}
CASES["fp16"] = {**CASES["stage2"], "fp16": {"enabled": True, "initial_scale_power": 8}}

# Gloo alone will do, with nothing to compile. DeepSpeed allows fp16 only on CPUs that are fast at it.
deepspeed.comm.torch.build_shm_op = lambda: None
type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True
deepspeed.init_distributed("gloo")
rank, world = mine()
for name, config in CASES.items():
    model = build()
    with warns_once("DeepSpeed keeps"), hooklog.watch(model, f"{sys.argv[1]}/{name}", **OPTIONS):
        # ZeRO steps its optimizer once for each group.
        optimizer = torch.optim.SGD([{"params": model[0].parameters()}, {"params": model[2:].parameters()}], 0.01)
        batches = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 2, "gradient_clipping": 0}
        config = {**config, **batches, "zero_allow_untested_optimizer": True}
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        for batch in DATA.flatten(0, 1):
            engine.backward(engine(batch.chunk(world)[rank].to(model[0].weight.dtype)).square().mean())
            engine.step()
