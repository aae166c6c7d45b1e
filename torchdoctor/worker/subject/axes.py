"""Find the batch, sequence and image axes of a model's inputs, and change their sizes."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from torchdoctor.source import syntax
from torchdoctor.worker import compat
from torchdoctor.worker.subject import signatures
from torchdoctor.worker.subject.inputs import Clue, Inputs
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import unobserved

BATCH_WORD = re.compile(
    r"b|bs|bsz|bz|(n_?|num_|mini_?|train_)?batch(_?(size|sz|dim|len))?|(n|num)_samples", re.IGNORECASE
)


def located(model: nn.Module, inputs: Inputs, guessed: bool = False) -> Inputs:
    """With the batch axis that the first clue gives; else the second, for one of torch's own sequence-first layers."""
    lead = inputs.lead
    if lead is None or lead.is_nested or lead.dim() < 1 + lead.is_floating_point():
        return replace(inputs, batch_axis=None)
    layouts = [
        layer.batch_first for layer in model.modules() if isinstance(layer, compat.RNNBase | nn.MultiheadAttention)
    ]
    sizes = lead.shape[: 2 if layouts and lead.dim() > 1 + lead.is_floating_point() else 1]
    shown = []
    for clue in *inputs.clues, *_unpacked(model, inputs), *(() if guessed else _states(model, inputs)):
        fitting = [axis for axis, size in enumerate(sizes) if size == clue.samples or sizes[-1 - axis] == clue.steps]
        is_plain = len(fitting) == 1 and (clue.samples or len(sizes) == 2)
        if (axis := fitting[0] if is_plain else clue.axis) is not None and axis < lead.dim():
            shown.append((axis, clue))
    if shown:
        # A name can say that a sequence-first layer has the wrong data, and never that all is well.
        proofs = (clue.words for axis, clue in shown if axis == shown[0][0] and not (clue.is_name and axis))
        return replace(inputs, batch_axis=shown[0][0], batch_evidence=next(proofs, None))
    is_bare = type(model).__module__.startswith("torch.") and not isinstance(model, nn.Sequential)
    return replace(inputs, batch_axis=int(is_bare and lead.dim() == 3 and not all(layouts)))


def _unpacked(model: nn.Module, inputs: Inputs) -> Iterator[Clue]:
    """`batch, steps, width = x.shape`, before `x` becomes something else."""
    name = inputs.arguments[0].name
    shape = re.compile(rf"{name}\.(?:shape|size\(\))(?:\[:\d\])?|{name}\.(?:shape\[|size\()(\d)[])]")
    for statement in getattr(signatures.source_tree(type(model).forward), "body", []):
        if isinstance(statement, ast.Assign) and (source := shape.fullmatch(ast.unparse(statement.value))):
            for position, part in enumerate(getattr(statement.targets[0], "elts", statement.targets)):
                if BATCH_WORD.fullmatch(syntax.last_name(part)):
                    yield Clue(
                        f"forward calls its size `{ast.unparse(part)}`", int(source[1] or position), is_name=True
                    )
        if name in syntax.bound_names(statement):
            break


def _states(model: nn.Module, inputs: Inputs) -> Iterator[Clue]:
    """A caller that passes a recurrent state has sized it for its samples."""
    recurrent = (layer for layer in model.modules() if isinstance(layer, compat.RNNBase))
    shapes = {(layer.num_layers * (1 + layer.bidirectional), layer.hidden_size) for layer in recurrent}
    for name, tensor in inputs.tensors():
        if tensor is not inputs.lead and tensor.dim() == 3 and not tensor.is_nested and tensor.shape[::2] in shapes:
            yield Clue(f"the state `{name}` is for {tensor.shape[1]} samples", samples=tensor.shape[1])


def batch_of(inputs: Inputs) -> int | None:
    return None if inputs.batch_axis is None else int(inputs.lead.shape[inputs.batch_axis])


def length_of(inputs: Inputs) -> int | None:
    """The sequence axis is the first beside the batch axis, in ids of two axes or features of three."""
    lead, axis = inputs.lead, inputs.batch_axis
    if axis is None or lead.dim() not in (2, 3) or (lead.dim() == 2 and lead.is_floating_point()):
        return None
    return int(lead.shape[int(axis == 0)])


def sides_of(inputs: Inputs) -> tuple[int, ...] | None:
    """Of images or volumes whose channels come first."""
    lead = inputs.lead
    return tuple(lead.shape[2:]) if lead is not None and lead.dim() > 3 and lead.is_floating_point() else None


def is_square(inputs: Inputs) -> bool:
    """Its samples cannot be told from its steps."""
    return inputs.batch_axis is not None and inputs.lead.shape[:3].count(batch_of(inputs)) > 1


def is_mask(inputs: Inputs, tensor: torch.Tensor) -> bool:
    """Beside the first input, and made only of 0 and 1, or of 0 and something hugely negative."""
    if tensor is inputs.lead or tensor.dim() < 2 or not _is_readable(tensor):
        return False
    with unobserved():
        return bool(((tensor == 0) | (tensor == 1) | (tensor.float() < -1e3)).all())


def is_lengths(inputs: Inputs, tensor: torch.Tensor) -> bool:
    """A whole number for each sample, that could count its steps."""
    if tensor is inputs.lead or tensor.is_floating_point() or tensor.dtype == torch.bool or not _is_readable(tensor):
        return False
    with unobserved():
        sizes = inputs.lead.shape
        return tensor.numel() in sizes[:2] and 0 < int(tensor.min()) <= int(tensor.max()) <= max(sizes)


def _is_readable(tensor: torch.Tensor) -> bool:
    with unobserved():
        return bool(tensor.layout == torch.strided and not tensor.is_complex() and not facts(tensor).blank)


def with_batch(inputs: Inputs, size: int) -> Inputs:
    """Cut or repeat the samples. An argument that counts them follows."""
    axis, count = inputs.batch_axis, batch_of(inputs)

    def resize(_: str, tensor: torch.Tensor) -> torch.Tensor:
        along = next((a for a in (axis or 0, 0, 1) if a < tensor.dim() and tensor.shape[a] == count), None)
        is_shared = tensor.shape == (count, count) and is_mask(inputs, tensor) and _is_causal(tensor)
        return tensor if along is None or is_shared else cycled(tensor, along, size)

    return inputs if count in (size, None) else _with_number(inputs.changed(resize), count, size)


def _is_causal(mask: torch.Tensor) -> bool:
    with unobserved():
        return bool(torch.equal(mask == mask[0, 0], torch.ones_like(mask, dtype=torch.bool).tril()))


def with_length(inputs: Inputs, length: int) -> Inputs:
    """Cut or repeat the steps. Masks and lengths follow."""
    along, old, batch = int(inputs.batch_axis == 0), length_of(inputs), batch_of(inputs)

    def resize(_: str, tensor: torch.Tensor) -> torch.Tensor:
        if is_lengths(inputs, tensor) and (tensor == old).any():
            return torch.full_like(tensor, length)
        if is_mask(inputs, tensor):
            axes = [a for a in range(tensor.dim()) if tensor.shape[a] == old]
            axes = axes[1:] if old == batch and len(axes) > 1 and axes[0] == 0 else axes
        else:
            axes = [along] if tensor.dim() > 1 and tensor.shape[along] == old else []
        for each in axes:
            tensor = cycled(tensor, each, length)
        return tensor

    return _with_number(inputs.changed(resize), old, length)


def _with_number(inputs: Inputs, old: Any, new: int) -> Inputs:
    arguments = (replace(a, value=new) if type(a.value) is int and a.value == old > 1 else a for a in inputs.arguments)
    return replace(inputs, arguments=tuple(arguments))


def with_sides(inputs: Inputs, sides: tuple[int, ...]) -> Inputs:
    """Crop or tile the images, and whatever has their sides, such as a mask."""
    old = sides_of(inputs)

    def resize(_: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dim() > len(sides) and tensor.shape[-len(sides) :] == old:
            for axis, side in enumerate(sides, -len(sides)):
                tensor = cycled(tensor, axis, side)
        return tensor

    return inputs.changed(resize)


def cycled(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    picks = torch.arange(size, device=tensor.device) % tensor.shape[axis]
    return tensor.detach().index_select(axis, picks).requires_grad_(tensor.requires_grad)
