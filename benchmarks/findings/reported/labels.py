"""Bugs in the targets."""

import torch
import transformers
from torch import nn
from torch.nn import functional as F

from .cases import bug
from .digits import XV, batch, update
from .text import (
    EOS,
    IGNORED,
    PAD,
    PROSE,
    PROSE_TEXT,
    adamw,
    character_tokenizer,
    encode,
    held_out_loss,
    pretrained_llama,
    t5,
    windows,
    with_lora,
)
from .trainers import run_trainer


@bug(
    "huggingface/transformers/pull/46898",
    "labels are shifted twice, so each target is two tokens ahead",
    "wrong_targets",
    says="shifted twice",
)
def labels_shifted_twice(watch, fixed=False):
    """Held-out loss. In the report the model makes both shifts. Here the data set makes the first."""
    model, rows = pretrained_llama(), windows(PROSE, 1600, 49)
    run_trainer(watch, model, [{"input_ids": row[:-1], "labels": row[:-1] if fixed else row[1:]} for row in rows])
    return held_out_loss(model)


@bug(
    "huggingface/trl/issues/6668",
    "truncation cuts off every completion, so all labels are -100",
    "wrong_targets",
    says="ignore_index",
)
def all_labels_masked(watch, fixed=False):
    """Held-out loss."""
    model, rows, prompt = with_lora(pretrained_llama()), windows(PROSE, 1600), 32
    labels, limit = rows.clone(), 48 if fixed else prompt
    labels[:, :prompt] = IGNORED
    run_trainer(watch, model, [{"input_ids": ids[:limit], "labels": own[:limit]} for ids, own in zip(rows, labels)])
    return held_out_loss(model)


@bug(
    "huggingface/trl/issues/976",
    "pad_token is eos_token, so the collator hides every end of text",
    "wrong_targets",
    says="end-of-text",
)
def eos_never_a_label(watch, fixed=False):
    """Loss on the end-of-text token after held-out sentences."""
    sentences = [[*encode(f"{text[-47:]}."), EOS] for text in PROSE_TEXT.split(". ") if len(text) > 10]
    model, held_out = pretrained_llama(), sentences[:40]
    collator = transformers.DataCollatorForLanguageModeling(character_tokenizer(PAD if fixed else EOS), mlm=False)
    run_trainer(watch, model, [{"input_ids": ids} for ids in sentences[40:]], collator)
    with torch.no_grad():
        logits = torch.stack([model(torch.tensor([ids[:-1]])).logits[0, -1] for ids in held_out])
    return -logits.log_softmax(1)[:, EOS].mean()


@bug(
    "allenai/allennlp/issues/5342",
    "padding in the labels is not set to -100, so it fills the loss",
    "wrong_targets",
    says="padding",
)
def padding_in_loss(watch, fixed=False):
    """Held-out loss on real tokens. The task is to write a word in capitals."""

    def padded(words, length):
        return torch.tensor([[*encode(word), EOS, *[PAD] * length][:length] for word in words])

    words = sorted({word for word in PROSE_TEXT.split() if word.isascii() and word.isalpha() and len(word) < 9})
    words = [words[at] for at in torch.randperm(len(words))]
    sources, targets = padded(words, 9), padded(map(str.upper, words), 32)
    masked, model = targets.masked_fill(targets == PAD, IGNORED), t5()
    pairs = zip(sources[99:], (masked if fixed else targets)[99:])
    examples = [{"input_ids": ids, "attention_mask": ids != PAD, "labels": labels} for ids, labels in pairs]
    run_trainer(watch, model, examples, learning_rate=3e-3)
    return model.eval()(sources[:99], sources[:99] != PAD, labels=masked[:99]).loss.item()


def segmenter(classes=1):
    def block(inputs):
        return nn.Conv2d(inputs, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()

    return nn.Sequential(*block(1), *block(8), nn.Conv2d(8, classes, 1))


def noisy(images):
    return images + 0.2 * torch.randn_like(images)


@bug(
    "milesial/Pytorch-UNet/issues/78",
    "masks hold 0 and 255, so the binary cross entropy falls below 0 without end",
    "wrong_targets",
    says="to 255",
)
def masks_of_255(watch, fixed=False):
    """Share of held-out pixels that are wrong."""
    model = segmenter()
    watch(model)
    optimizer = adamw(model, 3e-3)
    for _ in range(400):
        images = batch(16)[0].view(-1, 1, 8, 8)
        masks = (images > 0.5) * (1.0 if fixed else 255.0)
        update(optimizer, F.binary_cross_entropy_with_logits(model(noisy(images)), masks))
    images = XV.view(-1, 1, 8, 8)
    return ((model.eval()(noisy(images)) > 0) != (images > 0.5)).float().mean()
