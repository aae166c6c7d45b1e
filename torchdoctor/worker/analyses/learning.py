"""Training steps that note which parameters, and which of their rows, get a gradient."""

from collections.abc import Iterator

import torch
from torch import nn

from torchdoctor.worker import compat
from torchdoctor.worker.analyses.flow import Flow
from torchdoctor.worker.providers.file.session import reseed
from torchdoctor.worker.subject import step
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing import layers
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import tracer, unobserved

MIN_PART = 4  # rows; fewer may all be dead ReLU units
_PARTS = {2: "half", 3: "third", 4: "quarter"}


class Experiment:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._model = subject, subject.model.train()
        self.parameters = step.trainable(self._model)
        self.flow = Flow(list(self.parameters.values()))
        self.touched: dict[str, dict[int, torch.Tensor]] = {}  # for each output axis, the rows that got a gradient
        self._learning: set[str] = set()
        self.reached = self.cuts = 0
        self.has_graph = self.varies = self.size_is_fixed = False
        self._used: int | None = None

    def step(self, seed: int, inputs: Inputs | None = None) -> None:
        reseed(seed)
        since = compat.next_node_number()
        with tracer.watching(self.flow):
            outputs = step.outputs_in(self._subject.forward(inputs))
        results = [*outputs, *step.kept_results(self._model, since)]
        reached, cuts = self.flow.reach(results)
        self.varies |= self._used not in (None, reached)
        self._used, self.reached, self.cuts = reached, self.reached | reached, self.cuts | cuts
        self.has_graph |= any(output.requires_grad for output in outputs)
        self._model.zero_grad()
        # What is kept for a later look, such as an attention map, must not stand in for the output.
        losses = [*outputs, *(result for result in results[len(outputs) :] if result.numel() == 1)]
        if (loss := step.loss_of(losses)) is not None:
            loss.backward()
        with unobserved():
            for name, parameter in self.parameters.items():
                if parameter.grad is not None:
                    self._note(name, parameter.grad)

    def _note(self, name: str, gradient: torch.Tensor) -> None:
        alive = self.touched.setdefault(name, {})
        if facts(gradient).blank or not gradient.numel():
            self._learning.add(name)
            return
        gradient, owner = gradient.to_dense(), self._model.get_submodule(name.rpartition(".")[0])
        is_table = self.flow.is_picked_from(self.parameters[name])
        for axis in [] if is_table else output_axes(owner, gradient):
            alive[axis] = step.any_along(gradient, axis) | alive.get(axis, False)
        if next(iter(alive.values())).any() if alive else step.any_along(gradient):
            self._learning.add(name)

    def starved(self) -> list[str]:
        return [n for n, p in self.parameters.items() if n not in self._learning and not self.flow.is_written(p)]

    def learns_wholly(self, name: str) -> bool:
        return name in self._learning and all(rows.all() for rows in self.touched[name].values())

    def dead_parts(self) -> Iterator[tuple[str, str]]:
        for name, alive in self.touched.items():
            parts = (dead_part(rows, axis, self.parameters[name].shape) for axis, rows in alive.items())
            if part := next(filter(None, parts), None):
                yield name, part


def output_axes(owner: nn.Module, weight: torch.Tensor) -> list[int]:
    """Never a kernel's axes, where short inputs leave taps unused, nor a layer's inputs, which may be dead units."""
    if weight.dim() < 2 or isinstance(owner, compat.RNNBase | compat.RNNCellBase):
        return []
    if layers.is_builtin(owner):
        return [1 if getattr(owner, "transposed", False) else 0]
    return [0, weight.dim() - 1] if weight.dim() < 4 else []


def dead_part(alive: torch.Tensor, axis: int, shape: torch.Size) -> str | None:
    with unobserved():
        for pieces, word in _PARTS.items() if alive.any() and not alive.all() else ():
            size = len(alive) // pieces
            is_wide = (size >= MIN_PART or len(shape) > 2) and shape.numel() // pieces >= MIN_PART * MIN_PART
            if len(alive) % pieces == 0 and is_wide:
                rows = alive.view(pieces, size)
                dead = [index for index in range(pieces) if not rows[index].any()]
                # Random dead units leave holes everywhere; a dropped chunk leaves the others whole.
                if dead and all(index in dead or rows[index].all() for index in range(pieces)):
                    return f"a whole {word} ({dead[0] * size}:{(dead[0] + 1) * size} along axis {axis})"
    return None
