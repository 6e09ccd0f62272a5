"""What the model and its losses are given: the statistics that are kept, and whose calls they are of."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from planting import Training
from scripted import table
from support import mlp, on_each_device, sgd
from torch import nn
from torch.nn import functional as F
from torch.nn.functional import cross_entropy

import hooklog


def rows_of(folder, model, step, **options):
    optimizer = sgd(model)
    with hooklog.watch(model, folder, strict=True, **options):
        step().backward()
        optimizer.step()
    return {(row["of"], row["name"]): row for row in hooklog.read(folder).batch}


def figures(tensor):
    values = tensor.detach().cpu().double().numpy()
    found = {"min": values.min(), "max": values.max(), "mean": values.mean(), "std": values.std()}
    return {name: pytest.approx(value, rel=1e-4, abs=1e-6) for name, value in found.items()}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 5)

    def forward(self, ids, *, extra, mask):
        return self.head(self.embed(ids) + extra["noise"]) * mask[..., None]


@on_each_device
def test_the_statistics_are_those_of_the_arguments(folder):
    model, ids, noise = Tagger(), torch.randint(20, (6, 7)), torch.randn(6, 7, 8)
    targets = torch.randint(5, (6, 7)).masked_fill(ids < 5, -1)

    def step():
        return cross_entropy(model(ids, extra={"noise": noise}, mask=ids > 0).mT, targets, ignore_index=-1)

    rows = rows_of(folder, model, step)
    counted = targets[targets != -1]
    counts = np.bincount(counted.cpu())
    assert rows["model", "0"].items() >= ({"shape": [6, 7], "dtype": "int64"} | figures(ids)).items()
    assert rows["model", "extra.noise"].items() >= figures(noise).items()
    assert rows["model", "mask"]["dtype"] == "bool" and rows["cross_entropy", "input"]["shape"] == [6, 5, 7]
    shares = {"ignored": 1 - len(counted) / 42, "commonest_share": counts.max() / len(counted)}
    shares = {name: pytest.approx(share) for name, share in shares.items()}
    expected = figures(counted) | shares | {"commonest": counts.argmax(), "classes": 5}
    assert rows["cross_entropy", "target"].items() >= expected.items()


def test_shares_of_very_many_targets_are_estimated_and_no_range_is_given_from_a_part(folder):
    model, images = nn.Conv2d(1, 2, 1), torch.randn(5, 1, 256, 256)
    targets = (images[:, 0] > 1).long().masked_fill(images[:, 0] < -1, 255)
    rows = rows_of(folder, model, lambda: cross_entropy(model(images), targets, ignore_index=255))
    assert rows["cross_entropy", "target"]["ignored"] == pytest.approx((targets == 255).float().mean().item(), abs=0.02)
    assert "max" not in rows["cross_entropy", "target"] and "max" not in rows["cross_entropy", "input"]


def test_only_the_losses_that_the_model_is_trained_on_count(folder):
    model, other, x = mlp(6, 4), mlp(6, 4), torch.randn(8, 6)

    def step():
        F.l1_loss(model(x[:3]), x[:3, :4])  # validation, with gradients left on
        F.huber_loss(other(x), x[:, :4]).backward()
        return F.mse_loss(model(x), x[:, :4])

    rows = rows_of(folder, model, step)
    assert {owner for owner, _ in rows} == {"model", "mse_loss"} and rows["model", "0"]["shape"] == [8, 6]


@pytest.mark.parametrize(("every", "last"), [(1, 19), (10, 20)])
def test_the_batch_is_read_less_often_where_samples_are_dense(folder, every, last):
    training = Training(folder, every=every).until(21)
    training.watcher.close()
    assert {row["step"] for row in hooklog.read(folder).batch} == {last}


def test_nothing_is_read_with_diagnose_off(folder):
    model, x = mlp(6, 4), torch.randn(8, 6)
    assert not rows_of(folder, model, lambda: F.mse_loss(model(x), x[:, :4]), diagnose=False)


LABELS, SHARES = torch.arange(8) % 4, torch.rand(8, 4)
SIGNS = SHARES.round() * 2 - 1


@table(
    ("module", "call"),
    {
        "mse_loss": (nn.MSELoss(), lambda z: (z, SHARES)),
        "l1_loss": (nn.L1Loss(), lambda z: (z, SHARES)),
        "smooth_l1_loss": (nn.SmoothL1Loss(), lambda z: (z, SHARES)),
        "huber_loss": (nn.HuberLoss(), lambda z: (z, SHARES)),
        "gaussian_nll_loss": (nn.GaussianNLLLoss(), lambda z: (z, SHARES, SHARES + 1)),
        "binary_cross_entropy": (nn.BCELoss(), lambda z: (z.sigmoid(), SHARES)),
        "multi_margin_loss": (nn.MultiMarginLoss(), lambda z: (z, LABELS)),
        "multilabel_margin_loss": (nn.MultiLabelMarginLoss(), lambda z: (z, LABELS.repeat(4, 1).T)),
        "triplet_margin_loss": (nn.TripletMarginLoss(), lambda z: (z, SHARES, SIGNS)),
    },
)
def test_losses_with_no_domain_to_check_are_seen_too(folder, request, module, call):
    model = mlp(6, 4)
    rows = rows_of(folder, model, lambda: module(*call(model(torch.randn(8, 6)))))
    assert rows[request.node.callspec.id, "input"]["shape"] == [8, 4]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("loss", [nn.MSELoss(), nn.MultiLabelSoftMarginLoss()], ids=["mse", "multilabel"])
def test_a_loss_can_be_scripted_and_compiled_during_a_sample(folder, loss):
    model, x = mlp(6, 4), torch.randn(8, 6)
    expected = loss(model(x), SHARES).item()

    def step():
        compiled = torch.compile(loss, backend="eager", fullgraph=True)
        losses = torch.stack([torch.jit.script(loss)(model(x), SHARES), compiled(model(x), SHARES)])
        assert losses.tolist() == pytest.approx([expected] * 2)
        return losses.sum()

    assert ("model", "0") in rows_of(folder, model, step)


def test_a_ragged_output_has_no_batch_size(folder):
    model = mlp(8, 8, 1)
    optimizer = sgd(model)
    with hooklog.watch(model, folder, every=1, strict=True) as watcher:
        for _ in range(3):
            x = torch.nested.nested_tensor([torch.randn(length, 8) for length in (3, 5, 2)], layout=torch.jagged)
            optimizer.zero_grad()
            model(x).values().square().mean().backward()
            optimizer.step()
    assert not watcher.findings and len(hooklog.read(folder).steps) == 3


def test_another_threads_losses_do_not_push_out_the_models_own(folder):
    model, other = nn.Linear(4, 3), nn.Linear(4, 1)

    def step():
        loss = cross_entropy(model(torch.randn(6, 4)), torch.arange(6) % 3)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: [F.mse_loss(other(torch.ones(4)), torch.ones(1)) for _ in range(20)]).result()
        return loss

    assert {of for of, _ in rows_of(folder, model, step)} == {"model", "cross_entropy"}
