"""Fine-tuning jobs. The models download from Hugging Face on first use."""

import torch
from sklearn.datasets import load_sample_images
from torch.nn import functional

from .jobs import TEXT, adam, batches, job, windows
from .models import LoRA


def _load(kind, name, **options):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name, **options)


def _model(kind, name, **options):
    return _load(kind, name, dtype=torch.float32, **options).train()


def _tokens(name):
    return torch.tensor(_load("AutoTokenizer", name)(TEXT[:40_000])["input_ids"])


def language_model(name, rate=5e-5, **options):
    def loss(model, inputs, _):
        return model(inputs, labels=inputs).loss

    return lambda: job(_model("AutoModelForCausalLM", name), windows(_tokens(name), 2, 32), loss, adam(rate), **options)


def lora(**options):
    def make():
        name = "distilbert/distilgpt2"
        model = _model("AutoModelForCausalLM", name).requires_grad_(False)
        for block in model.transformer.h:
            block.attn.c_attn = LoRA(block.attn.c_attn, 768, 3 * 768)
        batch = windows(_tokens(name), 2, 24)
        return job(model, batch, lambda model, inputs, _: model(inputs, labels=inputs).loss, adam(3e-4), **options)

    return make


def continuation(name):
    """An encoder-decoder learns to go on with a text."""

    def loss(model, inputs, _):
        return model(inputs[:, :24], labels=inputs[:, 24:].contiguous()).loss

    return lambda: job(_model("AutoModelForSeq2SeqLM", name), windows(_tokens(name), 2, 36), loss, adam(1e-4))


def text_classifier(name):
    """Which half of the text is this from?"""

    def make():
        rows = _tokens(name).unfold(0, 24, 24).clone()
        rows[:, 0], rows[:, -1] = 101, 102
        batch = batches(rows, (torch.arange(len(rows)) >= len(rows) / 2).long(), 4)
        return job(_model("AutoModelForSequenceClassification", name), batch, _labelled_loss, adam(2e-5))

    return make


def image_classifier(name, side, size, optimizer):
    """Which of scikit-learn's two photographs is this crop from?"""

    def make():
        photos = torch.stack([torch.tensor(image) for image in load_sample_images().images]).permute(0, 3, 1, 2)
        crops = ((photos / 255 - 0.45) / 0.225).unfold(2, 224, 64).unfold(3, 224, 64).permute(0, 2, 3, 1, 4, 5)
        crops = functional.interpolate(crops.flatten(0, 2), side, mode="area")
        batch = batches(crops, (torch.arange(len(crops)) >= len(crops) / 2).long(), size)
        model = _model("AutoModelForImageClassification", name, num_labels=2, ignore_mismatched_sizes=True)
        return job(model, batch, _labelled_loss, optimizer)

    return make


def _labelled_loss(model, inputs, targets):
    return model(inputs, labels=targets).loss
