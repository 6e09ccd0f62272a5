"""`hooklog check` on scripts that do not mention hooklog, and `check=True` under both Trainers."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from checking import WORDS, Attention, Gpt, checked, text, token_loss
from support import LOOPBACK, TESTS, Logged, python_path

from hooklog.cli import main

ENVIRONMENT = {**os.environ, "PYTHONPATH": python_path(TESTS / "check"), "OMP_NUM_THREADS": "1", **LOOPBACK}
SCRIPT = """
import os, sys, torch
from checking import Attention, Gpt, text, token_loss
torch.manual_seed(0)
model = Gpt(Attention(lambda length: None) if "leak" in sys.argv else None)
if "checkpoint" in sys.argv:
    model.load_state_dict({"model": model.state_dict()}, strict=False)
if "own" in sys.argv:
    import hooklog
    hooklog.watch(model, "own")
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model.register_buffer("shared", torch.ones(1))
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters())
for step in range(100):
    try:
        print("step", step)
        optimizer.zero_grad()
        token_loss(model, *text()).backward()
        optimizer.step()
    except Exception:
        pass
"""


def command(*arguments, launcher=()):
    Path("train.py").write_text(textwrap.dedent(SCRIPT))
    words = [sys.executable, *launcher, "-m", "hooklog", "check", *arguments]
    return subprocess.run(words, capture_output=True, text=True, env=ENVIRONMENT, timeout=400)


@pytest.mark.slow
def test_a_sound_script_is_ended_after_twenty_steps_with_one_screen():
    done = command("train.py")
    script, _, screen = done.stdout.partition("hooklog check: no finding in 20 steps")
    assert done.returncode == 0 and script.split()[-1] == "19", done.stderr
    assert "passed       later_tokens" in screen and "not checked  padding" in screen and "position" in screen
    assert len(screen.splitlines()) < 40 and max(map(len, screen.splitlines())) <= 120


@pytest.mark.slow
def test_findings_come_as_json_also_where_the_script_watches_its_model():
    done = command("--json", "--steps", "1", "train.py", "leak", "checkpoint", "own")
    result = json.loads(done.stdout)
    assert (done.returncode, result["steps"], result["error"]) == (1, 1, None), done.stderr
    assert [(one["kind"], one["layer"]) for one in result["findings"]] == [("bad_start", "model"), ("leak", "blocks.1")]
    assert "step 0" in done.stderr and "position" in done.stderr and "position 0" not in done.stdout


@pytest.mark.parametrize(
    ("code", "said"), [("print()", "trained nothing"), ("1 / 0", "ZeroDivisionError"), ("exit(3)", "exited with 3")]
)
def test_a_script_that_fails_or_trains_nothing_exits_with_2(code, said):
    Path("idle.py").write_text(code)
    done = command("idle.py")
    assert done.returncode == 2 and said in done.stdout


def test_the_command_refuses_to_run_while_disabled(monkeypatch, capsys):
    monkeypatch.setenv("HOOKLOG_DISABLE", "1")
    Path("train.py").write_text("raise SystemExit(9)")
    assert main(["check", "train.py"]) == 2 and "disabled" in capsys.readouterr().err


@pytest.mark.slow
def test_two_ranks_end_together_and_rank_0_reports():
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = command("--json", "--steps", "6", "train.py", "leak", launcher=launcher)
    result = json.loads(done.stdout)
    assert done.returncode == 1 and [one["layer"] for one in result["findings"]] == ["blocks.1"], done.stderr
    assert Logged(result["log_dir"]).steps() == list(range(6))


def test_under_lightning():
    pl = pytest.importorskip("lightning.pytorch")
    from hooklog.lightning import HookLogCallback

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Gpt(Attention(lambda length: None))

        def training_step(self, batch):
            return token_loss(self.net, *batch)

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    callback, data = HookLogCallback(log_dir="run", check=True, strict=True), [text() for _ in range(24)]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    loaders = (torch.utils.data.DataLoader(part, batch_size=None) for part in (data, data[:2]))
    pl.Trainer(max_epochs=1, callbacks=[callback], **quiet).fit(Module(), *loaders)
    assert [(one.kind, one.layer) for one in callback.watcher.findings] == [("leak", "net.blocks.1")]
    assert Logged("run").steps() == list(range(20)) and Logged("run").steps("eval_activations") == [23]


@pytest.mark.parametrize("is_decoder", [True, False])
def test_under_the_transformers_trainer(is_decoder, capsys):
    hf = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models

    from hooklog.transformers import HookLogCallback

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(WORDS)}, "w1"))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = hf.BertLMHeadModel(hf.BertConfig(vocab_size=WORDS, is_decoder=is_decoder, **sizes))
    rows = [{"input_ids": text(1, 6 + number % 5)[0][0].tolist()} for number in range(32)]
    arguments = hf.TrainingArguments("out", max_steps=4, report_to="none", save_strategy="no", use_cpu=True)
    callback = HookLogCallback(log_dir="run", check=True, strict=True)
    collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    hf.Trainer(model, arguments, collator, rows, processing_class=tokenizer, callbacks=[callback]).train()
    leaks = [] if is_decoder else [("leak", "bert.encoder.layer.0.attention.self")]
    assert [(one.kind, one.layer) for one in callback.watcher.findings] == leaks
    said = capsys.readouterr().err
    assert "token    'w" in said and "mask     1" in said and ("passed       padding" in said) == is_decoder


def test_a_masked_language_models_labels_are_not_shown_as_its_tokens(capsys):
    class Encoder(Gpt):
        def forward(self, ids, labels):
            return torch.nn.functional.cross_entropy(super().forward(ids).flatten(0, 1), labels.flatten())

    def masked():
        words = torch.arange(2, 8).repeat(4, 1)
        is_hidden = words == 4
        return words.masked_fill(is_hidden, 1), words.masked_fill(~is_hidden, -100)

    checked(Encoder(Attention(lambda length: None)), masked, lambda model, *batch: model(*batch))
    strips = {words[0]: words[1:] for words in map(str.split, capsys.readouterr().err.splitlines()) if words}
    assert (strips["token"], strips["target"]) == (list("231567"), list("--4---"))
