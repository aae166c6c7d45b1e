"""What `diagnosis` adds to a worker's evidence, from the baseline and from the user's comments."""

from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span


@dataclass(frozen=True)
class Footprint:
    """The most that tensors hold in a training step, and each module's share of it."""

    peak: int
    modules: tuple[tuple[str, int], ...]
    given: tuple[str, ...]  # the inputs that it was measured with


@dataclass(frozen=True)
class Comparison(Observation):
    before: Footprint
    now: Footprint
    allowed: float  # 0.1 for 10%
    built: tuple[tuple[str, Span], ...] = ()  # where each module is built now
    simulated: bool = True


@dataclass(frozen=True)
class IdleSuppression(Observation):
    """A name in an `ignore[...]` comment that silenced nothing. It is empty if the comment names nothing."""

    at: Span
    name: str
    command: str
    known: bool
    nearest: str | None = None
