"""Small models for the digits (as 64 values) and for text (as bytes)."""

from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional


class Apply(nn.Module):
    """A custom module."""

    def __init__(self, function=lambda x: x):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def mlp(activation=nn.ReLU, depth=3, width=64, norm=None, custom=False, inputs=64, outputs=10):
    """fc1, norm1, act1, fc2, ..., head. With `custom`, an `Apply` of that name follows act2."""
    layers = OrderedDict()
    for index in range(1, depth + 1):
        layers[f"fc{index}"] = nn.Linear(inputs if index == 1 else width, width)
        if norm is not None:
            layers[f"norm{index}"] = norm(width)
        layers[f"act{index}"] = activation()
        if custom and index == 2:
            layers["custom"] = Apply()
    return nn.Sequential(OrderedDict(**layers, head=nn.Linear(width, outputs)))


class FunctionalCNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 32, 3, padding=1)
        self.fc, self.head = nn.Linear(512, 64), nn.Linear(64, 10)

    def forward(self, x):
        x = functional.relu(self.conv1(x.view(-1, 1, 8, 8)))
        x = functional.relu(functional.max_pool2d(self.conv2(x), 2))
        return functional.log_softmax(self.head(functional.relu(self.fc(x.flatten(1)))), 1)


def cnn(activation=nn.ReLU):
    return nn.Sequential(
        OrderedDict(
            image=nn.Unflatten(1, (1, 8, 8)),
            conv1=nn.Conv2d(1, 16, 3, padding=1),
            act1=activation(),
            conv2=nn.Conv2d(16, 32, 3, padding=1),
            act2=activation(),
            pool=nn.MaxPool2d(2),
            conv3=nn.Conv2d(32, 32, 3, padding=1),
            act3=activation(),
            flatten=nn.Flatten(),
            head=nn.Linear(512, 10),
        )
    )


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)

    def forward(self, x):
        return functional.relu(x + self.bn2(self.conv2(functional.relu(self.bn1(self.conv1(x))))))


class ResNet(nn.Module):
    def __init__(self, zero_init=False):
        super().__init__()
        self.stem, self.relu = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(inplace=True)
        self.blocks = nn.ModuleList(Residual(16) for _ in range(3))
        self.head = nn.Linear(16, 10)
        for block in self.blocks if zero_init else ():
            nn.init.zeros_(block.bn2.weight)

    def forward(self, x):
        x = self.relu(self.stem(x.view(-1, 1, 8, 8)))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((2, 3)))


class Recurrent(nn.Module):
    """Reads an image as `length` pieces."""

    def __init__(self, kind=nn.LSTM, length=8, **options):
        super().__init__()
        self.embed = nn.Linear(64 // length, 32)
        self.rnn = kind(32, 48, batch_first=True, **options)
        self.head = nn.Linear(48, 10)

    def forward(self, x):
        return self.head(self.rnn(self.embed(x.view(len(x), -1, self.embed.in_features)))[0][:, -1])


class CausalMask(nn.Module):
    def __init__(self, fill):
        super().__init__()
        self.fill = fill

    def forward(self, scores):
        return scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), self.fill)


class Block(nn.Module):
    def __init__(self, width, activation, fill):
        super().__init__()
        self.norm1, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mask, self.softmax, self.proj = CausalMask(fill), nn.Softmax(-1), nn.Linear(width, width)
        self.norm2, self.up = nn.LayerNorm(width), nn.Linear(width, 4 * width)
        self.act, self.down = activation(), nn.Linear(4 * width, width)

    def forward(self, x):
        query, key, value = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        weights = self.softmax(self.mask(query @ key.mT / query.shape[-1] ** 0.5))
        x = x + self.proj((weights @ value).transpose(1, 2).flatten(2))
        return x + self.down(self.act(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self, activation=nn.GELU, fill=-torch.inf, std=None, width=48):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(128, width), nn.Embedding(32, width)
        self.blocks = nn.ModuleList(Block(width, activation, fill) for _ in range(3))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 128, bias=False)
        if std is not None:
            self.head.weight = self.tokens.weight
            for parameter in self.parameters():
                if parameter.dim() > 1:
                    nn.init.normal_(parameter, std=std)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


class Encoder(nn.Module):
    """PyTorch's own transformer layers, over an image's rows."""

    def __init__(self, **options):
        super().__init__()
        self.embed, self.positions = nn.Linear(8, 32), nn.Parameter(0.02 * torch.randn(8, 32))
        layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, **options)
        self.encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
        self.head = nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.encoder(self.embed(x.view(-1, 8, 8)) + self.positions).mean(1))


class Mixture(nn.Module):
    """Each example goes to one expert. The router's bias makes the last ones seldom used."""

    def __init__(self, dense=False):
        super().__init__()
        self.embed, self.router = nn.Linear(64, 32), nn.Linear(32, 8)
        self.experts = nn.ModuleList(mlp(depth=1, inputs=32, outputs=32) for _ in range(8))
        self.head, self.dense = nn.Linear(32, 10), dense
        self.router.bias.data = torch.linspace(0, -1, 8)

    def forward(self, x):
        x = self.embed(x)
        weight, chosen = self.router(x).softmax(1).max(1, keepdim=True)
        mixed = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows = chosen[:, 0] == index
            if self.dense:
                mixed = mixed + rows[:, None] * expert(x)
            elif rows.any():
                mixed[rows] = expert(x[rows])
        return self.head(x + weight * mixed)


class LoRA(nn.Module):
    def __init__(self, base, inputs, outputs):
        super().__init__()
        self.base, self.lora_a, self.lora_b = base, nn.Linear(inputs, 8, bias=False), nn.Linear(8, outputs, bias=False)
        nn.init.zeros_(self.lora_b.weight)

    def forward(self, x):
        return self.base(x) + 2 * self.lora_b(self.lora_a(x))
