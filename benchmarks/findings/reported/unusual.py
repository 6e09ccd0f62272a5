"""Healthy runs that look odd."""

import copy
import math

import torch
from torch import nn
from torch.nn import functional as F

from .cases import healthy
from .digits import (
    XV,
    YV,
    X,
    Y,
    batch,
    classify,
    error,
    fast_adam,
    mlp,
    pretrained,
    update,
)


@healthy
def dqn(watch):
    """Share of a corridor's cells where the greedy move is wrong. Targets shift, and the reward is found late."""
    model, cells = mlp(12, 64, 64, 2), torch.eye(12)
    target = copy.deepcopy(model)
    watch(model)
    optimizer = fast_adam(model)
    for step in range(900):
        state, action = torch.randint(6 if step < 300 else 11, (32,)), torch.randint(2, (32,))
        following = (state + 2 * action - 1).clamp(min=0)
        with torch.no_grad():
            value = torch.where(following == 11, 10.0, 0.9 * target(cells[following]).amax(1))
        update(optimizer, F.smooth_l1_loss(model(cells[state]).gather(1, action[:, None])[:, 0], value))
        if step % 30 == 0:
            target.load_state_dict(model.state_dict())
    return (model(cells[:11]).argmax(1) != 1).float().mean()


@healthy
def gan(watch):
    """Mean gap between the real and the made pixels' means and spreads."""

    def leaky():
        return nn.LeakyReLU(0.2)

    model = nn.ModuleDict({"g": mlp(16, 64, 64, 64, act=leaky).append(nn.Tanh()), "d": mlp(64, 64, 64, 1, act=leaky)})
    watch(model)
    for_g, for_d = (fast_adam(model[name], 1e-3, betas=(0.5, 0.999)) for name in "gd")
    for _ in range(900):
        real, made = batch()[0] * 2 - 1, model["g"](torch.randn(32, 16))
        update(for_d, (F.softplus(-model["d"](real)) + F.softplus(model["d"](made.detach()))).mean())
        update(for_g, F.softplus(-model["d"](made)).mean())
    made = model["g"](torch.randn(1000, 16)).detach() / 2 + 0.5
    return ((made.mean(0) - X.mean(0)).abs() + (made.std(0) - X.std(0)).abs()).mean()


@healthy
def adaln_zero_diffusion(watch):
    """Noise-prediction MSE (1 at the start). Random timesteps, and gates and a head that start at 0."""

    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.modulate = nn.LayerNorm(96, elementwise_affine=False), nn.Linear(32, 288)
            self.mlp = mlp(96, 96, 96, act=nn.SiLU)

        def forward(self, x, time):
            shift, scale, gate = self.modulate(time).chunk(3, 1)
            return x + gate * self.mlp(self.norm(x) * (1 + scale) + shift)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.time, self.stem = mlp(8, 32, 32, act=nn.SiLU), nn.Linear(64, 96)
            self.blocks, self.head = nn.ModuleList([Gated(), Gated()]), nn.Linear(96, 64)
            for layer in (self.head, *(block.modulate for block in self.blocks)):
                nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)

        def forward(self, x, t):
            x, time = self.stem(x), self.time((t * torch.arange(1, 9)).cos())
            for block in self.blocks:
                x = block(x, time)
            return self.head(x)

    model, losses = Net(), []
    watch(model)
    optimizer = fast_adam(model, 2e-3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 100))
    for _ in range(450):
        x, t, noise = batch(16)[0] * 2 - 1, torch.rand(16, 1) * math.pi / 2, torch.randn(16, 64)
        losses.append(update(optimizer, F.mse_loss(model(t.cos() * x + t.sin() * noise, t), noise)))
        scheduler.step()
    return sum(losses[-50:]) / 50


@healthy
def siren(watch):
    """MSE on one picture (variance about 0.14)."""

    class Sine(nn.Module):
        def forward(self, x):
            return (30 * x).sin()

    model = mlp(2, 48, 48, 48, 1, act=Sine)
    for i, layer in enumerate(model[::2]):
        bound = 1 / 2 if i == 0 else math.sqrt(6 / 48) / 30
        nn.init.uniform_(layer.weight, -bound, bound)
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 16)] * 2)
    picture = X[:4].view(2, 2, 8, 8).transpose(1, 2).reshape(256, 1)
    watch(model)
    optimizer = fast_adam(model, 1e-4)
    for _ in range(600):
        loss = update(optimizer, F.mse_loss(model(grid), picture))
    return loss


@healthy
def sparse_autoencoder(watch):
    """Unexplained variance. Each of 192 true features is on in 1% of rows, so most units rest in any one batch."""
    model, atoms = mlp(64, 256, 64), F.normalize(torch.randn(192, 64))
    watch(model)
    optimizer = fast_adam(model, 3e-3)
    for _ in range(900):
        x = (torch.rand(32, 192) < 0.01).float() @ atoms
        code = model[1](model[0](x))
        miss = (model[2](code) - x).square().sum(1).mean()
        update(optimizer, miss + 0.2 * (code @ model[2].weight.norm(dim=0)).mean())
    return miss.item() / x.square().sum(1).mean()


@healthy
def gnn(watch):
    """Error on the unlabelled nodes of a nearest-neighbour graph, trained full-batch on 60 labels."""
    near = torch.zeros(300, 300).scatter(1, torch.cdist(X[:300], X[:300]).topk(5, largest=False).indices, 0.2)

    class Spread(nn.Linear):
        def forward(self, x):
            return near @ super().forward(x)

    model = nn.Sequential(Spread(64, 32), nn.ReLU(), nn.Dropout(0.5), Spread(32, 32), nn.ReLU(), Spread(32, 10))
    watch(model)
    optimizer = fast_adam(model, 1e-2, weight_decay=5e-4)
    for _ in range(400):
        update(optimizer, F.cross_entropy(model(X[:300])[:60], Y[:60]))
    return (model.eval()(X[:300]).argmax(1) != Y[:300])[60:].float().mean()


@healthy
def layerdrop(watch):
    """Held-out error. Each of six blocks is skipped on half of the steps."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.head = nn.Linear(64, 32), nn.Linear(32, 10)
            self.blocks = nn.ModuleList(nn.Sequential(nn.LayerNorm(32), *mlp(32, 32, 32)) for _ in range(6))

        def forward(self, x):
            x = self.stem(x)
            for block in self.blocks:
                if not self.training or torch.rand(()) < 0.5:
                    x = x + block(x) * (1 if self.training else 0.5)
            return self.head(x)

    model = Net()
    watch(model)
    classify(model, fast_adam(model, 2e-3), 700)
    return error(model)


@healthy
def gradual_unfreezing(watch):
    """Held-out error. One more layer is thawed and handed to the optimizer every 150 steps."""
    model = pretrained().requires_grad_(False)
    model[4] = nn.Linear(64, 10)
    watch(model)
    optimizer = fast_adam(model, 3e-3)

    def thaw(step):
        if step in (149, 299):
            optimizer.add_param_group(
                {"params": model[2 if step == 149 else 0].requires_grad_().parameters(), "lr": 1e-3}
            )

    classify(model, optimizer, 500, after=thaw)
    return error(model)


def _tasks(watch, turn, steps):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk = nn.Sequential(*mlp(64, 64, 64), nn.ReLU())
            self.heads = nn.ModuleList(nn.Linear(64, n) for n in (10, 2, 3))

        def forward(self, x, task=0):
            return self.heads[task](self.trunk(x))

    model = Net()
    watch(model)
    optimizer = fast_adam(model, 2e-3)
    for step in range(steps):
        (x, y), task = batch(), turn(step)
        update(optimizer, F.cross_entropy(model(x, task), y % (10, 2, 3)[task]))
    return error(model)


@healthy
def tasks_by_step(watch):
    """Held-out error. Two heads alternate step by step, and a third comes in on every 25th."""
    return _tasks(watch, lambda step: 2 if step % 25 == 24 else step % 2, 900)


@healthy
def tasks_by_epoch(watch):
    """Held-out error. Three heads take turns of 130 steps."""
    return _tasks(watch, lambda step: step // 130 % 3, 910)


@healthy
def loss_near_zero(watch):
    """Held-out error after 100 epochs, when most batches have a loss of almost 0."""
    model = mlp(64, 64, 64, 10)
    watch(model)
    classify(model, fast_adam(model, 2e-3), 4400)
    return error(model)


@healthy
def confident_sigmoid(watch):
    """Held-out error of a yes-or-no classifier that ends in a Sigmoid and becomes sure of itself."""
    model = mlp(64, 32, 1).append(nn.Sigmoid())
    watch(model)
    optimizer = fast_adam(model, 5e-3)
    for _ in range(800):
        x, y = batch()
        update(optimizer, F.binary_cross_entropy(model(x)[:, 0], (y == 4).float()))
    return ((model(XV)[:, 0] > 0.5) != (YV == 4)).float().mean()
