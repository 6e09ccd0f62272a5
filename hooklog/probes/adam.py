"""How each parameter's gradient stands to Adam's second moment, and where eps sets the step in its place."""

import math
from collections.abc import Sequence

import numpy as np

from hooklog.probes.probe import CannotTakeError, Context, Figures, Seen, Source, Tensor, TensorProbe, Truth
from hooklog.schema.metrics import Metric, Phase, declare
from hooklog.stats.accumulators import TOTALS
from hooklog.stats.ledger import Channel
from hooklog.stats.records import Report

# fmt: off
GRAD_RATIO = declare(Metric(
    "adam_grad_ratio", "Gradient over Adam's estimate", "parameter", "magnitude", Phase.UPDATE, "optimizer",
    "The root mean square of the gradient over the root of Adam's second moment. Far above 1, that moment is stale.",
    "Adam ratio"))
EPS_SHARE = declare(Metric(
    "adam_eps_share", "Share where eps sets the step", "parameter", "share", Phase.UPDATE, "optimizer",
    "The share of elements in which the root of Adam's second moment is below eps.", "eps share"))
# fmt: on

_NO_STATE = (
    "record has optimizer, but {} keeps no second moment as Adam and AdamW do, so the figures of its state are left "
    "out. Take optimizer out of record."
)
_LEAST_EPS = 1e-37

SUMS = Channel("Adam's ratios and floors", TOTALS, is_gradient=True, of_parameters=True)


class AdamState(TensorProbe):
    """Sums over each piece of a gradient and of its second moment."""

    record, metrics = "optimizer", (GRAD_RATIO, EPS_SHARE)
    source, channel = Source.OPTIMIZER_STATE, SUMS

    def survey(self, whole: Tensor, context: Context) -> Tensor | float:
        """The bias correction. A fused optimizer keeps its count of steps on the device."""
        state = context.beside
        has_moment = getattr(state.get("exp_avg_sq"), "shape", None) == whole.shape
        if not (has_moment and "step" in state and "betas" in state and isinstance(state.get("eps"), int | float)):
            raise CannotTakeError(_NO_STATE.format(state["optimizer"]))
        step, beta = state["step"], state["betas"][1]
        if isinstance(step, int | float) or not isinstance(beta, float) or not beta:
            return 1 - beta**step
        # In float32, 1 - 0.9999 ** step would lose most of its digits.
        return -(step.reshape(()).float() * math.log(beta)).expm1()

    def take(self, tensor: Tensor, context: Context) -> Sequence[Tensor]:
        state = context.beside
        # AMSGrad divides by the greatest second moment so far.
        roots = (state.get("max_exp_avg_sq", state["exp_avg_sq"]) / context.survey).sqrt_()
        below_eps = (roots < state["eps"]).sum(dtype=roots.dtype)
        squares = (tensor / roots.clamp_min_(max(state["eps"], _LEAST_EPS))).square_().sum()
        return squares, below_eps, squares.new_full((), tensor.numel())

    @staticmethod
    def figures(report: Report) -> Figures:
        sums = {name: totals for name, totals in report[SUMS].items() if totals[2]}
        yield GRAD_RATIO, {name: math.sqrt(squares / size) for name, (squares, _, size) in sums.items()}
        yield EPS_SHARE, {name: float(below / size) for name, (_, below, size) in sums.items()}

    @staticmethod
    def reference(seen: Seen) -> Truth:
        ((gradient, state),) = seen[Source.OPTIMIZER_STATE]
        moment, eps = state["exp_avg_sq"] / (1 - state["betas"][1] ** state["step"]), state["eps"]
        return {
            GRAD_RATIO: np.sqrt(np.mean(gradient**2 / np.maximum(moment, eps**2))),
            EPS_SHARE: np.mean(np.sqrt(moment) < eps),
        }
