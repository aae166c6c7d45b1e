"""What each rank saw. Only the rules have them all, to compare."""

from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span


@dataclass(frozen=True)
class RankData(Observation):
    rank: int
    at: Span | None
    batches: tuple[tuple[int, ...], ...]  # a fingerprint for each sample, of the first pass
    is_unsharded: bool  # its loader goes through the whole data set


@dataclass(frozen=True)
class RankWeights(Observation):
    rank: int
    model: str
    form: int  # the same where the shapes are
    checksums: tuple[int, ...]  # before the first update, and after each
    is_wrapped: bool  # in DistributedDataParallel
    is_bypassed: bool
    called: Span | None


@dataclass(frozen=True)
class RankWrite(Observation):
    rank: int
    path: str
    at: Span | None
