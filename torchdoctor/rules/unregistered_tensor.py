"""A tensor attribute is no buffer, so `.to()` leaves it behind.

## Why it matters
A module moves only its parameters and buffers. A position table or a mask kept as a plain attribute stays on the
CPU, and the first operation that meets it on the GPU fails.

## Example
    self.table = table

## Instead
    self.register_buffer("table", table)
"""

from collections.abc import Iterator

from torchdoctor.records.device import Unregistered
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.records.gradient import CarriedGraph
from torchdoctor.rules import _mends, _unregistered, rule


@rule(Family.DEVICE)
def unregistered_tensor(evidence: Evidence) -> Iterator[Fault]:
    reported = {stray.holder.at for stray in evidence.of(Unregistered)}
    reported |= {carried.stored for carried in evidence.of(CarriedGraph)}
    for holder in _unregistered.holders(evidence, "tensor", "parameter", "derived"):
        if holder.at not in reported:
            name = holder.path.rpartition(".")[2]
            yield Fault(
                f"`{holder.path}` stays on the CPU when the model moves",
                at=holder.at,
                label=f"a plain {holder.container or 'attribute'}, not a buffer",
                related=_unregistered.struck(evidence, holder),
                help=f'use `self.register_buffer("{name}", ...)`, with `persistent=False` if it need not be saved',
                for_any_input=True,
                mends=_mends.as_buffer(holder.at) if holder.kind == "tensor" else (),
            )
