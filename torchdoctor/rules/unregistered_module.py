"""Layers are kept in a plain list, tuple, set or dict, so the model does not own them.

## Why it matters
`.to()`, `.parameters()`, `.eval()` and `state_dict()` all miss them. On a GPU that is an error about two devices. On
the CPU nothing fails: the layers just keep their random weights, and are left out of every checkpoint.

## Example
    self.layers = [nn.Linear(8, 8) for _ in range(3)]

## Instead
    self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
"""

from collections.abc import Iterator

from torchdoctor.records.device import Unregistered
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.rules import _mends, _unregistered, rule


@rule(Family.DEVICE)
def unregistered_module(evidence: Evidence) -> Iterator[Fault]:
    for holder in _unregistered.holders(evidence, "module"):
        strays = [found for found in evidence.of(Unregistered) if found.holder.at == holder.at]
        notes = []
        if trainable := sum(stray.trainable for stray in strays):
            notes.append(f"they are not trained either: `parameters()` leaves out their {trainable:,} parameters")
        if any(stray.has_mode for stray in strays):
            notes.append("`.eval()` does not reach their dropout or batch norm")
        yield Fault(
            f"the layers in `{holder.path}` are not part of the model",
            at=holder.at,
            label=f"a plain {holder.container or 'attribute'}: `.to()` leaves them on the CPU",
            notes=tuple(notes),
            related=_unregistered.struck(evidence, holder),
            help=f"use `nn.{'ModuleDict' if 'dict' in (holder.container or '').lower() else 'ModuleList'}`",
            for_any_input=True,
            mends=_mends.in_containers(holder.at, "ModuleList", "ModuleDict", "register the layers"),
        )
