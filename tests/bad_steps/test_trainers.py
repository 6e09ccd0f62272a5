"""Both options under both Trainers, and under `hooklog run`."""

from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from planted import BAD, STEP, batch_of, kinds, network, same, with_nans
from support import python_path, run_python
from torch import nn
from torch.nn import functional

import hooklog
from hooklog import lightning

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "devices": 1}
pytestmark = pytest.mark.filterwarnings("ignore:.*does not have many workers", "ignore:GPU available")


@pytest.fixture
def may_wait(waits):
    yield
    waits[:] = [line for line in waits if "race" in line]


class Module(pl.LightningModule):
    """It has no `forward`, and calls its parts."""

    def __init__(self):
        super().__init__()
        self.body, self.head, self.criterion = network(norm=True), nn.Linear(3, 3), nn.CrossEntropyLoss()

    def training_step(self, batch, _):
        return self.criterion(self.head(self.body(batch[0])), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def fit(callbacks, batches, device, compiles=False, **options):
    torch.manual_seed(0)
    module = Module()
    trainer = pl.Trainer(callbacks=callbacks, accelerator=device, accumulate_grad_batches=2, **QUIET, **options)
    trainer.fit(torch.compile(module, backend="aot_eager") if compiles else module, iter(batches))
    return module, trainer


def halves(spoil):
    """Ten steps of two micro-batches."""
    steps = (batch_of(step, spoil if step == 4 else None) for step in range(10))
    return [half for inputs, targets in steps for half in zip(inputs.chunk(2), targets.chunk(2))]


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.filterwarnings("ignore:You passed `Trainer")
def test_lightning_ends_cleanly_with_good_weights(folder, device, precision, may_wait):
    callback = lightning.HookLogCallback(log_dir=folder, stop_on_bad_step=True, strict=True)
    module, trainer = fit([callback], halves(with_nans), device, max_steps=10, precision=precision)
    good, _ = fit([], halves(None), device, max_steps=4, precision=precision, enable_checkpointing=False)
    assert (callback.stopped_by.step, callback.stopped_by.examples, trainer.state.finished) == (4, BAD, True)
    assert same(module.state_dict(), good.state_dict()) and "optimizer_step" not in vars(trainer.strategy)
    assert same(torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"], good.state_dict())
    assert kinds(hooklog.read(folder).findings) == [("nonfinite", "input", 4)]


@pytest.mark.parametrize("compiles", [False, True])
def test_lightning_keeps_a_batch(folder, compiles):
    callback = lightning.HookLogCallback(log_dir=folder, keep_bad_steps=True, strict=True)
    fit([callback], halves(with_nans), "cpu", compiles, max_steps=7, enable_checkpointing=False)
    (kept,) = hooklog.read(folder).bad_steps
    assert (kept.step, kept.examples) == (4, BAD) and callback.stopped_by is None
    assert hooklog.replay(Module(), kept).shape == (8, 3)


@pytest.mark.parametrize("stops", [False, True])
def test_the_transformers_trainer(folder, tmp_path, device, stops, waits):
    import transformers

    from hooklog.transformers import HookLogCallback

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    class Outputs(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == STEP:
                self.weights = {name: one.clone() for name, one in model.state_dict().items()}

    config = transformers.GPT2Config(
        n_layer=1, n_embd=16, n_head=2, vocab_size=32, n_positions=8, bos_token_id=0, eos_token_id=0
    )
    model, tokens, before = transformers.GPT2LMHeadModel(config), torch.randint(2, (STEP + 4, 16, 8)), Outputs()
    tokens[STEP, BAD] = torch.randint(2, 32, (4, 8))
    arguments = transformers.TrainingArguments(
        tmp_path / "out",
        num_train_epochs=1,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        learning_rate=0.03,
        lr_scheduler_type="constant",
        use_cpu=device == "cpu",
        bf16=device == "cpu",
        fp16=device != "cpu",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    callback = HookLogCallback(log_dir=folder, strict=True, keep_bad_steps=True, stop_on_bad_step=stops)
    examples = [{"input_ids": row, "labels": row} for row in tokens.flatten(0, 1)]
    trainer = InOrder(model, arguments, train_dataset=examples, callbacks=[callback, before])
    trainer.train()
    (kept,) = hooklog.read(folder).bad_steps
    assert (kept.step, kept.kind, sorted(kept.examples[:4])) == (STEP + 1, "loss_spike", BAD)
    assert same(model.state_dict(), before.weights) == stops
    assert trainer.state.global_step == (STEP + 1 if stops else STEP + 4)
    fresh = transformers.GPT2LMHeadModel(config).to(device)
    fresh.load_state_dict(before.weights)
    saved = torch.load(kept.path, weights_only=True)["micro_batches"][1]
    assert saved["autocast"] is (torch.bfloat16 if device == "cpu" else torch.float16)
    logits, labels = hooklog.replay(fresh, kept, 1).logits.float().cpu(), tokens[STEP, 8:]
    losses = functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none").mean(1)
    assert saved["losses"] == pytest.approx(losses.detach(), rel=1e-4)
    waits[:] = [line for line in waits if "race" in line or not stops]


@pytest.mark.slow
def test_hooklog_run_stops_a_script_and_saves_its_weights(folder):
    Path("train.py").write_text(
        "import torch, planted\n"
        "job = planted.Job()\n"
        "try:\n"
        f"    job.run({{{STEP}: planted.with_huge_inputs}}, catches=False)\n"
        "finally:\n"
        f"    torch.save(job.before[{STEP}][0], 'before.pt')\n"
    )
    command = ["run", "--stop-on-bad-step", "--log-dir", folder, "train.py"]
    done = run_python(
        "from hooklog.cli import main; main()", *command, check=False, PYTHONPATH=python_path(Path(__file__).parent)
    )
    weights = Path(folder, "bad_steps", f"step-{STEP}.weights.pt")
    assert done.returncode == 1 and "BadStepError" in done.stderr and str(weights) in done.stderr
    assert same(torch.load(weights, weights_only=True), torch.load("before.pt"))
    assert sorted(hooklog.read(folder).bad_steps[0].examples[:4]) == BAD
