"""Whether a script's end came of data that is missing or made up, or would have come with any."""

import ast
import os
import re
import sys
from types import ModuleType

from torchdoctor.records.reasons import Gap
from torchdoctor.records.stand_ins import Likelihood, MadeUp, Missed, to_blame
from torchdoctor.source import mentions, reading, syntax
from torchdoctor.worker import compat
from torchdoctor.worker.blame import failures
from torchdoctor.worker.guards import network
from torchdoctor.worker.script.loop import Loop
from torchdoctor.worker.script.stand_ins import asking, last_resort, repairs
from torchdoctor.worker.script.stand_ins.asking import Request
from torchdoctor.worker.tracing import sites
from torchdoctor.worker.tracing.events import is_loss
from torchdoctor.worker.tracing.tracer import failed_calls, failed_modules

# A method's may be that of a made-up object.
_BAD_CALL = re.compile(r"^(\w+|\w+\.__init__)\(\) (got an unexpected keyword|missing \d+ required)")
BEYOND_DATA: tuple[str, ...] = (
    "unreadable",
    "needs-arguments",
    "needs-settings",
    "needs-ranks",
    "missing-package",
    "missing-module",
)
BEYOND_DATA += ("needs-gpu", "old-torch", "other-device", "unwatchable", "only-a-folder")


def holds_for_any_data(error: BaseException) -> bool:
    """A name that nothing binds, or a function or an argument that a library no longer has."""
    places = sites.raised_at(error)
    if isinstance(error, NameError) and error.name and places:
        return syntax.bound_names_anywhere(reading.tree_or_empty(places[0].code.co_filename)).isdisjoint(
            {error.name, "*"}
        )
    if isinstance(error, AttributeError):
        is_library = isinstance(error.obj, ModuleType) and bool(vars(error.obj).get("__file__"))
        return is_library or isinstance(error.obj, compat.LoaderIterator) or " NumPy " in str(error)
    if isinstance(error, TypeError) and _BAD_CALL.search(str(error)) and places:
        call = mentions.node_at(places[0].span)
        is_spread = any(
            isinstance(node, ast.Starred) or getattr(node, "arg", "") is None for node in ast.walk(call or ast.Pass())
        )
        return isinstance(call, ast.Call) and not is_spread
    return isinstance(error, SyntaxError) and os.path.exists(error.filename or "")


def is_own_fault(error: BaseException, loop: Loop) -> bool:
    """Whether it would be raised with the user's own data too. Only the values of a published data set are made up."""
    if not asking.given() or holds_for_any_data(error):
        return True
    calls = failed_calls(error)
    is_before_any_cut = bool(loop.uses.all()) and loop.step < 2
    is_of_shapes = (
        loop.failed_backward or failed_modules(error) or any(map(is_loss, calls)) or (calls and is_before_any_cut)
    )
    return asking.level() <= MadeUp.VALUES and bool(is_of_shapes) and not loop.tested_nan and loop.values_are_sound


def misfit(error: BaseException) -> Gap | None:
    """A failure that may follow from a stand-in is no finding."""
    if holds_for_any_data(error) or not asking.given() or isinstance(error, ImportError) or network.blocked:
        return None
    last = to_blame(asking.given())
    return Gap("no-stand-in-fits", last.what, at=last.at, cause=failures.reason(error))


def missed(error: BaseException | None, has_trained: bool = False) -> Missed | None:
    """What the script looked for in vain, if its end may have come of that. With no error, it never ran a model."""
    if asking.state.may_answer or (error and holds_for_any_data(error)):
        return None
    requests = list(asking.missed.values())
    if error is None:
        needed = [request for request in requests if not request.is_optional]
        return _missed((needed or requests)[-1], "surely" if needed else "perhaps", None) if requests else None
    places = sites.raised_at(error)
    if not requests:  # a reader that has no stand-in leaves only the last resort
        is_unread = places and last_resort.offer(error) and not has_trained
        return _missed(Request("its data", places[0]), "perhaps", error) if is_unread else None
    is_own_check = isinstance(error, AssertionError | SystemExit | OSError)
    needed = [request for request in requests if not (request.is_optional or failed_modules(error))]
    needed = needed or [
        request for request in requests if is_own_check and places and request.site.code is places[0].code
    ]
    if needed and (is_own_check or repairs.is_of_too_few(error) or network.blocked or "not found" in str(error)):
        return _missed(needed[-1], "surely", error)
    return None if has_trained else _missed((needed or requests)[-1], "probably" if needed else "perhaps", error)


def _missed(request: Request, as_cause: Likelihood, error: BaseException | None) -> Missed:
    return Missed(request.what, request.site.span, as_cause, failures.reason(error) if error else None, _imports())


def _imports() -> tuple[str, ...]:
    """Of the libraries that the script's files have imported, for the attempts that follow to share."""
    files = (vars(module).get("__file__") for module in list(sys.modules.values()) if isinstance(module, ModuleType))
    trees = (reading.tree_or_empty(file) for file in files if isinstance(file, str) and sites.is_users(file))
    statements = (statement for tree in trees for statement in reading.heavy_imports(tree))
    return tuple(dict.fromkeys(statements))
