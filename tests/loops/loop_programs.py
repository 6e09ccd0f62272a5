"""Small models and training loops, put together from parts by a seed. Nothing here knows what the figures should be."""

import contextlib
import random
import threading
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 4
PARTS = ("first", "second")
PATCHED = [(nn.Module, "__call__"), (torch.autograd, "_engine_run_backward"), (torch.amp.GradScaler, "step")]
STOCK = [getattr(owner, name) for owner, name in PATCHED]


@dataclass
class Plan:
    seed: int
    depths: tuple
    activation: str
    checkpointing: str
    optimizers: str
    """One for both parts, or one for each, which step "together" after the same passes or "in turns"."""
    kind: str
    scales: bool
    by_hand: bool
    every: int
    flight_recorder: int
    company: str
    steps: list = field(default_factory=list)
    """For each step its actions: the name of a method of `Loop`, and then its arguments."""


def plan(seed):
    dice = random.Random(seed)
    optimizers = dice.choice(["one", "one", "together", "in turns"])
    made = Plan(
        seed,
        depths=(dice.choice([1, 2, 5]), dice.choice([1, 2, 4])),
        activation=dice.choice(["tanh", "in place", "norm"]),
        checkpointing=dice.choice(["", "", "reentrant", "non-reentrant"]),
        optimizers=optimizers,
        kind=dice.choice(["sgd", "adam", "fused"]),
        scales=dice.random() < 0.3,
        by_hand=optimizers == "one" and dice.random() < 0.2,
        every=dice.choice([1, 2, 3, 50]),
        flight_recorder=dice.choice([0, 0, 0, 2]),
        company=dice.choice(["", "", "", "watched", "unwatched"]),
    )
    habit = dice.choice(["none", "zero", "any"])
    made.steps = [_step(dice, made, habit) for _ in range(dice.randint(3, 7))]
    if seed % 3 == 0:
        _calm_down(dice, made, habit)
    if made.by_hand and not made.scales and dice.random() < 0.5:
        _drop_the_optimizer(made)
    return made


def _drop_the_optimizer(made):
    """With no optimizer to mark the update, clearing just before it cannot be told from clearing just after it."""
    made.kind = "own"
    for actions in made.steps:
        names = [name for name, *_ in actions]
        if names[names.index("update") - 1] != "backward":
            actions.insert(names.index("update"), ("backward", "both", "plain"))


def _calm_down(dice, made, habit):
    """Most real steps are one pass and one update. Here each of the others comes after a few of those."""
    made.optimizers, made.scales, made.flight_recorder, made.every = "one", False, 0, dice.choice([4, 7, 50])
    made.company = made.company if dice.random() < 0.3 else ""
    clear, made.steps = ("clear", "both", "zero" if habit == "zero" else "optimizer"), []
    for _ in range(3):
        usual = [clear, ("backward", "both", "plain"), ("update", "both", dice.choice(["plain", "clipped"]))]
        made.steps += [[*usual, ("end_step",)]] * dice.randint(1, 3) + [_step(dice, made, habit)]


def _step(dice, made, habit):
    def clear(whose):
        forms = {"none": ["optimizer", "module", "attribute"], "zero": ["zero", "new zeros"]}
        return ("clear", whose, dice.choice(forms.get(habit) or forms["none"] + forms["zero"]))

    def backward():
        return ("backward", dice.choice(["both", "both", "both", *PARTS]), dice.choice(_WAYS))

    def extra():
        return dice.choice(
            [
                [backward(), clear("both")],
                [backward(), clear(dice.choice(PARTS))],
                [backward(), ("clip",)] if not made.scales else [],
                [("evaluate", dice.choice(["no_grad", "inference", "eval mode"]))],
                [("differentiate", dice.choice(["input", "parameters"]))] if made.checkpointing != "reentrant" else [],
                [("fail", dice.choice(["forward", "backward"]), dice.choice([RuntimeError, KeyboardInterrupt]))]
                + [clear("both")] * (dice.random() < 0.8),
                [("another_model",)],
                [("tell", dice.choice(["flush", "state_dict", "configure", "sample_next", "log"]))],
            ]
        )

    actions = []
    for turn in [[part] for part in PARTS] if made.optimizers == "in turns" else [PARTS]:
        whose = turn[0] if len(turn) == 1 else "both"
        clears = dice.choice(["before"] * 4 + ["after"] * 4 + ["never", "too late"])
        passes = [[backward()] for _ in range(dice.choice([1, 1, 1, 2, 3]))]
        passes += [extra() for _ in range(dice.choice([0, 0, 1, 2]))]
        dice.shuffle(passes)
        actions += [clear(whose)] * (clears == "before") + [action for group in passes for action in group]
        if dice.random() < 0.05 and made.checkpointing != "reentrant" and not made.scales:
            actions.append(("add_by_hand",))
        if made.scales and dice.random() < 0.15:
            actions.append(("backward", "both", "overflow"))
        actions += [clear(whose)] * (clears == "too late")
        updated = ["both"] if made.optimizers == "one" else turn
        actions += [("update", one, dice.choice(["plain", "plain", "clipped", "closure"])) for one in updated]
        actions += [clear(whose)] * (clears == "after")
    if dice.random() < 0.15:
        patching = ("patch", dice.randrange(len(PATCHED)), dice.choice(["save", "wrap", "replace", "restore"]))
        actions.insert(dice.randint(0, len(actions)), patching)
    return [*actions, ("end_step",)]


_WAYS = ["plain"] * 6 + ["two roots", "eval mode", "penalty", "from a thread", "nested"]


class Part(nn.Module):
    def __init__(self, made, depth):
        super().__init__()
        after = {"tanh": nn.Tanh, "in place": lambda: nn.LeakyReLU(inplace=True), "norm": lambda: nn.LayerNorm(WIDTH)}
        self.body = nn.Sequential(
            *(one for _ in range(depth) for one in (nn.Linear(WIDTH, WIDTH), after[made.activation]()))
        )
        self.checkpointing = made.checkpointing

    def forward(self, hidden):
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(self.body, hidden, use_reentrant=self.checkpointing == "reentrant")
        return self.body(hidden)


class Network(nn.Module):
    def __init__(self, made):
        super().__init__()
        self.first, self.second = (Part(made, depth) for depth in made.depths)

    def forward(self, hidden, route="both", between=None):
        hidden = hidden if route == "second" else self.first(hidden)
        if between is not None:
            hidden = between(hidden * 1)
        return hidden if route == "first" else self.second(hidden)


class OwnOptimizer:
    """It is none of torch's, as fastai's is not, and so runs no hook."""

    def __init__(self, part):
        self.part, self.zero_grad = part, part.zero_grad

    def step(self, closure=None):
        if closure is not None:
            closure()
        for parameter in self.part.parameters():
            if parameter.grad is not None:
                parameter.data -= 0.01 * parameter.grad


class Loop:
    """Runs a plan. It tells `observer` what it does, and calls `watcher` if there is one."""

    def __init__(self, made, device):
        self.plan, self.device, self.dice = made, device, torch.Generator().manual_seed(made.seed)
        self.model, self.other = Network(made), nn.Linear(WIDTH, 1)
        for parameter in (*self.model.parameters(), *self.other.parameters()):
            parameter.data = 0.5 * torch.randn(parameter.shape, generator=self.dice)
        self.model.to(device), self.other.to(device)
        self.parts = {"both": self.model, **dict(self.model.named_children())}
        self.optimizers = {name: self._optimizer(name) for name in (["both"] if made.optimizers == "one" else PARTS)}
        self.scaler = torch.amp.GradScaler(device, 64.0, growth_interval=2, enabled=made.scales)
        self.watcher = self.observer = None
        self._saved = list(STOCK)

    def _optimizer(self, name):
        parameters = self.parts[name].parameters()
        if self.plan.kind == "own":
            return OwnOptimizer(self.parts[name])
        if self.plan.kind == "sgd":
            return torch.optim.SGD(parameters, 0.01)
        return torch.optim.Adam(parameters, 0.01, fused=self.plan.kind == "fused")

    def run(self, observer, watcher=None):
        self.observer, self.watcher = observer, watcher
        for actions in self.plan.steps:
            for name, *arguments in actions:
                getattr(self, name)(*arguments)

    def _batch(self):
        return torch.randn(3, WIDTH, generator=self.dice).to(self.device).requires_grad_()

    def _loss(self, route="both", between=None, batch=None):
        output = self.model(self._batch() if batch is None else batch, route, between)
        return nn.functional.mse_loss(output, torch.ones_like(output))

    def _backward(self, *losses):
        with self.observer.backward(losses, self.scaler.get_scale()):
            torch.autograd.backward([self.scaler.scale(loss) for loss in losses])

    def backward(self, route, way):
        if way == "two roots":
            self._backward(self._loss(route), self._loss(route))
        elif way == "eval mode":
            self.model.eval()
            loss = self._loss(route)
            self.model.train()
            self._backward(loss)
        elif way == "penalty" and not self.plan.checkpointing:
            loss = self._loss(route, batch=(batch := self._batch()))
            self._backward(loss + torch.autograd.grad(loss, batch, create_graph=True)[0].square().sum())
        elif way == "from a thread":
            loss = self._loss(route)
            thread = threading.Thread(target=self._backward, args=(loss,))
            thread.start(), thread.join()
        elif way == "nested":
            # The loss reaches the model only through a backward pass that one of its own hooks starts.
            output = self.model(self._batch(), route)
            stand_in = output.detach().requires_grad_()
            stand_in.register_hook(lambda gradient: output.backward(gradient))
            self._backward(stand_in.square().mean())
        else:
            loss = self._loss(route)
            if way == "overflow":
                loss.register_hook(lambda gradient: gradient * torch.inf)
            self._backward(loss)

    def clear(self, whose, form):
        part = self.parts[whose]
        if form in ("optimizer", "module", "zero"):
            self.optimizers.get(whose if form != "module" else None, part).zero_grad(set_to_none=form != "zero")
        for parameter in part.parameters() if form in ("attribute", "new zeros") else ():
            parameter.grad = None if form == "attribute" or parameter.grad is None else torch.zeros_like(parameter)
        self.observer.cleared(whose, in_place=form in ("zero", "new zeros"))

    def clip(self, whose="both"):
        nn.utils.clip_grad_norm_(self.parts[whose].parameters(), 0.1)
        self.observer.changed_in_place()

    def evaluate(self, how):
        with {"no_grad": torch.no_grad, "inference": torch.inference_mode}.get(how, contextlib.nullcontext)():
            self.model.eval()(self._batch() + 100)
        self.model.train()

    def differentiate(self, what):
        loss = self._loss(batch=(batch := self._batch()))
        torch.autograd.grad(100 * loss, batch if what == "input" else list(self.model.parameters()))
        if what == "parameters":
            self.observer.asked_for_gradients()

    def add_by_hand(self):
        parameters = list(self.model.parameters())
        for parameter, gradient in zip(parameters, torch.autograd.grad(self._loss(), parameters)):
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        self.observer.added_by_hand()

    def fail(self, where, kind):
        def throw(*_):
            raise kind("planted")

        def in_the_backward(hidden):
            hidden.register_hook(throw)
            return hidden

        with contextlib.suppress(kind):
            self._backward(self._loss(between=throw if where == "forward" else in_the_backward))

    def another_model(self):
        (1000 * self.other(self._batch())).sum().backward()
        torch.optim.SGD(self.other.parameters(), 0.0).step()

    def tell(self, what):
        self.observer.told(what)
        if self.watcher is None:
            return
        if what == "configure":
            self.watcher.configure(every=2)
        elif what == "log":
            self.watcher.log("one", torch.ones(2, 3, device=self.device)[:1, 0])
        else:
            getattr(self.watcher, what)()

    def patch(self, index, how):
        """As another library would. What it saved may be hooklog's wrapper, or PyTorch's own function."""
        self.observer.patched(how)
        (owner, name), saved = PATCHED[index], self._saved
        inner = getattr(owner, name) if how in ("save", "wrap") else saved[index]
        if how == "save":
            saved[index] = inner
        elif self.watcher is not None:
            setattr(owner, name, inner if how == "restore" else lambda *args, **kwargs: inner(*args, **kwargs))

    def update(self, whose, how):
        optimizer, scaler = self.optimizers[whose], self.scaler
        if scaler.is_enabled() and all(parameter.grad is None for parameter in self.parts[whose].parameters()):
            self.backward("both", "plain")  # a scaler refuses to step with no gradient
        scale = scaler.get_scale()
        if how == "clipped":
            scaler.unscale_(optimizer)
            self.clip(whose)
        if how == "closure" and not scaler.is_enabled():

            def closure():
                self.backward("both", "plain")
                self.observer.updates(whose, 1.0)

            with torch.enable_grad():
                optimizer.step(closure)
        else:
            self.observer.updates(whose, 1.0 if how == "clipped" else scale)
            scaler.step(optimizer)

    def end_step(self):
        if self.plan.scales:
            # The next step's gradients have another scale, and those that are left cannot be added to them.
            self.clear("both", "module")
        self.scaler.update()
        if self.watcher is not None and self.plan.by_hand:
            self.watcher.step()
        self.observer.step_ended()
