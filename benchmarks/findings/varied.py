"""More of the tuned cases: other tasks, milder faults, and odder healthy runs."""

from functools import partial
from math import nan

import torch
from torch import nn
from torch.nn import functional

from . import plants, pretrained
from .harness import FLIGHT, Fault, Healthy
from .jobs import adam, on_digits, on_text, sgd
from .models import Encoder, Recurrent, mlp
from .plants import data, on_gradient, on_output, poke, scale, scale_all, sink, times
from .varied_models import (
    VAE,
    Gated,
    StackedLSTM,
    Unrolled,
    deep_mlp,
    he_initialised,
    library_model,
    on_noise,
    rebuilding,
    vgg,
)


def regressor(activation=nn.ReLU, depth=4, width=64, **options):
    return partial(mlp, activation, depth, width, inputs=32, outputs=4, **options)


RELU, TANH = on_noise(regressor(), sgd(0.01, 0)), on_noise(regressor(nn.Tanh), sgd(0.01, 0))
DEEP, VGG = on_digits(deep_mlp, size=128), on_digits(vgg, sgd(), size=32)
LSTMS, CELL = on_text(StackedLSTM, adam(3e-3)), on_text(Unrolled, adam(3e-3))
LLAMA, GPT2 = library_model("llama", intermediate_size=96), library_model("gpt2")
OPT = library_model("opt", ffn_dim=192, word_embed_proj_dim=48)
ENCODER = on_digits(partial(Encoder, norm_first=True, activation="gelu"), size=16)

FAULTS = [
    Fault("nonfinite", "regression, NaN targets", RELU, plants.loss_times(nan), "loss", 20),
    Fault("nonfinite", "VGG, a NaN gain", VGG, poke("8.weight", nan), "8", 13, 10, FLIGHT),
    Fault("nonfinite", "Llama, a NaN weight", LLAMA, poke("model.layers.1.mlp.up_proj.weight", nan),
          "model.layers.1.mlp.up_proj", 10),
    Fault("nonfinite", "GRU cell, a NaN weight", CELL, poke("cell.weight_hh", nan), "cell", 7, 10, FLIGHT),
    Fault("dead_units", "26 layers, the rate jumps", DEEP, plants.all_rates(0.015), "blocks.*", 301, 10),
    Fault("dead_units", "regression, biases of -3", RELU, sink("fc3.bias", 0.8, 3), "act3", 12, 5),
    Fault("dead_units", "regression, batches of 4", on_noise(regressor(), size=4), sink("fc2.bias", 1.0), "act2", 12),
    Fault("dead_units", "VGG, BatchNorm biases", VGG, sink("5.bias", 0.8, 8), "6", 22),
    Fault("dead_units", "OPT, biases", OPT, sink("model.decoder.layers.1.fc1.bias", 0.85, 5),
          "model.decoder.layers.1.activation_fn", 12),
    Fault("dead_units", "GPT-2, biases", GPT2, sink("transformer.h.2.mlp.c_fc.bias", 0.9, 10),
          "transformer.h.2.mlp.act", 12),
    Fault("saturation", "regression, tanh weights 30-fold", TANH, scale("fc2.weight", 30), "act2", 12, 5),
    Fault("saturation", "regression, inputs 100-fold", TANH, data(times(100)), "act1", 32),
    Fault("saturation", "regression, sigmoid weights", on_noise(regressor(nn.Sigmoid, 2)), scale("fc1.weight", 50),
          "act1"),
    Fault("saturation", "LSTM, input weights", LSTMS, scale("lower.weight_ih_l0", 100), "lower", 12),
    Fault("saturation", "GRU cell, input weights", CELL, scale("cell.weight_ih", 50), "cell", 12),
    Fault("vanishing_gradient", "regression, 6 sigmoids", on_noise(regressor(nn.Sigmoid, 6)), None, "fc1 act1"),
    Fault("vanishing_gradient", "regression, 30 tanhs", on_noise(regressor(nn.Tanh, 30), sgd()), None, "fc1 act1"),
    Fault("vanishing_gradient", "regression, a hook of 1e-3", RELU, on_gradient("fc3", times(1e-3)), "fc3", 32),
    Fault("vanishing_gradient", "VGG, a hook", VGG, on_gradient("7", times(1e-5)), "7"),
    Fault("vanishing_gradient", "LSTM, a hook", LSTMS, on_gradient("tokens", times(1e-6)), "tokens lower", 12),
    Fault("vanishing_gradient", "encoder, a hook", ENCODER, on_gradient("encoder.layers.0", times(1e-5)),
          "encoder.layers.0", 22),
    Fault("exploding_gradient", "regression, a hook of 100", RELU, on_gradient("fc2", times(100)), "fc2", 32),
    Fault("exploding_gradient", "regression, a hook from the start", TANH, on_gradient("act2", times(1e3)), "act2"),
    Fault("exploding_gradient", "VGG, a hook", on_digits(vgg), on_gradient("7", times(1e3)), "7", 22),
    Fault("exploding_gradient", "Llama, a hook", LLAMA, on_gradient("model.layers.1.mlp.down_proj", times(1e3)),
          "model.layers.1.mlp.down_proj", 12),
    Fault("exploding_gradient", "Llama, a hook on a faint layer", LLAMA,
          on_gradient("model.layers.1.self_attn.v_proj", times(1e3)), "model.layers.1.self_attn.v_proj", 32),
    Fault("exploding_gradient", "SGD, a hook between samples", RELU, on_gradient("fc3", times(1e4)), "fc3", 33, 10,
          FLIGHT),
    Fault("exploding_activation", "regression, weights 100-fold", on_noise(regressor()), scale("fc3.weight", 100),
          "fc3", 32),
    Fault("exploding_activation", "regression, weights at the second sample", on_noise(regressor()),
          scale("fc2.weight", 1e3), "fc2", 10),
    Fault("exploding_activation", "regression, normal weights", on_noise(regressor(depth=6)),
          scale_all(nn.Linear, 14), "fc*"),
    Fault("exploding_activation", "VGG, weights before a BatchNorm", VGG, scale("4.weight", 1e3), "4", 22),
    Fault("exploding_activation", "Llama, weights", LLAMA, scale("model.layers.1.self_attn.o_proj.weight", 1e3),
          "model.layers.1.self_attn.o_proj", 22),
    Fault("exploding_activation", "GPT-2, weights 100-fold", GPT2, scale("transformer.h.1.mlp.c_fc.weight", 100),
          "transformer.h.1.mlp.c_fc", 32),
    Fault("no_gradient", "VGG, a detach", VGG, on_output("6", torch.detach), "5 6", 12),
    Fault("no_gradient", "Llama, a detach", LLAMA, on_output("model.layers.0.self_attn.k_proj", torch.detach),
          "model.layers.0.self_attn.k_proj"),
    Fault("not_updated", "LSTM, embeddings left out", LSTMS, plants.drop("tokens"), "tokens"),
    Fault("not_updated", "GPT-2, a norm left out", GPT2, plants.drop("transformer.ln_f"), "transformer.ln_f", 12),
]  # fmt: skip


def _summed(model, inputs, targets):
    return functional.cross_entropy(model(inputs), targets, reduction="sum")


HEALTHY = [
    Healthy("26 layers, He initialisation", DEEP, 500, 10),
    Healthy("regression, 8 layers, SGD", on_noise(regressor(depth=8), sgd(0.02)), 600, 10),
    Healthy("regression, 8 units wide", on_noise(regressor(width=8), adam(3e-3), 8), 800, 10),
    Healthy("regression, 20 layers", on_noise(lambda: he_initialised(regressor(depth=20)())), 300, 10),
    Healthy("regression, LayerNorm and GELU", on_noise(regressor(nn.GELU, 10, norm=nn.LayerNorm)), 300, 5, FLIGHT),
    Healthy("MLP, one example at a time", on_digits(mlp, sgd(0.01, 0.5), size=1), 1500, 10, FLIGHT),
    Healthy("MLP, a summed loss", on_digits(mlp, adam(3e-3), loss=_summed), 1000, 10, FLIGHT),
    Healthy("MLP, 4 sigmoids", on_digits(partial(mlp, nn.Sigmoid, 4), adam(3e-3)), 1000, 50),
    Healthy("MLP, tanh at a rate of 0.01", on_digits(partial(mlp, nn.Tanh, 4), adam(1e-2)), 1500, 50),
    Healthy("MLP, bfloat16", on_digits(partial(mlp, depth=5), autocast=torch.bfloat16), 300, 10),
    Healthy("MLP, heavy weight decay", on_digits(partial(mlp, width=128), adam(3e-3, weight_decay=0.5)), 1000, 50),
    Healthy("autoencoder", rebuilding(partial(mlp, depth=5, width=32, outputs=64), adam(3e-3)), 1000, 20),
    Healthy("VAE", rebuilding(VAE, adam(3e-3), lambda model, x, _: model(x)), 1000, 10, FLIGHT),
    Healthy("VGG", VGG, 300, 10, FLIGHT),
    Healthy("gates and gains near zero", on_digits(Gated, adam(3e-3)), 400, 5, FLIGHT),
    Healthy("gates", on_digits(partial(Gated, 1.0), adam(1e-2)), 600, 10),
    Healthy("stacked LSTMs", on_text(StackedLSTM, adam(1e-2), clip=1.0), 400, 20, FLIGHT),
    Healthy("GRU cell", on_text(Unrolled, adam(1e-2)), 300, 20),
    Healthy("RNN cell", on_text(partial(Unrolled, nn.RNNCell), adam(1e-2)), 300, 20),
    Healthy("LSTM, pixel by pixel", on_digits(partial(Recurrent, nn.LSTM, 64), adam(1e-2), 32, clip=1.0), 400, 20),
    Healthy("Llama", LLAMA, 250, 10, FLIGHT),
    Healthy("GPT-2 with a warm-up", library_model("gpt2", adam(5e-3), 50), 250, 50),
    Healthy("OPT", OPT, 250, 10),
    Healthy("MiniLM", pretrained.text_classifier("sentence-transformers/all-MiniLM-L6-v2"), 14, 1, FLIGHT, True),
    Healthy("resnet-50, SGD on small crops", pretrained.image_classifier("microsoft/resnet-50", 32, 16, sgd(1e-3)), 8,
            1, {}, True),
]  # fmt: skip
