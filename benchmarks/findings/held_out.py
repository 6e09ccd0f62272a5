"""Cases that were written after the rules. docs/findings.md gives their first result, before any rule met them."""

from functools import partial
from math import inf, nan

import torch
from torch import nn

from . import plants, pretrained
from .harness import FLIGHT, Fault, Healthy
from .held_out_models import Attending, Translator, UNet, contrastive, dilated, funnel, policy_gradient, separable
from .jobs import adam, on_digits, sgd
from .plants import data, on_gradient, on_input, on_output, poke, scale, scale_all, sink, times
from .varied_models import library_model, rebuilding


def rmsprop(model):
    return torch.optim.RMSprop(model.parameters(), 1e-3)


FUNNEL, FUNNEL_TANH = on_digits(funnel, size=48), on_digits(partial(funnel, nn.Tanh), sgd(0.02), size=48)
UNET, SEPARABLE = rebuilding(UNet, adam(2e-3)), on_digits(separable, size=24)
DILATED, DILATED_TANH = on_digits(dilated, rmsprop, size=24), on_digits(partial(dilated, nn.Tanh), size=24)
GRU, TRANSLATOR = on_digits(Attending, adam(3e-3), size=24), on_digits(Translator, size=24)
QWEN = library_model("qwen2", intermediate_size=128, num_key_value_heads=2)
NEOX = library_model("gpt_neox", intermediate_size=192)

CASES = [
    Fault("nonfinite", "funnel, a -inf pixel", FUNNEL, data(plants.one_pixel(-inf), True), "input", 41, 25, FLIGHT),
    Fault("nonfinite", "U-Net, a NaN weight", UNET, poke("up.weight", nan), "up", 16, 8),
    Fault("nonfinite", "two-way GRU, a NaN gradient", GRU, on_gradient("hidden", times(nan)), "hidden", 19, 8, FLIGHT),
    Fault("nonfinite", "Transformer, an inf weight", TRANSLATOR, poke("core.decoder.layers.0.linear2.weight", inf),
          "core.decoder.layers.0.linear2", 11, 8, FLIGHT),
    Fault("nonfinite", "Qwen2, a NaN gain", QWEN, poke("model.layers.2.input_layernorm.weight", nan),
          "model.layers.2.input_layernorm", 16, 8),
    Fault("dead_units", "funnel, biases", FUNNEL, sink("3.bias", 0.75, 6), "4", 60, 25),
    Fault("dead_units", "funnel, the last hidden layer", FUNNEL, sink("9.bias", 0.9, 10), "10"),
    Fault("dead_units", "U-Net, SiLU behind a norm's bias", UNET, sink("middle.norm.bias", 0.85, 15), "middle.act",
          20, 8),
    Fault("dead_units", "separable, ReLU6", SEPARABLE, sink("norm2.bias", 0.8, 6), "act2", 20, 8),
    Fault("dead_units", "dilated, biases", DILATED, sink("5.bias", 0.85, 10), "6", 20, 8),
    Fault("dead_units", "Transformer, biases", TRANSLATOR, sink("core.encoder.layers.1.linear1.bias", 0.8, 8),
          "core.encoder.layers.1.linear1", 20, 8),
    Fault("dead_units", "NeoX, biases", NEOX, sink("gpt_neox.layers.0.mlp.dense_h_to_4h.bias", 0.95, 8),
          "gpt_neox.layers.0.mlp.act", 20, 8),
    Fault("saturation", "funnel, weights", FUNNEL_TANH, scale("6.weight", 40), "7", 60, 25),
    Fault("saturation", "funnel, initialised large", FUNNEL_TANH, scale("0.weight", 60), "1"),
    Fault("saturation", "dilated, biases", DILATED_TANH, sink("3.bias", 0.9, 6), "4", 20, 8),
    Fault("saturation", "two-way GRU, the tanh after it", GRU, scale("hidden.weight", 80), "tanh", 20, 8),
    Fault("saturation", "two-way GRU, input weights", GRU, scale("gru.weight_ih_l1", 200), "gru", 20, 8),
    Fault("vanishing_gradient", "dilated, 9 sigmoids", on_digits(partial(dilated, nn.Sigmoid, 9)), None, "1 2"),
    Fault("vanishing_gradient", "funnel, initialised small", FUNNEL_TANH, scale_all(nn.Linear, 0.03), "0 3 6 9 12"),
    Fault("vanishing_gradient", "U-Net, a hook in the lower path", UNET, on_gradient("up", times(1e-6)), "up", 20, 8),
    Fault("vanishing_gradient", "separable, a hook", SEPARABLE, on_gradient("point2", times(1e-4)), "point2", 20, 8),
    Fault("vanishing_gradient", "two-way GRU, a hook", GRU, on_gradient("hidden", times(1e-7)), "hidden"),
    Fault("vanishing_gradient", "Qwen2, a hook on the trunk", QWEN, on_gradient("model.layers.1", times(1e-5)),
          "model.layers.1", 20, 8),
    Fault("exploding_gradient", "funnel, a hook", FUNNEL, on_gradient("6", times(200)), "6", 60, 25),
    Fault("exploding_gradient", "U-Net, a hook", UNET, on_gradient("down.conv", times(2e3)), "down.conv", 20, 8),
    Fault("exploding_gradient", "separable, one loss spike", SEPARABLE, plants.loss_times(500, once=True), "head", 29,
          25, FLIGHT),
    Fault("exploding_gradient", "two-way GRU, a hook", GRU, on_gradient("embed", times(5e3)), "embed", 20, 8),
    Fault("exploding_gradient", "Transformer, a hook", TRANSLATOR, on_gradient("core.encoder.layers.0.linear2",
          times(1e4)), "core.encoder.layers.0.linear2", 21, 8, FLIGHT),
    Fault("exploding_gradient", "NeoX, a hook from the start", NEOX,
          on_gradient("gpt_neox.layers.1.attention.dense", times(1e4)), "gpt_neox.layers.1.attention.dense"),
    Fault("exploding_activation", "funnel, weights", FUNNEL, scale("6.weight", 200), "6", 60, 25),
    Fault("exploding_activation", "U-Net, weights", UNET, scale("up.weight", 500), "up", 20, 8),
    Fault("exploding_activation", "dilated, initialised large", on_digits(partial(dilated, depth=8)),
          scale_all(nn.Conv1d, 10), "1 3 5 7 9 11 13 15"),
    Fault("exploding_activation", "separable, weights", SEPARABLE, scale("depth3.weight", 300), "depth3", 30, 8),
    Fault("exploding_activation", "Transformer, weights", TRANSLATOR,
          scale("core.encoder.layers.0.linear1.weight", 150), "core.encoder.layers.0.linear1", 30, 8),
    Fault("exploding_activation", "Qwen2, weights", QWEN, scale("model.layers.1.mlp.down_proj.weight", 2e3),
          "model.layers.1.mlp.down_proj", 20, 8),
    Fault("no_gradient", "funnel, a detach", FUNNEL, on_input("9", torch.detach), "6", 60, 25),
    Fault("no_gradient", "U-Net, the lower path detached", UNET, on_output("up", torch.detach), "up"),
    Fault("no_gradient", "two-way GRU, detached scores", GRU, on_output("score", torch.detach), "score", 20, 8),
    Fault("no_gradient", "NeoX, detached embeddings", NEOX, on_output("gpt_neox.embed_in", torch.detach),
          "gpt_neox.embed_in"),
    Fault("not_updated", "separable, a new head", SEPARABLE, plants.new_head, "head", 20, 8),
    Fault("not_updated", "U-Net, a block left out", UNET, plants.drop("middle"), "middle.*"),
    Fault("not_updated", "Transformer, the decoder left out", TRANSLATOR, plants.drop("core.decoder"),
          "core.decoder.*"),
    Healthy("funnel with dropout", on_digits(funnel, adam(3e-3), size=48), 1000, 25, FLIGHT),
    Healthy("funnel, tanh", FUNNEL_TANH, 1500, 50),
    Healthy("funnel, contrastive", on_digits(funnel, size=48, loss=contrastive), 600, 10, FLIGHT),
    Healthy("funnel, policy gradient", on_digits(partial(funnel, nn.Tanh), loss=policy_gradient), 1000, 10, FLIGHT),
    Healthy("funnel, float16 with a scaler", on_digits(partial(funnel, nn.GELU), size=16, half=True), 200, 3, FLIGHT),
    Healthy("U-Net", UNET, 400, 8, FLIGHT),
    Healthy("separable convolutions", SEPARABLE, 400, 25),
    Healthy("dilated convolutions, RMSprop", DILATED, 600, 8, FLIGHT),
    Healthy("two-way GRU with attention", GRU, 500, 25, FLIGHT),
    Healthy("Transformer", TRANSLATOR, 400, 8),
    Healthy("Qwen2", QWEN, 250, 8, FLIGHT),
    Healthy("NeoX", NEOX, 250, 25),
    Healthy("gpt2", pretrained.language_model("openai-community/gpt2", clip=1.0), 11, 1, FLIGHT, True),
    Healthy("flan-t5-small", pretrained.continuation("google/flan-t5-small"), 11, 1, FLIGHT, True),
    Healthy("e5-small-v2", pretrained.text_classifier("intfloat/e5-small-v2"), 21, 2, {}, True),
    Healthy("dinov2-small", pretrained.image_classifier("facebook/dinov2-small", 56, 4, adam(1e-5)), 11, 1, FLIGHT,
            True),
]  # fmt: skip
