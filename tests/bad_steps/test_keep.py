"""`keep_bad_steps` and `hooklog.replay` in a plain loop."""

import collections
import contextlib
import dataclasses
import enum
import json
import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from planted import BAD, STEP, Job, batch_of, kinds, network, same, with_huge_inputs, with_nans
from support import has_hooks, sgd, warns_once
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import hooklog
from hooklog import cli

KEEP = {"keep_bad_steps": True}


def by_hand(output, targets):
    return (output - functional.one_hot(targets, 3)).square().mean()


def load(kept):
    return torch.load(kept.path, weights_only=True)


def test_a_spike_keeps_its_batch_and_ranks_it(folder, device):
    job = Job(device)
    run = job.watched(folder, {STEP: with_huge_inputs}, **KEEP)
    (kept,) = run.bad_steps
    inputs, targets = batch_of(STEP, with_huge_inputs)
    losses = functional.cross_entropy(job.outputs[STEP][0].cpu(), targets, reduction="none")
    assert (kept.step, kept.kind) == (STEP, "loss_spike")
    assert kept.examples == losses.argsort(descending=True)[:8].tolist() and sorted(kept.examples[:4]) == BAD
    (saved,) = load(kept)["micro_batches"]
    assert same(saved["args"], (inputs,)) and same(saved["targets"], [targets]) and saved["args"][0].is_cpu
    assert saved["losses"] == pytest.approx(losses, rel=1e-5)
    assert kinds(run.findings) == [("loss_spike", "loss", STEP)]
    assert f"Examples {', '.join(map(str, kept.examples[:4]))} (of 16) are the worst" in run.findings[0].message
    assert same(hooklog.replay(job.model_before(STEP), kept), job.outputs[STEP][0])


def test_a_hand_written_loss_is_ranked_by_the_gradient(folder, device):
    job = Job(device, loss=by_hand)
    (kept,) = job.watched(folder, {STEP: with_huge_inputs}, **KEEP).bad_steps
    errors = job.outputs[STEP][0].cpu() - functional.one_hot(batch_of(STEP)[1], 3)
    assert kept.examples == errors.norm(dim=1).argsort(descending=True)[:8].tolist()
    assert "output gradient" in kept.message and load(kept)["micro_batches"][0]["losses"] is None


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("every", [STEP, 50])
def test_a_nan_names_the_examples_that_hold_it_once(folder, device, norm, every):
    run = Job(device, lambda: network(norm)).watched(folder, {STEP: with_nans}, every=every, **KEEP)
    assert [(one.step, one.kind, one.examples) for one in run.bad_steps] == [(STEP, "nonfinite", BAD)]
    (found,) = [one for one in run.findings if one.kind == "nonfinite"]
    assert (found.layer, found.step) == ("input", STEP) and found.message.count("Examples 3, 5, 10, 12") == 1


def test_a_nan_in_the_loss_names_the_examples_that_give_it(folder, device):
    def spoil(inputs, targets):
        targets[BAD] = 3

    job = Job(device, loss=lambda output, targets: (output.square().sum(1) / (3 - targets)).mean())
    run = job.watched(folder, {STEP: spoil}, **KEEP)
    assert [one.examples for one in run.bad_steps] == [BAD]
    assert kinds(run.findings) == [("nonfinite", "loss", STEP)] and "3, 5, 10, 12" in run.findings[0].message


def test_places_count_on_through_micro_batches_under_a_scaler_and_autocast(folder, device):
    options = {"parts": 4, "scale": 256.0, "autocast": torch.bfloat16}
    job, plain = Job(device, **options), Job(device, **options).run({STEP: with_huge_inputs})
    torch.manual_seed(0), network()
    (kept,) = job.watched(folder, {STEP: with_huge_inputs}, **KEEP).bad_steps
    assert same(job.model.state_dict(), plain.model.state_dict()) and not has_hooks(job.model)
    saved, model = load(kept)["micro_batches"], job.model_before(STEP)
    assert sorted(kept.examples[:4]) == BAD and [one["first_example"] for one in saved] == [0, 4, 8, 12]
    assert same(torch.cat([one["args"][0] for one in saved]), batch_of(STEP, with_huge_inputs)[0])
    assert same([hooklog.replay(model, kept, at) for at in range(4)], job.outputs[STEP])
    assert same(hooklog.replay(model, kept.path), job.outputs[STEP][kept.examples[0] // 4])


def test_a_healthy_run_and_a_scalers_overflow_keep_nothing(folder, device):
    job = Job(device, scale=2.0**127, autocast=torch.float16)
    assert job.watched(folder, {}, stop_on_bad_step=False, **KEEP).bad_steps == []
    assert job.scaler.get_scale() < 2.0**100 and not Path(folder, "bad_steps").exists()


def test_a_leap_that_proves_to_be_a_new_task_is_no_spike(folder):
    model = nn.Linear(1, 1)
    optimizer = sgd(model, 0.0)
    with hooklog.watch(model, folder, diagnose={"ignore": ["stalled", "no_gradient"]}, **KEEP):
        for loss in [0.1, 0.3, 0.9, 0.2] * 10 + [80.0] * 30:
            (model(torch.ones(2, 1)).sum() * 0 + loss).backward()
            optimizer.step(), optimizer.zero_grad()
    assert hooklog.read(folder).bad_steps == []


def test_only_the_first_few_are_written(folder):
    steps = range(STEP, STEP + 21, 3)
    with warns_once("first 5 bad steps"):
        run = Job(scale=8.0).watched(folder, dict.fromkeys(steps, with_nans), STEP + 24, **KEEP)
    assert [one.step for one in run.bad_steps] == list(steps[:5]) and len(
        list(Path(folder, "bad_steps").iterdir())
    ) == 5


def test_two_spikes_close_together_are_both_kept(folder):
    run = Job().watched(folder, {STEP: with_huge_inputs, STEP + 3: with_huge_inputs}, **KEEP)
    assert [one.step for one in run.bad_steps] == [STEP, STEP + 3]
    assert run.findings[0].message.endswith(f"Later spikes: 1, at step {STEP + 3}.")


@pytest.mark.parametrize("option", ["keep_bad_steps", "stop_on_bad_step"])
def test_spikes_in_a_slow_descent_do_not_hide_one_another(folder, option):
    """The second is too slight to count. The descent is no noise, though it stays within the noise's own range."""
    losses = [4.9] + [0.8 - step / 1000 + 0.04 * math.sin(step) for step in range(1, 400)]
    losses[300], losses[312], losses[350] = 1.05, 0.9, 1.0
    model = nn.Linear(1, 1)
    optimizer = sgd(model, 0.0)
    with hooklog.watch(model, folder, start=400, **{option: True}):
        for loss in losses:
            (model(torch.ones(2, 1)).sum() * 0 + loss).backward()
            with contextlib.suppress(hooklog.BadStepError):
                optimizer.step()
    assert [one.step for one in hooklog.read(folder).bad_steps] == [300, 350]


def test_a_spike_at_the_last_step_is_kept(folder, device):
    run = Job(device).watched(folder, {STEP: with_huge_inputs}, STEP + 1, **KEEP)
    assert [one.step for one in run.bad_steps] == [STEP] and run.findings[0].message.count("are the worst") == 1


def test_a_batch_that_is_too_large_gives_one_warning(folder, monkeypatch):
    monkeypatch.setattr("hooklog.bad_steps.forwards.MAX_STEP_BYTES", 100)
    with warns_once("is not kept"):
        run = Job().watched(folder, {STEP: with_nans}, **KEEP)
    assert run.bad_steps == [] and [one.kind for one in run.findings] == ["nonfinite"]


@pytest.mark.parametrize("backwards", [1, 200])
@pytest.mark.parametrize("bound", [1024, 100])
def test_a_step_of_many_calls(folder, monkeypatch, backwards, bound):
    """As in a policy's episode, where each call has one example."""
    monkeypatch.setattr("hooklog.bad_steps.forwards.MAX_BATCHES", bound)
    model, inputs = nn.Linear(2, 1), torch.ones(200, 1, 2)
    inputs[[7, 150]] = math.nan
    with (
        warns_once("is not kept") if bound < 200 else contextlib.nullcontext(),
        hooklog.watch(model, folder, start=1, **KEEP),
    ):
        for part in inputs.chunk(backwards):
            sum(map(model, part)).sum().backward()
        sgd(model).step()
    (kept,) = hooklog.read(folder).bad_steps
    assert len(load(kept)["micro_batches"]) == min(bound, 200) and (bound < 200 or kept.examples == [7, 150])


def test_the_extra_passes_of_check_are_no_part_of_a_batch(folder):
    job = Job()
    (kept,) = job.watched(folder, {1: with_nans}, 3, check=True, stop_on_bad_step=True).bad_steps
    assert (kept.step, kept.examples, len(load(kept)["micro_batches"])) == (1, BAD, 1)


def test_a_device_that_lags_far_costs_the_batch_and_no_wait(folder, stand_in):
    job = Job("cuda")
    with warns_once("had given way"), hooklog.watch(job.model, folder, **KEEP), stand_in.lagging(60):
        job.run({3: with_nans}, 20)
    assert hooklog.read(folder).bad_steps == []


def test_a_pass_that_the_loop_throws_away_is_no_bad_step(folder, device):
    job = Job(device)
    with hooklog.watch(job.model, folder, strict=True, **KEEP):
        for step in range(6):
            job.model(batch_of(step, with_nans)[0].to(device)).sum().backward()
            job.optimizer.zero_grad(set_to_none=step % 2)
            job.model(batch_of(step, with_nans)[0].to(device))
            job.step(step, with_nans if step == 4 else None)
    (kept,) = hooklog.read(folder).bad_steps
    assert (kept.step, kept.examples, len(load(kept)["micro_batches"])) == (4, BAD, 1)


def test_a_loop_that_updates_by_hand(folder):
    model = network()
    with hooklog.watch(model, folder, manual_step=True, strict=True, **KEEP) as watcher:
        for step in range(4):
            model.zero_grad()
            model(batch_of(step, with_nans if step == 2 else None)[0]).sum().backward()
            watcher.step()
    assert [(one.step, one.examples) for one in hooklog.read(folder).bad_steps] == [(2, BAD)]


# Replaying.


def test_replay_leaves_no_trace_and_is_captured(folder, device):
    job = Job(device, lambda: network(norm=True), scale=8.0)
    with hooklog.watch(job.model, folder, every=1, strict=True, diagnose=False, **KEEP) as watcher:
        job.run({3: with_nans}, 4)
        watcher.flush()
        job.model.load_state_dict(job.before[3][0])
        job.model.eval()
        states = torch.get_rng_state(), random.getstate()
        with watcher.capture("bad"):
            output = hooklog.replay(job.model, hooklog.read(folder).bad_steps[0])
        assert same(output, job.outputs[3][0]) and same(job.model.state_dict(), job.before[3][0])
        assert same(states[0], torch.get_rng_state()) and states[1] == random.getstate() and not job.model[3].training
        job.model.train()
        job.step(4)
    run = hooklog.read(folder)
    assert run.scalars("bad_activation_nonfinite/0") == {4: 4 * 16} and "bad_activation_nonfinite/4" in run.tags
    assert [step for step, count in run.scalars("activation_nonfinite/0").items() if count] == [3]


Pair = collections.namedtuple("Pair", "left right")
Mode = enum.Enum("Mode", "SUM MEAN")


@dataclasses.dataclass(frozen=True)
class Graph:
    features: torch.Tensor
    adjacency: torch.Tensor


class Choosy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 3)

    def forward(self, graph, pair, *, table, mode, weights):
        assert pair.left is pair.right and type(table) is collections.OrderedDict and mode is Mode.SUM
        hidden = graph.adjacency @ self.layer(graph.features + pair.left + table["shift"])
        return {"out": hidden * float(weights.sum()) * random.random() * np.random.rand()}


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_arguments_of_many_kinds_open_safely_and_replay(folder):
    model, zeros = Choosy(), torch.zeros(16, 6)
    graph = Graph(batch_of(0, with_nans)[0], torch.eye(16).to_sparse())
    named = {"table": collections.OrderedDict(shift=zeros + 1), "mode": Mode.SUM, "weights": np.ones(2)}
    with hooklog.watch(model, folder, strict=True, **KEEP):
        output = model(graph, Pair(zeros, zeros), **named)
        output["out"].sum().backward()
        sgd(model, 0.0).step()
    (kept,) = hooklog.read(folder).bad_steps
    torch.manual_seed(0)
    assert kept.examples == BAD and same(hooklog.replay(Choosy(), load(kept)), output)


def test_replay_says_what_it_cannot_do(folder, tmp_path):
    class Takes(nn.Linear):
        def forward(self, inputs, then):
            return then(super().forward(inputs))

    model = Takes(6, 3)
    with hooklog.watch(model, folder, **KEEP):
        model(batch_of(0, with_nans)[0], torch.tanh).sum().backward()
        sgd(model).step()
    (kept,) = hooklog.read(folder).bad_steps
    with pytest.raises(hooklog.RunError, match="could not be saved"):
        hooklog.replay(model, kept)
    with pytest.raises(hooklog.ConfigError, match="from 0 to 0"):
        hooklog.replay(model, kept, micro_batch=1)
    torch.save({"weight": 1}, tmp_path / "other.pt")
    for path, message in (("other.pt", "no bad step"), ("absent.pt", "Cannot read")):
        with pytest.raises(hooklog.RunError, match=message):
            hooklog.replay(model, tmp_path / path)


class Parts(nn.Module):
    """The loop calls its parts, and the first is frozen."""

    def __init__(self):
        super().__init__()
        self.trunk, self.neck, self.head = nn.Linear(6, 6).requires_grad_(False), network(), nn.Linear(3, 3)

    def predict(self, inputs):
        with torch.no_grad():
            features = self.trunk(inputs)
        return self.head(self.neck(features).tanh())


@pytest.mark.parametrize("way", ["parts", "reentrant", "non-reentrant"])
def test_other_ways_to_call_a_model(folder, way):
    job = Job(model=Parts if way == "parts" else None)
    job.forward = lambda x: checkpoint(job.model, x.clone().requires_grad_(), use_reentrant=way == "reentrant")
    job.forward = job.model.predict if way == "parts" else job.forward
    (kept,) = job.watched(folder, {3: with_nans}, 5, diagnose=False, **KEEP).bad_steps
    assert kept.examples == BAD and len(load(kept)["micro_batches"]) == 1
    assert same(hooklog.replay(job.model_before(3), kept), job.outputs[3][0])


class Words(nn.Module):
    def __init__(self, sequences_first, returns):
        super().__init__()
        self.embed, self.head, self.returns = nn.Embedding(8, 16), nn.Linear(16, 8), returns
        self.recurrent = nn.GRU(16, 16, batch_first=not sequences_first)

    def forward(self, tokens, targets):
        logits = self.head(self.recurrent(self.embed(tokens))[0])
        if self.returns == "hand-written loss":
            return -logits.log_softmax(-1).gather(-1, targets[..., None]).mean()
        loss = functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
        return loss if self.returns == "loss" else (logits, loss)


@pytest.mark.parametrize(
    ("sequences_first", "returns", "backend"),
    [(True, "both", None), (False, "loss", None), (False, "hand-written loss", None), (False, "both", "aot_eager")],
)
def test_a_language_model_that_makes_its_own_loss(folder, sequences_first, returns, backend):
    model = Words(sequences_first, returns)
    if backend:
        model.recurrent = nn.Sequential()
        model.recurrent.forward = lambda hidden: (hidden,)
    forward, optimizer = (
        torch.compile(model, backend=backend) if backend else model,
        torch.optim.Adam(model.parameters(), 0.03),
    )
    with hooklog.watch(model, folder, strict=True, **KEEP):
        for step in range(STEP + 12):
            tokens = torch.randint(8, (16, 5))
            targets = tokens ^ torch.randint(2, tokens.shape)
            targets[BAD] ^= 4 * (step == STEP + 9)
            output = forward(*((one.T.contiguous() if sequences_first else one) for one in (tokens, targets)))
            (output[1] if returns == "both" else output).backward()
            optimizer.step(), optimizer.zero_grad()
    (kept,) = hooklog.read(folder).bad_steps
    assert kept.step == STEP + 9 and sorted(kept.examples[:4]) == BAD
    assert len(load(kept)["micro_batches"][0]["targets"]) == 1


@pytest.mark.parametrize("way", ["model", "in place", "function"])
def test_under_torch_compile(folder, way):
    def compiled(job):
        torch.compiler.reset()
        if way == "in place":
            job.model.compile(backend="aot_eager")
        else:
            inner = job.model if way == "model" else lambda x: job.model(x) * 1
            job.forward = torch.compile(inner, backend="aot_eager", fullgraph=True)
        return job

    plain = compiled(Job(parts=2)).run({STEP: with_huge_inputs})
    job = compiled(Job(parts=2))
    (kept,) = job.watched(folder, {STEP: with_huge_inputs}, **KEEP).bad_steps
    assert same(job.model.state_dict(), plain.model.state_dict()) and sorted(kept.examples[:4]) == BAD
    assert same([hooklog.replay(job.model_before(STEP), kept, at) for at in range(2)], job.outputs[STEP])


# Reading.


def test_the_report_shows_them_in_a_folder_that_has_moved(folder, tmp_path, capsys):
    Job().watched(folder, {STEP: with_nans}, prefix="gen", **KEEP)
    moved = shutil.move(folder, tmp_path / "moved")
    (kept,) = hooklog.read(moved).bad_steps
    assert kept.path == f"{moved}/bad_steps/gen.step-{STEP}.pt" and math.isnan(load(kept)["loss"])
    cli.main(["report", str(moved), "--step", str(STEP)])
    assert "Worst first: 3, 5, 10, 12." in capsys.readouterr().out
    cli.main(["report", str(moved)])
    assert f"--step {STEP} shows the worst examples" in capsys.readouterr().out
    cli.main(["report", str(moved), "--json", "--step", str(STEP)])
    assert json.loads(capsys.readouterr().out)["bad_steps"] == [dataclasses.asdict(kept)]


def test_a_resumed_run_forgets_the_bad_steps_that_it_goes_over(folder):
    Job(scale=8.0).watched(folder, {2: with_nans, 7: with_nans}, 10, every=1, **KEEP)
    assert [one.step for one in Job().watched(folder, {}, 5, step=5, every=1, **KEEP).bad_steps] == [2]


def test_a_run_on_a_store(tmp_path):
    job, url = Job(), f"memory://{tmp_path.name}/run"
    (kept,) = job.watched(url, {2: with_nans}, 4, **KEEP).bad_steps
    assert same(hooklog.replay(job.model_before(2), kept), job.outputs[2][0])
