"""Trace each NaN and Inf from the operator where it is born. Only those that arrive somewhere are asked for."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch

from torchdoctor.records.numerics import NonFinite
from torchdoctor.records.reasons import Gap
from torchdoctor.worker import compat
from torchdoctor.worker.analyses.graphs import NodeOrigins
from torchdoctor.worker.subject.step import Step
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing.events import Op, Origin, describe
from torchdoctor.worker.tracing.storages import dtype_name, facts
from torchdoctor.worker.tracing.tracer import Observer, tracer, unobserved

Value = Literal["NaN", "Inf"]
MAX_PATH = 6
_UNFILLED = ("empty", "new_empty", "resize_", "set_")
_FROM_CONSTANTS = {"lift_fresh", "full", "full_like", "new_full", "scalar_tensor"}


@dataclass(frozen=True)
class NonFiniteSource:
    value: Value
    origin: Origin | None
    kernel: str
    in_backward: bool
    operands: str
    dtype: str
    written: bool = False  # an infinity that the code wrote itself, as masks do
    mask: Origin | None = None
    path: tuple[Origin, ...] = ()
    is_data: bool = False  # no arithmetic made it


def worst_in(tensor: torch.Tensor) -> Value | None:
    if not tensor.is_floating_point() or tensor.is_meta or tensor.is_nested:
        return None
    with unobserved():
        if tensor.element_size() == 1 or facts(tensor).blank:
            return None
        values = tensor if tensor.layout == torch.strided else tensor.to_dense()
        if math.isfinite(values.sum()):  # one pass settles nearly every case
            return None
        return "NaN" if values.isnan().any() else "Inf" if values.isinf().any() else None


class Finiteness(Observer):
    def __init__(self, origins: NodeOrigins) -> None:
        self._origins = origins

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        if op.info.name.startswith(_UNFILLED):
            return
        sources = [(tensor, self._source(op, tensor, value)) for tensor in outputs if (value := worst_in(tensor))]
        for tensor in outputs:
            if not compat.is_view(tensor):
                facts(tensor).non_finite = None
        for tensor, source in sources:
            facts(tensor).non_finite = source

    def _source(self, op: Op, output: torch.Tensor, value: Value) -> NonFiniteSource:
        in_backward = compat.in_backward()
        origin = op.origin or (self._origins.origin_of(compat.running_node()) if in_backward else None)
        given = () if op.info.name == "lift_fresh" else op.inputs  # which is given its own result
        inherited = [source for name, tensor in given if (source := _brought(op, name, tensor))]
        worst = min(inherited, key=lambda t: (t.value != "NaN", t.written, t.in_backward), default=None)
        if worst and (worst.value == value or not worst.written):
            return replace(worst, value=value, path=_extended(worst, origin))
        asked_for = op.info.name in _FROM_CONSTANTS or any(isinstance(a, float) and math.isinf(a) for a in op.args)
        dtype, mask = dtype_name(output.dtype), worst.origin if worst else None
        born = NonFiniteSource(
            value, origin, op.info.name, in_backward, _ranges(op), dtype, asked_for and not worst, mask
        )
        return replace(born, is_data=born.written or any(isinstance(a, float) and math.isnan(a) for a in op.args))


def _brought(op: Op, name: str, tensor: torch.Tensor) -> NonFiniteSource | None:
    known = facts(tensor)
    if name in op.info.written:  # its old values are gone
        return known.non_finite
    if not (value := worst_in(tensor)):
        return None
    dtype = dtype_name(tensor.dtype)
    return known.non_finite or NonFiniteSource(
        value, known.origin, "data", False, "", dtype, value == "Inf", is_data=True
    )


def _extended(source: NonFiniteSource, origin: Origin | None) -> tuple[Origin, ...]:
    last = source.path[-1] if source.path else source.origin
    if origin is None or origin.site is None or origin is last:
        return source.path
    return (*source.path[: MAX_PATH - 1], origin)


def _ranges(op: Op) -> str:
    spans = []
    with unobserved():
        for name, tensor in op.inputs[:3]:
            if tensor.is_floating_point() and tensor.numel() and tensor.layout == torch.strided:
                low, high = float(tensor.min()), float(tensor.max())
                if name not in op.info.written:
                    spans.append(f"{low:.3g}" if low == high else f"{low:.3g} to {high:.3g}")
    return ", and ".join(spans)


def explain(tensor: torch.Tensor, reached: str, even_if_written: bool = False) -> NonFinite | None:
    """Where the NaN or Inf in this tensor came from, unless it is an infinity that was asked for."""
    with compat.functions_off():
        source: NonFiniteSource | None = facts(tensor).non_finite if worst_in(tensor) else None
    if source is None or source.origin is None or (source.written and not even_if_written):
        return None
    return NonFinite(
        value=source.value,
        born=source.origin.describe(),
        kernel=source.kernel,
        in_backward=source.in_backward,
        operands=source.operands,
        path=tuple(origin.describe() for origin in source.path),
        reached=reached,
        dtype=source.dtype,
        mask=describe(source.mask),
    )


def is_finite(subject: Subject, take_step: Callable[[], Step]) -> bool:
    with subject.lightly():
        step = take_step().backward()
    with unobserved():
        return not any(map(worst_in, step.results().values()))


def in_a_step(subject: Subject, take_step: Callable[[], Step]) -> NonFinite | Gap | None:
    """Tracing costs a pass over every tensor, so the step is traced only when there is something to trace."""
    if is_finite(subject, take_step):
        return None
    subject.reset()  # batch norm has the NaN in its statistics
    with tracer.watching(NodeOrigins()) as origins, tracer.watching(Finiteness(origins)):
        results = take_step().backward().results()
    found = next(filter(None, (explain(tensor, name) for name, tensor in results.items())), None)
    is_lost = not found and "NaN" in map(worst_in, results.values())
    subject.reset()
    return Gap("untraced-nan") if is_lost else found
