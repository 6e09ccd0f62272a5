"""Bugs that end in a NaN."""

import torch
from torch import nn
from torch.nn import functional as F

from .cases import bug
from .digits import XV, YV, X, adam, batch, classify, error, mlp, sgd, update


@bug(
    "facebookresearch/maskrcnn-benchmark/issues/295",
    "SGD learning rate far too high",
    "nonfinite dead_units",  # on some seeds it kills every unit before it can overflow
    says="learning rate",
)
def lr_too_high_nan(watch, fixed=False):
    """Held-out MSE."""
    model = mlp(64, 64, 64, 1)
    watch(model)
    optimizer = sgd(model, 0.005 if fixed else 0.5)
    for _ in range(300):
        x, y = batch()
        update(optimizer, F.mse_loss(model(x)[:, 0], y.float()))
    return F.mse_loss(model(XV)[:, 0], YV.float()).item()


@bug(
    "maudzung/RTM3D/issues/4",
    "log(0) in a hand-written loss once the sigmoid rounds to 1",
    "nonfinite",
    layers="5 4 loss",
    says="takes the log of the sigmoid",
)
def log_of_zero(watch, fixed=False):
    """Held-out error."""
    model = nn.Sequential(*mlp(64, 64, 64, 10), nn.Sigmoid())
    watch(model)
    optimizer = adam(model, 1e-2)
    for _ in range(500):
        x, y = batch()
        p, target = model(x), F.one_hot(y, 10).float()
        if fixed:
            p = p.clamp(1e-4, 1 - 1e-4)
        update(optimizer, -(target * p.log() + (1 - target) * (1 - p).log()).mean())
    return error(model)


@bug(
    "pytorch/pytorch/issues/41508",
    "one empty sequence, so an attention row is fully masked",
    "nonfinite",
    layers="attn loss",
    says="fully masked",
)
def fully_masked_row(watch, fixed=False):
    """Held-out error."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.mix = nn.Linear(8, 16), nn.Linear(16, 16)
            self.attn, self.head = nn.MultiheadAttention(16, 2, batch_first=True), nn.Linear(128, 10)

        def forward(self, x, padding=None):
            x = self.mix(F.gelu(self.embed(x.view(-1, 8, 8))))
            return self.head((x + self.attn(x, x, x, key_padding_mask=padding)[0]).flatten(1))

    model = Net()
    watch(model)
    optimizer = adam(model, 3e-3)
    for step in range(250):
        (x, y), lengths = batch(), torch.randint(5, 9, (32,))
        if step == 133:
            lengths[7] = 0
        padding = torch.arange(8) >= lengths.clamp(min=int(fixed))[:, None]
        update(optimizer, F.cross_entropy(model(x, padding), y))
    return error(model)


@bug(
    "afiaka87/glide-finetune/pull/6",
    "Adam's eps of 1e-8 is 0 in float16, so the first update divides by 0",
    "nonfinite",
    layers="loss",
    says="eps",
)
def fp16_adam_eps(watch, fixed=False):
    """Held-out error."""
    model = mlp(64, 64, 64, 10).half()
    watch(model)
    classify(model, adam(model, eps=1e-4 if fixed else 1e-8), 200, X.half())
    return error(model, XV.half())
