"""Parameters that an optimizer holds and no gradient reaches, and why: a cut, disuse, or a gradient of zero."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import nn

from torchdoctor.records.common import Observation
from torchdoctor.records.gradient import GraphCut, ZeroGradient
from torchdoctor.worker import channel
from torchdoctor.worker.analyses.learning import Learning, Named
from torchdoctor.worker.script.loop import Backward, Forward, Loop, Watcher
from torchdoctor.worker.script.updates import Update, parameters_of
from torchdoctor.worker.script.values import is_readable
from torchdoctor.worker.tracing import layers

TRACED_STEPS = 3
MIN_STEPS_FOR_ZERO = 5  # a zeroed last layer has to learn before the ones below it can


class Gradients(Watcher):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._learning = Learning()
        self._is_tracing = False
        self._followed: set[int] = set()
        self._steps: Counter[int] = Counter()  # that each parameter has been through without learning
        self._cleared: set[int] = set()
        self._paths: dict[int, tuple[int, int]] = {}  # for each optimizer: what its last traced loss came through
        # For each optimizer too. Explained at once, since the model may be gone when the script returns.
        self._found: dict[int, tuple[object, list[tuple[Observation, set[int]]]]] = {}

    def forward_starting(self, forward: Forward) -> None:
        if self.loop.step < TRACED_STEPS and forward.use.calls_this_step == 1:
            self._follow([*forward.model.parameters()])

    def _follow(self, parameters: list[torch.Tensor]) -> None:
        if not self._is_tracing:
            self._is_tracing = True
            self.loop.attach(self._learning.flow)
        held = (parameter for optimizer in list(self.loop.updates.optimizers) for parameter in parameters_of(optimizer))
        for parameter in *parameters, *(parameter for parameter in held if id(parameter) not in self._followed):
            if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                self._learning.flow.follow(parameter)
                self._followed.add(id(parameter))

    def backward_starting(self, backward: Backward) -> None:
        learning = self._learning
        if self._is_tracing:
            learning.reached, learning.cuts = learning.flow.reach(backward.roots)
        if backward.accumulates:
            learning.fed.update(map(id, backward.leaves))

    def updated(self, update: Update) -> None:
        waiting = {id(p) for p in update.parameters if p.requires_grad} & self._followed - self._cleared
        if waiting and self.loop.backwards:
            self._note([named for named in self.loop.models.named_parameters() if id(named[2]) in waiting], update)
        if update.step < TRACED_STEPS:
            self._follow([])
        elif self._is_tracing and update.step > TRACED_STEPS:
            self._is_tracing = False
            self.loop.detach(self._learning.flow)

    def _note(self, waiting: list[Named], update: Update) -> None:
        learning, suspects = self._learning, set()
        for model, name, parameter in waiting:
            key, gradient = id(parameter), parameter.grad
            if gradient is not None and is_readable(gradient) and self.loop.values_are_sound:
                learning.note(layers.owner_of(model, name), parameter)
            elif key in learning.fed and key not in learning.rows:  # a step may clear its own gradients
                learning.learners.add(key)
            # Only of matrices: the bias under a difference of two scores cancels exactly, and harmlessly.
            if key in learning.fed and (parameter.dim() < 2 or not learning.is_suspect(parameter)):
                self._cleared.add(key)
            elif key in learning.fed:
                self._steps[key] += 1
                suspects.update([key] * (self._steps[key] >= MIN_STEPS_FOR_ZERO))
            elif update.optimizer and not learning.flow.is_written(parameter):
                suspects.add(key)
        turn = id(update.parameters[0])
        if self._is_tracing:
            self._paths[turn] = learning.reached, learning.cuts
        state = suspects, suspects & learning.fed, self._paths.get(turn, (0, 0))
        if turn not in self._found or self._found[turn][0] != state:
            learning.reached, learning.cuts = state[2]
            self._found[turn] = state, self._explain(suspects)

    def _explain(self, wanted: set[int]) -> list[tuple[Observation, set[int]]]:
        everything = list(self.loop.models.named_parameters()) if wanted else []
        suspects = (named for named in everything if id(named[2]) in wanted)
        found = self._learning.explain(suspects, everything, self.loop.models.files)
        return [(seen, {id(parameter) for _, _, parameter in group}) for seen, group in found]

    def _explained(self) -> Iterator[tuple[Observation, set[int]]]:
        return (each for _, found in self._found.values() for each in found)

    def explains(self, error: BaseException) -> bool:
        if not (self.loop.failed_backward and self._is_tracing and "does not require grad" in str(error)):
            return False
        for table in self._found, self._learning.fed, self._learning.learners, self._learning.rows:
            table.clear()  # this loss reaches nothing, whatever earlier ones did
        cuts = [seen for seen, _ in self._explain(self._followed) if isinstance(seen, GraphCut)]
        for cut in cuts[-1:]:  # the last layer's: it is the one that left the loss with no graph
            channel.send(cut)
        return bool(cuts)

    def is_cut(self, parameters: list[int]) -> bool:
        return any(isinstance(seen, GraphCut) and not keys.isdisjoint(parameters) for seen, keys in self._explained())

    def conclusions(self) -> Iterator[Observation]:
        """If nothing has had a gradient and nothing is cut, the optimizer is at fault, or the loop."""
        fed = self._learning.fed
        for seen, keys in self._explained():
            if isinstance(seen, ZeroGradient):
                yield from [seen] * self.loop.values_are_sound
            elif (isinstance(seen, GraphCut) and (seen.kind == "flat" or fed.isdisjoint(keys))) or (
                fed.isdisjoint(keys) and not fed.isdisjoint(self._followed)
            ):
                yield seen
