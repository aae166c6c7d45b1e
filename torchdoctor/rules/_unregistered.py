"""Which mismatches of devices follow from something that the model does not own."""

from torchdoctor.records.device import Holder, HolderKind, Mismatch, Unregistered
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Related


def holders(evidence: Evidence, *kinds: HolderKind) -> list[Holder]:
    seen = (*(found.holder for found in evidence.of(Unregistered)), *(found.holder for found in evidence.of(Mismatch)))
    return list({holder.at: holder for holder in seen[::-1] if holder and holder.kind in kinds}.values())


def struck(evidence: Evidence, holder: Holder) -> tuple[Related, ...]:
    """Where the stray first met a tensor on the device."""
    met = (found for found in evidence.of(Mismatch) if found.holder and found.holder.at == holder.at)
    return tuple(Related(found.operation.at, collision(found)) for found in met)[:1]


def collision(mismatch: Mismatch) -> str:
    others = (operand.device for operand in mismatch.operands if operand.device != mismatch.stray.device)
    other = next((device for device in others if device != "adrift"), "another device")
    return f"`{mismatch.operation.title}` gets {mismatch.stray} on {mismatch.stray.device} with a tensor on {other}"
