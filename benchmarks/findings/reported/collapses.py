"""Bugs that make a run collapse or spike."""

import torch
from torch import nn
from torch.nn import functional as F

from .cases import bug
from .digits import XV, YV, Block, Rows, X, Y, adam, batch, classify, error, mlp, update


@bug(
    "NVlabs/PixelDiT/issues/14",
    "attention logits grow at a high rate; the twin has QK norm",
    "attention_collapse",
    layers="blocks.*.attn*",
)
def attention_logit_growth(watch, fixed=False):
    """Held-out error."""
    model = Rows([Block(32, qk_norm=fixed) for _ in range(2)])
    watch(model)
    optimizer = adam(model, 5e-2, betas=(0.9, 0.95))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 100))
    classify(model, optimizer, 320, after=lambda step: scheduler.step())
    return error(model)


@bug(
    "pytorch/torchtitan/issues/1246",
    "no load balancing, so the router sends all to one expert",
    "router_collapse",
    layers="router experts.*",
)
def router_collapse(watch, fixed=False):
    """Held-out error."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.router = nn.Linear(64, 32), nn.Linear(32, 6)
            self.experts = nn.ModuleList(mlp(32, 2, 10, act=nn.GELU) for _ in range(6))

        def forward(self, x):
            x = F.gelu(self.stem(x))
            gates = self.router(x).softmax(1)
            weight, choice = gates.max(1)
            self.imbalance = 6 * (F.one_hot(choice, 6).float().mean(0) * gates.mean(0)).sum()
            out = x.new_zeros(len(x), 10)
            for i in choice.unique().tolist():
                rows = (choice == i).nonzero()[:, 0]
                out = out.index_add(0, rows, weight[rows, None] * self.experts[i](x[rows]))
            return out

    model = Net()
    watch(model)
    optimizer = adam(model, 5e-3)
    for _ in range(600):
        x, y = batch(48)
        update(optimizer, F.cross_entropy(model(x), y) + 0.5 * fixed * model.imbalance)
    return error(model)


@bug(
    "lightly-ai/lightly/issues/559",
    "SimSiam with no stop-gradient: all inputs map to one point",
    "collapse",
    layers="encoder.*",
)
def simsiam_collapse(watch, fixed=False):
    """Held-out nearest-neighbour error of the projections."""

    def normed(a, b, c):
        return [nn.Linear(a, b), nn.BatchNorm1d(b), nn.ReLU(), nn.Linear(b, c)]

    model = nn.ModuleDict(
        {"encoder": nn.Sequential(*normed(64, 96, 48)), "predictor": nn.Sequential(*normed(48, 24, 48))}
    )
    model["encoder"].append(nn.BatchNorm1d(48))
    watch(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.9, weight_decay=5e-4)
    for _ in range(500):
        x, _ = batch(48)
        a, b = (model["encoder"](F.dropout(x, 0.2) + 0.2 * torch.randn_like(x)) for _ in range(2))
        pairs = ((model["predictor"](u), v.detach() if fixed else v) for u, v in ((a, b), (b, a)))
        update(optimizer, -sum(F.cosine_similarity(p, z).mean() for p, z in pairs) / 2)
    with torch.no_grad():
        held, known = (F.normalize(model.eval()["encoder"](x).double()) for x in (XV, X))
    return (Y[(held @ known.T).argmax(1)] != YV).float().mean()


@bug("EvolvingLMMs-Lab/OneVision-Encoder/pull/65", "Adam's moments are not restored on resume", "optimizer_reset")
def optimizer_state_lost(watch, fixed=False):
    """The worst training loss in the 30 steps after the resume."""
    model = mlp(64, 128, 128, 10)
    watch(model)
    optimizer = adam(model, 5e-3)
    classify(model, optimizer, 420, size=128)
    state, optimizer, worst = optimizer.state_dict(), adam(model, 5e-3), 0
    if fixed:
        optimizer.load_state_dict(state)
    for step in range(140):
        x, y = batch(128)
        loss = update(optimizer, F.cross_entropy(model(x), y))
        worst = max(worst, loss) if step < 30 else worst
    return worst
