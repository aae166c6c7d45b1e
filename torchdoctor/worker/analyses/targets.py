"""How the targets of a loss are related to the model's inputs."""

import torch

from torchdoctor.worker.analyses.recording import VIEWS, Node, Recording
from torchdoctor.worker.analyses.sequences import Axis

SHIFTS = (-1, 0, 1, 2)
MIN_COMPARED = 6
MOSTLY = 0.8  # the step after a sentence's last is padding in the input, and an end mark in the targets


def target_of(loss: Node) -> torch.Tensor:
    maker = loss.makers[1]
    return (maker.value if maker and maker.value is not None else loss.ins[1]).detach().cpu()


def shift_of(loss: Node, signal: torch.Tensor, axis: Axis) -> int | None:
    """If the target of each step's prediction is the input so many steps on."""
    steps = signal.detach().movedim((axis.of_batch, axis.number), (0, 1)).reshape(axis.samples, axis.steps, -1)
    target = target_of(loss)
    if target.is_floating_point() != signal.is_floating_point():
        return None
    for count in range(axis.steps - 2, axis.steps + 1):
        if target.numel() % (axis.samples * count) or not target.numel():
            continue
        layouts = [target.reshape(axis.samples, count, -1), target.reshape(count, axis.samples, -1).transpose(0, 1)]
        layouts += [target.transpose(1, 2)] if target.dim() == 3 and target.shape[::2] == (axis.samples, count) else []
        start = axis.steps - count if _skips_the_first(loss) else 0
        for wanted in layouts:
            agreement = {shift: _agreement(steps, wanted[..., 0], start + shift) for shift in SHIFTS}
            fitting = [shift for shift, share in agreement.items() if share >= (MOSTLY if shift else 1)]
            if len(fitting) == 1:
                return fitting[0]
    return None


def _skips_the_first(loss: Node) -> bool:
    node = loss.makers[0]
    while node and (node.name in VIEWS or node.name == "getitem") and node.value is not None:
        if node.name == "getitem" and node.value.storage_offset() > node.ins[0].storage_offset():
            return True
        node = node.makers[0]
    return False


def _agreement(steps: torch.Tensor, wanted: torch.Tensor, offset: int) -> float:
    first, last = max(-offset, 0), min(wanted.shape[1], steps.shape[1] - offset)
    repeats = torch.zeros_like(wanted, dtype=torch.bool)  # padding agrees with every shift
    repeats[:, 1:] = wanted[:, 1:] == wanted[:, :-1]
    repeats[:, :-1] |= wanted[:, 1:] == wanted[:, :-1]
    counted = (~repeats if wanted.is_floating_point() else ~repeats & (wanted >= 0))[:, first:last]
    agrees = (steps[:, first + offset : last + offset] == wanted[:, first:last, None]).any(-1)
    return float(agrees[counted].float().mean()) if counted.sum() >= MIN_COMPARED else 0


def shifts_in(recording: Recording, signal: torch.Tensor, axis: Axis) -> dict[int, Node]:
    """The first loss for each shift."""
    found = ((shift_of(loss, signal, axis), loss) for loss in reversed(recording.losses))
    return {shift: loss for shift, loss in found if shift is not None}
