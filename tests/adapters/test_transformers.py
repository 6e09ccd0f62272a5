"""The transformers Trainer and accelerate, through the callback and through `watch`."""

import math
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from support import Logged, cpu_only, has_hooks, sgd, unit, warns_once, x

import hooklog
from hooklog.transformers import HookLogCallback

TOKENS = torch.randint(50, (48, 8), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def trainer_for(*callbacks, device="cpu", gpus=1, **options):
    torch.manual_seed(0)
    model = hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    )
    defaults = {
        "max_steps": 6,
        "logging_steps": 2,
        "report_to": "tensorboard",
        "save_strategy": "no",
        "max_grad_norm": 0.01,
    }
    arguments = hf.TrainingArguments(
        "out",
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        use_cpu=device == "cpu",
        disable_tqdm=True,
        **{**defaults, **options},
    )
    arguments._n_gpu = min(arguments.n_gpu, gpus)  # left alone, the Trainer takes all that it sees
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    return hf.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:3], callbacks=list(callbacks))


@pytest.fixture
def make_trainer(device):
    return partial(trainer_for, device=device)


@pytest.mark.parametrize("bf16", [False, True])
def test_the_callback_shares_the_trainers_file_and_axis(make_trainer, bf16):
    callback = HookLogCallback(strict=True)
    trainer = make_trainer(callback, bf16=bf16, eval_strategy="steps", eval_steps=1)
    trainer.train()
    logged = Logged(callback.watcher.log_dir)
    assert logged.steps() == [1, 2, 4, 6] and not has_hooks(trainer.model.transformer)
    assert not any("hooklog" in file.name for file in logged.files)
    assert {step: logged["overview/grad_norm"][step] for step in (2, 4, 6)} == pytest.approx(
        logged["train/grad_norm"], rel=1e-4
    )
    assert {histogram.num for histogram in logged["activations/lm_head"].values()} == {8 * 8 * 50}


def test_resuming_goes_on_in_the_same_folder(make_trainer):
    options = {"report_to": "none", "save_strategy": "steps", "save_steps": 3}
    first, second = HookLogCallback(), HookLogCallback()
    make_trainer(first, max_steps=3, **options).train()
    make_trainer(second, **options).train(resume_from_checkpoint=True)
    assert first.watcher.log_dir == second.watcher.log_dir and Path(first.watcher.log_dir).parent == Path("out/runs")
    assert hooklog.read("out").steps == [1, 2, 4, 6]


def test_training_again_into_the_same_folder_warns(make_trainer, monkeypatch, folder):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", folder)
    trainer = make_trainer(HookLogCallback(), max_steps=2)
    trainer.train()
    with warns_once("starts from 1"):
        trainer.train()


def test_training_again_with_no_folder_given_keeps_both_runs(make_trainer):
    callback, folders = HookLogCallback(), []
    trainer = make_trainer(callback, max_steps=2, report_to="none")
    for _ in range(2):
        trainer.train()
        folders.append(callback.watcher.log_dir)
    assert folders[0] != folders[1] and [hooklog.read(folder).steps for folder in folders] == [[1, 2], [1, 2]]


def test_watch_under_the_trainer(make_trainer, folder):
    trainer = make_trainer(logging_steps=1, report_to="none", bf16=True, eval_strategy="steps", eval_steps=1)
    with hooklog.watch(trainer.model, folder, every=1, strict=True):
        trainer.train()
    norms = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
    logged = Logged(folder)
    assert list(logged["overview/grad_norm"].values()) == pytest.approx(norms, rel=1e-4) and len(norms) == 6
    assert {histogram.num for histogram in logged["activations/lm_head"].values()} == {8 * 8 * 50}


@pytest.mark.parametrize("given", [False, True])
def test_watch_under_accelerate_with_a_scaler(device, folder, given):
    GradientState._reset_state()  # an earlier Trainer's loader, at its end, would make each batch an update
    accelerator = Accelerator(cpu=device == "cpu", gradient_accumulation_steps=2)
    accelerator.scaler = torch.amp.GradScaler(device)  # what mixed_precision="fp16" sets up on a GPU
    model = unit()
    model, optimizer = accelerator.prepare(model, sgd(model))
    with hooklog.watch(model, folder, every=1, optimizer=optimizer if given else None, strict=True, diagnose=False):
        for value in (1, 3, 1e36, 1, 5, 7):
            with accelerator.accumulate(model):
                accelerator.backward(model(x(value).to(device)).sum())
                optimizer.step()
                optimizer.zero_grad()
    logged = Logged(folder)
    assert logged["grad_norm/weight"] == {0: 2, 2: 6} and logged["overview/overflow_steps"] == {1: 1, 2: 1}
    assert logged["grad_output_norm/model"][2] == pytest.approx(math.sqrt(0.5))


@pytest.mark.slow
@pytest.mark.parametrize("content", [b'{"version": 1, "st', b"[1]", b"\xff\xfe\x00", b'{"version": 1}'])
@cpu_only("no tensor is involved")
def test_a_damaged_state_file_warns_and_training_resumes(make_trainer, folder, content):
    options = {"report_to": "none", "save_strategy": "steps", "save_steps": 3}
    make_trainer(HookLogCallback(log_dir=folder), max_steps=3, **options).train()
    Path("out/checkpoint-3/hooklog_state.json").write_bytes(content)
    with pytest.raises(hooklog.HookLogError, match=r"hooklog_state\.json"):
        make_trainer(HookLogCallback(log_dir=folder, strict=True), **options).train(resume_from_checkpoint=True)
    with warns_once("hooklog_state.json"):
        make_trainer(HookLogCallback(log_dir=folder), **options).train(resume_from_checkpoint=True)
    assert hooklog.read(folder).steps == [1, 2, 4, 6]


def test_log_dir_wins_over_the_trainers_writer(make_trainer, folder):
    make_trainer(HookLogCallback(log_dir=Path(folder)), max_steps=2).train()
    (own,) = Path("out/runs").iterdir()
    assert Logged(folder).steps() == [1, 2] and "train/loss" in Logged(own) and not Logged(own).steps()


@pytest.mark.filterwarnings("ignore:.*worker processes")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernels", "precision"), [("torch", "bf16"), ("torch", "fp16"), ("triton", "bf16")], indirect=["kernels"]
)
def test_with_loader_workers_the_weights_are_those_of_an_unwatched_run(cuda, make_trainer, kernels, folder, precision):
    options = {precision: True, "dataloader_num_workers": 2, "max_steps": 4, "report_to": "none"}
    weights = []
    for callbacks in ([HookLogCallback(log_dir=folder, strict=True)], []):
        (trainer := make_trainer(*callbacks, **options)).train()
        weights.append(trainer.model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    logged = Logged(folder)
    assert logged.steps()[0] == 1 and {2, 4} <= set(logged.steps()) and list(logged["overview/loss"]) == [1, 2, 3, 4]


@pytest.mark.filterwarnings("ignore:Was asked to gather")
def test_on_two_gpus_the_figures_cover_both_replicas(two_gpus, make_trainer, folder):
    trainer = make_trainer(
        callback := HookLogCallback(log_dir=folder, strict=True), gpus=2, max_steps=2, report_to="none"
    )
    trainer.train()
    logged, (norm,) = (
        Logged(folder),
        [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry],
    )
    assert logged["overview/grad_norm"][2] == pytest.approx(norm, rel=1e-4) and not callback.watcher.findings
    assert {step: histogram.num for step, histogram in logged["activations/lm_head"].items()} == {1: 6400, 2: 6400}
