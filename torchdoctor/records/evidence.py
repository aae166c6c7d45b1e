"""What was seen of one target."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from torchdoctor.records.common import Observation
from torchdoctor.records.job import Options, Target
from torchdoctor.records.stand_ins import MadeUp, StandIn, made_up

Kind = TypeVar("Kind", bound=Observation)


@dataclass(frozen=True)
class Observed:
    """An observation, and the device that it was made on: None where the device makes no difference."""

    device: str | None
    observation: Observation


@dataclass(frozen=True)
class Evidence:
    target: Target
    options: Options
    observed: tuple[Observed, ...]
    on_own_data: tuple[Observed, ...] = ()  # of a script that trained before it first needed a stand-in

    @property
    def name(self) -> str:
        return self.target.name or os.path.basename(self.target.file)

    def of(self, kind: type[Kind]) -> Iterator[Kind]:
        return (seen.observation for seen in self.observed if isinstance(seen.observation, kind))

    def first(self, kind: type[Kind]) -> Kind | None:
        return next(self.of(kind), None)

    def without(self, level: MadeUp) -> "Evidence":
        """What was seen with less than this made up."""
        is_sound = made_up(self.of(StandIn)) < level
        return self if is_sound else Evidence(self.target, self.options, self.on_own_data)

    def on(self, device: str) -> "Evidence":
        """What holds on one device."""
        return Evidence(self.target, self.options, tuple(s for s in self.observed if s.device in (device, None)))
