"""Class targets that teach nothing or the wrong thing, beside the healthy ones that look like them."""

import math
from types import SimpleNamespace

import pytest
import torch
from planting import Training
from scripted import table
from torch import nn
from torch.nn import functional as F

import hooklog

PAD, EOS, VOCABULARY = 0, 1, 40


class Language(nn.Module):
    base_model_prefix = "model"

    def __init__(self, pools=False, classes=VOCABULARY):
        super().__init__()
        self.config, self.pools = SimpleNamespace(eos_token_id=EOS), pools
        self.embed, self.middle, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, 16), nn.Linear(16, classes)

    def forward(self, ids):
        x = self.embed(ids)
        return self.head(self.middle(x.mean(1))[:, None].expand_as(x) if self.pools else self.middle(x))


def messages(folder, loss, steps=1, **model):
    model = Language(**model)
    optimizer = torch.optim.Adam(model.parameters())
    with hooklog.watch(model, folder, every=2, strict=True) as watcher:
        for _ in range(steps):
            optimizer.zero_grad()
            loss(model, torch.randint(2, VOCABULARY, (8, 24))).backward()
            optimizer.step()
    assert {finding.kind for finding in watcher.findings} <= {"wrong_targets"}
    return " ".join(finding.message for finding in watcher.findings)


def entropy(logits, targets, **options):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), **options)


def ahead(*places):
    return lambda model, ids: sum(entropy(model(ids[:, :20]), ids[:, at : at + 20]) for at in places)


def masked(model, ids):
    is_chosen = torch.rand(ids.shape) < 0.5
    return entropy(model(ids.masked_fill(is_chosen & (ids % 5 > 0), PAD)), ids.masked_fill(~is_chosen, -100))


def ended(ids, pad=PAD):
    """Rows of 3 to 10 tokens, each with an end of text and padding."""
    places, lengths = torch.arange(24), torch.arange(3, 11)[:, None]
    return ids.masked_fill(places == lengths, EOS).masked_fill(places > lengths, pad)


def padded(pad=PAD, ignored=None, flips=False, **options):
    def loss(model, ids):
        ids = ended(ids, pad).flip(1) if flips else ended(ids, pad)
        targets = ids if ignored is None else ids.masked_fill(ids == ignored, -100)
        return entropy(model(ids)[:, :-1], targets[:, 1:], **options).mean()

    return loss


def blanks_then_tokens(model, ids):
    return entropy(model(ids), ids.flip(1).masked_fill(torch.arange(24) < 18, PAD))


def prompt_with_an_end(model, ids):
    ids[:, 5] = EOS
    return entropy(model(ids)[:, :-1], ids.masked_fill(torch.arange(24) < 10, -100)[:, 1:])


@table(
    ("loss", "model", "words"),
    {
        "the next token": (ahead(1), {}, ""),
        "shifted twice": (ahead(2), {}, "shifted twice"),
        "shifted twice, in text with long runs": (
            lambda model, ids: ahead(2)(model, ids.masked_fill((torch.arange(24) - 10).abs() < 8, 5)),
            {},
            "shifted twice",
        ),
        "with the batch second": (lambda model, ids: entropy(model(ids.T[:20]), ids.T[2:22]), {}, "shifted twice"),
        "with the last output cut": (lambda model, ids: entropy(model(ids[:, :-1])[:, :-1], ids[:, 2:]), {}, "twice"),
        "the first output cut": (lambda model, ids: entropy(model(ids[:, :-1])[:, 1:], ids[:, 2:]), {}, ""),
        "heads for several tokens": (ahead(1, 2), {}, ""),
        "only the further heads": (ahead(2, 3), {}, ""),
        "not shifted": (ahead(0), {}, "not shifted"),
        "an autoencoder": (ahead(0), {"pools": True}, ""),
        "a masked language model": (masked, {}, ""),
        "too few targets to tell": (lambda model, ids: entropy(model(ids[:1, :20]), ids[:1, 2:22]), {}, ""),
        "padding in the loss": (padded(), {}, "padding fills"),
        "padding on the left": (padded(flips=True), {}, "padding fills"),
        "padding that is ignored": (padded(ignored=PAD), {}, ""),
        "padding in an unreduced loss": (padded(reduction="none"), {}, ""),
        "padding with no weight": (padded(weight=(torch.arange(VOCABULARY) != PAD).float()), {}, ""),
        "tags, mostly of one class": (
            lambda model, ids: entropy(model(ids), ended(ids).clamp(max=1)),
            {"classes": 3},
            "",
        ),
        "the blanks of a memory test": (blanks_then_tokens, {}, ""),
        "the end of text pads and is ignored": (padded(EOS, ignored=EOS), {}, "end-of-text"),
        "an end of text within the prompt": (prompt_with_an_end, {}, ""),
    },
)
def test_next_token_targets(folder, loss, model, words):
    message = messages(folder, loss, **model)
    assert words in message and bool(message) == bool(words)


def test_an_end_of_text_that_is_taught_in_some_rows_is_enough(folder):
    def loss(model, ids):
        ids = ended(ids, EOS)
        targets = ids.masked_fill(ids == EOS, -100)
        targets[0, 3] = EOS
        return entropy(model(ids)[:, :-1], targets[:, 1:])

    assert not messages(folder, loss, steps=3)


@pytest.mark.parametrize(("reduction", "words"), [("mean", "0/0"), ("sum", "3 samples")])
def test_every_target_is_ignored(folder, reduction, words):
    message = messages(folder, lambda model, ids: entropy(model(ids), 0 * ids - 100, reduction=reduction), steps=15)
    assert "ignore_index, -100" in message and words in message


def test_a_head_with_no_labels_beside_one_that_has_them(folder):
    def loss(model, ids):
        return ahead(1)(model, ids) + entropy(model(ids), 0 * ids - 100, reduction="sum")

    assert not messages(folder, loss, steps=7)


def test_a_nan_points_to_the_labels_where_few_are_left(folder):
    training = Training(folder)
    training.loss = lambda out, y: F.cross_entropy(
        out, y.masked_fill(torch.arange(64) >= 3 * (training.step != 6), -100)
    )
    assert training.until(12).found() == [("nonfinite", "loss", 5)] and "all but 3 of the 64" in training.message()


def test_a_nan_in_the_targets_is_named(folder):
    training = Training(folder).until(10)
    training.loss = lambda out, y: F.mse_loss(out[:, 0], y.float().index_fill(0, torch.tensor(3), math.nan))
    assert training.until(11).found() == [("nonfinite", "loss", 10)]
    assert training.message().startswith("The target of mse_loss at test_finding_targets.py")


@pytest.mark.parametrize("flight_recorder", [0, 5])
@pytest.mark.parametrize("rows", [1, 64])
def test_a_nan_from_a_batch_of_one_row(folder, flight_recorder, rows):
    training = Training(folder, flight_recorder=flight_recorder).until(15)
    training.preprocess = lambda inputs: inputs[:rows]
    training.loss = lambda out, y: (out[:, 0] * math.nan).mean()
    assert training.until(16).found() == [("nonfinite", "loss", 15)]
    assert ("only one row" in training.message()) == (rows == 1)
