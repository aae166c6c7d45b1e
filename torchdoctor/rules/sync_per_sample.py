"""A line of the training loop reads values from the device one at a time.

## Why it matters
`.item()`, `float()` and `if tensor` each wait until the GPU has finished all that it was given, and leave it idle until
Python gives it more. Once a step costs little. Once for each sample can take longer than the model. It is reported from
as many reads as the batch has samples.

## Example
    right = sum(guess.item() == label.item() for guess, label in zip(guesses, labels))

## Instead
    right = (guesses == labels).sum()
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Observation, Operation
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.rules import rule


@dataclass(frozen=True)
class Syncs(Observation):
    read: Operation
    count: int  # for one batch


@rule(Family.SPEED)
def sync_per_sample(evidence: Evidence) -> Iterator[Fault]:
    for seen in evidence.of(Syncs):
        yield Fault(
            f"this waits for the device {seen.count:,} times for one batch",
            at=seen.read.at,
            label=f"`{seen.read.title}` reads a value",
            help="compute it on whole tensors, and read the result once, or only when it is logged",
            severity=Severity.NOTE,
        )
