"""Bring a bad step's tensors to the host with no wait, and write and read its file."""

import io
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hooklog.bad_steps.arguments import mapped
from hooklog.bad_steps.ranking import Examples
from hooklog.core.reduce.transfer import Transfer
from hooklog.errors import RunError
from hooklog.schema.bad_steps import FOLDER
from hooklog.sinks.folders import Folder
from hooklog.stats.readings import PendingCopy, host

FORMAT = 1
_WORD = 4


class ToHost:
    """Containers of tensors on their way to the host. Each tensor is dense, and nobody will change it."""

    def __init__(self, contents: Any) -> None:
        self._contents, self._transfer = contents, Transfer()
        self._copies: dict[int, PendingCopy] = {}
        mapped(contents, Tensor, self._stage)
        self._transfer.send()

    def _stage(self, tensor: Tensor) -> None:
        """`Transfer` carries floats, and leaves their bits alone."""
        if not tensor.is_cpu and tensor.numel() and id(tensor) not in self._copies:
            raw = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
            padded = torch.cat([raw, raw.new_zeros(-len(raw) % _WORD)]) if len(raw) % _WORD else raw
            self._copies[id(tensor)] = self._transfer.stage(padded.view(torch.float32))

    def landed(self, wait: bool) -> Any:
        """The same containers with every tensor on the host, or None as yet."""
        self._transfer.land(wait)
        if self._transfer.in_flight:
            return None
        self._transfer.close()
        arrived: dict[int, Tensor] = {}

        def on_host(tensor: Tensor) -> Tensor:
            if not tensor.is_cpu and id(tensor) not in arrived:
                flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
                if tensor.numel():
                    raw = torch.from_numpy(host(self._copies[id(tensor)])).view(torch.uint8)
                    flat.view(torch.uint8).copy_(raw[: flat.nbytes])
                # A kernel may round otherwise for another layout, such as channels-last.
                arrived[id(tensor)] = flat.as_strided(tensor.shape, tensor.stride())
            return arrived.get(id(tensor), tensor)

        return mapped(self._contents, Tensor, on_host)


def micro_batches(contents: Sequence[Mapping[str, Any]], examples: Sequence[Examples]) -> list[dict[str, Any]]:
    """As the file has them. docs/bad-steps.md lists the keys."""
    saved, first = [], 0
    for batch, found in zip(contents, examples):
        call, *later = [{key: one[key] for key in one if key != "has_history"} for one in batch["calls"]]
        figures = {"losses": found.losses, "output_gradient_norms": found.gradient_norms}
        saved.append(
            call
            | {"later_calls": later, "is_whole": batch["is_whole"], "targets": found.targets}
            | {"first_example": first, "size": found.count}
            | {name: None if figure is None else figure.float() for name, figure in figures.items()}
        )
        first += found.count
    return saved


def name_for(prefix: str, step: int, rank: int | None, ending: str = "pt") -> str:
    return f"{prefix.replace('/', '.')}step-{step}{'' if rank is None else f'.rank-{rank}'}.{ending}"


def save(contents: object, run: Folder, name: str) -> str:
    """The file's path comes back."""
    folder = run.subfolder(FOLDER)
    folder.create()
    if folder.is_remote:
        torch.save(contents, buffer := io.BytesIO())
        folder.put(name, buffer.getvalue())
    else:
        # A job that is killed meanwhile leaves no torn file under the real name.
        torch.save(contents, partial := f"{folder.identity}/{name}.partial")
        os.replace(partial, f"{folder.identity}/{name}")
    return f"{run.location.removeprefix('file://').rstrip('/')}/{FOLDER}/{name}"


def load(path: str) -> dict[str, Any]:
    try:
        if "://" in path:
            import fsspec

            with fsspec.open(path, "rb") as file:
                saved = torch.load(io.BytesIO(file.read()), weights_only=True)
        else:
            saved = torch.load(os.path.expanduser(path), weights_only=True)
    except Exception as error:
        raise RunError(f"Cannot read the bad step in {path}: {error}") from error
    return checked(saved, path)


def checked(saved: Any, source: str) -> dict[str, Any]:
    if not (isinstance(saved, dict) and isinstance(saved.get("format"), int) and "micro_batches" in saved):
        raise RunError(f"{source} is no bad step of hooklog's. Pass one of hooklog.read(run).bad_steps.")
    if saved["format"] > FORMAT:
        raise RunError(f"{source} has format {saved['format']}, from a newer hooklog. Upgrade hooklog.")
    return saved
