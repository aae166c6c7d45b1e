"""Phrases that several rules use."""

from collections.abc import Sequence

from torchdoctor.records.common import Operation, Weight
from torchdoctor.records.fault import Related
from torchdoctor.records.units import listing


def names(weights: Sequence[Weight]) -> str:
    return listing([weight.name for weight in weights])


def at(operation: Operation | None, message: str) -> tuple[Related, ...]:
    """A related place, where `{}` stands for the operation."""
    return (Related(operation.at, message.replace("{}", f"`{operation.title}`")),) if operation else ()
