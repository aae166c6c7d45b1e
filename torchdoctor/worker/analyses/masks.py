"""What shows that a model means to look only backwards: a triangular mask, or a one-sided convolution."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from torchdoctor.worker.analyses.attention import FUSED, MASKING
from torchdoctor.worker.analyses.recording import RECURRENT, VIEWS, Node, Recording, is_plain, reach
from torchdoctor.worker.tracing import holdings

MIN_SIZE = 4


def _plane(tensor: torch.Tensor | None) -> torch.Tensor | None:
    if tensor is None or not is_plain(tensor) or tensor.dim() < 2 or not tensor.numel() or tensor.is_complex():
        return None
    is_square = tensor.shape[-1] == tensor.shape[-2] >= MIN_SIZE
    return tensor[(0,) * (tensor.dim() - 2)] if is_square else None


def is_triangular(tensor: torch.Tensor | None) -> bool:
    """One value on one side of the diagonal, and another on the other. The diagonal may be out by one."""
    if (plane := _plane(tensor)) is None or bool(plane[-1, 0] == plane[0, -1]):
        return False
    below, full = plane == plane[-1, 0], torch.ones_like(plane, dtype=torch.bool)
    is_two_valued = bool((below | (plane == plane[0, -1])).all())
    return is_two_valued and any(torch.equal(below, full.tril(diagonal)) for diagonal in (0, -1, 1, -2))


def _could_still_mask(value: torch.Tensor | None) -> bool:
    """Padding or a bias may have been added. T5 makes such a triangle too, on its way to an index."""
    if value is None or not value.numel() or value.is_complex():
        return False
    corner = value[(0,) * max(value.dim() - 2, 0)]
    return bool(corner.float().min() < -1e3) or len(corner.unique()) <= 3


@dataclass
class CausalMasks:
    made: list[Node] = field(default_factory=list)
    applied: list[Node] = field(default_factory=list)
    sizes: set[int] = field(default_factory=set)
    is_given: bool = False  # by the caller
    has_other_use: bool = False
    goes_both_ways: bool = False

    @property
    def is_idle(self) -> bool:
        return bool(self.made) and not self.applied and not self.has_other_use


def causal_masks(recording: Recording, with_inputs: bool) -> CausalMasks:
    found, carriers, sides = CausalMasks(), set(), set()
    for node in recording.nodes:
        taken = []
        for tensor, maker in zip(node.ins, node.makers, strict=True):
            is_input = recording.label_of(tensor) is not None
            is_root = maker is None and not isinstance(tensor, nn.Parameter) and is_triangular(tensor)
            if maker in carriers or (is_root and (with_inputs or not is_input)):
                taken.append(tensor)
                found.is_given |= is_input
        if not node.is_activation:
            is_new = not (taken or node.is_weighted or node.sources) and is_triangular(node.value)
            if is_new or (taken and _could_still_mask(node.value)):
                carriers.add(node)
                found.made.append(node)
                found.sizes.update(node.value.shape[-1:])
            else:
                found.has_other_use |= bool(taken)
        elif _asks_for_causal(node):
            found.applied.append(node)
            found.sizes.update(
                node.ins[0].shape[-2:-1] if node.name != "multi_head_attention_forward" else node.ins[0].shape[:1]
            )
        elif taken and node.name in MASKING and _masks(node, taken[0]):
            found.applied.append(node)
            found.sizes.update(taken[0].shape[-1:])
            if is_triangular(taken[0]):
                sides.add((node.name, bool(taken[0][..., -1, 0].flatten()[0] == 0)))
        else:
            found.has_other_use |= bool(taken)
    found.goes_both_ways = len(sides) > len({name for name, _ in sides})
    return found


def _asks_for_causal(node: Node) -> bool:
    if node.name in FUSED:
        position = 5 if node.name == "scaled_dot_product_attention" else len(node.call.args)
        return bool(node.call.argument(position, "is_causal"))
    return node.name == "tril" and _plane(node.value) is not None and node.value.dim() > 2


def _masks(node: Node, mask: torch.Tensor) -> bool:
    """Not a band about the diagonal, and not a choice between two results."""
    plane = _plane(mask)
    is_band = (
        plane is not None and torch.equal(plane, plane.T) and len(plane.unique()) > 1 and plane[0, 1] == plane[0, 0]
    )
    activations = [maker for maker in node.makers if maker and maker.is_activation]
    return not is_band and not (node.name == "where" and len(activations) > 1)


def held_triangles(model: nn.Module, steps: int) -> list[tuple[nn.Module, str]]:
    """The buffers and plain attributes that could mask this many steps."""
    return [
        (module, name)
        for module in model.modules()
        for name, value in (*module.named_buffers(recurse=False), *holdings.plain_attributes(module))
        if isinstance(value, torch.Tensor) and is_triangular(value) and value.shape[-1] >= steps
    ]


def one_sided_padding(recording: Recording) -> list[tuple[Node, Node]]:
    """Each convolution over steps that gets all of its padding on one side, and the call that sees to that."""
    found = []
    for conv in recording.named({"conv1d"}):
        call = conv.call
        stride, padding, dilation = (
            _one(call.argument(n, name, v)) for n, name, v in ((3, "stride", 1), (4, "padding", 0), (5, "dilation", 1))
        )
        width = (conv.ins[1].shape[-1] - 1) * dilation
        if stride != 1 or not width or conv.value is None:
            continue
        before = conv.makers[0].first_through(VIEWS) if conv.makers[0] else None
        if padding == 0 and before and before.name == "pad":
            amounts = [amount for amount in before.call.argument(1, "pad") if amount]
            is_left = any(before.call.argument(1, "pad")[::2])
            # "Same" padding for a kernel of 2 is one-sided too, and DeepSpeech looks ahead after its recurrence.
            is_meant = is_left or (width > 1 and not any(node.name in RECURRENT for node in reach([before])))
            found += [(conv, before)] * (amounts == [width] and is_meant)
        elif padding == width:
            trims = (user for user in conv.users if user.name in ("getitem", "narrow") and user.value is not None)
            found += [(conv, trim) for trim in trims if trim.value.shape[-1:] == conv.ins[0].shape[-1:]][:1]
    return found


def _one(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) else value
