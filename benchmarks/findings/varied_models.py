"""Models and tasks of other shapes: synthetic regression, autoencoders, embeddings and small library transformers."""

from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional

from .jobs import TEXT, adam, batches, digits, job, windows


def squared_error(model, inputs, targets):
    return functional.mse_loss(model(inputs), targets)


def on_noise(model, optimizer=None, size=32, **options):
    """A smooth function of 32 Gaussian inputs, with 4 outputs."""

    def make():
        inputs = torch.randn(4096, 32)
        targets = (inputs @ torch.randn(32, 4) / 4).sin()
        return job(model(), batches(inputs, targets, size), squared_error, optimizer, **options)

    return make


def rebuilding(model, optimizer=None, loss=squared_error):
    return lambda: job(model(), batches(digits()[0], digits()[0], 32), loss, optimizer)


def he_initialised(model):
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
            nn.init.zeros_(module.bias)
    return model


def deep_mlp(width=96):
    """26 layers, with no normalisation or residual connection."""
    blocks = (
        OrderedDict(fc1=nn.Linear(width, width), relu1=nn.ReLU(), fc2=nn.Linear(width, width), relu2=nn.ReLU())
        for _ in range(6)
    )
    stem, blocks = nn.Linear(64, width), nn.Sequential(*map(nn.Sequential, blocks))
    return he_initialised(nn.Sequential(OrderedDict(stem=stem, blocks=blocks, head=nn.Linear(width, 10))))


def vgg():
    layers = [nn.Unflatten(1, (1, 8, 8))]
    for inputs, outputs in ((1, 16), (16, 16), (16, 32), (32, 32)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(32, 10))


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 64), nn.ReLU())
        self.mean, self.log_variance = nn.Linear(64, 8), nn.Linear(64, 8)
        self.decoder = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.Sigmoid())

    def forward(self, x):
        hidden = self.encoder(x)
        mean, log_variance = self.mean(hidden), self.log_variance(hidden)
        rebuilt = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum() / 2
        return functional.binary_cross_entropy(rebuilt, x, reduction="sum") + divergence


class Unrolled(nn.Module):
    """A cell that is called once for each token."""

    def __init__(self, cell=nn.GRUCell):
        super().__init__()
        self.tokens, self.cell, self.head = nn.Embedding(128, 24), cell(24, 48), nn.Linear(48, 128)

    def forward(self, tokens):
        states = [None]
        for token in self.tokens(tokens).unbind(1):
            states.append(self.cell(token, states[-1]))
        return self.head(torch.stack(states[1:], 1))


class StackedLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(128, 32), nn.Linear(48, 128)
        self.lower, self.upper = nn.LSTM(32, 48, batch_first=True), nn.LSTM(48, 48, batch_first=True)

    def forward(self, tokens):
        return self.head(self.upper(self.lower(self.tokens(tokens))[0])[0])


class Gated(nn.Module):
    """Residual blocks with a squeeze-and-excite gate, and a gain that starts near zero."""

    def __init__(self, gain=1e-6):
        super().__init__()
        self.stem, self.head = nn.Linear(64, 48), nn.Linear(48, 10)
        self.branches = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(48), nn.Linear(48, 96), nn.SiLU(), nn.Linear(96, 48)) for _ in range(4)
        )
        self.gates = nn.ModuleList(
            nn.Sequential(nn.Linear(48, 6), nn.ReLU(), nn.Linear(6, 48), nn.Sigmoid()) for _ in range(4)
        )
        self.gains = nn.Parameter(torch.full((4, 48), gain))

    def forward(self, x):
        x = self.stem(x)
        for branch, gate, gain in zip(self.branches, self.gates, self.gains):
            x = x + gain * gate(x) * branch(x)
        return self.head(x)


def library_model(family, optimizer=None, warm_up=0, **settings):
    """A small language model from transformers, with random weights."""

    def make():
        import transformers

        transformers.logging.set_verbosity_error()
        sizes = {"vocab_size": 128, "hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
        config = transformers.AutoConfig.for_model(family, **sizes, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config).train()
        batch = windows(torch.tensor(list(TEXT.encode("ascii", "ignore"))), 8, 32)
        return job(model, batch, _next_token, optimizer or adam(2e-3), warm_up)

    return make


def _next_token(model, inputs, _):
    return model(inputs, labels=inputs).loss
