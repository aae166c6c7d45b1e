"""Which parameters learn, and for each one that does not, why."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import nn

from torchdoctor.records.common import Weight
from torchdoctor.records.gradient import DeadInitialisation, GraphCut, Idle, ZeroGradient
from torchdoctor.source import mentions
from torchdoctor.worker import channel, compat
from torchdoctor.worker.loading.guessing import Passthrough
from torchdoctor.worker.loading.inputs import Inputs
from torchdoctor.worker.loading.session import reseed
from torchdoctor.worker.loading.subject import Subject
from torchdoctor.worker.loading.templates import STEPS
from torchdoctor.worker.loading.vocabulary import role_of
from torchdoctor.worker.observers.flow import Cut, Flow
from torchdoctor.worker.observers.lineage import is_freed_graph_error
from torchdoctor.worker.probes import stepping
from torchdoctor.worker.tracing import layers
from torchdoctor.worker.tracing.events import place_of
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import tracer, unobserved

SEEDS, MAX_RETRIES = 5, 4
MIN_PART = 4  # rows; fewer may all be dead ReLU units
LONG = 64  # steps
NARROW = 8  # a layer of this few units may start with all of them dead
_PRETRAINED = re.compile(r"pretrained(?!=False)|\bweights=(?!None)|hub\.load")
_FROZEN_ON_PURPOSE = re.compile(
    r"teacher|target|\bema|_ema|momentum|frozen|freez|backbone|pretrained|stop.?grad|\bsg\b|\bfixed|probe|"
    r"straight.?through|no.grad(?!\()|key_enc|encoder_k|_old|old_|reference|ref_model|prior|rnd",
    re.IGNORECASE,
)
_PARTS = {2: "half", 3: "third", 4: "quarter"}


class _Experiment:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._model = subject, subject.model.train()
        self.parameters = stepping.trainable(self._model)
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
            outputs = stepping.outputs_in(self._subject.forward(inputs))
        results = [*outputs, *stepping.kept_results(self._model, since)]
        reached, cuts = self.flow.reach(results)
        self.varies |= self._used not in (None, reached)
        self._used, self.reached, self.cuts = reached, self.reached | reached, self.cuts | cuts
        self.has_graph |= any(output.requires_grad for output in outputs)
        self._model.zero_grad()
        # What is kept for a later look, such as an attention map, must not stand in for the output.
        losses = [*outputs, *(result for result in results[len(outputs) :] if result.numel() == 1)]
        if (loss := stepping.loss_of(losses)) is not None:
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
            alive[axis] = stepping.any_along(gradient, axis) | alive.get(axis, False)
        if next(iter(alive.values())).any() if alive else stepping.any_along(gradient):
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


def probe(subject: Subject) -> None:
    channel.stage("tracing gradients")
    zeroed = stepping.perturb(subject.model)
    experiment = _Experiment(subject)
    for seed in range(SEEDS):
        try:
            experiment.step(seed)
        except RuntimeError as error:
            if not seed or not is_freed_graph_error(error):  # the training probe reports a graph that is carried over
                raise
            break
        if not experiment.starved() and next(experiment.dead_parts(), None) is None:
            break
    _rule_out_chance(subject, experiment)
    _report(subject, experiment)
    if any(experiment.parameters[name].dim() > 1 for name in zeroed):
        _probe_initialisation(subject, set(experiment.parameters) - set(experiment.starved()), zeroed)


def _rule_out_chance(subject: Subject, experiment: _Experiment) -> None:
    """A gradient may be zero because of the weights that were drawn, or the size that was guessed."""

    def zero() -> list[str]:
        return [name for name in experiment.starved() if name in experiment.touched]

    def try_with(inputs: Inputs) -> bool:
        try:
            with channel.held_back():
                experiment.step(0, inputs)
        except Exception as error:
            channel.debug(error)
            return False
        return True

    # ReLU units that are dead for one sign of their weights are alive for the other. A dropped chunk stays dead.
    narrow = [name for name in zero() if experiment.touched[name] and len(experiment.parameters[name]) <= NARROW]
    for name in *narrow[:MAX_RETRIES], *[name for name, _ in experiment.dead_parts()][:MAX_RETRIES]:
        layer = subject.model.get_submodule(name.rpartition(".")[0])
        _negate(layer)
        try_with(subject.inputs)
        _negate(layer)
    # A small image or a short sequence shrinks to one place, over which pooling and attention do nothing.
    if subject.recipe.guessed and (zero() or next(experiment.dead_parts(), None)):
        if any(tensor.dim() > 3 for _, tensor in subject.inputs.tensors()):
            experiment.size_is_fixed = not try_with(subject.inputs.changed(_with_sides_doubled))
        elif any(STEPS in tensor.shape for _, tensor in subject.inputs.tensors()):
            try_with(subject.inputs.changed(_with_more_steps))


def _negate(layer: nn.Module) -> None:
    with unobserved():
        for parameter in layer.parameters(recurse=False):
            if parameter.is_floating_point():
                parameter.data.neg_()


def _with_sides_doubled(_: str, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dim() < 4 or not tensor.is_floating_point():
        return tensor
    return tensor.new_empty((*tensor.shape[:-2], 2 * tensor.shape[-2], 2 * tensor.shape[-1])).uniform_()


def _with_more_steps(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if role_of(name) == "lengths":
        return tensor + (LONG - STEPS)
    for axis in (axis for axis, size in enumerate(tensor.shape) if size == STEPS):
        tensor = tensor.index_select(axis, torch.arange(LONG) % STEPS)
    return tensor


def _report(subject: Subject, experiment: _Experiment) -> None:
    model, flow = subject.model, experiment.flow
    behind: dict[int, tuple[Cut, list[Weight]]] = {}
    idle: dict[str, list[str]] = defaultdict(list)
    zero: list[str] = []
    starved = experiment.starved()
    for name in starved:
        parameter = experiment.parameters[name]
        cut = flow.blame(parameter, experiment.cuts)
        if cut and (name not in experiment.touched or cut.kind == "flat"):
            behind.setdefault(cut.bit, (cut, []))[1].append(layers.weight(model, name))
        elif name in experiment.touched:
            zero.append(name)
        else:
            idle[_widest_idle_owner(name, experiment)].append(name)
    for cut, weights in behind.values():
        operation = cut.origin.describe()
        deliberate = _is_deliberate(cut, weights, experiment.has_graph)
        channel.send(GraphCut(cut.kind, operation, cut.tensor, tuple(weights), deliberate))
    for owner, names in idle.items():
        used = next(filter(None, (flow.first_use(experiment.parameters[name]) for name in names)), None)
        weights = [layers.weight(model, name) for name in names]
        if called := place_of(used):
            parameter = experiment.parameters[names[0]]
            is_kept = flow.is_offered(parameter) or bool(experiment.reached & flow.bit(parameter))
            referenced = is_kept or mentions.may_be_used_in_a_branch(called)
        else:
            referenced = experiment.varies or is_referenced(model, subject.files, owner)
        channel.send(Idle(owner, layers.weight(model, owner).built, tuple(weights), called, referenced))
    for names, part in (*([(zero, None)] if zero else []), *(([name], part) for name, part in experiment.dead_parts())):
        used = flow.first_use(experiment.parameters[names[-1]])
        weights = [layers.weight(model, name) for name in names]
        channel.send(ZeroGradient(tuple(weights), place_of(used), part, _excuse(subject, experiment, names)))


def _excuse(subject: Subject, experiment: _Experiment, names: list[str]) -> str | None:
    if experiment.varies:
        return "the model picks its path at random, so their turn may come"
    if any(isinstance(module, Passthrough) for module in subject.model.modules()):
        return "`passthrough()` stands in for a module that may give them a part"
    if subject.recipe.init_guessed and experiment.size_is_fixed:
        return "the guessed size of image may be too small for them to matter"
    if all(_is_last_of_its_kind(subject.model, name, experiment) for name in names):
        return "only in the last of several blocks, of whose result a part may be read on purpose"
    return None


def _is_last_of_its_kind(model: nn.Module, name: str, experiment: _Experiment) -> bool:
    """Where only a class token is read, what the last block does to the other tokens makes no difference."""
    parts = name.split(".")
    for depth, part in enumerate(parts[:-1]):
        blocks = model.get_submodule(".".join(parts[:depth]))
        if isinstance(blocks, nn.ModuleList) and len(blocks) > 1 and part == str(len(blocks) - 1):
            twin = ".".join([*parts[:depth], str(len(blocks) - 2), *parts[depth + 1 :]])
            if experiment.learns_wholly(twin):
                return True
    return False


def _widest_idle_owner(name: str, experiment: _Experiment) -> str:
    parts = name.split(".")
    for depth in range(1, len(parts)):
        prefix = ".".join(parts[:depth])
        inside = [other for other in experiment.parameters if other.startswith(prefix + ".")]
        if not any(other in experiment.touched for other in inside):
            return prefix
    return name


def is_referenced(model: nn.Module, files: set[str], path: str) -> bool:
    """Whether code that did not run may use it: another method, a branch, or a caller."""
    parent, _, attribute = path.rpartition(".")
    owner = model.get_submodule(parent)
    if layers.is_builtin(owner) or layers.file_of(owner) not in files:
        return True  # an item of a container, or a part of a library's model
    return mentions.is_attribute_read(files, attribute, type(owner))


def _is_deliberate(cut: Cut, weights: list[Weight], has_graph: bool) -> bool:
    if cut.origin.site is None or cut.kind == "function":
        return True
    if cut.kind in ("discrete", "no_grad") and not has_graph:  # a model that only predicts
        return True
    words = [mentions.surroundings(cut.origin.site.span), *(weight.name for weight in weights[:1])]
    built = mentions.node_at(weights[0].built) if weights[0].built else None
    is_pretrained = built is not None and _PRETRAINED.search(ast.unparse(built))
    return cut.kind in ("detach", "no_grad") and bool(is_pretrained or _FROZEN_ON_PURPOSE.search("\n".join(words)))


def _probe_initialisation(subject: Subject, able: set[str], zeroed: list[str]) -> None:
    """From the real starting values, give noise to whatever gets a gradient, until nothing more does."""
    subject.rebuild()
    experiment = _Experiment(subject)
    stuck = able
    for seed in range(len(zeroed) + 1):
        experiment.step(seed)
        before, stuck = stuck, able & set(experiment.starved())
        if not stuck or (seed and stuck == before):
            break
        with unobserved():
            for name in set(zeroed) - stuck:
                stepping.add_noise(experiment.parameters[name])
    if causes := [name for name in zeroed if name in stuck and experiment.parameters[name].dim() > 1]:
        with compat.functions_off():
            origin = facts(experiment.parameters[causes[-1]]).origin
        weights = tuple(layers.weight(subject.model, name) for name in experiment.parameters if name in stuck)
        channel.send(DeadInitialisation(weights, place_of(origin)))
