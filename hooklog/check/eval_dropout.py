"""Does dropout stay on in eval mode?"""

import math
import re

import torch

from hooklog.check.operations import DROPOUT
from hooklog.check.replay import Replay
from hooklog.check.results import Result, found, not_decided, passed
from hooklog.check.subject import Subject
from hooklog.core.model import roles

_SWITCH = re.compile("train|eval|test|mode|deterministic|drop")
_KEEP_TO_THE_FLAG = ("torch", "transformers", "hooklog")


def check(subject: Subject) -> Result:
    if not subject.base.is_random:
        return passed()
    replay, graded = subject.replay, subject.graded
    before, after = graded.take(subject.base), graded.take(replay.run(has_other_noise=True))
    if before.shape == after.shape and torch.equal(before, after):
        return passed()
    if not (dropouts := [one for one in subject.base.operations if one.kind == DROPOUT]):
        return not_decided("the output is random in eval mode, and not by dropout, as a VAE's is")
    # A dropout layer of the user's own that ignores the mode has no other purpose.
    own = [module for module in replay.module.modules() if roles.is_dropout(module)]
    meant = {replay.names.get(id(module)) for module in own}
    if (dropout := next((one for one in dropouts if one.layer not in meant), None)) is None:
        return not_decided(f"{dropouts[0].layer} is a dropout layer that ignores the mode, as for Monte Carlo dropout")
    if switch := _switch_of_its_own(replay, dropout.detail):
        return not_decided(f"{dropout.layer} drops out in eval mode, but {switch} may turn that off")
    return found(
        dropout.layer,
        f"In eval mode {dropout.layer} still drops out at a rate of {dropout.detail:g}, so two passes over one batch "
        "give different outputs. Give F.dropout training=self.training, and attention a dropout_p of 0 outside "
        "training. A Dropout that is made inside forward, or kept in a plain list, never hears of eval().",
    )


def _switch_of_its_own(replay: Replay, rate: float) -> str:
    """A replay sets each module's `training` flag, and no more. The user's own evaluation may do more."""
    args, kwargs, names = replay.call.arguments
    for name, value in {**dict(zip(names, args)), **kwargs}.items():
        is_the_rate = isinstance(value, float) and (math.isclose(value, rate) or math.isclose(value, 1 - rate))
        if is_the_rate or (isinstance(value, bool | str) and _SWITCH.search(name)):
            return f"the argument {name}"
    for module in replay.module.modules():
        for method in (type(module).train, type(module).eval):
            if method.__module__.partition(".")[0] not in _KEEP_TO_THE_FLAG:
                return f"{type(module).__name__}'s own {method.__name__}()"
        for name, value in vars(module).items():
            if value is True and name != "training" and re.fullmatch("_?(is_)?train(ing)?(_mode)?", name):
                return f"the attribute {name}"
    return ""
