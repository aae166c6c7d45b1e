"""Which parameters learn, and for each one that does not, why."""

from collections import defaultdict

from torch import nn

from torchdoctor.records.common import Weight
from torchdoctor.records.gradient import DeadInitialisation, GraphCut, UnusedParameters, ZeroGradient
from torchdoctor.source import mentions
from torchdoctor.source.call_sites import Project
from torchdoctor.worker import channel, compat
from torchdoctor.worker.analyses.flow import Cut
from torchdoctor.worker.analyses.graphs import is_freed_graph_error
from torchdoctor.worker.analyses.learning import Experiment
from torchdoctor.worker.probes import excuses
from torchdoctor.worker.subject import step
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing import layers
from torchdoctor.worker.tracing.events import place_of
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import unobserved

SEEDS = 5


def probe(subject: Subject) -> None:
    channel.stage("tracing gradients")
    zeroed = step.perturb(subject.model)
    experiment = Experiment(subject)
    for seed in range(SEEDS):
        try:
            experiment.step(seed)
        except RuntimeError as error:
            if not seed or not is_freed_graph_error(error):  # the training probe reports a graph that is carried over
                raise
            break
        if not experiment.starved() and next(experiment.dead_parts(), None) is None:
            break
    excuses.rule_out_chance(subject, experiment)
    _report(subject, experiment)
    if any(experiment.parameters[name].dim() > 1 for name in zeroed):
        _probe_initialisation(subject, set(experiment.parameters) - set(experiment.starved()), zeroed)


def _report(subject: Subject, experiment: Experiment) -> None:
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
        deliberate = excuses.is_deliberate(cut, weights, experiment.has_graph)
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
        channel.send(UnusedParameters(owner, layers.weight(model, owner).built, tuple(weights), called, referenced))
    for names, part in (*([(zero, None)] if zero else []), *(([name], part) for name, part in experiment.dead_parts())):
        used = flow.first_use(experiment.parameters[names[-1]])
        weights = [layers.weight(model, name) for name in names]
        channel.send(ZeroGradient(tuple(weights), place_of(used), part, excuses.for_zero(subject, experiment, names)))


def _widest_idle_owner(name: str, experiment: Experiment) -> str:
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
    callers = Project(layers.file_of(model)).callers(type(model).__name__) if layers.file_of(model) in files else []
    return mentions.is_attribute_read({*files, *callers}, attribute, type(owner))


def _probe_initialisation(subject: Subject, able: set[str], zeroed: list[str]) -> None:
    """From the real starting values, give noise to whatever gets a gradient, until nothing more does."""
    subject.rebuild()
    experiment = Experiment(subject)
    stuck = able
    for seed in range(len(zeroed) + 1):
        experiment.step(seed)
        before, stuck = stuck, able & set(experiment.starved())
        if not stuck or (seed and stuck == before):
            break
        with unobserved():
            for name in set(zeroed) - stuck:
                step.add_noise(experiment.parameters[name])
    if causes := [name for name in zeroed if name in stuck and experiment.parameters[name].dim() > 1]:
        with compat.functions_off():
            origin = facts(experiment.parameters[causes[-1]]).origin
        weights = tuple(layers.weight(subject.model, name) for name in experiment.parameters if name in stuck)
        channel.send(DeadInitialisation(weights, place_of(origin)))
