"""What the modes hand to observers: a Python-level call, and the ATen operators beneath it."""

import functools
import time
import weakref
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from torchdoctor.records.common import Operation, Span
from torchdoctor.worker import compat
from torchdoctor.worker.tracing import layers
from torchdoctor.worker.tracing.containers import tensors_in
from torchdoctor.worker.tracing.overhead import overhead
from torchdoctor.worker.tracing.sites import Site, span_of

_SYMBOLS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "div": "/",
    "matmul": "@",
    "pow": "**",
    "floordiv": "//",
}
DIFFERENCES = {"sub", "__sub__", "__rsub__"}
_SEQUENCES, _NUMBERS = {list, tuple, torch.Size}, {int, float, bool, type(None)}  # `isinstance` of a tensor is slow
_SPECIAL = {"__getitem__": "indexing", "__setitem__": "item assignment"}


class Origin:
    """An outermost call into torch. It holds no tensor and no module, so it may be kept for as long as needed."""

    __slots__ = "_module", "direct", "in_forward", "name", "site"

    def __init__(self, name: str, site: Site | None, direct: bool, module: nn.Module | None) -> None:
        self.name, self.site, self.direct = name, site, direct
        self.in_forward = module is not None
        self._module = weakref.ref(module) if module is not None else None

    @property
    def module(self) -> nn.Module | None:
        return self._module() if self._module else None

    def describe(self) -> Operation:
        module, bare = self.module, self.name.strip("_")
        name = _SPECIAL.get(self.name, self.name)
        if name.startswith("__"):
            name = _SYMBOLS.get(bare) or _SYMBOLS.get(bare.removeprefix("r")) or bare
        return Operation(name, span_of(self.site), None if module is None else layers.describe(module), self.direct)


def place_of(origin: Origin | None) -> Span | None:
    return span_of(origin.site) if origin else None


def describe(origin: Origin | None) -> Operation | None:
    return origin.describe() if origin else None


@dataclass(slots=True)
class Call:
    """A torch function, method or property. `outermost` is false for those that torch's own Python code calls."""

    function: Any
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    origin: Origin
    outermost: bool

    def tensors(self) -> list[torch.Tensor]:
        return tensors_in((*self.args, *self.kwargs.values()))

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


def is_loss(call: Call) -> bool:
    return call.name.endswith("_loss") or "cross_entropy" in call.name


def dropout_probability(call: Call) -> float:
    """0 for any other call, and for dropout that is switched off."""
    if call.name == "scaled_dot_product_attention":
        return float(call.argument(4, "dropout_p", 0))
    if "dropout" in call.name and call.argument(2, "training", call.kwargs.get("train", False)):
        return float(call.argument(1, "p", 0))
    return 0


@dataclass(frozen=True)
class OperatorInfo:
    namespace: str
    name: str
    overload: str  # as native_functions.yaml spells it
    arguments: tuple[str, ...]
    written: frozenset[str]
    fresh_results: tuple[bool, ...]
    is_view: bool
    is_composite: bool
    is_foreach: bool
    is_pointwise: bool
    ignores_values: bool  # it reads at most the shape of its tensor arguments


@functools.cache
def info_of(operator: Any) -> OperatorInfo:
    schema = compat.schema(operator)
    namespace, _, name = schema.name.partition("::")
    return OperatorInfo(
        namespace=namespace,
        name=name,
        overload=f"{name}.{schema.overload_name}" if schema.overload_name else name,
        arguments=tuple(argument.name for argument in schema.arguments),
        written=frozenset(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write),
        fresh_results=tuple(result.alias_info is None for result in schema.returns),
        # `lift_fresh` announces a tensor made from Python data.
        is_view=(operator.is_view and name != "lift_fresh") or name in ("_unsafe_view", "unsafe_split"),
        is_composite=compat.is_composite(operator),
        is_foreach=name.startswith(("_foreach_", "_fused_ada", "_fused_sgd", "_amp_foreach")),
        is_pointwise=torch.Tag.pointwise in operator.tags,
        ignores_values=name.endswith("_like") or name.startswith("new_"),
    )


@functools.cache
def sparse_info_of(operator: Any) -> OperatorInfo:
    """Most of what is a view of a dense tensor, such as `t`, is a copy of a sparse one."""
    info = info_of(operator)
    if info.name.strip("_") in ("values", "indices", "detach", "alias"):
        return info
    return replace(info, is_view=False, fresh_results=(True,) * len(info.fresh_results))


class Op:
    """An ATen operator that is not a view, with its tensor arguments by name."""

    __slots__ = "args", "info", "inputs", "kwargs", "operator", "origin"

    def __init__(self, operator: Any, info: OperatorInfo, args: Any, kwargs: Any, origin: Origin | None) -> None:
        self.operator, self.info, self.args, self.kwargs, self.origin = operator, info, args, kwargs, origin
        inputs: list[tuple[str, torch.Tensor]] = []
        for name, value in (*zip(info.arguments, args), *kwargs.items()) if kwargs else zip(info.arguments, args):  # noqa: B905
            if type(value) in _SEQUENCES:
                inputs += [(name, item) for item in value if isinstance(item, torch.Tensor)]
            elif type(value) not in _NUMBERS and isinstance(value, torch.Tensor):
                inputs.append((name, value))
        self.inputs = inputs

    def run(self) -> Any:
        start = time.perf_counter()
        result = self.operator(*self.args, **self.kwargs)
        overhead.hand_back(start)
        return result

    def argument(self, name: str, default: Any = None) -> Any:
        position = self.info.arguments.index(name) if name in self.info.arguments else len(self.args)
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def written(self) -> list[torch.Tensor]:
        return [tensor for name, tensor in self.inputs if name in self.info.written] if self.info.written else []

    def fresh(self, result: Any) -> list[torch.Tensor]:
        flags = self.info.fresh_results
        if len(flags) == 1:
            if not (flags[0] or self.info.name == "lift_fresh"):
                return []
            return [result] if type(result) is torch.Tensor else tensors_in((result,))
        return tensors_in([value for value, is_fresh in zip(result or (), flags, strict=False) if is_fresh])
