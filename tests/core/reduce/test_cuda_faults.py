"""What goes wrong only on a GPU: forks, graph captures, autograd's device threads, and copies that land late."""

import gc
import threading

import pytest
import torch
from support import Logged, mlp, run_on_cuda, sgd, unit, warns_once, x
from torch import nn

import hooklog


def step(model, optimizer, batch=None):
    optimizer.zero_grad()
    model(torch.ones(8, 6, device="cuda") if batch is None else batch).square().mean().backward()
    optimizer.step()


@pytest.mark.slow
def test_a_forked_worker_never_touches_the_device(cuda, folder):
    code = """
        import gc, os, sys, torch, hooklog
        from support import mlp, sgd

        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 16

            def __getitem__(self, index):
                index or gc.collect()
                return torch.randn(6)

        def fit(model, steps):
            optimizer = sgd(model)
            for batch in steps:
                optimizer.zero_grad()
                model(batch.cuda()).square().mean().backward()
                optimizer.step()

        gc.disable()
        for ending in ("closed", "dropped", "open"):
            model = mlp().cuda()
            model.cycle = [model]
            watcher = hooklog.watch(model, f"{sys.argv[1]}/{ending}", every=1)
            fit(model, torch.randn(3, 8, 6))
            ending == "closed" and watcher.close()
        del watcher
        for epoch in range(2):
            fit(model, torch.utils.data.DataLoader(Data(), 8, num_workers=1, multiprocessing_context="fork"))
        if not (child := os.fork()):
            sys.exit()  # through the interpreter's whole shutdown
        assert os.waitpid(child, 0)[1] == 0
    """
    assert "CUDA" not in run_on_cuda(code, folder).stderr
    assert Logged(f"{folder}/open").steps() == list(range(7))


def test_close_gives_the_pinned_buffers_back(stand_in, folder):
    gc.collect()
    model, before = mlp().cuda(), stand_in.pinned_bytes()
    optimizer, watcher = sgd(model), hooklog.watch(model, folder, every=1)
    for _ in range(3):
        step(model, optimizer)
    assert stand_in.pinned_bytes() > before
    watcher.close()
    assert stand_in.pinned_bytes() == before


WAYS_IN = {
    "step": lambda watcher: watcher.step(),
    "flush": lambda watcher: watcher.flush(),
    "state_dict": lambda watcher: watcher.state_dict(),
    "close": lambda watcher: watcher.close(),
    "log": lambda watcher: watcher.log("one", torch.ones(1, device="cuda")),
    "sample_next": lambda watcher: watcher.sample_next(),
    "configure": lambda watcher: watcher.configure(every=2, exclude="1"),
    "capture": lambda watcher: watcher.capture("val").__enter__(),
    "another watch": lambda _: hooklog.watch(nn.ReLU(), "other").close(),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_nothing_is_polled_while_a_graph_is_captured(stand_in, folder, way):
    model, batch = mlp().cuda(), torch.ones(8, 6).cuda()
    optimizer = sgd(model)
    with hooklog.watch(model, folder, every=2, manual_step=True, strict=True) as watcher:
        for _ in range(3):
            step(model, optimizer, batch)
            watcher.step()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            step(model, optimizer, batch)
            WAYS_IN[way](watcher)
    assert Logged(folder).steps() == [0, 2] and list(Logged(folder)["overview/loss"]) == [0, 1, 2]


def test_a_capture_block_may_end_inside_a_graphs_capture(stand_in, folder):
    model = mlp().cuda()
    with hooklog.watch(model, folder, start=5, strict=True) as watcher:
        (block := watcher.capture("val")).__enter__()
        model(torch.ones(8, 6).cuda())
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            block.__exit__(None, None, None)
        assert not nn.Module.__call__.__module__.startswith("hooklog")


VALUES = {
    "a column": lambda device: torch.full((1, 3), 2.0, device=device)[:, 0],
    "expanded": lambda device: torch.full((), 2.0, device=device).expand(1, 1),
    "16 bits": lambda device: torch.full((1, 3), 2.0, device=device).bfloat16()[:, 1:2],
    "an int": lambda device: torch.full((1, 3), 2, device=device)[:, 0],
    "negated": lambda device: torch.full((1,), -2j, device=device).conj().imag,
}


@pytest.mark.parametrize("value", VALUES)
def test_a_logged_value_of_any_layout(folder, device, value):
    model = unit().to(device)
    with hooklog.watch(model, folder, strict=True) as watcher:
        watcher.log("two", VALUES[value](device))
        step(model, sgd(model), x(1).to(device))
    assert Logged(folder)["overview/two"] == {0: 2} and Logged(folder).steps() == [0]


def test_a_value_that_cannot_be_copied_costs_only_itself(cuda, folder):
    class Stubborn(torch.Tensor):
        """It can be cloned, and not joined to others."""

        __torch_function__ = torch._C._disabled_torch_function_impl

        def __new__(cls):
            return torch.Tensor._make_wrapper_subclass(cls, (1,), device="cuda")

        @classmethod
        def __torch_dispatch__(cls, op, *_, **__):
            if op not in (torch.ops.aten.detach.default, torch.ops.aten.clone.default):
                raise RuntimeError(f"no {op}")
            return cls()

    model = unit().cuda()
    with warns_once("no aten"), hooklog.watch(model, folder) as watcher:
        watcher.log("bad", Stubborn())
        watcher.log("good", torch.ones(1).cuda())
        step(model, sgd(model), x(3).cuda())
    logged = Logged(folder)
    assert (logged["overview/good"], logged["overview/loss"], logged["activation_max/model"]) == (
        {0: 1},
        {0: 9},
        {0: 3},
    )
    assert "overview/bad" not in logged


@pytest.mark.parametrize("polls", [1, 2, 3, 4])
def test_an_overflow_is_replaced_once_however_late_its_copy_lands(stand_in, folder, polls):
    model = unit().cuda()
    optimizer, scaler = sgd(model, 0), torch.amp.GradScaler("cuda", 4.0)
    with stand_in.lagging(polls=polls), hooklog.watch(model, folder, diagnose=False, strict=True):
        for value in (3e38, 3e38, 1, 1, 1, 1, 1, 1):
            optimizer.zero_grad()
            scaler.scale(model(x(value).cuda()).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    logged = Logged(folder)
    assert logged.steps() == [0, 1, 2] and logged["overview/overflow_steps"] == {0: 1, 1: 2, 2: 2}


class Broken(nn.Module):
    is_broken = False

    def forward(self, hidden):
        (inner := hidden * 1).register_hook(lambda gradient: gradient * (torch.nan if self.is_broken else 1))
        return inner * 1


def on_threads(model, batch):
    """As DataParallel runs its replicas. Each thread numbers its nodes from 0."""
    outputs = []
    for half in batch.chunk(2):
        (thread := threading.Thread(target=lambda half=half: outputs.append(model(half)))).start()
        thread.join()
    return torch.cat(outputs)


def with_a_penalty(model, batch):
    """On a GPU, the nodes of the gradient's own graph are made on autograd's thread."""
    output = model(batch.requires_grad_())
    return output + 0.01 * torch.autograd.grad(output.sum(), batch, create_graph=True)[0].square().mean()


def blamed(folder, device, forward, broken):
    model = nn.Sequential(*mlp(6, 32, 32, activation=nn.Tanh), Broken(), *mlp(32, 32, 5, activation=nn.Tanh)).to(device)
    optimizer, outcome = torch.optim.Adam(model.parameters()), []

    def fit():
        with hooklog.watch(model, folder, every=2, strict=True) as watcher:
            for number in range(6):
                model[3].is_broken = broken and number >= 4
                step(lambda batch: forward(model, batch), optimizer, torch.randn(64, 6).to(device))
        outcome.extend((finding.kind, finding.layer) for finding in watcher.findings)

    # A new thread's numbers start where those of the other new threads do.
    (thread := threading.Thread(target=fit)).start()
    thread.join()
    return outcome


def test_forwards_on_other_threads_leave_the_blame_where_it_belongs(folder, device):
    assert blamed(folder, device, on_threads, True) == [("nonfinite", "3")]


def test_the_map_of_layers_under_create_graph_is_the_cpus(cuda, tmp_path, monkeypatch):
    from hooklog.findings.diagnoser import Diagnoser

    maps, examine = [], Diagnoser.examine
    monkeypatch.setattr(
        Diagnoser, "examine", lambda self, report: maps.append(report.facts.evidence.consumers) or examine(self, report)
    )
    for device in ("cpu", "cuda"):
        assert blamed(tmp_path / device, device, with_a_penalty, False) == []
    maps = [{name: set(fed) for name, fed in found.items()} for found in maps if found]
    assert len(maps) == 6 and all(found == maps[0] for found in maps) and "1" in maps[0]["0"]


@pytest.mark.parametrize("fault", ["softmax", "nan"])
def test_findings_under_data_parallel(two_gpus, folder, fault):
    model = nn.Sequential(*mlp(6, 32, 32), Broken(), *mlp(32, 32, 5), *[nn.Softmax(1)] * (fault == "softmax")).cuda()
    wrapped, optimizer = nn.DataParallel(model, [0, 1]), sgd(model)
    with hooklog.watch(model, folder, every=2, strict=True) as watcher:
        for number in range(6):
            model[3].is_broken = fault == "nan" and number >= 4
            optimizer.zero_grad()
            logits = wrapped(torch.randn(64, 6).cuda())
            nn.functional.cross_entropy(logits, torch.randint(5, (64,)).cuda()).backward()
            optimizer.step()
    expected = ("wrong_loss", "7") if fault == "softmax" else ("nonfinite", "3")
    assert [(finding.kind, finding.layer) for finding in watcher.findings] == [expected]
    assert Logged(folder)["activations/0"][0].num == 64 * 32
