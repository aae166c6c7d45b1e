"""A copy of one of torch's Python functions that does not ask for a function mode. Newer versions offer that."""

import functools
import inspect
import types
from typing import Any

import torch


class _Unchecked:
    """`torch` and `torch.overrides`, for functions that spell the check out in full."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("has_torch_function"):
            return lambda *_: False
        return _Unchecked(torch.overrides) if name == "overrides" else getattr(self._module, name)


@functools.cache
def without_override_check(function: Any) -> Any:
    code, names = function.__code__, function.__globals__
    scope = {**names, **{name: lambda *_: False for name in names if name.startswith("has_torch_function")}}
    for name in code.co_names:
        value = names.get(name)
        if value is torch.overrides or (value is torch and "overrides" in code.co_names):
            scope[name] = _Unchecked(value)
        elif name.startswith("_") and value is not function and getattr(value, "__globals__", None) is names:
            scope[name] = without_override_check(value)  # `meshgrid` and `unique` leave the check to a helper
    # `max_pool2d` and its like only choose between two functions, and the collectives only wrap one, which makes the
    # check on their behalf.
    closure = tuple(
        types.CellType(without_override_check(cell.cell_contents)) if _checks_for(function, name, cell) else cell
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
    )
    clone = types.FunctionType(code, scope, None, function.__defaults__, closure)
    clone.__kwdefaults__ = function.__kwdefaults__
    return clone


def _checks_for(function: Any, name: str, cell: types.CellType) -> bool:
    wrapped = getattr(function, "__wrapped__", None)
    return name in ("if_true", "if_false") or (inspect.isfunction(wrapped) and cell.cell_contents is wrapped)
