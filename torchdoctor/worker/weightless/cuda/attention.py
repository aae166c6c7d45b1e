"""`scaled_dot_product_attention`: which backend CUDA picks, and what the fused ones allocate.

From `native/transformers`: `attention.cpp`, `cuda/sdp_utils.cpp`, `cuda/attention_backward.cu`, `flash_api.cpp`.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchdoctor.records.units import rounded_up
from torchdoctor.worker import compat
from torchdoctor.worker.devices.machine import machine
from torchdoctor.worker.tracing.containers import tensors_in
from torchdoctor.worker.weightless import work
from torchdoctor.worker.weightless.cuda.results import fill

_HALVES = (torch.float16, torch.bfloat16)
_MASK_ALIGNMENT = 8


def on_cuda(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if not all(t.dim() == 4 and t.stride(-1) == 1 and t.shape[0] == query.shape[0] for t in (query, key, value)):
        return unfused(query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa)
    width, same_heads = query.shape[-1], query.shape[1] == key.shape[1] == value.shape[1]
    is_half, is_ampere = query.dtype in _HALVES, machine.capability >= (8, 0)
    mask = _additive(mask, query.dtype)
    if (
        torch.backends.cuda.flash_sdp_enabled()
        and (is_half and is_ampere and mask is None and (same_heads or enable_gqa))
        and width == key.shape[-1] == value.shape[-1] <= 256
        and (not is_causal or query.shape[2] == key.shape[2])
    ):
        padded = [functional.pad(t, (0, -width % 8)) if width % 8 else t for t in (query, key, value)]
        output = _Fused.apply(*padded, None, True, is_causal, width**-0.5 if scale is None else scale)
        return output[..., :width] if width % 8 else output
    alignment = 8 if is_half else 4 if is_ampere else 1
    if (
        torch.backends.cuda.mem_efficient_sdp_enabled()
        and (same_heads and query.dtype in (torch.float32, torch.float16, *_HALVES * is_ampere))
        and width % alignment == value.shape[-1] % alignment == 0
    ):
        mask = None if mask is None else _aligned(mask).expand(*query.shape[:3], key.shape[2])
        return _Fused.apply(query, key, value, mask, False, is_causal, scale)
    return unfused(query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa)


def unfused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *args: Any, **kwargs: Any) -> Tensor:
    return compat.attention_by_parts(query, key, value, _additive(mask, query.dtype), *args, **kwargs)[0]


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)


def _aligned(mask: Tensor) -> Tensor:
    if mask.stride(-1) == 1 and not any(stride % _MASK_ALIGNMENT for stride in mask.stride()[:-1]):
        return mask
    length = mask.shape[-1]
    return functional.pad(mask, (0, _MASK_ALIGNMENT - length % _MASK_ALIGNMENT))[..., :length]


def _heads_second(like: Tensor, width: int) -> Tensor:
    """Laid out as batch, position, head."""
    batch, heads, length = like.shape[:3]
    return like.new_empty_strided((batch, heads, length, width), (length * heads * width, width, heads * width, 1))


class _Fused(torch.autograd.Function):
    """The flash and the memory-efficient kernels. Both save their output and a statistic for each row."""

    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, flash: bool, causal: bool, scale: Any
    ) -> Tensor:
        batch, heads, length = query.shape[:3]
        output = torch.empty_like(query) if flash else _heads_second(query, value.shape[-1])
        rows = length if flash else rounded_up(length, 32) * any(context.needs_input_grad)
        statistics = query.new_empty((batch, heads, rows), dtype=torch.float32)

        def compute() -> list[Tensor]:
            wide = (None if tensor is None else tensor.float() for tensor in (query, key, value, mask))
            return [compat.attention_by_parts(*wide, 0.0, causal, scale=scale, enable_gqa=True)[0]]

        fill([output], tensors_in((query, key, value, mask)), compute)
        context.flash, context.operations = flash, 4 * query.numel() * key.shape[2] // (1 + causal)
        moved = work.size_of(tensors_in((query, key, value, mask, output)))
        work.kernels.note("attention", moved, context.operations, work.precision_of(query))
        context.save_for_backward(query, key, value, mask, output, statistics)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        with compat.functions_off():
            query, key, value, mask, output, _ = context.saved_tensors
            batch, heads, length, width = query.shape
            floats = functools.partial(query.new_empty, dtype=torch.float32)
            scratch = [tensor.transpose(1, 2).contiguous() for tensor in (gradient, *[output] * context.flash)]
            if context.flash:
                results = [torch.empty_like(tensor) for tensor in (query, key, value)]
                rows = batch * heads * rounded_up(length, 128)
                scratch += [floats(rows), floats(rows * rounded_up(width, 32))]
                if key.shape[1] != heads:  # grouped queries: a gradient for each head, to be summed
                    scratch += [key.new_empty((batch, key.shape[2], heads, width)) for _ in "kv"]
            else:
                results = [_heads_second(tensor, tensor.shape[-1]) for tensor in (query, key, value)]
                if context.needs_input_grad[3]:
                    results.append(mask.new_empty(mask.shape))
                if query.dtype == torch.float32:  # only the half-precision kernels sum this product themselves
                    floats(output.shape)
                rows = batch * heads * rounded_up(length, 64)
                scratch += [floats(batch * heads * length), floats(rows * rounded_up(width, 64))]
            fill(results, [gradient, output])
            moved = 2 * work.size_of((gradient, *results))  # it computes the scores again, and then four products
            work.kernels.note("attention", moved, context.operations * 5 // 2, work.precision_of(query))
            return (*results, *[None] * (7 - len(results)))
