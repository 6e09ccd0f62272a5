"""Bugs in how a language model is built, loaded, adapted or stepped."""

import tempfile

import torch
import transformers
from torch import nn
from torch.nn import functional as F

from .cases import bug
from .digits import mlp, update
from .text import (
    HELD_OUT,
    PROSE,
    PROSE_TEXT,
    SIZES,
    VOCABULARY,
    adamw,
    as_examples,
    fine_tune,
    held_out_loss,
    llama,
    next_token_loss,
    pretrained_llama,
    split,
    t5,
    windows,
    with_lora,
)
from .trainers import lightning_module, lightning_trainer, loader, run_trainer


@bug(
    "huggingface/transformers/issues/48745",
    "the decoder's mask is not causal, so it reads its own labels",
    "leak",
    layers="*attention*",
    needs_check=True,
)
def sees_later_tokens(watch, fixed=False):
    """Held-out loss on a token, given only those before it. `is_decoder=False` stands for the regression."""
    config = transformers.RoFormerConfig(vocab_size=VOCABULARY, is_decoder=fixed, use_cache=False, **SIZES)
    model = transformers.RoFormerForCausalLM(config)
    run_trainer(watch, model, as_examples(windows(PROSE, 4000, 24)), learning_rate=4e-3, max_steps=500)
    return F.cross_entropy(model.eval()(HELD_OUT[:, :23]).logits[:, -1], HELD_OUT[:, 23]).item()


@bug(
    "pytorch/torchtitan/issues/4783",
    "to_empty() leaves the rotary frequencies unset",
    "bad_start",
    layers="*rotary_emb",
    needs_check=True,
)
def rotary_buffer_unset(watch, fixed=False):
    """Held-out loss. Unset memory is taken to be 0, so that the run repeats."""
    saved = pretrained_llama()
    with torch.device("meta"):
        model = llama()
    model.to_empty(device="cpu").load_state_dict(saved.state_dict())
    for buffer, right in zip(model.buffers(), saved.buffers()):
        buffer.copy_(right if fixed else 0)
    watch(model)
    fine_tune(model, 3e-4, 250)
    return held_out_loss(model)


@bug(
    "FareedKhan-dev/train-llm-from-scratch/pull/37",
    "keys begin with _orig_mod., so strict=False loads nothing",
    "bad_start",
    says="strict=False",
    needs_check=True,
)
def checkpoint_not_loaded(watch, fixed=False):
    """Held-out loss."""
    prefix, saved, model = "" if fixed else "_orig_mod.", pretrained_llama().state_dict(), llama()
    model.load_state_dict({prefix + key: tensor for key, tensor in saved.items()}, strict=False)
    watch(model)
    fine_tune(model, 1e-4, 250)
    return held_out_loss(model)


@bug(
    "huggingface/transformers/issues/5651",
    "a feed-forward output of T5 passes 65,504 in float16",
    "nonfinite exploding_activation",
    layers="*.wo",
    says="bfloat16",
    true_of_the_twin="vanishing_gradient exploding_gradient",
)
def t5_overflows_fp16(watch, fixed=False):
    """Held-out loss. One channel is scaled up to stand for a real T5's outliers, and the twin uses bfloat16.

    That channel drowns all others in the twin too. Its encoder comes to give one vector for every token, and its loss
    is the same to five digits when the inputs are swapped. So its cross-attention's gradient truly vanishes. Before
    that, in a step where the channel happens to be small, the scaled weights multiply the gradient a thousandfold.
    """
    model, dtype = t5(), torch.bfloat16 if fixed else torch.float16
    model.encoder.block[1].layer[1].DenseReluDense.wo.weight.data[7] *= 4e4

    def loss(ids):
        with torch.autocast("cpu", dtype):
            return model(ids[:, :16], labels=ids[:, 16:24].contiguous()).loss

    watch(model)
    optimizer, scaler = adamw(model, 2e-3), torch.amp.GradScaler("cpu", enabled=not fixed)
    for _ in range(160):
        optimizer.zero_grad()
        scaler.scale(loss(windows(PROSE, 4, 24))).backward()
        scaler.step(optimizer)
        scaler.update()
    model.eval()
    return loss(HELD_OUT).item()


class SmallGPT(nn.Module):
    """One block, which gives the logits of each next token."""

    def __init__(self, dropout=0.0, drops_in_eval=False, outputs=VOCABULARY):
        super().__init__()
        self.dropout, self.drops_in_eval = dropout, drops_in_eval
        self.tokens, self.places = nn.Embedding(VOCABULARY, 64), nn.Embedding(32, 64)
        self.qkv, self.out = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 192)), nn.Linear(64, 64)
        self.mlp = nn.Sequential(nn.LayerNorm(64), *mlp(64, 128, 64, act=nn.GELU))
        self.norm, self.head = nn.LayerNorm(64), nn.Linear(64, outputs)

    def forward(self, ids):
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1]))
        query, key, value = self.qkv(x).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        dropout = self.dropout if self.training or self.drops_in_eval else 0.0
        mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return self.head(self.norm(x + self.mlp(x)))


@bug(
    "karpathy/nanoGPT/pull/240",
    "attention is given dropout_p in eval mode too",
    "eval_mismatch",
    says="drops out",
    needs_check=True,
)
def dropout_in_eval(watch, fixed=False):
    """Held-out loss."""

    def loss(ids):
        return F.cross_entropy(model(ids[:, :16]).mT, ids[:, 1:17])

    model = SmallGPT(0.2, drops_in_eval=not fixed)
    watch(model)
    optimizer = adamw(model, 5e-3)
    for _ in range(6):
        model.train()
        for _ in range(100):
            update(optimizer, loss(windows(PROSE, 16, 17)))
        model.eval()
        with torch.no_grad():
            held_out = loss(HELD_OUT)
    return held_out


@bug(
    "huggingface/trl/issues/3926",
    "the k-bit preparation runs after LoRA is added, and freezes it",
    "stalled",
    says="requires a gradient",
)
def adapter_frozen(watch, fixed=False):
    """Held-out loss. As in the report the inputs require gradients, so backward() raises no error."""
    import peft

    model = with_lora(pretrained_llama())
    if not fixed:
        model = peft.prepare_model_for_kbit_training(model)
    model.enable_input_require_grads()
    run_trainer(watch, model, as_examples(windows(PROSE, 1600)), gradient_checkpointing=True)
    return held_out_loss(model)


@bug(
    "feizc/Visual-LLaMA/issues/2",
    "the rows of added tokens stay frozen at their start",
    "bad_start",
    layers="*embed_tokens",
    needs_check=True,
)
def new_tokens_frozen(watch, fixed=False):
    """Held-out loss. Four common words become new tokens."""
    text, words = PROSE_TEXT.encode("ascii", "ignore"), (b" the ", b" of ", b" is ", b" and ")
    for token, word in enumerate(words, VOCABULARY):
        text = text.replace(word, bytes([token]))
    (tokens, held_out), model = split(list(text)), pretrained_llama()
    model.resize_token_embeddings(VOCABULARY + len(words))
    model = with_lora(model, modules_to_save=["embed_tokens", "lm_head"] if fixed else None)
    run_trainer(watch, model, as_examples(windows(tokens, 1600)), learning_rate=2e-3)
    return held_out_loss(model, held_out)


@bug(
    "haotian-liu/LLaVA/issues/1301",
    "LoRA's rate is ten times too high, so the loss falls and then jumps",
    "exploding_activation exploding_gradient dead_units loss_spike",
    says="the learning rate rose",
)
def lora_rate_too_high(watch, fixed=False):
    """Held-out loss."""
    model = with_lora(pretrained_llama(), r=32)
    schedule = {"learning_rate": 5e-3 if fixed else 5e-2, "warmup_steps": 100, "lr_scheduler_type": "cosine"}
    run_trainer(watch, model, as_examples(windows(PROSE, 2000)), max_steps=250, **schedule)
    return held_out_loss(model)


@bug(
    "pytorch/torchtitan/pull/3575",
    "zero_grad() runs before each micro-batch, so only the last one counts",
    "discarded_gradient",
)
def accumulation_cleared(watch, fixed=False):
    """Held-out loss."""
    model = pretrained_llama()
    watch(model)
    optimizer = adamw(model, 2e-3)
    for _ in range(160):
        for micro_batch in range(4):
            if micro_batch == 0 or not fixed:
                optimizer.zero_grad()
            (next_token_loss(model, windows(PROSE, 2)) / 4).backward()
        optimizer.step()
    return held_out_loss(model)


@bug(
    "autogluon/autogluon/issues/4965",
    "from_pretrained() gives a model in eval mode, and Lightning keeps it so",
    "wrong_mode",
    layers="net*",
    needs_check=True,
)
def pretrained_stays_in_eval(watch, fixed=False):
    """Held-out loss after many passes over a short text, where dropout matters."""
    with tempfile.TemporaryDirectory() as folder:
        pretrained_llama().save_pretrained(folder)
        net = transformers.AutoModelForCausalLM.from_pretrained(folder, attention_dropout=0.1)
    net.lm_head = nn.Sequential(nn.Dropout(0.1), net.lm_head)
    net.train(fixed)
    module = lightning_module(net, lambda ids: next_token_loss(net, ids), adamw)
    loaders = loader(windows(PROSE, 160), size=8), loader(HELD_OUT[:8], shuffle=False)
    lightning_trainer(watch, max_epochs=14).fit(module, *loaders)
    return held_out_loss(net)
