"""A DistributedSampler gives the same order in every epoch.

## Why it matters
It shuffles by its seed and its epoch, so that the ranks agree, and the epoch stays 0 until it is told. Each rank then
sees the same share of the data, in the same batches, for the whole run.

## Example
    for epoch in range(epochs):
        for batch in loader: ...

## Instead
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        for batch in loader: ...
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related, Severity
from torchdoctor.records.fixes import Mend
from torchdoctor.rules import rule
from torchdoctor.source import editing
from torchdoctor.source.code import code_at
from torchdoctor.source.editing import mend


@dataclass(frozen=True)
class SameOrder(Observation):
    sampler: Span | None
    called: Span | None
    epochs: int


@rule(Family.DISTRIBUTED)
def same_order(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(SameOrder):
        yield Fault(
            "the sampler gives the same order in every epoch",
            at=seen.sampler,
            label=f"its epoch did not change in {seen.epochs} passes",
            related=(Related(seen.called, "its batches are used here"),),
            help="call `sampler.set_epoch(epoch)` at the start of each",
            severity=Severity.WARNING,
            mends=_with_epoch(seen.sampler),
        )


def _with_epoch(at: Span | None) -> Iterator[Mend]:
    """The loop of epochs is the one that counts, and holds a use of the loader."""
    for code in code_at(at):
        made = code.assigned[0].path if code.assigned else None
        loaders = [
            call
            for call in code.scope.calls("DataLoader")
            if call.assigned and (call.statement == code.statement or call.reads(made))
        ]
        for loader in (call.assigned[0].path for call in loaders if call.assigned):
            sampler = f"{loader}.sampler" if made == loader else made
            for loop in code.scope.within(ast.For):
                body = [loop.of(statement) for statement in loop.node.body]
                if loop.of(loop.node.iter).callee in ("range", "trange") and any(each.reads(loader) for each in body):
                    line = f"{sampler}.set_epoch({loop.of(loop.node.target).text})"
                    yield from mend("tell the sampler each epoch", editing.before(body[0], line))
