"""Bugs that keep a model from learning."""

import torch
from torch import nn
from torch.nn import functional as F

from .cases import bug
from .digits import XV, YV, X, adam, batch, classify, error, mlp, pretrained, sgd, update


@bug("wenet-e2e/wekws/pull/73", "zero_grad is never called", "stale_gradient")
def no_zero_grad(watch, fixed=False):
    """Held-out error."""
    model = mlp(64, 64, 64, 10)
    watch(model)
    optimizer = adam(model, 3e-3)
    for _ in range(500):
        x, y = batch()
        if fixed:
            optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return error(model)


@bug(
    "ClementPinard/SfmLearner-Pytorch/issues/5",
    "scheduler.step() is called in place of optimizer.step()",
    "stalled",
    says="no optimizer has stepped",
)
def no_optimizer_step(watch, fixed=False):
    """Held-out error."""
    model = mlp(64, 64, 64, 10)
    watch(model)
    optimizer = adam(model, 3e-3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 200, 0.5)
    for _ in range(400):
        x, y = batch()
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        if fixed:
            optimizer.step()
        scheduler.step()
    return error(model)


@bug(
    "Lornatang/SRGAN-PyTorch/issues/1",
    "a per-epoch schedule is stepped per batch, so the rate falls to 0",
    "stalled",
    says="learning rate has fallen",
)
def lr_decays_to_zero(watch, fixed=False):
    """Held-out error."""
    model = mlp(64, 64, 64, 10)
    watch(model)
    optimizer = adam(model, 3e-3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.1)
    classify(model, optimizer, 440, after=lambda step: (not fixed or step % 44 == 43) and scheduler.step())
    return error(model)


@bug("shaoxiongji/federated-learning/issues/9", "softmax before CrossEntropyLoss", "wrong_loss", layers="5")
def softmax_twice(watch, fixed=False):
    """Held-out error."""
    model = nn.Sequential(*mlp(64, 64, 64, 10), *([] if fixed else [nn.Softmax(1)]))
    watch(model)
    classify(model, sgd(model, 0.05), 500)
    return error(model)


@bug("pytorch/tutorials/pull/1644", "a ReLU on the logits, so some classes die", "wrong_loss", layers="5 4")
def relu_on_logits(watch, fixed=False):
    """Held-out error."""
    model = nn.Sequential(*mlp(64, 64, 64, 10), *([] if fixed else [nn.ReLU()]))
    watch(model)
    classify(model, adam(model, 1e-2))
    return error(model)


@bug(
    "munshisanowarraihan/nerf-meta/issues/3",
    "a ReLU on a density that starts below 0 everywhere",
    "no_gradient",
    layers="sigma",
)
def dead_density(watch, fixed=False):
    """MSE of the rendered opacity. As in the source it takes an unlucky start, so starts are drawn until one is."""

    class Field(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk, self.sigma = nn.Sequential(*mlp(3, 48, 48, 48), nn.ReLU()), nn.Linear(48, 1)

        def forward(self, points):
            return (F.softplus if fixed else F.relu)(self.sigma(self.trunk(points)))[..., 0]

    model = Field()
    while model.sigma(model.trunk(torch.rand(999, 3) * 2 - 1)).max() > -0.01:
        model = Field()
    watch(model)
    optimizer = adam(model, 5e-3)
    for _ in range(250):
        pixels = torch.rand(32, 1, 2) * 2 - 1
        points = torch.cat([pixels.expand(-1, 8, -1), torch.rand(32, 8, 1) * 2 - 1], -1)
        opacity = 1 - (-model(points).sum(1) / 4).exp()
        loss = update(optimizer, F.mse_loss(opacity, (pixels[:, 0].norm(dim=1) < 0.7).float()))
    return loss


@bug("dangitstam/topic-rnn/pull/9", "Adam's learning rate is high enough to kill the ReLUs", "dead_units", layers="1 3")
def lr_too_high_dead_relu(watch, fixed=False):
    """Held-out error."""
    model = mlp(64, 64, 64, 10)
    watch(model)
    classify(model, adam(model, 3e-3 if fixed else 0.2))
    return error(model)


def _raw_features(x):
    """The same pixels as a table with mixed units: ones, tens, hundreds and thousands."""
    return x * 10.0 ** (torch.arange(64) % 4)


@bug(
    "ZhihanLee/DDPG_Learning/issues/2",
    "unnormalised observations pin a tanh actor at its ends",
    "input_scale",
    layers="input 0 5",
)
def raw_inputs_tanh(watch, fixed=False):
    """Held-out MSE of the actions."""
    model = nn.Sequential(*mlp(64, 64, 64, 4), nn.Tanh())
    best, scale = torch.rand(10, 4) * 1.6 - 0.8, (lambda x: x) if fixed else _raw_features
    watch(model)
    optimizer = adam(model)
    for _ in range(400):
        x, y = batch()
        update(optimizer, F.mse_loss(model(scale(x)), best[y]))
    return F.mse_loss(model(scale(XV)), best[YV]).item()


@bug(
    "pytorch/pytorch/issues/666",
    "hidden layers sit in a plain list, so no optimizer has them",
    "not_updated",
    layers="hidden*",
)
def plain_list(watch, fixed=False):
    """Held-out error."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden = (nn.ModuleList if fixed else list)(nn.Linear(64, 64) for _ in range(3))
            self.head = nn.Linear(64, 10)

        def forward(self, x):
            for layer in self.hidden:
                x = layer(x).relu()
            return self.head(x)

    model = Net()
    watch(model)
    classify(model, adam(model, 3e-3))
    return error(model)


@bug(
    "huggingface/transformers/pull/3532", "a layer is replaced after the optimizer was built", "not_updated", layers="4"
)
def stale_optimizer(watch, fixed=False):
    """Held-out loss. The source replaces the embedding; here it is the head."""
    model = pretrained()
    optimizer = adam(model, 3e-4)
    model[4] = nn.Linear(64, 10)
    watch(model)
    classify(model, adam(model, 3e-4) if fixed else optimizer, 300)
    return F.cross_entropy(model(XV), YV).item()


@bug(
    "wagonhelm/NaNmnist/issues/2",
    "all weights start equal, so a layer's units stay copies",
    "collapse",
    layers="0 1 2 3",
)
def constant_init(watch, fixed=False):
    """Held-out error. The source warns of this; it is not a report of a failed deep run."""
    model = mlp(64, 64, 64, 10)
    if not fixed:
        for parameter in model.parameters():
            nn.init.constant_(parameter, 0.01)
    watch(model)
    classify(model, sgd(model, 0.03))
    return error(model)


@bug(
    "deepset-ai/FARM/issues/229",
    "MSE broadcasts (N, 1) against (N,), so the model learns the mean",
    "wrong_loss",
    layers="4",
)
def mse_broadcast(watch, fixed=False):
    """Held-out MSE."""
    model = mlp(64, 64, 64, 1)
    watch(model)
    optimizer = adam(model, 3e-3)
    for _ in range(500):
        x, y = batch()
        update(optimizer, F.mse_loss(model(x), y.float()[:, None] if fixed else y.float()))
    return F.mse_loss(model(XV)[:, 0], YV.float()).item()


@bug(
    "NVIDIA-NeMo/Automodel/pull/3444",
    "bfloat16 weights with no float32 copy: small updates round away",
    "stalled",
    says="round away",
)
def bf16_updates_round_away(watch, fixed=False):
    """Held-out loss."""
    dtype = torch.float32 if fixed else torch.bfloat16
    model = pretrained().to(dtype)
    watch(model)
    classify(model, adam(model, 1e-4), 500, X.to(dtype))
    return F.cross_entropy(model(XV.to(dtype)).float(), YV).item()


@bug(
    "engichang1467/Open-Rig3R/issues/35", "float16 autocast with no GradScaler: small gradients flush to 0", "underflow"
)
def fp16_no_scaler(watch, fixed=False):
    """Held-out error. The loss has a small weight, to stand for a mean over 8 million values."""
    model = mlp(64, 64, 64, 10)
    watch(model)
    optimizer, scaler = adam(model, 3e-3, eps=1e-15), torch.amp.GradScaler("cpu", enabled=fixed)
    for _ in range(300):
        x, y = batch()
        with torch.autocast("cpu", torch.float16):
            out = model(x)
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(out.float(), y) * 32 / 2**23).backward()
        scaler.step(optimizer)
        scaler.update()
    return error(model)


@bug(
    "pytorch/pytorch/issues/40907",
    "gradients are clipped while still scaled, then unscaled to almost 0",
    "stalled",
    says="still scaled",
)
def clip_before_unscale(watch, fixed=False):
    """Held-out error."""
    model = mlp(64, 64, 64, 10)
    watch(model)
    optimizer, scaler = sgd(model, 0.05), torch.amp.GradScaler("cpu")
    for _ in range(300):
        x, y = batch()
        with torch.autocast("cpu", torch.float16):
            out = model(x)
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(out.float(), y)).backward()
        if fixed:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    return error(model)
