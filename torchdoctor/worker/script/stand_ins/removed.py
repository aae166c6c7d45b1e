"""What a library has removed since the project was written. Each use is a finding, and the run goes on."""

import ast
import collections
import collections.abc
import functools
import inspect
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from torchdoctor.records.crash import Raised
from torchdoctor.records.stand_ins import Choices, MadeUp
from torchdoctor.source import syntax
from torchdoctor.worker import channel, compat, patches
from torchdoctor.worker.blame import failures
from torchdoctor.worker.script.stand_ins import asking, choices, usage
from torchdoctor.worker.tracing import sites

_SCALAR_INDEX = "index a scalar"
_OF_NUMPY = {"float": float, "int": int, "bool": bool, "object": object, "str": str, "complex": complex, "long": int}
_OF_NUMPY_2 = {"Inf": "inf", "Infinity": "inf", "infty": "inf", "NaN": "nan", "float_": "float64", "product": "prod"}
_OF_TORCHVISION = {"Scale": "Resize", "RandomSizedCrop": "RandomResizedCrop"}


def install() -> None:
    _restore(np, {name: (kind, kind.__name__) for name, kind in _OF_NUMPY.items()})
    _restore(np, {old: (getattr(np, new), f"np.{new}") for old, new in _OF_NUMPY_2.items()})
    _restore(
        collections,
        {
            n: (getattr(collections.abc, n), f"collections.abc.{n}")
            for n in ("Iterable", "Mapping", "Sequence", "Callable")
        },
    )
    _restore(time, {"clock": (time.perf_counter, "time.perf_counter")})
    for module in "torchvision.transforms", "torchvision.transforms.transforms":
        patches.when_imported(
            module, lambda m: _restore(m, {old: (getattr(m, new), new) for old, new in _OF_TORCHVISION.items()})
        )
    patches.when_imported("yaml", lambda yaml: patches.around(yaml, "load", "load_all")(functools.partial(_load, yaml)))
    patches.replace(compat.LoaderIterator, next=property(_next))
    for kind in vars(torch.optim.lr_scheduler).values():
        if (
            inspect.isclass(kind)
            and issubclass(kind, torch.optim.lr_scheduler.LRScheduler)
            and "__init__" in vars(kind)
        ):
            patches.around(kind, "__init__")(_without_verbose)
    if choices.learned(_SCALAR_INDEX):
        patches.around(torch.Tensor, "__getitem__")(_index)


def _is_forgiven(what: str, error: Exception, instead: str) -> bool:
    frame = usage.caller()
    if usage.has_fallback(frame.f_code.co_filename, frame.f_lineno) or not asking.is_asked_by_project():
        return False
    if request := asking.ask(what, is_likely=True):
        request.gave(f"`{instead}`, so that the run could go on", MadeUp.NOTHING)
        kind, text = type(error).__name__, failures.text_of(error).partition(". ")[0]
        channel.send(Raised(kind, text, "the script", (request.site.span,), remedy=f"write `{instead}`"))
    return bool(request)


def _is_written(name: str) -> bool:
    """`hasattr` and `getattr` ask whether it is still there."""
    statement = usage.statement_at((frame := usage.caller()).f_code.co_filename, frame.f_lineno) or ast.Pass()
    return any(name in (syntax.last_name(node), getattr(node, "name", None)) for node in ast.walk(statement))


def _restore(module: Any, names: dict[str, tuple[Any, str]]) -> None:
    real = vars(module).get("__getattr__")

    def attribute(name: str) -> Any:
        try:
            if real:
                return real(name)
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        except AttributeError as error:
            is_known = name in names and asking.is_asked_by_project() and _is_written(name)
            if not (is_known and _is_forgiven(f"{module.__name__}.{name}", error, names[name][1])):
                raise
        return names[name][0]

    patches.replace(module, __getattr__=attribute)


def _next(batches: Any) -> Callable[[], Any]:
    error = AttributeError(f"{type(batches).__name__!r} object has no attribute 'next'")
    if not (_is_written("next") and _is_forgiven("a loader's `.next()`", error, "next(batches)")):
        raise error
    return lambda: next(batches)


def _load(yaml: Any, real: Any, *args: Any, **kwargs: Any) -> Any:
    error = TypeError(f"{real.__name__}() missing 1 required positional argument: 'Loader'")
    if (
        len(args) == 1
        and not kwargs
        and _is_forgiven(f"yaml.{real.__name__} with no Loader", error, "Loader=yaml.SafeLoader")
    ):
        return real(*args, yaml.SafeLoader)
    return real(*args, **kwargs)


def _without_verbose(real: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
    name = type(scheduler).__name__
    if "verbose" in kwargs and "verbose" not in inspect.signature(real).parameters:
        error = TypeError(f"{name}.__init__() got an unexpected keyword argument 'verbose'")
        if _is_forgiven(f"{name}(verbose=...)", error, f"{name}(...)"):
            del kwargs["verbose"]
    real(scheduler, *args, **kwargs)


def _index(real: Any, tensor: Any, key: Any) -> Any:
    try:
        return real(tensor, key)
    except IndexError as error:
        if tensor.dim() or type(key) is not int or not _is_forgiven("`.data[0]` of a scalar", error, ".item()"):
            raise
    return tensor.item()


def repairs(error: BaseException) -> Iterator[Choices]:
    """Every index goes through this patch, so it is left out until it is needed."""
    statements = (usage.statement_at(site.code.co_filename, site.line) for site in sites.raised_at(error)[:1])
    if "0-dim tensor" in str(error) and any(".data[0]" in ast.unparse(each) for each in statements if each):
        yield ((_SCALAR_INDEX, True),)
