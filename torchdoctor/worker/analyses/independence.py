"""The experiment behind every statement about batches: replace one sample, and see whose outputs move."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torchdoctor.worker.subject import axes
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.subject.step import reseed
from torchdoctor.worker.tracing.containers import tensors_within
from torchdoctor.worker.tracing.tracer import unobserved

Model = Callable[..., Any]
TOLERANCE = 1e-4  # of the largest value: expert routing and threading move the last digits
MASK_VALUE = 1e8  # anything larger is a stand-in for infinity, and says nothing of scale


def outputs_for(model: Model, inputs: Inputs) -> list[torch.Tensor]:
    reseed(0)
    return comparable(inputs.copied().call(model))


def comparable(output: object) -> list[torch.Tensor]:
    return [tensor.detach() for tensor in tensors_within(output) if tensor.is_floating_point() and tensor.dim()]


def with_sample_replaced(inputs: Inputs, axis: int, sample: int) -> Inputs:
    """New values like the others', in the first tensor and any of its shape. Masks and lengths stay."""
    lead = inputs.lead

    def replace(_: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape != lead.shape or axes.is_mask(inputs, tensor):
            return tensor
        reseed(sample + 1)
        with unobserved():
            changed = tensor.detach().clone()
            part = changed.select(axis, sample)
            if tensor.is_floating_point():
                part.copy_(_far_from(part, changed))
            elif tensor.dtype != torch.bool:  # padding stays padding
                high = changed.max()
                part.copy_(torch.where(part == 0, part, part % high.clamp(min=2) + 1).clamp(max=high))
        return changed.requires_grad_(tensor.requires_grad)

    return inputs.changed(replace)


def _far_from(part: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    """Values in the whole's range, each a quarter of it away or more: a model may read only the last step's."""
    low, high = map(float, whole.nan_to_num(0, 0, 0).aminmax())
    span = high - low or 1.0
    shifted = (part.nan_to_num(0, 0, 0) - low) / span + torch.empty_like(part).uniform_(0.25, 0.75)
    return low + span * shifted.frac()


def moved(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    with unobserved():
        before, after = (tensor.float().nan_to_num(0, 0, 0) for tensor in (before, after))
        ordinary = before.abs().masked_fill(before.abs() > MASK_VALUE, 0)
        return (before - after).abs() > TOLERANCE * max(float(ordinary.max()), 1e-12)


def samples_touched(mask: torch.Tensor, count: int) -> list[torch.Tensor]:
    """For each way that `count` samples could lie along one axis, which of them the mask touches."""
    layouts = []
    with unobserved():
        for axis, size in sorted(enumerate(mask.shape), key=lambda pair: pair[1] != count):
            if size and size % count == 0:
                along = mask.movedim(axis, 0).reshape(size, -1).any(1)
                layouts += [along.view(count, -1).any(1), along.view(-1, count).any(0)]
    return layouts


@dataclass(frozen=True)
class Effect:
    """`mixed` is None where no output has room for the samples, so that nothing can be said."""

    mixed: bool | None
    responds: bool
    change: float = 0.0


def effect_of_replacing(model: Model, inputs: Inputs, axis: int, base: list[torch.Tensor]) -> Effect:
    lead = inputs.lead
    count = lead.shape[axis]
    verdicts, responds, change = [], False, 0.0
    for sample in {0, count - 1}:  # a recurrence over the samples carries only forwards
        outputs = outputs_for(model, with_sample_replaced(inputs, axis, sample))
        for before, after in zip(base, outputs, strict=False):
            if before.shape != after.shape or not before.numel():
                continue
            mask = moved(before, after)
            with unobserved():
                responds |= bool(mask.any())
                if count not in before.shape and before.shape[0] % count:
                    continue
                layouts = samples_touched(mask, count)
                alone = any(int(touched.sum()) == int(touched[sample]) for touched in layouts)
                verdicts.append(not alone)
                if not alone and before.shape[0] == count:
                    others = [row for row in range(count) if row != sample]
                    change = max(change, float((before - after)[others].abs().nan_to_num(0, 0, 0).max()))
    return Effect(any(verdicts) if verdicts else None, responds, change)
