"""Unpack what the Python API sent. Its small stand-in file calls these, and is loaded like any other target."""

import json
import pickle
import sys
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import nn

from torchdoctor.records import live_model
from torchdoctor.worker.providers import live_sites
from torchdoctor.worker.tracing.tracer import unobserved
from torchdoctor.worker.weightless import blanks


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, values: dict[int, torch.Tensor]) -> None:
        super().__init__(file)
        self._values = values
        self._made: dict[int, torch.Tensor] = {}

    def persistent_load(self, slot: live_model.Slot) -> torch.Tensor:
        if slot.number not in self._made:
            self._made[slot.number] = self._tensor(slot)
        return self._made[slot.number]

    def _tensor(self, slot: live_model.Slot) -> torch.Tensor:
        """Made as any tensor is, so that it is counted, and has no data if it is too large."""
        if slot.number in self._values:
            data = self._values.pop(slot.number).clone()
        else:
            data = blanks.blank_like(torch.empty(slot.shape, dtype=slot.dtype, device="meta"))
        tensor = (
            nn.Parameter(data, slot.requires_grad) if slot.is_parameter else data.requires_grad_(slot.requires_grad)
        )
        vars(tensor).update(slot.attributes)
        return tensor


def _unpack(folder: str, name: str) -> Any:
    wanted = json.loads(Path(folder, live_model.SEARCH_PATH).read_bytes())
    sys.path[:] = dict.fromkeys([*wanted, *sys.path])
    with unobserved():
        values = torch.load(Path(folder, name + live_model.VALUES), weights_only=True, mmap=True)
    with Path(folder, name).open("rb") as file:
        return _Unpickler(file, values).load()


def restored(folder: str) -> Any:
    sent = _unpack(folder, live_model.MODEL)
    if not isinstance(sent, nn.Module):
        return sent()
    live_sites.recover(sent)
    return sent


def example(folder: str) -> Any:
    return _unpack(folder, live_model.INPUTS)
