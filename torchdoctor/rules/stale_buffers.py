"""An averaged copy of the model follows its weights, and not its buffers.

## Why it matters
Batch norm's statistics are buffers, which `parameters()` leaves out. The copy is evaluated with a mean of 0 and a
variance of 1 that fit none of its layers, and scores far worse than the model that it averages.

## Example
    for mine, theirs in zip(average.parameters(), model.parameters()):
        mine.lerp_(theirs, 0.01)

## Instead
    for mine, theirs in zip(average.parameters(), model.parameters()):
        mine.lerp_(theirs, 0.01)
    for mine, theirs in zip(average.buffers(), model.buffers()):
        mine.copy_(theirs)
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related
from torchdoctor.records.units import count_of
from torchdoctor.rules import rule


@dataclass(frozen=True)
class StaleBuffers(Observation):
    model: str
    updated: Span | None
    called: Span | None
    norms: int


@rule(Family.STATE)
def stale_buffers(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(StaleBuffers):
        yield Fault(
            f"`{seen.model}` follows the weights, and is evaluated with batch norm's initial statistics",
            at=seen.updated,
            label="this reaches the parameters, and no buffer",
            notes=(f"the running means of its {count_of(seen.norms, 'norm')} are still 0",),
            related=(Related(seen.called, "it is evaluated here"),),
            help="copy `buffers()` across too, or call `torch.optim.swa_utils.update_bn`",
        )
