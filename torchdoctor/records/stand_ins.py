"""Made-up data that answered a read which had failed, and the search for the form that it must have."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, NamedTuple

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.lessons import Lesson
from torchdoctor.records.reasons import Reason

Choices = tuple[tuple[str, Any], ...]  # each guess that differs from its default, by name
BATCH_CAP = "largest batch"
LARGER = "double every guessed size"
VALUES = "compute values"
ROWS, MANY_ROWS = "rows", 4001
FILES, MANY_FILES = "files in a folder", 2003


def changed(choices: Choices, change: Choices) -> Choices:
    return tuple(sorted((dict(choices) | dict(change)).items()))


def at_full_size(choices: Choices) -> Choices:
    """For a plan: the script's own batch size, and data enough to fill it."""
    rows = max(dict(choices).get(ROWS, 0), MANY_ROWS)
    return changed(choices, ((BATCH_CAP, None), (VALUES, True), (ROWS, rows), (FILES, MANY_FILES)))


class MadeUp(IntEnum):
    """How much is not the user's own. Each level takes in those before it."""

    NOTHING = 0  # a logger, or the name of a path
    VALUES = 1  # a data set or a network whose form is published
    SIZES = 2  # of images, or of texts
    AXES = 3  # their number and order, and the dtype


@dataclass(frozen=True)
class StandIn(Observation):
    what: str
    at: Span | None
    gave: str
    made_up: MadeUp


def latest(stand_ins: Iterable[StandIn]) -> tuple[StandIn, ...]:
    """Some take their form only as they are used, and are sent again."""
    return tuple({(each.what, each.at): each for each in stand_ins}.values())


def made_up(stand_ins: Iterable[StandIn]) -> MadeUp:
    return max((each.made_up for each in stand_ins), default=MadeUp.NOTHING)


def to_blame(stand_ins: Sequence[StandIn]) -> StandIn:
    """For a failure: the latest whose form was guessed."""
    return max(stand_ins[::-1], key=lambda stand_in: min(stand_in.made_up, MadeUp.SIZES))


# That something missing caused a failure: the error says so; the script needed it; it may only have been a checkpoint.
Likelihood = Literal["surely", "probably", "perhaps"]


@dataclass(frozen=True)
class Missed(Observation):
    """The script came to a bad end, having looked for something that is not there."""

    what: str
    at: Span | None
    as_cause: Likelihood
    failure: Reason | None
    libraries: tuple[str, ...]  # statements that import what it had imported


@dataclass(frozen=True)
class Chosen(Observation):
    """What the search settled on, for any later job on the same script."""

    choices: Choices


class Reach(NamedTuple):
    """How far a script got. A greater one is further."""

    is_done: bool = False
    steps: int = 0
    has_run_backward: bool = False
    has_run_forward: bool = False
    lines: int = 0  # distinct ones, of the project's own


NOWHERE = Reach()


@dataclass(frozen=True)
class Attempted(Observation):
    """The end of one short run on stand-ins."""

    reach: Reach = NOWHERE
    failure: Reason | None = None
    is_final: bool = False  # no other data would get past the failure
    stand_ins: tuple[StandIn, ...] = ()
    changes: tuple[Choices, ...] = ()  # to try next, the likeliest first
    last_resort: Choices = ()
    step_seconds: float = 0
    lessons: tuple[Lesson, ...] = ()
