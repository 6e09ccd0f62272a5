"""What stands between the model and its loss."""

import pytest
import torch
from planting import Training, digits, network
from scripted import table
from torch import nn
from torch.nn import functional as F


def findings_of(folder, model, forward):
    training = Training(folder, model)
    inputs, labels = (tensor[:64] for tensor in digits("cpu"))
    F.cross_entropy(forward(inputs), labels).backward()
    training.optimizer.step()
    return training.found()


@pytest.mark.parametrize("join", [torch.cat, lambda parts: torch.stack(parts).flatten(0, 1)], ids=["cat", "stack"])
def test_a_softmax_is_seen_behind_what_joins_its_outputs(folder, join):
    model = network().append(nn.Softmax(-1))
    found = findings_of(folder, model, lambda inputs: join([model(part).double() for part in inputs.chunk(2)]))
    assert found == [("wrong_loss", "8", 0)]


def test_logits_of_which_only_a_part_is_squashed_are_left_alone(folder):
    def forward(inputs):
        logits = model(inputs)
        return torch.cat([logits[:, :1].sigmoid(), logits[:, 1:]], 1)

    model = network()
    assert findings_of(folder, model, forward) == []


def hot(labels):
    return F.one_hot(labels, 10).float()


def signs(labels):
    return 2 * hot(labels) - 1


def ctc(log_probabilities, labels):
    lengths = torch.full((8,), 8), torch.full((8,), 2)
    return F.ctc_loss(log_probabilities.view(8, 8, 10), 1 + labels[:16].view(8, 2) % 9, *lengths)


def kl(*arguments, **options):
    return F.kl_div(*arguments, reduction="batchmean", **options)


BCE, LOSS, TARGETS = F.binary_cross_entropy_with_logits, ("wrong_loss", "head"), ("wrong_targets", "loss")


@pytest.mark.filterwarnings("ignore:Using a target size")
@table(
    ("loss", "expected", "words"),
    {
        "an ensemble's probabilities": (lambda z, y: F.cross_entropy(z.softmax(1) / 2 + 0.05, y), LOSS, "add up to 1"),
        "one class": (lambda z, y: F.cross_entropy(z[:, :1], 0 * y), LOSS, "only one class"),
        "several labels": (lambda z, y: F.cross_entropy(z, hot(y) + hot(9 - y)), TARGETS, "as much as 2"),
        "logits as soft labels": (lambda z, y: F.cross_entropy(z, signs(y)), TARGETS, "from -1 to 1"),
        "soft labels, some masked": (lambda z, y: F.cross_entropy(z, hot(y) * (y > 3)[:, None]), None, ""),
        "logits into nll_loss": (nn.NLLLoss(), LOSS, "log-probabilities"),
        "the wrong dimension": (lambda z, y: F.nll_loss(z.log_softmax(0), y), LOSS, "dimension 0"),
        "a focal loss": (lambda z, y: F.nll_loss((1 - z.softmax(1)) ** 2 * z.log_softmax(1), y), None, ""),
        "nll_loss as a gather": (lambda z, y: F.nll_loss(z, y, reduction="none").exp().mean(), None, ""),
        "logits into ctc_loss": (ctc, LOSS, "log-probabilities"),
        "log-probabilities into it": (lambda z, y: ctc(z.log_softmax(1), y), None, ""),
        "probabilities into kl_div": (lambda z, y: kl(z.softmax(1), hot(y)), LOSS, "log-probabilities"),
        "a logarithm as its target": (lambda z, y: kl(z.log_softmax(1), -hot(y)).nan_to_num(), TARGETS, "log_target"),
        "and with log_target": (lambda z, y: kl(z.log_softmax(1), hot(y) - 3, log_target=True), None, ""),
        "probabilities with it": (lambda z, y: kl(z.log_softmax(1), hot(y), log_target=True), TARGETS, "0 to 1"),
        "masks of 255": (lambda z, y: nn.BCEWithLogitsLoss()(z, 255 * hot(y)), TARGETS, "from 0 to 255"),
        "signs as labels": (lambda z, y: F.binary_cross_entropy_with_logits(z, signs(y), None, True), TARGETS, "-1"),
        "a GAN's noisy labels": (lambda z, y: BCE(z, 1.2 * hot(y)), None, ""),
        "unknown labels, masked later": (lambda z, y: (BCE(z, signs(y), reduction="none") * hot(y)).mean(), None, ""),
        "or by a weight": (lambda z, y: BCE(z, signs(y), hot(y)), None, ""),
        "counts as labels": (lambda z, y: nn.MultiLabelSoftMarginLoss()(z, 3 * hot(y)), TARGETS, "from 0 to 3"),
        "labels for a soft margin": (lambda z, y: F.soft_margin_loss(z, hot(y)), TARGETS, "1 or -1"),
        "for a hinge": (lambda z, y: F.hinge_embedding_loss(z, hot(y)), TARGETS, "1 or -1"),
        "for a cosine": (lambda z, y: F.cosine_embedding_loss(z, hot(y), y % 2), TARGETS, "1 or -1"),
        "ties in a ranking": (lambda z, y: F.margin_ranking_loss(z[:, 0], z[:, 1], y % 3 - 1), None, ""),
        "standardised counts": (lambda z, y: F.poisson_nll_loss(z, signs(y)), TARGETS, "counts"),
        "log-rates": (lambda z, y: F.poisson_nll_loss(z, hot(y)), None, ""),
        "as rates": (lambda z, y: F.poisson_nll_loss(z, hot(y), log_input=False).nan_to_num(), LOSS, "rates"),
        "a broadcast": (lambda z, y: F.mse_loss(z[:, None], hot(y)), LOSS, "(64, 64, 10)"),
        "one target for all": (lambda z, y: F.mse_loss(z, hot(y)[0]), None, ""),
        "all pairs, unreduced": (lambda z, y: F.l1_loss(z[:, None], hot(y), reduction="none").amin(1).mean(), None, ""),
    },
)
def test_each_loss_is_held_to_its_domain(folder, loss, expected, words):
    training = Training(folder)
    training.loss = loss
    found = [found[:2] for found in training.until(1).found() if found[0] != "nonfinite"]
    assert found == [expected] * bool(expected)
    assert not expected or words in training.watcher.findings[0].message
