"""Parameters that an optimizer holds and no gradient reaches, and why: a cut, disuse, or a gradient of zero."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from torchdoctor.records.common import Observation, Span, Weight
from torchdoctor.records.gradient import GraphCut, UnusedParameters, ZeroGradient
from torchdoctor.source import mentions
from torchdoctor.worker import channel
from torchdoctor.worker.analyses.flow import Cut, Flow
from torchdoctor.worker.analyses.learning import dead_part, output_axes
from torchdoctor.worker.probes import gradients
from torchdoctor.worker.script.loop import Backward, Forward, Loop, Watcher
from torchdoctor.worker.script.models import is_loaded, owner_of, weight_of
from torchdoctor.worker.script.updates import Update, parameters_of
from torchdoctor.worker.script.values import is_readable
from torchdoctor.worker.subject import step
from torchdoctor.worker.tracing import layers
from torchdoctor.worker.tracing.events import place_of
from torchdoctor.worker.tracing.tracer import unobserved

TRACED_STEPS = 3
MIN_STEPS_FOR_ZERO = 5  # a zeroed last layer has to learn before the ones below it can
_FIXED_ON_PURPOSE = re.compile(
    r"teacher|target_?(net|model|q|critic|actor|enc|pol)|\bema(\b|_)|_ema\b|momentum_|frozen|freez|\bfixed|probe|reservoir|"
    r"stop.?grad|perceptual|vgg|ref_model|reference",
    re.IGNORECASE,
)
_BACKBONE = re.compile("backbone|pretrained|extractor", re.IGNORECASE)


def why_fixed(model: nn.Module, name: str, place: Span | None) -> str | None:
    """Any sign that the script means this parameter not to learn."""
    owner = owner_of(model, name)
    if not owner.training:
        return "it is in eval mode"
    above = (model.get_submodule(".".join(name.split(".")[:depth])) for depth in range(name.count(".") + 1))
    if is_loaded(owner) or any(
        is_loaded(part) and not layers.is_builtin(part) for part in above if "config" in vars(part)
    ):
        return "its weights were loaded"
    words = "\n".join((layers.path_of(owner), mentions.surroundings(place) if place else ""))
    said = _FIXED_ON_PURPOSE.search(words)
    return f"the code says `{said[0].strip('_')}`" if said else None


@dataclass
class _Starved:
    """Described at once, since the model may be gone when the script returns."""

    weight: Weight
    owner: str  # the widest part of the model in which nothing learns
    is_referenced: bool
    used: Span | None = None
    cut: Cut | None = None
    is_meant: bool = False


@dataclass
class _Zero:
    weight: Weight
    used: Span | None
    rows: torch.Tensor  # which have had a gradient
    part: str | None
    steps: int = 1


class Gradients(Watcher):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._flow = Flow([])
        self._is_tracing = False
        self._followed: set[int] = set()
        self._reached = self._cuts = 0  # by the latest loss
        self._fed: set[int] = set()
        self._starved: dict[int, _Starved] = {}
        self._zero: dict[int, _Zero] = {}

    def forward_starting(self, forward: Forward) -> None:
        if self.loop.step < TRACED_STEPS and forward.use.calls_this_step == 1:
            self._follow([*forward.model.parameters()])

    def _follow(self, parameters: list[torch.Tensor]) -> None:
        if not self._is_tracing:
            self._is_tracing = True
            self.loop.attach(self._flow)
        held = (parameter for optimizer in list(self.loop.updates.optimizers) for parameter in parameters_of(optimizer))
        for parameter in *parameters, *(parameter for parameter in held if id(parameter) not in self._followed):
            if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                self._flow.follow(parameter)
                self._followed.add(id(parameter))

    def backward_starting(self, backward: Backward) -> None:
        if self._is_tracing:
            self._reached, self._cuts = self._flow.reach(backward.roots)
        if backward.accumulates:
            self._fed.update(map(id, backward.leaves))

    def updated(self, update: Update) -> None:
        self._fed.update(id(parameter) for parameter in update.parameters if parameter.grad is not None)
        if self._is_tracing and update.optimizer and self.loop.backwards:
            self._describe([p for p in update.parameters if p.requires_grad and id(p) not in self._fed])
        if self.loop.values_are_sound:
            self._watch_zeros(update)
        if update.step < TRACED_STEPS:
            self._follow([])
        elif self._is_tracing and update.step > TRACED_STEPS:
            self._is_tracing = False
            self.loop.detach(self._flow)

    def explains(self, error: BaseException) -> bool:
        if not (self.loop.failed_backward and self._is_tracing and "does not require grad" in str(error)):
            return False
        self._describe([p for _, _, p in self.loop.models.named_parameters() if id(p) in self._followed])
        behind = [starved for starved in self._starved.values() if starved.cut]
        self._starved.clear()
        for starved in behind:
            starved.is_meant = False
        for cut in list(_cuts(behind))[-1:]:  # the last layer's: it is the one that left the loss with no graph
            channel.send(cut)
        return bool(behind)

    def is_cut(self, parameters: list[int]) -> bool:
        return any(key in self._starved and self._starved[key].cut for key in parameters)

    def _describe(self, parameters: list[torch.Tensor]) -> None:
        wanted = set(map(id, parameters)) & self._followed
        learning = {id(model) for model, _, p in self.loop.models.named_parameters() if id(p) in self._fed and wanted}
        for model, name, parameter in self.loop.models.named_parameters() if wanted else ():
            if id(parameter) not in wanted:
                continue
            cut = self._flow.blame(parameter, self._cuts)
            # Every script logs its loss. An escape is to blame only inside a model, or if nothing at all learns.
            if cut and not self._flow.bit(parameter) & self._reached and not cut.origin.in_forward and learning:
                cut = None
            owner = self._widest_idle(model, name)
            is_referenced = id(model) not in learning or gradients.is_referenced(model, self.loop.models.files, owner)
            starved = _Starved(weight_of(model, name), f"{layers.path_of(model)}.{owner}", is_referenced, cut=cut)
            starved.used = place_of(self._flow.first_use(parameter))
            if cut and cut.kind in ("detach", "no_grad", "data") and learning:
                # Nobody puts `no_grad` round one part of a model that learns by accident.
                is_backbone = cut.kind == "no_grad" or _BACKBONE.search(starved.weight.name)
                starved.is_meant = bool(is_backbone or why_fixed(model, name, place_of(cut.origin)))
            self._starved[id(parameter)] = starved

    def _widest_idle(self, model: nn.Module, name: str) -> str:
        parts = name.split(".")
        prefixes = (".".join(parts[:depth]) for depth in range(1, len(parts)))
        idle = (p for p in prefixes if self._fed.isdisjoint(map(id, model.get_submodule(p).parameters())))
        return next(idle, name)

    def _watch_zeros(self, update: Update) -> None:
        """Only matrices: the bias under a difference of two scores cancels exactly, and harmlessly."""
        if update.step > 1 and not self._zero:
            return
        changing = set(map(id, update.parameters))
        for model, name, parameter in self.loop.models.named_parameters():
            gradient, zero = parameter.grad, self._zero.get(id(parameter))
            if id(parameter) not in changing or gradient is None or gradient.is_sparse or not is_readable(gradient):
                continue
            if zero is None and (update.step > 1 or parameter.dim() < 2 or id(parameter) not in self._followed):
                continue
            axes = [] if self._flow.is_picked_from(parameter) else output_axes(owner_of(model, name), gradient)
            with unobserved():
                rows = step.any_along(gradient, *axes[:1]) | (zero.rows if zero else False)
                is_dead = not rows.any()
            part = dead_part(rows, axes[0], parameter.shape) if axes and parameter.numel() else None
            self._zero.pop(id(parameter), None)
            if is_dead or part:
                used, steps = place_of(self._flow.first_use(parameter)), zero.steps + 1 if zero else 1
                self._zero[id(parameter)] = _Zero(weight_of(model, name), used, rows, part, steps)

    def conclusions(self) -> Iterator[Observation]:
        starved = [each for key, each in self._starved.items() if key not in self._fed]
        yield from _cuts([each for each in starved if each.cut])
        if self._fed.isdisjoint(self._followed):  # the optimizer is at fault, or the loop
            return
        by_owner: dict[str, list[_Starved]] = defaultdict(list)
        for each in starved:
            by_owner[each.owner] += [] if each.cut else [each]
        for owner, group in by_owner.items():
            if group:
                weights, used = tuple(each.weight for each in group), next((e.used for e in group if e.used), None)
                yield UnusedParameters(owner, weights[0].built, weights, used, group[0].is_referenced)
        zeros = [zero for zero in self._zero.values() if zero.steps >= MIN_STEPS_FOR_ZERO]
        if self.loop.values_are_sound:
            yield from (ZeroGradient((zero.weight,), zero.used, zero.part) for zero in zeros if zero.part)
            if whole := [zero for zero in zeros if not zero.part]:
                yield ZeroGradient(tuple(zero.weight for zero in whole), whole[-1].used)


def _cuts(behind: list[_Starved]) -> Iterator[GraphCut]:
    groups: dict[int, list[_Starved]] = defaultdict(list)
    for starved in behind:
        groups[id(starved.cut)].append(starved)
    for group in groups.values():
        cut = group[0].cut
        assert cut
        deliberate = cut.origin.site is None or cut.kind == "function" or all(each.is_meant for each in group)
        yield GraphCut(cut.kind, cut.origin.describe(), cut.tensor, tuple(each.weight for each in group), deliberate)
