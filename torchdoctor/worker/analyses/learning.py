"""Which parameters, and which of their rows, get a gradient; and for each that does not, where it stops."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from torchdoctor.records.common import Observation, Weight
from torchdoctor.records.gradient import GraphCut, UnusedParameters, ZeroGradient
from torchdoctor.source import mentions
from torchdoctor.source.call_sites import Project
from torchdoctor.worker import compat
from torchdoctor.worker.analyses.flow import Cut, Flow
from torchdoctor.worker.analyses.recording import initialised_at
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.subject.preparation import any_along
from torchdoctor.worker.subject.step import outputs_in, random_projection, trainable
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing import holdings, layers
from torchdoctor.worker.tracing.events import place_of
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import tracer, unobserved

MIN_PART = 4  # rows; fewer may all be dead ReLU units
_PARTS = {2: "half", 3: "third", 4: "quarter"}
Named = tuple[nn.Module, str, nn.Parameter]  # a parameter, after its model and its name there


class Learning:
    """Fed by a probe's steps, or by a script's. It knows parameters by `id`, so that they can die."""

    def __init__(self) -> None:
        self.flow = Flow([])
        self.reached = self.cuts = 0  # the parameters that the loss depends on, and the cuts on their way
        self.fed: set[int] = set()  # those that have had a gradient, if only of zeros
        self.rows: dict[int, dict[int, torch.Tensor]] = {}  # for each output axis, the rows that got one
        self.varies = False
        self.learners: set[int] = set()
        self._last_reached: int | None = None

    def step(self, subject: Subject, seed: int = 0, inputs: Inputs | None = None) -> None:
        since, parameters = compat.next_node_number(), trainable(subject.model)
        for parameter in parameters.values():
            self.flow.follow(parameter)

        def loss_of(output: Any) -> Any:
            """A loop would add a loss that forward keeps. A kept attention map must not stand in for the output."""
            kept = [t for t in _kept_by(subject.model) if compat.node_number(t.grad_fn) >= since]
            reached, cuts = self.flow.reach([*outputs_in(output), *kept])
            self.varies |= inputs is None and self._last_reached not in (None, reached)
            self._last_reached = reached if inputs is None else self._last_reached
            self.reached, self.cuts = self.reached | reached, self.cuts | cuts
            tracer.remove(self.flow)
            own = subject.loss and subject.loss(output)
            return random_projection([output, *(t for t in kept if t.numel() == 1)]) if own is None else own

        with tracer.watching(self.flow):
            step = subject.step(inputs, seed, loss_of)
        with subject.lightly():
            step.backward()
        for name, parameter in parameters.items():
            self.note(layers.owner_of(subject.model, name), parameter)

    def note(self, owner: nn.Module, parameter: torch.Tensor) -> None:
        with unobserved():
            if (gradient := parameter.grad) is None:
                return
            self.fed.add(id(parameter))
            rows = self.rows.setdefault(id(parameter), {})
            is_unknown = facts(gradient).blank or gradient.is_sparse or not gradient.numel()
            for axis in [] if is_unknown or self.flow.is_picked_from(parameter) else _output_axes(owner, gradient):
                rows[axis] = any_along(gradient, axis) | rows.get(axis, False)
            if is_unknown or (next(iter(rows.values())).any() if rows else any_along(gradient.to_dense())):
                self.learners.add(id(parameter))

    def learns(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self.learners

    def dead_part(self, parameter: torch.Tensor) -> str | None:
        parts = (_dead_part(alive, axis, parameter.shape) for axis, alive in self.rows.get(id(parameter), {}).items())
        return next(filter(None, parts), None)

    def is_suspect(self, parameter: torch.Tensor) -> bool:
        return not self.learns(parameter) or self.dead_part(parameter) is not None

    def explain(
        self, suspects: Iterable[Named], everything: Sequence[Named], files: set[str]
    ) -> Iterator[tuple[Observation, list[Named]]]:
        """One observation for each cause, with the parameters that it accounts for."""
        learners = [parameter for _, _, parameter in everything if self.learns(parameter)]
        behind: dict[int, tuple[Cut, list[Named]]] = {}
        unused: dict[tuple[int, str], list[Named]] = defaultdict(list)
        zero: dict[tuple[int, str | None], list[Named]] = defaultdict(list)
        for named in suspects:
            model, name, parameter = named
            cut, is_fed = self.flow.blame(parameter, self.cuts), id(parameter) in self.fed
            # Every script logs its loss. An escape is to blame only inside a model, or if nothing at all learns.
            if cut and learners and not (self.flow.bit(parameter) & self.reached or cut.origin.in_forward):
                cut = None
            if part := self.dead_part(parameter):
                zero[id(parameter), part].append(named)
            elif cut and (not is_fed or cut.kind == "flat"):
                behind.setdefault(cut.bit, (cut, []))[1].append(named)
            elif is_fed:
                zero[id(model), None].append(named)
            else:
                unused[id(model), self._widest_unused(model, name)].append(named)
        yield from ((self._cut(cut, group, learners, files), group) for cut, group in behind.values())
        yield from ((self._unused(owner, group, files), group) for (_, owner), group in unused.items())
        for (_, part), group in zero.items():
            used, is_last = place_of(self.flow.first_use(group[-1][2])), all(map(self._is_in_last_block, group))
            varies = self.varies or all(self.flow.was_given_nothing(parameter) for _, _, parameter in group)
            yield (
                ZeroGradient(_weights(group), used, part, varies, is_last, blocked_by=_frozen_at_zero(group[-1])),
                group,
            )

    def _cut(self, cut: Cut, group: list[Named], learners: list[nn.Parameter], files: set[str]) -> GraphCut:
        before_or_after = cut.weights | cut.readers
        beside = Counter(learner.shape for learner in learners if not self.flow.bit(learner) & before_or_after)
        return GraphCut(
            cut.kind,
            cut.origin.describe(),
            cut.tensor,
            _weights(group),
            others_learn=bool(learners),
            are_loaded=all(is_given_weights(model, name, files) for model, name, _ in group),
            in_eval_mode=not any(layers.owner_of(model, name).training for model, name, _ in group),
            feeds_learners=any(self.flow.bit(learner) & cut.readers for learner in learners),
            is_compared=cut.is_compared,
            has_twin=not Counter(parameter.shape for _, _, parameter in group) - beside,
        )

    def _unused(self, owner: str, group: list[Named], files: set[str]) -> UnusedParameters:
        model, _, first = group[0]
        called = place_of(next(filter(None, (self.flow.first_use(parameter) for _, _, parameter in group)), None))
        if called:
            is_kept = (self.reached | self.flow.reach(_kept_by(model))[0]) & self.flow.bit(first)
            is_wanted = bool(is_kept) or self.flow.is_offered(first) or mentions.may_be_used_in_a_branch(called)
        else:
            is_wanted = self.varies or _is_read_elsewhere(model, files, owner)
        return UnusedParameters(layers.weight(model, owner), _weights(group), called, is_wanted)

    def _widest_unused(self, model: nn.Module, name: str) -> str:
        prefixes = (".".join(name.split(".")[:depth]) for depth in range(1, name.count(".") + 1))
        return next((p for p in prefixes if self.fed.isdisjoint(map(id, model.get_submodule(p).parameters()))), name)

    def _is_in_last_block(self, named: Named) -> bool:
        """Of a list of blocks, where the same parameter of the block before it learns wholly."""
        model, parts = named[0], named[1].split(".")
        for depth, part in enumerate(parts[:-1]):
            blocks = model.get_submodule(".".join(parts[:depth]))
            if isinstance(blocks, nn.ModuleList) and len(blocks) > 1 and part == str(len(blocks) - 1):
                twin = dict(blocks[-2].named_parameters()).get(".".join(parts[depth + 1 :]))
                if twin is not None and not self.is_suspect(twin):
                    return True
        return False


def _frozen_at_zero(named: Named) -> Weight | None:
    """In the module around it, as the second half of an adapter is."""
    model, name, _ = named
    prefix = ".".join(name.split(".")[:-2])
    with unobserved():
        for other, weight in model.get_submodule(prefix).named_parameters(prefix=prefix):
            if not weight.requires_grad and weight.dim() > 1 and not facts(weight).blank and not any_along(weight):
                made = layers.weight(model, other)
                return Weight(made.name, initialised_at(weight) or made.built)
    return None


def is_given_weights(model: nn.Module, name: str, files: set[str]) -> bool:
    """They have been loaded, or code that has not run would load them, or `--init` hands their module in."""
    path = name.split(".")[:-1]
    above = (model.get_submodule(".".join(path[:depth])) for depth in range(1, len(path) + 1))
    is_handed_in = any(layers.construction_of(module).site is None for module in above)
    return layers.is_loaded(model, name) or is_handed_in or mentions.loads_weights_into(files, path)


def _weights(group: list[Named]) -> tuple[Weight, ...]:
    return tuple(layers.weight(model, name) for model, name, _ in group)


def _kept_by(model: nn.Module) -> list[torch.Tensor]:
    with compat.functions_off():
        return [held.value for held in holdings.holdings(model) if getattr(held.value, "grad_fn", None)]


def _is_read_elsewhere(model: nn.Module, files: set[str], path: str) -> bool:
    """Whether code that did not run may use it: another method, a branch, or a caller."""
    owner, attribute = layers.owner_of(model, path), path.rpartition(".")[2]
    if layers.is_builtin(owner) or layers.file_of(owner) not in files:
        return True  # an item of a container, or a part of a library's model
    callers = Project(layers.file_of(model)).callers(type(model).__name__) if layers.file_of(model) in files else []
    return mentions.is_attribute_read({*files, *callers}, attribute, type(owner), hasattr(torch.Tensor, attribute))


def _output_axes(owner: nn.Module, weight: torch.Tensor) -> list[int]:
    """Never a kernel's axes, where short inputs leave taps unused, nor a layer's inputs, which may be dead units."""
    if weight.dim() < 2 or isinstance(owner, compat.RNNBase | compat.RNNCellBase):
        return []
    if layers.is_builtin(owner):
        return [1 if getattr(owner, "transposed", False) else 0]
    return [0, weight.dim() - 1] if weight.dim() < 4 else []


def _dead_part(alive: torch.Tensor, axis: int, shape: torch.Size) -> str | None:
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
