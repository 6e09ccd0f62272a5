"""One network with something for every probe, trained on one batch that may be split in any way.

As a script it takes a folder, and records every row: on each rank's share of the batch under torchrun.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import hooklog
from hooklog.config.options import RECORDS

BATCH = torch.randn(8, 6, 12, generator=torch.Generator().manual_seed(1))


class Mixer(nn.Module):
    def forward(self, x):
        heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.weights = nn.Linear(16, 4), nn.Parameter(torch.randn(4, 16, 3))

    def forward(self, x):
        x = x.flatten(0, 1)
        shares, chosen = self.gate(x).softmax(-1).topk(2)
        return (shares[..., None] * (x[:, None, None] @ self.weights[chosen])[:, :, 0]).sum(1)


def record(folder, rows, micro_batches=1, rank=0, world=1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 16), nn.ReLU(), Mixer(), nn.LayerNorm(16), Experts())
    model[0].bias.data[:4] = -50
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    model = nn.parallel.DistributedDataParallel(model) if world > 1 else model
    with hooklog.watch(model, folder, every=1, record=rows, strict=True):
        for _ in range(2):
            optimizer.zero_grad()
            for batch in BATCH.chunk(world)[rank].chunk(micro_batches):
                (model(batch).square().mean() / micro_batches).backward()
            optimizer.step()


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    record(sys.argv[1], RECORDS, rank=int(os.environ.get("RANK", 0)), world=int(os.environ.get("WORLD_SIZE", 1)))
