"""`leak`: later tokens, other examples and padding, each beside the designs that look like it."""

import pytest
import torch
from checking import (
    WIDTH,
    WORDS,
    Attention,
    Experts,
    Function,
    Gpt,
    causal,
    checked,
    class_loss,
    classifier,
    named,
    sequences,
    text,
    token_loss,
    vectors,
)
from torch import nn
from torch.nn import functional as F


def convolution(padding):
    def run(m, x):
        return m.conv(F.pad(x.mT, padding)).mT

    return Function(run, conv=nn.Conv1d(WIDTH, WIDTH, 3))


def fourier():
    def run(m, x):
        size = 2 * x.shape[1]
        product = torch.fft.rfft(x.float(), size, 1) * torch.fft.rfft(m.kernel[: x.shape[1]].float(), size, 0)
        return torch.fft.irfft(product, size, 1)[:, : x.shape[1]].to(x.dtype)

    return Function(run, kernel=nn.Parameter(torch.randn(16, WIDTH) / 4))


def zero_initialised(attention):
    nn.init.zeros_(attention.out.weight)
    return attention


SEES_AHEAD = {
    "no mask": (lambda: Attention(lambda length: None), "blocks.1"),
    "a mask that is off by one": (lambda: Attention(lambda length: causal(length, 1)), "blocks.1"),
    "heads that are merged by a reshape": (lambda: Attention(merge=lambda x: x.reshape(len(x), -1, WIDTH)), "blocks.1"),
    "no mask behind a layer that began at zero": (lambda: zero_initialised(Attention(lambda _: None)), "blocks.1"),
    "a centred convolution": (lambda: convolution((1, 1)), "blocks.1.conv"),
    "a mean over positions": (lambda: Function(lambda _, x: x - x.mean(1, keepdim=True)), "blocks.1"),
}


@pytest.mark.parametrize(
    ("bug", "autocast"), [*((bug, None) for bug in SEES_AHEAD), ("a mask that is off by one", torch.bfloat16)]
)
def test_seeing_later_tokens_is_a_leak_in_the_first_layer_that_does(bug, autocast):
    block, layer = SEES_AHEAD[bug]
    watcher, results = checked(Gpt(block()), text, token_loss, autocast=autocast)
    assert named(watcher) == [("leak", layer)]
    assert (results["later_tokens"].status, results["other_examples"].status) == ("found", "passed")


def by_hand(model, ids, targets):
    return -model(ids).log_softmax(-1).gather(-1, targets[..., None]).mean()


def with_the_loss_inside(gpt):
    return Function(lambda m, ids, targets: token_loss(m.gpt, ids, targets), gpt=gpt)


WAYS = {
    "a loss written by hand": (lambda gpt: gpt, text, by_hand),
    "a loss inside": (with_the_loss_inside, text, lambda model, *batch: model(*batch)),
    "forward called directly": (lambda gpt: gpt, text, lambda model, *batch: token_loss(model.forward, *batch)),
    "one example": (lambda gpt: gpt, lambda: text(1, 12), token_loss),
    "as many examples as positions": (lambda gpt: gpt, lambda: text(8, 8), token_loss),
    "the sequence first": (
        lambda gpt: Function(lambda m, ids: m.gpt.head(after_embedding(m.gpt, ids)).transpose(0, 1), gpt=gpt),
        lambda: [part.T.contiguous() for part in text()],
        token_loss,
    ),
    "outputs cut to fit the targets": (
        lambda gpt: gpt,
        lambda: text()[:1],
        lambda model, ids: F.cross_entropy(model(ids)[:, :-1].mT, ids[:, 1:]),
    ),
    "weights in bfloat16": (lambda gpt: gpt.bfloat16(), text, token_loss),
}


def after_embedding(gpt, ids):
    x = gpt.tokens(ids).transpose(0, 1)
    for block in gpt.blocks:
        x = x + block(x)
    return gpt.norm(x)


@pytest.mark.parametrize("way", WAYS)
def test_next_token_targets_are_known_however_the_loop_is_written(way):
    wrap, batch, loss = WAYS[way]
    watcher, results = checked(wrap(Gpt()), batch, loss)
    assert not watcher.findings and results["later_tokens"].status == "passed"
    watcher, _ = checked(wrap(Gpt(Attention(lambda length: None))), batch, loss)
    assert [(kind, layer.removeprefix("gpt.")) for kind, layer in named(watcher)] == [("leak", "blocks.1")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "block",
    [lambda: convolution((2, 0)), fourier, lambda: Experts(100), lambda: Experts(6)],
    ids=["convolution", "Fourier", "experts", "capacity"],
)
def test_rounding_and_a_capacity_are_no_leak(block, dtype):
    watcher, results = checked(Gpt(block()).to(dtype), text, token_loss)
    assert not watcher.findings
    assert {results[name].status for name in ("later_tokens", "other_examples")} <= {"passed", "not decided"}


def test_a_capacity_is_said_to_be_undecided():
    assert "capacity" in checked(Gpt(Experts(6)), text, token_loss)[1]["other_examples"].detail


def prefix_mask(length):
    return causal(length) | (torch.arange(length) < 4)


def ignoring(model, ids, targets):
    return token_loss(model, ids, targets.masked_fill(torch.arange(10) < 3, -100))


def masking(model, ids, targets):
    return (F.cross_entropy(model(ids).mT, targets, reduction="none") * (torch.arange(10) >= 3)).mean()


@pytest.mark.parametrize("loss", [ignoring, masking])
def test_a_prefix_may_see_itself_if_the_loss_leaves_it_out(loss):
    watcher, results = checked(Gpt(Attention(prefix_mask)), text, loss)
    assert not watcher.findings and results["later_tokens"].status == "passed"
    assert named(checked(Gpt(Attention(prefix_mask)), text, token_loss)[0]) == [("leak", "blocks.1")]


def test_a_prefix_that_is_masked_out_of_sight_is_not_decided():
    model = Function(lambda m, *batch: masking(m.gpt, *batch), gpt=Gpt(Attention(prefix_mask)))
    watcher, results = checked(model, text, lambda model, *batch: model(*batch))
    assert not watcher.findings and results["later_tokens"].status == "not decided"


def test_a_masked_language_model_may_see_everything():
    def batch():
        ids, is_hidden = text(8)[0], torch.rand(8, 10) < 0.3
        return ids.masked_fill(is_hidden, 0), ids.masked_fill(~is_hidden, -100)

    watcher, results = checked(Gpt(Attention(lambda length: None)), batch, token_loss)
    assert not watcher.findings
    assert (results["later_tokens"].status, results["other_examples"].status) == ("not checked", "passed")


@pytest.mark.parametrize("embeds_twice", [False, True])
def test_an_autoencoder_of_text_may_see_its_targets(embeds_twice):
    def run(m, ids):
        vectors = m.tokens(ids)
        summary = m.code(m.encoder(vectors)[0].mean(1))
        return m.head(m.decoder(m.tokens(ids) if embeds_twice else vectors, summary[None])[0])

    encoder = nn.GRU(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)
    parts = {"code": nn.Linear(WIDTH, WIDTH), "decoder": nn.GRU(WIDTH, WIDTH, batch_first=True), "encoder": encoder}
    model = Function(run, tokens=nn.Embedding(WORDS, WIDTH), head=nn.Linear(WIDTH, WORDS), **parts)
    watcher, results = checked(model, text, token_loss)
    assert not watcher.findings and results["later_tokens"].status == ("passed" if embeds_twice else "not decided")


def recurrent(**options):
    return Function(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(WIDTH, WIDTH, **options))


def viewed_as_sequence_first(m, x):
    return m.attention(y := x.view(x.shape[1], len(x), -1), y, y)[0].transpose(0, 1)


def last_states(m, x):
    return m.gru(x)[1].view(len(x), -1)


def heads_in_another_order(_, x):
    heads = x.unflatten(2, (2, -1)).permute(2, 0, 1, 3).flatten(0, 1)
    return x + heads.tanh().view(len(x), 2, x.shape[1], -1).transpose(1, 2).flatten(2)


MIXES = {
    "both directions' last states, viewed as one": (
        lambda: Function(last_states, gru=nn.GRU(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)),
        sequences,
        "middle",
        "(2, 6, 8) is reshaped to (6, 16)",
    ),
    "heads that are split in another order": (
        lambda: Function(heads_in_another_order),
        sequences,
        "middle",
        "(2, 6, 5, 8) is reshaped to (6, 2, 5, 8)",
    ),
    "as many examples as positions": (recurrent, lambda: sequences(6, 6), "middle.lstm", "batch_first=True"),
    "an LSTM without batch_first": (recurrent, sequences, "middle.lstm", "batch_first=True"),
    "an encoder without batch_first": (
        lambda: nn.TransformerEncoderLayer(WIDTH, 2, 16),
        sequences,
        "middle.self_attn",
        "batch_first=True",
    ),
    "a view for a transpose": (
        lambda: Function(viewed_as_sequence_first, attention=nn.MultiheadAttention(WIDTH, 2)),
        sequences,
        "middle",
        "(6, 5, 16) is reshaped to (5, 6, 16)",
    ),
    "a view for a transpose of vectors": (
        lambda: Function(lambda _, x: x.view(WIDTH, -1).T),
        vectors,
        "middle",
        "reshaped",
    ),
    "a transpose that is never undone": (
        lambda: Function(lambda _, x: x.transpose(0, 1).contiguous().view_as(x)),
        sequences,
        "middle",
        "view()",
    ),
    "a softmax over the batch": (lambda: Function(lambda _, x: x * x.softmax(0)), sequences, "middle", "softmax"),
}


@pytest.mark.parametrize("bug", MIXES)
def test_mixing_examples_by_mistake_is_a_leak(bug):
    middle, batch, layer, advice = MIXES[bug]
    watcher, _ = checked(classifier(middle()), batch, class_loss)
    assert named(watcher) == [("leak", layer)] and advice in watcher.findings[0].message


def test_images_have_the_batch_first():
    model = Function(lambda m, x: m.head(x.view(WIDTH, -1).T), head=nn.Linear(WIDTH, 3))
    watcher, _ = checked(model, lambda: (torch.randn(6, 1, 4, 4), torch.randint(3, (6,))), class_loss)
    assert named(watcher) == [("leak", "model")]


def test_any_mixing_of_texts_is_one_leak():
    watcher, results = checked(Gpt(Function(lambda _, x: x - x.mean(0))), text, token_loss)
    assert named(watcher) == [("leak", "blocks.1")] and results["other_examples"].status == "found"


def minibatch_std(_, x):
    groups = x.unflatten(0, (3, -1))
    return (groups + groups.std(0)).flatten(0, 1)


def over_edges(_, x):
    ends = torch.randint(len(x), (2, 30), generator=torch.Generator().manual_seed(0))
    return x.index_add(0, ends[0], x[ends[1]])


def as_one_sequence(m, x):
    return m.lstm(x.mean(1)[:, None])[0][:, 0]


def by_length(_, x):
    return x[torch.arange(len(x)).roll(2)]


ADJACENCY = torch.rand(6, 6, generator=torch.Generator().manual_seed(0))
DESIGNS = {
    "batch norm": (lambda: nn.BatchNorm1d(WIDTH), vectors, "passed"),
    "batch norm with no statistics": (lambda: nn.BatchNorm1d(5, track_running_stats=False), sequences, "batch norm"),
    "a mean over the batch": (lambda: Function(lambda _, x: x - x.mean(0)), sequences, "in no order"),
    "minibatch standard deviation": (lambda: Function(minibatch_std), sequences, "in no order"),
    "a graph's edges": (lambda: Function(over_edges), sequences, "graph network"),
    "a graph's matrix": (lambda: Function(lambda _, x: ADJACENCY @ x.mean(1)), sequences, "graph network"),
    "a set": (lambda: nn.TransformerEncoderLayer(WIDTH, 2, 16), vectors, "set or sequence"),
    "frames of one video": (
        lambda: Function(as_one_sequence, lstm=nn.LSTM(WIDTH, WIDTH, bidirectional=True, proj_size=WIDTH // 2)),
        sequences,
        "set or sequence",
    ),
    "a shift to the next frame": (
        lambda: Function(lambda _, x: x + F.pad(x[:-1], (0, 0, 0, 0, 1, 0))),
        sequences,
        "neighbours",
    ),
    "sorting by length": (lambda: Function(by_length), sequences, "another order"),
    "batch_first": (lambda: recurrent(batch_first=True), sequences, "passed"),
    "noise": (lambda: Function(lambda _, x: x + torch.randn_like(x)), vectors, "passed"),
}


@pytest.mark.parametrize("design", DESIGNS)
def test_mixing_on_purpose_is_no_finding(design):
    middle, batch, said = DESIGNS[design]
    watcher, results = checked(classifier(middle()), batch, class_loss)
    assert not watcher.findings and said in " ".join(results["other_examples"])


def test_the_same_rows_at_every_step_may_be_a_graph():
    fixed = sequences()
    watcher, results = checked(classifier(MIXES["a transpose that is never undone"][0]()), lambda: fixed, class_loss)
    assert not watcher.findings and results["other_examples"].status == "not decided"


def test_a_sequence_first_layout_passes_where_the_output_shows_it():
    def batch():
        x, y = sequences()
        return x.transpose(0, 1), y

    model = Function(lambda m, x: m.head(m.lstm(x)[0][-1]), lstm=nn.LSTM(WIDTH, WIDTH), head=nn.Linear(WIDTH, 3))
    assert checked(model, batch, class_loss)[1]["other_examples"].status == "passed"
    watcher, results = checked(recurrent(), batch, lambda model, x, _: model(x).square().mean())
    assert not watcher.findings and "the sequence comes first" in results["other_examples"].detail


def padded():
    is_real = torch.arange(8) < torch.tensor([8, 5, 3, 6])[:, None]
    return torch.randint(1, WORDS, (4, 8)) * is_real, is_real, torch.randint(3, (4,))


def masked_mean(x, is_real):
    return (x * is_real[..., None]).sum(1) / is_real.sum(1, keepdim=True)


def encoder(run, padding_idx=None):
    return Function(
        lambda m, ids, is_real: m.head(run(m, m.tokens(ids), is_real)),
        tokens=nn.Embedding(WORDS, WIDTH, padding_idx),
        layer=nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True),
        conv=nn.Conv1d(WIDTH, WIDTH, 3, padding=1),
        head=nn.Linear(WIDTH, 3),
    )


PADDING = {
    "masked": (lambda m, x, real: masked_mean(m.layer(x, src_key_padding_mask=~real), real), None, "passed", ""),
    "attended to": (lambda m, x, real: masked_mean(m.layer(x), real), 0, "found", "layer.self_attn"),
    "pooled": (lambda m, x, real: m.layer(x, src_key_padding_mask=~real).mean(1), None, "found", "model"),
    "zeros in a sum": (lambda m, x, real: x.sum(1), 0, "not decided", ""),
    "convolved": (lambda m, x, real: masked_mean(m.conv(x.mT).mT, real), None, "not decided", ""),
}


@pytest.mark.parametrize("case", PADDING)
def test_padding_that_is_masked_must_not_count(case):
    run, padding_idx, status, layer = PADDING[case]
    watcher, results = checked(encoder(run, padding_idx), padded, class_loss)
    assert (results["padding"].status, results["padding"].layer) == (status, layer)
    assert named(watcher) == [("leak", layer)] * (status == "found")


def test_padding_shows_which_axis_is_a_taggers_batch():
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), recurrent(), nn.Linear(WIDTH, 3))
    watcher, _ = checked(model, lambda: (padded()[0], torch.randint(3, (4, 8))), token_loss)
    assert named(watcher) == [("leak", "1.lstm")]


def test_a_table_that_is_indexed_by_hand_is_an_embedding():
    model = Gpt(Attention(lambda length: None))
    model.tokens = Function(lambda m, ids: m.table[ids], table=nn.Parameter(torch.randn(WORDS, WIDTH)))
    assert named(checked(model, text, token_loss)[0]) == [("leak", "blocks.1")]


def test_lengths_mark_padding_too():
    def batch():
        ids, is_real, labels = padded()
        return ids, is_real.sum(1), labels

    def last_real(m, ids, lengths):
        return m.head(m.gru(m.tokens(ids))[0][torch.arange(4), lengths - 1])

    gru = nn.GRU(WIDTH, WIDTH, batch_first=True, bidirectional=True)
    model = Function(last_real, tokens=nn.Embedding(WORDS, WIDTH), gru=gru, head=nn.Linear(2 * WIDTH, 3))
    assert named(checked(model, batch, class_loss)[0]) == [("leak", "gru")]
