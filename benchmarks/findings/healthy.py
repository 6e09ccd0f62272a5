"""The healthy runs that the rules were tuned on."""

from functools import partial

import torch
from sklearn.datasets import load_diabetes
from torch import nn
from torch.nn import functional

from . import pretrained
from .harness import FLIGHT, Healthy
from .jobs import adam, batches, digits, job, on_digits, on_text, sgd
from .models import GPT, Encoder, FunctionalCNN, Mixture, Recurrent, ResNet, cnn, mlp


def gan(watched):
    """Either player may be the one that is watched."""

    def make():
        generator = nn.Sequential(mlp(depth=2, inputs=16, outputs=64), nn.Sigmoid())
        critic = mlp(partial(nn.LeakyReLU, 0.2), depth=2, outputs=1)

        def fake():
            return generator(torch.randn(64, 16))

        def critic_loss(model, real, _):
            return functional.softplus(-model(real)).mean() + functional.softplus(model(fake().detach())).mean()

        batch, optimizer = batches(*digits(), 64), adam(1e-3, betas=(0.5, 0.999))
        jobs = {
            "generator": job(generator, batch, lambda *_: functional.softplus(-critic(fake())).mean(), optimizer),
            "critic": job(critic, batch, critic_loss, optimizer),
        }
        made = jobs.pop(watched)
        made.before_step = jobs.popitem()[1].step
        return made

    return make


def regression(loss, unit=1.0):
    """Targets in the hundreds, or with `unit` far more: the outputs rightly grow that large."""

    def make():
        inputs, targets = (torch.tensor(part, dtype=torch.float32) for part in load_diabetes(return_X_y=True))
        batch = batches(inputs / inputs.std(), unit * targets[:, None], 32)
        return job(mlp(inputs=10, outputs=1), batch, lambda model, x, y: loss(model(x), y), adam(3e-3))

    return make


def one_against_all(model, inputs, targets):
    """Nine logits in ten should be negative."""
    return functional.binary_cross_entropy(model(inputs), functional.one_hot(targets, 10).float())


def hinge(model, inputs, targets):
    """Its gradient is exactly zero once a batch is right."""
    return functional.multi_margin_loss(model(inputs), targets)


def zero_head():
    model = mlp()
    nn.init.zeros_(model.head.weight)
    return model


def raw_pixels():
    images, labels = digits()
    return job(mlp(width=256), batches(16 * images, labels, 64), optimizer=adam(3e-3))


def converged():
    """Watching starts when the model is trained already, as in a resumed run."""
    made = on_digits(mlp, adam(3e-3), size=16)()
    for _ in range(1500):
        made.step()
    return made


CASES = [
    Healthy("MLP to convergence", on_digits(mlp, adam(3e-3)), 1500, 1, FLIGHT),
    Healthy("MLP to convergence", on_digits(mlp, adam(3e-3)), 3000, 50),
    Healthy("MLP, SGD, batches of 8", on_digits(mlp, sgd(0.02), size=8), 2000, 5, FLIGHT),
    Healthy("MLP, a rate of 0.01", on_digits(partial(mlp, width=128), adam(1e-2)), 1000, 10),
    Healthy("MLP, 8 layers", on_digits(partial(mlp, depth=8)), 1000, 50, FLIGHT),
    Healthy("MLP, 16 units wide", on_digits(partial(mlp, depth=5, width=16), adam(3e-3)), 600, 10),
    Healthy("MLP, tanh", on_digits(partial(mlp, nn.Tanh), adam(3e-3)), 2000, 50),
    Healthy("MLP, sigmoid", on_digits(partial(mlp, nn.Sigmoid, 2), adam(1e-2)), 2000, 50),
    Healthy("MLP, pixels from 0 to 16", raw_pixels, 600, 50, FLIGHT),
    Healthy("MLP, a zero-initialised head and a warm-up", on_digits(zero_head, warm_up=100), 200, 1, FLIGHT),
    Healthy("MLP, a sigmoid at the end", on_digits(lambda: nn.Sequential(mlp(), nn.Sigmoid()), adam(3e-3),
            loss=one_against_all), 1500, 10, FLIGHT),
    Healthy("MLP, hinge loss", on_digits(mlp, adam(3e-3), loss=hinge), 1200, 5, FLIGHT),
    Healthy("MLP, resumed after convergence", converged, 600, 3, FLIGHT),
    Healthy("MLP, float16 with a scaler", on_digits(mlp, half=True), 400, 1, FLIGHT),
    Healthy("regression, squared error", regression(functional.mse_loss), 600, 50, FLIGHT),
    Healthy("regression, absolute error", regression(functional.l1_loss), 600, 50),
    Healthy("regression, targets near 150,000", regression(functional.mse_loss, 1000), 1000, 10),
    Healthy("CNN to convergence", on_digits(cnn, adam(3e-3), size=32), 800, 50, FLIGHT),
    Healthy("CNN, functional relu", on_digits(FunctionalCNN, sgd(), size=32), 500, 1),
    Healthy("ResNet", on_digits(ResNet, sgd(), size=32), 400, 10, FLIGHT),
    Healthy("ResNet, zero-initialised gains", on_digits(partial(ResNet, True), size=32, warm_up=50), 120, 1),
    Healthy("LSTM", on_digits(Recurrent, adam(1e-2), clip=1.0), 800, 10, FLIGHT),
    Healthy("RNN", on_digits(partial(Recurrent, nn.RNN), adam(3e-3)), 800, 50, FLIGHT),
    Healthy("GPT, a mask of -inf", on_text(GPT, adam(3e-3)), 300, 10, FLIGHT),
    Healthy("GPT, a mask of -1e9, tied and small", on_text(partial(GPT, nn.ReLU, -1e9, 0.02), adam(3e-3)), 400, 50),
    Healthy("GPT, float16 with a scaler", on_text(GPT, half=True), 50, 2, FLIGHT),
    Healthy("encoder", on_digits(Encoder, adam(2e-3), size=32), 500, 10),
    Healthy("mixture of experts", on_digits(Mixture, adam(3e-3)), 800, 2, FLIGHT),
    Healthy("mixture of experts, masked", on_digits(partial(Mixture, True), adam(3e-3)), 500, 10),
    Healthy("GAN, the generator", gan("generator"), 1000, 10, FLIGHT),
    Healthy("GAN, the critic", gan("critic"), 1000, 10, FLIGHT),
    Healthy("distilgpt2", pretrained.language_model("distilbert/distilgpt2"), 14, 1, FLIGHT, True),
    Healthy("distilgpt2, LoRA", pretrained.lora(), 21, 4, {}, True),
    Healthy("distilgpt2, LoRA with a warm-up", pretrained.lora(warm_up=500), 16, 1, FLIGHT, True),
    Healthy("distilbert", pretrained.text_classifier("distilbert/distilbert-base-uncased"), 14, 1, FLIGHT, True),
    Healthy("t5-small", pretrained.continuation("google-t5/t5-small"), 14, 1, FLIGHT, True),
    Healthy("resnet-50", pretrained.image_classifier("microsoft/resnet-50", 64, 8, adam(1e-4)), 14, 1, FLIGHT, True),
]  # fmt: skip
