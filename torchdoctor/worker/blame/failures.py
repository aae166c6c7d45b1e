"""Describe an exception from the user's code: what it was, and where its cause lies."""

import ast
import os
import sys
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from torchdoctor.records.common import Span
from torchdoctor.records.crash import Phase, Raised
from torchdoctor.records.reasons import Reason, Unchecked
from torchdoctor.source import mentions
from torchdoctor.source.paths import is_ours
from torchdoctor.worker import compat
from torchdoctor.worker.blame.requirements import requirements_of
from torchdoctor.worker.devices import limits
from torchdoctor.worker.guards.network import NetworkBlocked
from torchdoctor.worker.tracing import layers, sites
from torchdoctor.worker.tracing.containers import tensors_in
from torchdoctor.worker.tracing.storages import facts, operand
from torchdoctor.worker.tracing.tracer import failed_calls, failed_modules

MAX_TEXT = 400
_PACKED_REMEDY = "apply the layer to the sequence's data: `packed = packed._replace(data=layer(packed.data))`"
_DISTRIBUTED = os.path.join("torch", "distributed")
_UNPACK = "unpack it first: recurrent and attention layers return two things"
CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_DISTRIBUTIONS = {"cv2": "opencv-python", "PIL": "pillow", "sklearn": "scikit-learn", "skimage": "scikit-image"}
_DISTRIBUTIONS |= {"absl": "absl-py", "bs4": "beautifulsoup4", "dotenv": "python-dotenv"}
_DISTRIBUTIONS |= {"yaml": "pyyaml", "flash_attn": "flash-attn", "pytorch_lightning": "pytorch-lightning"}
# Never suggest installing a stranger's package of the same name as the user's own module.
_USUALLY_LOCAL = {"utils", "util", "model", "models", "config", "layers", "modules", "common", "src", "lib", "core"}
_OF_THE_MACHINE = (ImportError, OSError, Unchecked, SystemExit, EOFError)


def text_of(error: BaseException) -> str:
    try:
        text = " ".join(str(error).split())
    except Exception as unprintable:
        text = f"(its text raises {type(unprintable).__name__})"
    return text if len(text) <= MAX_TEXT else text[:MAX_TEXT] + "..."


def reason(error: BaseException) -> Reason:
    """An exception, as the reason why something was not checked."""
    if isinstance(error, Unchecked):
        return error.reason
    if folder := mere_folder(error):
        return Reason("only-a-folder", folder)
    if isinstance(error, ModuleNotFoundError) and error.name:
        name = error.name.partition(".")[0]
        if name in sys.modules or name.startswith("_") or name in _USUALLY_LOCAL:
            return Reason("missing-module", error.name)
        return Reason("missing-package", name, _DISTRIBUTIONS.get(name, name))
    found = limits.reason_for(error) or Reason("exception", type(error).__name__, text_of(error))
    return replace(found, at=next((site.span for site in sites.raised_at(error)), None))


def is_of_the_machine(error: BaseException | None) -> bool:
    """A missing package, file, network or process group says nothing about the model."""
    while error:
        needs_peers = any(_DISTRIBUTED in frame.f_code.co_filename for frame in sites.frames_of(error)[:1])
        if isinstance(error, (*_OF_THE_MACHINE, NetworkBlocked)) or needs_peers or limits.reason_for(error):
            return True
        if mere_folder(error):
            return True
        error = error.__cause__
    return False


def mere_folder(error: BaseException) -> str | None:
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


def describe(error: BaseException, during: Phase) -> Raised:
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
    built = sites.span_of(layers.construction_of(layer).site) if layer is not None else None
    name = f"`{layers.path_of(layer)}`" if layer is not None else "the operation"
    if isinstance(layer, CONTAINERS):
        return built, f"{name} is an nn.{type(layer).__name__}, which cannot be called", "use `nn.Sequential`, or loop"
    if _involves_packed_sequence(error):
        return None, "a PackedSequence is a tuple, not a tensor: its fields cannot be set either", _PACKED_REMEDY
    if (modules := failed_modules(error)) and layer is not None and modules[0][1] and type(modules[0][1][0]) is tuple:
        return None, f"{name} was given a tuple", _UNPACK
    pairs = [n for n, v in values_in_failing_code(error).items() if type(v) is tuple and tensors_in(v)]
    if pairs and isinstance(error, TypeError | AttributeError) and "tuple" in str(error):
        return None, f"`{pairs[0]}` is a tuple, not a tensor", _UNPACK
    if fixed := next((d for d in requirements_of(error) if d.kind == "size" and d.meaning), None):
        detail = f"{name} expects {fixed.want} {fixed.meaning} and gets {fixed.got}"
        if fixed.of_state:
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
    values = values_in_failing_code(error).values()
    return isinstance(error, AttributeError | TypeError) and any(isinstance(v, PackedSequence) for v in values)


def values_in_failing_code(error: BaseException) -> dict[str, Any]:
    """The local variables that the failing expression names."""
    places = sites.raised_at(error)
    node = mentions.node_at(places[0].span) if places else None
    frame = next((frame for frame in sites.frames_of(error) if sites.is_users(frame.f_code.co_filename)), None)
    names = {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)} if node else set()
    return {name: value for name, value in frame.f_locals.items() if name in names} if frame else {}
