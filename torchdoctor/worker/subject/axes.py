"""Find the batch, sequence and image axes of a model's inputs, and change their sizes."""

import torch
from torch import nn

from torchdoctor.worker import compat
from torchdoctor.worker.analyses import independence
from torchdoctor.worker.providers.guess import vocabulary
from torchdoctor.worker.subject.inputs import Inputs


def batch_axis(model: nn.Module, inputs: Inputs) -> int | None:
    """The axis that is marked; else the second, for one of torch's own sequence-first layers; else the first."""
    lead = independence.lead_of(inputs)
    if lead is None or lead.dim() < (2 if lead.is_floating_point() else 1):
        return None
    if inputs.batch_axis is not None:
        return inputs.batch_axis
    layers = (layer for layer in model.modules() if isinstance(layer, compat.RNNBase | nn.MultiheadAttention))
    is_bare = type(model).__module__.startswith("torch.") and not isinstance(model, nn.Sequential)
    return int(is_bare and lead.dim() == 3 and any(not layer.batch_first for layer in layers))


def batch_of(inputs: Inputs, axis: int | None) -> int | None:
    lead = independence.lead_of(inputs)
    return None if lead is None or axis is None else int(lead.shape[axis])


def length_of(inputs: Inputs, axis: int | None) -> int | None:
    """The sequence axis is the first beside the batch axis, in ids of two axes or features of three."""
    lead = independence.lead_of(inputs)
    if lead is None or axis is None or lead.dim() not in (2, 3) or (lead.dim() == 2 and lead.is_floating_point()):
        return None
    return int(lead.shape[int(axis == 0)])


def sides_of(inputs: Inputs) -> tuple[int, ...] | None:
    """Of images or volumes whose channels come first."""
    lead = independence.lead_of(inputs)
    return tuple(lead.shape[2:]) if lead is not None and lead.dim() > 3 and lead.is_floating_point() else None


def with_batch(inputs: Inputs, axis: int, size: int) -> Inputs:
    """Cut or repeat the samples."""
    count = batch_of(inputs, axis)

    def resize(name: str, tensor: torch.Tensor) -> torch.Tensor:
        is_square_mask = vocabulary.role_of(name) == "mask" and tensor.dim() == 2 and len(set(tensor.shape)) == 1
        along = next((a for a in (axis, 0, 1) if a < tensor.dim() and tensor.shape[a] == count), None)
        is_shared = is_square_mask and "pad" not in name and "attention" not in name  # one causal mask for all
        return tensor if along is None or is_shared else _cycled(tensor, along, size)

    return inputs if size == count else inputs.changed(resize)


def with_length(inputs: Inputs, axis: int, length: int) -> Inputs:
    """Cut or repeat the steps. Masks and lengths follow."""
    along, old, batch = int(axis == 0), length_of(inputs, axis), batch_of(inputs, axis)

    def resize(name: str, tensor: torch.Tensor) -> torch.Tensor:
        role = vocabulary.role_of(name)
        if role == "lengths":
            return torch.full_like(tensor, length)
        if role == "mask":
            axes = [a for a in range(tensor.dim()) if tensor.shape[a] == old]
            axes = axes[1:] if old == batch and len(axes) > 1 and axes[0] == 0 else axes
        else:
            axes = [along] if tensor.dim() > 1 and tensor.shape[along] == old else []
        for each in axes:
            tensor = _cycled(tensor, each, length)
        return tensor

    return inputs.changed(resize)


def with_sides(inputs: Inputs, sides: tuple[int, ...]) -> Inputs:
    """Crop or tile the images, and whatever has their sides, such as a mask."""
    old = sides_of(inputs)

    def resize(_: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dim() > len(sides) and tensor.shape[-len(sides) :] == old:
            for axis, side in enumerate(sides, -len(sides)):
                tensor = _cycled(tensor, axis, side)
        return tensor

    return inputs.changed(resize)


def _cycled(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    picks = torch.arange(size, device=tensor.device) % tensor.shape[axis]
    return tensor.detach().index_select(axis, picks).requires_grad_(tensor.requires_grad)
