"""What bitsandbytes' layers and its 8-bit Adam allocate, by its source in version 0.51."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchdoctor.worker import compat
from torchdoctor.worker.weightless import blanks, work
from torchdoctor.worker.weightless.cuda.results import fill
from torchdoctor.worker.weightless.kernel import weightless

SMALLEST_8_BIT, STATE_BLOCK = 4096, 256
FEW_ROWS = 4  # so few are multiplied by the packed weight as it is


@dataclass(frozen=True)
class Scheme:
    name: str
    bits: int
    scale_bytes: float  # for each weight
    compute: torch.dtype | None = None  # else that of the weights that it replaces


def nf4(double: bool = True, compute: torch.dtype | None = None) -> Scheme:
    """A scale for each 64 weights: a float32; or a byte, and a float32 for each 256 of those."""
    return Scheme("nf4", 4, (1 + 4 / 256 if double else 4) / 64, compute)


INT8 = Scheme("int8", 8, 0)


class Packed(nn.Linear):
    """A linear layer becomes one of these in place."""

    weight: Any
    scheme: Scheme
    compute: torch.dtype

    def pack(self, inputs: int, outputs: int) -> None:
        self.in_features, self.out_features, count = inputs, outputs, inputs * outputs
        scales = math.ceil(count * self.scheme.scale_bytes) or 4 * outputs
        self.register_buffer("scales", blank(self.weight, scales, dtype=torch.uint8), persistent=False)
        self.weight = nn.Parameter(blank(self.weight, -(-count * self.scheme.bits // 8), 1, dtype=torch.uint8), False)

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        fill([weight := self.weight.new_empty(self.out_features, self.in_features, dtype=dtype)], [self.weight])
        return weight

    def forward(self, data: Tensor) -> Tensor:
        if self.scheme.name == "int8":
            return _Int8Product.apply(data, self)
        return _Product.apply(data.to(self.compute), self).to(data.dtype)


def blank(like: Tensor, *shape: int, dtype: torch.dtype) -> Tensor:
    tensor = like.new_empty(shape, dtype=dtype)
    with compat.functions_off():
        blanks.release(tensor)
    weightless.blanks_made += 1
    return tensor


def features_of(layer: nn.Module) -> tuple[int, int] | None:
    """The inputs and outputs of a linear layer. GPT-2's `Conv1D` is one, with its weight transposed."""
    is_read_directly = type(layer).__name__ == "NonDynamicallyQuantizableLinear"  # by nn.MultiheadAttention
    if (
        isinstance(layer, nn.Linear)
        and not is_read_directly
        and "weight" in dict(layer.named_parameters(recurse=False))
    ):
        return layer.in_features, layer.out_features
    return tuple(layer.weight.shape) if type(layer).__name__ == "Conv1D" and hasattr(layer, "nf") else None


def pack(layer: Any, scheme: Scheme) -> None:
    features = features_of(layer)
    assert features
    layer.__class__, layer.scheme, layer.compute = Packed, scheme, scheme.compute or layer.weight.dtype
    layer.pack(*features)


class _Product(torch.autograd.Function):
    """It saves no input. The weight is unpacked in forward, and again in backward."""

    @staticmethod
    def forward(context: Any, data: Tensor, layer: Packed) -> Tensor:
        context.layer = layer
        if data.numel() <= FEW_ROWS * layer.in_features:
            work.kernels.note("stream", layer.weight.numel() + layer.scales.numel())
            return blank(data, *data.shape[:-1], layer.out_features, dtype=data.dtype)
        return functional.linear(data, _unpacking(layer, data.dtype))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ _unpacking(context.layer, gradient.dtype), None


def _unpacking(layer: Packed, dtype: torch.dtype) -> Tensor:
    weight = layer.unpacked(dtype)
    work.kernels.note("stream", layer.weight.numel() + weight.numel() * weight.element_size())
    return weight


class _Int8Product(torch.autograd.Function):
    """It quantises its input, sums in int32, and holds on to the input where checkpointing cannot free it."""

    @staticmethod
    def forward(context: Any, data: Tensor, layer: Packed) -> Tensor:
        context.layer, context.data = layer, data if context.needs_input_grad[0] else None
        work.kernels.has_unknown_kernels = True  # its search for outliers waits for the card
        shape = (*data.shape[:-1], layer.out_features)
        _held = blank(data, *data.shape, dtype=torch.int8), blank(data, *shape, dtype=torch.int32)
        return blank(data, *shape, dtype=data.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        context.data = None
        return gradient @ context.layer.unpacked(gradient.dtype), None


class AdamW8bit(torch.optim.AdamW):
    """Where values count, it is AdamW. Paged state is counted too: it stays on the card while there is room."""

    def __init__(self, params: Any, lr: float = 1e-3, **options: Any) -> None:
        super().__init__(
            params, lr, **{name: options[name] for name in ("betas", "eps", "weight_decay") if name in options}
        )

    def step(self, closure: Any = None) -> Any:
        if not weightless.only_sizes:
            return super().step(closure)
        loss = closure and closure()
        for parameter in (each for group in self.param_groups for each in group["params"] if each.grad is not None):
            count = (weight := compat.local_part(parameter)).numel()
            sizes = [count, 4 * -(-count // STATE_BLOCK)] if count >= SMALLEST_8_BIT else [4 * count]
            if not self.state[parameter]:
                self.state[parameter] = {n: blank(weight, size, dtype=torch.uint8) for n, size in enumerate(2 * sizes)}
            work.kernels.note("stream", 3 * count * weight.element_size() + 4 * sum(sizes))
        return loss
