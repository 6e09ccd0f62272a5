"""The checks other than leaks, each beside the designs that look like its bug."""

import pytest
import torch
from checking import (
    WIDTH,
    WORDS,
    Attention,
    Function,
    Gpt,
    Sinusoids,
    checked,
    class_loss,
    classifier,
    named,
    text,
    token_loss,
    vectors,
)
from support import Logged
from torch import nn
from torch.nn import functional as F

import hooklog
from hooklog.check import loading


class AlwaysDropout(nn.Dropout):
    def forward(self, x):
        return F.dropout(x, self.p)


class OwnSwitch(nn.Module):
    rate = 0.3

    def train(self, mode=True):
        self.rate = 0.3 * mode
        return super().train(mode)

    def forward(self, x):
        return F.dropout(x, self.rate)


RANDOM_IN_EVAL = {
    "a rate that eval() sets": (OwnSwitch, "not decided"),
    "a flag that the loop sets": (
        lambda: Function(lambda m, x: F.dropout(x, 0.3, m.is_train), is_train=True),
        "not decided",
    ),
    "attention's rate": (lambda: Attention(dropout=0.2), "found"),
    "F.dropout": (lambda: Function(lambda _, x: F.dropout(x, 0.3)), "found"),
    "a layer made in forward": (lambda: Function(lambda _, x: nn.Dropout(0.3)(x)), "found"),
    "F.dropout with the mode": (lambda: Function(lambda m, x: F.dropout(x, 0.3, m.training)), "passed"),
    "a layer": (lambda: nn.Dropout(0.3), "passed"),
    "a VAE's noise": (lambda: Function(lambda _, x: x + torch.randn_like(x)), "not decided"),
    "Monte Carlo dropout": (lambda: AlwaysDropout(0.3), "not decided"),
}


@pytest.mark.parametrize("case", RANDOM_IN_EVAL)
def test_dropout_in_eval_mode(case):
    block, status = RANDOM_IN_EVAL[case]
    watcher, results = checked(Gpt(block()), text, token_loss)
    assert (results["eval_dropout"].status, results["later_tokens"].status) == (status, "passed")
    assert named(watcher) == [("eval_mismatch", "blocks.1")] * (status == "found")


def pixels(rows=32):
    return torch.rand(rows, 64) ** 3


def normalised(x):
    return (x - 0.25) / 0.28


def evaluated(held_out, at, training=lambda step: normalised(pixels())):
    model, steps = nn.Sequential(nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, 3)), iter(range(100))

    def evaluate(step):
        if step == at:
            with torch.no_grad():
                model.eval()(held_out())
            model.train()

    return checked(model, lambda: (training(next(steps)), torch.randint(3, (32,))), class_loss, at + 3, None, evaluate)


@pytest.mark.parametrize("at", [0, 30])
def test_evaluation_on_another_scale_is_found_whenever_it_comes(at):
    watcher, _ = evaluated(pixels, at)
    assert named(watcher) == [("eval_mismatch", "input")] and watcher.findings[0].step == at + 1
    run = hooklog.read(watcher.log_dir)
    assert list(run.scalars("eval_activation_std/0")) == [at + 1]


@pytest.mark.parametrize(
    ("held_out", "training", "status"),
    [
        (lambda: normalised(pixels()), lambda _: normalised(pixels()), "passed"),
        (lambda: torch.randn(8, 64), lambda _: pixels(), "not decided"),
        (lambda: torch.zeros(1, 64), lambda _: pixels(), "not decided"),
        (lambda: 4 * pixels(), lambda step: pixels() * (4 if step > 24 else 1), "not decided"),
    ],
    ids=["the same", "an export's noise", "a summary's zeros", "training has moved on too"],
)
def test_other_evaluations_are_no_finding(held_out, training, status):
    watcher, results = evaluated(held_out, 25, training)
    assert not watcher.findings and results["eval_inputs"].status == status


def tied():
    model = Gpt()
    nn.init.normal_(model.tokens.weight, std=3)
    model.head.weight = model.tokens.weight
    return model


def test_a_first_loss_far_above_guessing_is_a_bad_start():
    watcher, _ = checked(tied(), text, token_loss)
    assert named(watcher) == [("bad_start", "loss")] and "23 classes gives 3.14" in watcher.findings[0].message
    said = float(watcher.findings[0].message.split()[4].rstrip(","))
    assert said == pytest.approx(Logged(watcher.log_dir)["overview/loss"][0], rel=0.01)


def test_a_pretrained_model_may_be_sure_and_wrong():
    model = nn.Linear(WIDTH, WIDTH)
    with torch.no_grad():
        model.weight += 10 * torch.randn(WIDTH, 1) * torch.randn(WIDTH)
    watcher, results = checked(model, vectors, class_loss)
    assert not watcher.findings and "pretrained" in results["first_loss"].detail


def test_a_margin_makes_the_first_loss_high():
    def with_a_margin(model, x, y):
        return F.cross_entropy(model(x) - 30 * F.one_hot(y, WIDTH), y)

    watcher, results = checked(nn.Linear(WIDTH, WIDTH), vectors, with_a_margin)
    assert not watcher.findings and "margin" in results["first_loss"].detail


def holding(name, values, uses=lambda m, x, buffer: x + buffer, persistent=False):
    block = Function(lambda m, x: uses(m, x, getattr(m, name)))
    block.register_buffer(name, values, persistent)
    return block


STRAY = torch.randint(1, 30000, (WIDTH,), dtype=torch.int32).view(torch.float32)
BUFFERS = {
    "positions of zeros": (lambda: holding("pos_table", torch.zeros(WIDTH)), "found"),
    "stray addresses": (lambda: holding("offsets", STRAY.clone()), "found"),
    "stray and unused": (
        lambda: holding("cache", STRAY.clone(), lambda m, x, buffer: x + buffer[:0].numel()),
        "passed",
    ),
    "stray and filled": (lambda: holding("cache", STRAY.clone(), lambda m, x, buffer: x + buffer.fill_(1)), "passed"),
    "zeros that may be meant": (lambda: holding("mean", torch.zeros(WIDTH)), "not decided"),
    "zeros from a checkpoint": (lambda: holding("mean", torch.zeros(WIDTH), persistent=True), "passed"),
}


@pytest.mark.parametrize("case", BUFFERS)
def test_a_buffer_is_judged_by_its_values_and_its_use(case):
    block, status = BUFFERS[case]
    watcher, results = checked(Gpt(block()), text, token_loss)
    assert results["unfilled_buffers"].status == status
    assert named(watcher) == [("bad_start", "blocks.1")] * (status == "found")


@pytest.fixture
def as_under_the_command():
    loading.notice(True)
    yield
    loading.notice(False)


@pytest.mark.parametrize("is_filled", [False, True])
def test_the_command_knows_what_to_empty_left_unset(as_under_the_command, is_filled):
    def make():
        return Gpt(holding("counts", torch.arange(WIDTH), lambda m, x, buffer: x + buffer.clamp(0, 1)))

    source = make()
    with torch.device("meta"):
        model = make()
    model.to_empty(device="cpu").load_state_dict(source.state_dict())
    if is_filled:
        model.blocks[1].counts.copy_(source.blocks[1].counts)
    assert named(checked(model, text, token_loss)[0]) == [("bad_start", "blocks.1")] * (not is_filled)


def test_a_checkpoint_that_matches_nothing_is_a_bad_start(as_under_the_command):
    model, saved = Gpt(), {f"_orig_mod.{key}": value for key, value in Gpt().state_dict().items()}
    model.load_state_dict(saved, strict=False)
    watcher, _ = checked(model, text, token_loss)
    assert named(watcher) == [("bad_start", "model")] and "0 of 17 keys" in watcher.findings[0].message
    model.load_state_dict({key.removeprefix("_orig_mod."): value for key, value in saved.items()}, strict=False)
    assert checked(model, text, token_loss)[1]["checkpoint"].status == "passed"


def test_a_part_of_a_checkpoint_or_of_a_model_may_be_loaded(as_under_the_command):
    adapted, trunk = Gpt(), Gpt()
    adapted.load_state_dict({"head.bias": torch.zeros(WORDS)}, strict=False)
    trunk.norm.load_state_dict({**Gpt().state_dict(), **Gpt().norm.state_dict()}, strict=False)
    for model in (adapted, trunk):
        assert checked(model, text, token_loss)[1]["checkpoint"].status == "passed"


def with_copies(rows, is_frozen=True):
    model = Gpt()
    with torch.no_grad():
        model.tokens.weight[rows] = model.tokens.weight.mean(0) + 1e-6 * torch.randn(len(rows), WIDTH)
    model.tokens.requires_grad_(not is_frozen)
    return model


def test_added_tokens_that_are_frozen_copies_are_a_bad_start():
    def batch():
        return text(16)

    assert named(checked(with_copies([20, 21, 22]), batch, token_loss)[0]) == [("bad_start", "tokens")]
    assert not checked(with_copies([20, 21, 22], is_frozen=False), batch, token_loss)[0].findings
    later = iter([20, 21, 22])

    def one_in_each_batch():
        token = next(later)
        return [part.masked_fill(part > 19, token) for part in text(16)]

    assert named(checked(with_copies([20, 21, 22]), one_in_each_batch, token_loss)[0]) == [("bad_start", "tokens")]
    assert not checked(with_copies([3, 9, 15]), batch, token_loss)[0].findings

    def with_soft_prompts(m, ids):
        return m.gpt(ids) + m.own(ids)

    model = Function(with_soft_prompts, gpt=with_copies([20, 21, 22]), own=nn.Embedding(WORDS, WORDS))
    watcher, results = checked(model, batch, token_loss)
    assert not watcher.findings and "tells them apart" in results["added_tokens"].detail


def in_order(order, copies=True):
    batches, order = [vectors() for _ in range(20)], iter(order)
    return lambda: [part.clone() if copies else part for part in batches[next(order)]]


def ratio_loss(model, x, y):
    return -(-F.cross_entropy(model(x), y, reduction="none")).exp().mean() + F.mse_loss(model(x)[:, 0], y.float())


FOURS = [step // 4 for step in range(20)]
ORDERS = {
    "four workers with one seed": (FOURS, True, class_loss, "found"),
    "two workers": ([step // 2 for step in range(20)], True, class_loss, "found"),
    "a short data set": ([step % 3 for step in range(20)], True, class_loss, "passed"),
    "repeats by chance": ([0, 0, 1, 2, 2, 2, 0, 1, 1, 2] * 2, True, class_loss, "passed"),
    "full-batch training": ([0] * 20, True, class_loss, "not decided"),
    "one tensor, used again": (FOURS, False, class_loss, "not decided"),
    "PPO's epochs": (FOURS, True, ratio_loss, "not decided"),
}


@pytest.mark.parametrize("case", ORDERS)
def test_a_batch_that_comes_several_times(case):
    order, copies, loss, status = ORDERS[case]
    watcher, results = checked(nn.Linear(WIDTH, 3), in_order(order, copies), loss, steps=20)
    assert results["repeated_batch"].status == status
    assert named(watcher) == [("repeated_batch", "input")] * (status == "found")


def test_a_critic_may_go_over_its_rollouts_several_times():
    model = nn.Linear(WIDTH, 3)

    def roll_out(step):
        with torch.no_grad():
            model(torch.randn(1, WIDTH)) if step % 4 == 3 else None

    assert not checked(model, in_order(FOURS), class_loss, 20, after_step=roll_out)[0].findings


def encoding(middle):
    def batch():
        return text()[0], torch.randint(3, (4,))

    model = Function(lambda m, ids: m.rest(m.tokens(ids)), tokens=nn.Embedding(WORDS, WIDTH), rest=classifier(middle))
    return checked(model, batch, class_loss)


def test_attention_whose_mask_hides_every_key_is_a_collapse():
    watcher, _ = encoding(Attention(lambda length: torch.full((length, length), -1e9)))
    assert named(watcher) == [("collapse", "rest.middle")]


def test_positions_that_are_indexed_by_the_batch_are_a_collapse():
    assert named(checked(Gpt(positions=Sinusoids(axis=0)), text, token_loss)[0]) == [("collapse", "positions")]
    assert checked(Gpt(positions=Sinusoids()), text, token_loss)[1]["same_positions"].status == "passed"


def test_a_pooled_context_is_a_collapse_only_if_nothing_else_reaches_the_loss():
    def pooled():
        return Function(lambda _, x: x.mean(1, keepdim=True).expand_as(x))

    watcher, results = encoding(pooled())
    assert not watcher.findings and results["same_positions"].status == "not decided"
    tagger = nn.Sequential(nn.Embedding(WORDS, WIDTH), pooled(), nn.Linear(WIDTH, 3))
    watcher, _ = checked(tagger, lambda: (text()[0], torch.randint(3, (4, 10))), token_loss)
    assert named(watcher) == [("collapse", "1")]


def test_attention_that_is_even_for_a_small_input_is_no_collapse():
    small = Function(lambda m, x: x + m.attention(x / 1000), attention=Attention(lambda length: None))
    nn.init.zeros_(small.attention.qkv.bias)
    assert encoding(small)[1]["same_positions"].status == "not decided"


def test_attention_over_one_vector_is_no_collapse():
    def attend(m, x):
        return x + m.attention(x, (one := x.mean(1, keepdim=True)), one)[0]

    assert not encoding(Function(attend, attention=nn.MultiheadAttention(WIDTH, 2, batch_first=True)))[0].findings


def test_attention_whose_queries_began_at_zero_is_no_collapse():
    attention = Attention(lambda length: None)
    nn.init.zeros_(attention.qkv.weight)
    attention.qkv.weight.register_hook(lambda gradient: gradient * 1e-20)
    assert not [finding for finding in encoding(attention)[0].findings if "positions" in finding.message]


def with_dropout():
    return classifier(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1)))


def test_training_with_dropout_in_eval_mode_is_a_finding_only_with_check():
    assert named(checked(with_dropout().eval(), vectors, class_loss)[0]) == [("wrong_mode", "middle.1")]
    model = with_dropout().eval()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with hooklog.watch(model, "plain", every=1) as watcher:
        for _ in range(6):
            optimizer.zero_grad()
            class_loss(model, *vectors()).backward()
            optimizer.step()
    assert not watcher.findings


def test_a_frozen_backbone_may_stay_in_eval_mode():
    model = with_dropout()
    model.middle.requires_grad_(False).eval()
    watcher, results = checked(model, vectors, class_loss)
    assert not watcher.findings and results["train_mode"].status == "passed"


def test_a_teacher_that_is_not_frozen_may_stay_in_eval_mode():
    def distil(model, x, _):
        with torch.no_grad():
            taught = model.teacher(x)
        return F.mse_loss(model.student(x), taught)

    model = nn.ModuleDict({"student": with_dropout(), "teacher": with_dropout().eval()})
    assert checked(model, vectors, distil)[1]["train_mode"].status == "passed"


def test_a_model_left_in_eval_mode_has_one_finding():
    model = classifier(nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout(0.1)))

    def batch():
        with torch.no_grad():
            model.eval()(vectors()[0])
        return vectors()

    assert [kind for kind, _ in named(checked(model, batch, class_loss, 8)[0])] == ["wrong_mode"]
