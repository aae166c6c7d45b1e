"""What the project's own training script was seen to give a model."""

import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torchdoctor.records.job import Job
from torchdoctor.records.lessons import Lesson
from torchdoctor.records.progress import Given
from torchdoctor.source import entry_points
from torchdoctor.worker.subject import signatures


class Unasked(Exception):
    """These scripts use the model's file, and have not been started yet."""

    def __init__(self, scripts: tuple[str, ...]) -> None:
        self.scripts = scripts


class Lessons:
    def __init__(self, job: Job, is_built_by_file: bool) -> None:
        self._target, self._all, self._is_built_by_file = job.target, job.lessons, is_built_by_file

    def _learned(self) -> tuple[Lesson, ...]:
        if self._all is None:
            if scripts := entry_points.that_use(self._target.file, self._is_built_by_file):
                raise Unasked(tuple(scripts))
            self._all = ()
        return self._all

    def own(self, is_forward: bool) -> Lesson | None:
        key = os.path.realpath(self._target.file), self._target.name, is_forward
        return next((each for each in self._learned() if (each.file, each.name, each.is_forward) == key), None)

    def best(self, callee: Callable[..., Any], is_forward: bool) -> Lesson | None:
        """Its own, else that of another model which takes arguments of the same names."""
        if own := self.own(is_forward):
            return own
        names, required = (
            signatures.signature_of(callee).parameters,
            {each.name for each in signatures.required(callee)},
        )
        for other in (each for each in self._learned() if each.is_forward == is_forward):
            shared = {name: value for value in other.values if (name := name_of(value)) in names}
            if required and required <= shared.keys():
                return replace(other, values=tuple(shared.values()), is_exact=False, raised=None)
        return None


def name_of(value: str) -> str:
    return value.partition("=")[0]


def given(taught: Lesson) -> Given:
    values = taught.values if taught.is_forward else tuple(filter(None, [", ".join(taught.values)]))
    return Given("input" if taught.is_forward else "init", values, "script", taught.at)


def helpers(job: Job, init: str) -> dict[str, Any]:
    """For the text of `--init`, where a script's objects are a part of it."""
    sys.path += {each.folder for each in job.lessons or ()}.difference(sys.path)
    relevant = (each for each in job.lessons or () if any(value in init for value in each.values))
    by_precedence = sorted(relevant, key=lambda each: each.name == job.target.name)
    kept = {name: pickled for each in by_precedence for name, pickled in each.kept}
    return {"from_script": lambda name: pickle.loads(kept[name])}
