"""Whose fault the exception that ended a script is: the script's, a guard's, this machine's or ours."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace

import torch

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.crash import Phase, Raised
from torchdoctor.records.job import Script
from torchdoctor.records.reasons import Gap
from torchdoctor.source.paths import shown
from torchdoctor.source.reading import Unreadable, rejected_cells
from torchdoctor.worker import compat, guards
from torchdoctor.worker.blame import failures
from torchdoctor.worker.blame.requirements import requirements_of
from torchdoctor.worker.devices.machine import Unsimulated
from torchdoctor.worker.guards import network
from torchdoctor.worker.script.loop import Forward, Loop
from torchdoctor.worker.script.stand_ins import arguments, asking
from torchdoctor.worker.script.watchers.sources import Sources
from torchdoctor.worker.tracing import sites
from torchdoctor.worker.tracing.events import Call
from torchdoctor.worker.tracing.storages import operand
from torchdoctor.worker.tracing.tracer import failed_calls

_REFUSED_WRITE = re.compile(r"permission denied|unable to open database|cannot be opened|readonly database", re.I)
_OFFLINE = re.compile(r"offline|couldn't connect|cannot reach|outgoing traffic", re.I)
_WORKER_FRAME = re.compile(r'File "(.*)", line (\d+), in ')
_CLASS_LOSSES = {"cross_entropy", "nll_loss", "multi_margin_loss"}
_HANDLERS = ("hydra", "click", "typer", "lightning", "pytorch_lightning", "fire", "absl")


def beneath(error: BaseException) -> BaseException:
    """Hydra, Lightning and click catch a script's exception, and exit or raise one of their own."""
    while (cause := error.__cause__ or error.__context__) and _raised_in(error) in _HANDLERS:
        is_tidying_up = any(frame.f_code.co_name in ("_interrupt", "_teardown") for frame in sites.frames_of(error))
        if not (isinstance(error, SystemExit) or type(error).__name__ == "InstantiationException" or is_tidying_up):
            break
        error = cause
    return error


def _raised_in(error: BaseException) -> str:
    return next((frame.f_globals.get("__name__", "").partition(".")[0] for frame in sites.frames_of(error)), "")


def refused_arguments(error: BaseException) -> Gap | None:
    return Gap("needs-arguments", detail=words) if (words := _refusal(error)) else None


def _refusal(error: BaseException) -> str | None:
    if arguments.refusals and _raised_in(error) == "click":
        return arguments.refusals[-1]
    if type(error).__name__ in ("MissingMandatoryValue", "ConfigCompositionException", "OverrideParseException"):
        return failures.text_of(error)
    frames = (frame for frame in sites.frames_of(error) if frame.f_globals.get("__name__") == "argparse")
    return next((str(frame.f_locals["message"]) for frame in frames if frame.f_code.co_name == "error"), None)


def obstacle(error: BaseException, file: str, script: Script) -> Gap | None:
    """What stopped the script, if that says nothing against it."""
    why, chain = failures.reason(error), list(_chain(error))
    text = " ".join(map(failures.text_of, chain))
    if isinstance(error, Unreadable):
        return Gap("unreadable", detail=str(error), total=True)
    if isinstance(error, NameError) and any(str(error.name) in text for _, text in rejected_cells(file)):
        return Gap.of(why)
    if refusal := refused_arguments(error):
        return refusal
    if isinstance(error, FileNotFoundError) and asking.is_path(error.filename) and asking.is_settings(error.filename):
        return Gap("needs-settings", shown(error.filename), at=why.at)
    if isinstance(error, SystemExit):
        how = f"status {error.code}" if isinstance(error.code, int) else f"the message: {failures.text_of(error)}"
        return Gap("script-exited", detail=how, cause=failures.reason(chain[1]) if chain[1:] else None)
    may_be_offline = not (script.allow_network or failed_calls(error) or isinstance(error, ImportError))
    if may_be_offline and (network.blocked or _OFFLINE.search(text)):
        wanted = f"to connect to {network.blocked[0]}" if network.blocked else "the network"
        return Gap("needs-network", detail=wanted, cause=why)
    if guards.native_writes_are_stopped() and _REFUSED_WRITE.search(text):
        return Gap("needs-writes", cause=why)
    if "environment variable RANK" in text or (isinstance(error, KeyError) and "RANK" in text):
        return Gap("needs-ranks", cause=why)
    if failures.is_of_the_machine(error) or any(isinstance(link, Unsimulated) for link in chain):
        return Gap.of(why)
    return Gap("internal-error", detail="the script", cause=why) if failures.is_our_own(error) else None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__


def describe(error: BaseException, loop: Loop, sources: Sources) -> Observation:
    calls = failed_calls(error)
    during: Phase = "backward" if loop.failed_backward else "forward" if loop.forward else "the script"
    raised = failures.describe(error, during)
    with compat.functions_off():
        if calls:
            made = (source.origin if (source := sources.of(tensor)) else None for tensor in calls[-1].tensors())
            operands = (replace(o, made=m.describe()) if m else o for o, m in zip(raised.operands, made))  # noqa: B905
            raised = _with_bad_index(replace(raised, operands=tuple(operands)), calls[-1])
    is_about_size = any(required.meaning for required in requirements_of(error))
    if loop.forward and raised.cause and is_about_size and _has_run(loop.forward, loop):
        remedy = "it took the earlier batches: look for a fixed size in a `view`, or for data of another shape"
        raised = replace(raised, cause=None, remedy=remedy)
    if loop.failed_backward and "does not require grad" in raised.text:
        why = "every parameter behind it is frozen" if torch.is_grad_enabled() else "autograd is switched off"
        raised = replace(raised, detail=f"the loss has no graph: {why}, or it was made from plain numbers")
    remedy = raised.remedy or "mend this line, then run again: what follows it was not reached"
    return _from_loader_worker(replace(raised, remedy=remedy, on_nan=loop.tested_nan and not calls), error)


def _has_run(forward: Forward, loop: Loop) -> bool:
    return sum(use.calls for use in loop.uses.all() if use.model() is forward.model) > 1


def _with_bad_index(raised: Raised, call: Call) -> Raised:
    """On a GPU this is a device-side assertion, which names neither the value nor the line."""
    tensors = call.tensors()
    if len(tensors) < 2 or not re.search("out of (bounds|range)", raised.text):
        return raised
    if call.name in _CLASS_LOSSES:
        indices, count, things = tensors[1], tensors[0].shape[min(1, tensors[0].dim() - 1)], "classes"
    elif call.name == "embedding":
        indices, count, things = tensors[0], len(tensors[1]), "rows"
    else:
        return raised
    with compat.dispatch_off():
        used = indices[indices != call.kwargs.get("ignore_index", -100)]
        low, high = int(used.min()), int(used.max())
    detail = f"{operand(indices)} runs from {low} to {high}, and there are {count} {things}: 0 to {count - 1}"
    remedy = "subtract 1 from them" if (low, high) == (1, count) else f"renumber them, or make {high + 1} {things}"
    return replace(raised, detail=detail, remedy=remedy if low >= 0 else "mark what is to be left out as ignored")


def _from_loader_worker(raised: Raised, error: BaseException) -> Raised:
    """A DataLoader raises its worker's exception again, with the traceback as text."""
    if " in DataLoader worker process " not in raised.text:
        return raised
    text = str(error.args[0])
    places = [Span(file, int(line)) for file, line in _WORKER_FRAME.findall(text) if os.path.isabs(file)]
    frames = (*(place for place in places[::-1] if sites.is_users(place.file)), *raised.frames)
    last_line = text.strip().rpartition("\n")[2].removeprefix(f"{raised.type}: ")
    return replace(raised, text=last_line, during="a DataLoader worker", frames=frames)
