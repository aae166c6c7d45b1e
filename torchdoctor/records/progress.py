"""Observations about the diagnosis itself: what was found, assumed, skipped and finished."""

from dataclasses import dataclass
from typing import Literal

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.device import DeviceFailed
from torchdoctor.records.job import Recipe, Target, Task
from torchdoctor.records.reasons import Reason


@dataclass(frozen=True)
class Found(Observation):
    targets: tuple[Target, ...]


@dataclass(frozen=True)
class Withdrawn(Observation):
    """What a folder's survey took for a model is none, or is one that another of its files answers for."""


Source = Literal["flag", "settings", "file", "script", "defaults", "guess"]


@dataclass(frozen=True)
class Given(Observation):
    """The constructor's arguments or the inputs, and where they came from."""

    what: Literal["init", "input", "variables"]
    values: tuple[str, ...]
    source: Source
    at: Span | None = None


@dataclass(frozen=True)
class Resolved(Observation):
    """The model can be built and called: the other jobs may start."""

    recipe: Recipe
    jobs: tuple[tuple[Task, str], ...] = ()  # each with its device


@dataclass(frozen=True)
class Guessing(Observation):
    """What is run from here on has guessed arguments or inputs."""


@dataclass(frozen=True)
class Mentioned(Observation):
    """The accelerators that the user's code names."""

    devices: tuple[str, ...]


@dataclass(frozen=True)
class Remark(Observation):
    """Worth telling, and no fault of the user's."""

    text: str
    cause: Reason | None = None


@dataclass(frozen=True)
class FellBack(Remark):
    """A real device gave out, which it may not do next time."""


@dataclass(frozen=True)
class Stage(Observation):
    repeatable = True
    name: str


@dataclass(frozen=True)
class OnDevice(Observation):
    simulated: bool


@dataclass(frozen=True)
class Finished(Observation):
    """The job ran to its end."""


@dataclass(frozen=True)
class Hardware(Observation):
    torch_version: str
    build: str
    real_devices: tuple[str, ...]
    mps_memory: int | None
    native_writes_guarded: bool
    failures: tuple[DeviceFailed, ...] = ()  # of devices that are present
