"""Edits to the user's code: as a rule proposes them, and as a second diagnosis has judged them."""

from dataclasses import dataclass
from enum import IntEnum

from torchdoctor.records.common import Observation, Span


@dataclass(frozen=True)
class Edit:
    """Its text takes the place of a span, which is empty for an insertion."""

    at: Span
    text: str


class Keeps(IntEnum):
    """What a mend must leave as it was."""

    NOTHING = 0
    OUTPUTS = 1  # of each model, in training mode and for the same weights
    LOSSES = 2  # of each step of the script, too


@dataclass(frozen=True)
class Mend:
    message: str
    edits: tuple[Edit, ...]
    keeps: Keeps = Keeps.NOTHING
    caution: str = ""
    is_a_guess: bool = False  # it counts only if every other guess that passes gives the same outputs


@dataclass(frozen=True)
class Fix:
    """One that is not verified has no edits, and its message says why."""

    verified: bool
    message: str
    edits: tuple[Edit, ...] = ()  # of the files as they were first read
    proof: str = ""
    caution: str = ""
    patch: tuple[str, ...] = ()  # the lines that go and come, each after its `-` or `+`


@dataclass(frozen=True)
class Outputs(Observation):
    """What a model computes, in brief."""

    model: str
    shapes: tuple[tuple[int, ...], ...]
    samples: tuple[float, ...]
