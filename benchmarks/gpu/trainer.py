"""One run of `fine_tune`: distilgpt2 under the transformers Trainer, in bf16, with two DataLoader workers.

usage: python -m benchmarks.gpu.trainer DEVICE KERNELS FOLDER, where KERNELS is torch, triton, default or unwatched.
The last line printed is JSON.
"""

import hashlib
import json
import os
import sys
import tempfile
import warnings
from contextlib import contextmanager
from unittest import mock

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import hooklog
from hooklog.transformers import HookLogCallback

from .machine import ROOT, fake_cuda

NAME, STEPS, EVERY, SEQUENCES, TOKENS = "distilbert/distilgpt2", 8, 4, 2, 32
# Each kind of device draws other masks, and the runs are to be compared.
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


def examples():
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)((ROOT / "LICENSE").read_text()).input_ids
    windows = torch.tensor(tokens).unfold(0, TOKENS, 8)
    return [{"input_ids": window, "labels": window} for window in windows]


def digest(model):
    hashed = hashlib.sha256()
    for tensor in model.state_dict().values():
        hashed.update(tensor.cpu().contiguous().numpy())
    return hashed.hexdigest()


@contextmanager
def cudas_precision():
    """CUDA's autocast raises to a power in float32. A CPU's does not, and 9% of a GELU's outputs then round to 0."""
    widened = mock.patch.object(torch, "pow", lambda base, exponent, stock=torch.pow: stock(base.float(), exponent))
    # The stand-in has no fused attention, and the CPU's rounds in another way.
    with widened, sdpa_kernel(SDPBackend.MATH):
        yield


def main(device, kernels, folder):
    import syncs  # from the tests' folder, which `machine` has put on the path

    warnings.simplefilter("error", hooklog.HookLogWarning)
    os.environ["HOOKLOG_KERNELS"] = kernels if kernels in ("torch", "triton") else ""
    if device == "cuda" and not fake_cuda.is_installed():
        # Otherwise two unwatched runs on a GPU differ too.
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, use_cache=False, **NO_DROPOUT)
    callback = HookLogCallback(log_dir=folder, strict=True, enabled=kernels != "unwatched")
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            use_cpu=device == "cpu",
            bf16=True,
            dataloader_num_workers=2,
            per_device_train_batch_size=SEQUENCES,
            max_steps=STEPS,
            logging_steps=EVERY,
            logging_first_step=True,
            optim="adamw_torch_fused",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)  # with more, the batch would grow
        trainer = transformers.Trainer(model, arguments, train_dataset=examples(), callbacks=[callback])
        with syncs.hooklogs_waits() if device == "cuda" else cudas_precision() as waits:
            trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    findings = [finding.message for finding in callback.watcher.findings]
    print(json.dumps({"weights": digest(model), "losses": losses, "waits": waits or [], "findings": findings}))


if __name__ == "__main__":
    main(*sys.argv[1:])
