"""One network with something for every probe, trained under Adam on one batch that may be split in any way.

Its outputs are far larger than a draw, and a few of their values are massive. As a script it takes a folder and a way
to shard, and records every row: on each rank's share of the batch under torchrun.
"""

import os
import sys
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import hooklog
from hooklog.config.options import RECORDS
from hooklog.probes.probe import Source

BATCH = torch.randn(8, 48, 12, generator=torch.Generator().manual_seed(1))
BATCH[[1, 6], [5, 40], [3, 3]] = torch.tensor([3000.0, -800.0])
WIDTH, STEPS = 768, 2


class Mixer(nn.Module):
    def forward(self, x):
        self.heads = heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.weights = nn.Linear(16, 4), nn.Parameter(torch.randn(4, 16, 3))

    def forward(self, x):
        x = x.flatten(0, 1)
        self.shares = self.gate(x).softmax(-1)
        shares, self.chosen = self.shares.topk(2)
        return (shares[..., None] * (x[:, None, None] @ self.weights[self.chosen])[:, :, 0]).sum(1)


def build():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(12, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 16), nn.LayerNorm(16), Mixer(), nn.Tanh(), Experts()
    )
    model[0].bias.data[:40], model[0].weight.data[:40] = -50, 0
    return model


def adam(model, kind=torch.optim.Adam, **options):
    # With so large an eps, some elements of most parameters lie on each side of it.
    return kind(model.parameters(), 1e-4, betas=(0.9, 0.99), eps=1e-4, **options)


def fit(model, optimizer, batches, before_the_update=lambda: None):
    optimizer.zero_grad()
    for batch in batches:
        (model(batch).square().mean() / len(batches)).backward()
    before_the_update()
    optimizer.step()


def record(folder, rows, micro_batches=1, device="cpu", wrap=lambda model: model, rank=0, world=1, **options):
    model = wrap(build().to(device))
    optimizer = adam(model, **options)
    with hooklog.watch(model, folder, every=1, record=rows, strict=True, diagnose=False):
        for _ in range(STEPS):
            fit(model, optimizer, BATCH.chunk(world)[rank].to(device).chunk(micro_batches))


def seen_by_ordinary_hooks(layers, calls=1, **options):
    """For each step and each name, what the probes' references take. The name of the whole model is ""."""
    model, steps = build(), []
    optimizer = adam(model, **options)

    def note(name, source, value):
        steps[-1][name][source].append(array(value))

    def array(value):
        if isinstance(value, tuple):
            return tuple(map(array, value))
        if isinstance(value, dict):
            return {key: array(one) for key, one in value.items()}
        return value.detach().double().clone().numpy() if isinstance(value, torch.Tensor) else value

    def see(name, module, given, output):
        for tensor, source in ((given, Source.INPUT), (output, Source.OUTPUT)):
            note(name, source, tensor)
            if tensor.requires_grad:
                tensor.register_hook(lambda gradient, of=Source[f"{source.name}_GRADIENT"]: note(name, of, gradient))
        if isinstance(module, Mixer):
            logits = module.heads.double() @ module.heads.double().mT / 8**0.5
            note(name, Source.ATTENTION, logits.masked_fill(torch.ones(48, 48).triu(1).bool(), -torch.inf))
        if isinstance(module, Experts):
            note(name, Source.ROUTING, (module.shares, module.chosen))

    def read_parameters():
        note("", Source.LEARNING_RATE, optimizer.param_groups[0]["lr"])
        for name, parameter in model.named_parameters():
            note(name, Source.WEIGHT, parameter)
            for owner, source in ((name, "PARAMETER"), ("", "PARAMETER"), ("", "STEPPED")):
                note(owner, Source[f"{source}_GRADIENT"], parameter.grad)

    for name in layers:
        model.get_submodule(name).register_forward_hook(lambda one, given, out, name=name: see(name, one, *given, out))
    for _ in range(STEPS):
        steps.append(defaultdict(lambda: defaultdict(list)))
        fit(model, optimizer, BATCH.chunk(calls), read_parameters)
        for name, parameter in model.named_parameters():
            note(name, Source.UPDATE, array(parameter) - steps[-1][name][Source.WEIGHT][0])
            state = {**optimizer.defaults, **optimizer.state[parameter]}
            note(name, Source.OPTIMIZER_STATE, (parameter.grad, state))
    return steps


def sharded(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


if __name__ == "__main__":
    ranks = {"rank": int(os.environ.get("RANK", 0)), "world": int(os.environ.get("WORLD_SIZE", 1))}
    if ranks["world"] > 1:
        dist.init_process_group("gloo")
    for way in sys.argv[2:]:
        wrap = {"DDP": nn.parallel.DistributedDataParallel, "FSDP2": sharded}.get(way, lambda model: model)
        record(f"{sys.argv[1]}/{way}", RECORDS if ranks["world"] > 1 else RECORDS[:2], wrap=wrap, **ranks)
