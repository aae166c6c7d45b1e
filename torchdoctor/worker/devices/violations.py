"""Report what the hardware would have raised. The operation then runs anyway, so one run finds every fault."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from torchdoctor.records.common import Observation, Operation
from torchdoctor.records.device import Mismatch, Refusal, RefusalKind
from torchdoctor.worker import channel, compat
from torchdoctor.worker.tracing import holdings, sites
from torchdoctor.worker.tracing.events import Op, Origin, describe
from torchdoctor.worker.tracing.storages import Facts, facts, operand
from torchdoctor.worker.tracing.tracer import tracer

MAX_GENERATIONS = 32
_reported: set[Any] = set()


def forget() -> None:
    _reported.clear()


@contextlib.contextmanager
def collected() -> Iterator[list[Observation]]:
    """Hold back all that an attempt sends, whatever was reported before. It may be reported again later."""
    before = set(_reported)
    forget()
    try:
        with channel.held_back() as held:
            yield held
    finally:
        forget()
        _reported.update(before)


def current_origin() -> Origin:
    return tracer.running.origin or Origin("backward" if compat.in_backward() else "call", sites.here(), False, None)


def refuse(
    kind: RefusalKind, detail: str, remedy: str, culprit: torch.Tensor | None = None, origin: Origin | None = None
) -> None:
    origin = origin or current_origin()
    made = facts(culprit).origin if culprit is not None else None
    if _is_new(kind, origin.site, made and made.site):
        channel.send(Refusal(kind, origin.describe(), detail, remedy, sites.span_of(made.site) if made else None))


def mismatch(operands: Sequence[tuple[str, torch.Tensor]], stray: tuple[str, torch.Tensor]) -> None:
    origin, lineage = current_origin(), list(ancestry(facts(stray[1])))
    if not _is_new(origin.site, id(origin.module), lineage[-1].origin and lineage[-1].origin.site):
        return
    holders = holdings.holders_by_storage(tracer.running.modules)
    held = next((known for known in lineage if known in holders), None)
    source: Operation | None = describe((held or lineage[-1]).made)
    described = tuple(operand(tensor, name) for name, tensor in operands[:6])
    holder = holders[held] if held else None
    channel.send(Mismatch(origin.describe(), described, operand(stray[1], stray[0]), source, holder))


def note_parent(op: Op, outputs: list[torch.Tensor]) -> None:
    """Remember the oldest CPU tensor that these came from, to trace a stray back to its cause."""
    sources = [facts(tensor) for _, tensor in op.inputs if tensor.dim()] if outputs else ()
    if not sources:
        return
    parent = min(sources, key=lambda known: known.number)
    if parent.generation >= MAX_GENERATIONS and parent.parent:  # a running total would chain for ever
        parent = parent.parent
    for child in map(facts, outputs):
        if child not in sources:
            child.parent, child.generation = parent, parent.generation + 1


def ancestry(known: Facts | None) -> Iterator[Facts]:
    while known:
        yield known
        known = known.parent


def _is_new(*key: Any) -> bool:
    is_new = key not in _reported
    _reported.add(key)
    return is_new
