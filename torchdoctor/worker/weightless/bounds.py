"""Shapes for the operators that no meta kernel serves, most often because values decide them.

Each rule returns its result on the meta device, or a real tensor where the values are known. One that lacks the values
it needs says so through `bounded`, and gives the largest result possible.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchdoctor.worker.tracing.events import Op
from torchdoctor.worker.tracing.storages import facts

Bounded = Callable[[], None]


def meta(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _count(mask: Tensor, bounded: Bounded) -> int:
    if facts(mask).blank:
        bounded()
        return int(mask.numel())
    return int(mask.count_nonzero())


def _index(op: Op, bounded: Bounded) -> Any:
    data, indices = op.args
    if not any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
        return NotImplemented
    expanded: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            expanded += [meta(_count(index, bounded))] * index.dim()
        else:
            expanded.append(None if index is None else meta(*index.shape))
    return op.operator(meta(*data.shape, dtype=data.dtype), expanded)


def _masked_select(op: Op, bounded: Bounded) -> Tensor:
    data, mask = op.args
    copies = torch.broadcast_tensors(data, mask)[0].numel() // max(mask.numel(), 1)
    return meta(_count(mask, bounded) * copies, dtype=data.dtype)


def _unique(op: Op, bounded: Bounded) -> tuple[Tensor, ...]:
    bounded()
    data, axis = op.args[0], op.argument("dim")
    values = meta(*([data.numel()] if axis is None else data.shape), dtype=data.dtype)
    inverse = meta(*(data.shape if axis is None else [data.shape[axis]]))
    return (values, inverse, meta(values.shape[axis or 0]))[: len(op.info.fresh_results)]


def _bincount(op: Op, bounded: Bounded) -> Tensor:
    """A caller who gives `minlength` nearly always gives the number of classes."""
    if not (length := op.argument("minlength", 0)):
        bounded()
    weights = op.argument("weights")
    return meta(length or op.args[0].numel(), dtype=torch.int64 if weights is None else weights.dtype)


def _repeat_interleave(op: Op, bounded: Bounded) -> Tensor:
    if (length := op.argument("output_size")) is None:
        bounded()
    return meta(op.args[0].numel() if length is None else length)


def _pack(op: Op, _: Bounded) -> tuple[Tensor, Tensor]:
    data, lengths, batch_first = op.args
    if facts(lengths).blank:
        lengths = torch.full(lengths.shape, data.shape[batch_first])
    sizes = op.operator(torch.empty(*data.shape[:2], 1), lengths, batch_first)[1]
    return meta(int(lengths.sum()), *data.shape[2:], dtype=data.dtype), sizes


def _ctc_loss(op: Op, _: Bounded) -> tuple[Tensor, Tensor]:
    scores, lengths = op.args[0], op.args[3]
    (steps, batch), longest = scores.shape[:2], int(max(lengths))
    return meta(batch, dtype=scores.dtype), meta(batch, steps, 2 * longest + 1, dtype=scores.dtype)


def _nms(op: Op, bounded: Bounded) -> Tensor:
    bounded()
    return meta(op.args[0].shape[0])


def _grouped_product(op: Op, _: Bounded) -> Tensor:
    """Its meta kernel accepts only bfloat16."""
    (left, right), offsets = op.args[:2], op.argument("offs")
    groups = [len(offsets)] if left.dim() == right.dim() == 2 else [len(left)] * (left.dim() == right.dim())
    return meta(*groups, left.shape[-2], right.shape[-1], dtype=op.argument("out_dtype") or left.dtype)


RULES: dict[str, Callable[[Op, Bounded], Any]] = {
    "index": _index,
    "nonzero": lambda op, bounded: meta(_count(op.args[0], bounded), op.args[0].dim()),
    "masked_select": _masked_select,
    **dict.fromkeys(("_unique", "_unique2", "unique_dim", "unique_consecutive"), _unique),
    "bincount": _bincount,
    "histc": lambda op, _: meta(op.argument("bins", 100), dtype=op.args[0].dtype),
    "repeat_interleave": _repeat_interleave,
    "_pack_padded_sequence": _pack,
    "_ctc_loss": _ctc_loss,
    "_ctc_loss_backward": lambda op, _: meta(*op.args[1].shape, dtype=op.args[1].dtype),
    "nms": _nms,
    "_grouped_mm": _grouped_product,
}
