"""Text and small language models. The text comes with Python: its manual is the prose, and its library the code."""

import copy
import importlib
import inspect
from functools import cache
from pydoc_data.topics import topics

import torch
import transformers

from .digits import update

PAD, EOS, VOCABULARY, IGNORED = 0, 1, 128, -100


def encode(text):
    """A token for each ASCII character."""
    return list(text.encode("ascii", "ignore"))


def _on_one_line(parts):
    return " ".join(" ".join(parts).split())


_MODULES = ("argparse", "difflib", "tarfile", "inspect", "ipaddress", "mailbox")
CODE_TEXT = _on_one_line(inspect.getsource(importlib.import_module(name)) for name in _MODULES)
PROSE_TEXT = _on_one_line(text for _, text in sorted(topics.items()))


def split(tokens):
    """Tokens to train on, and 64 held-out rows of 48."""
    tokens = torch.tensor(tokens)
    return tokens[:-20_000], tokens[-20_000:][: 64 * 48].view(64, 48)


CODE = torch.tensor(encode(CODE_TEXT))
PROSE, HELD_OUT = split(encode(PROSE_TEXT))


def windows(tokens, count=8, length=48):
    starts = torch.randint(len(tokens) - length, (count, 1))
    return tokens[starts + torch.arange(length)]


def as_examples(rows):
    return [{"input_ids": row, "labels": row} for row in rows]


def adamw(model, lr=1e-3, **options):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr, **options)


def next_token_loss(model, ids):
    return model(input_ids=ids, labels=ids).loss


@torch.no_grad()
def held_out_loss(model, ids=HELD_OUT):
    return next_token_loss(model.eval(), ids)


def fine_tune(model, lr, steps):
    optimizer = adamw(model, lr)
    for _ in range(steps):
        update(optimizer, next_token_loss(model, windows(PROSE)))


SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


def llama():
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, eos_token_id=EOS, use_cache=False, **SIZES)
    return transformers.LlamaForCausalLM(config)


@cache
def _trained_on_code():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = llama()
        optimizer = adamw(model, 4e-3)
        for _ in range(500):
            update(optimizer, next_token_loss(model, windows(CODE, 12)))
    model.zero_grad()
    return model


def pretrained_llama():
    """It knows code, and has prose left to learn."""
    return copy.deepcopy(_trained_on_code())


def t5():
    sizes = {"d_model": 48, "d_kv": 12, "d_ff": 96, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=PAD, dropout_rate=0.0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def with_lora(model, targets="all-linear", r=8, **options):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=r, lora_alpha=2 * r, target_modules=targets, **options))


def character_tokenizer(pad=PAD, **special):
    from tokenizers import Tokenizer, models

    characters = Tokenizer(models.WordLevel({chr(token): token for token in range(VOCABULARY)}, chr(2)))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=characters, eos_token=chr(EOS), pad_token=chr(pad), **special
    )
