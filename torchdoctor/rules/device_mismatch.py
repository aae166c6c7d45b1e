"""A tensor is made on the CPU and then meets one on the GPU.

## Why it matters
`torch.zeros`, `torch.arange`, `torch.from_numpy` and their kin make CPU tensors wherever the model is. Everything
works on a laptop, and the first step on a GPU fails with "Expected all tensors to be on the same device".

## Example
    positions = torch.arange(x.size(1))

## Instead
    positions = torch.arange(x.size(1), device=x.device)
"""

from collections.abc import Iterator

from torchdoctor.records.device import Mismatch
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related
from torchdoctor.records.gradient import BuiltInForward
from torchdoctor.records.loop import DroppedMove
from torchdoctor.rules import _unregistered, rule


@rule(Family.DEVICE)
def device_mismatch(evidence: Evidence) -> Iterator[Fault]:
    struck, dropped = set(), {move.operation.at for move in evidence.of(DroppedMove)}
    for mismatch in evidence.of(Mismatch):
        holder, source, stray = mismatch.holder, mismatch.source, mismatch.stray
        if holder and holder.kind not in ("registered", "fresh"):
            continue  # the rules for what is unregistered have it
        if source and source.at in dropped:
            continue
        if mismatch.operation.at in struck or (holder and _is_rebuilt(evidence, mismatch)):
            continue
        struck.add(mismatch.operation.at)
        if holder:
            message, at = f"`{holder.path}` is on {stray.device} and its input is not", holder.at
            label, remedy = "this layer is never moved", "build it in `__init__`, or move it with `.to(device)`"
        elif source and source.name == "optimizer":
            message, at = f"the optimizer's state is on {stray.device} and its parameters are not", source.at
            label, remedy = "its state is left behind", "move the model before building or loading the optimizer"
        elif mismatch.handed_over:
            message, at = f"a batch stays on {stray.device} when the model has moved", mismatch.handed_over
            label, remedy = f"{stray} is still on {stray.device} here", "move each batch: `x = x.to(device)`"
        else:
            message, at = f"a tensor on {stray.device} meets one on another device", source.at if source else None
            label = f"{stray} is {'moved to' if source and source.name in ('cpu', 'to') else 'made on'} {stray.device}"
            remedy = "make it with `device=x.device`, or move it with `.to(x.device)`"
        yield Fault(
            message,
            at=at or mismatch.operation.at,
            label=label,
            related=(
                Related(mismatch.operation.at, _unregistered.collision(mismatch)),
                Related(source.at if source and mismatch.handed_over else None, "it comes from here"),
            ),
            help=remedy,
            for_any_input=source is not None and source.layer is not None,
        )


def _is_rebuilt(evidence: Evidence, mismatch: Mismatch) -> bool:
    assert mismatch.holder
    return any(built.layer.built == mismatch.holder.at for built in evidence.of(BuiltInForward))
