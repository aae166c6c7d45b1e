"""Change an input, tell whether two values differ, and find the call at which two passes part. Call all unobserved."""

import functools
from collections.abc import Callable

import torch

from torchdoctor.worker.analyses.recording import Node, Recording, reach

SAME_SHAPE, OTHER_SHAPE = 2e-5, 1e-3  # of the largest value. Another shape takes other kernels, which round otherwise
MASKED = 1e4  # anything as large may stand for infinity, and says nothing of scale
Judge = Callable[[Node, Node], bool | None]  # of the same call in two passes; None where it cannot tell


def distance(one: torch.Tensor, other: torch.Tensor) -> float:
    """The largest difference, as a share of the largest ordinary value."""
    if one.shape != other.shape:
        return float("inf")
    if not one.numel() or torch.equal(one, other):
        return 0
    if one.is_complex():
        one, other = (torch.view_as_real(tensor.resolve_conj()) for tensor in (one, other))
    one, other = (tensor.float().nan_to_num(0, torch.inf, -torch.inf) for tensor in (one, other))
    is_masked = (one < -MASKED / 2) & (other < -MASKED / 2)
    one, other = (tensor.masked_fill(is_masked | (one == other) & one.isinf(), 0) for tensor in (one, other))
    scale = one.abs().nan_to_num(0, 0, 0).max()
    return float((one - other).abs().max() / scale.clamp(min=1e-30))


def differ(one: torch.Tensor, other: torch.Tensor, tolerance: float = SAME_SHAPE) -> bool:
    rounding = 8 * torch.finfo(one.dtype).eps if one.is_floating_point() else 0
    return distance(one, other) > max(tolerance, rounding)


def outputs_differ(one: Recording, other: Recording) -> bool:
    """Whole numbers are left out if there is anything else: the last digit of a score may decide a class."""
    pairs = list(zip(one.outputs, other.outputs, strict=False))
    return any(differ(a, b) for a, b in [pair for pair in pairs if pair[0].is_floating_point()] or pairs)


def twin_of(node: Node, other: Recording | None) -> Node | None:
    """The same call in another pass, if the two values can be compared."""
    twin = other.by_key.get(node.key) if other else None
    is_fit = twin and twin.value is not None and node.value is not None and twin.value.dim() == node.value.dim()
    return twin if is_fit else None


def values_differ(node: Node, twin: Node) -> bool:
    return differ(node.value, twin.value)


def wrong_chain(start: Node, other: Recording, is_wrong: Judge = values_differ) -> list[Node]:
    """Back from `start` through values that are wrong or cannot be judged. Gives the wrong ones, the earliest first."""

    @functools.cache
    def verdict(node: Node) -> bool | None:
        return is_wrong(node, twin) if (twin := twin_of(node, other)) else None

    chain = reach([start], lambda node: (parent for parent in node.parents if verdict(parent) is not False))
    return list(filter(verdict, chain)) or [start]


def shaken(tensor: torch.Tensor) -> torch.Tensor:
    """Other values of the same kind, and as far as can be in the same range."""
    if tensor.dtype == torch.bool:
        return ~tensor
    if tensor.is_floating_point() or tensor.is_complex():
        if tensor.is_complex():
            return tensor * 1j
        low, high = map(float, tensor.float().nan_to_num(0, 0, 0).aminmax())
        span = high - low or 1.0
        turn = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(1)).to(tensor.device) / 2 + 0.25
        if tensor.equal(tensor.round()) and span > 1:  # ids, kept as floats
            return shaken(tensor.long()).to(tensor.dtype)
        return (low + span * ((tensor.float() - low) / span + turn).frac()).to(tensor.dtype)
    if tensor.dim() > 2 and len(tensor) > 1:  # each column may have a range of its own
        return tensor.roll((1, 1), (0, 1))
    low, high = map(int, tensor.aminmax())
    low += low == 0 and high > 2  # 0 is often the padding
    return (tensor - low + 1) % (high - low + 1) + low if high > low else (tensor - 1).abs()


def is_masklike(tensor: torch.Tensor) -> bool:
    """Made only of 0 and 1, or of 0 and something hugely negative."""
    return not tensor.is_complex() and bool(((tensor == 0) | (tensor == 1) | (tensor.float() <= -100)).all())
