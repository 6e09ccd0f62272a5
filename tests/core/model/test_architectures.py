"""Real architectures, strictly: training is bit-identical, no layer is missing, and autograd agrees."""

import copy

import pytest
import torch
import transformers as hf
from support import Logged, Reference
from torch import nn

import hooklog

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
TOKENS = torch.randint(100, (4, 12), generator=torch.Generator().manual_seed(0))
IMAGES = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
SEQUENCES = IMAGES[:, 0]
LABELS = torch.tensor([0, 1, 1, 0])


def language_loss(model):
    return model(input_ids=TOKENS, labels=TOKENS).loss


def image_loss(model):
    return model(pixel_values=IMAGES, labels=LABELS).loss


def gpt2():
    return hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=100, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    )


def checkpointed_llama():
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=100, use_cache=False, **SIZES))
    model.gradient_checkpointing_enable()
    return model


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(32, 2, bias=False), nn.Linear(2, 96, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, hidden):
        return self.base(hidden) + self.up(self.down(hidden))


def lora():
    model = gpt2().requires_grad_(False)
    for block in model.transformer.h:
        block.attn.c_attn = LoRA(block.attn.c_attn)
    return model.eval()


class Experts(nn.Module):
    """The last expert gets no tokens."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(32, 3), nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, tokens):
        weights, chosen = self.router(tokens).softmax(-1).max(-1)
        mixed = torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            mixed[chosen == index] = expert(tokens[chosen == index])
        return mixed * weights[..., None]


ARCHITECTURES = {
    "gpt2": (gpt2, language_loss),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=100, **SIZES)), language_loss),
    "llama, checkpointed": (checkpointed_llama, language_loss),
    "bert": (
        lambda: hf.BertModel(hf.BertConfig(vocab_size=100, **SIZES)),
        lambda m: m(TOKENS).last_hidden_state[:, 0, :3].exp().mean(),
    ),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(
                vocab_size=100, d_model=32, d_kv=16, d_ff=48, num_layers=2, num_heads=2, decoder_start_token_id=0
            )
        ),
        language_loss,
    ),
    "vit": (lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=32, patch_size=8, **SIZES)), image_loss),
    "resnet": (
        lambda: hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1])
        ),
        image_loss,
    ),
    "mixtral": (
        lambda: hf.MixtralForCausalLM(
            hf.MixtralConfig(vocab_size=100, num_key_value_heads=2, num_local_experts=4, **SIZES)
        ),
        language_loss,
    ),
    "experts": (Experts, lambda m: m(SEQUENCES).square().mean()),
    "lstm": (lambda: nn.LSTM(32, 16, 2, batch_first=True), lambda m: m(SEQUENCES)[0].square().mean()),
    "transformer": (
        lambda: nn.Transformer(32, 2, 2, 2, 48, batch_first=True),
        lambda m: m(SEQUENCES, SEQUENCES[:, :5])[..., 0].square().mean(),
    ),
    "lora": (lora, language_loss),
}


def fit(model, loss_of, steps):
    torch.manual_seed(1)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    return [*model.state_dict().values(), torch.get_rng_state()]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(folder, name):
    build, loss_of = ARCHITECTURES[name]
    model = build()
    unwatched, twin = copy.deepcopy(model), copy.deepcopy(model)
    with hooklog.watch(model, folder, every=1, strict=True) as watcher:
        watched_state = fit(model, loss_of, 2)
    assert all(map(torch.equal, watched_state, fit(unwatched, loss_of, 2)))

    if name == "llama, checkpointed":
        twin.gradient_checkpointing_disable()
    reference = Reference(twin, watcher.layers)
    fit(twin, loss_of, 1)
    reference.check(Logged(folder))


def test_generate_is_left_out(folder):
    model = gpt2()
    with hooklog.watch(model, folder, strict=True):
        model.generate(TOKENS[:1], max_new_tokens=3, pad_token_id=0)
        fit(model, language_loss, 1)
    assert Logged(folder)["activations/lm_head"][0].num == TOKENS.numel() * 100
