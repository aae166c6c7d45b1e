"""Observations about how samples affect one another."""

from dataclasses import dataclass
from typing import Literal

from torchdoctor.records.common import Observation, Operation


@dataclass(frozen=True)
class Mixing(Observation):
    """Changing one sample changed the outputs of the others."""

    first: Operation | None
    sequence_first: bool  # that operation is in a layer with `batch_first=False`
    by_reshape: bool
    change: float
    evidence: str | None  # why axis 0 is known to be the batch
    other_axis_is_batch: bool
    deliberate: bool


@dataclass(frozen=True)
class BatchReshaped(Observation):
    """A reshape made rows that are not samples, and the output has as many."""

    reshape: Operation
    per_sample: int
    per_row: int


@dataclass(frozen=True)
class Spread(Observation):
    """Where a NaN planted in the first sample came out: a flag for each sample."""

    planted: tuple[bool, ...]
    reached: tuple[bool, ...]
    axis: int
    where: str


@dataclass(frozen=True)
class NoSpread(Observation):
    """Why planting a NaN shows nothing for this model."""

    reason: Literal["no-batch", "not-finite", "reshaped", "stateful", "refused", "integers", "no-sample-axis"]
