"""A router's figures, against its own choices."""

import pytest
import torch
from insides import Experts, check, dense_top_2, dispatched_top_2, record, routing_figures
from support import on_each_device
from torch import nn
from torch.nn import functional as F

pytestmark = on_each_device


def max_with_masks(layer, x):
    weights, chosen = layer.gate(x).softmax(1).max(1)
    output = torch.zeros_like(x)
    for index in chosen.unique().tolist():
        output[chosen == index] = layer.experts[index](x[chosen == index])
    return output * weights[:, None], chosen


def one_hot_einsum(layer, x):
    chosen = layer.gate(x).argmax(-1)
    dispatched = torch.einsum("te,td->etd", F.one_hot(chosen, 6).float(), x)
    return torch.bmm(dispatched, layer.stacked).sum(0), chosen


def gathered_weights(layer, x):
    chosen = (x @ layer.gate.weight.T + layer.gate.bias).topk(3).indices
    return torch.einsum("td,tkde->te", x, layer.stacked[chosen]), chosen


def gathered_outputs(layer, x):
    chosen = layer.gate(x).argmax(1, keepdim=True)
    outputs = torch.stack([expert(x) for expert in layer.experts], 1)
    return outputs.gather(1, chosen[..., None].expand(-1, -1, 16)), chosen


def sorted_and_cut(layer, x):
    chosen = layer.gate(x).argsort(-1, descending=True)[:, :2]
    return torch.einsum("td,tkde->te", x, layer.stacked[chosen]), chosen


def one_more_than_used(layer, x):
    values, chosen = layer.gate(x).topk(3, dim=1)
    gates = torch.zeros(len(x), 6).scatter(1, chosen[:, :2], values[:, :2].softmax(1))
    return torch.einsum("te,ted->td", gates, torch.stack([expert(x) for expert in layer.experts], 1)), chosen[:, :2]


def two_argmaxes(layer, x):
    logits = layer.gate(x)
    first = logits.argmax(-1)
    second = logits.masked_fill(F.one_hot(first, 6).bool(), -1e9).argmax(-1)
    mask = (F.one_hot(first, 6) + F.one_hot(second, 6)).bool()
    output = torch.zeros_like(x)
    for index, expert in enumerate(layer.experts):
        output[mask[:, index]] += expert(x[mask[:, index]])
    return output, torch.stack([first, second])


def in_python(layer, x):
    chosen = layer.gate(x).argmax(-1)
    return torch.stack([layer.experts[index](token) for index, token in zip(chosen.tolist(), x)]), chosen


ROUTERS = [dense_top_2, dispatched_top_2, max_with_masks, one_hot_einsum, gathered_weights, gathered_outputs]


@pytest.mark.parametrize("route", [*ROUTERS, sorted_and_cut, one_more_than_used, two_argmaxes, in_python])
def test_each_way_to_write_it(folder, route):
    model, x = nn.Sequential(nn.Linear(16, 16), Experts(route)), torch.randn(4, 10, 16)
    logged, expected = record(folder, model, lambda: model(x)), model[1].figures(model[0](x))
    assert logged.names("router_load") == {"1"} and not logged.names("attention_entropy")
    assert expected["router_idle_experts"] >= 1 / 6
    check(logged, "1", expected)
    histogram = logged["router_load/1"][0]
    assert [histogram.min, *histogram.bucket_limit] == [-0.5, 0.5, 1.5, 2.5, 3.5, 4.5, 5.5]


def test_a_sigmoid_gate_has_the_entropy_of_its_normalised_scores(folder):
    def route(layer, x):
        chosen = (layer.gate(x).sigmoid() + torch.linspace(-0.2, 0.2, 6)).topk(2).indices
        return torch.einsum("td,tkde->te", x, layer.stacked[chosen]), chosen

    model, x = Experts(route), torch.randn(40, 16)
    expected = routing_figures(F.normalize(model.gate(x).sigmoid(), p=1), route(model, x)[1])
    check(record(folder, model, lambda: model(x)), "model", expected)


def test_counts_add_up_over_micro_batches_before_a_share_is_taken(folder):
    model, x = Experts(max_with_masks), torch.randn(300, 16)
    logged = record(folder, model, lambda: sum(model(token).sum() for token in x.split(1)))
    check(logged, "model", model.figures(x))
    assert logged["router_max_load/model"][0] < 0.5


def sampling(model, features, logits, labels):
    values, candidates = logits.topk(3)
    drawn = candidates.gather(1, torch.multinomial(values.softmax(-1), 1))[:, 0]
    return model.body(model.table(drawn) * features)


def greedy(model, features, logits, labels):
    return model.body(F.one_hot(logits.argmax(-1), 10).float() @ model.table.weight) * features


def accuracy(model, features, logits, labels):
    top = logits.topk(3).indices.eq(labels[:, None]).any(1).float()
    wrong = logits.argmax(-1) != labels
    return model.body(features[wrong]).sum() + (top[:, None] * torch.ones(12, 1)).mean() + logits.max(1)[1].tolist()[0]


def hard_negatives(model, features, logits, labels):
    nearest = (features @ features.T).topk(3).indices
    classes = logits.scatter(1, labels[:, None], -1e9).topk(3).indices
    among_classes = logits.gather(1, classes).sum() + (model.table.weight[classes] * features[:, None]).sum()
    return model.body(features[nearest]).sum() + among_classes


def sparse_code(model, features, logits, labels):
    values, kept = features.topk(4)
    return model.body(torch.zeros_like(features).scatter(1, kept, values)) * features.max(-1, keepdim=True).values


@pytest.mark.parametrize("use", [sampling, greedy, accuracy, hard_negatives, sparse_code])
def test_what_only_looks_like_a_router(folder, use):
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head, self.table = nn.Linear(16, 16), nn.Linear(16, 10), nn.Embedding(10, 16)

        def forward(self, x):
            features = self.body(x)
            return use(self, features, self.head(features), torch.arange(12) % 10)

    model = Classifier()
    assert not record(folder, model, lambda: model(torch.randn(12, 16))).names("router_load")
