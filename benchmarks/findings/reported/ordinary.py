"""Ordinary healthy runs, with the libraries and habits of today. Some fine-tune a pretrained model."""

import copy
import tempfile
from collections import OrderedDict

import torch
import transformers
from torch import nn
from torch.nn import functional as F

from .cases import downloads, healthy
from .digits import XV, YV, X, Y, batch, error, update
from .images import cnn
from .text import (
    CODE_TEXT,
    PROSE,
    PROSE_TEXT,
    VOCABULARY,
    adamw,
    as_examples,
    held_out_loss,
    llama,
    next_token_loss,
    windows,
    with_lora,
)
from .trainers import lightning_module, lightning_trainer, loader, run_trainer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def as_photos(digits, side):
    grey = F.interpolate(digits.view(-1, 1, 8, 8), side, mode="bilinear")
    return (grey.expand(-1, 3, -1, -1) - 0.45) / 0.225


@downloads
def distilgpt2_trainer(watch):
    """Held-out loss. A full fine-tune with accumulation, a warm-up, a cosine schedule and evaluation."""
    name = "distilbert/distilgpt2"
    tokens = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(name)(PROSE_TEXT[:90_000], verbose=False).input_ids
    )
    model, held_out = transformers.AutoModelForCausalLM.from_pretrained(name), tokens[-128:].view(4, 32)
    options = {"max_steps": 150, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    options |= {"learning_rate": 5e-5, "warmup_steps": 15, "lr_scheduler_type": "cosine", "weight_decay": 0.01}
    options |= {"eval_strategy": "steps", "eval_steps": 50}
    run_trainer(watch, model, as_examples(windows(tokens[:-128], 300, 24)), held_out=as_examples(held_out), **options)
    return held_out_loss(model, held_out)


@downloads
def t5_small_lora(watch):
    """Held-out loss. LoRA with dropout learns to restore a phrase's case and punctuation."""

    def example(phrase):
        plain = "".join(character for character in phrase.lower() if character.isalnum() or character == " ")
        return dict(tokenizer(f"restore: {plain}", text_target=phrase, truncation=True, max_length=16))

    name, words = "google-t5/t5-small", PROSE_TEXT.split()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    examples = [example(" ".join(words[at : at + 4 + at % 3])) for at in range(0, 3200, 10)]
    base = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    model = with_lora(base, ["q", "v"], lora_dropout=0.05, task_type="SEQ_2_SEQ_LM")
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    run_trainer(watch, model, examples[20:], collator, max_steps=150, per_device_train_batch_size=2)
    return model.eval()(**collator(examples[:20])).loss.item()


@downloads
def minilm_contrastive(watch):
    """Held-out retrieval error. Each step has two passes, and the rest of the batch are the negatives."""

    def embed(starts):
        texts = [" ".join(words[at : at + 7]) for at in starts]
        inputs = tokenizer(texts, padding=True, truncation=True, max_length=14, return_tensors="pt")
        return F.normalize((model(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1))

    def similarities(starts):
        return embed(starts) @ embed(starts + 7).T

    tokenizer, words = transformers.AutoTokenizer.from_pretrained(MINILM), PROSE_TEXT.split()
    model = transformers.AutoModel.from_pretrained(MINILM).train()
    watch(model)
    optimizer = adamw(model, 2e-5, fused=True)
    for _ in range(160):
        update(optimizer, F.cross_entropy(20 * similarities(torch.randint(len(words) - 4000, (6,))), torch.arange(6)))
    model.eval()
    return (similarities(len(words) - 100 * torch.arange(1, 33)).argmax(1) != torch.arange(32)).float().mean()


@downloads
def minilm_classifier(watch):
    """Held-out error. A new head tells code from prose, with dynamic padding and one positive in five."""

    def example():
        is_code = int(torch.rand(()) < 0.2)
        text = CODE_TEXT if is_code else PROSE_TEXT
        start, length = int(torch.randint(len(text) - 70, ())), int(torch.randint(30, 70, ()))
        return {**tokenizer(text[start : start + length], truncation=True, max_length=20), "labels": is_code}

    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    examples, collator = [example() for _ in range(900)], transformers.DataCollatorWithPadding(tokenizer)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM)
    run_trainer(watch, model, examples[100:], collator, max_steps=150, learning_rate=3e-5, warmup_steps=15)
    held_out = collator(examples[:100])
    return (model.eval()(**held_out).logits.argmax(1) != held_out["labels"]).float().mean()


class ResidualBlock(nn.Module):
    """With the names of timm's checkpoint."""

    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.act1, self.act2, self.downsample = nn.ReLU(True), nn.ReLU(True), nn.Sequential()
        if stride > 1:
            self.downsample.extend([nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)])

    def forward(self, x):
        branch = self.bn2(self.conv2(self.act1(self.bn1(self.conv1(x)))))
        return self.act2(branch + self.downsample(x))


def resnet18():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    parts = OrderedDict(conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(64), act1=nn.ReLU(True))
    parts["maxpool"] = nn.MaxPool2d(3, 2, 1)
    for stage, width in enumerate((64, 128, 256, 512), 1):
        parts[f"layer{stage}"] = nn.Sequential(ResidualBlock(max(64, width // 2), width), ResidualBlock(width, width))
    net = nn.Sequential(parts | {"flatten": nn.Flatten(), "fc": nn.Linear(512, 1000)})
    net.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return net


@downloads
def resnet18_mixup(watch):
    """Held-out error. ImageNet weights under Lightning, with mixup and a one-cycle schedule."""

    def loss(x, y):
        share, targets = torch.distributions.Beta(0.2, 0.2).sample(), F.one_hot(y, 10).float()
        return F.cross_entropy(net(as_photos(x.lerp(x.flip(0), share), 32)), targets.lerp(targets.flip(0), share))

    def optimizers(module):
        optimizer = adamw(module, fused=True)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=176)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]

    net = resnet18()
    net.fc = nn.Linear(512, 10)
    loaders = loader(X, Y, size=16), loader(XV[:32], YV[:32])
    lightning_trainer(watch, max_epochs=2).fit(lightning_module(net, loss, optimizers), *loaders)
    return error(net, as_photos(XV, 32))


@torch.no_grad()
def _logits_error(model, images, labels):
    return (model.eval()(images).logits.argmax(1) != labels).float().mean()


@downloads
def dinov2_linear_probe(watch):
    """Held-out error. The backbone is frozen, and kept in eval mode on purpose."""
    model = transformers.AutoModelForImageClassification.from_pretrained("facebook/dinov2-small", num_labels=10).train()
    model.dinov2.requires_grad_(False).eval()
    watch(model)
    optimizer = adamw(model)
    for _ in range(160):
        x, y = batch(8)
        update(optimizer, model(as_photos(x, 28), labels=y).loss)
    return _logits_error(model, as_photos(XV[:100], 28), YV[:100])


@healthy
def mixtral_trainer(watch):
    """Held-out loss. A mixture of experts with its balancing loss, bfloat16 autocast and checkpointing."""
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    routing = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.02}
    config = transformers.MixtralConfig(vocab_size=VOCABULARY, use_cache=False, **sizes, **routing)
    model, examples = transformers.MixtralForCausalLM(config), as_examples(windows(PROSE, 1600, 24))
    run_trainer(watch, model, examples, learning_rate=3e-3, warmup_steps=20, bf16=True, gradient_checkpointing=True)
    return held_out_loss(model)


@healthy
def lr_finder_then_swa(watch):
    """Held-out error. Lightning's rate finder runs until the loss diverges, and training ends with averaging."""
    from lightning.pytorch.callbacks import StochasticWeightAveraging
    from lightning.pytorch.tuner import Tuner

    net, loaders = cnn(), (loader(X, Y), loader(XV, YV, shuffle=False))
    module = lightning_module(net, lambda x, y: F.cross_entropy(net(x), y), lambda module: adamw(module, module.lr))
    averaging = StochasticWeightAveraging(1e-3, swa_epoch_start=0.6, annealing_epochs=2, device=None)
    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning_trainer(watch, [averaging], max_epochs=10, default_root_dir=folder)
        Tuner(trainer).lr_find(module, *loaders)
        trainer.fit(module, *loaders)
    return error(net)


@healthy
def muon(watch):
    """Held-out loss. Muon has the blocks' matrices and AdamW the rest, at a flat rate that then decays to 0."""
    model, steps = llama(), 301
    matrices = [parameter for parameter in model.model.layers.parameters() if parameter.ndim == 2]
    rest = [parameter for parameter in model.parameters() if all(parameter is not matrix for matrix in matrices)]
    optimizers = torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(rest, 3e-3)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(one, lambda step: min(1, (steps - step) / 100)) for one in optimizers
    ]
    watch(model)
    for _ in range(steps):
        next_token_loss(model, windows(PROSE)).backward()
        for stepped in (*optimizers, *schedules):
            stepped.step()
        model.zero_grad()
    return held_out_loss(model)


@healthy
def schedule_free(watch):
    """Held-out error. The optimizer swaps the weights for each evaluation."""
    from schedulefree import AdamWScheduleFree

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_channels=1, num_labels=10, **sizes)
    model = transformers.ViTForImageClassification(config)
    watch(model)
    optimizer = AdamWScheduleFree(model.parameters(), 5e-3, warmup_steps=30)
    for _ in range(9):
        model.train()
        optimizer.train()
        for x, y in loader(X.view(-1, 1, 8, 8), Y):
            update(optimizer, model(x, labels=y).loss)
        optimizer.eval()
        held_out = _logits_error(model, XV.view(-1, 1, 8, 8), YV)
    return held_out


@healthy
def k_fold(watch):
    """Mean held-out error. One model is watched, and its weights and optimizer start afresh for each fold."""
    model, errors = cnn(), []
    untrained = copy.deepcopy(model.state_dict())
    watch(model)
    for fold in range(3):
        model.train().load_state_dict(untrained)
        optimizer, is_held_out = adamw(model, 3e-3), torch.arange(len(X)) % 3 == fold
        for _ in range(7):
            for x, y in loader(X[~is_held_out], Y[~is_held_out]):
                update(optimizer, F.cross_entropy(model(x), y))
        errors.append(error(model, X[is_held_out], Y[is_held_out]))
    return sum(errors) / len(errors)
