"""Healthy runs whose targets, losses or loops look like a bug that hooklog has a rule for."""

import torch
import transformers
from torch.nn import functional as F

from .cases import healthy
from .digits import XV, YV, X, Y, batch, error, mlp, sgd, update
from .labels import noisy, segmenter
from .language_models import SmallGPT
from .text import (
    EOS,
    HELD_OUT,
    IGNORED,
    PROSE,
    SIZES,
    VOCABULARY,
    adamw,
    character_tokenizer,
    held_out_loss,
    pretrained_llama,
    windows,
)
from .trainers import run_trainer


@healthy
def masked_language_model(watch):
    """Held-out loss. Targets equal the tokens in their own places, and most are ignored."""
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=VOCABULARY, **SIZES))
    collator = transformers.DataCollatorForLanguageModeling(character_tokenizer(mask_token=chr(3)))
    run_trainer(watch, model, [{"input_ids": row} for row in windows(PROSE, 1600)], collator)
    return model.eval()(**collator([{"input_ids": row} for row in HELD_OUT])).loss.item()


@healthy
def multi_token_prediction(watch):
    """Held-out loss. Further heads predict the tokens two and three places on."""

    def loss(ids):
        heads = model(ids[:, :16]).chunk(3, -1)
        return sum(F.cross_entropy(head.mT, ids[:, ahead : 16 + ahead]) for ahead, head in enumerate(heads, 1))

    model = SmallGPT(outputs=3 * VOCABULARY)
    watch(model)
    optimizer = adamw(model, 3e-3)
    for _ in range(200):
        update(optimizer, loss(windows(PROSE, 8, 19)))
    return loss(HELD_OUT).item()


@healthy
def completions_only(watch):
    """Held-out loss. The prompt is ignored, with the end of text that closes its turn, and some rows are all prompt."""
    model, rows = pretrained_llama(), windows(PROSE, 400)
    rows[:, 20] = rows[:, -1] = EOS
    labels = rows.masked_fill(torch.arange(48) < torch.randint(24, 54, (400, 1)), IGNORED)
    examples = [{"input_ids": ids, "labels": own} for ids, own in zip(rows, labels)]
    run_trainer(watch, model, examples)
    return held_out_loss(model)


@healthy
def distillation(watch):
    """Held-out error. Soft labels from a teacher, through cross entropy and through a divergence."""
    teacher, model = mlp(64, 64, 10), mlp(64, 32, 10)
    optimizer = adamw(teacher, 1e-2)
    for x, y in (batch() for _ in range(200)):
        update(optimizer, F.cross_entropy(teacher(x), y))
    watch(model)
    optimizer = adamw(model, 3e-3)
    for x, _ in (batch() for _ in range(300)):
        logits, soft = model(x), (teacher(x).detach() / 2).softmax(1)
        divergence = F.kl_div((logits / 2).log_softmax(1), soft, reduction="batchmean")
        update(optimizer, F.cross_entropy(logits, soft) + divergence)
    return error(model)


@healthy
def rare_classes(watch):
    """Held-out error. Of 100 classes, one has nine rows in ten."""

    def classes(digits):
        return torch.where(digits == 7, 70, 0)

    model = mlp(64, 64, 100)
    watch(model)
    optimizer = adamw(model, 3e-3)
    for x, y in (batch(128) for _ in range(300)):
        update(optimizer, F.cross_entropy(model(x), classes(y)))
    return error(model, XV, classes(YV))


@healthy
def segmentation_background(watch):
    """Share of held-out pixels that are wrong. Of 60 classes the background fills most, and a border is ignored."""

    def classes(images):
        return (images[:, 0] > 0.5) * (images[:, 0] * 59).long()

    model = segmenter(60)
    watch(model)
    optimizer = adamw(model, 3e-3)
    for _ in range(200):
        images = batch(16)[0].view(-1, 1, 8, 8)
        targets = classes(images).index_fill(1, torch.tensor(0), 255)
        update(optimizer, F.cross_entropy(model(noisy(images)), targets, ignore_index=255))
    images = XV.view(-1, 1, 8, 8)
    return (model.eval()(images).argmax(1) != classes(images)).float().mean()


@healthy
def grpo(watch):
    """Held-out error. The loss is 0 at every step, and its gradient is not, unless a group's rewards are all equal."""
    policy = mlp(64, 64, 10)
    watch(policy)
    optimizer = adamw(policy, 3e-3)
    for states, digits in (batch(2) for _ in range(600)):
        choices = torch.distributions.Categorical(logits=policy(states))
        actions = choices.sample((4,))
        rewards, likelihoods = (actions == digits).float(), choices.log_prob(actions)
        advantages = (rewards - rewards.mean(0)) / (rewards.std(0) + 1e-4)
        update(optimizer, -((likelihoods - likelihoods.detach()).exp() * advantages).mean())
    return error(policy)


@healthy
def accumulation_under_a_scaler(watch):
    """Held-out error. The scale starts too high and doubles often, so many updates are skipped."""
    model = mlp(64, 64, 10)
    watch(model)
    optimizer, scaler = adamw(model, 3e-3), torch.amp.GradScaler("cpu", 2.0**24, growth_interval=3)
    for _ in range(300):
        optimizer.zero_grad()
        for x, y in (batch(8) for _ in range(4)):
            with torch.autocast("cpu", torch.float16):
                loss = F.cross_entropy(model(x), y) / 4
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return error(model)


@healthy
def adversarial_training(watch):
    """Held-out error. Three backward passes make each batch's attack, and are rightly cleared."""
    model = mlp(64, 64, 10)
    watch(model)
    optimizer = adamw(model, 3e-3)
    for x, y in (batch() for _ in range(250)):
        for _ in range(3):
            model.zero_grad()
            F.cross_entropy(model(x.requires_grad_()), y).backward()
            x = (x + 0.02 * x.grad.sign()).detach()
        update(optimizer, F.cross_entropy(model(x), y))
    return error(model)


@healthy
def warm_up_in_epochs(watch):
    """Held-out error. The rate rises once an epoch on purpose, for five epochs."""
    model = mlp(64, 64, 10)
    watch(model)
    optimizer = adamw(model, 3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=1e-3, total_iters=5)
    for _ in range(7):
        for rows in torch.randperm(len(X)).split(20):
            update(optimizer, F.cross_entropy(model(X[rows]), Y[rows]))
        schedule.step()
    return error(model)


@healthy
def k_fold_with_sgd(watch):
    """Mean held-out error. Each fold draws new weights for the one model."""
    model, errors = mlp(64, 64, 10), []
    watch(model)
    for fold in range(3):
        for layer in model[::2]:
            layer.reset_parameters()
        optimizer, is_held_out = sgd(model.train(), 0.02), torch.arange(len(X)) % 3 == fold
        for x, y in (batch(256, X[~is_held_out], Y[~is_held_out]) for _ in range(160)):
            update(optimizer, F.cross_entropy(model(x), y))
        errors.append(error(model, X[is_held_out], Y[is_held_out]))
    return sum(errors) / len(errors)
