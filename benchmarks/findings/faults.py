"""The faults that the rules were tuned on. Each expected layer was written down before the case first ran."""

from functools import partial
from math import inf, nan

import torch
from torch import nn

from . import plants
from .harness import FLIGHT, Fault
from .jobs import adam, on_digits, on_text, sgd
from .models import GPT, Encoder, FunctionalCNN, Recurrent, ResNet, cnn, mlp
from .plants import backward_times, custom, data, on_gradient, on_input, on_output, poke, scale, scale_all, sink

MLP = on_digits(mlp)
MLP_SGD = on_digits(mlp, sgd())
CUSTOM = on_digits(partial(mlp, custom=True))
CUSTOM_HALF = on_digits(partial(mlp, custom=True), half=True)
MLP_HALF = on_digits(mlp, half=True)
TANH = on_digits(partial(mlp, nn.Tanh))
SIGMOID = on_digits(partial(mlp, nn.Sigmoid, depth=2))
CNN, FUNCTIONAL = on_digits(cnn, size=32), on_digits(FunctionalCNN, size=32)
RESNET = on_digits(ResNet, sgd(), size=32)
LSTM, GRU, RNN = (on_digits(partial(Recurrent, kind)) for kind in (nn.LSTM, nn.GRU, nn.RNN))
LANGUAGE, LANGUAGE_RELU = on_text(GPT), on_text(partial(GPT, nn.ReLU))
ENCODER = on_digits(Encoder, size=32)


def deep(activation, depth, optimizer=None, **options):
    return on_digits(partial(mlp, activation, depth, **options), optimizer or sgd(0.01))


def _nonfinite(*arguments, **options):
    return Fault("nonfinite", *arguments, **options)


def _dead(*arguments, **options):
    return Fault("dead_units", *arguments, **options)


def _saturated(*arguments, **options):
    return Fault("saturation", *arguments, **options)


def _vanishing(*arguments, **options):
    return Fault("vanishing_gradient", *arguments, **options)


def _steep(*arguments, **options):
    return Fault("exploding_gradient", *arguments, **options)


def _huge(*arguments, **options):
    return Fault("exploding_activation", *arguments, **options)


def _cut(*arguments, **options):
    return Fault("no_gradient", *arguments, **options)


def _orphan(*arguments, **options):
    return Fault("not_updated", *arguments, **options)


def _mask_first_row(job):
    job.model.blocks[1].mask.forward = lambda scores: scores.masked_fill(torch.ones(32, 32).triu().bool(), -inf)


def _nan_gradient(gradient):
    return gradient * nan


CASES = [
    _nonfinite("MLP, a NaN pixel", MLP, data(plants.one_pixel(nan), once=True), "input", 30),
    _nonfinite("CNN, an inf pixel between samples", CNN, data(plants.one_pixel(inf), True), "input", 23, 10, FLIGHT),
    _nonfinite("MLP, log of a ReLU's output", CUSTOM, custom(torch.log), "custom"),
    _nonfinite("MLP, root of a negative at 137", CUSTOM, custom(lambda x: (x - 1).sqrt()), "custom", 137, 50, FLIGHT),
    _nonfinite("MLP, root at zero", CUSTOM, custom(plants.root_at_zero), "custom", 20),
    _nonfinite("MLP, root at zero between samples", CUSTOM, custom(plants.root_at_zero), "custom", 27, 10, FLIGHT),
    _nonfinite("MLP, root at zero, no flight recorder", CUSTOM, custom(plants.root_at_zero), "custom", 27),
    _nonfinite("ResNet, a NaN weight", RESNET, poke("blocks.1.conv2.weight", nan), "blocks.1.conv2", 20),
    _nonfinite("LSTM, a NaN recurrent weight", LSTM, poke("rnn.weight_hh_l0", nan), "rnn", 14, 10, FLIGHT),
    _nonfinite("GPT, a fully masked row", LANGUAGE, _mask_first_row, "blocks.1.mask blocks.1.softmax", 10),
    _nonfinite("GPT, an inf weight", LANGUAGE, poke("blocks.2.up.weight", inf), "blocks.2.up", 13, 10, FLIGHT),
    _nonfinite("GPT, a hook's NaN gradient", LANGUAGE, on_gradient("blocks.1.up", _nan_gradient), "blocks.1.up", 10),
    _nonfinite("MLP, float16 overflow under a scaler", MLP_HALF, scale("fc2.weight", 3e5), "fc2", 25),
    _nonfinite("MLP, NaN backward under a scaler", CUSTOM_HALF, custom(plants.root_at_zero), "custom", 25, 25, FLIGHT),
    _dead("MLP, biases", MLP, sink("fc2.bias", 0.85), "act2", 35),
    _dead("MLP, all biases from the start", MLP_SGD, sink("fc1.bias", 1.0), "act1"),
    _dead("MLP, two thirds of the biases", MLP, sink("fc1.bias", 0.66), "act1", 35),
    _dead("MLP, negative weights", MLP, lambda job: job.model.fc3.weight.abs_().neg_(), "act3", 42),
    _dead("MLP, too high a rate", MLP, plants.all_rates(0.3), "act*", 31, 25),
    _dead("MLP under a scaler, biases", MLP_HALF, sink("fc2.bias", 0.9), "act2", 35),
    _dead("CNN, biases", CNN, sink("conv2.bias", 0.8), "act2", 25),
    _dead("CNN, functional relu", FUNCTIONAL, sink("conv1.bias", 0.9), "conv1"),
    _dead("CNN, functional relu after a pool", FUNCTIONAL, sink("conv2.bias", 0.9), "conv2", 15),
    _dead("CNN, functional relu, all of a Linear", FUNCTIONAL, sink("fc.bias", 1.0, 100), "fc", 15, 10, FLIGHT),
    _dead("ResNet, BatchNorm biases", RESNET, sink("blocks.1.bn1.bias", 0.9), "blocks.1.bn1", 15),
    _dead("RNN with relu, biases", on_digits(partial(Recurrent, nn.RNN, nonlinearity="relu")),
          sink("rnn.bias_ih_l0", 0.9), "rnn", 15),
    _dead("GPT, GELU biases", LANGUAGE, sink("blocks.1.up.bias", 0.9), "blocks.1.act", 15),
    _dead("encoder, biases", ENCODER, sink("encoder.layers.2.linear1.bias", 0.9), "encoder.layers.2.linear1", 15),
    _saturated("MLP, tanh weights", TANH, scale("fc2.weight", 50), "act2", 25),
    _saturated("MLP, tanh weights, flight recorder", TANH, scale("fc2.weight", 500), "act2", 25, 10, FLIGHT),
    Fault("input_scale", "MLP, pixels from 0 to 255", TANH, data(lambda x: 255 * x), "input"),
    _saturated("MLP, sigmoid biases", SIGMOID, sink("fc2.bias", 1.0, 10), "act2", 25),
    _saturated("MLP, sigmoid with too high a rate", SIGMOID, plants.rate("fc1", 1.0), "act1", 22),
    _saturated("CNN, tanh initialised large", on_digits(partial(cnn, nn.Tanh)), scale("conv3.weight", 300), "act3"),
    _saturated("RNN, input weights", RNN, scale("rnn.weight_ih_l0", 100), "rnn", 15),
    _saturated("GRU, input weights", GRU, scale("rnn.weight_ih_l0", 300), "rnn", 15),
    _vanishing("MLP, 10 sigmoids", deep(nn.Sigmoid, 10), None, "fc1 act1"),
    _vanishing("MLP, 24 ReLUs", deep(nn.ReLU, 24), None, "fc1 act1"),
    _vanishing("MLP, tanh initialised small", deep(nn.Tanh, 6), scale_all(nn.Linear, 0.1), "fc*"),
    _vanishing("MLP, one layer initialised tiny", deep(nn.ReLU, 4, sgd(1e-4)), scale("fc3.weight", 1e-7), "fc3"),
    _vanishing("MLP, a wrong backward", CUSTOM, custom(backward_times(1e-5)), "custom", 25),
    _vanishing("CNN, a hook", CNN, on_gradient("conv2", lambda g: g * 1e-4), "conv2", 25),
    _vanishing("CNN, weights wiped", on_digits(cnn, sgd(1e-3)), scale("conv3.weight", 1e-8), "conv3", 20),
    _vanishing("ResNet, a hook on the trunk", RESNET, on_gradient("blocks.1", lambda g: g * 1e-6), "blocks.1"),
    _vanishing("GPT, a hook in a branch", LANGUAGE, on_gradient("blocks.1.down", lambda g: g * 1e-6),
               "blocks.1.down", 15),
    _vanishing("LSTM, a hook", LSTM, on_input("head", backward_times(1e-6)), "rnn", 15),
    _steep("MLP, a wrong backward", CUSTOM, custom(backward_times(1e3)), "custom", 25),
    _steep("MLP, a wrong backward from the start", CUSTOM, custom(backward_times(1e4)), "custom"),
    _steep("MLP, converged, a hook", MLP, on_gradient("fc2", lambda g: g * 300), "fc2", 420, 50),
    _steep("MLP, one loss spike between samples", MLP, plants.loss_times(1e3, once=True), "head", 37, 50, FLIGHT),
    _steep("MLP, 60 BatchNorm layers", deep(nn.ReLU, 60, sgd(1e-6), norm=nn.BatchNorm1d), None, "fc1 norm1 act1"),
    _steep("CNN, a scaled loss", CNN, plants.loss_times(1e4), "head", 25),
    _steep("CNN, a parameter's hook", CNN, lambda job: job.model.conv2.weight.register_hook(lambda g: g * 1e4),
           "conv2", 25),
    _steep("ResNet, a hook", on_digits(ResNet, size=32), on_gradient("blocks.2.conv1", lambda g: g * 1e3),
           "blocks.2.conv1", 17, 10, FLIGHT),
    _steep("RNN, chaotic recurrence", on_digits(partial(Recurrent, nn.RNN, 64), clip=1.0),
           scale("rnn.weight_hh_l0", 6), "rnn", 20),
    _steep("GPT, a hook", LANGUAGE, on_gradient("blocks.1.proj", lambda g: g * 1e3), "blocks.1.proj", 15),
    _steep("MLP under a scaler, a hook", MLP_HALF, on_gradient("fc2", lambda g: g * 500), "fc2", 30, 25),
    _huge("MLP, weights", MLP, scale("fc2.weight", 100), "fc2", 45),
    _huge("MLP, weights between samples", MLP, scale("fc2.weight", 1e3), "fc2", 45, 10, FLIGHT),
    _huge("MLP, initialised large", deep(nn.ReLU, 8, adam()), scale_all(nn.Linear, 14), "fc*"),
    _huge("MLP, pixels turn to 0 to 255", MLP, data(lambda x: 255 * x), "fc1", 45),
    _huge("MLP, too high a rate in one layer", on_digits(partial(mlp, nn.LeakyReLU)), plants.rate("fc2", 10.0),
          "fc2", 35),
    _huge("MLP, a custom exp", CUSTOM, custom(lambda x: (x + 6).exp()), "custom", 35),
    _huge("CNN, one layer initialised large", CNN, scale("conv2.weight", 2e3), "conv2"),
    _huge("ResNet, a BatchNorm's gain", on_digits(ResNet), scale("blocks.0.bn2.weight", 200), "blocks.0.bn2", 25),
    _huge("LSTM, its head", LSTM, scale("head.weight", 1e3), "head", 25),
    _huge("GPT, weights", LANGUAGE_RELU, scale("blocks.1.down.weight", 300), "blocks.1.down", 25),
    _huge("GPT, embeddings", LANGUAGE, scale("tokens.weight", 100), "tokens", 15),
    _cut("MLP, a detach", MLP, on_input("fc3", torch.detach), "fc2"),
    _cut("MLP, rounding with no straight-through", CUSTOM, custom(lambda x: (8 * x).round() / 8), "custom"),
    _cut("CNN, a detach", FUNCTIONAL, on_output("conv1", torch.detach), "conv1", 25),
    _cut("ResNet, a detached branch", RESNET, on_output("blocks.1.bn2", torch.detach), "blocks.1.bn2", 15),
    _cut("LSTM, a detached state", LSTM, on_input("head", torch.detach), "rnn"),
    _cut("GPT, detached positions", LANGUAGE, on_output("positions", torch.detach), "positions", 15),
    _cut("encoder, a detached branch", ENCODER, on_input("encoder.layers.1.dropout1", torch.detach),
         "encoder.layers.1.self_attn"),
    _orphan("MLP, a new head", MLP, plants.new_head, "head"),
    _orphan("CNN, a layer left out", CNN, plants.drop("conv2"), "conv2"),
    _orphan("MLP under a scaler, a layer left out", MLP_HALF, plants.drop("fc1"), "fc1", 20),
    _orphan("GRU, left out", GRU, plants.drop("rnn"), "rnn"),
    _orphan("GPT, a block left out", LANGUAGE, plants.drop("blocks.2"), "blocks.2*", 15),
]  # fmt: skip
