"""Describe an exception from the user's code, and decide whether it is the model's doing or that of a guess."""

import ast
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from torchdoctor.records.common import Span
from torchdoctor.records.crash import Raised
from torchdoctor.source import mentions, reading
from torchdoctor.source.paths import is_ours
from torchdoctor.worker import compat
from torchdoctor.worker.devices import limits
from torchdoctor.worker.guards.network import NetworkBlocked
from torchdoctor.worker.loading.demands import Demand, demands_of
from torchdoctor.worker.loading.search import Outcome, furthest
from torchdoctor.worker.loading.siblings import Skipped
from torchdoctor.worker.tracing import layers, sites
from torchdoctor.worker.tracing.events import tensors_in
from torchdoctor.worker.tracing.storages import facts, operand
from torchdoctor.worker.tracing.tracer import failed_calls, failed_modules

MAX_TEXT = 400
_PACKED_REMEDY = "apply the layer to the sequence's data: `packed = packed._replace(data=layer(packed.data))`"
_DISTRIBUTED = os.path.join("torch", "distributed")
_UNPACK = "unpack it first: recurrent and attention layers return two things"
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_DISTRIBUTIONS = {"cv2": "opencv-python", "PIL": "pillow", "sklearn": "scikit-learn", "skimage": "scikit-image"}
_DISTRIBUTIONS |= {"absl": "absl-py", "bs4": "beautifulsoup4", "dotenv": "python-dotenv"}
_DISTRIBUTIONS |= {"yaml": "pyyaml", "flash_attn": "flash-attn", "pytorch_lightning": "pytorch-lightning"}
# Never suggest installing a stranger's package of the same name as the user's own module.
_USUALLY_LOCAL = {"utils", "util", "model", "models", "config", "layers", "modules", "common", "src", "lib", "core"}
_OF_THE_MACHINE = (ImportError, OSError, Skipped, SystemExit, EOFError)


def text_of(error: BaseException) -> str:
    try:
        text = " ".join(str(error).split())
    except Exception:
        text = ""
    return text if len(text) <= MAX_TEXT else text[:MAX_TEXT] + "..."


def summary(error: BaseException) -> str:
    """One line, for the reason why something was not checked."""
    if folder := _mere_folder(error):
        return f"it needs `{folder}`, and found only a folder of that name"
    if isinstance(error, ModuleNotFoundError) and error.name:
        name = error.name.partition(".")[0]
        if name in sys.modules or name.startswith("_") or name in _USUALLY_LOCAL:
            return f"it imports `{error.name}`, which was not found: add its folder to PYTHONPATH"
        return f"it needs `{name}`, which is not installed (pip install {_DISTRIBUTIONS.get(name, name)})"
    if isinstance(error, Skipped):
        return text_of(error)
    places = sites.raised_at(error)
    where = f" at {reading.file_and_line(places[0].code.co_filename, places[0].line)}" if places else ""
    if reason := limits.reason_for(error):
        return f"{reason} ({where.strip()})" if where else reason
    return f"{type(error).__name__}{where}: {text_of(error)}".rstrip(": ")


def is_of_the_machine(error: BaseException | None) -> bool:
    """A missing package, file, network or process group says nothing about the model."""
    while error:
        needs_peers = any(_DISTRIBUTED in frame.f_code.co_filename for frame in sites.frames_of(error)[:1])
        if isinstance(error, (*_OF_THE_MACHINE, NetworkBlocked)) or needs_peers or limits.reason_for(error):
            return True
        if _mere_folder(error):
            return True
        error = error.__cause__
    return False


def _mere_folder(error: BaseException) -> str | None:
    """Where a package is not installed, any folder of its name imports as an empty one: `wandb/`, for instance."""
    if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
        spec = error.obj.__spec__
        if spec and spec.submodule_search_locations is not None and not vars(error.obj).get("__file__"):
            return spec.name
    return None


def is_our_own(error: BaseException) -> bool:
    """Raised by our code itself, rather than by torch or the user's code beneath it."""
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    passed_on = failed_calls(error) or failed_modules(error) or sites.raised_at(error)
    return entry is not None and is_ours(entry.tb_frame.f_code.co_filename) and not passed_on


def describe(error: BaseException, during: str) -> Raised:
    calls, modules = failed_calls(error), failed_modules(error)
    call = calls[-1] if calls else None
    layer = modules[0][0] if modules and layers.is_builtin(modules[0][0]) else None
    with compat.functions_off():
        tensors = call.tensors() if call else tensors_in(modules[0][1]) if layer else []
        operands = tuple(operand(t, "weight" if isinstance(t, nn.Parameter) else "") for t in tensors[:4])
        cause, detail, remedy = _explain(error, layer, tensors)
    frames = tuple(site.span for site in sites.raised_at(error)[:4])
    operation = call.origin.describe() if call else None
    return Raised(type(error).__name__, text_of(error), during, frames, operation, operands, cause, detail, remedy)


def _explain(
    error: BaseException, layer: nn.Module | None, tensors: list[torch.Tensor]
) -> tuple[Span | None, str | None, str | None]:
    """The cause, if it lies elsewhere; what went wrong, in plain words; and the cure."""
    built = sites.span_of(layers.birth(layer).site) if layer is not None else None
    name = f"`{layers.path_of(layer)}`" if layer is not None else "the operation"
    if isinstance(layer, _CONTAINERS):
        return built, f"{name} is an nn.{type(layer).__name__}, which cannot be called", "use `nn.Sequential`, or loop"
    if _involves_packed_sequence(error):
        return None, "a PackedSequence is a tuple, not a tensor: its fields cannot be set either", _PACKED_REMEDY
    if (modules := failed_modules(error)) and layer is not None and modules[0][1] and type(modules[0][1][0]) is tuple:
        return None, f"{name} was given a tuple", _UNPACK
    pairs = [n for n, v in _values_in_failing_code(error).items() if type(v) is tuple and tensors_in(v)]
    if pairs and isinstance(error, TypeError | AttributeError) and "tuple" in str(error):
        return None, f"`{pairs[0]}` is a tuple, not a tensor", _UNPACK
    if fixed := next((d for d in demands_of(error) if d.kind == "size" and d.meaning), None):
        detail = f"{name} expects {fixed.want} {fixed.meaning} and gets {fixed.got}"
        if "state" in fixed.meaning:
            return None, detail, "make the state (layers × directions, batch, hidden size), and check `batch_first`"
        return built, detail, f"build it for {fixed.got}, or change what comes before it"
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    if len({tensor.dtype for tensor in floats}) > 1:
        odd = next(tensor for tensor in floats if tensor.dtype != torch.float32)
        kinds = " and ".join(dict.fromkeys(str(tensor.dtype).removeprefix("torch.") for tensor in floats))
        return _first_made(odd), f"{kinds} meet", "convert where the tensor is made, with `.float()` or `.to(x.dtype)`"
    return None, None, None


def _first_made(tensor: torch.Tensor) -> Span | None:
    origin = facts(tensor).widened or facts(tensor).origin
    return sites.span_of(origin.site) if origin else None


def _involves_packed_sequence(error: BaseException) -> bool:
    modules = failed_modules(error)
    if modules and layers.is_builtin(modules[0][0]):
        return isinstance((*modules[0][1], None)[0], PackedSequence) and not isinstance(modules[0][0], compat.RNNBase)
    values = _values_in_failing_code(error).values()
    return isinstance(error, AttributeError | TypeError) and any(isinstance(v, PackedSequence) for v in values)


def _values_in_failing_code(error: BaseException) -> dict[str, Any]:
    """The local variables that the failing expression names."""
    places = sites.raised_at(error)
    node = mentions.node_at(places[0].span) if places else None
    frame = next((frame for frame in sites.frames_of(error) if sites.is_users(frame.f_code.co_filename)), None)
    names = {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)} if node else set()
    return {name: value for name, value in frame.f_locals.items() if name in names} if frame else {}


def holds_for_any_arguments(error: BaseException) -> bool:
    """Whether a failure of the constructor could not come from the guesses that it was given."""
    if isinstance(error, NameError):
        return not isinstance(error, UnboundLocalError)
    if isinstance(error, AttributeError) and not _mere_folder(error):
        is_own = isinstance(error.obj, nn.Module) and sites.is_users(layers.file_of(error.obj))
        return is_own or isinstance(error.obj, ModuleType) or "Module.__init__()" in str(error)
    return isinstance(error, TypeError) and "is not a Module subclass" in str(error)


def certain_failure(attempts: Sequence[Sequence[Outcome]]) -> Outcome | None:
    """The failure that no input avoids, given each constructor guess's failed attempts. Usually there is none."""
    verdicts = [_certain(outcomes) for outcomes in attempts]
    places = {sites.raised_at(v.trial.error)[0].span if v and v.trial.error else None for v in verdicts}
    return verdicts[0] if len(places) == 1 and None not in places else None


def _certain(outcomes: Sequence[Outcome]) -> Outcome | None:
    best = furthest(outcomes)
    error = best.trial.error
    assert error
    places = sites.raised_at(error)
    if not places or is_of_the_machine(error):
        return None
    modules = failed_modules(error)
    if (modules and isinstance(modules[0][0], _CONTAINERS)) or (isinstance(error, NameError) and error.name):
        return best
    same_place = [o for o in outcomes if o.trial.error and sites.raised_at(o.trial.error)[:1] == places[:1]]
    calls = failed_calls(error)
    if calls and _meets_own_float64(calls[0].tensors()):
        return best
    if _touches_our_values(best):
        return None
    if sizes := [demand for demand in best.trial.demands if demand.kind == "size"]:
        return best if _size_is_fixed(sizes[0], [o for o in same_place if _like(o, best)]) else None
    if isinstance(error, AttributeError | TypeError):
        return best if _is_misuse(error) else None
    return best if (calls and "leaf Variable" in str(error)) or _is_view_of_strided(error) else None


def _meets_own_float64(tensors: list[torch.Tensor]) -> bool:
    """Guessed inputs are never float64, so a float32 weight that meets it has been sent it by the model."""
    weights = {tensor.dtype for tensor in tensors if isinstance(tensor, nn.Parameter)}
    return weights == {torch.float32} and any(tensor.dtype == torch.float64 for tensor in tensors)


def _like(outcome: Outcome, other: Outcome) -> bool:
    ranks = [[tensor.dim() for _, tensor in each.trial.inputs.tensors()] for each in (outcome, other)]
    return ranks[0] == ranks[1] and outcome.trial.progress >= other.trial.progress // 2


def _size_is_fixed(demand: Demand, outcomes: Sequence[Outcome]) -> bool:
    """Several input shapes reached the operation, and it met the same wrong size each time."""
    shapes = {tuple(tensor.shape[1:] for _, tensor in outcome.trial.inputs.tensors()) for outcome in outcomes}
    lone_layer = len(shapes) == 1 and bool(demand.meaning) and all(len(shape) == 1 for shape in next(iter(shapes)))
    return (len(shapes) > 1 or lone_layer) and all(demand in outcome.trial.demands for outcome in outcomes)


def _touches_our_values(outcome: Outcome) -> bool:
    """The failing code handles an input directly, and may have wanted another kind of thing."""
    assert outcome.trial.error
    ours = {id(argument.value) for argument in outcome.trial.inputs.arguments}
    ours |= {id(tensor) for _, tensor in outcome.trial.inputs.tensors()}
    named = _values_in_failing_code(outcome.trial.error).values()
    has_size = any(demand.kind == "size" for demand in outcome.trial.demands)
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
        isinstance(value, tuple) and tensors_in(value) for value in (*given, *_values_in_failing_code(error).values())
    )


def _is_view_of_strided(error: BaseException) -> bool:
    calls = failed_calls(error)
    return bool(calls) and calls[0].name == "view" and "not compatible" in str(error)
