"""Data and training set-ups. The digits come with scikit-learn, and the text with Python."""

from functools import cache
from pydoc_data.topics import topics

import torch
from sklearn.datasets import load_digits
from torch.nn import functional

from .harness import Job

TEXT = " ".join(" ".join(topics.values()).split())


@cache
def digits():
    data = load_digits()
    return torch.tensor(data.data, dtype=torch.float32) / 16, torch.tensor(data.target)


def batches(inputs, targets, size):
    def batch():
        rows = torch.randint(len(inputs), (size,))
        return inputs[rows], targets[rows]

    return batch


def windows(tokens, size, length):
    """Each target is the next token."""
    rows = tokens.unfold(0, length + 1, 1)
    return batches(rows[:, :-1], rows[:, 1:], size)


def cross_entropy(model, inputs, targets):
    return functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


def adam(rate=1e-3, **options):
    return lambda model: torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate, **options)


def sgd(rate=0.05, momentum=0.9):
    return lambda model: torch.optim.SGD(model.parameters(), rate, momentum)


def job(model, batch, loss=cross_entropy, optimizer=None, warm_up=0, half=False, **options):
    made = Job(model, batch, loss, (optimizer or adam())(model), **options)
    if warm_up:
        made.schedule = torch.optim.lr_scheduler.LambdaLR(made.optimizer, lambda step: min(1, step / warm_up))
    if half:
        # It starts too high and doubles often, so that ordinary overflows keep coming.
        made.autocast, made.scaler = torch.float16, torch.amp.GradScaler("cpu", 2.0**20, growth_interval=15)
    return made


def on_digits(model, optimizer=None, size=64, **options):
    """`model` makes the model. What comes back makes the job."""
    return lambda: job(model(), batches(*digits(), size), optimizer=optimizer, **options)


def on_text(model, optimizer=None, **options):
    tokens = torch.tensor(list(TEXT.encode("ascii", "ignore")))
    return lambda: job(model(), windows(tokens, 8, 32), optimizer=optimizer, **options)
