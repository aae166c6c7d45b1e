"""How a model is told which steps are padding: by a mask, by lengths, or by an id."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from torchdoctor.worker.analyses.attention import FUSED, MASKING
from torchdoctor.worker.analyses.bench import Bench, labelled, with_values
from torchdoctor.worker.analyses.comparing import is_masklike
from torchdoctor.worker.analyses.masks import is_triangular
from torchdoctor.worker.analyses.recording import READS, VIEWS, Node, Recording, reach
from torchdoctor.worker.analyses.sequences import Axis, could_be_lengths
from torchdoctor.worker.subject import signatures
from torchdoctor.worker.subject.inputs import Argument, Inputs

MAX_OPTIONAL = 8
_COUNTING = {"pack_padded_sequence", "lt", "le", "gt", "ge"}
Side = Literal["left", "right"]


@dataclass(frozen=True)
class Mask:
    label: str
    along: int
    real: float
    pad: float
    side: Side | None  # None if it shows no padding, and then `real` and `pad` are only the likelier way round

    def flipped(self) -> "Mask":
        return replace(self, real=self.pad, pad=self.real)

    def showing(self, like: torch.Tensor, is_real: torch.Tensor) -> torch.Tensor:
        row = torch.where(is_real, self.real, self.pad).to(like.dtype)
        return row.view([-1 if number == self.along else 1 for number in range(like.dim())]).expand_as(like).clone()


@dataclass(frozen=True)
class Padding:
    axis: Axis
    masks: list[Mask] = field(default_factory=list)
    lengths: list[str] = field(default_factory=list)
    tested: int | None = None  # the id that the model masks by
    declared: int | None = None  # an embedding's `padding_idx`
    seen: int | None = None  # the id that the data is padded with

    @property
    def pad_id(self) -> int:
        return next(each for each in (self.tested, self.seen, self.declared, 0) if each is not None)

    def laid_out(self, inputs: Inputs, real: slice) -> Inputs:
        """With these steps real in every sample, and the rest padding."""
        tensors, axis = labelled(inputs), self.axis
        is_real = torch.zeros(axis.steps, dtype=torch.bool)
        is_real[real] = True
        signal = tensors[axis.label].detach().clone()
        if not signal.is_floating_point() and len(others := signal[signal != self.pad_id]):
            signal = torch.where(
                signal == self.pad_id, others[torch.arange(signal.numel()) % len(others)].view_as(signal), signal
            )
        signal.movedim(axis.number, 0)[~is_real] = 0 if signal.is_floating_point() else self.pad_id
        values = {mask.label: mask.showing(tensors[mask.label], is_real) for mask in self.masks}
        values |= {label: torch.full_like(tensors[label], int(is_real.sum())) for label in self.lengths}
        return with_values(inputs, values | {axis.label: signal})


def padding_of(inputs: Inputs, recording: Recording, axis: Axis) -> Padding:
    tensors = labelled(inputs)
    signal, others = tensors[axis.label], {label: t for label, t in tensors.items() if label != axis.label}
    found = (_mask(label, tensor, signal, axis) for label, tensor in others.items())
    masks = [mask for mask in found if mask and _serves_as_mask(mask, recording)]
    lengths = [
        label
        for label, t in others.items()
        if could_be_lengths(t, axis) and (_fits(t, signal, axis) or _counts(label, t, recording, axis))
    ]
    if signal.is_floating_point() or signal.dim() != 2:
        return Padding(axis, masks, lengths)
    embeddings = (node for node in recording.named({"embedding"}) if node.sources == {axis.label})
    indices = (node.call.argument(2, "padding_idx") for node in embeddings if node.ins[0].shape == signal.shape)
    declared, seen = next((index for index in indices if index is not None), None), _repeated_end(signal, axis)
    tests = (
        node for node in recording.named({"eq", "ne", "gt"}) if node.sources == {axis.label} and not node.is_weighted
    )
    for test in tests:
        if type(tested := test.call.argument(1, "other")) is int and (uses := _maskings([test])):
            on_scores = any(use.name in FUSED or any(user.name == "softmax" for user in use.users) for use in uses)
            if on_scores or tested in (0, declared, seen):  # another id may mark a sentence's end, or a gap to fill
                return Padding(axis, masks, lengths, tested, declared, seen)
    return Padding(axis, masks, lengths, None, declared, seen)


def _repeated_end(ids: torch.Tensor, axis: Axis) -> int | None:
    rows = ids.movedim(axis.number, 1)
    for ends in rows[:, -3:], rows[:, :3]:
        runs = ends[(ends == ends[:, :1]).all(1) & (rows != ends[:, :1]).any(1)]
        if len(runs) and len(runs.unique()) == 1:
            return int(runs[0, 0])
    return None


def _mask(label: str, tensor: torch.Tensor, signal: torch.Tensor, axis: Axis) -> Mask | None:
    if tensor.numel() != axis.samples * axis.steps or axis.steps not in tensor.shape or tensor.dim() < 2:
        return None
    if not is_masklike(tensor) or (axis.steps == axis.samples and is_triangular(tensor)):
        return None
    is_laid_alike = axis.number < 2 and tensor.shape[:2] == signal.shape[:2]
    along = axis.number if is_laid_alike else max(n for n, size in enumerate(tensor.shape) if size == axis.steps)
    if axis.number == 0 and not is_laid_alike and along == 0:
        return None
    rows = tensor.movedim(along, -1).reshape(-1, axis.steps).float()
    values = rows.unique().tolist()
    if len(values) == 1:
        return Mask(label, along, values[0], float(values[0] == 0), None)
    if len(values) > 2 or (rows[:, 1:] != rows[:, :-1]).sum(1).max() != 1:
        return None
    starts_alike, ends_alike = (len(rows[:, end].unique()) == 1 for end in (0, -1))
    steps = signal.movedim(axis.number, 0)
    is_left = ends_alike and (not starts_alike or torch.equal(steps[0], steps[1]))
    if not (starts_alike or ends_alike):
        return None
    real = float(rows[0, -1 if is_left else 0])
    return Mask(label, along, real, next(value for value in values if value != real), "left" if is_left else "right")


def _readers(label: str, recording: Recording) -> list[Node]:
    return [
        node
        for node in recording.nodes
        if label in node.sources and any(recording.label_of(t) == label for t in node.ins)
    ]


def _maskings(starts: list[Node]) -> list[Node]:
    """Where what these calls make is laid over an activation."""
    derived = reach(starts, lambda node: () if node.is_activation else node.users)
    return [
        node for node in derived if node.name in MASKING | {"div"} and (node.is_activation or len(node.sources) > 1)
    ]


def _serves_as_mask(mask: Mask, recording: Recording) -> bool:
    """Segment ids and flags look the same, and go into layers."""
    readers = _readers(mask.label, recording)
    is_packed = any(node.name in _COUNTING for node in reach(readers, lambda n: () if n.is_activation else n.users))
    is_ignored = not any(node.is_activation for node in reach(readers, lambda n: () if n.is_activation else n.users))
    return bool(_maskings(readers)) or is_packed or (is_ignored and mask.side is not None)


def _fits(lengths: torch.Tensor, signal: torch.Tensor, axis: Axis) -> bool:
    """Each sample is zero from its length on, and not just before."""
    rows = signal.movedim((axis.of_batch, axis.number), (0, 1)).reshape(axis.samples, axis.steps, -1)
    ends = (rows.any(-1) * torch.arange(1, axis.steps + 1)).amax(1)
    return bool(ends.min() < axis.steps) and torch.equal(ends, lengths.flatten().long())


def _counts(label: str, tensor: torch.Tensor, recording: Recording, axis: Axis) -> bool:
    """Labels and diffusion steps are small whole numbers too."""
    uses = reach(_readers(label, recording), lambda node: node.users if node.name in VIEWS | {"sub", "clamp"} else ())
    names = {node.name for node in uses} - VIEWS - {"sub", "clamp"}
    divides = any(node.name == "div" and node.is_activation for node in uses)
    reaches_the_end = int(tensor.max()) == axis.steps
    return (
        bool(names & _COUNTING)
        or divides
        or (reaches_the_end and names <= READS | {"getitem", "gather", "max", "sort"})
    )


def with_optional_masks(bench: Bench, axis: Axis) -> list[tuple[Inputs, Recording]]:
    """The inputs with a mask of no padding added, for each argument that was left out and takes one."""
    if (key := ("optional", axis)) in bench.answers:
        return bench.answers[key]
    found = bench.answers[key] = []
    given = {argument.name for argument in bench.inputs.arguments if argument.value is not None}
    parameters = signatures.signature_of(bench.model.forward).parameters.values()
    spare = [each.name for each in parameters if each.default is None and each.name not in given]
    if axis.samples in (1, axis.steps):  # it would pass for a mask of scores
        return found
    for name in spare[: MAX_OPTIONAL if bench.is_small else 2]:
        for dtype in torch.bool, torch.float32:
            mask = torch.ones(axis.samples, axis.steps, dtype=dtype)
            inputs, trial = with_argument(bench.inputs, name, mask), mask.clone()
            trial[-1, -1] = 0  # transformers drops a mask that hides nothing
            recording = bench.record(with_argument(bench.inputs, name, trial))
            if not recording.error and _maskings(_readers(name, recording)):
                found.append((inputs, recording))
            if not recording.error or not any(name in node.sources for node in recording.nodes):
                break
    return found


def with_argument(inputs: Inputs, name: str, value: object) -> Inputs:
    if any(argument.name == name for argument in inputs.arguments):
        return replace(
            inputs, arguments=tuple(replace(a, value=value) if a.name == name else a for a in inputs.arguments)
        )
    return replace(inputs, arguments=(*inputs.arguments, Argument(name, value, True)))


def readings(padding: Padding, inputs: Inputs) -> Iterator[Padding]:
    """A mask that shows no padding may mean either of its values."""
    yield padding
    if any(mask.side is None for mask in padding.masks):
        yield replace(padding, masks=[mask if mask.side else mask.flipped() for mask in padding.masks])
        floats = {label for label, tensor in labelled(inputs).items() if tensor.is_floating_point()}
        if any(mask.label in floats and mask.side is None for mask in padding.masks):
            added = (m if m.side or m.label not in floats else replace(m, real=0, pad=-1e9) for m in padding.masks)
            yield replace(padding, masks=list(added))
