"""A tensor is made on the CPU and then meets one on the GPU.

## Why it matters
`torch.zeros`, `torch.arange`, `torch.from_numpy` and their kin make CPU tensors wherever the model is. Everything
works on a laptop, and the first step on a GPU fails with "Expected all tensors to be on the same device".

## Example
    positions = torch.arange(x.size(1))

## Instead
    positions = torch.arange(x.size(1), device=x.device)
"""

import ast
from collections.abc import Iterator

from torchdoctor.records.device import Mismatch
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related
from torchdoctor.records.fixes import Keeps, Mend
from torchdoctor.records.gradient import BuiltInForward
from torchdoctor.records.loop import DroppedMove
from torchdoctor.rules import _unregistered, rule
from torchdoctor.source import editing
from torchdoctor.source.code import Code, calls_at, code_at
from torchdoctor.source.editing import mend

MAX_ARGUMENTS = 3
_FACTORIES = {"zeros", "ones", "empty", "full", "eye", "arange", "linspace", "logspace", "tensor", "as_tensor"}
_FACTORIES |= {"rand", "randn", "randint", "randperm", "hann_window", "hamming_window", "tril_indices", "triu_indices"}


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
            mends=() if holder else _moved_batch(mismatch) if mismatch.handed_over else _made_there(mismatch),
        )


def _is_rebuilt(evidence: Evidence, mismatch: Mismatch) -> bool:
    assert mismatch.holder
    return any(built.layer.built == mismatch.holder.at for built in evidence.of(BuiltInForward))


def _made_there(mismatch: Mismatch) -> Iterator[Mend]:
    for made in calls_at(mismatch.source.at if mismatch.source else None):
        if made.callee[:1].isupper() and not made.callee.endswith("Tensor"):
            return  # a layer, or an optimizer
        for device in _devices(made):
            if made.callee in _FACTORIES and not made.receiver:
                edits = editing.with_argument(made, "device", device)
            elif made.callee in ("cpu", "cuda") and made.receiver:
                edits = editing.replaced(made, f"{made.receiver.as_operand}.to({device})")
            else:
                edits = editing.followed_by(made, f".to({device})")
            # Each device has a generator of its own.
            yield from mend(
                f"put it on `{device}`", edits, keeps=Keeps.NOTHING if "rand" in made.callee else Keeps.LOSSES
            )


def _devices(made: Code) -> list[str]:
    """In a model, that of an argument, so that it follows the model to any device. In a script, the script's own."""
    parameters = [each.arg for each in getattr(getattr(made.scope.node, "args", None), "args", ())]
    arguments = [name for name in parameters if name != made.this]
    arguments.sort(key=lambda name: not made.reads(name))
    return [f"{name}.device" for name in arguments[:MAX_ARGUMENTS]] + ([] if made.this else _named_devices(made))


def _named_devices(code: Code) -> list[str]:
    given = (call.operands[1] for call in code.module.calls("to") if len(call.operands) == 2)
    visible = [each.text for each in given if each.scope in (code.scope, code.module) or (code.this and each.this)]
    always_cuda = code.module.calls("cuda") and not code.module.calls("is_available", "device_count")
    return list(dict.fromkeys(visible))[:MAX_ARGUMENTS] or [editing.quoted(code, "cuda")] * bool(always_cuda)


def _moved_batch(mismatch: Mismatch) -> Iterator[Mend]:
    for code in code_at(mismatch.handed_over):
        names = [
            each
            for each in code.within(ast.Name)
            if each.parent == code and each.node is not getattr(code.node, "func", None)
        ]
        for device in _named_devices(code):
            for name in reversed(names):  # a loss takes its targets last
                edits = editing.before(code.statement, f"{name.text} = {name.text}.to({device})")
                yield from mend(f"move `{name.text}` to the device", edits, keeps=Keeps.LOSSES)
