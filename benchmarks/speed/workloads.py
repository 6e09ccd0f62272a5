"""The models that are timed. Each trains with AdamW on one fixed batch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional


@dataclass(frozen=True)
class Workload:
    title: str
    model: Callable[[], nn.Module]
    batch: Callable[[], tuple[torch.Tensor, torch.Tensor]]
    bfloat16: bool = False
    compiled: dict | None = None
    """Options for `torch.compile`."""
    least_rounds: int = 60


class Training:
    def __init__(self, workload, device="cpu"):
        torch.manual_seed(0)
        self.workload, self.device = workload, torch.device(device)
        self.model = workload.model().to(device)
        self.inputs, self.targets = (tensor.to(device) for tensor in workload.batch())
        # So low that the figures, and with them the work, stay as they are for the whole benchmark.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6)
        self.forward = self.model if workload.compiled is None else torch.compile(self.model, **workload.compiled)

    def step(self):
        self.optimizer.zero_grad()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.workload.bfloat16):
            output = self.forward(self.inputs)
            loss = functional.cross_entropy(getattr(output, "logits", output).flatten(0, -2), self.targets.flatten())
        loss.backward()
        self.optimizer.step()


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        self.relu1, self.relu2 = nn.ReLU(inplace=True), nn.ReLU(inplace=True)
        self.shortcut = nn.Conv2d(before, after, 1, stride, bias=False) if stride > 1 else None

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu1(self.bn1(self.conv1(x)))))
        return self.relu2(y + (x if self.shortcut is None else self.shortcut(x)))


def resnet20():
    widths = [16] * 4 + [32] * 3 + [64] * 3
    stem = [nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU(inplace=True)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        query, key, value = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self, width=256, words=1000):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(4))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def gpt2(**sizes):
    import transformers

    return transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **sizes))


def classes(count, *shape):
    return lambda: (torch.randn(shape), torch.randint(count, shape[:1]))


def tokens(count, *shape):
    return lambda: (torch.randint(count, shape), torch.randint(count, shape))


def stack(pairs=100, batch=32):
    def model():
        return nn.Sequential(*(layer for _ in range(pairs) for layer in (nn.Linear(64, 64), nn.Tanh())))

    return Workload(f"{pairs} × (Linear 64, Tanh), batch {batch}", model, classes(64, batch, 64))


def mlp():
    return nn.Sequential(nn.Linear(10, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 4))


WORKLOADS = {
    # Its steps vary by more than hooklog costs.
    "mlp": Workload("MLP 10-2048-2048-4, batch 256", mlp, classes(4, 256, 10), least_rounds=300),
    "resnet": Workload("ResNet-20, 64×3×32×32", resnet20, classes(10, 64, 3, 32, 32)),
    "transformer": Workload("4-block transformer, width 256, 8×128 tokens", Transformer, tokens(1000, 8, 128)),
    "stack": stack(),
}
