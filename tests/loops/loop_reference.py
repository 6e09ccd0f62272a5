"""What docs/tags.md says that each figure of a loop is, worked out in float64 from a model that nobody watches."""

import contextlib
import math
from collections import defaultdict
from dataclasses import dataclass, field

import torch


@dataclass(eq=False)
class Pass:
    loss: float | None
    scale: float = 1.0
    squares: dict = field(default_factory=lambda: defaultdict(float))
    is_counted: bool = False
    is_assigned: bool = False


def norm(tensors):
    return math.sqrt(sum(tensor.detach().cpu().double().square().sum().item() for tensor in tensors))


def of_outputs(outputs):
    figures = {}
    for (name, step), parts in outputs.items():
        values = torch.cat(parts)
        for metric, value in (("mean", values.mean()), ("std", values.std(correction=0)), ("max", values.max())):
            figures[f"activation_{metric}/{name}", step] = value.item()
        figures[f"activations/{name}", step] = len(values)
    return figures


class Nobody:
    """The observer of the watched run."""

    def __getattr__(self, _):
        return lambda *_, **__: contextlib.nullcontext()


class Reference:
    """`figures` has the true value of each tag and step. In `excused` steps any may be absent, with a warning."""

    def __init__(self, loop):
        self.model, self.plan = loop.model, loop.plan
        self.figures, self.excused = {}, set()
        self.reconfigured_at = math.inf
        self._last_backward, self._before_a_request = -1, {}
        self._step = self._clock = 0
        """An optimizer that steps after the clock's belongs to `_step`, but its forwards belong to `_clock`."""
        self._outputs, self._squares = defaultdict(list), defaultdict(float)
        self._losses, self._norms, self._stepped = defaultdict(list), defaultdict(dict), defaultdict(list)
        self._held = {name: [] for name, _ in self.model.named_parameters()}
        self._zeroed_last, self._latest, self._overflowed = set(), {}, set()
        self._pass, self._forward, self._has_asked, self._is_doubtful = None, None, False, False
        for name, parameter in self.model.named_parameters():
            parameter.register_post_accumulate_grad_hook(lambda _, name=name: self._held[name].append(self._pass))
        self.model.register_forward_pre_hook(self._forward_begins)
        self.model.register_forward_hook(self._forward_ended)
        for name, layer in self.model.named_modules():
            if not list(layer.children()):
                layer.register_forward_hook(lambda _, __, output, name=name: self._see(name, output))

    def _forward_begins(self, model, _):
        self._forward = self._clock, self._outputs if model.training and torch.is_grad_enabled() else defaultdict(list)

    def _forward_ended(self, _, __, output):
        if (outputs := self._forward[1]) is not self._outputs and output.requires_grad:
            output.register_hook(
                lambda _: [self._outputs[key].extend(parts) for key, parts in outputs.items()] and None
            )

    def _see(self, name, output):
        if torch._C._current_graph_task_id() == -1:  # and not a checkpoint's second run
            self._forward[1][name, self._forward[0]].append(output.detach().cpu().double().flatten())
        if output.requires_grad:
            output.register_hook(lambda gradient: self._receive(name, gradient))

    def _receive(self, name, gradient):
        if self._pass is not None and gradient is not None:
            self._pass.squares[name] += (norm([gradient]) / self._pass.scale) ** 2

    # What the loop says that it does.

    @contextlib.contextmanager
    def backward(self, losses, scale):
        self._forget_zeroed()
        self._pass, self._has_asked, self._last_backward = Pass(None, scale), False, self._clock
        try:
            yield
            self._pass.loss = sum(loss.item() for loss in losses)
        finally:
            self._pass, gradients = None, self._gradients("both").items()
            self._latest = {name: norm([gradient]) / scale for name, gradient in gradients}

    def _forget_zeroed(self):
        while self._zeroed_last:
            self._held[self._zeroed_last.pop()] = []

    def asked_for_gradients(self):
        self._has_asked = True

    def changed_in_place(self):
        """After `autograd.grad`, nothing tells this from adding its result."""
        self._is_doubtful |= self._has_asked

    def _gradients(self, whose):
        named = self.model.named_parameters()
        return {name: p.grad for name, p in named if p.grad is not None and whose in ("both", name.partition(".")[0])}

    def cleared(self, whose, in_place):
        names = {name for name in self._held if whose in ("both", name.partition(".")[0])}
        if in_place:
            self.changed_in_place()
            self._zeroed_last |= names  # which, between the last backward and the update, counts as clipping
        for name in () if in_place else names:
            self._held[name] = []
            self._latest.pop(name, None)

    def added_by_hand(self):
        self._forget_zeroed()
        self._latest = {name: norm([gradient]) for name, gradient in self._gradients("both").items()}
        assigned = Pass(None, is_assigned=True)
        for held in self._held.values():
            held.append(assigned)
        self.excused.add(self._step)

    def told(self, what):
        if what in ("configure", "sample_next") and self._last_backward != self._clock:
            made = {key: len(parts) for key, parts in self._outputs.items() if key[1] == self._clock}
            self._before_a_request = made | self._before_a_request
        if what == "configure":
            self.reconfigured_at = min(self.reconfigured_at, self._step)
        if what == "log":
            self.figures["overview/one", self._clock] = 1.0

    def patched(self, how):
        self.excused |= {self._step, self._clock + self.plan.by_hand} if how != "save" else set()

    def updates(self, whose, scale):
        step, gradients = self._step, self._gradients(whose)
        used = {one for name in gradients for one in self._held[name]}
        if self._is_doubtful or any(one.loss is None for one in used):
            self.excused.add(step)
        self._losses[step] += [one.loss for one in used if not one.is_counted]
        for one in used:
            one.is_counted = True
            for layer, squares in one.squares.items():
                if any(one in self._held[name] for name in gradients if name.startswith(self._owner(layer))):
                    self._squares[layer, step] += squares
        if used and all(one.is_assigned for one in used):  # no backward marks when these are whole
            self._latest.update({name: norm([gradient]) for name, gradient in gradients.items()})
        self._norms[step].update({name: self._latest[name] for name in gradients if name in self._latest})
        self._stepped[step] += [norm([gradient]) / scale for gradient in gradients.values()]
        if self.plan.scales and not all(gradient.isfinite().all() for gradient in gradients.values()):
            self._overflowed.add(step)
        for name in gradients:
            self._held[name] = []
        if not self.plan.by_hand:
            self._clock = step + 1

    def _owner(self, layer):
        has_own = any(name.startswith(f"{layer}.") for name in self._held)
        return f"{layer}." if has_own else layer.partition(".")[0]

    def step_ended(self):
        self._step = self._clock = self._step + 1
        self._is_doubtful &= self.plan.optimizers != "one"  # the other optimizer's gradients may be left for later

    def since_a_request(self):
        """A sample that is asked for in the middle of an unsampled step pools the forwards that follow."""
        rest = {key: self._outputs[key][count:] for key, count in self._before_a_request.items()}
        return of_outputs({key: parts for key, parts in rest.items() if parts})

    def only_before_a_request(self):
        return of_outputs({key: self._outputs[key] for key in self._before_a_request}).keys() - self.since_a_request()

    def finish(self):
        figures = self.figures | of_outputs(self._outputs)
        for step, losses in self._losses.items():
            if losses and None not in losses:
                figures["overview/loss", step] = sum(losses)
        for (name, step), squares in self._squares.items():
            if step not in self._overflowed and None not in self._losses[step]:
                figures[f"grad_output_norm/{name}", step] = math.sqrt(squares)
        for step in self._stepped.keys() - self._overflowed:
            figures.update({(f"grad_norm/{name}", step): value for name, value in self._norms[step].items()})
            for tag, norms in (("grad_norm", self._norms[step].values()), ("stepped_grad_norm", self._stepped[step])):
                if norms and not (tag == "stepped_grad_norm" and self.plan.kind == "own"):
                    figures[f"overview/{tag}", step] = math.sqrt(sum(one**2 for one in norms))
        return figures
