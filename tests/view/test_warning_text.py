"""A name of the user's stays text in every warning and error."""

import pytest
import torch
from torch import nn

import hooklog

NAME = "\x1b[2Jlayer"


class Opaque:
    def __init__(self, tensor):
        self.tensor = tensor


class Hiding(nn.Linear):
    def forward(self, inputs):
        return Opaque(super().forward(inputs))


def one_step(model, folder, metric=None, **options):
    with hooklog.watch(model, folder, manual_step=True, **options) as watcher:
        if metric:
            watcher.add_metric("own", metric)
        model(torch.randn(2, 4))
        watcher.step()


def named(layer):
    model = nn.Sequential()
    model.add_module(NAME, layer)
    return model


def assert_escaped(text):
    assert "\x1b" not in text and r"\x1b[2Jlayer" in text


@pytest.mark.parametrize(("kind", "metric"), [(Hiding, None), (nn.Linear, lambda output: 1 / 0)])
def test_a_warning(folder, kind, metric):
    with pytest.warns(hooklog.HookLogWarning) as caught:
        one_step(named(kind(4, 4)), folder, metric)
    assert_escaped("".join(str(warning.message) for warning in caught))


def test_a_failure_under_strict(folder):
    class Freeing(nn.Module):
        def forward(self, inputs):
            output = inputs * 2
            output.untyped_storage().resize_(0)
            return output

    with pytest.raises(hooklog.HookLogError) as caught:
        one_step(named(Freeing()), folder, strict=True)
    assert_escaped(str(caught.value))


def test_a_filter_that_matches_nothing(folder):
    with pytest.raises(hooklog.ConfigError) as caught:
        hooklog.watch(named(nn.Linear(4, 4)), folder, include="absent")
    assert_escaped(str(caught.value))
