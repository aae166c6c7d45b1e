"""Observations about how samples affect one another."""

from dataclasses import dataclass
from typing import Literal

from torchdoctor.records.common import Observation, Operation


@dataclass(frozen=True)
class Mixing(Observation):
    """Changing one sample changed the outputs of the others."""

    first: Operation | None
    sequence_first: bool  # that operation is in a layer with `batch_first=False`
    change: float
    evidence: str | None  # why axis 0 is known to be the batch
    other_axis_is_batch: bool = False
    lone_sequence: bool = False  # a sequence-first layer was given one sequence, and no batch
    has_links: bool = False  # an input or a buffer has a place for each pair of samples, or lists pairs
    gives_pairs: bool = False  # an output has a place for each pair
    appended: bool = False  # the mixed values are joined on to unmixed features
    has_weights: bool = True
    has_environment: bool = False  # the code imports gym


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
