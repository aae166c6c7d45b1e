"""Decide whether a failure is the model's doing, or that of a guess."""

import ast
import inspect
import re
from collections.abc import Sequence
from fractions import Fraction
from types import ModuleType

import torch
from torch import nn

from torchdoctor.source import mentions, reading, syntax
from torchdoctor.worker.blame.failures import CONTAINERS, is_of_the_machine, mere_folder, values_in_failing_code
from torchdoctor.worker.blame.requirements import Requirement
from torchdoctor.worker.providers.file.discovery import is_module_class
from torchdoctor.worker.providers.guess.search import Outcome, furthest
from torchdoctor.worker.subject import signatures
from torchdoctor.worker.tracing import layers, sites
from torchdoctor.worker.tracing.containers import tensors_in
from torchdoctor.worker.tracing.tracer import failed_calls, failed_modules

_STAND_IN = re.compile(r"torch\.randn\(|passthrough\(\)|nn\.Linear\(")
_LIST = re.compile(r"(=|: )[\[(]\d")
_NAME = re.compile(r"(\w+)(?:=|': )")


def holds_for_any_arguments(error: BaseException) -> bool:
    """Whether a failure of the constructor could not come from the guesses that it was given."""
    if isinstance(error, NameError):
        return not isinstance(error, UnboundLocalError)
    if isinstance(error, AttributeError) and not mere_folder(error):
        is_own = isinstance(error.obj, nn.Module) and sites.is_users(layers.file_of(error.obj))
        return is_own or isinstance(error.obj, ModuleType) or "Module.__init__()" in str(error)
    return isinstance(error, TypeError) and "is not a Module subclass" in str(error)


def is_in_the_model(error: BaseException) -> bool:
    """Of a failure while building. Code that only fetches settings or files may fail for want of them."""
    if all(site.code.co_name == "<module>" for site in sites.raised_at(error)):
        return False
    in_a_module = any(isinstance(frame.f_locals.get("self"), nn.Module) for frame in sites.frames_of(error))
    return in_a_module or bool(failed_calls(error)) or holds_for_any_arguments(error)


def reads_imported_settings(error: BaseException) -> bool:
    """Whether the failing constructor reads a shared `cfg`, which the script that builds it would have filled."""
    if not (places := sites.raised_at(error)) or holds_for_any_arguments(error):
        return False
    code = places[0].code
    imports = (node for node in ast.walk(reading.tree_or_empty(code.co_filename)) if isinstance(node, ast.ImportFrom))
    imported = {name for node in imports for name in syntax.bound_names(node)}
    scope = next(frame.f_globals for frame in sites.frames_of(error) if frame.f_code is code)
    values = (scope[name] for name in imported.intersection(code.co_names, scope))
    return any(not (inspect.isroutine(v) or is_module_class(v) or _is_library(v)) for v in values)


def _is_library(value: object) -> bool:
    module = value if isinstance(value, ModuleType) else inspect.getmodule(value) if isinstance(value, type) else None
    return module is not None and not sites.is_users(getattr(module, "__file__", None) or "<")


def is_only_a_stub(model: nn.Module) -> bool:
    """Whether forward does nothing but raise, as in an agent that is used through `act` and `evaluate`."""
    forward = signatures.source_tree(type(model).forward)
    return (
        isinstance(forward, ast.FunctionDef)
        and isinstance(forward.body[-1], ast.Raise)
        and not any(isinstance(node, ast.Return) for node in ast.walk(forward))
    )


def certain_failure(attempts: Sequence[Sequence[Outcome]], guessed: str) -> Outcome | None:
    """The failure that no input avoids, given each constructor guess's failed attempts. Usually there is none.

    `guessed` is the text of those guesses.
    """
    verdicts = [_certain(outcomes, guessed) for outcomes in attempts]
    places = {sites.raised_at(v.trial.error)[0].span if v and v.trial.error else None for v in verdicts}
    # Sizes whose ratio moves with the guessed arguments would meet at some other arguments.
    sizes = (next((d for d in v.trial.requirements if d.kind == "size" and d.want), None) for v in verdicts if v)
    ratios = {Fraction(size.got, size.want) for size in sizes if size}
    return verdicts[0] if len(places) == 1 and None not in places and len(ratios) < 2 else None


def _certain(outcomes: Sequence[Outcome], guessed: str) -> Outcome | None:
    best = furthest(outcomes)
    error = best.trial.error
    assert error
    places = sites.raised_at(error)
    if not places or is_of_the_machine(error):
        return None
    modules = failed_modules(error)
    if (modules and isinstance(modules[0][0], CONTAINERS)) or (isinstance(error, NameError) and error.name):
        return best
    if _STAND_IN.search(guessed):  # it may be the wrong kind of thing altogether
        return None
    same_place = [o for o in outcomes if o.trial.error and sites.raised_at(o.trial.error)[:1] == places[:1]]
    calls = failed_calls(error)
    if calls and _meets_own_float64(calls[0].tensors()):
        return best
    if _touches_our_values(best):
        return None
    if sizes := [requirement for requirement in best.trial.requirements if requirement.kind == "size"]:
        # The search tries few values for a number, and none for the members of a tuple or a dict.
        is_untried = not all(isinstance(a.value, torch.Tensor | bool | None) for a in best.trial.inputs.arguments)
        if is_untried or _is_size_of_an_input(best, sizes[0]) or (guessed and _may_come_of(guessed, sizes[0], error)):
            return None
        return best if _size_is_fixed(sizes[0], [o for o in same_place if _like(o, best)]) else None
    if isinstance(error, AttributeError | TypeError):
        return best if _is_misuse(error) else None
    is_illegal = (calls and "leaf Variable" in str(error)) or "Legacy autograd function" in str(error)
    return best if is_illegal or _is_view_of_strided(error) else None


def _is_size_of_an_input(outcome: Outcome, requirement: Requirement) -> bool:
    """A layer that is handed a guess as it is would take another, though the search did not find it."""
    assert outcome.trial.error
    handed = [tensor for _, given in failed_modules(outcome.trial.error)[:1] for tensor in tensors_in(given)]
    ours = [tensor for _, tensor in outcome.trial.inputs.tensors()]
    position = slice(1, None) if requirement.of_state else slice(1)
    is_layer = any(layers.is_builtin(module) for module, _ in failed_modules(outcome.trial.error)[:1])
    return is_layer and any(tensor is guess for tensor in handed[position] for guess in ours)


def _may_come_of(guessed: str, requirement: Requirement, error: BaseException) -> bool:
    """Nothing makes a guessed list, or a lone size, agree with the other guesses. And most guessed sizes are even."""
    if requirement.of_state:
        return True
    return (
        bool(_LIST.search(guessed))
        or _is_sized_by_one_guess(error, guessed)
        or abs(requirement.got - requirement.want) == 1
    )


def _is_sized_by_one_guess(error: BaseException, guessed: str) -> bool:
    """As `nn.Linear(head_in, 2)` is, where no other layer is built from `head_in`."""
    modules = failed_modules(error)
    built = sites.span_of(layers.construction_of(modules[0][0]).site) if modules else None
    call = mentions.node_at(built) if built else None
    if not isinstance(call, ast.Call) or not (given := syntax.arguments_of(call)):
        return False
    if (name := syntax.last_name(given[0])) not in _NAME.findall(guessed):
        return False
    owners = (signatures.source_tree(type(module)) for module, _ in modules if not layers.is_builtin(module))
    calls = (node for node in ast.walk(next(owners, call)) if isinstance(node, ast.Call))
    return sum(any(syntax.last_name(a) == name for a in syntax.arguments_of(other)) for other in calls) < 2


def _meets_own_float64(tensors: list[torch.Tensor]) -> bool:
    """Guessed inputs are never float64, so a float32 weight that meets it has been sent it by the model."""
    weights = {tensor.dtype for tensor in tensors if isinstance(tensor, nn.Parameter)}
    return weights == {torch.float32} and any(tensor.dtype == torch.float64 for tensor in tensors)


def _like(outcome: Outcome, other: Outcome) -> bool:
    ranks = [[tensor.dim() for _, tensor in each.trial.inputs.tensors()] for each in (outcome, other)]
    return ranks[0] == ranks[1] and outcome.trial.progress >= other.trial.progress // 2


def _size_is_fixed(requirement: Requirement, outcomes: Sequence[Outcome]) -> bool:
    """Several input shapes reached the operation, and it met the same wrong size each time."""
    shapes = {tuple(tensor.shape[1:] for _, tensor in outcome.trial.inputs.tensors()) for outcome in outcomes}
    lone_layer = len(shapes) == 1 and bool(requirement.meaning) and all(len(shape) == 1 for shape in next(iter(shapes)))
    return (len(shapes) > 1 or lone_layer) and all(requirement in outcome.trial.requirements for outcome in outcomes)


def _touches_our_values(outcome: Outcome) -> bool:
    """The failing code handles an input directly, and may have wanted another kind of thing."""
    assert outcome.trial.error
    ours = {id(argument.value) for argument in outcome.trial.inputs.arguments}
    ours |= {id(tensor) for _, tensor in outcome.trial.inputs.tensors()}
    named = values_in_failing_code(outcome.trial.error).values()
    has_size = any(requirement.kind == "size" for requirement in outcome.trial.requirements)
    return not has_size and any(id(value) in ours for value in named) and not _is_missing_attribute(outcome.trial.error)


def _is_missing_attribute(error: BaseException) -> bool:
    frames = sites.frames_of(error)
    owner = frames[0].f_locals.get("self") if frames and frames[0].f_code.co_name == "__getattr__" else None
    return isinstance(error, AttributeError) and isinstance(owner, nn.Module) and sites.is_users(layers.file_of(owner))


def _is_misuse(error: BaseException) -> bool:
    """A tuple used as a tensor, or an attribute that nothing sets. A None or a number may well be a guess's fault."""
    if _is_missing_attribute(error):
        frame = sites.frames_of(error)[0]
        return not mentions.is_attribute_set(
            [site.code.co_filename for site in sites.raised_at(error)], frame.f_locals["name"]
        )
    modules = failed_modules(error)
    given = modules[0][1][:1] if modules and layers.is_builtin(modules[0][0]) else ()
    return any(
        isinstance(value, tuple) and tensors_in(value) for value in (*given, *values_in_failing_code(error).values())
    )


def _is_view_of_strided(error: BaseException) -> bool:
    calls = failed_calls(error)
    return bool(calls) and calls[0].name == "view" and "not compatible" in str(error)
