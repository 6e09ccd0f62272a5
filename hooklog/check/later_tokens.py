"""Does an output that is held to the next token depend on the tokens after it?"""

import torch
from torch import Tensor

from hooklog.check import places
from hooklog.check.dependence import Dependence, Leak, shuffled
from hooklog.check.results import Result, found, not_checked, not_decided
from hooklog.check.subject import Subject

# Each row is cut at another place. Early on, one later token weighs most, and a mask of blocks is whole at some cuts.
_CUTS = (0.5, 0.0, 0.27, 0.77)


def check(subject: Subject) -> Result:
    if (tokens := subject.next_tokens) is None:
        return not_checked("the targets are not the next tokens of an embedding's input")
    cuts = torch.tensor([_cut(row, _CUTS[at % len(_CUTS)]) for at, row in enumerate(tokens.predicts)], device="cpu")[
        :, None
    ]
    positions = places.up_to(tokens.predicts.shape[1])
    # A prefix may see all of itself, since the loss leaves it out.
    protected, later = tokens.predicts & (positions <= cuts), positions > cuts
    experiment = Dependence(subject, tokens.source, later.movedim(0, tokens.batch_axis)[..., None], shuffled)
    leak = experiment.test([protected.flatten()[tokens.numbers]])
    if not isinstance(leak, Leak):
        return leak
    if tokens.graded.grades is not None and tokens.graded.grades.may_be_masked:
        return not_decided("outputs see later tokens, but the loss is masked by hand, and they may be a prefix's")
    row = int((leak.gradient.norm(dim=-1).movedim(tokens.batch_axis, 0) * later).sum(1).argmax())
    culprit = experiment.first_layer((positions == cuts) & (places.up_to(len(cuts)) == row)[:, None])
    if culprit.has_summary:
        return not_decided("outputs see later tokens through one vector for the whole text, as in an autoencoder")
    return found(
        culprit.layer,
        f"The targets are the next tokens, and the model can see them: changing the tokens after position "
        f"{int(cuts[row])} changes the outputs up to it, first in {culprit.layer}. The loss will fall, and generation "
        "will fail. Look there for a missing or shifted causal mask, a convolution that is padded on both sides, a "
        "normalisation over positions, or a view() in place of a transpose().",
    )


def _cut(predicts: Tensor, share: float) -> int:
    """A row that has no target is left whole."""
    counted = predicts.nonzero().flatten()
    return int(counted[int(share * len(counted))]) if len(counted) else len(predicts)
